"""`inspect`: what the data was read as. It reads every file, and compiles nothing."""

import contextlib
import json
import math
import sys

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from common.data import Batch
from common.errors import require
from common.reporting import lettering, pictures
from common.storage import outputs
from common.storage.ownership import Output
from input_pipeline import loader, opening, summary
from input_pipeline.dataset import Dataset, unstack
from input_pipeline.sources.files import some
from input_pipeline.sources.listing import Listing
from input_pipeline.summary import Census

SHOWN = 36  # examples on the sheet
LISTED = 20  # classes, or bad files


def run(config: ConfigDict, out: str | None) -> None:
    output = Output(epath.Path(out).expanduser(), "inspect") if out else None
    if output:
        require(output.path.suffix.lower() == ".png", "inspect draws one picture. Give an --out that ends in .png.")
        output.require_replaceable_file()
    listing = opening.settled(config.data)
    train, held_out = (opening.open_dataset(config.data, split, listing) for split in opening.SPLITS)
    trained, held = summary.take_census(train), summary.take_census(held_out)
    require(trained.count, f"No training image can be read. {some(trained.bad_files, 1)}")
    if output:
        require(trained.blank, f"{config.data.source} has latents and no pixels to draw. Leave out --out.")
    if jax.process_index():
        return
    rows = {"Source": config.data.source} | _described(train, listing, trained, held)
    lines = [f"{name:<13} {text}" for name, text in rows.items()]
    lines += [f"  {why}" for why in (trained.bad_files + held.bad_files)[:LISTED]]
    print(*lines, *train.notes, *summary.blank_warnings(trained), sep="\n", file=sys.stderr)
    if output:
        outputs.write_picture(output, _sheet(train, config))
        print(f"The first examples of training are in {output.path}.", file=sys.stderr)
    print(json.dumps(_reported(train, trained, held)))


def _reported(train: Dataset, trained: Census, held: Census) -> dict[str, object]:
    ranges = {key: values.bounds(channels) for key, (channels, values) in train.spec.sides.items()}
    report = {
        "train": trained.count,
        "held_out": held.count,
        "classes": train.spec.class_names,
        "captioned": train.spec.captioned,
        "paired": bool(train.spec.source_channels),
        "channels": train.spec.channels,
        "value_range": ranges.get("image"),
        "bad_files": trained.bad_files + held.bad_files,
        "notes": [*train.notes, *summary.blank_warnings(trained)],
    }
    sources: dict[str, object] = {
        "source_channels": train.spec.source_channels,
        "source_value_range": ranges.get("source"),
    }
    sources |= {"scale": train.spec.scale, "shared": train.spec.shared}
    return report | sources if train.spec.source_channels else report


def _described(train: Dataset, listing: Listing | None, trained: Census, held: Census) -> dict[str, str]:
    spec = train.spec
    classes = [f"{name} ({trained.labels[label]:,})" for label, name in enumerate(spec.class_names)]
    rows = {
        "Examples": f"{trained.count:,} to train on, {held.count:,} held out",
        "Classes": f"{len(classes):,}: {some(classes, LISTED)}" if classes else "none",
        "Captions": "yes" if spec.captioned else "none",
        "Pairs": f"yes, {summary.describe_conditions(train)}" if spec.source_channels else "none",
    }
    if listing and listing.parts:
        indices = [*listing.parts.train.values(), *listing.parts.held_out.values()]
        rows["Image sizes"] = summary.describe_shapes(summary.file_shapes(listing, indices)) + " (height × width)"
    rows["Read as"] = summary.describe_size(train)
    for key, name in ("image", "Value range"), ("source", "Source range"):
        if key in spec.sides:
            channels, values = spec.sides[key]
            kind = f"{values.dtype}{' ids' * (values.kind == 'ids')}{' with alpha' * values.alpha}"
            rows[name] = ", ".join(f"{low:g} to {high:g}" for low, high in values.bounds(channels)) + f" ({kind})"
    return rows | {"Bad files": f"{len(trained.bad_files) + len(held.bad_files):,}"}


def _sheet(train: Dataset, config: ConfigDict) -> np.ndarray:
    """The start of training, with its crops, flips and stand-ins."""
    examples, count = list[Batch](), SHOWN if train.patches else min(SHOWN, len(train))
    with contextlib.closing(loader.train_batches(train, batch_size=config.batch_size, seed=config.seed)) as batches:
        while len(examples) < count:
            examples += unstack(next(batches))
    cells, titles, spec = list[np.ndarray](), list[str](), train.spec
    for example in examples[:count]:
        if "source" in example:
            cells += (
                pictures.viewable(example["source"], spec.source_values),
                pictures.viewable(example["image"], spec.values),
            )
            titles += "source", "target"
        else:
            cells.append(pictures.viewable(example["image"], spec.values))
            has_class = "label" in example
            title = lettering.class_title(train.spec.class_names, example["label"]) if has_class else ""
            titles.append(example.get("caption", title))
    columns = 2 * math.ceil(math.sqrt(len(cells)) / 2)  # even, so that a pair stays on one line
    return pictures.titled_sheet(cells, titles, columns, least_width=192 if train.spec.captioned else 96)
