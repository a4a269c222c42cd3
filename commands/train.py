"""`train`: joins a config's data, pipeline and evaluation to the one training loop."""

import functools
from collections.abc import Collection, Generator

import jax
import numpy as np
from absl import logging
from etils import epath
from ml_collections import ConfigDict

from commands import evaluate, rows, setup, superseded
from common import loop
from common.data import Batch
from common.errors import require
from common.model import NEEDED_FOR_GUIDANCE, Model
from common.modules import Params
from common.pipeline import Pipeline
from common.step import Trainer
from common.workdir import Run, check_inheritable, check_trainable, has_checkpoint, locate, read_run
from input_pipeline import loader, sources
from input_pipeline.dataset import Dataset

EXAMPLES_FOR_STATISTICS = 2000


def run(config: ConfigDict, overrides: Collection[str], workdir: str) -> int:
    folder = epath.Path(workdir).expanduser()
    return train(superseded.keep(config, overrides, folder), folder)


def train(config: ConfigDict, folder: epath.Path) -> int:
    """The exit status: 0, or 128 + the signal that stopped it."""
    dataset = sources.open_dataset(config.data)
    examples = rows.examples(dataset, EXAMPLES_FOR_STATISTICS)
    run = setup.package(config, "pipeline").fit_to_data(Run(config, dataset.spec), examples, folder)
    pipeline = setup.build(run)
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

    shown = (rows.needs_data(run) and sources.open_dataset(config.data, "held_out")) or dataset
    preview = list(rows.for_run(run, shown, 20 if run.data.width <= 32 else 8)) if config.sample_every else []
    scores = evaluate.during_training(run, folder) if config.evaluate_every else lambda model: {}
    job = loop.Job(run, trainer, batches, preview, scores, functools.partial(_inherited, run, pipeline))
    if signal := loop.train(job, folder):
        return 128 + signal
    if config.sample_every:
        logging.info("Samples at %s steps are in %s.", config.sample_steps, folder / "samples" / "latest.png")
    return 0


def _check_data(run: Run, pipeline: Pipeline, dataset: Dataset) -> None:
    setup.check_sizes(run, pipeline, dataset.indices_by_shape())
    for field, stored in dataset.encoders.items():
        message = f"{run.config.data.source} was prepared with {field} {stored}. Set --config.{field} to that."
        require(setup.encoders(run).get(field) == stored, message)
    Model(run, pipeline, {}, 0).sampling()
    if run.guidance != run.config.get("guidance", 1.0):
        logging.warning("Samples will be unguided. %s", NEEDED_FOR_GUIDANCE)


def _inherited(run: Run, pipeline: Pipeline) -> Params | None:
    if not run.config.init_from:
        return None
    parent = setup.open_model(run.config.init_from, {})
    weights = pipeline.inherit(jax.tree.map(np.asarray, parent.params), parent.run.data)
    for name, value in weights.items():
        wanted = pipeline.blueprint.shapes.get(name)
        require(
            wanted is not None and wanted.shape == value.shape,
            f"{name} of {run.config.init_from} does not fit this run. Use data with the same channels and conditions.",
        )
    return weights
