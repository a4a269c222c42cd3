"""`evaluate`: scores a workdir at several step counts, or any images against any others."""

import functools
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
from etils import epath

from anystep import binding, data, full_size, image_sets, requests, runs, training_size
from bridge.model import Model as BridgeModel
from common.config import override
from common.errors import UserError, require
from common.evaluation.features import FEATURES
from common.evaluation.paired import PairScorer
from common.evaluation.results import DRAW, RECORD, SOURCE, Result, output_of
from common.evaluation.scoring import Scorer
from common.log import log, log_once
from common.reporting.quality import plot_quality
from common.reporting.tables import markdown_table
from common.sampling.model import NEEDED_FOR_GUIDANCE, Model
from common.storage.jsonl import append_line
from common.storage.workdir import HUB_PREFIX, Run
from configs import base
from input_pipeline.dataset import Dataset

ABOUT_FILES = ("data.value_range", "data.channels", "data.pixels")  # the fields that --samples takes
LARGEST_FOR_FEATURES = 2**20  # pixels; paired folders of larger images, or of mixed sizes, need --features for FID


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
    sources: str | None = None,
    mean: bool = False,
) -> None:
    require(bool(workdir) != bool(samples), "evaluate needs either --workdir, or --samples with --reference.")
    if samples:
        require(reference, "--samples needs a --reference to score against.")
        unused = steps or count or seed or guidance or sampler or mean or overrides.keys() - set(ABOUT_FILES)
        taken = "--reference, --sources, --features and data.value_range"
        require(not unused, f"--samples are scored whole and as they are. Give only {taken}.")
        report(_score_files(samples, str(reference), sources, features, overrides))
        return
    flags = {"evaluate_steps": steps and runs.whole_numbers(steps, "steps"), "evaluate_count": count}
    fields = {field: x for field, x in (flags | {"features": features, "sampler": sampler}).items() if x}
    fields = {**overrides, **fields}
    report(of_workdir(str(workdir), fields, reference, accept_changed_data, seed, guidance, sources, mean))


def of_workdir(
    workdir: str,
    fields: Mapping[str, object],
    reference: str | None,
    accept_changed_data: bool = False,
    seed: int = 0,
    guidance: float | None = None,
    sources: str | None = None,
    mean: bool = False,
) -> Iterator[Result]:
    require(reference or not sources, "--sources need their targets to be scored against. Give those as --reference.")
    model = runs.open_model(workdir, fields)
    model.run.require_plugins({"features": FEATURES})
    config, is_bridge = model.run.config, isinstance(model, BridgeModel)
    require(
        is_bridge or not (sources or mean), "Only a bridge takes --sources or --mean. This model starts from noise."
    )
    require(not is_bridge or guidance in (None, 1), NEEDED_FOR_GUIDANCE)
    if "features" in fields and (sources or config.data.fit == "patches"):
        log.warning("Scores at full size use no features. For FID or KID, run sample and then evaluate --samples.")
    record = None if workdir.startswith(HUB_PREFIX) else epath.Path(workdir).expanduser()
    scored = functools.partial(data.of_run, model.run, workdir, fields, config.evaluate_split, accept_changed_data)
    count = config.evaluate_count if "evaluate_count" in fields else 0
    pairs = full_size.of_files(model.run.data, sources, str(reference), count or None) if sources else None
    return scorer(model.run, record, scored, reference, pairs)(model, seed=seed, guidance=guidance, mean=mean)


