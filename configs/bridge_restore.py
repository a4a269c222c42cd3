"""Super-resolution of your photographs, trained on patches. See docs/restoration.md for other tasks and for a GPU.

python main.py --config=configs/bridge_restore.py --config.data.source=PATH --workdir=runs/x4

It is sized for a CPU. On a GPU, raise `network` to local(channels=128, blocks=16), `batch_size` to 128 and `steps` to
100,000, and make the term plain lpips.
"""

from configs import base


def get_config() -> base.Config:
    return base.bridge(
        data={
            "fit": "patches",
            "image_size": 64,
            "degrade": "downsample(4)",
            "flip": True,
            "turn": True,
            "recolour": True,
        },
        method="residual",
        network="local(channels=32, blocks=6)",
        loss_terms="lpips(every=4, stages=3)",
        steps=7000,
        batch_size=16,
        learning_rate=2e-3,
        clip_norm=0,
        sample_steps=(1, 4),
        evaluate_steps=(1, 4),
    )
