"""A loss is a sum of terms: the method's own, then weight × mean for each of REPA and the config's `loss_terms`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from common.arrays import Images, Keys, Params, PerRow, Scalar
from common.choices import Table
from common.data import Batch
from common.errors import require
from common.pretrained import lpips as vgg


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
    period: int = 1  # must divide every device's microbatch, for a term that takes one row in so many

    def frozen(self) -> object:
        """What `load` returns, with any Flax module's dropout off and its batch statistics fixed."""
        loaded = self.load()
        for part in jax.tree.leaves(loaded, is_leaf=lambda x: hasattr(x, "eval")):
            require(not callable(part) or hasattr(part, "eval"), "A term's `load` must return arrays or Flax modules.")
            getattr(part, "eval", lambda: None)()
        return loaded


def lpips(weight: float = 1.0, every: int = 1, stages: int = 5) -> Term:
    """Between the estimate and the target, for one image in `every`: VGG-16 costs more than a small network does.

    Fewer than its five `stages` cost less again, and judge only the finer detail.
    """
    require(every > 0 and 1 <= stages <= 5, "In loss_terms, lpips needs every ≥ 1, and 1 to 5 stages.")

    def loss(prediction: Prediction, params: Params) -> PerRow:
        estimate, target = (_as_pictures(x[::every]) for x in (prediction.estimate, prediction.target))
        least = 2 ** (stages - 1)
        require(min(target.shape[1:3]) >= least, f"The lpips term needs {least} px a side. Give it fewer stages.")
        return vgg.distance(params, estimate, target, stages)

    return Term(loss, weight, vgg.load, period=every)


def _as_pictures(x: Images) -> Images:
    """Unless they are red, green and blue, each channel is a grey picture of its own."""
    return x if x.shape[-1] == 3 else x.transpose(0, 3, 1, 2).reshape(-1, *x.shape[1:3], 1)


LOSS_TERMS = Table[Term | None]({"none": lambda: None, "lpips": lpips})
