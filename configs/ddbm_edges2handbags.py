"""DDBM's released VP model for edges2handbags, with SDB's sampler.

    python main.py import --config=configs/ddbm_edges2handbags.py --weights=FILE.pt --workdir=runs/ddbm_edges2handbags

The SDB paper's FID for it, on the training set (Fig. 15): 1.53 at 20 steps.
Tested on seeded weights of its shapes, not on the released file.
"""

from configs import base, bridge_edges2handbags


def get_config() -> base.Config:
    return base.updated(
        bridge_edges2handbags.get_config(), path="ddbm_vp", preconditioning="ddbm", sampler="sdb(eta=0.3, rho=0.6)"
    )
