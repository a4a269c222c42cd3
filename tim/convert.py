"""The official TiM checkpoints → our DiT."""

import re

import numpy as np

from common.errors import require
from common.modules import Blueprint, Params
from common.weights import Tensors, from_torch, renamer, shape_of
from tim.dit import DiT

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


def network_choice(tensors: Tensors) -> str:
    """The `network` field that these tensors' shapes imply."""
    width, _, patch, _ = shape_of(tensors, "x_embedder.proj.weight", 4)
    depth = 1 + max((int(name.split(".")[1]) for name in tensors if re.match(r"blocks\.\d+\.", name)), default=0)
    heads = width // shape_of(tensors, "blocks.0.attn.q_norm.weight", 1)[0]
    rank = shape_of(tensors, "blocks.0.adaLN_modulation.fc1_g.weight", 2)[0]
    return f"dit(width={width}, depth={depth}, heads={heads}, patch={patch}, rank={rank}, official_rope=True)"


def convert(blueprint: Blueprint[DiT], tensors: Tensors) -> Params:
    """REPA's projector serves only training against the authors' encoder, so a model without one drops it."""
    separate = {}
    for name, tensor in tensors.items():
        if fused := re.fullmatch(r"(.*attn\.)(qkv|kv)(\.\w+)", name):
            prefix, letters, leaf = fused.groups()
            width = blueprint.abstract.size.width
            expected = (len(letters) * width, width)[: 1 + (leaf == ".weight")]
            require(tensor.shape == expected, f"Tensor {name} has shape {tensor.shape}, not {expected}.")
            for letter, part in zip(letters, np.split(tensor, len(letters)), strict=True):
                separate[prefix + letter + leaf] = part
        elif blueprint.abstract.aligned_layer or not name.startswith("projector."):
            separate[name] = tensor
    return from_torch(blueprint.shapes, separate, _torch_name)
