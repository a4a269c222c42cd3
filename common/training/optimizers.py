"""Optimisers, learning-rate schedules and the EMA's warm-up."""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from common.arrays import Matrices
from common.choices import Table, choose
from common.training.muon import scale_by_muon


def adamw(b1: float = 0.9, b2: float = 0.95, eps: float = 1e-6, decay: float = 0.01) -> optax.GradientTransformation:
    return optax.adamw(1.0, b1, b2, eps, weight_decay=decay)


def radam(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> optax.GradientTransformation:
    return optax.radam(1.0, b1, b2, eps)


def muon(momentum: float = 0.95, decay: float = 0.01, *, hidden_matrices: Matrices) -> optax.GradientTransformation:
    """Muon for the hidden matrices and AdamW for the rest, with updates of one size so that one rate serves."""
    # The identity keeps the places of the states in a checkpoint.
    hidden = optax.chain(
        scale_by_muon(momentum, hidden_matrices), optax.identity(), optax.add_decayed_weights(decay), optax.scale(-1)
    )
    return optax.partition(
        {"muon": hidden, "adam": optax.nadamw(1.0, b2=0.95, weight_decay=decay)},
        lambda params: {name: "muon" if name in hidden_matrices else "adam" for name in params},
    )


OPTIMIZERS = Table[optax.GradientTransformation]({"adamw": adamw, "radam": radam, "muon": muon})

Schedule = Callable[[Array, int], Array]  # (step, all steps) → a factor on the learning rate


def constant(warmup: int = 0) -> Schedule:
    return lambda step, steps: jnp.minimum(1, (step + 1) / (warmup + 1))


def linear(warmup: int = 100, hold: float = 0.3) -> Schedule:
    """Warms up, holds until that share of the run, and falls to zero at its end."""
    return lambda step, steps: constant(warmup)(step, steps) * jnp.minimum(1, (1 - step / steps) / (1 - hold))


SCHEDULES = Table[Schedule]({"constant": constant, "linear": linear})


def learning_rate(config: ConfigDict) -> Callable[[Array], Array]:
    schedule = choose(SCHEDULES, config.schedule, "schedule")
    return lambda step: config.learning_rate * schedule(step, config.steps)


def ema_decay(step: Array, limit: float) -> Array:
    """EDM2's power-function average (σ_rel = 0.05) until it reaches `limit`. It forgets the random start at once."""
    return jnp.minimum(limit, (step / (step + 1)) ** 18)