def scorer(
    run: Run,
    workdir: epath.Path | None,
    open_split: Callable[[], Dataset],
    reference: str | None = None,
    pairs: full_size.Pairs | None = None,
) -> Callable[..., Iterator[Result]]:
    """A function from a model to its results, which are also kept in the workdir."""
    config, spec = run.config, run.data
    if not pairs and config.data.fit == "patches" and spec.source_channels:
        require(not reference, "A model of patches is scored against each source's own target. Add --sources=PATH.")
        pairs = full_size.of_split(open_split(), config)
    results: training_size.Results
    if pairs:
        results = functools.partial(full_size.score_model, PairScorer(spec.values, spec.channels, spec.scale), pairs)
    else:
        dataset = open_split() if requests.needs_data(run) or not reference else None
        results = training_size.scorer(run, dataset, reference)

    def score(model: Model, seed: int = 0, guidance: float | None = None, mean: bool = False) -> Iterator[Result]:
        sampling = model.pipeline.chosen_sampling()
        protocol = {
            "sampler": binding.settled(model.pipeline).config.sampler,
            "guidance": model.run.guidance if guidance is None else guidance,
            "guidance_interval": config.get("guidance_interval"),
            "precision": config.precision,
            "seed": seed,
            "checkpoint_step": model.step,
        }
        steps = {} if mean else {sampling.calls(asked): asked for asked in config.evaluate_steps}
        for result in results(model, steps, {"seed": seed, "guidance": guidance}):
            result |= {"protocol": result["protocol"] | protocol}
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
        results = list(score(runs.MODELS[run.config.pipeline](model.samplers, model.params, model.step)))
        if jax.process_index() == 0:
            plot_quality(workdir, results)
            if output_of(results[0]) == SOURCE and "warning" in results[0]:  # why a curve is missing
                log_once(log.warning, "%s", results[0]["warning"])
        return {
            f"{name}/{result['steps']}_steps" if output_of(result) == DRAW else f"{name}/{result['output']}": value
            for result in results
            for name, value in result.items()
            if isinstance(value, float)
        }

    return scalars


def _score_files(
    samples: str, reference: str, sources: str | None, features: str | None, fields: Mapping[str, str]
) -> list[Result]:
    channels, values = image_sets.shared_values(samples, reference, override(base.tim(), fields).data)

    def as_sets() -> Result:
        images, against = (image_sets.read(path, channels, values) for path in (samples, reference))
        shape = next(images.batches())["image"].shape[1:]
        return Scorer(image_sets.features_for(features or "auto", against, shape), against).score(images.batches())

    folders = full_size.paired_folders(samples, reference, channels, values)
    if isinstance(folders, str):
        why = folders or "They are not two folders with the same names."
        require(not sources, f"--sources need samples that are paired with the reference. {why}")
        if folders:
            log.warning("PSNR, SSIM and LPIPS are missing: %s", folders)
        results = [as_sets()]
    else:
        shapes = set(folders.shapes.values())
        sets = as_sets() if features else {"protocol": {}}
        if not features and len(shapes) == 1 < len(folders.found) and math.prod(*shapes) <= LARGEST_FOR_FEATURES:
            try:
                sets = as_sets()
            except UserError as error:
                sets["warning"] = f"The Fréchet distance is missing. {error}"
        *results, own = full_size.score_folders(folders, sources, reference)
        merged = own | sets | {"protocol": own["protocol"] | sets["protocol"]}
        results.append(merged | ({"warning": " ".join(_warnings([own, sets]))} if "warning" in merged else {}))
    return [result | {"protocol": result["protocol"] | {"samples": samples}} for result in results]


def _warnings(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(result["warning"] for result in results if "warning" in result))


def report(results: Iterable[Result]) -> None:
    seen = []
    for result in results:
        seen.append(result)
        if jax.process_index() == 0:
            print(json.dumps(result), flush=True)
    if jax.process_index():
        return
    table = [{name: x for name, x in row.items() if name not in ("protocol", "warning", "untouched")} for row in seen]
    if "untouched" in result:
        blank = dict.fromkeys(table[0])
        table = [
            {"output": SOURCE} | blank | {"steps": 0} | result["untouched"],
            *({"output": DRAW} | x for x in table),
        ]
    protocol = ", ".join(f"{name}={value}" for name, value in result["protocol"].items() if value is not None)
    footer = [f"Protocol: {protocol}", *_warnings(seen)]
    if "psnr" in result and result["protocol"].get("size", "full") != "full":
        fix = "For the files' own size, give --sources and --reference."
        footer.insert(0, f"Scored at {result['protocol']['size']}. {fix}")
    print(markdown_table(table), *footer, sep="\n", file=sys.stderr)
