"""Labelled grids of images."""

import colorsys
import io
import math
from collections.abc import Mapping, Sequence
from typing import Unpack

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from common.data import Batch, to_float, to_uint8
from common.reporting import lettering
from common.sampling.model import Model, Options
from common.storage.ownership import picture_signature
from common.values import Values

SMALLEST_CELL = 48
GAP = 2
CHEQUER = 4  # pixels
SHEET_GREY = (224, 224, 224)  # against which white images show
MOST_FRAMES = 11
LONGEST_LABEL = 24  # characters beside a row
LARGE = 2**22  # values in a picture
PNG_HEADER = 33  # bytes


def viewable(image: np.ndarray, values: Values) -> np.ndarray:
    """A batch's image [H, W, C] → uint8 grey or RGB. Other channels are overlaid, each in a hue of its own."""
    channels = image.shape[-1]
    if channels in (1, 3):
        return to_uint8(image)
    levels = (to_float(image).clip(-1, 1) + 1) / 2
    if values.alpha:
        rows, columns = np.indices(image.shape[:2])[..., None] // CHEQUER
        ground = np.where((rows + columns) % 2, 0.6, 0.8)  # against which white and black both show
        shown = levels[..., :-1] * levels[..., -1:] + ground * (1 - levels[..., -1:])
    else:
        hues = np.array([colorsys.hsv_to_rgb(channel / channels, 1, 1) for channel in range(channels)])
        shown = levels @ (hues / hues.sum(0))
    return to_uint8(2 * shown - 1)


def viewable_spread(spread: np.ndarray, values: Values) -> np.ndarray:
    """Standard deviations in the data's units → uint8 grey: 255 √(4 s), where s is their share of the range.

    The scale is the same for every picture, and the root lets small ones show.
    """
    spans = np.ptp(values.bounds(spread.shape[-1]), axis=1)
    weights = np.divide(16 / len(spans), spans**2.0, out=np.zeros(len(spans)), where=spans > 0)[:, None]
    rows = ((np.square(row, dtype=np.float64) @ weights).clip(max=1) ** 0.25 for row in spread)
    return np.stack([(255 * row).round().astype(np.uint8) for row in rows])


