"""The class-conditional checkpoints of DiT, SiT and REPA → our DiT.

The three have the same layers. DiT predicts ε on DDPM's schedule. REPA is OT-FM. So is SiT, with its time reversed.
"""

import math
import re
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from common.arrays import Params
from common.choices import Choice, choose, parse
from common.config import override, sides
from common.data import DataSpec
from common.errors import UserError, require
from common.log import log
from common.networks.layers import INTERVAL_SPAN, silent_embedder, sinusoids
from common.pretrained.autoencoders import AUTOENCODERS
from common.storage.torch_files import Checkpoint
from common.storage.weights import Tensors, from_torch, renamer, shape_of
from common.storage.workdir import Run
from configs import dit_released, repa_released, sit_released
from tim.convert import unfused
from tim.losses import Method
from tim.pipeline import TimPipeline

type Args = Mapping[str, object]  # the flags of the training run, where the file keeps them

CONFIGS = {"DiT": dit_released, "SiT": sit_released, "REPA": repa_released}
HEADS = {384: 6, 768: 12, 1024: 16, 1152: 16}  # by the width of S, B, L and XL
COMPUTED = {"path_type": ("linear",), "prediction": ("velocity", "v")}  # what the args may say

_torch_name = renamer(
    (r"^stem\.", "x_embedder.proj."),
    (r"^time\.first\.", "t_embedder.mlp.0."),
    (r"^time\.second\.", "t_embedder.mlp.2."),
    (r"^labels\.", "y_embedder.embedding_table."),
    (r"^places\.table", "pos_embed"),
    (r"^head\.", "final_layer.linear."),
    (r"^head_", "final_layer."),
    (r"\.modulation\.", ".adaLN_modulation.1."),
    (r"attention\.out\.", "attention.proj."),
    (r"attention\.", "attn."),
    (r"\.value\.", ".fc1."),
    (r"\.out\.", ".fc2."),
)
_HEAD, _LABELS = "final_layer.linear", "y_embedder.embedding_table.weight"


def recognises(tensors: Tensors) -> bool:
    return {"pos_embed", "blocks.0.adaLN_modulation.1.weight"} <= _renamed(tensors).keys()


def convert(
    config: ConfigDict | None, tensors: Tensors, name: str = "", overrides: Mapping[str, object] | None = None
) -> tuple[Run, Params]:
    """`name` is the file's. A config is needed only where neither that nor the contents tell the three apart."""
    args, tensors = tensors.args if isinstance(tensors, Checkpoint) else {}, _renamed(tensors)
    _check(tensors, args)
    _, channels, patch, _ = shape_of(tensors, "x_embedder.proj.weight", 4)
    outputs = shape_of(tensors, f"{_HEAD}.weight", 2)[0] / patch**2
    require(outputs in (channels, 2 * channels), f"The weights take {channels} channels and give {outputs:g}.")
    family = _family(config, tensors, args, name, outputs > channels)
    config = config or override(CONFIGS[family].get_config(), overrides or {})
    require(_family_of(config) == family, f"These weights are {family}'s. Leave out transport, objective and repa.")
    run = _run(config, tensors, args)
    params = _params(TimPipeline(run), tensors, channels)
    log.info("Read as the weights of %s.", family)
    return run, _reversed(params) if family == "SiT" else params


def _renamed(tensors: Tensors) -> Tensors:
    """Without the prefixes of PyTorch's wrappers. REPA's early code called the later blocks a decoder."""
    plain = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in tensors.items()}
    depth = _depth(plain)
    return {re.sub(r"^decoder_blocks\.(\d+)", lambda x: f"blocks.{int(x[1]) + depth}", k): v for k, v in plain.items()}


def _depth(tensors: Tensors) -> int:
    return len({found[1] for name in tensors if (found := re.match(r"blocks\.(\d+)\.", name))})


def _check(tensors: Tensors, args: Args) -> None:
    for flag, values in COMPUTED.items():
        message = f"These weights were trained with {flag}={args.get(flag)}. Only {values[0]} can be imported."
        require(str(args.get(flag, values[0])).lower() in values, message)
    normalised = any(".q_norm." in name for name in tensors)
    require(not normalised, "These weights were trained with qk_norm. Only those without it can be imported.")


def _family(config: ConfigDict | None, tensors: Tensors, args: Args, name: str, has_variance: bool) -> str:
    """What the file holds comes first, then the config, then the file's name."""
    held = ""
    if "proj_coeff" in args or any(name.startswith("projectors.") for name in tensors):
        held = "REPA"
    elif "path_type" in args:
        held = "SiT"
    elif str(args.get("model")).startswith("DiT"):
        held = "DiT"
    possible = [held] if held else ["DiT", "SiT"] if has_variance else list(CONFIGS)
    fix = " or ".join(f"--config={family.lower()}_released" for family in possible)
    if config is not None:
        require(_family_of(config) in possible, f"The config is not for these weights. Use {fix}.")
        return _family_of(config)
    named = [family for family in possible if family.lower() in re.findall("[a-z]+", name.lower())]
    # REPA calls its models SiT too.
    if held or (len(named) == 1 and (named != ["SiT"] or has_variance)):
        return held or named[0]
    raise UserError(f"This file does not say whether it is of {' or '.join(possible)}, which look alike. Add {fix}.")


