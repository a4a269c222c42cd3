"""`derivatives`: the DDE's error against the JVP on a checkpoint, over ε and precision, and what each costs."""

import functools
import json
import sys
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from etils import epath

from anystep import data, runs
from common.arrays import Params, row_keys
from common.data import Batch
from common.errors import require
from common.networks.backend import compiler
from common.pipeline import Loaded, Pipeline, load_all
from common.reporting.plots import line_plot
from common.reporting.tables import Row, markdown_table, write_csv
from common.storage.ownership import Output
from common.training import timing
from configs.base import PRECISIONS
from input_pipeline import loader
from tim.derivatives import finite_difference, push_forward
from tim.losses import draw_rows
from tim.objectives import OBJECTIVES

EPSILONS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05)  # the paper's Table 10
DEFAULT_COUNT = 32


def run(workdir: str, overrides: Mapping[str, str], out: str, count: int | None) -> None:
    output = Output(epath.Path(out).expanduser(), "derivatives")
    output.require_replaceable()
    model = runs.open_model(workdir, overrides)
    require(model.run.config.get("method") != "sdb", "An SDB model has no df/dt. Give a TiM or an any-step bridge.")
    dataset = data.of_run(model.run, workdir, overrides, "train", accept=True)
    batches = loader.train_batches(dataset, batch_size=count or DEFAULT_COUNT, seed=0)
    batch = {name: x for name, x in model.pipeline.on_host(next(batches)).items() if name != "caption"}
    batches.close()
    frozen = load_all(model.pipeline.frozen_for_data(batch))

    results, truth = [], None
    for precision in PRECISIONS:
        derivative = compiler.jit(
            functools.partial(_derivative, runs.build(model.run.with_fields(precision=precision)))
        )
        for epsilon in None, *EPSILONS:
            call = functools.partial(derivative, model.params, frozen, batch, epsilon)
            value = call()
            truth = value if truth is None else truth
            if epsilon in (None, EPSILONS[0]):  # the cost is the same for every ε
                seconds = timing.typical_seconds(call, budget=0.5)
            error = float(jnp.linalg.norm(value - truth) / jnp.linalg.norm(truth))
            kind = {"derivative": "dde" if epsilon else "jvp", "precision": precision, "epsilon": epsilon}
            results.append(kind | {"relative_error": error, "seconds": seconds})
            print(json.dumps(results[-1]))
    print(markdown_table(results), file=sys.stderr)
    with output.replacing({"workdir": workdir, "checkpoint_step": model.step}) as staging:
        _write(staging, results)


def _derivative(pipeline: Pipeline, params: Params, frozen: Loaded, batch: Batch, epsilon: float | None) -> jax.Array:
    """df/dt for a batch in which every row has r < t. An `epsilon` of None takes the JVP."""
    keys = row_keys(jax.random.key(0), jnp.arange(len(next(iter(batch.values())))))
    network, transport, x, condition = pipeline.flow(params, batch, keys, frozen)
    rows = draw_rows(OBJECTIVES["transition"](diffusion_share=0.0), transport, x, condition, keys)
    if epsilon is None:
        return push_forward(lambda *inputs: (network(*inputs), None), transport, rows)[1]
    return finite_difference(network, transport, rows, epsilon)


def _write(folder: epath.Path, results: list[Row]) -> None:
    (folder / "derivatives.md").write_text(markdown_table(results) + "\n")
    write_csv(results, folder / "derivatives.csv")
    series: dict[str, tuple[list, list]] = {}
    for result in results[1:]:  # the first is the yardstick
        xs, ys = series.setdefault(f"{result['derivative'].upper()}, {result['precision']}", ([], []))
        for epsilon in [result["epsilon"]] if result["epsilon"] else (EPSILONS[0], EPSILONS[-1]):
            xs.append(epsilon)
            ys.append(result["relative_error"])
    labels = {"x_label": "ε", "y_label": "Relative error against the JVP in float32"}
    line_plot(folder / "derivatives.png", series, **labels, log_x=True, log_y=True)
