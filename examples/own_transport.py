"""Your own transport: x_t = α x + σ ε, and at r = t the network predicts α̂ x + σ̂ ε. The rest follows by autodiff.

anystep --plugins=examples/own_transport.py --config=tim_digits --config.transport='power(2.0)' --workdir=runs/power
anystep sample --plugins=examples/own_transport.py --workdir=runs/power --out=power.png --steps=1
anystep evaluate --plugins=examples/own_transport.py --workdir=runs/power --steps=1,4 --count=1000
anystep export --plugins=examples/own_transport.py --workdir=runs/power --out=exports/power
"""

from tim.transports import TRANSPORTS, Transport, on_unit_clock


def power(exponent: float = 2.0, mean: float = 0.4) -> Transport:
    """`mean` is that of ln(t / (1 − t)) in training."""
    return on_unit_clock(lambda t: (1 - t**exponent, t**exponent, -1, 1), mean)  # α, σ, α̂, σ̂


TRANSPORTS["power"] = power
