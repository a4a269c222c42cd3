"""`sweep`: trains, evaluates and compares the variants of one config. Run it again to resume."""

import contextlib
import sys

import jax
from absl import logging
from etils import epath
from ml_collections import ConfigDict

from commands import compare, evaluate, export, setup, train
from common.config import override, run_file
from common.errors import require
from common.jsonl import read_lines
from common.workdir import WEIGHTS, read_run

SAMPLING_FIELDS = ("sampler", "guidance", "guidance_interval")


def run(config: ConfigDict, sweep: str, workdir: str, seeds: list[str] | None) -> int:
    root = epath.Path(workdir).expanduser()
    variants = run_file(sweep, setup.SHIPPED_CONFIGS / "sweeps", "get_sweep")()
    configs = {
        root / f"{name}_seed_{seed}": override(config, changes | {"seed": seed})
        for seed in (setup.whole_numbers(seeds, "seeds", least=0) if seeds else [config.seed])
        for name, changes in variants.items()
    }
    trained: dict[str, epath.Path] = {}
    for number, (folder, variant) in enumerate(configs.items(), 1):
        logging.info("Run %d of %d: %s", number, len(configs), folder)
        sampling = {field: variant[field] for field in SAMPLING_FIELDS if field in variant}
        # Variants that differ only in how they sample share one training.
        first = trained.setdefault(repr({k: v for k, v in variant.to_dict().items() if k not in sampling}), folder)
        if first == folder:
            if status := train.run(variant, str(folder)):
                return status
        elif jax.process_index() == 0 and not (folder / WEIGHTS).exists():
            export.run(str(first), sampling, str(folder))
        require(not (folder / WEIGHTS).exists() or read_run(folder).config.steps == variant.steps, _stale(folder))
        if not _is_scored(folder, variant):
            settings = sampling | {field: variant[field] for field in variant if field.startswith("evaluate_")}
            model = setup.open_model(str(first), settings | {"features": variant.features})
            with contextlib.redirect_stdout(sys.stderr):
                evaluate.report(evaluate.scorer(model.run, folder)(model))
        jax.clear_caches()
    if jax.process_index() == 0:
        compare.run([str(folder) for folder in configs], str(root / "comparison"), {})
    return 0


def _stale(folder: epath.Path) -> str:
    return f"{folder} holds a copy of weights from a run of another length. Remove it and run again."


def _is_scored(folder: epath.Path, config: ConfigDict) -> bool:
    wanted = {"checkpoint_step": config.steps, "count": config.evaluate_count, "split": config.evaluate_split}
    scored = {
        line["steps"] for line in read_lines(folder / evaluate.RECORD) if wanted.items() <= line["protocol"].items()
    }
    return set(config.evaluate_steps) <= scored
