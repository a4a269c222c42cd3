"""Tells `import` that a file is of sihyun-yu/REPA, where it has lost its projectors.

python main.py import --config=repa_released --weights=FILE --workdir=runs/repa
"""

from configs import base, sit_released


def get_config() -> base.Config:
    return base.updated(sit_released.get_config(), repa="dinov2")
