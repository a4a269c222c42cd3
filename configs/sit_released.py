"""Tells `import` that a file is of willisma/SiT, with a linear path and velocities, where the file itself does not.

python main.py import --config=sit_released --weights=FILE --workdir=runs/sit
"""

from configs import base, dit_released


def get_config() -> base.Config:
    return base.updated(dit_released.get_config(), transport="ot_fm")
