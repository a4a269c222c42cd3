"""SDB's Fig. 8: where along the linear path the noise peaks.

python main.py sweep --sweep=k --config=configs/bridge_digits.py --workdir=runs/k
"""

from configs import base


def get_sweep() -> base.Sweep:
    return {str(k): {"method": "sdb", "path": f"linear(k={k})"} for k in (0.5, 1.0, 2.0)}
