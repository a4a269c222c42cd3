"""The small benchmark: Fashion-MNIST, in about eleven minutes on two Zen 5 cores.

python main.py --config=configs/tim_fashion.py --workdir=runs/tim_fashion
"""

from configs import base


def get_config() -> base.Config:
    return base.tim(
        data={"source": "fashion_mnist"},
        network="dit_tiny(heads=2, patch=7, positions=True)",
        steps=10_000,
        batch_size=128,
        learning_rate=5e-3,
        guidance=1.08,
        guidance_interval=(0.0, 0.99),  # so that one step is one pass
        log_every=250,
    )
