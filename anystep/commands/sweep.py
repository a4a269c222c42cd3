"""`sweep`: trains, evaluates and compares the variants of one config. Run it again to resume."""

import contextlib
import functools
import json
import sys
from collections.abc import Collection

import jax
from etils import epath
from ml_collections import ConfigDict

from anystep import data, runs, without_data
from anystep.commands import compare, evaluate, export, train
from common.config import override, run_file
from common.devices.hosts import barrier
from common.errors import require
from common.log import log
from common.storage.files import write_atomically
from common.storage.workdir import read_run
from common.training.continuing import inheriting

SAMPLING_FIELDS = ("sampler", "guidance", "guidance_interval")


def run(
    config: ConfigDict,
    overrides: Collection[str],
    sweep: str,
    workdir: str,
    seeds: list[str] | None,
    accept_changed_data: bool,
) -> int:
    root = epath.Path(workdir).expanduser()
    variants = run_file(sweep, runs.SHIPPED_CONFIGS / "sweeps", "get_sweep")()
    planned = {
        root / f"{name}_seed_{seed}": changes | {"seed": seed}
        for seed in (runs.whole_numbers(seeds, "seeds", 0, 2**32 - 1) if seeds else [config.seed])
        for name, changes in variants.items()
    }
    configs = {
        folder: inheriting(override(config, changes), {*overrides, *changes}, folder)
        for folder, changes in planned.items()
    }
    message = "A sweep scores its runs against their data, and this one has none. Set --config.data.source=PATH."
    require(not any(map(without_data.is_asked, configs.values())), message)
    trained: dict[str, epath.Path] = {}
    for number, (folder, variant) in enumerate(configs.items(), 1):
        log.info("Run %d of %d: %s", number, len(configs), folder)
        sampling = {field: variant[field] for field in SAMPLING_FIELDS if field in variant}
        # Variants that differ only in how they sample share one training.
        first = trained.setdefault(repr({k: v for k, v in variant.to_dict().items() if k not in sampling}), folder)
        if first == folder:
            settled = dict.fromkeys([*variant, "data.image_size", "data.channels"])
            if status := train.run(variant, settled, str(folder), accept_changed_data):
                return status
        elif not (folder / "config.json").exists():
            export.run(str(first), sampling, str(folder))
        message = f"{folder} holds a copy of weights from a run of another length. Remove it and run again."
        require(first == folder or read_run(folder).config.steps == variant.steps, message)
        _score(first, folder, variant, accept_changed_data)
        jax.clear_caches()
    compare.run([str(folder) for folder in configs], str(root / "comparison"), {})
    return 0


def _score(trained: epath.Path, folder: epath.Path, config: ConfigDict, accept_changed_data: bool) -> None:
    """Unless it was last scored with these very settings."""
    fields = ("features", "evaluate_steps", "evaluate_count", "evaluate_split", *SAMPLING_FIELDS)
    settings = {field: config[field] for field in fields if field in config}
    receipt, wanted = folder / ".scored.json", json.dumps([config.steps, settings])
    scored = receipt.exists() and receipt.read_text() == wanted
    barrier("read")
    if not scored:
        model = runs.open_model(str(trained), settings)
        split = functools.partial(data.of_run, model.run, trained, (), config.evaluate_split, accept_changed_data)
        with contextlib.redirect_stdout(sys.stderr):
            evaluate.report(evaluate.scorer(model.run, folder, split)(model))
        if jax.process_index() == 0:
            write_atomically(receipt, wanted.encode())
