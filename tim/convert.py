"""The official TiM checkpoints → our DiT."""

import re

import numpy as np
from ml_collections import ConfigDict

from common.arrays import Params
from common.config import override, sides
from common.data import DataSpec
from common.errors import require
from common.networks.blueprint import Blueprint
from common.networks.protocol import Network
from common.storage.weights import Tensors, from_torch, renamer, shape_of
from common.storage.workdir import Run
from tim.pipeline import TimPipeline

_torch_name = renamer(
    (r"^stem\.", "x_embedder.proj."),
    (r"^time\.", "t_embedder.mlp."),
    (r"^interval\.", "delta_embedder.mlp."),
    (r"\.first\.", ".0."),
    (r"\.second\.", ".2."),
    (r"^labels\.", "y_embedder.embedding_table."),
    (r"^text_", "y_embedder."),
    (r"^projector\.2\.", "projector.4."),
    (r"^projector\.1\.", "projector.2."),
    (r"^head\.", "final_layer.linear."),
    (r"^head_", "final_layer."),
    (r"\.modulation\.", ".adaLN_modulation."),
    (r"\.interval_qkv\.", ".attn.qkv_d."),
    (r"attention\.out\.", "attention.proj."),
    (r"attention\.", "attn."),
    (r"\.gate\.", ".fc1_g."),
    (r"\.value\.", ".fc1_x."),
    (r"\.out\.", ".fc2."),
)


def from_official(config: ConfigDict, tensors: Tensors) -> tuple[Run, Params]:
    width, channels, patch, _ = shape_of(tensors, "x_embedder.proj.weight", 4)
    captioned = any(name.startswith("y_embedder.mlp.") for name in tensors)
    classes = 0 if captioned else shape_of(tensors, "y_embedder.embedding_table.weight", 2)[0] - 1
    pixel_channels = channels if config.autoencoder == "none" else 3
    data = DataSpec(*sides(config.data.image_size), pixel_channels, tuple(map(str, range(classes))), 0, captioned)
    # The projector was trained against the authors' REPA encoder, and serves nothing else.
    config = override(config, {"repa": "none", "repa_layer": 0, "output": "direct"})
    given = TimPipeline(Run(config, data))

    sizes = {
        "width": width,
        "depth": 1 + max((int(name.split(".")[1]) for name in tensors if re.match(r"blocks\.\d+\.", name)), default=0),
        "heads": width // shape_of(tensors, "blocks.0.attn.q_norm.weight", 1)[0],
        "patch": patch,
        "rank": shape_of(tensors, "blocks.0.adaLN_modulation.fc1_g.weight", 2)[0],
        "official_rope": True,
    }
    if channels != given.channels:
        sizes["channels"] = channels
    if captioned:
        require(given.text_encoder, "These weights are for text. Use --config=tim_released_t2i.")
        text_width = shape_of(tensors, "y_embedder.norm.weight", 1)[0]
        if given.text_encoder and text_width != given.text_encoder.width:
            sizes["text_width"] = text_width
    network = f"dit({', '.join(f'{name}={value}' for name, value in sizes.items())})"
    run = Run(override(config, {"network": network}), data)
    return run, convert(TimPipeline(run).blueprint, tensors)


def convert(blueprint: Blueprint[Network], tensors: Tensors) -> Params:
    """Separates the fused q, k and v, and drops the projector unless the network has one."""
    for name in map(_torch_name, blueprint.shapes):
        fused_name = re.sub(r"\.attn\.[qkv]\.", ".attn.qkv.", re.sub(r"cross_attn\.[kv]\.", "cross_attn.kv.", name))
        require(fused_name in tensors, f"The weights lack tensor {fused_name}. Are they for this kind of model?")
    if "projector.0.kernel" not in blueprint.shapes:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("projector.")}
    return from_torch(blueprint.shapes, unfused(tensors, blueprint.abstract.feature_width), _torch_name)


def unfused(tensors: Tensors, width: int) -> dict[str, np.ndarray]:
    """With attention's q, k and v apart."""
    separate = {}
    for name, tensor in tensors.items():
        if fused := re.fullmatch(r"(.*attn\.)(qkv|kv)(\.\w+)", name):
            prefix, letters, leaf = fused.groups()
            expected = (len(letters) * width, width)[: 1 + (leaf == ".weight")]
            require(tensor.shape == expected, f"Tensor {name} has shape {tensor.shape}, not {expected}.")
            for letter, part in zip(letters, np.split(tensor, len(letters)), strict=True):
                separate[prefix + letter + leaf] = part
        else:
            separate[name] = tensor
    return separate
