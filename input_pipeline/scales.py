"""Whose value ranges a data set takes: a stored run's, the config's, a fine-tuned model's, or its own."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from common.data import DataSpec
from common.errors import require
from common.log import log
from common.values import Values
from input_pipeline import survey
from input_pipeline.dataset import Dataset
from input_pipeline.sources.listing import Listing, Split

NEARLY_INSIDE, LEAST_FILLED = 1.1, 0.2  # for fine-tuning to keep a range, which is at ±1


def values_of(spec: DataSpec | None) -> dict[str, Values]:
    return {"image": spec.values, "source": spec.source_values} if spec else {}


def _side(data: ConfigDict, key: str) -> survey.Side:
    prefix = "source_" * (key == "source")
    return survey.Side(bool(prefix), data.channels, data[f"{prefix}pixels"], data[f"{prefix}value_range"])


def surveyed(data: ConfigDict, listing: Listing, train: Split, known: DataSpec | None) -> dict[str, survey.Found]:
    """By a batch's keys, and from the training split alone."""
    indices, arrays = list(train.values()), listing.arrays

    def of(key: str) -> survey.Found:
        def image(row: int) -> survey.Stored:
            return arrays[key][indices[row]] if arrays else listing.example(indices[row])[key]

        side = _side(data, key)._replace(size=len(indices), image=image, paired=listing.paired)
        if arrays and not known and side.pixels == "auto" and not side.value_range:  # the built-in pictures
            return survey.Found(data.channels or arrays[key].shape[-1], Values())
        return survey.survey(side, values_of(known).get(key))

    found = {key: of(key) for key in ("image", "source")[: 1 + listing.paired]}
    counts = [side.channels for side in found.values()]
    neither = f"data.channels is {data.channels}, and the targets and the sources have {counts}. Set it to 0."
    require(known or data.channels in (0, *counts), neither)
    return found


def of_prepared(dataset: Dataset, data: ConfigDict, known: DataSpec | None) -> Dataset:
    """Prepared pixels are in their own units, so they can take any range."""
    chosen = values_of(known)
    for key, (channels, own) in dataset.spec.sides.items():
        side = _side(data, key)
        if side.value_range and not known:
            ranges = survey.given_ranges(side, channels)
            chosen[key] = dataclasses.replace(own, ranges=ranges, extremes=own.extremes or (0, 255))
        values = chosen.get(key, own)
        alike = (values.dtype == "uint8") == (own.dtype == "uint8") and len(values.ranges) in (0, channels)
        has, wanted = f"{channels} channels of {own.dtype}", f"{len(values.ranges) or channels} of {values.dtype}"
        require(alike, f"{data.source} holds {has}, and the run has {wanted}. Prepare the run's own data.")
        encoded = f"The latents in {data.source} were made with the range {own.bounds(channels)}."
        fix = f"Prepare it again with {side.flag('value_range')}='{values.bounds(channels)}'."
        require(values.ranges == own.ranges or "autoencoder" not in dataset.encoders, f"{encoded} {fix}")
        fixed = known or side.pixels in ("auto", own.kind)
        require(fixed, f"{data.source} was prepared as {own.kind}. Leave out {side.flag('pixels')}, or prepare again.")
    return dataclasses.replace(dataset, spec=dataset.spec.with_values(chosen))


def inherited(config: ConfigDict, own: DataSpec, parent: DataSpec) -> DataSpec | None:
    """Weights have learnt what each number means, so new data on their scale keeps their ranges. None if none is."""
    kept = {}
    for key, (_, new) in own.sides.items():
        old, given = values_of(parent)[key], _side(config.data, key).value_range
        if given or not old.ranges or len(new.ranges) != len(old.ranges) or new.ranges == old.ranges:
            continue
        low, high = old.scale(np.transpose(new.ranges))
        if max(-low.min(), high.max()) <= NEARLY_INSIDE and (high - low).max() >= LEAST_FILLED:
            kept[key] = dataclasses.replace(new, ranges=old.ranges)
            log.info("Taking from %s: the %s range %s.", config.init_from, key, old.ranges)
        else:
            log.warning(
                "%s had the %s range %s. This data has its own, %s.", config.init_from, key, old.ranges, new.ranges
            )
    return own.with_values(kept) if kept else None
