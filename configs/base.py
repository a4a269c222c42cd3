"""Every field and its default. The other configs are short overrides of these."""

from typing import Any

from ml_collections import ConfigDict


def _shared() -> dict[str, Any]:
    return {
        "seed": 0,
        "steps": 100_000,
        "batch_size": 64,  # over all devices
        "init_from": "",  # a workdir or an export whose weights to start from
        "data": {
            "source": "",  # a path, or a choice such as digits, tfds('imagenet2012') or pairs(SOURCES, TARGETS)
            "layout": "",  # how to read a path given as the source, such as side_by_side('PATH')
            "degrade": "none",  # makes a bridge's sources from single images: outlines, greyscale, blur, masked_centre
            "image_size": 0,  # a side or (height, width); 0 is a built-in source's own
            "channels": 0,  # 0 asks the data
            "fit": "crop",  # crop, random_crop, pad, stretch, adm
            "flip": False,
            "buckets": (),  # shapes to train at; batch_size then counts images of image_size
            "held_out_share": 0.05,  # if the data has no held-out split of its own
            "workers": -1,  # decoding processes; -1 chooses
        },
        "optimizer": "muon",  # muon, adamw, radam
        "learning_rate": 1e-3,
        "schedule": "linear",  # linear, constant
        "clip_norm": 1.0,  # 0 does not clip
        "ema": 0.9999,  # the decay that the average warms up to
        "precision": "bfloat16",  # or float32
        "parallel": "mesh",  # mesh, mesh(fsdp=N), pmap
        "accumulate": 1,  # microbatches in a step
        "remat": False,  # recomputes for the backward pass: elementwise, all but the products; True, whole blocks
        "log_every": 100,
        "checkpoint_every": 2000,
        "keep_checkpoints": 2,
        "profile_step": 0,  # if set, traces five steps from this one for TensorBoard
        "sampler": "auto",  # auto is the one that suits the objective
        "sample_every": 2000,  # 0 writes no grids
        "sample_steps": (1, 2, 4, 8),
        "evaluate_every": 0,  # 0 does not evaluate during training
        "evaluate_steps": (1, 2, 4, 8),
        "evaluate_count": 5000,
        "evaluate_split": "held_out",  # or train, as the papers do
        "features": "auto",  # pixels, inception, dinov2; auto is pixels for tiny images and inception for the rest
    }


# TiM's loss as published. The defaults below differ from it in the ways that docs/recipe.md measures.
PAPER_LOSS = {"transport": "ot_fm", "output": "direct", "objective": "transition", "derivative": "dde"}


def _transition_loss() -> dict[str, Any]:
    return {
        "transport": "ot_fm(mean=-0.6, std=1.2)",  # see tim/transports.py
        "output": "bounded",  # the picture that f implies, in the pixels' range; `image` has no range; `direct` is f
        "objective": "improved",  # transition, diffusion, consistency, meanflow, ctm, pcm, shortcut
        "derivative": "jvp",  # or dde(epsilon=0.005)
        "weighting": "sqrt('tan')",  # reciprocal, soft_min_snr, sqrt, square or uniform, of 't', 'odds' or 'tan'
    }


def tim(**overrides: Any) -> ConfigDict:
    fields = {
        "pipeline": "tim",
        "network": "dit_s(patch=4, positions=True)",  # dit_tiny, dit_s, dit_b, dit_l, dit_xl, dit(width, depth, heads)
        "condition_dropout": 0.1,
        "guidance": 1.0,
        "guidance_interval": (0.0, 1.0),  # in unit time, ends included
        "model_guidance": "none",  # or ema(scale=1.75, start=100000, low=0.3, high=0.8)
        "autoencoder": "none",  # none, sd_vae, dc_ae
        "autoencoder_precision": "float32",  # bfloat16 is faster on accelerators, and far less exact
        "repa": "none",  # none, dinov2
        "repa_layer": 0,  # 0 is a third of the depth
        "repa_hidden": 2048,
        "repa_weight": 1.0,
        "text_encoder": "transformers('google/flan-t5-base', length=64)",  # used if the data has captions
        "pad_empty_caption": False,  # to each prompt's length, unmasked, as the official samplers do
        "time_shift_base": 0,  # if set, the image side at which times are not shifted
    }
    return updated(ConfigDict(_shared() | _transition_loss() | fields, type_safe=False), **overrides)


def bridge(**overrides: Any) -> ConfigDict:
    fields = {
        "pipeline": "bridge",
        "method": "anystep",  # or sdb, which reads the four fields from `path` on instead of the transition loss's
        "network": "unet(channels=64)",  # or any of TiM's DiTs
        "dropout": 0.0,  # in the UNet
        "path": "linear",  # linear, ddbm_ve, ddbm_vp, i2sb, edm, trigflow
        "preconditioning": "paper",  # paper, ddbm, or estimated from the data
        "prediction": "x0",  # or score
        "base_noise": 0.0,  # the paper's b
    }
    config = ConfigDict(_shared() | _transition_loss() | fields, type_safe=False)
    return updated(updated(config, data={"degrade": "auto"}), **overrides)


def updated(config: ConfigDict, **overrides: Any) -> ConfigDict:
    """Changes fields that exist. `data={...}` changes only the fields that it names."""
    config.lock().update(overrides)
    return config
