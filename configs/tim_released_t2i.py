"""The authors' released text-to-image model, t2i_model.bin in GoodEnough/TiM-T2I on the Hugging Face Hub.

    python main.py import --config=configs/tim_released_t2i.py --weights=t2i_model.bin --workdir=runs/released_t2i

It was trained with OT-FM. Tested on seeded weights of its shapes, not on the released file.
"""

from configs import base, tim_t2i


def get_config() -> base.Config:
    return base.updated(
        tim_t2i.get_config(),
        network="dit(width=1152, depth=28, heads=16, patch=1, rank=384, official_rope=True)",
        transport="ot_fm(mean=0.0, std=1.6)",
        pad_empty_caption=True,
        time_shift_base=0,
        guidance=2.5,
        guidance_interval=(0.0, 0.9999),  # the authors leave the first step unguided
    )
