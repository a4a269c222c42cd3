"""The authors' released 512 px model, c2i_model_512.safetensors in GoodEnough/TiM-C2I on the Hugging Face Hub.

    python main.py import --config=configs/tim_released_512.py --weights=FILE --workdir=runs/released_512

It was trained with OT-FM. Tested on seeded weights of its shapes, not on the released file.
"""

from configs import base, tim_xl1_512


def get_config() -> base.Config:
    return base.updated(
        tim_xl1_512.get_config(),
        network="dit(width=1152, depth=28, heads=16, patch=1, rank=384, official_rope=True)",
        transport="ot_fm",
        # The authors' settings for many steps. One step is unguided and deterministic with them too, as theirs is.
        sampler="sde(rho=0.2)",
        guidance=3.0,
        guidance_interval=(0.0, 0.7),
    )
