"""SDB's Fig. 7: predicting the score against predicting x₀.

python main.py sweep --sweep=prediction --config=configs/bridge_digits.py --workdir=runs/prediction
"""

from configs import base


def get_sweep() -> base.Sweep:
    return {name: {"method": "sdb", "prediction": name} for name in ("x0", "score")}
