"""TiM-XL/2 on ImageNet at 256 px.

    python main.py prepare --config=configs/tim_xl2_256.py --out=data/imagenet_sd_vae
    python main.py --config=configs/tim_xl2_256.py --config.data.source=data/imagenet_sd_vae --workdir=runs/xl2_256

Data: ImageNet-1k. Hardware: eight GPUs with 64 images each in the authors' config. It needs 48 GB on each.
The paper's FID (Table 13): 3.15 at 1 step, 2.47 at 2, 2.06 at 8 and 1.68 at 100. Not reproduced here.
"""

from configs import base, tim_b4


def get_config() -> base.Config:
    return base.updated(
        tim_b4.get_config(),
        network="dit_xl(patch=2)",
        repa_layer=8,
        steps=750_000,
        batch_size=512,
        learning_rate=2e-4,
        evaluate_steps=(1, 2, 8, 100),
    )
