"""`plan`: what a config needs on H100s, read from the programs that XLA compiles for them on a machine with none."""

import dataclasses
import json
import math
import sys

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from anystep import requests, runs, synthetic
from common.arrays import Shapes
from common.choices import parse
from common.config import override
from common.errors import UserError
from common.log import log
from common.pipeline import Knobs
from common.planning import h100
from common.planning.advice import flags_to_fit
from common.planning.floor import cost_of
from common.reporting.tables import Row, markdown_table
from common.sampling.sampler import Sampler
from common.storage.ownership import Output
from common.storage.workdir import Run
from common.training.forecast import in_words
from common.training.step import Trainer, peak_bytes
from input_pipeline import opening
from input_pipeline.buckets import scaled_batch_size


def run(config: ConfigDict, gpus: int, count: int | None, out: str | None) -> None:
    output = Output(epath.Path(out).expanduser(), "plan") if out else None
    if output:
        output.require_replaceable()
    if parse(config.parallel, "parallel").name == "pmap":  # which cannot be compiled ahead, and does the same work
        config = override(config, {"parallel": "mesh"})
    with h100.imagined(gpus):
        run, stored_keys = _read_data(config)
        trainer = Trainer(runs.build(run))
        runs.check_sizes(trainer.pipeline, opening.bucket_shapes(config.data))
        batch = _largest_batch(run, trainer, stored_keys)
        count = -(-(count or config.batch_size) // gpus) * gpus
        log.info("Compiling for %d × H100. A large network takes some minutes.", gpus)
        training, sampling = _training(trainer, batch), _sampling(run, trainer, count)

    programs = {"train": str(training.as_text()), "sample": str(sampling.as_text())}
    step, sample = map(cost_of, programs.values())
    peak, limit = peak_bytes(training), h100.usable_bytes()
    rows_in_step = len(next(iter(batch.values())))
    result = {
        "gpus": gpus,
        "batch_size": rows_in_step,
        "fits": peak <= limit,
        "peak_memory_bytes": peak,
        "usable_memory_bytes": limit,
        "state_bytes": trainer.state_bytes_per_device,
        **{f"{name}_per_step": value for name, value in dataclasses.asdict(step).items() if name != "seconds"},
        "floor_seconds_per_step": step.seconds,
        "floor_seconds_per_run": step.seconds * config.steps,
        "sample_count": count,
        "sample_fits": peak_bytes(sampling) <= limit,
        "sample_peak_memory_bytes": peak_bytes(sampling),
        "sample_flops": sample.flops,
        "sample_collective_bytes": sample.collective_bytes,
        "sample_floor_seconds": sample.seconds,
        "advice": flags_to_fit(trainer, rows_in_step, peak, limit) if peak > limit else "",
    }
    print(json.dumps(result))
    print(_summary(result, config.steps), file=sys.stderr)
    if output:
        with output.replacing(result) as staging:
            for name, text in programs.items():
                (staging / f"{name}.hlo").write_text(text)


def _read_data(config: ConfigDict) -> tuple[Run, set[str] | None]:
    """The run, and the keys of its examples if its data is on this machine."""
    try:
        dataset = opening.open_dataset(config.data)
    except UserError as error:
        run = synthetic.assumed_run(config)
        kind = "pairs" if run.data.source_channels else "captions" if run.data.captioned else "1,000 classes"
        log.info("Assuming prepared data with %s, since the config's cannot be read here: %s", kind, error)
        return run, None
    return Run(config, dataset.spec), set(next(requests.examples(dataset, 1)))


def _largest_batch(run: Run, trainer: Trainer, stored_keys: set[str] | None) -> Shapes:
    size, count = (run.data.height, run.data.width), run.config.batch_size
    if buckets := opening.bucket_shapes(run.config.data):
        base, size = size, max(buckets, key=math.prod)
        count = scaled_batch_size(count, base, size, trainer.row_multiple)
        log.info("Each bucket has a program of its own. This is the largest: %d images of %dx%d.", count, *size)
    shapes = synthetic.batch_shapes(run.data, trainer.pipeline, count, size)
    # Without latents, the step runs the autoencoder.
    return {name: x for name, x in shapes.items() if name != "latent" or stored_keys is None or name in stored_keys}


def _placed[Tree](shapes: Tree, sharding: jax.sharding.Sharding) -> Tree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def _training(trainer: Trainer, batch: Shapes) -> jax.stages.Compiled:
    """The run's last step, which has every term of the loss."""
    layout, frozen = trainer.layout, synthetic.frozen_shapes(trainer.pipeline.frozen_for_training(batch))
    arguments = trainer.abstract_state, _placed(frozen, layout.replicated), _placed(batch, layout.by_row)
    return h100.compiled(trainer.jitted(trainer.config.steps - 1), *arguments)


def _sampling(run: Run, trainer: Trainer, count: int) -> jax.stages.Compiled:
    pipeline, layout = trainer.pipeline, trainer.layout
    weights = jax.eval_shape(pipeline.blueprint.as_read, pipeline.blueprint.shapes)
    whole = _placed((weights, synthetic.frozen_shapes(pipeline.frozen_for_sampling())), layout.replicated)
    requests = synthetic.request_shapes(run.data, pipeline, count), np.zeros(count, np.int32)
    settings = np.uint32(0), jax.tree.map(jax.numpy.asarray, Knobs(1))
    sampler = Sampler(pipeline.chosen_sampling(), layout)
    arguments = *whole, *_placed(requests, layout.by_row), *_placed(settings, layout.replicated)
    return h100.compiled(sampler.leg, *arguments, _placed(sampler.state_shapes(count), layout.by_row))


def _summary(result: Row, steps: int) -> str:
    def row(name: str, peak: int, flops: float, collective_bytes: int, seconds: float) -> Row:
        figures = {"Memory, GiB": peak / 2**30, "TFLOP": flops / 1e12, "Collectives, GB": collective_bytes / 1e9}
        return {"On each GPU": name, **figures, "Floor, ms": seconds * 1e3}

    step = "peak_memory_bytes flops_per_step collective_bytes_per_step floor_seconds_per_step"
    sample = "sample_peak_memory_bytes sample_flops sample_collective_bytes sample_floor_seconds"
    table = [
        row(f"A step of {result['batch_size']} images", *(result[name] for name in step.split())),
        row(f"One call on {result['sample_count']} images", *(result[name] for name in sample.split())),
    ]
    memory = f"the {result['usable_memory_bytes'] / 2**30:.1f} GiB that JAX takes of an H100"
    lines = [
        markdown_table(table),
        f"The run fits in {memory}." if result["fits"] else f"The run does not fit in {memory}. {result['advice']}",
        f"Its {steps:,} steps take at least {in_words(result['floor_seconds_per_run'])}. That is a floor, and real "
        "runs are slower: it leaves out the host, the data and the time of collectives.",
    ]
    return "\n".join(lines + ([] if result["sample_fits"] else ["So many samples do not fit at once. Lower --count."]))
