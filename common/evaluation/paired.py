"""Scores images against their targets at full size, one by one, as the restoration literature does."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from common.arrays import Params
from common.data import LUMA, to_float
from common.errors import UserError, require
from common.evaluation import metrics, perceptual
from common.evaluation.scoring import PROTOCOL_VERSION
from common.pretrained import lpips
from common.values import Values

SCORES = ("psnr", "ssim", "psnr_y", "ssim_y", "lpips", "mse")
TILE = 128  # SSIM's windows along a side; every tile has one shape, so that nothing compiles twice

Scores = dict[str, float]


class PairScorer:
    """For images [H, W, C] as batches hold them: uint8, or float32 with the data's range at ±1.

    `scale` is how much the sources were enlarged.

    >>> target = np.zeros((8, 8, 1), np.float32)
    >>> scorer = PairScorer(Values(dtype="int16", ranges=((0, 100),)), channels=1)
    >>> [round(row["psnr"], 3) for row in scorer.score([(target, [target + 0.2, target + 0.02])])]
    [20.0, 40.0]
    """

    def __init__(self, values: Values, channels: int, scale: float = 1.0):
        self.bounds = values.bounds(channels)
        self.pictures = values.is_bytes and values.kind != "ids" and channels in (1, 3)
        self.border = math.ceil(scale) if scale > 1 else 0

    def score(self, examples: Iterable[tuple[np.ndarray, Sequence[np.ndarray]]]) -> list[dict[str, Any]]:
        """Each example is a target and some rivals for it. For each rival, the means over the examples."""
        notes: set[str] = set()
        table = [self._scores(images, target, notes) for target, images in examples]
        require(table, "There are no images to score. Check that the files can be read.")
        protocol = {
            "version": PROTOCOL_VERSION,
            "averaging": "over images",
            "luma_border": self.border if self.pictures else None,
            "lpips": "VGG-16, version 0.1" if all("lpips" in row[0] for row in table) else None,
            "value_range": self.bounds,
            "count": len(table),
        }
        return [_means(column, notes) | {"protocol": protocol} for column in zip(*table, strict=True)]

    def _scores(self, images: Sequence[np.ndarray], target: np.ndarray, notes: set[str]) -> list[Scores]:
        rows = [_errors(image, target, to_float) for image in images]
        if not self.pictures:
            return rows
        side = min(target.shape[:2])
        if side > 2 * self.border:
            inner = np.s_[self.border : -self.border or None, self.border : -self.border or None]
            for row, image in zip(rows, images, strict=True):
                row |= {f"{name}_y": x for name, x in _errors(image[inner], target[inner], _luma).items()}
        if side < lpips.STRIDE:
            notes.add(f"LPIPS is missing: it needs {lpips.STRIDE} px a side, and an image has fewer.")
        elif isinstance(self._lpips, UserError):
            notes.add(f"LPIPS is missing. {self._lpips}")
        else:
            for row, distance in zip(rows, perceptual.distances(self._lpips, images, target), strict=True):
                row["lpips"] = distance
        return rows

    @functools.cached_property
    def _lpips(self) -> Params | UserError:
        try:
            return jax.device_put(lpips.load())
        except UserError as error:
            return error


def _luma(pixels: np.ndarray) -> np.ndarray:
    """MATLAB's rgb2ycbcr, from 16 to 235 and not rounded, with 0 and 255 at ±1. A grey picture is its own luma."""
    if pixels.shape[-1] == 1:
        return to_float(pixels)
    return (16 + pixels @ np.array(LUMA, np.float32)[:, None] * (219 / 255)) / 127.5 - 1


def _errors(image: np.ndarray, target: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> Scores:
    """MSE, PSNR and SSIM. `convert` brings one tile at a time to [−1, 1]."""
    height, width = target.shape[:2]
    radius = metrics.ssim_radius(height, width)
    side, squares, similarity = TILE + 2 * radius, 0.0, 0.0
    for top, left in itertools.product(range(0, height, TILE), range(0, width, TILE)):
        pair = np.stack([convert(x[top : top + side, left : left + side]) for x in (image, target)])
        squares += np.square(np.subtract(*pair[:, :TILE, :TILE])).mean(-1).sum(dtype=np.float64)
        rows, columns = pair.shape[1:3]
        if min(rows, columns) > 2 * radius:
            padded = np.pad(pair, ((0, 0), (0, side - rows), (0, side - columns), (0, 0)))
            windows = np.asarray(metrics.ssim_map(padded[:1], padded[1:], radius))
            similarity += windows[..., : rows - 2 * radius, : columns - 2 * radius].mean(1).sum(dtype=np.float64)
    mse, psnr = squares / (height * width), metrics.psnr(squares / (height * width))
    ssim = similarity / ((height - 2 * radius) * (width - 2 * radius))
    return {"mse": mse, "psnr": math.inf if psnr is None else psnr, "ssim": ssim}


def _means(rows: Sequence[Scores], notes: set[str]) -> dict[str, Any]:
    """Of the scores that every image has. JSON has no infinity, and one would hide all the other images."""
    means: dict[str, Any] = {}
    for name in SCORES:
        if all(name in row for row in rows):
            finite = [row[name] for row in rows if math.isfinite(row[name])]
            means[name] = float(np.mean(finite)) if finite else None
            if 0 < len(finite) < len(rows):
                notes = notes | {f"{name} leaves out {len(rows) - len(finite):,} images that equal their targets."}
    return means | {"count": len(rows)} | ({"warning": " ".join(sorted(notes))} if notes else {})
