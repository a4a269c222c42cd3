"""All that a method asks of a network. The DiT, the UNet and a user's own module are alike in this."""

from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from common.arrays import Images, Keys, Params, PerRow
from common.errors import require
from common.networks.remat import Remat

Features = Annotated[Array, "float32 [B, rows, columns, feature_width]"]


class Task(NamedTuple):
    """What a network is built for. It follows from the data and the config."""

    in_channels: int  # a bridge's source is joined to x along the channels
    out_channels: int
    size: tuple[int, int] = (0, 0)  # of x in training; sampling may ask for others
    classes: int = 0  # labels run from 0 to `classes`, which means "no label"
    text_width: int = 0
    has_interval: bool = True  # or r is always t
    feature_layer: int = 0  # the config's repa_layer
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32  # to compute in; weights and outputs are float32
    remat: Remat = False
    has_time: bool = True  # or t and r are always 1
    scale: float = 1.0  # how many times a bridge's sources were enlarged


class Condition(NamedTuple):
    """What a network knows of each image besides x and the times. What a run does not have is None."""

    label: Annotated[Array, "int32 [B]"] | None = None
    text: Annotated[Array, "float32 [B, L, text_width]"] | None = None
    text_mask: Annotated[Array, "bool [B, L]"] | None = None  # false on the padding
    source: Images | None = None
    keys: Keys | None = None  # in training, for dropout


class Network(nnx.Module):
    """A subclass is built as `Subclass(task=..., rngs=..., **the choice's arguments)`, and needs only `__call__`.

    Only its `nnx.Param`s are trained. Other state is stored with them, and keeps the value that it was built with.

    >>> class Pointwise(Network):
    ...     def __init__(self, task: Task, rngs: nnx.Rngs):
    ...         self.mix = nnx.Linear(task.in_channels, task.out_channels, rngs=rngs)
    ...     def __call__(self, x, t, r, condition):
    ...         return self.mix(x)
    >>> Pointwise(Task(4, 3), nnx.Rngs(0))(jnp.ones((2, 8, 8, 4)), jnp.ones(2), jnp.zeros(2), Condition()).shape
    (2, 8, 8, 3)
    """

    stride: int = 1  # divides the height and the width of x
    reach: int | None = None  # how many pixels away an input can change an output; None is any distance
    feature_width: int = 0  # of `with_features`, if it has any

    def __call__(self, x: Images, t: PerRow, r: PerRow, condition: Condition) -> Images:
        """x [B, H, W, in_channels] at time t → [B, H, W, out_channels], for the jump to time r."""
        return self.with_features(x, t, r, condition)[0]

    def with_features(self, x: Images, t: PerRow, r: PerRow, condition: Condition) -> tuple[Images, Features | None]:
        """The same, with a hidden layer's activations for loss terms such as REPA. Define either of the two."""
        return self(x, t, r, condition), None

    def reach_of(self, calls: int) -> int | None:
        """The reach of so many calls in a row."""
        return None if self.reach is None else calls * self.reach

    def hidden_layers(self) -> Iterable[nnx.Module | None]:
        """The layers between the first and the last that act on pixels or tokens. Muon trains their matrices."""
        return ()

    def ignoring_interval(self, params: Params) -> Params:
        """Weights that compute for every r what these do at r = t, and can still learn r. A conversion starts there."""
        return params

    def with_classes(self, params: Params, old_labels: Sequence[int]) -> Params:
        """Another run's weights, for fine-tuning: each of this run's classes had that label there, or -1."""
        same = list(old_labels) == list(range(len(old_labels)))
        require(same, f"To fine-tune on other classes, give {type(self).__name__} a method with_classes.")
        return params
