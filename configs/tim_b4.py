"""TiM-B/4 on ImageNet at 256 px: the appendix's recipe, with TiM's own transport.

    python main.py prepare --config=configs/tim_b4.py --out=data/imagenet_sd_vae
    python main.py --config=configs/tim_b4.py --config.data.source=data/imagenet_sd_vae --workdir=runs/tim_b4

Data: ImageNet-1k, through TFDS or as a folder of classes. Hardware: four GPUs with 256 images each in
the authors' launch script; one A100 also holds it.
The paper's FID (Table 11): 46.38 at 1 step, 23.54 at 8 and 15.06 at 50. Not reproduced here.
"""

from configs import base


def get_config() -> base.Config:
    return base.tim(
        data={"source": "tfds('imagenet2012')", "image_size": 256, "channels": 3, "fit": "adm", "flip": True},
        network="dit_b(patch=4)",
        autoencoder="sd_vae",
        repa="dinov2",
        repa_layer=4,
        **base.PAPER_LOSS | {"transport": "tim"},
        steps=100_000,
        batch_size=1024,
        optimizer="adamw",
        learning_rate=4e-4,
        schedule="constant",
        evaluate_steps=(1, 8, 50),
        evaluate_count=50_000,
        evaluate_split="train",
    )
