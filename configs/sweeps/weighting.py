"""TiM's Table 12: the twelve time weightings.

python main.py sweep --sweep=weighting --config=configs/tim_digits.py --workdir=runs/weighting
"""

from typing import Any

from configs.base import PAPER_LOSS


def get_sweep() -> dict[str, dict[str, Any]]:
    kernels, warps = ("reciprocal", "soft_min_snr", "sqrt", "square"), ("t", "odds", "tan")
    return {
        f"{kernel}_{warp}": PAPER_LOSS | {"weighting": f"{kernel}({warp!r})"} for kernel in kernels for warp in warps
    }
