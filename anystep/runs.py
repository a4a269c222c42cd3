"""From names to configs, pipelines and models."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

import bridge.model
import configs
import tim.model
from common.config import flatten, override, run_file
from common.errors import require
from common.pipeline import Pipeline
from common.plugins import Plugins
from common.storage.workdir import Run, locate, read_run
from configs import limits

SHIPPED_CONFIGS = Path(configs.__file__).parent
_PAIRS = ("pairs(", "side_by_side(", "columns(")
MODELS: dict[str, type[tim.model.Model | bridge.model.Model]] = {"tim": tim.model.Model, "bridge": bridge.model.Model}


def read_config(name: str | os.PathLike[str] | ConfigDict, overrides: Mapping[str, object]) -> ConfigDict:
    config = name if isinstance(name, ConfigDict) else run_file(os.fspath(name), SHIPPED_CONFIGS, "get_config")()
    require(isinstance(config, ConfigDict), f"{name} must return base.tim(...) or base.bridge(...).")
    # Pairs that a flag names take the place of those that the config would have made.
    named = config.get("pipeline") == "bridge" and str(flatten(overrides).get("data.source")).startswith(_PAIRS)
    return override(config, {"data.degrade": "auto", **overrides} if named else overrides)


def pipeline_class(config: ConfigDict) -> type[Pipeline]:
    return MODELS[config.pipeline].pipeline_class


def build(run: Run) -> Pipeline:
    return pipeline_class(run.config)(run)


def open_model(
    workdir: str, overrides: Mapping[str, object], plugins: Plugins = ()
) -> tim.model.Model | bridge.model.Model:
    folder = locate(workdir)
    return MODELS[read_run(folder).config.pipeline].load(folder, plugins, **overrides)


def check_sizes(pipeline: Pipeline, buckets: Iterable[tuple[int, int]]) -> None:
    for height, width in (pipeline.run.data.height, pipeline.run.data.width), *buckets:
        require(
            height % pipeline.stride == width % pipeline.stride == 0,
            f"The network's stride, {pipeline.stride}, does not divide the images' {height}x{width}. "
            "Change --config.data.image_size or --config.network.",
        )


def encoders(run: Run) -> dict[str, str]:
    """The frozen networks whose outputs `prepare` stores."""
    fields = ("autoencoder", "text_encoder") if run.data.captioned else ("autoencoder",)
    return {field: run.config[field] for field in fields if run.config.get(field, "none") != "none"}


def whole_numbers(
    values: Sequence[str], flag: str, least: int = 1, most: int = limits.SAMPLING_STEPS
) -> tuple[int, ...]:
    valid = values and all(value.isdecimal() and len(value) < 20 and least <= int(value) <= most for value in values)
    require(valid, f"--{flag} takes whole numbers from {least} to {most:,}, not {','.join(values)!r}.")
    return tuple(map(int, values))
