"""`benchmark`: times a config's real training step and sampler on synthetic batches."""

import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from commands import setup
from common import compiler, timing
from common.arrays import row_keys
from common.config import sides
from common.data import Batch, DataSpec, to_float
from common.evaluation.tables import markdown_table
from common.model import CONDITIONS
from common.parallel import put, require_fits
from common.pipeline import Frozen, Knobs, Pipeline
from common.step import Trainer, peak_bytes
from common.workdir import Run
from input_pipeline import sources


def synthetic_run(config: ConfigDict) -> Run:
    """Only a built-in source with a size of its own is opened. For the rest, the config implies the shapes."""
    if not config.data.image_size:
        return Run(config, sources.open_dataset(config.data).spec)
    size, channels = sides(config.data.image_size), config.data.channels or 3
    if config.pipeline == "bridge":
        return Run(config, DataSpec(*size, channels, source_channels=channels))
    captioned = bool(config.data.buckets)  # of the shipped configs, those for text have buckets
    return Run(config, DataSpec(*size, channels, () if captioned else tuple(map(str, range(1000))), 0, captioned))


def synthetic_batch(run: Run, pipeline: Pipeline, count: int) -> Batch:
    """A batch as prepared data would give it."""
    random, data = np.random.default_rng(0), run.data
    batch: Batch = {"image": random.integers(256, size=(count, data.height, data.width, data.channels), dtype=np.uint8)}
    if data.source_channels:
        batch["source"] = random.integers(256, size=(*batch["image"].shape[:3], data.source_channels), dtype=np.uint8)
    if data.class_names:
        batch["label"] = random.integers(len(data.class_names), size=count, dtype=np.int32)
    shapes = {name: shape.update(shape=(count, *shape.shape)) for name, shape in pipeline.encoded_shapes.items()}
    return batch | _made_up(shapes)


def _made_up(shapes: Any) -> Any:
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: (0.02 * random.standard_normal(x.shape, np.float32)).astype(x.dtype), shapes)


def _stand_ins(frozen: dict[str, Frozen]) -> dict[str, Any]:
    return {name: _made_up(part.shapes) for name, part in frozen.items()}


def run(config: ConfigDict, steps: list[str] | None, count: int | None) -> None:
    step_counts = setup.whole_numbers(steps, "steps") if steps else (1,)
    jax.config.update("jax_enable_compilation_cache", False)  # or the compile time would be the cache's
    run = synthetic_run(config)
    pipeline = setup.build(run)
    trainer = Trainer(config, pipeline)
    require_fits(trainer.state_bytes_per_device, "The training state")
    training, params = _time_training(run, trainer)
    results = [training | sampling for sampling in _time_sampling(run, trainer, params, step_counts, count)]
    if jax.process_index() == 0:
        print(*map(json.dumps, results), sep="\n")
        table = [{"": name} | {f"{x['steps']} steps": x[name] for x in results} for name in results[0]]
        print(markdown_table(table), file=sys.stderr)


def _time_training(run: Run, trainer: Trainer) -> tuple[dict[str, Any], Any]:
    config, layout = run.config, trainer.layout
    batch = layout.put_batch(synthetic_batch(run, trainer.pipeline, config.batch_size // jax.process_count()))
    frozen = layout.enter(put(_stand_ins(trainer.pipeline.frozen_for_training(batch)), layout.replicated))
    state = layout.enter(trainer.initial_state())
    compile_seconds = timing.seconds(lambda: trainer.executable(state, frozen, batch))
    executable = trainer.executable(state, frozen, batch)

    def step() -> Any:
        nonlocal state
        state, metrics = trainer.step(state, frozen, batch)
        return state, metrics

    seconds = timing.typical_seconds(step)
    # XLA counts a loop's body once, and one device's share.
    flops = executable.cost_analysis()["flops"] * config.accumulate
    return {
        "device": f"{layout.mesh.size} × {jax.devices()[0].device_kind}",
        "precision": config.precision,
        "batch_size": config.batch_size,
        "train_seconds_per_step": seconds,
        "train_images_per_second": config.batch_size / seconds,
        "compile_seconds": compile_seconds,
        "peak_memory_bytes": peak_bytes(executable),
        "state_bytes_per_device": trainer.state_bytes_per_device,
        "train_flops_per_step": flops * layout.mesh.size,
        "share_of_matmul_rate": flops / seconds / timing.matmul_rate(jnp.dtype(config.precision)),
    }, layout.leave(state.ema)


def _time_sampling(run: Run, trainer: Trainer, params: Any, step_counts: tuple[int, ...], count: int | None) -> Any:
    """Up to the network's last output: an autoencoder's decoding is left out."""
    pipeline, layout = trainer.pipeline, trainer.layout
    count = -(-(count or run.config.batch_size) // layout.mesh.size) * layout.mesh.size
    frozen = _stand_ins({name: part for name, part in pipeline.frozen_for_sampling.items() if name != "decoder"})
    weights = put((pipeline.blueprint.as_read(params), frozen), layout.replicated)
    sampling = pipeline.sampling(run.config.sampler, (run.data.height, run.data.width))

    @compiler.jit
    def generate(params: Any, frozen: Any, rows: Batch, indices: jax.Array, knobs: Knobs) -> jax.Array:
        return sampling.generate(params, frozen, rows, row_keys(jax.random.key(0), indices), knobs)

    def seconds(count: int, calls: int) -> float:
        batch = synthetic_batch(run, pipeline, count)
        rows = {name: to_float(x) if name == "source" else x for name, x in batch.items() if name in CONDITIONS}
        inputs, knobs = put((rows, np.arange(count)), layout.by_row), Knobs(calls, run.guidance)
        return timing.typical_seconds(lambda: generate(*weights, *inputs, knobs))

    for calls in map(sampling.calls, step_counts):
        for_batch = seconds(count, calls)
        yield {
            "steps": calls,
            "sample_batch_size": count,
            "sample_seconds_per_batch": for_batch,
            "sample_images_per_second": count / for_batch,
            "sample_seconds_for_one": seconds(layout.mesh.size, calls),  # one image on each device
        }
