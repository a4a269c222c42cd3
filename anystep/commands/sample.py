"""`sample`: images from a workdir, as a folder of files, one picture or one .npz."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import tqdm
from etils import epath

from anystep import runs
from bridge.model import Model as BridgeModel
from bridge.model import Settings, Source
from bridge.windows import Picture, Size
from common.config import sides
from common.data import Batch
from common.errors import at_most, require
from common.log import log
from common.reporting import lettering, pictures
from common.storage import outputs
from common.storage.ownership import Output
from configs import limits
from input_pipeline.sources import files
from tim.model import Model as TimModel

DEFAULT_COUNT = 64
TRACED_IMAGES = 8

Named = Iterator[tuple[str, Source]]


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
    mean: bool,
    spread: int | None,
    tile: int | None,
    before: bool,
    accept_changed_data: bool,
    **options: Any,
) -> None:
    output = Output(epath.Path(out).expanduser(), "sample")
    suffix = output.path.suffix.lower()
    require(steps is None or len(steps) == 1, "sample takes one number as --steps.")
    require(suffix == ".png" or not trace, "--trace writes one picture. Give an --out that ends in .png.")
    require(suffix == ".png" or not before, "--before writes one picture. Give an --out that ends in .png.")
    require(not (trace and (mean or spread or before)), "--trace follows one draw. Give it alone.")
    require(
        suffix == ".png" or not files.is_image(out), f"sample writes no {suffix}. Give a .png, an .npz or a folder."
    )
    options["steps"] = runs.whole_numbers(steps, "steps")[0] if steps else None
    options["size"] = sides(size, "--size") if size else None
    (output.require_replaceable_file if suffix in (".png", ".npz") else output.require_replaceable)()
    if spread and suffix == ".png":
        outputs.spread_beside(output).require_replaceable_file()
    model = runs.open_model(workdir, overrides)
    options["steps"] = options["steps"] or model.pipeline.chosen_sampling(options.get("sampler")).default_steps

    wanted: Iterator[Batch]
    if isinstance(model, BridgeModel):
        require(labels is None and prompts is None, "A bridge takes --sources, not --labels or --prompts.")
        made = model.settings(**options, tile=tile, mean=mean)
        drawn = model.settings(**options, tile=tile) if mean and spread else made
        found = _sources_beside(output, sources) if sources else None
        working, repeats = options["size"], count or 1
        named = (
            _read(found, model, working)
            if found
            else _held_out(model, working, workdir, overrides, accept_changed_data)
        )
        wanted = (model.request(source) for _, source in _checked(model, named) for _ in range(repeats))
        total = len(found) * repeats if found else None
    else:
        for flag, given in {"sources": sources, "mean": mean, "spread": spread, "tile": tile, "before": before}.items():
            require(not given, f"Only a bridge takes --{flag}. This model generates from noise, so leave it out.")
        wanted, total = _tim_requests(model, labels, prompts, count)
    if trace:
        picture = pictures.sampling_path(model, list(itertools.islice(wanted, TRACED_IMAGES)), **options)
        if jax.process_index() == 0:
            outputs.write_picture(output, picture)
        return
    if suffix == ".png":
        at_most(limits.IMAGES_ON_A_SHEET, "The number of images in one .png", total or 0)

    batches: Iterator[Batch]
    if isinstance(model, BridgeModel):
        batches = _translated(model, _checked(model, named), repeats, made, spread, drawn)
        batches = (x | {"image": [_beside_its_source(model, x)]} for x in batches) if before else batches
    else:
        restore = model.run.data.values.restore
        batches = (x | {"image": list(map(restore, x["generated"]))} for x in model.generate(wanted, **options))
    batches = _with_progress(batches, total)
    if jax.process_index():
        written = sum(len(batch["image"]) for batch in batches)  # every host computes, and the first writes
    elif suffix == ".png":
        written = outputs.write_sheet(output, batches, model.run.data.class_names, model.run.data.values)
    elif suffix == ".npz":
        written = outputs.write_npz(output, batches, model.run.data.class_names)
    else:
        settings = options | {"workdir": workdir, "checkpoint_step": model.step, "scale": model.run.data.scale}
        if isinstance(model, BridgeModel):
            settings |= {"mean": mean, "spread": spread, "tile": tile}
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


def _read(found: dict[str, str], model: BridgeModel, size: Size | None) -> Named:
    from input_pipeline.images import ImageFile, to_array
    from input_pipeline.reading import decode

    channels, values = model.run.data.sides["source"]
    for name, file in found.items():
        yield name, model.source(Picture(to_array(decode(ImageFile(file), channels, values)), values, True), size)


def _held_out(model: BridgeModel, size: Size | None, workdir: str, overrides: Mapping[str, str], accept: bool) -> Named:
    from anystep import data, requests
    from input_pipeline import loader

    dataset = data.of_run(model.run, workdir, overrides, "held_out", accept)
    patches = model.run.config.data.fit == "patches"
    for row in loader.whole_pairs(dataset) if patches else requests.examples(dataset):
        picture = Picture(row["source"], model.run.data.source_values, own_units=row["source"].dtype == np.uint8)
        yield row["name"], model.source(picture, size, enlarged=not patches)


def _checked(model: BridgeModel, named: Named) -> Named:
    warned: set[str] = set()
    for name, source in named:
        model.warn_if_unlike(source, name, warned)
        yield name, source


def _translated(
    model: BridgeModel, named: Named, repeats: int, settings: Settings, draws: int | None, drawn: Settings
) -> Iterator[Batch]:
    """`repeats` images of each source, and with the first of them the spread of so many `draws`."""
    waiting: collections.deque[tuple[int, str, Source, int]] = collections.deque()

    def sources() -> Iterator[Source]:
        for number, (name, source) in enumerate(named):
            for repeat in range(repeats):
                waiting.append((number, name, source, repeat))
                yield source

    for image in model.results(sources(), settings, own_units=True):
        number, name, source, repeat = waiting.popleft()
        own_name = f"{name}_{repeat:0{len(str(repeats - 1))}d}" if repeats > 1 else name
        batch: Batch = {"name": [own_name], "image": [image], "source_id": [number], "source": source}
        if draws and not repeat:
            batch["spread"] = {name: model.spread_of(source, number, draws, drawn, own_units=True)}
        yield batch


def _beside_its_source(model: BridgeModel, batch: Batch) -> np.ndarray:
    data, source = model.run.data, batch["source"]
    untouched = model.enlarged(source.picture, source.size)
    return np.hstack([dataclasses.replace(data.values, ids=()).restore(untouched), *batch["image"]])


def _with_progress(batches: Iterator[Batch], total: int | None) -> Iterator[Batch]:
    with tqdm.tqdm(total=total, unit="image", delay=2, disable=jax.process_index() > 0 or None) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch["image"]))
