"""TiM-XL/1 on ImageNet at 512 px, in DC-AE's latents.

    python main.py prepare --config=configs/tim_xl1_512.py --out=data/imagenet_dc_ae
    python main.py --config=configs/tim_xl1_512.py --config.data.source=data/imagenet_dc_ae --workdir=runs/xl1_512

Data: ImageNet-1k. Hardware: eight GPUs with 64 images each in the authors' config. It needs 48 GB on each.
The paper's FID (Table 14): 4.32 at 1 step, 2.77 at 2, 2.31 at 8 and 1.76 at 64. Not reproduced here.
"""

from configs import base, tim_xl2_256


def get_config() -> base.Config:
    return base.updated(
        tim_xl2_256.get_config(),
        data={"image_size": 512},
        network="dit_xl(patch=1)",
        autoencoder="dc_ae",
        evaluate_steps=(1, 2, 8, 64),
    )
