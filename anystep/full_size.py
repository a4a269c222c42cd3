"""Scores at full size, image by image: of a bridge's translations, or of a folder of results."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import tqdm
from ml_collections import ConfigDict

from anystep import partners
from anystep.image_sets import is_npz
from bridge.model import Model as BridgeModel
from bridge.windows import Picture
from common.data import Batch, DataSpec
from common.errors import UserError, require
from common.evaluation.paired import PairScorer
from common.evaluation.results import DRAW, MEAN, SOURCE, Result
from common.sampling.model import Model, Options
from common.storage.files import read_object
from common.storage.ownership import MANIFEST
from common.values import Values
from configs import limits
from input_pipeline import loader, reading
from input_pipeline.dataset import Dataset
from input_pipeline.images import ImageFile, Shape, to_array
from input_pipeline.resizing import resized, scaled
from input_pipeline.sources import files

FULL_SIZE = {"size": "full"}


class Pairs(NamedTuple):
    examples: Callable[[], Iterator[Batch]]  # as `loader.whole_pairs` yields them
    total: int
    protocol: Result


def of_split(dataset: Dataset, config: ConfigDict) -> Pairs:
    split, count = config.evaluate_split, config.evaluate_count
    description = f"{config.data.source} ({split})"
    protocol = {"split": split, "reference": description, "reference_fingerprint": dataset.fingerprint}
    return Pairs(lambda: loader.whole_pairs(dataset, count), min(count or len(dataset), len(dataset)), protocol)


def of_files(spec: DataSpec, sources: str, reference: str, count: int | None) -> Pairs:
    """The first `count`. Every size is checked before anything is translated."""
    found = dict(itertools.islice(partners.required(sources, reference).items(), count))
    shapes = {}
    for name, (source, target) in found.items():
        small, whole = _shape(source, *spec.sides["source"]), _shape(target, *spec.sides["image"])
        shapes[name] = shape = scaled(small, spec.scale)
        made = f"This ×{spec.scale:g} model makes {_size(shape)} of {source} ({_size(small)})"
        fix = f"Give targets {'as large as' if spec.scale == 1 else f'{spec.scale:g} times the size of'} the sources"
        if partners.fits(small, whole, 1) and spec.scale > 1:
            fix = f"Give sources that are {spec.scale:g} times smaller, not enlarged ones"
        require(partners.fits(shape, whole, spec.scale), f"{made}, but its target {target} is {_size(whole)}. {fix}.")

    def examples() -> Iterator[Batch]:
        for name, (source, target) in found.items():
            image = _cut(_read(target, *spec.sides["image"]), shapes[name])
            yield {"name": name, "image": image, "source": _read(source, *spec.sides["source"])}

    protocol = {"sources": sources, "reference": reference, "reference_fingerprint": partners.fingerprint(found)}
    return Pairs(examples, len(found), protocol)


def score_model(judge: PairScorer, pairs: Pairs, model: Model, steps: dict[int, int], options: Options) -> list[Result]:
    """The untouched source, the mean, and a draw for each of `steps`, which maps the calls made to those asked for."""
    assert isinstance(model, BridgeModel)
    rows = [{"output": SOURCE, "steps": 0}, {"output": MEAN, "steps": 1}]
    rows += [{"output": DRAW, "steps": calls} for calls in steps]
    spec, seed = model.run.data, options["seed"]
    ways = [
        model.settings(1, seed, None, None, mean=True),
        *(model.settings(x, seed, None, None) for x in steps.values()),
    ]

    def examples() -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        warned: set[str] = set()
        for number, pair in enumerate(pairs.examples()):
            source = model.source(Picture(pair["source"], spec.source_values, pair["source"].dtype == np.uint8), None)
            model.warn_if_unlike(source, pair["name"], warned)
            images = [as_written(spec.values, model.untouched(pair["source"]))]
            for way in ways:
                images += map(spec.values.for_batch, model.results([source], way, own_units=True, first=number))
            yield pair["image"], images

    return _labelled(rows, judge.score(_with_progress(examples(), pairs.total)), pairs.protocol)


class Folders(NamedTuple):
    """Results that are already written, with their targets."""

    found: partners.Partners
    shapes: dict[str, Shape]  # of the results
    channels: int
    values: Values
    scale: float


def paired_folders(samples: str, reference: str, channels: int, values: Values) -> Folders | str:
    """Or else why they are not pairs, if they look as if they were meant to be."""
    if is_npz(samples) or is_npz(reference):
        return ""
    ours, theirs = partners.sides(samples, reference)
    found = partners.matched(ours, theirs)
    if lone := ours.keys() - found.keys():
        return f"{ours[min(lone)]} has no target of its name." if len(found) > len(lone) else ""
    shapes, scale = {}, _noted_scale(samples)
    for name, (sample, target) in found.items():
        shapes[name], whole = _shape(sample, channels, values), _shape(target, channels, values)
        if not partners.fits(shapes[name], whole, scale):
            return f"{sample} is {_size(shapes[name])}, but its target {target} is {_size(whole)}."
    return Folders(found, shapes, channels, values, scale) if found else ""


def _noted_scale(samples: str) -> float:
    """That of the model which wrote the folder, if `sample` did."""
    with contextlib.suppress(UserError, OSError, KeyError, TypeError):
        if 1 <= (scale := read_object(files.expand(samples) / MANIFEST, "")["settings"]["scale"]) <= limits.SCALE:
            return scale
    return 1.0


def score_folders(folders: Folders, sources: str | None, reference: str) -> list[Result]:
    """`sources` add the untouched source's row, and tell the scale."""
    found, shapes, channels, values, scale = folders
    source_of = {}
    if sources:
        source_of = {target: source for source, target in partners.required(sources, reference).values()}
        for name, (sample, target) in found.items():
            require(target in source_of, f"{sample} has no source in {sources}. Add it, or leave out --sources.")
            scale = shapes[name][0] / _shape(source_of[target], channels, values)[0]

    def examples() -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        for name, (sample, target) in found.items():
            images = resized(_read(source_of[target], channels, values)[None], shapes[name], values) if sources else ()
            yield _cut(_read(target, channels, values), shapes[name]), [*images, _read(sample, channels, values)]

    scores = PairScorer(values, channels, round(scale, 1)).score(_with_progress(examples(), len(found)))
    rows: list[Result] = [{"output": SOURCE}, {"output": "samples"}] if sources else [{}]
    protocol = {"sources": sources, "reference": reference, "reference_fingerprint": partners.fingerprint(found)}
    return _labelled(rows, scores, protocol)


def as_written(values: Values, images: np.ndarray) -> np.ndarray:
    """What `sample` would write is what is scored."""
    return values.for_batch(values.restore(images))


def _labelled(rows: list[Result], scores: list[Result], protocol: Result) -> list[Result]:
    return [row | x | {"protocol": FULL_SIZE | x["protocol"] | protocol} for row, x in zip(rows, scores, strict=True)]


def _with_progress[T](examples: Iterable[T], total: int) -> Iterable[T]:
    return tqdm.tqdm(examples, "Scoring", total, False, unit="image", delay=2, disable=jax.process_index() > 0 or None)


def _shape(file: str, channels: int, values: Values) -> Shape:
    return reading.upright_shape(ImageFile(file), channels, values.kind == "eight_bit")


def _read(file: str, channels: int, values: Values) -> np.ndarray:
    return values.for_batch(to_array(reading.decode(ImageFile(file), channels, values)))


def _cut(image: np.ndarray, shape: Shape) -> np.ndarray:
    return image[: shape[0], : shape[1]]


def _size(shape: Shape) -> str:
    return f"{shape[0]}x{shape[1]}"
