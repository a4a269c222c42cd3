"""`sample`: images from a workdir, as a folder of files, one picture or one .npz."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import tqdm
from etils import epath

from anystep import runs
from bridge.model import Model as BridgeModel
from common.config import sides
from common.data import Batch
from common.errors import at_most, require
from common.log import log
from common.reporting import lettering, pictures
from common.sampling.model import Model
from common.storage import outputs
from common.storage.ownership import Output
from configs import limits
from input_pipeline.sources import files
from tim.model import Model as TimModel

DEFAULT_STEPS = 4
DEFAULT_COUNT = 64
TRACED_IMAGES = 8

Named = Iterator[tuple[str, np.ndarray]]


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
    accept_changed_data: bool,
    **options: Any,
) -> None:
    output = Output(epath.Path(out).expanduser(), "sample")
    suffix = output.path.suffix.lower()
    require(steps is None or len(steps) == 1, "sample takes one number as --steps.")
    require(suffix == ".png" or not trace, "--trace writes one picture. Give an --out that ends in .png.")
    require(
        suffix == ".png" or not files.is_image(out), f"sample writes no {suffix}. Give a .png, an .npz or a folder."
    )
    options["steps"] = runs.whole_numbers(steps, "steps")[0] if steps else DEFAULT_STEPS
    options["size"] = sides(size, "--size") if size else None
    (output.require_replaceable_file if suffix in (".png", ".npz") else output.require_replaceable)()
    model = runs.open_model(workdir, overrides)

    if isinstance(model, BridgeModel):
        require(labels is None and prompts is None, "A bridge takes --sources, not --labels or --prompts.")
        found = _sources_beside(output, sources) if sources else None
        named = _read(found, model) if found else _held_out(model, workdir, overrides, accept_changed_data)
        wanted = _bridge_requests(model, named, count or 1, options["size"])
        total = len(found) * (count or 1) if found else None
    else:
        require(sources is None, "Only a bridge takes --sources. This model generates from noise.")
        wanted, total = _tim_requests(model, labels, prompts, count)
    if trace:
        picture = pictures.sampling_path(model, list(itertools.islice(wanted, TRACED_IMAGES)), **options)
        if jax.process_index() == 0:
            outputs.write_picture(output, picture)
        return
    if suffix == ".png":
        at_most(limits.IMAGES_ON_A_SHEET, "The number of images in one .png", total or 0)

    batches = _as_pixels(model, model.generate(wanted, **options), total, suffix == ".png")
    if jax.process_index():
        written = sum(len(batch["image"]) for batch in batches)  # every host computes, and the first writes
    elif suffix in (".png", ".npz"):
        write = outputs.write_sheet if suffix == ".png" else outputs.write_npz
        written = write(output, batches, model.run.data.class_names)
    else:
        settings = options | {"workdir": workdir, "checkpoint_step": model.step}
        written = outputs.write_files(output, batches, model.run.data.values, settings)
    log.info("Wrote %d images to %s.", written, output.path)


def _sources_beside(output: Output, path: str) -> dict[str, str]:
    """name → file. No source may be among what `output` replaces."""
    found = files.find_images(path)
    others = {name: file for name, file in found.items() if not output.holds(file, follow_link=False)} or found
    for file in others.values():
        require(not output.holds(file), f"--out={output.path} would replace the source {file}. Give another --out.")
    return others


def _tim_requests(
    model: TimModel, labels: list[str] | None, prompts: str | None, count: int | None
) -> tuple[Iterator[Batch], int]:
    captions = None
    if prompts:
        from input_pipeline.sources.captions import read_prompts

        captions = read_prompts(prompts)
    total = count or (len(captions) if captions else DEFAULT_COUNT)
    wanted, digits = model.requests(labels, captions, total), max(6, len(str(total)))
    endings = [f"_{lettering.for_file_name(name)}".rstrip("_") for name in model.run.data.class_names]

    def name(number: int, row: Batch) -> str:
        return f"{number:0{digits}d}{endings[row['label']] if 'label' in row else ''}"

    return (row | {"name": name(number, row)} for number, row in enumerate(wanted)), total


def _read(found: dict[str, str], model: Model) -> Named:
    from input_pipeline.images import ImageFile, to_array
    from input_pipeline.reading import decode

    channels, values = model.run.data.sides["source"]
    for name, file in found.items():
        yield name, values.scale(to_array(decode(ImageFile(file), channels, values)))


def _held_out(model: Model, workdir: str, overrides: Mapping[str, str], accept_changed_data: bool) -> Named:
    from anystep import data, requests

    dataset = data.of_run(model.run, workdir, overrides, "held_out", accept_changed_data)
    return ((row["name"], row["source"]) for row in requests.from_pairs(dataset, 1))


def _bridge_requests(model: BridgeModel, named: Named, repeats: int, size: tuple[int, int] | None) -> Iterator[Batch]:
    warned: set[str] = set()
    for number, (name, source) in enumerate(named):
        row = model.request(source, size)
        model.warn_if_unlike(row["source"], name, warned)
        row["source_id"] = np.int32(number)
        for repeat in range(repeats):
            yield row | {"name": f"{name}_{repeat:0{len(str(repeats - 1))}d}" if repeats > 1 else name}


def _as_pixels(model: Model, batches: Iterator[Batch], total: int | None, to_look_at: bool) -> Iterator[Batch]:
    values = model.run.data.values

    def pixels(image: np.ndarray) -> np.ndarray:
        restored = values.restore(image)
        return pictures.viewable(values.for_batch(restored), values) if to_look_at else restored

    with tqdm.tqdm(total=total, unit="image", delay=2, disable=jax.process_index() > 0 or None) as bar:
        for batch in batches:
            images = model.results(batch) if isinstance(model, BridgeModel) else batch["generated"]
            yield batch | {"image": list(map(pixels, images))}
            bar.update(len(images))
