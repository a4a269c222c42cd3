"""Training batches for a conversion without data: jumps on the paths of the weights that it began with."""

import functools
import itertools
import math
from collections.abc import Generator

import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from common.arrays import Params, row_keys
from common.data import Batch
from common.devices.parallel import AXES, Layout
from common.networks.backend import compiler
from tim.pipeline import TimPipeline

MOST_BLOCKS, POOL_BYTES = 16, 2**31  # so many batches of paths take turns, so that no path comes twice in a row
_STREAM = 2  # of the seed's keys; the trainer has 0 and 1

Batches = Generator[Batch, None, None]


def pool_size(pipeline: TimPipeline) -> int:
    """Each round of training begins by solving so many batches of paths, one in each step."""
    assert pipeline.paths
    block_bytes = 8 * pipeline.paths.jumps * pipeline.run.config.batch_size * math.prod(pipeline.training_shape)
    return min(max(POOL_BYTES // block_bytes, 1), MOST_BLOCKS)


def batches(pipeline: TimPipeline, teacher: Params, mesh: Mesh, start: int) -> Batches:
    """This host's rows, from step `start` on. A row depends on the seed, the step and its place alone."""
    config, paths = pipeline.run.config, pipeline.paths
    assert paths
    # Each host solves its own rows, with no collective that could cross the training step's.
    layout = Layout(Mesh(np.array(mesh.local_devices)[:, None], AXES, axis_types=(AxisType.Auto,) * 2))
    weights = jax.device_put(pipeline.blueprint.as_read(teacher), layout.replicated)
    rows = np.arange(config.batch_size).reshape(jax.process_count(), -1)[jax.process_index()]

    def solve(weights: Params, block: jax.Array, rows: jax.Array) -> Batch:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(config.seed), _STREAM), block)
        return pipeline.path_examples(weights, row_keys(key, rows))

    solved = compiler.jit(layout.on_each_device(solve, (P(), P(), layout.by_row.spec), P(None, AXES)))
    pool = pool_size(pipeline)

    @functools.lru_cache(pool)
    def block(number: int) -> Batch:
        return jax.device_get(solved(weights, np.int32(number), jax.device_put(rows, layout.by_row)))

    def batch(step: int) -> Batch:
        visit, slot = divmod(step, pool)
        examples = block(visit // (paths.jumps * paths.passes) * pool + slot)
        return {name: x[(visit + rows) % paths.jumps, np.arange(len(rows))] for name, x in examples.items()}

    yield from map(batch, itertools.count(start))
