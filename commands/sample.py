"""`sample`: images from a workdir, as PNGs or one .npz."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import tqdm
from absl import logging
from etils import epath

from commands import setup
from common import outputs, pictures
from common.config import read_size
from common.data import Batch, to_float, to_uint8
from common.errors import require
from common.files import write_atomically

DEFAULT_STEPS = 4
DEFAULT_COUNT = 64
TRACED_IMAGES = 8


def run(
    workdir: str,
    overrides: Mapping[str, str],
    out: str,
    steps: list[str] | None,
    count: int | None,
    labels: list[str] | None,
    prompts: str | None,
    sources: str | None,
    size: str | None,
    trace: bool,
    **options: Any,
) -> None:
    path = epath.Path(out).expanduser()
    require(steps is None or len(steps) == 1, "sample takes one number as --steps.")
    require(path.suffix == ".png" or not trace, "--trace writes one picture. Give an --out that ends in .png.")
    require(trace or path.suffix == ".npz" or not path.is_file(), f"{path} is a file. Give a folder or an .npz.")
    options["steps"] = setup.whole_numbers(steps, "steps")[0] if steps else DEFAULT_STEPS
    options["size"] = read_size(size, "--size") if size else None
    outputs.check_replaceable(path)
    model = setup.open_model(workdir, overrides)

    if model.run.data.source_channels:
        require(labels is None and prompts is None, "A bridge takes --sources, not --labels or --prompts.")
        rows, total = _bridge_rows(model, sources, count or 1, options["size"]), None
    else:
        require(sources is None, "Only a bridge takes --sources. This model generates from noise.")
        rows, total = _tim_rows(model, labels, prompts, count)
    if trace:
        picture = pictures.sampling_path(model, list(itertools.islice(rows, TRACED_IMAGES)), **options)
        if jax.process_index() == 0:
            write_atomically(path, pictures.png_bytes(picture))
        return

    batches = _as_pixels(model, model.generate(rows, **options), total)
    if jax.process_index():
        written = sum(len(batch["image"]) for batch in batches)  # every host computes, and the first writes
    elif path.suffix == ".npz":
        written = outputs.write_npz(path, batches)
    else:
        written = outputs.write_pngs(path, batches, options | {"workdir": workdir, "checkpoint_step": model.step})
    logging.info("Wrote %d images to %s.", written, path)


def _tim_rows(model: Any, labels: list[str] | None, prompts: str | None, count: int | None) -> tuple[Any, int]:
    captions = None
    if prompts:
        from input_pipeline.captions import read_prompts

        captions = read_prompts(prompts)
    total = count or (len(captions) if captions else DEFAULT_COUNT)
    rows, digits = model.requests(labels, captions, total), max(6, len(str(total)))
    return (row | {"name": f"{i:0{digits}d}"} for i, row in enumerate(rows)), total


def _bridge_rows(model: Any, path: str | None, repeats: int, size: tuple[int, int] | None) -> Iterator[Batch]:
    if path:
        from input_pipeline.sources import read_sources

        named = ((name, to_float(pixels)) for name, pixels in read_sources(path, model.run.data.source_channels))
    else:
        from commands import rows

        config = model.run.config
        named = ((row["name"], row["source"]) for row in rows.from_pairs(rows.open_split(config, "held_out"), 1))
    for number, (name, source) in enumerate(named):
        row = model.request(source, size) | {"source_id": np.int32(number)}
        for repeat in range(repeats):
            yield row | {"name": f"{name}_{repeat:0{len(str(repeats - 1))}d}" if repeats > 1 else name}


def _as_pixels(model: Any, batches: Iterator[Batch], total: int | None) -> Iterator[Batch]:
    with tqdm.tqdm(total=total, unit="image", delay=2, disable=jax.process_index() > 0 or None) as bar:
        for batch in batches:
            images = model.results(batch) if "source" in batch else batch["generated"]
            yield batch | {"image": [to_uint8(image) for image in images]}
            bar.update(len(images))
