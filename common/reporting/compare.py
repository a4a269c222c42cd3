"""One table and one plot over runs."""

import collections
import contextlib
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from common.choices import parse
from common.config import flatten
from common.errors import UserError, require
from common.evaluation.results import DRAW, MEAN, OUTPUTS, RECORD, TITLES, headline, output_of
from common.reporting.plots import Series, line_plot
from common.reporting.tables import Row, column_names, markdown_table, number, write_csv
from common.storage.jsonl import read_lines
from common.storage.ownership import Output
from common.storage.workdir import read_run

FILES = ("comparison.md", "comparison.csv", "comparison.png")
SCORES = tuple("frechet fid sfid inception_score kid precision recall afd mse psnr ssim psnr_y ssim_y lpips".split())
MEASURED = (*SCORES, "loss", "images_per_second")
SEEDS = ("config.seed", "protocol.seed")


class _Run(NamedTuple):
    name: str
    settings: Row  # `config.*` and, if it was evaluated, `protocol.*`
    evaluations: list[Row]  # one for each number of sampling steps, after any for the source and the mean
    losses: dict[int, float]
    images_per_second: float | None


def compare(workdirs: Sequence[str], out: epath.PathLike) -> list[Row]:
    """Writes comparison.md, .csv and .png under `out`, and returns a row for each run and number of sampling steps."""
    require(workdirs and all(workdirs), "Name the runs to compare, as in --workdirs=A,B,C.")
    output = Output(epath.Path(out).expanduser(), "compare", only=FILES)
    output.require_replaceable()
    paths = list(dict.fromkeys(str(epath.Path(workdir)) for workdir in workdirs))
    parent = os.path.commonprefix([path[: path.rfind("/") + 1] for path in paths]).rpartition("/")[0]
    runs = [_read(epath.Path(path), path.removeprefix(f"{parent}/")) for path in paths]
    protocols = [_section(run.settings, "protocol.") for run in runs if run.evaluations]
    differing = _differing([_section(run.settings, "config.") for run in runs]) + _differing(protocols)
    for name in differing:
        _shorten_choices(runs, name)
    rows = [row for run in runs for row in _rows(run, differing)]

    parts = ["# Comparison", markdown_table(rows)]
    if set(_differing(protocols)) - set(SEEDS):
        parts.append("**These scores were made under different protocols.** The `protocol.*` columns say how.")
    if summary := summarise_seeds(rows):
        parts += ["## Mean ± standard deviation over seeds", markdown_table(summary)]
    if protocols:
        shared = [{"field": name, "value": str(value)} for name, value in protocols[0].items() if name not in differing]
        parts += ["## Shared by all scores", markdown_table(shared)]
    if warned := [run for run in runs if run.evaluations and "warning" in run.evaluations[0]]:
        warnings = [{"run": run.name, "warning": run.evaluations[0]["warning"]} for run in warned]
        parts += ["## Warnings", markdown_table(warnings)]

    with output.replacing({"workdirs": paths}) as staging:
        markdown, csv, png = (staging / name for name in FILES)
        markdown.write_text("\n\n".join([*parts, "![Comparison](comparison.png)\n"]))
        write_csv(rows, csv)
        _plot(png, runs, differing)
    return rows


def _shorten_choices(runs: Sequence[_Run], name: str) -> None:
    """Leaves out the arguments on which all the runs that have them agree."""
    with contextlib.suppress(UserError, KeyError):  # not a choice, or not in every run
        choices = [parse(str(run.settings[name]), name) for run in runs]
        distinct = {str(choice): choice.kwargs for choice in choices}.values()
        values = {key: [x[key] for x in distinct if key in x] for kwargs in distinct for key in kwargs}
        agreed = {key for key, found in values.items() if found.count(found[0]) == len(found) > 1}
        for run, choice in zip(runs, choices, strict=True) if agreed else ():
            run.settings[name] = str(
                choice._replace(kwargs={k: x for k, x in choice.kwargs.items() if k not in agreed})
            )


