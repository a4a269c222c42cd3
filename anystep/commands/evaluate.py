"""`evaluate`: scores a workdir at several step counts, or any images against any others."""

import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from anystep import binding, data, requests, runs
from common.data import Batch, to_uint8
from common.errors import require
from common.evaluation.features import FEATURES, default_features
from common.evaluation.image_sets import ImageSet, read_npz
from common.evaluation.scoring import Scorer
from common.log import log
from common.reporting.plots import line_plot
from common.reporting.tables import markdown_table
from common.sampling.model import Model
from common.storage.jsonl import append_line, read_lines
from common.storage.workdir import HUB_PREFIX, Run
from input_pipeline import loader, opening
from input_pipeline.dataset import Dataset
from input_pipeline.images import unopened
from input_pipeline.sources import files

SAMPLES_PER_SOURCE = 4  # AFD needs several
RECORD = "evaluations.jsonl"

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
        unused = steps or count or seed or guidance or sampler or overrides
        require(not unused, "--samples are scored whole and as they are. Give only --reference and --features.")
        report(iter([_score_files(samples, str(reference), features)]))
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
        images = _image_set(reference, spec.channels)
    else:
        assert dataset
        has_pixels = "image" in next(requests.examples(dataset, 1))
        require(has_pixels, f"{config.data.source} holds latents alone. Give the images as --reference.")
        description = f"{config.data.source} ({config.evaluate_split})"
        images = ImageSet(
            description, dataset.fingerprint, lambda: map(_as_pixels, loader.ordered_batches(dataset, 64))
        )
    automatic = default_features(spec.height, spec.width, spec.channels)
    judge = Scorer(automatic if config.features == "auto" else config.features, images)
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
            result = judge.score(map(_as_pixels, model.generate(wanted, steps=asked, seed=seed, guidance=guidance)))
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


def _as_pixels(batch: Batch) -> Batch:
    pixels = {"image": to_uint8(batch["generated" if "generated" in batch else "image"])}
    if "target" in batch:
        pixels |= {"target": to_uint8(batch["target"]), "source_id": batch["source_id"]}
    return pixels


def _score_files(samples: str, reference: str, features: str | None) -> Result:
    stored = [next(read_npz(path).batches())["image"].shape[-1] for path in (samples, reference) if _is_npz(path)]
    channels = max(stored or [opening.channels_of(samples), opening.channels_of(reference)])
    images = _image_set(samples, channels)
    features = features or default_features(*next(images.batches())["image"].shape[1:])
    result = Scorer(features, _image_set(reference, channels)).score(images.batches())
    return result | {"protocol": result["protocol"] | {"samples": samples}}


def _is_npz(path: str) -> bool:
    return path.lower().endswith(".npz")


def _image_set(path: str, channels: int) -> ImageSet:
    """An .npz, or the images in a folder as they are."""
    if _is_npz(path):
        return read_npz(files.expand(path))

    def batches() -> Iterator[Batch]:
        return ({"image": pixels[np.newaxis]} for _, pixels in opening.read_sources(path, channels))

    fingerprint = []
    for name, file in files.find_images(path).items():
        try:
            stat = epath.Path(file).stat()
        except OSError as error:
            raise unopened(file, error) from None
        fingerprint.append((name, stat.length, stat.mtime))
    return ImageSet(path, ascii((str(files.expand(path).resolve()), channels, fingerprint)), batches)


def report(results: Iterator[Result]) -> None:
    table = []
    for result in results:
        table.append({name: value for name, value in result.items() if name not in ("protocol", "warning")})
        if jax.process_index() == 0:
            print(json.dumps(result), flush=True)
    if jax.process_index() == 0:
        protocol = ", ".join(f"{name}={value}" for name, value in result["protocol"].items() if value is not None)
        print(markdown_table(table), f"Protocol: {protocol}", result.get("warning", ""), sep="\n", file=sys.stderr)
