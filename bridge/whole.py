"""A whole-image model's way: the source goes to the scale of training, and the network's answer to the result's."""

from collections.abc import Iterator

import numpy as np

from bridge import shared
from bridge.windows import BLOCK, Picture, Size, Window, all_of, blocks, resized_whole
from common.choices import parse_sum
from common.data import LUMA
from common.errors import require
from common.pipeline import LARGEST_SIDE
from common.storage.workdir import Run

IN_PIXELS = {"noise", "jpeg", "downsample", "blur(pixels)"}  # degradations that shrinking a source would undo
ALIKE = IN_PIXELS | {"blur"}
SMALL_CHANGE = 0.35  # of the source's standard deviation
GREY = 0.03  # the most by which the channels of a grey picture differ


def degradations(run: Run) -> set[str]:
    links = parse_sum(run.config.data.degrade, "data.degrade")
    return {link.name + "(pixels)" * bool(link.kwargs.get("pixels")) for link in links}


def fitted(run: Run, stride: int, source: Picture, size: Size | None) -> tuple[np.ndarray, Window]:
    """What the network sees, at `size` or as in training, and where in that the source is."""
    (height, width), values = source.size, source.values
    working = size or _working_size(run, stride, height, width)
    too_long = f"A source of {height}x{width} would be translated at {working[0]}x{working[1]}"
    require(max(working) <= LARGEST_SIDE, f"{too_long}, past {LARGEST_SIDE} a side. Crop it, or give --size.")
    if run.config.data.fit != "pad":
        return _resized(run, source, working), all_of(working)
    scale = min(working[0] / height, working[1] / width)
    inner = max(1, round(height * scale)), max(1, round(width * scale))
    rows, columns = (slice((room - side) // 2, (room + side) // 2) for room, side in zip(working, inner, strict=True))
    ground = values.scale(np.array(values.ids[0])) if values.ids else -1
    canvas = np.full((*working, source.pixels.shape[-1]), ground, np.float32)
    canvas[rows, columns] = _resized(run, source, inner)
    return canvas, (rows, columns)


def _working_size(run: Run, stride: int, height: int, width: int) -> Size:
    trained, buckets = (run.data.height, run.data.width), [(h, w) for h, w in run.config.data.buckets]
    if (height, width) in (trained, *buckets):
        return height, width
    if run.config.data.fit == "pad":
        return min(buckets or [trained], key=lambda shape: abs(np.log(shape[0] / shape[1] * width / height)))
    if run.config.data.fit == "stretch":
        return trained
    scale = max(trained[0] / height, trained[1] / width)
    grain = stride * max(1, min(trained) // (8 * stride))  # each shape compiles once, so they come from a coarse grid
    return grain * max(1, round(height * scale / grain)), grain * max(1, round(width * scale / grain))


def _resized(run: Run, source: Picture, size: Size) -> np.ndarray:
    if size == source.size or source.values.kind == "ids":
        return source.resized(size, all_of(size))
    if run.data.shared == "unmasked":
        return shared.resized_with_holes(source, size)
    return resized_whole(source.read, source.size, size)


def enlarged(
    run: Run, made: np.ndarray, seen: np.ndarray, source: Picture, size: Size
) -> Iterator[tuple[Window, np.ndarray]]:
    """The result of `size` in parts, from what the network `made` of the source that it had `seen`."""
    lost_detail = any(np.greater(source.size, seen.shape[:2]))
    as_change = lost_detail and _alike(run, made, seen)
    answer = Picture(made - seen if as_change else made, run.data.values)
    for window in blocks(all_of(size), size, 4 * BLOCK):
        part = answer.resized(size, window)
        part = (part + source.resized(size, window) if as_change else part).clip(-1, 1)
        yield window, shared.kept(run.data.shared, part, source, size, window)


def _alike(run: Run, made: np.ndarray, seen: np.ndarray) -> bool:
    """Whether the target is the source, mended, and so has the detail that was too fine for the network to see."""
    data = run.data
    if data.shared or "ids" in (data.values.kind, data.source_values.kind):
        return False
    if made.shape == seen.shape and degradations(run) <= ALIKE:
        return True
    if made.shape[-1] == 3 and seen.shape[-1] in (1, 3) and np.ptp(seen, axis=-1).max() < GREY:
        made, seen = made @ np.array(LUMA, np.float32)[:, None], seen[..., :1]  # adding colour changes no detail
    return made.shape == seen.shape and np.square(made - seen).mean() < SMALL_CHANGE**2 * seen.var((0, 1)).mean()
