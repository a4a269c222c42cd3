"""TiM's Table 10: the DDE's ε against the JVP, with speed.

python main.py sweep --sweep=derivative --config=configs/tim_digits.py --workdir=runs/derivative
"""

from typing import Any

from configs.base import PAPER_LOSS


def get_sweep() -> dict[str, dict[str, Any]]:
    epsilons = 0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05
    return {"jvp": PAPER_LOSS | {"derivative": "jvp"}} | {
        f"dde_{e}": PAPER_LOSS | {"derivative": f"dde(epsilon={e})"} for e in epsilons
    }
