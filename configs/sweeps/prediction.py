"""SDB's Fig. 7: predicting the score against predicting x₀.

python main.py sweep --sweep=prediction --config=configs/bridge_digits.py --workdir=runs/prediction
"""

from typing import Any


def get_sweep() -> dict[str, dict[str, Any]]:
    return {name: {"method": "sdb", "prediction": name} for name in ("x0", "score")}
