"""Your own images, in pixel space, sized for one GPU. Subfolders are classes; captions make it text to image.

python main.py --config=configs/tim_folder.py --config.data.source=PATH --workdir=runs/mine
"""

from configs import base


def get_config() -> base.Config:
    return base.tim(
        data={"image_size": 64, "flip": True},
        network="dit_s(patch=4, positions=True)",
        steps=50_000,
        batch_size=128,
    )
