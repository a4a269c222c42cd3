"""The β schedules of discrete diffusion models, by the names that diffusers gives them."""

from collections.abc import Callable

import numpy as np

from common.errors import require, unknown

LARGEST_BETA = 0.999  # of the cosine schedule, whose last would be 1
MOST_STEPS = 100_000


def _cosine(start: float, end: float, steps: int) -> np.ndarray:
    """Nichol and Dhariwal's (arXiv 2102.09672, Eq. 17), which has no ends to choose."""
    kept = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - kept[1:] / kept[:-1], LARGEST_BETA)


BETAS: dict[str, Callable[[float, float, int], np.ndarray]] = {
    "linear": np.linspace,
    "scaled_linear": lambda start, end, steps: np.linspace(start**0.5, end**0.5, steps) ** 2,
    "squaredcos_cap_v2": _cosine,
    "sigmoid": lambda start, end, steps: start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, steps))),
}


def signal_levels(schedule: str, start: float, end: float, steps: int, zero_snr: bool) -> np.ndarray:
    """α = √∏(1 − β) after 0, 1, … `steps` steps. `zero_snr` stretches them to end at 0 (arXiv 2305.08891).

    >>> signal_levels("linear", 0.36, 0.75, 2, False).tolist()
    [1.0, 0.8, 0.4]
    """
    if schedule not in BETAS:
        raise unknown("schedule", schedule, BETAS)
    valid = min(start, end) > 0 and max(start, end) < 1 and 2 <= steps <= MOST_STEPS
    require(valid, f"ddpm needs betas between 0 and 1, and 2 to {MOST_STEPS:,} steps.")
    alpha = np.sqrt(np.cumprod(1 - BETAS[schedule](start, end, steps)))
    return np.append(1.0, (alpha - alpha[-1]) * alpha[0] / (alpha[0] - alpha[-1]) if zero_snr else alpha)
