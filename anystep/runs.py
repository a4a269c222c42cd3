"""From names on the command line to configs, pipelines and models."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

import configs
from common.config import override, run_file
from common.errors import require
from common.storage.workdir import Run, locate, read_run
from common.stored import config_fault
from configs import limits

if TYPE_CHECKING:
    from common.pipeline import Pipeline

SHIPPED_CONFIGS = Path(configs.__file__).parent


def read_config(name: str, overrides: Mapping[str, Any]) -> ConfigDict:
    config = run_file(name, SHIPPED_CONFIGS, "get_config")()
    require(isinstance(config, ConfigDict), f"{name} must return base.tim(...) or base.bridge(...).")
    require(not (fault := config_fault(config)), f"In {name}, {fault}. configs/base.py lists the fields.")
    return override(config, overrides)


def package(config: ConfigDict, module: str) -> Any:
    """`tim` and `bridge` have the same modules, and a run needs only one of the two."""
    require(config.pipeline in ("tim", "bridge"), f"pipeline must be tim or bridge, not {config.pipeline!r}.")
    return importlib.import_module(f"{config.pipeline}.{module}")


def build(run: Run) -> "Pipeline":
    return package(run.config, "pipeline").build(run)


def check_sizes(run: Run, pipeline: "Pipeline", buckets: Iterable[tuple[int, int]]) -> None:
    for height, width in (run.data.height, run.data.width), *buckets:
        require(
            height % pipeline.stride == width % pipeline.stride == 0,
            f"The network's stride, {pipeline.stride}, does not divide the images' {height}x{width}. "
            "Change --config.data.image_size or --config.network.",
        )


def open_model(workdir: str, overrides: Mapping[str, Any]) -> Any:
    folder = locate(workdir)
    return package(read_run(folder).config, "model").Model.load(folder, build, **overrides)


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
