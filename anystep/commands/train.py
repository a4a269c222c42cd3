"""`train`: joins a config's data, pipeline and evaluation to the one training loop."""

import dataclasses
import functools
from collections.abc import Generator, Mapping

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from anystep import binding, data, requests, runs
from anystep.commands import evaluate
from bridge import likeness
from common.arrays import Params
from common.config import override
from common.data import Batch, DataSpec, to_float
from common.errors import require
from common.log import log
from common.pipeline import Pipeline
from common.sampling.model import NEEDED_FOR_GUIDANCE
from common.storage.workdir import Run, has_checkpoint, read_run
from common.training import continuing, loop
from common.training.step import Trainer
from input_pipeline import loader, summary
from input_pipeline.dataset import Dataset
from input_pipeline.sources.listing import Listing

EXAMPLES_FOR_STATISTICS = 2000
SOURCES_FOR_STATISTICS = 128


def run(
    config: ConfigDict | None,
    overrides: Mapping[str, object],
    workdir: str,
    accept_changed_data: bool,
    listing: Listing | None = None,
) -> int:
    """The exit status: 0, or 128 + the signal that stopped it. A `listing` takes the place of data.source."""
    folder, stored_source = epath.Path(workdir).expanduser(), config is None and "data.source" not in overrides
    if config is None:
        require((folder / "config.json").exists(), f"{folder} holds no run to resume. To begin one, add --config=FILE.")
        config = override(read_run(folder).config, overrides)
    else:
        config = continuing.inheriting(config, overrides, folder)
    continuing.check_folder(folder)
    config = continuing.keeping_data_rules(config, overrides, folder)
    earlier = continuing.earlier_run(config, folder)
    if earlier:
        dataclasses.replace(earlier, config=config).require_plugins(binding.tables(config))
    dataset, held_out, record_data = data.for_training(
        config, folder, stored_source, accept_changed_data, listing, earlier
    )
    spec = _with_source_statistics(dataset, earlier if has_checkpoint(folder) else None)
    examples = requests.examples(dataset, EXAMPLES_FOR_STATISTICS)
    pipeline = runs.build(runs.pipeline_class(config).fitted(Run(config, spec), examples, earlier))
    pipeline.run = run = binding.settled(pipeline)
    pipeline.stored = dataset.constants
    trainer = Trainer(pipeline)
    _check_data(pipeline, dataset)
    if earlier and has_checkpoint(folder):
        continuing.check_resumable(folder, binding.bound_run(earlier), run)
    elif earlier:
        continuing.check_inheritable(binding.bound_run(earlier), run)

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
        on_train = config.evaluate_split == "train"
        return dataset if on_train else data.untrained(held_out, dataset, config, folder, accept_changed_data)

    scores = evaluate.during_training(run, folder, scored) if config.evaluate_every else lambda model: {}
    inherited = functools.partial(_inherited, pipeline)
    announce = functools.partial(summary.announce, config.data.source, dataset, held_out)
    if signal := loop.train(loop.Job(trainer, folder, batches, preview, scores, inherited, record_data, announce)):
        return 128 + signal
    if config.sample_every:
        log.info("Samples at %s steps are in %s.", config.sample_steps, folder / "samples" / "latest.png")
    return 0


def _with_source_statistics(dataset: Dataset, resumed: Run | None) -> DataSpec:
    if not dataset.spec.source_channels:
        return dataset.spec
    sources = (to_float(example["source"]) for example in requests.examples(dataset, SOURCES_FOR_STATISTICS))
    statistics = resumed.data.source_statistics if resumed else likeness.statistics(sources)
    return dataclasses.replace(dataset.spec, source_statistics=statistics)


def _check_data(pipeline: Pipeline, dataset: Dataset) -> None:
    run = pipeline.run
    runs.check_sizes(pipeline, dataset.indices_by_shape())
    for field, stored in dataset.encoders.items():
        message = f"{run.config.data.source} was prepared with {field} {stored}. Set --config.{field} to that."
        require(runs.encoders(run).get(field) == stored, message)
    pipeline.chosen_sampling()
    if run.guidance != run.config.get("guidance", 1.0):
        log.warning("Samples will be unguided. %s", NEEDED_FOR_GUIDANCE)


def _inherited(pipeline: Pipeline) -> Params | None:
    if not (folder := pipeline.run.config.init_from):
        return None
    parent = runs.open_model(folder, {})
    weights = pipeline.inherit(jax.tree.map(np.asarray, parent.params), parent.run.data)
    for name, value in weights.items():
        wanted = pipeline.blueprint.shapes.get(name)
        require(
            wanted is not None and wanted.shape == value.shape,
            f"{name} of {folder} does not fit this run. Use data with the same channels and conditions.",
        )
    return weights
