"""SDB on edges → handbags at 64 px (the first column of Table 7).

    python main.py --config=configs/bridge_edges2handbags.py --config.data.source=edges2handbags --workdir=runs/e2h

Data: pix2pix's edges2handbags as distributed, with train/ and val/. Hardware: one A6000 for 42 days in the paper.
The paper's FID, on the training set (Fig. 14): 0.89 at 5 steps. Not reproduced here.
"""

from configs import base


def get_config() -> base.Config:
    return base.bridge(
        data={"layout": "side_by_side('PATH')", "image_size": 64, "channels": 3, "flip": True},
        method="sdb",
        network="unet(channels=192, multipliers=(1, 2, 3, 4), blocks=3, attention_levels=(1, 2, 3), head_width=64)",
        dropout=0.1,
        path="linear(gamma_max=0.125)",
        sampler="sdb(eta=1.0, rho=0.6)",
        steps=9_000_000,
        batch_size=32,
        optimizer="radam",
        learning_rate=1e-5,
        schedule="constant",
        clip_norm=0.0,
        checkpoint_every=10_000,
        sample_every=10_000,
        sample_steps=(5, 10, 20),
        evaluate_steps=(5, 10, 20),
        evaluate_count=50_000,
    )
