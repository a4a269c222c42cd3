"""`train`: joins a config's data, pipeline and evaluation to the one training loop."""

import dataclasses
import functools
from collections.abc import Generator, Mapping

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from anystep import binding, data, requests, runs, without_data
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
from tim import conversion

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
    if without_data.is_asked(config):
        trainer = _trainer(without_data.described(config, overrides, earlier, has_checkpoint(folder)), earlier, folder)
        job = without_data.job(trainer, folder, functools.partial(_inherited, trainer.pipeline))
    else:
        job = _job_on_data(config, earlier, folder, stored_source, accept_changed_data, listing)
    if signal := loop.train(job):
        return 128 + signal
    if config.sample_every:
        log.info("Samples at %s steps are in %s.", config.sample_steps, folder / "samples" / "latest.png")
    return 0


def _trainer(run: Run, earlier: Run | None, folder: epath.Path) -> Trainer:
    pipeline = runs.build(run)
    pipeline.run = run = binding.settled(pipeline)
    trainer = Trainer(pipeline)
    if earlier and has_checkpoint(folder):
        continuing.check_resumable(folder, binding.bound_run(earlier), run)
    elif earlier:
        continuing.check_inheritable(binding.bound_run(earlier), run)
    return trainer


def _job_on_data(
    config: ConfigDict,
    earlier: Run | None,
    folder: epath.Path,
    stored_source: bool,
    accept_changed_data: bool,
    listing: Listing | None,
) -> loop.Job:
    dataset, held_out, record_data = data.for_training(
        config, folder, stored_source, accept_changed_data, listing, earlier
    )
    spec = _with_source_statistics(dataset, earlier if has_checkpoint(folder) else None)
    examples = requests.examples(dataset, EXAMPLES_FOR_STATISTICS)
    trainer = _trainer(runs.pipeline_class(config).fitted(Run(config, spec), examples, earlier), earlier, folder)
    pipeline, run = trainer.pipeline, trainer.pipeline.run
    pipeline.stored = dataset.constants
    _check_data(pipeline, dataset)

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

    preview = requests.previewed(run, held_out or dataset)

    def scored() -> Dataset:
        on_train = config.evaluate_split == "train"
        return dataset if on_train else data.untrained(held_out, dataset, config, folder, accept_changed_data)

    scores = evaluate.during_training(run, folder, scored) if config.evaluate_every else lambda model: {}
    inherited = functools.partial(_inherited, pipeline)
    announce = functools.partial(summary.announce, config.data.source, dataset, held_out)
    return loop.Job(trainer, folder, batches, preview, scores, inherited, record_data, announce)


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
    if conversion.begins_jumps(pipeline.run.config, parent.run.config):
        weights = pipeline.blueprint.abstract.ignoring_interval(weights)
    for name, value in weights.items():
        wanted = pipeline.blueprint.shapes.get(name)
        require(
            wanted is not None and wanted.shape == value.shape,
            f"{name} of {folder} does not fit this run. Use data with the same channels and conditions.",
        )
    return weights
