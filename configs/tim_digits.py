"""The quick start: scikit-learn's 8 × 8 digits, in under three minutes on two cores.

python main.py --config=configs/tim_digits.py --workdir=runs/tim_digits
"""

from configs import base


def get_config() -> base.Config:
    return base.tim(
        data={"source": "digits"},
        network="dit(width=96, depth=3, heads=3, patch=4, positions=True)",
        steps=3000,
        learning_rate=4e-3,
        precision="float32",
        log_every=250,
    )
