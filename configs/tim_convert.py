"""Turns a diffusion model into an any-step one. It needs no data; with --config.data.source it uses TiM's loss on that.

python main.py --config=configs/tim_convert.py --config.init_from=runs/ddpm --workdir=runs/fast
"""

from configs import base


def get_config() -> base.Config:
    return base.tim(
        paths="own",
        objective="improved(jump_sampler='deterministic')",
        steps=1024,
        batch_size=16,
        optimizer="adamw(decay=0.0)",
        learning_rate=1e-4,
        schedule="linear(warmup=30, hold=0.3)",
        precision="float32",
        log_every=32,
        checkpoint_every=256,
        sample_every=512,
        sample_steps=(1, 2, 4),
    )
