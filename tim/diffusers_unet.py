"""A `UNet2DModel` of diffusers → our UNet."""

import re
from typing import Any

import numpy as np

from common.arrays import Params, Shapes
from common.choices import Choice
from common.errors import require
from common.networks.layers import silent_embedder
from common.pretrained.hub import Config, require_architecture
from common.storage.weights import Tensors, from_torch, renamer, shape_of

# What diffusers takes for a key that a config leaves out
_DEFAULTS: dict[str, Any] = {
    **{"sample_size": None, "in_channels": 3, "out_channels": 3, "center_input_sample": False},
    **{"time_embedding_dim": None, "freq_shift": 0, "flip_sin_to_cos": True, "resnet_time_scale_shift": "default"},
    "down_block_types": ["DownBlock2D", *["AttnDownBlock2D"] * 3],
    "up_block_types": [*["AttnUpBlock2D"] * 3, "UpBlock2D"],
    **{"mid_block_type": "UNetMidBlock2D", "block_out_channels": [224, 448, 672, 896], "layers_per_block": 2},
    **{"downsample_padding": 1, "downsample_type": "conv", "upsample_type": "conv", "act_fn": "silu"},
    **{"attention_head_dim": 8, "add_attention": True, "num_class_embeds": None},
    **{"norm_num_groups": 32, "attn_norm_num_groups": None, "norm_eps": 1e-5},
    **{"time_embedding_type": "positional", "class_embed_type": None, "mid_block_scale_factor": 1},
    **{"dropout": 0.0, "num_train_timesteps": None},  # which change nothing that is computed here
}
_ALLOWED: dict[str, tuple[object, ...]] = {
    "time_embedding_type": ("positional",),
    "class_embed_type": (None,),
    "mid_block_scale_factor": (1,),
    "act_fn": ("silu", "swish"),
    "resnet_time_scale_shift": ("default", "scale_shift"),
    "downsample_padding": (0, 1),
    **dict.fromkeys(["downsample_type", "upsample_type"], ("conv", "resnet")),
    "mid_block_type": ("UNetMidBlock2D", None),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "ResnetDownsampleBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "ResnetUpsampleBlock2D"),
}
_COUNTS = "in_channels out_channels block_out_channels layers_per_block norm_num_groups".split()
_OPTIONAL_COUNTS = "time_embedding_dim attention_head_dim attn_norm_num_groups num_class_embeds".split()
_LISTS = "down_block_types", "up_block_types", "block_out_channels"
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_LABELS = "class_embedding.weight"

_rename = renamer(
    (r"^time\.first\.", "time_embedding.linear_1."),
    (r"^time\.second\.", "time_embedding.linear_2."),
    (r"^labels\.", "class_embedding."),
    (r"^stem\.", "conv_in."),
    (r"^head_norm\.", "conv_norm_out."),
    (r"^head\.", "conv_out."),
    (r"^middle\.first\.", "mid_block.resnets.0."),
    (r"^middle\.attend\.", "mid_block.attentions.0."),
    (r"^middle\.second\.", "mid_block.resnets.1."),
    (r"\.in_(norm|conv)\.", r".\g<1>1."),
    (r"\.out_(norm|conv)\.", r".\g<1>2."),
    (r"\.modulation\.", ".time_emb_proj."),
    (r"\.skip\.", ".conv_shortcut."),
    (r"\.norm\.", ".group_norm."),
    (r"\.out\.", ".to_out.0."),
)


def checked(name: str, given: Config) -> Config:
    """With every key. A model that our UNet would compute wrongly is refused."""
    require_architecture(name, given, "UNet2DModel")
    config = _DEFAULTS | {key: value for key, value in given.items() if not key.startswith("_")}
    for key, value in config.items():
        require(
            key in _DEFAULTS, f"{name} has the setting {key}, which anystep does not know. Remove it if it is idle."
        )
        require(key not in _LISTS or (value and isinstance(value, list)), f"{name}'s {key} must be a list.")
        for part in value if key in _LISTS else [value]:
            message = f"{name} has {key}={part!r}, which cannot be imported. Name a model with"
            if key in _ALLOWED:
                require(part in _ALLOWED[key], f"{message} {' or '.join(map(repr, _ALLOWED[key]))}.")
            elif key in _COUNTS or (key in _OPTIONAL_COUNTS and part is not None):
                require(type(part) is int and part > 0, f"{message} a positive whole number.")
    require(len({len(config[key]) for key in _LISTS}) == 1, f"{name}'s {', '.join(_LISTS)} differ in length.")
    return config


