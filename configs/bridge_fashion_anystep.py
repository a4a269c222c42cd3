"""Outlines → Fashion-MNIST with the any-step bridge, in about ten minutes on a Zen 5 core.

python main.py --config=configs/bridge_fashion_anystep.py --workdir=runs/bridge_fashion_anystep
"""

from configs import base


def get_config() -> base.Config:
    return base.bridge(
        data={"source": "fashion_mnist", "degrade": "outlines"},
        network="dit_tiny(heads=2, patch=7, positions=True)",
        steps=5500,
        batch_size=128,
        learning_rate=5e-3,
        log_every=250,
    )
