"""What a line of `evaluate` is about."""

from collections.abc import Mapping, Sequence
from typing import Any

Result = dict[str, Any]  # a JSON line

RECORD = "evaluations.jsonl"  # in a workdir
# A result's `output`, in the order of a table. One without it is of draws.
SOURCE, MEAN, DRAW = OUTPUTS = "source", "mean", "draw"
TITLES = {"frechet": "Fréchet distance", "psnr_y": "PSNR on luma (dB)", "psnr": "PSNR (dB)", "lpips": "LPIPS"}


def output_of(result: Mapping[str, Any]) -> str:
    return result["output"] if result.get("output") in OUTPUTS else DRAW


def label(result: Mapping[str, Any]) -> str:
    return {SOURCE: "untouched source", MEAN: "mean"}.get(output_of(result), f"{result['steps']}-step sampling")


def headline(results: Sequence[Mapping[str, Any]]) -> str | None:
    """The score to plot: the first that all of a model's results have."""
    own = [result for result in results if output_of(result) != SOURCE]
    return next((name for name in TITLES if all(name in result for result in own)), None)
