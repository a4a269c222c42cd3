"""How a network calls its blocks: what the backward pass recomputes, and one trace for all blocks that are alike."""

import functools
from collections.abc import Callable

import jax
from jax.extend.core import Primitive

from common.networks.backend.attention import ATTENDED
from common.networks.backend.cpu_matmul import PRODUCT

Remat = bool | str  # nothing, "elementwise" or everything


def _is_product(primitive: Primitive, *operands: object, **settings: object) -> bool:
    products = PRODUCT, jax.lax.dot_general_p, jax.lax.conv_general_dilated_p
    return primitive in products or settings.get("name") == ATTENDED


@functools.cache
def block_call(call: Callable[..., jax.Array], remat: Remat, static: int) -> Callable[..., jax.Array]:
    """`call` takes the block first, and its argument number `static` is not an array."""
    if remat:
        call = jax.checkpoint(call, policy=_is_product if remat == "elementwise" else None, static_argnums=static)
    return jax.jit(call, static_argnums=static)