def _family_of(config: ConfigDict) -> str:
    if config.pipeline != "tim" or parse(config.objective, "objective").name != "diffusion":
        return ""
    flow = "SiT" if config.repa == "none" else "REPA"
    return {"ddpm": "DiT", "ot_fm": flow}.get(parse(config.transport, "transport").name, "")


def _run(config: ConfigDict, tensors: Tensors, args: Args) -> Run:
    width, channels, patch, _ = shape_of(tensors, "x_embedder.proj.weight", 4)
    grid = math.isqrt(shape_of(tensors, "pos_embed", 3)[1])
    heads = parse(config.network, "network").kwargs.get("heads") or args.get("num_heads") or HEADS.get(width)
    require(heads, f"The file does not say how many heads a width of {width} has. Add --config.network='dit(heads=N)'.")
    clock = Method.of(config).transport.clock.whole
    span = np.ptp(np.asarray(clock.c_noise(jnp.array([clock.low, clock.high], float)))).item()
    sizes = {"width": width, "depth": _depth(tensors), "heads": heads, "patch": patch, "original": True, "grid": grid}
    sizes |= {"mlp_width": shape_of(tensors, "blocks.0.mlp.fc1.weight", 2)[0], "interval_scale": INTERVAL_SPAN / span}
    # REPA's projectors were trained against its authors' encoders, and serve nothing else.
    fields = {"network": str(Choice("dit", (), sizes)), "repa": "none", "output": "direct"}
    if config.autoencoder == "sd_vae" and args.get("vae") == "mse":
        fields["autoencoder"] = "sd_vae('stabilityai/sd-vae-ft-mse')"

    autoencoder = choose(AUTOENCODERS, config.autoencoder, "autoencoder")
    fix = "Name their own as --config.autoencoder, or none for pixels."
    message = f"The weights take {channels} channels, which {config.autoencoder} does not give. {fix}"
    require(not autoencoder or autoencoder.channels == channels, message)
    side = grid * patch * (autoencoder.stride if autoencoder else 1)
    message = f"These weights are for {side}x{side} pixels. Leave out --config.data.image_size."
    require(not config.data.image_size or sides(config.data.image_size) == (side, side), message)
    rows = shape_of(tensors, _LABELS, 2)[0]
    has_null = args.get("num_classes") != rows
    dropout = {} if has_null else {"condition_dropout": 0.0}
    data = DataSpec(side, side, 3 if autoencoder else channels, tuple(map(str, range(rows - has_null))))
    return Run(override(config, {**fields, **dropout, "data.image_size": side}), data)


def _params(pipeline: TimPipeline, tensors: Tensors, channels: int) -> Params:
    shapes = pipeline.blueprint.shapes
    grid, _, width = shapes["places.table"].shape
    kept = unfused({name: x for name, x in tensors.items() if not name.startswith("projectors.")}, width)
    require(kept["pos_embed"].shape == (1, grid**2, width), "Tensor pos_embed is not that of a square grid.")
    kept["pos_embed"] = kept["pos_embed"].reshape(grid, grid, width)
    kept[_LABELS] = np.pad(kept[_LABELS], ((0, pipeline.classes + 1 - len(kept[_LABELS])), (0, 0)))
    for name, rank in (f"{_HEAD}.weight", 2), (f"{_HEAD}.bias", 1):  # each pixel's later channels are DiT's variance
        rest = shape_of(kept, name, rank)[1:]
        by_pixel = kept[name].reshape(pipeline.blueprint.abstract.stride**2, -1, *rest)
        kept[name] = by_pixel[:, :channels].reshape(-1, *rest)

    interval = silent_embedder(shapes)
    return interval | from_torch({name: x for name, x in shapes.items() if name not in interval}, kept, _torch_name)


def _reversed(params: Params) -> Params:
    """f(x, t) = −SiT(x, 1 − t). The sinusoids of 1 − t are a reflection of those of t."""
    on_cos, on_sin = np.split(params["time.first.kernel"], 2)
    cos, sin = np.split(np.asarray(sinusoids(jnp.ones(1), 2 * len(on_cos))).T, 2)
    kernel = jnp.concatenate([cos * on_cos + sin * on_sin, sin * on_cos - cos * on_sin])
    return params | {"time.first.kernel": kernel} | {name: -params[name] for name in ("head.kernel", "head.bias")}
