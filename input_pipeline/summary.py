"""What the data was read as: in a few lines before a run, and from every file for `inspect`."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from common.devices.parallel import describe_devices
from common.log import log
from input_pipeline import loader, reading
from input_pipeline.dataset import PIXELS, Dataset, stack
from input_pipeline.images import BadFile, Shape
from input_pipeline.sources.files import some
from input_pipeline.sources.listing import Listing

GLANCED_AT, GLANCED_AT_WHOLE = 64, 10  # examples, before a run
MOST_BLANK = 0.1  # of them; a few empty tiles or masks are usual
_SHARED = {
    "": "",
    "luminance": ", which are their targets' luminance",
    "unmasked": ", which are their targets with holes",
}
_BLANK_CAUSES = (
    "Transparency becomes white, so a white figure on it is lost, unless --config.data.channels=4 keeps it. "
    "`inspect --out=x.png` shows them."
)


@dataclasses.dataclass
class Census:
    """Of the examples that were read."""

    count: int = 0
    bad_files: list[str] = dataclasses.field(default_factory=list)
    labels: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    blank: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # image or source, if read → names


def take_census(dataset: Dataset, count: int | None = None) -> Census:
    """Of every example, or of `count` evenly spaced ones."""
    census, rows = Census(bad_files=list(dataset.bad_files.values())), loader.evenly_spaced(dataset, count)
    if dataset.patches:  # whole, since a patch of sky is rightly blank
        batches: Iterable[Any] = ((stack([x]) if x else {}, bad) for x, bad in loader.read_whole(dataset, rows))
    else:
        batches = loader.read_chunks(dataset, loader.chunk(dataset, rows, lambda shape: 64))
    with tqdm(None, "Reading", len(rows), leave=False, unit="image", delay=2) as bar:
        for batch, bad in batches:
            names = batch.get("name", [])
            census.count += len(names)
            census.bad_files += bad.values()
            census.labels.update(map(int, batch.get("label", ())))
            for key in batch.keys() & PIXELS:
                pixels = batch[key]
                is_blank = (pixels == pixels[:, :1, :1]).all((1, 2, 3))
                census.blank.setdefault(key, []).extend(names[row] for row in np.flatnonzero(is_blank))
            bar.update(len(names) + len(bad))
    return census


def blank_warnings(census: Census, most: float = 0.0) -> list[str]:
    return [
        f"{len(names):,} of {census.count:,} {key}s that were read are blank, of one colour: {some(names, 3)}. "
        + _BLANK_CAUSES
        for key, names in sorted(census.blank.items())
        if len(names) > most * census.count
    ]


def file_shapes(listing: Listing, indices: Iterable[int]) -> collections.Counter[Shape]:
    """Of the images before they are fitted."""
    if listing.arrays and listing.shape:
        return collections.Counter(listing.shape for _ in indices)
    shapes = collections.Counter[Shape]()
    for index in tqdm(indices, "Measuring", leave=False, unit="image", delay=2):
        image = listing.example(index)["image"]
        with contextlib.suppress(BadFile):
            shapes[reading.upright_shape(image, listing.found["image"].channels if listing.found else 0)] += 1
    return shapes


def describe_shapes(shapes: Mapping[Shape, int]) -> str:
    by_area = sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape))
    commonest = max(by_area, key=shapes.__getitem__)
    least, most, usual = ("{} × {}".format(*shape) for shape in (by_area[0], by_area[-1], commonest))
    return f"all {usual}" if len(shapes) == 1 else f"from {least} to {most}; {shapes[commonest]:,} are {usual}"


def describe_conditions(dataset: Dataset) -> str:
    spec = dataset.spec
    if spec.source_channels:
        origin = "that data.degrade makes" if dataset.degrade else "of their own"
        scale = f", at a scale of ×{spec.scale:g}" * (spec.scale != 1)
        return f"with {spec.source_channels}-channel sources {origin}{scale}{_SHARED[spec.shared]}"
    if spec.class_names:
        return f"in {len(spec.class_names):,} class{'es' * (len(spec.class_names) > 1)} ({some(spec.class_names)})"
    return "with captions" if spec.captioned else "with no classes or captions"


def describe_size(dataset: Dataset) -> str:
    spec = dataset.spec
    size = f"{len(dataset.buckets)} shapes" if dataset.buckets else f"{spec.height} × {spec.width}"
    ranges = np.array(spec.values.ranges)
    units = f" of {spec.values.dtype} from {ranges.min():g} to {ranges.max():g}" if ranges.size else ""
    return (
        f"{'patches of ' * bool(dataset.patches)}{size} with {spec.channels} channel{'s' * (spec.channels > 1)}{units}"
    )


def announce(source: str, train: Dataset, held_out: Dataset) -> None:
    """A line of counts, one of notes if there are any, and the devices."""
    counts = f"{len(train):,} training and {len(held_out):,} held-out images"
    log.info("%s: %s, read as %s, %s.", source, counts, describe_size(train), describe_conditions(train))
    if train.notes:
        log.info("%s", " ".join(train.notes))
    for warning in blank_warnings(take_census(train, GLANCED_AT_WHOLE if train.patches else GLANCED_AT), MOST_BLANK):
        log.warning("%s", warning)
    log.info("Running on %s.", describe_devices())
