"""`benchmark`: times a config's real training step and sampler on synthetic batches."""

import json
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from anystep import runs, synthetic
from common.arrays import Params
from common.devices.parallel import Layout, put, require_fits
from common.pipeline import Knobs
from common.reporting.tables import Row, markdown_table
from common.sampling.sampler import Sampler
from common.storage.workdir import Run
from common.training import timing
from common.training.step import Trainer, peak_bytes


def run(config: ConfigDict, steps: list[str] | None, count: int | None) -> None:
    results = _measure(config, runs.whole_numbers(steps, "steps") if steps else (1,), count)
    if jax.process_index() == 0:
        print(*map(json.dumps, results), sep="\n")
        table = [{"": name} | {f"{x['steps']} steps": x[name] for x in results} for name in results[0]]
        print(markdown_table(table), file=sys.stderr)


def _measure(config: ConfigDict, step_counts: tuple[int, ...], count: int | None) -> list[Row]:
    jax.config.update("jax_enable_compilation_cache", False)  # or the compile time would be the cache's
    run = synthetic.assumed_run(config)
    trainer = Trainer(runs.build(run))
    require_fits(trainer.state_bytes_per_device, "The training state")
    training, params = _time_training(run, trainer)
    return [training | sampling for sampling in _time_sampling(run, trainer, params, step_counts, count)]


def _time_training(run: Run, trainer: Trainer) -> tuple[Row, Params]:
    config, layout, pipeline, last = run.config, trainer.layout, trainer.pipeline, run.config.steps - 1
    shapes = synthetic.batch_shapes(run.data, pipeline, config.batch_size // jax.process_count())
    batch, frozen = synthetic.made_up((shapes, synthetic.frozen_shapes(pipeline.frozen_for_training(shapes))))
    batch, frozen = layout.put_batch(batch), layout.enter(put(frozen, layout.replicated))
    state = layout.enter(trainer.initial_state())
    compile_seconds = timing.seconds(lambda: trainer.executable(last, state, frozen, batch))
    executable = trainer.executable(last, state, frozen, batch)

    unread = None

    def step() -> object:
        """As in training, the host waits only for the step before."""
        nonlocal state, unread
        previous, (state, unread) = unread, trainer.step(last, state, frozen, batch)
        return previous

    seconds = timing.typical_seconds(step)
    jax.block_until_ready(state)
    # XLA counts a loop's body once, and one device's share.
    flops = (executable.cost_analysis() or {}).get("flops", 0) * config.accumulate
    share = flops / seconds / timing.matmul_rate(jnp.dtype(config.precision))
    counted = {"train_flops_per_step": flops * layout.mesh.size, "share_of_matmul_rate": share} if flops else {}
    return {
        "device": f"{layout.mesh.size} × {jax.devices()[0].device_kind}",
        "precision": config.precision,
        "batch_size": config.batch_size,
        "train_seconds_per_step": seconds,
        "train_images_per_second": config.batch_size / seconds,
        "compile_seconds": compile_seconds,
        "peak_memory_bytes": peak_bytes(executable),
        "state_bytes_per_device": trainer.state_bytes_per_device,
        **counted,  # which not every backend does
    }, layout.leave(state.ema)


def _time_sampling(
    run: Run, trainer: Trainer, params: Params, step_counts: tuple[int, ...], count: int | None
) -> Iterator[Row]:
    """Up to the network's last output: an autoencoder's decoding is left out."""
    pipeline, layout = trainer.pipeline, Layout(trainer.layout.mesh)
    count = -(-(count or run.config.batch_size) // layout.mesh.size) * layout.mesh.size
    frozen = synthetic.made_up(synthetic.frozen_shapes(pipeline.frozen_for_sampling()))
    weights = jax.device_put(pipeline.blueprint.as_read(params), layout.replicated), put(frozen, layout.replicated)
    sampling = pipeline.chosen_sampling()
    generate = Sampler(sampling, layout)

    def seconds(count: int, calls: int) -> float:
        rows = synthetic.made_up(synthetic.request_shapes(run.data, pipeline, count))
        rows, indices = put((rows, np.arange(count)), layout.by_row)
        knobs = Knobs(calls, float(run.guidance))
        return timing.typical_seconds(lambda: generate(*weights, rows, indices, np.uint32(0), knobs))

    for calls in map(sampling.calls, step_counts):
        for_batch = seconds(count, calls)
        yield {
            "steps": calls,
            "sample_batch_size": count,
            "sample_seconds_per_batch": for_batch,
            "sample_images_per_second": count / for_batch,
            "sample_seconds_for_one": seconds(layout.mesh.size, calls),  # one image on each device
        }
