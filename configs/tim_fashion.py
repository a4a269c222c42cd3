"""The small benchmark: Fashion-MNIST, in about twelve minutes on one core.

python main.py --config=configs/tim_fashion.py --workdir=runs/tim_fashion
"""

from ml_collections import ConfigDict

from configs import base


def get_config() -> ConfigDict:
    return base.tim(
        data={"source": "fashion_mnist"},
        network="dit_tiny(patch=4)",
        steps=4000,
        learning_rate=4e-3,
        log_every=250,
    )
