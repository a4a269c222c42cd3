"""TiM's Table 11: the twelve transports.

python main.py sweep --sweep=transport --config=configs/tim_digits.py --workdir=runs/transport
"""

from configs import base
from tim.transports import TRANSPORTS


def get_sweep() -> base.Sweep:
    return {name: base.PAPER_LOSS | {"transport": name} for name in TRANSPORTS}