def grid(rows: Mapping[str, Sequence[np.ndarray] | np.ndarray], titles: Sequence[str] = ()) -> np.ndarray:
    """Each entry is a label and a row of grey or RGB images, shown at the size of the first. Returns uint8 RGB.

    `titles` go under the columns.
    """
    height, width = next(iter(rows.values()))[0].shape[:2]
    zoom, font = -(-SMALLEST_CELL // max(height, width)), ImageFont.load_default(14)
    height, width = zoom * height, zoom * width
    margin = 16 + int(max(map(font.getlength, rows)))
    size = margin + max(map(len, rows.values())) * (width + GAP), len(rows) * (height + GAP) + GAP
    canvas = Image.new("RGB", (size[0], size[1] + lettering.LINE_HEIGHT * bool(titles)), "white")
    for x, title in enumerate(titles):
        lettering.write_line(canvas, title, margin + x * (width + GAP), size[1], width)
    for y, (label, images) in enumerate(rows.items()):
        top = GAP + y * (height + GAP)
        ImageDraw.Draw(canvas).text((margin - 8, top + height / 2), label, "black", font, anchor="rm")
        for x, image in enumerate(images):
            cell = _pillow(to_uint8(image)).resize((width, height), Image.Resampling.NEAREST)
            canvas.paste(cell, (margin + x * (width + GAP), top))
    return np.asarray(canvas)


def sheet(images: Sequence[np.ndarray]) -> np.ndarray:
    """Uint8 images, untouched, in about a square."""
    if len(images) == 1:
        return images[0]
    columns = math.ceil(math.sqrt(len(images)))
    height, width, channels = np.max([image.shape for image in images], 0) + (GAP, GAP, 0)
    canvas = np.full((-(-len(images) // columns) * height, columns * width, channels), 255, np.uint8)
    for number, image in enumerate(images):
        top, left = number // columns * height, number % columns * width
        canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas[:-GAP, :-GAP]


def titled_sheet(
    images: Sequence[np.ndarray], titles: Sequence[str], columns: int, least_width: int = SMALLEST_CELL
) -> np.ndarray:
    """Uint8 images, each above its title, and enlarged by a whole factor if that leaves the title too little room."""
    height, width = (max(image.shape[axis] for image in images) for axis in (0, 1))
    zoom = -(-least_width // max(height, width))
    width = max(zoom * width, least_width)
    across, down = width + GAP, zoom * height + lettering.LINE_HEIGHT + GAP
    canvas = Image.new("RGB", (min(columns, len(images)) * across, -(-len(images) // columns) * down), SHEET_GREY)
    for number, (image, title) in enumerate(zip(images, titles, strict=True)):
        left, top = number % columns * across, number // columns * down
        canvas.paste(_pillow(image.repeat(zoom, 0).repeat(zoom, 1)), (left, top))
        lettering.write_line(canvas, title, left, top + zoom * len(image), width)
    return np.asarray(canvas)


def titles_of(model: Model, requests: Sequence[Batch]) -> list[str]:
    """Their classes or captions; none if they have neither."""
    names = model.run.data.class_names
    titles = [lettering.class_title(names, x["label"]) if "label" in x else x.get("caption", "") for x in requests]
    return titles if any(titles) else []


def by_steps(model: Model, requests: list[Batch], step_counts: Sequence[int]) -> np.ndarray:
    """The same noise at several step counts, between the sources and the targets if the requests have them."""
    calls = dict.fromkeys(model.pipeline.chosen_sampling().calls(steps) for steps in step_counts)
    rows = {f"{steps} step{'s' * (steps > 1)}": model.images(requests, steps=steps) for steps in calls}
    rows |= {"target": [row["target"] for row in requests]} if "target" in requests[0] else {}
    spec = model.run.data
    sources = (
        {"source": [viewable(row["source"], spec.source_values) for row in requests]} if spec.source_channels else {}
    )
    shown = {label: [viewable(image, spec.values) for image in row] for label, row in rows.items()}
    return grid(sources | shown, titles_of(model, requests))


def sampling_path(model: Model, requests: list[Batch], **options: Unpack[Options]) -> np.ndarray:
    """One row for each request: the sampler's state from its start to the image, as in SDB's Fig. 9-13."""
    shares = np.linspace(0, 1, min(options["steps"] + 1, MOST_FRAMES))
    states = (model.images(requests, **options | {"until": share}) for share in shares)
    frames = [[viewable(image, model.run.data.values) for image in images] for images in states]
    titles = titles_of(model, requests) or [""] * len(requests)
    paths = enumerate(zip(titles, zip(*frames, strict=True), strict=True), 1)
    return grid({f"{title[:LONGEST_LABEL]} {number}".strip(): path for number, (title, path) in paths})


def png_bytes(pixels: np.ndarray) -> bytes:
    if pixels.size > LARGE:
        return _large_png_bytes(np.ascontiguousarray(pixels))
    file, info, image = io.BytesIO(), PngImagePlugin.PngInfo(), _pillow(pixels)
    info.add_text("Software", picture_signature(image.tobytes()))
    image.save(file, "PNG", pnginfo=info, compress_level=3)
    return file.getvalue()


def _large_png_bytes(pixels: np.ndarray) -> bytes:
    """For a photograph, as small as Pillow's in a fifth of the time, and with no copy of the pixels."""
    import imagecodecs

    png = imagecodecs.png_encode(pixels, 1, filter=imagecodecs.PNG.FILTER.PAETH, strategy=imagecodecs.PNG.STRATEGY.RLE)
    text = io.BytesIO()
    PngImagePlugin.putchunk(text, b"tEXt", b"Software\0" + picture_signature(pixels.data).encode())
    return b"".join([png[:PNG_HEADER], text.getvalue(), memoryview(png)[PNG_HEADER:]])


def _pillow(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
