"""SDB's base noise b, with which the paper buys diversity (Fig. 21).

python main.py sweep --sweep=base_noise --config=configs/bridge_digits.py --workdir=runs/base_noise
"""

from configs import base


def get_sweep() -> base.Sweep:
    return {str(b): {"method": "sdb", "base_noise": b} for b in (0.0, 0.25, 0.5, 1.0)}
