"""`train`: joins a config's data, pipeline and evaluation to the one training loop."""

import functools
from collections.abc import Generator, Mapping

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from anystep import data, requests, runs
from anystep.commands import evaluate
from common.config import override
from common.data import Batch
from common.errors import require, unknown
from common.log import log
from common.networks.blueprint import Params
from common.pipeline import Pipeline, with_stored
from common.sampling.model import NEEDED_FOR_GUIDANCE, Model
from common.storage.workdir import (
    Run,
    check_folder,
    check_inheritable,
    check_trainable,
    has_checkpoint,
    inheriting,
    locate,
    read_run,
)
from common.training import loop
from common.training.step import Trainer
from input_pipeline import loader, opening
from input_pipeline.dataset import Dataset

EXAMPLES_FOR_STATISTICS = 2000


def run(config: ConfigDict | None, overrides: Mapping[str, str], workdir: str, accept_changed_data: bool) -> int:
    folder = epath.Path(workdir).expanduser()
    if config is not None:
        return train(inheriting(config, overrides, folder), folder, accept_changed_data)
    require((folder / "config.json").exists(), f"{folder} holds no run to resume. To begin one, add --config=FILE.")
    stored = override(read_run(folder).config, overrides)
    return train(stored, folder, accept_changed_data, stored_source="data.source" not in overrides)


def train(config: ConfigDict, folder: epath.Path, accept_changed_data: bool, stored_source: bool = False) -> int:
    """The exit status: 0, or 128 + the signal that stopped it."""
    check_folder(folder)
    dataset, held_out, record_data = data.for_training(config, folder, stored_source, accept_changed_data)
    examples = requests.examples(dataset, EXAMPLES_FOR_STATISTICS)
    run = runs.package(config, "pipeline").fit_to_data(Run(config, dataset.spec), examples, folder)
    pipeline = with_stored(runs.build(run), dataset.constants)
    trainer = Trainer(run.config, pipeline)
    _check_data(run, pipeline, dataset)
    check_trainable(folder, run)
    if config.init_from and not has_checkpoint(folder):
        check_inheritable(read_run(locate(config.init_from)), run)

    def batches(start_step: int) -> Generator[Batch, None, None]:
        return loader.train_batches(
            dataset,
            batch_size=config.batch_size,
            seed=config.seed,
            start_step=start_step,
            multiple=trainer.row_multiple,
            process_index=jax.process_index(),
            process_count=jax.process_count(),
        )

    shown = held_out or dataset
    preview = list(requests.for_run(run, shown, 20 if run.data.width <= 32 else 8)) if config.sample_every else []

    def scored() -> Dataset:
        if config.evaluate_split not in opening.SPLITS:
            raise unknown("evaluate_split", config.evaluate_split, opening.SPLITS)
        return (
            dataset
            if config.evaluate_split == "train"
            else data.untrained(held_out, dataset, config, folder, accept_changed_data)
        )

    scores = evaluate.during_training(run, folder, scored) if config.evaluate_every else lambda model: {}
    job = loop.Job(run, trainer, batches, preview, scores, functools.partial(_inherited, run, pipeline), record_data)
    if signal := loop.train(job, folder):
        return 128 + signal
    if config.sample_every:
        log.info("Samples at %s steps are in %s.", config.sample_steps, folder / "samples" / "latest.png")
    return 0


def _check_data(run: Run, pipeline: Pipeline, dataset: Dataset) -> None:
    runs.check_sizes(run, pipeline, dataset.indices_by_shape())
    for field, stored in dataset.encoders.items():
        message = f"{run.config.data.source} was prepared with {field} {stored}. Set --config.{field} to that."
        require(runs.encoders(run).get(field) == stored, message)
    Model(run, pipeline, {}, 0).sampling()
    if run.guidance != run.config.get("guidance", 1.0):
        log.warning("Samples will be unguided. %s", NEEDED_FOR_GUIDANCE)


def _inherited(run: Run, pipeline: Pipeline) -> Params | None:
    if not run.config.init_from:
        return None
    parent = runs.open_model(run.config.init_from, {})
    weights = pipeline.inherit(jax.tree.map(np.asarray, parent.params), parent.run.data)
    for name, value in weights.items():
        wanted = pipeline.blueprint.shapes.get(name)
        require(
            wanted is not None and wanted.shape == value.shape,
            f"{name} of {run.config.init_from} does not fit this run. Use data with the same channels and conditions.",
        )
    return weights
