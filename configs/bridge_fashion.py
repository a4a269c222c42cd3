"""Outlines → Fashion-MNIST with SDB: the same network and training time as bridge_fashion_anystep.

    python main.py --config=configs/bridge_fashion.py --workdir=runs/bridge_fashion

γ_max, b, η and ρ are tuned for twenty steps; see docs/bridges.md.
"""

from configs import base, bridge_fashion_anystep


def get_config() -> base.Config:
    return base.updated(
        bridge_fashion_anystep.get_config(),
        method="sdb",
        path="linear(gamma_max=0.25)",
        base_noise=0.5,
        sampler="sdb(eta=1.5, rho=0.45)",
        steps=6500,
        sample_steps=(5, 10, 20),
        evaluate_steps=(5, 10, 20),
    )