def network_choice(config: Config, interval_scale: float) -> str:
    widths, additive = config["block_out_channels"], config["resnet_time_scale_shift"] == "default"
    down, up = config["down_block_types"], config["up_block_types"][::-1]

    def attending(blocks: list[str]) -> tuple[int, ...]:
        return tuple(level for level, block in enumerate(blocks) if block.startswith("Attn"))

    def convolving(blocks: list[str], levels: range, key: str) -> tuple[int, ...]:
        """Only the blocks with attention heed the setting."""
        residual = ("Resnet", "Attn") if config[key] == "resnet" else "Resnet"
        return tuple(level for level in levels if not blocks[level].startswith(residual))

    middle = "none" if config["mid_block_type"] is None else "attention" if config["add_attention"] else "plain"
    head_width = config["attention_head_dim"] or 0
    for level in *attending(down), *attending(up), *[-1] * (middle == "attention"):
        message = f"attention_head_dim={head_width} does not divide {widths[level]} channels, so it cannot be imported."
        require(widths[level] % (head_width or 1) == 0, message)
    arguments = {
        "channels": widths[0],
        "multipliers": tuple(x / widths[0] if x % widths[0] else x // widths[0] for x in widths),
        "blocks": config["layers_per_block"],
        "attention_levels": attending(down),
        "head_width": head_width,
        "groups": config["norm_num_groups"],
        "interval_scale": interval_scale,
        "additive": additive,
        "conv_down": convolving(down, range(len(down) - 1), "downsample_type"),
        "conv_up": convolving(up, range(1, len(up)), "upsample_type"),
        "down_padding": config["downsample_padding"],
        "up_attention_levels": attending(up),
        "middle": middle,
        "middle_groups": config["attn_norm_num_groups"] or (None if additive else 0),
        "epsilon": config["norm_eps"],
        "embedding_width": config["time_embedding_dim"] or 0,
        "frequency_shift": config["freq_shift"],
        "centre_input": config["center_input_sample"],
    }
    return str(Choice("unet", (), arguments))


def convert(config: Config, shapes: Shapes, given: Tensors) -> Params:
    old_name = rf"(?<=\.)({'|'.join(_OLD_NAMES)})(?=\.)"
    tensors = {re.sub(old_name, lambda old: _OLD_NAMES[old[0]], name): x for name, x in given.items()}
    for name in [name for name in tensors if ".to_q." in name]:
        parts = [name.replace(".to_q.", f".to_{letter}.") for letter in "qkv"]
        if len({shape_of(tensors, part, 1 + name.endswith("weight")) for part in parts}) == 1:
            tensors[name.replace(".to_q.", ".qkv.")] = np.concatenate([tensors.pop(part) for part in parts])
    if config["num_class_embeds"]:  # "no label" is only where new classes start, in fine-tuning
        shape_of(tensors, _LABELS, 2)
        tensors[_LABELS] = np.vstack([tensors[_LABELS], tensors[_LABELS].astype(np.float32).mean(0)])
    for name, rank in ("conv_out.weight", 4), ("conv_out.bias", 1):
        if shape_of(tensors, name, rank)[0] == config["out_channels"]:
            tensors[name] = tensors[name][: config["in_channels"]]  # without a learned variance

    def torch_name(name: str) -> str:
        """diffusers numbers levels and the blocks in them, where we number stages."""
        blocks = config["layers_per_block"]
        if stage := re.fullmatch(r"(down|up)\.(\d+)\.(\w+)\.(.*)", name):
            way, number, part, rest = stage.groups()
            level, block = divmod(int(number), blocks + 1)
            resamples = part == "second" or (way == "down" and block == blocks)
            layer = f"{way}samplers.0" if resamples else f"{'attentions' if part == 'attend' else 'resnets'}.{block}"
            name = f"{way}_blocks.{level}.{layer}.{rest}"
        return _rename(name)

    interval = silent_embedder(shapes)
    params = from_torch({name: x for name, x in shapes.items() if name not in interval}, tensors, torch_name)
    if not config["flip_sin_to_cos"]:
        params["time.first.kernel"] = np.roll(first := params["time.first.kernel"], len(first) // 2, 0)  # type: ignore[assignment]
    return params | interval
