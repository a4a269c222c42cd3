"""The bfloat16 matmul on CPUs.

XLA's CPU backend has one fast bfloat16 kernel: a row-major left operand and a float32 result. Autodiff leaves it, since
cotangents arrive in float32 and transposes are folded into the product. A `custom_vjp` cannot be pushed forward, as
TiM's JVP must be, so the product is a bilinear primitive whose transposes stay on the fast path.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _product(x: Array, w: Array, flipped: bool) -> Array:
    """x @ w, or x @ w.T if `flipped`."""
    operands = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    return jnp.einsum("mk,nk->mn" if flipped else "mk,kn->mn", *operands, preferred_element_type=jnp.float32)


def _transposed(x: Array) -> Array:
    """x.T, by way of three axes, which XLA carries out instead of folding."""
    rows, columns = x.shape
    return x.reshape(-1, math.gcd(rows, 2), columns).transpose(2, 0, 1).reshape(columns, rows)


def _batched(operands: Sequence[Array], axes: Sequence[int | None], flipped: bool) -> tuple[Array, int]:
    return jax.vmap(functools.partial(_product, flipped=flipped), tuple(axes))(*operands), 0


def _weight_cotangent(cotangent: Array, x: Array, w: object, flipped: bool) -> Array:
    left, right = (cotangent, x) if flipped else (x, cotangent)
    return PRODUCT.bind(_transposed(left), right, flipped=False)


PRODUCT = Primitive("bfloat16_product")
PRODUCT.def_impl(_product)
PRODUCT.def_abstract_eval(lambda x, w, flipped: x.update(shape=(x.shape[0], w.shape[not flipped]), weak_type=False))
mlir.register_lowering(PRODUCT, mlir.lower_fun(_product, multiple_results=False))
batching.primitive_batchers[PRODUCT] = _batched
ad.defbilinear(
    PRODUCT, lambda cotangent, x, w, flipped: PRODUCT.bind(cotangent, w, flipped=not flipped), _weight_cotangent
)
