"""DDBM's released VP model for diode, with SDB's sampler.

    python main.py import --config=configs/ddbm_diode.py --weights=FILE.pt --workdir=runs/ddbm_diode

The SDB paper's FID for it, on the training set (Fig. 16): 4.12 at 20 steps.
Tested on seeded weights of its shapes, not on the released file.
"""

from configs import base, bridge_diode


def get_config() -> base.Config:
    return base.updated(
        bridge_diode.get_config(), path="ddbm_vp", preconditioning="ddbm", sampler="sdb(eta=0.3, rho=0.8)"
    )
