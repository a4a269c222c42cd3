"""A loss is a sum of terms: the method's own, then weight × mean for each of REPA and the config's `loss_terms`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from common.arrays import Images, Keys, PerRow, Scalar
from common.choices import Table
from common.data import Batch
from common.errors import require


class Loss(NamedTuple):
    """A method's own term, with what it learnt on the way."""

    value: Scalar
    metrics: dict[str, Scalar]
    extras: Any  # the network's second output, for every row
    estimate: Images
    target: Images
    t: PerRow
    r: PerRow


class Prediction(NamedTuple):
    """What a term sees of one training step. Gradients reach the network through `estimate` and `features`."""

    estimate: Images  # of the clean image, from the noisy one; a latent if the run has an autoencoder
    target: Images  # the clean image or latent
    t: PerRow  # the noisy one's time, from 0 (clean) to 1
    r: PerRow  # where the network was asked to jump to
    features: Array | None  # of `Network.with_features`
    batch: Batch  # as common/data.py describes it
    keys: Keys  # this term's own
    network: Any  # the module that is trained, for a term that uses a layer of it


class Term(NamedTuple):
    """`loss(prediction, frozen)` gives one number for each image, and its mean is logged under the term's name.

    `load` is called once, and returns any nest of arrays, such as a Flax module. That is `frozen`: it is put on every
    device, and is never trained or stored.

    >>> def absolute(weight: float = 0.1) -> Term:
    ...     return Term(lambda p, frozen: abs(p.estimate - p.target).mean((1, 2, 3)), weight)
    >>> absolute().weight
    0.1
    """

    loss: Callable[[Prediction, Any], PerRow]
    weight: float = 1.0
    load: Callable[[], object] = lambda: None
    shapes: object = None  # of what `load` returns, so that `plan` and `benchmark` need not call it

    def frozen(self) -> object:
        """What `load` returns, with any Flax module's dropout off and its batch statistics fixed."""
        loaded = self.load()
        for part in jax.tree.leaves(loaded, is_leaf=lambda x: hasattr(x, "eval")):
            require(not callable(part) or hasattr(part, "eval"), "A term's `load` must return arrays or Flax modules.")
            getattr(part, "eval", lambda: None)()
        return loaded


LOSS_TERMS = Table[Term | None]({"none": lambda: None})
