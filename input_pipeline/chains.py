"""data.degrade, as in `downsample(2) + noise(sigma=10)`: each link acts on what the last has left."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from common.choices import choose, parse_sum
from common.data import DataSpec
from common.errors import require
from common.values import Values
from configs import limits
from input_pipeline.degradations import DEGRADATIONS, Link, made_from
from input_pipeline.images import Shape
from input_pipeline.resizing import resized, scaled

Seeds = Iterable[Sequence[int]]  # one for each image


def names(degrade: str) -> list[str]:
    return [choice.name for choice in parse_sum(degrade, "data.degrade")]


def links(degrade: str) -> list[Link]:
    choices = parse_sum(degrade, "data.degrade")
    alone = len(choices) == 1 or {"none", "auto"}.isdisjoint(names(degrade))
    require(alone, f"In data.degrade={degrade}, none and auto cannot be part of a sum. Leave them out.")
    chosen = (choose(DEGRADATIONS, str(choice), "data.degrade") for choice in choices)
    found = [link if isinstance(link, Link) else Link(link) for link in chosen if link is not None]
    shrunk = f"data.degrade={degrade} shrinks images more than {limits.SCALE} times. Give a smaller scale."
    require(math.prod(link.scale for link in found) <= limits.SCALE, shrunk)
    return found


class Stage(NamedTuple):
    """A link, with what it is told of the images that reach it."""

    link: Link
    values: Values
    patch: Shape | None


@dataclasses.dataclass(frozen=True)
class Chain:
    stages: tuple[Stage, ...]
    channels: int  # of the sources
    values: Values

    @classmethod
    def of(cls, degrade: str, spec: DataSpec, patches: bool) -> "Chain":
        stages, shape, channels, values = [], (spec.height, spec.width), spec.channels, spec.values
        for link in links(degrade):
            small = f"data.degrade={degrade} leaves no pixel of {spec.height} × {spec.width}. Raise data.image_size."
            require(min(shape) >= link.scale, small)
            if link.shared == "luminance" and channels != 3:
                require(channels > 1, f"The images are grey already, for data.degrade={degrade}. Choose another.")
                link = dataclasses.replace(link, shared="")
            stages.append(Stage(link, values, shape if patches else None))
            channels, values = made_from(link, (*shape, channels), values)
            shape = scaled(shape, 1 / link.scale)
        return cls(tuple(stages), channels, values)

    @property
    def scale(self) -> float:
        return float(math.prod(stage.link.scale for stage in self.stages))

    @property
    def shared(self) -> str:
        kept = {stage.link.shared for stage in self.stages}
        return kept.pop() if len(kept) == 1 else ""

    def __call__(self, images: np.ndarray, seeds: Seeds = ()) -> np.ndarray:
        """The sources, at their own size."""
        is_random = any("rngs" in stage.link.takes for stage in self.stages)
        rngs = [np.random.default_rng(seed) for seed in seeds] if is_random else []
        for link, values, patch in self.stages:
            images = link(images, rngs=rngs, values=values, patch=patch)
        return images

    def enlarged(self, images: np.ndarray, shape: Shape, seeds: Seeds) -> np.ndarray:
        return resized(self(images, seeds), shape, self.values)

    def split(self, patch: Shape) -> tuple["Chain", "Chain"]:
        """The first links, which are run once on a whole image, and the rest, which are run on each patch."""
        count = next((n for n, stage in enumerate(self.stages) if not stage.link.fixed), len(self.stages))

        def first(count: int) -> "Chain":
            return dataclasses.replace(self, stages=self.stages[:count])

        def can_be_cut(scale: float) -> bool:
            return scale == 1 or not (scale % 1 or self.scale % 1 or patch[0] % scale or patch[1] % scale)

        while count < len(self.stages) and not can_be_cut(first(count).scale):
            count -= 1
        return first(count), dataclasses.replace(self, stages=self.stages[count:])
