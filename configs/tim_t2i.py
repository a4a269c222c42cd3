"""TiM's text-to-image model, at native resolutions in DC-AE's latents. Needs the text extra.

    python main.py prepare --config=configs/tim_t2i.py --config.data.source=CAPTIONED_IMAGES --out=data/t2i
    python main.py --config=configs/tim_t2i.py --config.data.source=data/t2i --workdir=runs/tim_t2i

Data: your own captioned images. Hardware: 16 A100s for about 30 days in the paper. It needs those of 80 GB.
The paper's GenEval: 0.67 at 1 step, 0.76 at 8 and 0.83 at 128. Not reproduced here.
"""

from configs import base, tim_xl1_512

SHAPES_AT_1024 = (1024, 1024), (896, 1152), (1152, 896), (768, 1344), (1344, 768), (512, 2048), (2048, 512)
BUCKETS = tuple(
    (height * side // 1024, width * side // 1024) for side in (512, 1024, 2048) for height, width in SHAPES_AT_1024
) + ((256, 256),)


def get_config() -> base.Config:
    return base.updated(
        tim_xl1_512.get_config(),
        data={"source": "", "image_size": 1024, "fit": "crop", "flip": False, "buckets": BUCKETS},
        transport="tim(mean=0.0, std=1.6)",
        text_encoder="transformers('google/gemma-3-1b-it', length=256)",
        model_guidance="ema(scale=1.75, start=100_000)",
        time_shift_base=1024,
        steps=500_000,
        batch_size=256,
        learning_rate=4e-4,
        remat=True,
        evaluate_steps=(1, 8, 128),
        evaluate_split="held_out",
        evaluate_count=30_000,
    )
