"""TiM's Table 11: the twelve transports.

python main.py sweep --sweep=transport --config=configs/tim_digits.py --workdir=runs/transport
"""

from typing import Any

from configs.base import PAPER_LOSS
from tim.transports import TRANSPORTS


def get_sweep() -> dict[str, dict[str, Any]]:
    return {name: PAPER_LOSS | {"transport": name} for name in TRANSPORTS}
