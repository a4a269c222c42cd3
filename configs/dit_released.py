"""Tells `import` that a file is of facebookresearch/DiT, where the file itself does not.

python main.py import --config=dit_released --weights=FILE --workdir=runs/dit
"""

from configs import base


def get_config() -> base.Config:
    return base.tim(
        network="dit_xl(original=True, grid=16)",
        autoencoder="sd_vae",
        transport="ddpm",
        objective="diffusion",
        output="direct",
        sampler="multistep",
        precision="float32",
    )
