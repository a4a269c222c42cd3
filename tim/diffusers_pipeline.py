"""A diffusers pipeline, in a folder or on the Hub → a run: its files, and its scheduler as a transport."""

from typing import Any

from etils import epath
from ml_collections import ConfigDict

from common.arrays import Params
from common.choices import Choice
from common.config import override, sides
from common.data import DataSpec
from common.errors import at_most, require
from common.networks.layers import INTERVAL_SPAN
from common.pretrained import hub
from common.storage.files import read_object
from common.storage.weights import read_tensors
from common.storage.workdir import Run
from configs import base, limits
from tim import diffusers_unet
from tim.pipeline import TimPipeline

INDEX = "model_index.json"
WEIGHTS = [f"diffusion_pytorch_model{variant}.{kind}" for variant in ("", ".fp16") for kind in ("safetensors", "bin")]
# They differ in how they sample. Each stands for a model that was trained on the steps of its βs.
_SCHEDULERS = """DDPM DDPMParallel DDIM DDIMParallel PNDM DEISMultistep DPMSolverMultistep DPMSolverSinglestep
DPMSolverSDE UniPCMultistep SASolver EulerDiscrete EulerAncestralDiscrete HeunDiscrete KDPM2Discrete
KDPM2AncestralDiscrete LMSDiscrete RePaint""".split()
_FIXED: dict[str, Any] = {"trained_betas": None, "use_flow_sigmas": False, "timestep_type": "discrete"}
# The transport's arguments → the scheduler's keys
_KEYS = {"schedule": "beta_schedule", "beta_start": "beta_start", "beta_end": "beta_end"}
_KEYS |= {"steps": "num_train_timesteps", "predicts": "prediction_type", "zero_snr": "rescale_betas_zero_snr"}
_FIELDS = {"objective": "diffusion", "output": "direct", "sampler": "multistep", "precision": "float32"}
_FIELDS |= {"repa": "none", "autoencoder": "none"}


def convert(config: ConfigDict | None, name: str, size: object = None) -> tuple[Run, Params]:
    """`name` is a Hub name or a folder. `size` is the images', if it is not the model's own."""
    config = config or base.tim()
    require(config.pipeline == "tim", f"{name} is no bridge. Leave out --config; a bridge can start from the import.")
    folder = epath.Path(name).expanduser()
    if folder.is_dir() and folder.resolve().name == "unet" and (folder.resolve().parent / INDEX).exists():
        name = str(folder.resolve().parent)
    _check_parts(name)
    path = hub.fetch(name, "config.json", "unet/config.json")
    within = "" if path == hub.find(name, "config.json") else "unet/"
    unet, scheduler = diffusers_unet.checked(name, _read(path)), _scheduler(name)

    channels, outputs = unet["in_channels"], unet["out_channels"]
    learned = outputs == 2 * channels  # a variance, which no deterministic sampler reads
    message = (
        f"{name} has in_channels={channels} and out_channels={outputs}, so it needs more than noise to start from."
    )
    require(outputs == channels or learned, f"{message} Name an unconditional or class-conditional model.")
    size = size or config.data.image_size or unet["sample_size"]
    require(size, f"{name} has no sample_size. Set --config.data.image_size.")
    at_most(limits.CLASSES, f"{name}'s num_class_embeds", classes := unet["num_class_embeds"] or 0)
    data = DataSpec(*sides(size, "sample_size"), channels, tuple(map(str, range(classes))))

    transport = Choice("ddpm", (), {ours: scheduler[key] for ours, key in _KEYS.items() if key in scheduler})
    steps = transport.kwargs.get("steps", 1000)
    require(type(steps) is int and steps > 0, f"{name}'s num_train_timesteps must be a positive whole number.")
    network = diffusers_unet.network_choice(unet, INTERVAL_SPAN / steps)
    fields = {"transport": str(transport), "network": network, "data.image_size": (data.height, data.width)}
    # No row of its embedding means "no label", so it cannot be guided.
    run = Run(override(config, _FIELDS | fields | {"condition_dropout": 0.0}), data)
    shapes = TimPipeline(run).blueprint.shapes
    tensors = read_tensors(hub.fetch(name, *(within + file for file in WEIGHTS)))
    return run, diffusers_unet.convert(unet, shapes, tensors)


def _read(path: epath.Path) -> hub.Config:
    return read_object(path, "Download it again.")


def _check_parts(name: str) -> None:
    if path := hub.find(name, INDEX):
        parts = {part: value[-1] for part, value in _read(path).items() if isinstance(value, list) and any(value)}
        others = ", ".join(f"{part} ({kind})" for part, kind in parts.items() if part not in ("unet", "scheduler"))
        require(not others, f"{name} also needs its {others}. Name a model on pixels: a UNet2DModel and a scheduler.")


def _scheduler(name: str) -> hub.Config:
    path = hub.find(name, "scheduler_config.json", "scheduler/scheduler_config.json")
    require(path, f"{name} has no scheduler_config.json. Save the scheduler that it was trained with in its folder.")
    assert path
    scheduler = _read(path)
    kind = str(scheduler.get("_class_name"))
    message = f"{name} has a {kind}, which cannot be imported. Name a model with a β schedule, such as DDPMScheduler's."
    require(kind.removesuffix("Scheduler") in _SCHEDULERS, message)
    for key, value in _FIXED.items():
        require(scheduler.get(key, value) == value, f"{name}'s scheduler sets {key}. Name a model with {value!r}.")
    if scheduler.get("predict_epsilon") is False:  # before prediction_type
        return {"prediction_type": "sample", **scheduler}
    return scheduler
