"""SDB on DIODE-Outdoor at 256 px, normal map → photograph (the last column of Table 7).

    python main.py --config=configs/bridge_diode.py --config.data.source=DIODE-256 --workdir=runs/diode

Data: as DDBM distributes it, with x.png beside x_normal.png in train/ and val/. Hardware: one H100 for 25 days in the
paper. The paper's FID, on the training set (Fig. 17-18): 4.16 at 5 steps and 3.27 at 20. Not reproduced here.
"""

from configs import base, bridge_edges2handbags


def get_config() -> base.Config:
    return base.updated(
        bridge_edges2handbags.get_config(),
        data={"layout": "pairs('PATH/**/*_normal.png', 'PATH/**/*.png')", "image_size": 256},
        network="unet(channels=256, multipliers=(1, 1, 2, 2, 4, 4), blocks=2, "
        "attention_levels=(3, 4, 5), head_width=64)",
        path="linear(gamma_max=0.25)",
        sampler="sdb(eta=1.0, rho=0.8)",
        steps=1_800_000,
        batch_size=16,
        learning_rate=2e-5,
    )
