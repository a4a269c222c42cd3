"""Which intervals (t, r) are trained, and against what: TiM's objective and its special cases (Section B)."""

import dataclasses
from fractions import Fraction
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from common.arrays import Keys, PerRow, split_rows, uniform_rows
from common.choices import Table
from common.errors import require
from tim.clocks import Clock

LONGEST_PERIOD = 16


@dataclasses.dataclass(frozen=True)
class Objective:
    """The intervals to train on, and the shape of the loss on each: w(t, r) L / (stop_gradient(L) + offset)^power.

    L is a row's mean squared error, plus `cosine_weight` times its cosine distance.

    >>> meanflow = Objective(diffusion_share=0.75, consistency_share=0.0, cosine_weight=0.0)
    >>> meanflow.pattern, meanflow.sampler
    (Fraction(3, 4), 'deterministic')
    >>> Objective(diffusion_share=1.0, consistency_share=0.0).sampler
    'euler'
    """

    diffusion_share: float = 0.5  # rows with r = t
    consistency_share: float = 0.1  # rows with r = 0
    cosine_weight: float = 1.0
    adaptive_power: float = 1.0  # each row's loss L is divided by (L + adaptive_offset) to this power
    adaptive_offset: float = 1e-5
    model_tangent: bool = False  # df/dt follows the model's own r = t flow, not the example's noisy one
    segments: int = 0  # if set, r is the start of t's segment
    hop: float = 0.0  # if set, the target is a jump composed through s = t − hop, in unit time (Eq. 45)
    halve: bool = False  # if set, through s = (t + r) / 2 (Eq. 46)
    fade: float = 0.0  # in the first half of this last share of the run, the loss turns into a plain square
    jump_sampler: str = "deterministic"  # what `auto` means where every interval is trained

    def __post_init__(self) -> None:
        shares = self.diffusion_share, self.consistency_share
        require(min(shares) >= 0 and sum(shares) <= 1, "The objective's shares must be ≥ 0 and add up to at most 1.")
        require(0 <= self.fade <= 1, f"The objective's fade must be in [0, 1], not {self.fade}.")
        require(
            abs(self.pattern - self.diffusion_share) < 0.005,
            f"diffusion_share must be a fraction with a denominator up to {LONGEST_PERIOD}, such as {self.pattern}.",
        )

    @property
    def pattern(self) -> Fraction:
        """Of every `denominator` rows, the first `numerator` have r = t."""
        return Fraction(self.diffusion_share).limit_denominator(LONGEST_PERIOD)

    @property
    def sampler(self) -> str:
        """The sampler that asks only for the intervals that were trained."""
        if self.diffusion_share == 1:
            return "euler"
        if self.segments or self.diffusion_share + self.consistency_share == 1:
            return f"phased(segments={self.segments or 1})"
        return self.jump_sampler

    def robustness(self, progress: ArrayLike) -> ArrayLike:
        """The factor on the cosine's weight and the adaptive power: 1, then down to 0 in the first half of the fade.

        Dividing by a row's own loss learns fast, but the model learns detailed images as rarer than they are.
        """
        return jnp.clip(2 * (1 - progress) / self.fade - 1, 0, 1) if self.fade else 1.0

    def draw_times(self, clock: Clock, keys: Keys) -> tuple[PerRow, PerRow]:
        """t and r: the larger and the smaller of two draws from the clock.

        A row's position in the period says whether r = t; r = 0 is drawn among the other rows.
        """
        first_keys, second_keys, role_keys = split_rows(keys, 3)
        first, second = clock.sample(first_keys), clock.sample(second_keys)
        t, r = jnp.maximum(first, second), jnp.minimum(first, second)
        if self.segments:
            r = segment_start(clock, t, self.segments)
        r = jnp.where(uniform_rows(role_keys) * (1 - self.diffusion_share) < self.consistency_share, clock.low, r)
        return t, jnp.where(jnp.arange(len(keys)) % self.pattern.denominator < self.pattern.numerator, t, r)


def segment_start(clock: Clock, t: Array, segments: int) -> Array:
    """The last boundary of the `segments`-step sampling grid that is below t, with the shape of t."""
    boundaries = clock.shifted_time(jnp.arange(segments) / segments)
    return boundaries[(t[..., None] > boundaries[1:]).sum(-1)]


OBJECTIVES = Table[Objective](
    {
        "transition": Objective,
        "improved": partial(Objective, diffusion_share=0.75, model_tangent=True, fade=0.25, jump_sampler="overshoot"),
        "diffusion": partial(Objective, diffusion_share=1.0, consistency_share=0.0),
        "consistency": partial(Objective, diffusion_share=0.0, consistency_share=1.0),
        # MeanFlow's own settings; with OT-FM the target is Eq. 47.
        "meanflow": partial(Objective, diffusion_share=0.75, consistency_share=0.0, cosine_weight=0.0),
        "ctm": partial(Objective, hop=0.05),
        "pcm": partial(Objective, consistency_share=0.0, hop=0.05, segments=4),
        "shortcut": partial(Objective, halve=True),
    }
)
