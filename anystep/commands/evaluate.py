"""`evaluate`: scores a workdir at several step counts, or any images against any others."""

import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from etils import epath

from anystep import binding, data, image_sets, requests, runs
from common.config import override
from common.data import Batch, to_uint8
from common.errors import require
from common.evaluation.features import FEATURES, default_features, features_of_width
from common.evaluation.image_sets import ImageSet
from common.evaluation.scoring import Scorer
from common.log import log
from common.reporting.plots import line_plot
from common.reporting.tables import markdown_table
from common.sampling.model import Model
from common.storage.jsonl import append_line, read_lines
from common.storage.workdir import HUB_PREFIX, Run
from common.values import Values
from configs import base
from input_pipeline import loader
from input_pipeline.dataset import Dataset

SAMPLES_PER_SOURCE = 4  # AFD needs several
RECORD = "evaluations.jsonl"
ABOUT_FILES = ("data.value_range", "data.channels", "data.pixels")  # the fields that --samples takes

Result = dict[str, Any]  # a JSON line


def run(
    workdir: str | None,
    overrides: Mapping[str, str],
    samples: str | None,
    reference: str | None,
    features: str | None,
    steps: list[str] | None,
    count: int | None,
    seed: int,
    guidance: float | None,
    sampler: str | None,
    accept_changed_data: bool,
) -> None:
    require(bool(workdir) != bool(samples), "evaluate needs either --workdir, or --samples with --reference.")
    if samples:
        require(reference, "--samples needs a --reference to score against.")
        unused = steps or count or seed or guidance or sampler or overrides.keys() - set(ABOUT_FILES)
        require(
            not unused,
            "--samples are scored whole and as they are. Give only --reference, --features and data.value_range.",
        )
        report(iter([_score_files(samples, str(reference), features, overrides)]))
        return
    flags = {"evaluate_steps": steps and runs.whole_numbers(steps, "steps"), "evaluate_count": count}
    fields = {field: x for field, x in (flags | {"features": features, "sampler": sampler}).items() if x}
    report(of_workdir(str(workdir), {**overrides, **fields}, reference, accept_changed_data, seed, guidance))


def of_workdir(
    workdir: str,
    fields: Mapping[str, object],
    reference: str | None,
    accept_changed_data: bool = False,
    seed: int = 0,
    guidance: float | None = None,
) -> Iterator[Result]:
    model = runs.open_model(workdir, fields)
    model.run.require_plugins({"features": FEATURES})
    record = None if workdir.startswith(HUB_PREFIX) else epath.Path(workdir).expanduser()
    split = model.run.config.evaluate_split
    scored = functools.partial(data.of_run, model.run, workdir, fields, split, accept_changed_data)
    return scorer(model.run, record, scored, reference)(model, seed=seed, guidance=guidance)


def scorer(
    run: Run, workdir: epath.Path | None, open_split: Callable[[], Dataset], reference: str | None = None
) -> Callable[..., Iterator[Result]]:
    """A function from a model to one result for each step count. Results are also kept in the workdir."""
    config, spec = run.config, run.data
    dataset = open_split() if requests.needs_data(run) or not reference else None
    if reference:
        images = image_sets.read(reference, spec.channels, spec.values)
    else:
        assert dataset
        has_pixels = "image" in next(requests.examples(dataset, 1))
        require(has_pixels, f"{config.data.source} holds latents alone. Give the images as --reference.")
        description = f"{config.data.source} ({config.evaluate_split})"
        batches = functools.partial(loader.ordered_batches, dataset, 64)
        images = ImageSet(description, dataset.fingerprint, lambda: ({"image": batch["image"]} for batch in batches()))
        images = images._replace(value_range=spec.values.ranges)
    judge = Scorer(_features(config.features, images, (spec.height, spec.width, spec.channels)), images)
    judge.read_reference()  # now, not hours into training

    def score(model: Model, seed: int = 0, guidance: float | None = None) -> Iterator[Result]:
        sampling = model.pipeline.chosen_sampling()
        protocol = {
            "split": config.evaluate_split if dataset else None,
            "sampler": binding.settled(model.pipeline).config.sampler,
            "guidance": model.run.guidance if guidance is None else guidance,
            "guidance_interval": config.get("guidance_interval"),
            "precision": config.precision,
            "seed": seed,
            "checkpoint_step": model.step,
        }
        for steps, asked in {sampling.calls(asked): asked for asked in config.evaluate_steps}.items():
            wanted = requests.for_run(run, dataset, config.evaluate_count, SAMPLES_PER_SOURCE)
            made = model.generate(wanted, steps=asked, seed=seed, guidance=guidance)
            result = judge.score(_as_written(batch, spec.values) for batch in made)
            result = {"steps": steps} | result | {"protocol": result["protocol"] | protocol}
            if workdir and jax.process_index() == 0:
                try:
                    append_line(workdir / RECORD, result)
                except OSError as error:  # someone else's run is still worth scoring
                    log.warning("The score is not kept in the workdir: %s.", error)
            yield result

    return score


