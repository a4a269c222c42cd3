"""DDBM's released checkpoints → our UNet."""

import re

from ml_collections import ConfigDict

from bridge.pipeline import BridgePipeline
from common.arrays import Params
from common.choices import bound, parse
from common.config import override, sides
from common.data import DataSpec
from common.errors import require
from common.networks.table import NETWORKS
from common.storage.weights import Tensors, from_torch, renamer, shape_of
from common.storage.workdir import Run

_rename = renamer(
    (r"^time\.first\.", "time_embed.0."),
    (r"^time\.second\.", "time_embed.2."),
    (r"^stem\.", "input_blocks.0.0."),
    (r"^head_norm\.", "out.0."),
    (r"^head\.", "out.2."),
    (r"^middle\.", "middle_block."),
    (r"^up\.", "output_blocks."),
    (r"\.first\.", ".0."),
    (r"\.attend\.out\.", ".1.proj_out."),
    (r"\.attend\.", ".1."),
    (r"\.in_norm\.", ".in_layers.0."),
    (r"\.in_conv\.", ".in_layers.2."),
    (r"\.modulation\.", ".emb_layers.1."),
    (r"\.out_norm\.", ".out_layers.0."),
    (r"\.out_conv\.", ".out_layers.3."),
    (r"\.skip\.", ".skip_connection."),
)


def from_official(config: ConfigDict, tensors: Tensors) -> tuple[Run, Params]:
    """The config gives the width of an attention head, which no shape shows."""
    given = parse(bound(NETWORKS, config.network, "network"), "network")
    require(config.method == "sdb" and given.name == "unet", "Use a ddbm_* config, or one for SDB with a UNet.")
    inputs, channels = shape_of(tensors, "input_blocks.0.0.weight", 4)[1], shape_of(tensors, "out.2.weight", 4)[0]
    config = override(config, {"network": _network_choice(tensors, given.kwargs["head_width"])})
    run = Run(config, DataSpec(*sides(config.data.image_size), channels, source_channels=inputs - channels))
    shapes = BridgePipeline(run).blueprint.shapes

    def torch_name(name: str) -> str:
        """PyTorch numbers the layers of a stage, and counts the stem as the first stage."""
        stage, second, _ = name.partition(".second.")
        if second and stage != "time":
            name = name.replace(".second.", ".2." if f"{stage}.attend.qkv.bias" in shapes else ".1.")
        return _rename(re.sub(r"^down\.(\d+)", lambda match: f"input_blocks.{int(match[1]) + 1}", name))

    return run, from_torch(shapes, tensors, torch_name)


def _network_choice(tensors: Tensors, head_width: int) -> str:
    channels = shape_of(tensors, "time_embed.0.weight", 2)[1]
    stages = 1 + max(
        (int(name.split(".")[1]) for name in tensors if re.match(r"output_blocks\.\d+\.", name)), default=0
    )
    levels = 1 + len({name.split(".")[1] for name in tensors if re.match(r"output_blocks\.\d+\.[12]\.in_layers", name)})
    firsts = [f"input_blocks.{1 + level * (stages // levels)}" for level in range(levels)]
    multipliers = tuple(shape_of(tensors, f"{first}.0.in_layers.2.weight", 4)[0] // channels for first in firsts)
    attended = tuple(
        level for level, first in enumerate(firsts) if any(name.startswith(f"{first}.1.") for name in tensors)
    )
    sizes = f"channels={channels}, multipliers={multipliers}, blocks={stages // levels - 1}"
    return f"unet({sizes}, attention_levels={attended}, head_width={head_width})"
