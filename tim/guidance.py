"""Model guidance (Eq. 49): the target moves towards what a guided model would predict, so that one pass is guided."""

import dataclasses

import jax.numpy as jnp

from common.arrays import Images, per_row
from common.choices import Table
from common.errors import require
from tim.derivatives import Rows, Transition
from tim.transports import Transport


@dataclasses.dataclass(frozen=True)
class ModelGuidance:
    """From step `start` on, where t is in [low, high] in unit time."""

    scale: float = 1.75
    start: int = 100_000
    low: float = 0.3
    high: float = 0.8

    def __post_init__(self) -> None:
        require(self.scale < 2, "model_guidance diverges at a scale of 2 or more. Lower it.")

    def shift(self, transport: Transport, ema: Transition, null: object, rows: Rows) -> Images:
        """(scale − 1) (f(x_t, t, t, condition) − f(x_t, t, t, null)), by the averaged weights."""
        x_t, unit = transport.noised(rows.x, rows.noise, rows.t), transport.clock.unit(rows.t)
        weight = jnp.where((self.low <= unit) & (unit <= self.high), self.scale - 1, 0)
        return per_row(weight, x_t) * (ema(x_t, rows.t, rows.t, rows.condition) - ema(x_t, rows.t, rows.t, null))


MODEL_GUIDANCES = Table[ModelGuidance | None]({"none": lambda: None, "ema": ModelGuidance})
