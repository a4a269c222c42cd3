"""REPA (arXiv 2410.06940) as a loss term: the network's features, projected, should point where DINOv2's do."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from common.arrays import Params, PerRow
from common.data import to_float
from common.errors import require
from common.networks.layers import Linear
from common.networks.protocol import Network
from common.pretrained.dinov2 import Dinov2
from common.terms import Prediction, Term
from tim.losses import cosine_distance

PROJECTOR = "projector"  # the network's attribute, so that it is trained and stored with the other layers


def add_projector(network: Network, hidden: int, encoder: Dinov2, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
    fix = "Give it `feature_width` and `with_features`, or set --config.repa=none."
    require(network.feature_width and not hasattr(network, PROJECTOR), f"This network cannot be aligned by REPA. {fix}")
    widths = itertools.pairwise((network.feature_width, hidden, hidden, encoder.width))
    setattr(network, PROJECTOR, nnx.List(Linear(*pair, rngs=rngs, dtype=dtype) for pair in widths))


def project(network: Network, features: jax.Array) -> jax.Array:
    """[B, rows, columns, feature_width] → [B, rows · columns, the encoder's width]."""
    first, second, third = getattr(network, PROJECTOR)
    return third(jax.nn.silu(second(jax.nn.silu(first(jax.lax.collapse(features, 1, 3))))))


def term(encoder: Dinov2, weight: float, dtype: DTypeLike) -> Term:
    """1 − cos(projector(features), encoder(image)), averaged over the patches."""

    def loss(prediction: Prediction, frozen: Params) -> PerRow:
        features, batch = prediction.features, prediction.batch
        require("image" in batch, "repa needs pixels, which this prepared data lacks. Prepare it with repa set.")
        assert features is not None
        wanted = encoder.patch_features(frozen, to_float(batch["image"]), (features.shape[1], features.shape[2]), dtype)
        return cosine_distance(project(prediction.network, features), wanted.astype(jnp.float32))

    return Term(loss, weight, encoder.load, encoder.shapes)
