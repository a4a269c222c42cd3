"""Your own pairs, in pixel space, sized for one GPU. For single images, add --config.data.degrade=outlines.

python main.py --config=configs/bridge_folder.py --config.data.source=PATH --workdir=runs/mine
"""

from configs import base


def get_config() -> base.Config:
    return base.bridge(
        data={"image_size": 64, "flip": True},
        network="unet(channels=64, multipliers=(1, 2, 3, 4), attention_levels=(2, 3))",
        steps=50_000,
    )
