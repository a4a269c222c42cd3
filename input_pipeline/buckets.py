"""Native-resolution training: each image has one of a few shapes, and so has each step."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from input_pipeline.images import Shape

ASPECT_WEIGHT = 4  # a wrong aspect ratio crops content away; a wrong area only resamples it


def nearest(image_shapes: np.ndarray, buckets: Sequence[Shape]) -> np.ndarray:
    """Heights and widths [N, 2] → the index of each one's bucket [N]."""
    best, least = np.zeros(len(image_shapes), int), np.full(len(image_shapes), np.inf)
    for index, bucket in enumerate(buckets):
        taller, wider = np.log(image_shapes / bucket).T
        distance = ASPECT_WEIGHT * np.abs(taller - wider) + np.abs(taller + wider)
        best[distance < least] = index
        least = np.minimum(least, distance)
    return best


def scaled_batch_size(batch_size: int, base: Shape, bucket: Shape, multiple: int) -> int:
    """About as many pixels as `batch_size` images of the shape `base`."""
    return max(1, round(batch_size * math.prod(base) / math.prod(bucket) / multiple)) * multiple


def bucket_at(step: int, weights: Sequence[Fraction], seed: int) -> tuple[int, int]:
    """The bucket of `step`, and how many earlier steps had it, with no replay of those steps.

    The first bucket takes its share of the steps at even intervals, as a line is drawn in pixels. The second does
    the same with the steps that are left, and so on.
    """
    remaining = sum(weights)
    for bucket, weight in enumerate(weights[:-1]):
        phase = Fraction(np.random.default_rng([seed, bucket]).random())
        before, after = (math.floor(steps * weight / remaining + phase) for steps in (step, step + 1))
        if after > before:
            return bucket, before
        step, remaining = step - before, remaining - weight
    return len(weights) - 1, step
