"""Scores a model's images as a set against a reference set, at the size that it was trained at."""

import functools
from collections.abc import Callable, Iterable, Iterator

from anystep import image_sets, requests
from anystep.full_size import as_written
from bridge.method import like_target
from bridge.pipeline import MEAN as MEAN_SAMPLER
from common.data import Batch, to_float, to_uint8
from common.errors import require
from common.evaluation import scoring
from common.evaluation.image_sets import ImageSet
from common.evaluation.results import MEAN, SOURCE, Result
from common.sampling.model import Model, Options
from common.storage.workdir import Run
from common.values import Values
from input_pipeline import loader
from input_pipeline.dataset import Dataset

SAMPLES_PER_SOURCE = 4  # AFD needs several

# From a model, the network calls that it makes → those asked for, and its options. No calls ask for the mean.
Results = Callable[[Model, dict[int, int], Options], Iterable[Result]]


def scorer(run: Run, dataset: Dataset | None, reference: str | None) -> Results:
    """`dataset` gives the sources or captions, and the reference unless that is named."""
    config, spec = run.config, run.data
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
    features = image_sets.features_for(config.features, images, (spec.height, spec.width, spec.channels))
    judge = scoring.Scorer(features, images)
    judge.read_reference()  # now, not hours into training
    size = "the buckets of training" if dataset and dataset.buckets and spec.source_channels else None
    protocol = {
        "size": size or f"the training size ({spec.height}x{spec.width})",
        "split": config.evaluate_split if dataset else None,
    }
    sources = -(-config.evaluate_count // SAMPLES_PER_SOURCE)

    @functools.cache
    def untouched() -> Result:
        assert dataset
        return scoring.errors(
            {"image": as_written(spec.values, like_target(to_float(x["source"]), spec.channels)), "target": x["image"]}
            for x in loader.ordered_batches(dataset, 64, sources)
        )

    def scores(made: Iterator[Batch]) -> Result:
        result = judge.score(_pixels(batch, spec.values) for batch in made)
        return result | {"protocol": result["protocol"] | protocol}

    def results(model: Model, steps: dict[int, int], options: Options) -> Iterator[Result]:
        if not steps:
            assert dataset
            mean = scores(model.generate(requests.from_pairs(dataset, 1, sources), steps=1, sampler=MEAN_SAMPLER))
            yield {"output": SOURCE, "steps": 0} | untouched() | {name: mean[name] for name in ("count", "protocol")}
            yield {"output": MEAN, "steps": 1} | mean
        for calls, asked in steps.items():
            wanted = requests.for_run(run, dataset, config.evaluate_count, SAMPLES_PER_SOURCE)
            result = {"steps": calls} | scores(model.generate(wanted, **options | {"steps": asked}))
            yield result | ({"untouched": untouched()} if spec.source_channels else {})

    return results


def _pixels(batch: Batch, values: Values) -> Batch:
    pixels = {"image": as_written(values, batch["generated"])}
    if "target" in batch:
        target = to_uint8(batch["target"]) if values.is_bytes else batch["target"]
        pixels |= {"target": target, "source_id": batch["source_id"]}
    return pixels
