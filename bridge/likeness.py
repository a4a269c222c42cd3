"""Whether a source resembles those of training. A bridge answers any other with confident nonsense."""

from collections.abc import Iterable

import numpy as np

from common.values import Rows, Values

LEAST_MARGIN = 0.3  # on a mean, in [−1, 1]
CONTRAST_FACTOR = 3


def _moments(source: np.ndarray) -> np.ndarray:
    """[H, W, C] → each channel's mean and standard deviation, [2, C]."""
    return np.array([(plane.mean(dtype=np.float64), plane.std(dtype=np.float64)) for plane in source.T]).T


def statistics(sources: Iterable[np.ndarray]) -> Rows:
    """For each channel: the lowest and the highest mean of a source in [−1, 1], and the same of its spread."""
    means, spreads = np.stack(list(map(_moments, sources)), 1)
    found = np.stack([means.min(0), means.max(0), spreads.min(0), spreads.max(0)], 1)
    return tuple(map(tuple, found.round(4).tolist()))


def difference(source: np.ndarray, usual: Rows, values: Values) -> tuple[str, str] | None:
    """How a source in [−1, 1] differs from the `usual` ones, in a few words and in figures."""
    if not usual:
        return None
    darkest, brightest, flattest, busiest = np.transpose(usual)
    margin = np.maximum(LEAST_MARGIN, (brightest - darkest) / 2)
    mean, spread = _moments(source)

    def is_usual(mean: np.ndarray) -> np.ndarray:
        return (darkest - margin <= mean) & (mean <= brightest + margin)

    def in_units(channel: int, scaled: float) -> str:
        low, high = values.bounds(len(usual))[channel]
        return f"{low + (scaled + 1) / 2 * (high - low):.4g}"

    if not is_usual(mean).all():
        channel = int(np.argmin(is_usual(mean)))
        own, least, most = (in_units(channel, x[channel]) for x in (mean, darkest, brightest))
        figures = f"the mean of channel {channel} is {own}, and in training it was {least} to {most}."
        if 0 <= source.min() < source.max() <= 1 and source.min() < 0.05 and is_usual(2 * mean - 1).all():
            return "in [0, 1], it seems", f"{figures} Pass 2 * sources - 1."
        if is_usual(-mean).all():
            return "inverted, it seems", f"{figures} If it has dark for light, invert it."
        return "brighter" if mean[channel] > brightest[channel] else "darker", figures
    for words, unusual in (
        ("lower in contrast", CONTRAST_FACTOR * spread < flattest),
        ("higher in contrast", spread > CONTRAST_FACTOR * busiest + 0.01),
    ):
        if unusual.any():
            channel = int(np.argmax(unusual))
            own, least, most = (f"{x[channel] / 2:.1%}" for x in (spread, flattest, busiest))
            return (
                words,
                f"the spread of channel {channel} is {own} of its range, and in training it was {least} to {most}.",
            )
    if values.ids and (unknown := np.abs(values.scale(values.restore(source)) - source).max(-1) > 1e-5).any():
        return "of other ids", f"{unknown.mean():.1%} of its pixels have a value that training did not."
    return None
