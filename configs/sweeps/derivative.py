"""TiM's Table 10: the DDE's ε against the JVP, with speed.

python main.py sweep --sweep=derivative --config=configs/tim_digits.py --workdir=runs/derivative
"""

from configs import base


def get_sweep() -> base.Sweep:
    epsilons = 0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05
    return {"jvp": base.PAPER_LOSS | {"derivative": "jvp"}} | {
        f"dde_{e}": base.PAPER_LOSS | {"derivative": f"dde(epsilon={e})"} for e in epsilons
    }
