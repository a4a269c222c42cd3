"""TiM's Table 12: the twelve time weightings.

python main.py sweep --sweep=weighting --config=configs/tim_digits.py --workdir=runs/weighting
"""

from configs import base


def get_sweep() -> base.Sweep:
    kernels, warps = ("reciprocal", "soft_min_snr", "sqrt", "square"), ("t", "odds", "tan")
    return {
        f"{kernel}_{warp}": base.PAPER_LOSS | {"weighting": f"{kernel}({warp!r})"}
        for kernel in kernels
        for warp in warps
    }