def during_training(
    run: Run, workdir: epath.Path, open_split: Callable[[], Dataset]
) -> Callable[[Model], dict[str, float]]:
    """Scalars for the metric writers. It also redraws quality.png."""
    score = scorer(run, workdir, open_split)

    def scalars(model: Model) -> dict[str, float]:
        results = list(score(model))
        if jax.process_index() == 0:
            _plot_quality(workdir, results[0]["protocol"])
        return {
            f"{name}/{result['steps']}_steps": value
            for result in results
            for name, value in result.items()
            if isinstance(value, float)
        }

    return scalars


def _plot_quality(workdir: epath.Path, protocol: Result) -> None:
    """Only scores made as the newest was share its axes."""
    curves: dict[str, dict[int, float]] = {}
    newest = json.loads(json.dumps(protocol))
    for result in read_lines(workdir / RECORD, steps=int, protocol=dict):
        step = result["protocol"].get("checkpoint_step")
        if result["protocol"] == newest | {"checkpoint_step": step} and step <= newest["checkpoint_step"]:
            curves.setdefault(f"{result['steps']}-step sampling", {})[step] = result["frechet"]
    series = {label: (sorted(points), [points[step] for step in sorted(points)]) for label, points in curves.items()}
    label = f"Fréchet distance ({protocol['features']})"
    line_plot(workdir / "quality.png", series, x_label="Training steps", y_label=label, log_y=True)


def _features(chosen: str, reference: ImageSet, shape: tuple[int, ...]) -> str:
    if chosen != "auto":
        return chosen
    if reference.has_images:
        return default_features(shape[0], shape[1], shape[2], measured=bool(reference.value_range))
    width = len(reference.inception_statistics()["mu"])
    found = features_of_width(width, shape)
    require(found, f"{reference.description} holds statistics of {width} features. Say which with --features.")
    return str(found)


def _as_written(batch: Batch, values: Values) -> Batch:
    """What `sample` would write is what is scored."""
    pixels = {"image": values.for_batch(values.restore(batch["generated"]))}
    if "target" in batch:
        target = to_uint8(batch["target"]) if values.is_bytes else batch["target"]
        pixels |= {"target": target, "source_id": batch["source_id"]}
    return pixels


def _score_files(samples: str, reference: str, features: str | None, fields: Mapping[str, str]) -> Result:
    channels, values = image_sets.shared_values(samples, reference, override(base.tim(), fields).data)
    images, against = (image_sets.read(path, channels, values) for path in (samples, reference))
    judge = Scorer(_features(features or "auto", against, next(images.batches())["image"].shape[1:]), against)
    batches = images.batches()
    if image_sets.are_pairs(samples, reference, channels):
        batches = (
            batch | {"target": target["image"]} for batch, target in zip(batches, against.batches(), strict=True)
        )
    result = judge.score(batches)
    return result | {"protocol": result["protocol"] | {"samples": samples}}


def report(results: Iterator[Result]) -> None:
    table = []
    for result in results:
        table.append({name: value for name, value in result.items() if name not in ("protocol", "warning")})
        if jax.process_index() == 0:
            print(json.dumps(result), flush=True)
    if jax.process_index() == 0:
        protocol = ", ".join(f"{name}={value}" for name, value in result["protocol"].items() if value is not None)
        print(markdown_table(table), f"Protocol: {protocol}", result.get("warning", ""), sep="\n", file=sys.stderr)
