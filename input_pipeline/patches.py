"""data.fit=patches: crops at the files' own resolution, from whole examples that are decoded once."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from common.data import Batch, DataSpec
from input_pipeline.chains import Chain
from input_pipeline.dataset import PIXELS, stack
from input_pipeline.images import BadFile, Shape
from input_pipeline.resizing import cut_to_scale, period, resized, scaled
from input_pipeline.sources.files import some

Example = dict[str, Any]  # a row of a batch, with `image` and `source` of any size


@dataclasses.dataclass(frozen=True)
class Patches:
    spec: DataSpec
    names: Sequence[str]
    load: Callable[[int], Example]  # a whole one in batch form, with its own source at its own size
    area: float  # of a usual image, in patches
    size: int  # of a usual example that is ready to be cut, in bytes
    kept: bool  # whether all fit in memory; otherwise training takes turns at them, in pool.py
    once: Chain | None = None  # the links of data.degrade that are run on whole images
    each: Chain | None = None  # and those that are left for each patch
    _ready: dict[int, Example] = dataclasses.field(default_factory=dict, init=False)

    def degraded(self, chain: Chain, spec: DataSpec) -> "Patches":
        once, each = chain.split((spec.height, spec.width))
        return dataclasses.replace(self, spec=spec, once=once, each=each)

    def whole(self, row: int, seed: Sequence[int]) -> Example:
        """With a target of exactly `scale` times its source."""
        example = self._begun(self._loaded(row))
        if self.each:
            example["source"] = self.each(example["source" if "source" in example else "image"][None], [seed])[0]
        if "source" in example:
            shape = scaled(example["source"].shape, self.spec.scale)
            example["image"] = resized(example["image"][None], shape, self.spec.values)[0]
        return example

    def ready(self, row: int) -> Example:
        """To be cut. It is a patch at least, and its source has its size unless links are left for each patch."""
        if not (example := self._ready.get(row)):
            example = self._filled(self._begun(self._loaded(row)))
            if self.kept:
                self._ready[row] = example
        return example

    def part(self, row: int, size: int, place: Sequence[float]) -> Example:
        """The same, but only as much as `size` bytes hold."""
        example = self._loaded(row)
        (height, width), spec, step = example["image"].shape[:2], self.spec, period(self.spec.scale)
        area = size / pixel_bytes(spec)
        down = min(height, max(spec.height + step, int(max(math.sqrt(area), area / width))) // step * step)
        across = min(width, max(spec.width + step, int(area / down)) // step * step)
        if self.once:  # which then has less to do
            return self._filled(self._begun(_copied(self.cut(example, (down, across), place))))
        return _copied(self.cut(self._filled(example), (max(down, spec.height), max(across, spec.width)), place))

    def cut(self, example: Example, shape: Shape, place: Sequence[float]) -> Example:
        """The same area of both sides, starting on a pixel of each. `place` is in [0, 1)². Nothing is copied."""
        (height, width), ratios = example["image"].shape[:2], _ratios(example)
        step = math.lcm(period(self.spec.scale), *ratios.values())
        top = int(place[0] * ((height - shape[0]) // step + 1)) * step
        left = int(place[1] * ((width - shape[1]) // step + 1)) * step
        bottom, right = top + shape[0], left + shape[1]
        return example | {
            key: example[key][top // n : bottom // n, left // n : right // n] for key, n in ratios.items()
        }

    def fetch(self, rows: np.ndarray, shape: Shape, places: np.ndarray) -> tuple[Batch, dict[int, str]]:
        """Neighbours that are the same example share one decoding."""
        good, bad, latest = [], dict[int, str](), (-1, Example())
        for row, place in zip(rows.tolist(), places.tolist(), strict=True):
            try:
                if row not in bad:
                    latest = latest if latest[0] == row else (row, self.ready(row))
                    patch = self.cut(latest[1], shape, place)
                    good.append(patch if self.kept else _copied(patch))
            except BadFile as error:
                bad[row] = str(error)
        return stack(good), bad

    def notes(self, small: Sequence[str], measured: int) -> tuple[str, ...]:
        """`small` names those of the `measured` images that are smaller than a patch."""
        count = f"{len(small):,} of {measured:,} images are smaller than a patch ({some(small, 3)})"
        mirrored = f"{count}, and are mirrored at their edges to fill it. A lower data.image_size avoids that."
        in_turns = "The images are too many to keep in memory, so they take turns at giving patches."
        return (mirrored,) * bool(small) + (in_turns,) * (not self.kept)

    def _loaded(self, row: int) -> Example:
        if not self.once:
            return dict(self.load(row))
        image = cut_to_scale(self.load(row)["image"], self.spec.scale)
        if not image.size:
            raise BadFile(f"{self.names[row]} is too small to be shrunk {self.spec.scale:g} times. Remove it.")
        return {"image": image}

    def _begun(self, example: Example) -> Example:
        return example | {"source": self.once(example["image"][None])[0]} if self.once and self.once.stages else example

    def _filled(self, example: Example) -> Example:
        shape, spec = example["image"].shape[:2], self.spec
        if "source" in example and not (self.each and self.each.stages):
            example["source"] = resized(example["source"][None], shape, spec.source_values)[0]
        if any(missing := (max(0, spec.height - shape[0]), max(0, spec.width - shape[1]))):
            for key, n in _ratios(example).items():
                example[key] = np.pad(example[key], ((0, missing[0] // n), (0, missing[1] // n), (0, 0)), "symmetric")
        return example


def pixel_bytes(spec: DataSpec) -> int:
    """Of both sides, in batch form."""
    return sum(channels * (1 if values.is_bytes else 4) for channels, values in spec.sides.values())


def _ratios(example: Example) -> dict[str, int]:
    """How many of the target's pixels lie along one of each side's."""
    return {key: len(example["image"]) // len(example[key]) for key in PIXELS if key in example}


def _copied(part: Example) -> Example:
    """So that the image which it was cut from can be freed."""
    return part | {key: part[key].copy() for key in PIXELS if key in part}
