"""SDB's Fig. 11-12: the sampler's stochasticity. One model serves every value.

python main.py sweep --sweep=eta --config=configs/bridge_digits.py --workdir=runs/eta
"""

from configs import base


def get_sweep() -> base.Sweep:
    return {str(eta): {"method": "sdb", "sampler": f"sdb(eta={eta})"} for eta in (0.0, 0.3, 0.5, 0.8, 1.0, 1.5)}