def _plot(path: epath.Path, runs: Sequence[_Run], differing: Sequence[str]) -> None:
    scored = [run for run in runs if run.evaluations]
    evaluations = [row for run in scored for row in run.evaluations]
    if scored and (score := headline(evaluations)):
        is_fid = score == "frechet" and all("fid" in row for row in evaluations if score in row)
        y_label = "FID" if is_fid else TITLES[score]
        labels = {"x_label": "Sampling steps (network calls)", "y_label": y_label}
        line_plot(path, _quality_curves(scored, differing, score), **labels, log_x=True, log_y=score == "frechet")
    else:
        series = {run.name: (list(run.losses), list(run.losses.values())) for run in runs}
        line_plot(path, series, x_label="Training step", y_label="Loss", log_y=True)


def summarise_seeds(rows: Sequence[Row]) -> list[Row]:
    """`mean ± standard deviation` for each group of `compare`'s rows that differ only in their seeds."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[repr(_without(row, "run", *SEEDS, *MEASURED))].append(row)
    summary = []
    for group in groups.values():
        if (seeds := len({row.get("config.seed") for row in group})) > 1:
            line = _without(group[0], "run", *SEEDS, *MEASURED) | {"seeds": seeds}
            for name in MEASURED:
                if None not in (values := [row.get(name) for row in group]):
                    measured = np.array(values, float)
                    line[name] = f"{number(measured.mean())} ± {measured.std(ddof=1):.2g}"
            summary.append(line)
    return summary


def _read(path: epath.Path, name: str) -> _Run:
    settings = flatten(read_run(path).config, "config.")
    logged = read_lines(path / "metrics.jsonl", step=int)
    losses = {line["step"]: line["loss"] for line in logged if "loss" in line}  # a resumed run's lines win
    speeds = [line["images_per_second"] for line in logged if line.get("images_per_second")]
    evaluations = {}
    if lines := read_lines(path / RECORD, steps=int, protocol=dict):
        protocol = max(reversed(lines), key=lambda line: line["protocol"].get("checkpoint_step") or 0)["protocol"]
        evaluations = {(OUTPUTS.index(output_of(x)), x["steps"]): x for x in lines if x["protocol"] == protocol}
        settings |= flatten(protocol, "protocol.")
    in_order = [evaluations[key] for key in sorted(evaluations)]
    return _Run(name, settings, in_order, dict(sorted(losses.items())), float(np.median(speeds)) if speeds else None)


def _rows(run: _Run, differing: Sequence[str]) -> Iterable[Row]:
    last_step = max(run.losses, default=None)
    for evaluation in run.evaluations or [{}]:
        yield {
            "run": run.name,
            **{name: run.settings.get(name) for name in differing},
            **{name: evaluation[name] for name in ("output", "steps", *SCORES) if name in evaluation},
            "trained_steps": last_step,
            "loss": None if last_step is None else run.losses[last_step],
            "images_per_second": run.images_per_second,
        }


def _quality_curves(runs: Sequence[_Run], differing: Sequence[str], score: str) -> Series:
    """A curve for each group of runs that differ only in their seeds, named by what sets it apart."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[tuple(f"{name}={run.settings.get(name)}" for name in differing if name not in SEEDS)].append(run)
    series = {}
    for settings, group in groups.items():
        fields = ", ".join(text.removeprefix("config.") for text in settings if text.startswith("config."))
        protocol = [text for text in settings if text.startswith("protocol.")]
        label = ", ".join([fields if 0 < len(fields) <= 80 else group[0].name, *protocol])
        label += f" (mean of {len(group)})" if len(group) > 1 else ""
        for output, name in (DRAW, label), (MEAN, f"{label}, expected image"):
            values = collections.defaultdict(list)
            for evaluation in (evaluation for run in group for evaluation in run.evaluations):
                if output_of(evaluation) == output and evaluation[score] is not None:
                    values[evaluation["steps"]].append(evaluation[score])
            if steps := sorted(values):
                series[name] = steps, [float(np.mean(values[count])) for count in steps]
    return series


def _differing(rows: Sequence[Row]) -> list[str]:
    return [name for name in column_names(rows) if any(row.get(name) != rows[0].get(name) for row in rows)]


def _section(row: Row, prefix: str) -> Row:
    return {name: value for name, value in row.items() if name.startswith(prefix)}


def _without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}
