"""SDB's Fig. 9: how much noise the linear path adds.

python main.py sweep --sweep=gamma_max --config=configs/bridge_digits.py --workdir=runs/gamma_max
"""

from configs import base


def get_sweep() -> base.Sweep:
    return {str(g): {"method": "sdb", "path": f"linear(gamma_max={g})"} for g in (0.025, 0.125, 0.25, 0.5, 1.0)}
