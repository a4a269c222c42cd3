"""The authors' released 256 px model, c2i_model_256.safetensors in GoodEnough/TiM-C2I on the Hugging Face Hub.

    python main.py import --config=configs/tim_released_256.py --weights=FILE --workdir=runs/released_256

It was trained with OT-FM. Tested on seeded weights of its shapes, not on the released file.
"""

from configs import base, tim_xl2_256


def get_config() -> base.Config:
    return base.updated(
        tim_xl2_256.get_config(),
        network="dit(width=1152, depth=28, heads=16, patch=2, rank=384, official_rope=True)",
        transport="ot_fm",
        # The authors' settings for many steps. One step is unguided and deterministic with them too, as theirs is.
        sampler="sde(rho=0.2)",
        guidance=2.5,
        guidance_interval=(0.0, 0.6),
    )
