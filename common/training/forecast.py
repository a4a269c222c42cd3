"""Says how long a run will take, as soon as its first steps tell."""

import time

import jax

from common.devices.parallel import ON_A_CPU
from common.log import log

WARM_UP = 2  # steps; the loop waits for a step only during the next
ENOUGH_STEPS, ENOUGH_SECONDS = 20, 5.0
DAY = 24 * 3600


def in_words(seconds: float) -> str:
    units = ("days", DAY), ("hours", 3600), ("minutes", 60)
    unit, length = next((x for x in units if seconds >= 2 * x[1]), ("seconds", 1))
    return f"{seconds / length:,.0f} {unit}"


class Forecast:
    def __init__(self, start: int, last_step: int):
        self._first, self._last, self._began, self._told = start + WARM_UP, last_step, 0.0, False

    def after(self, step: int) -> None:
        if step == self._first:
            self._began = time.perf_counter()
        if self._told or not self._first < step < self._last:
            return
        steps, seconds = step - self._first, time.perf_counter() - self._began
        if steps >= ENOUGH_STEPS or seconds >= ENOUGH_SECONDS:
            self._told, left = True, (self._last - step) * seconds / steps
            log.info("At %.3g s a step, the time to finish is about %s.", seconds / steps, in_words(left))
            if left > DAY and jax.default_backend() == "cpu":
                log.warning("That is on a CPU, and Ctrl-C stops it. %s", ON_A_CPU)
