"""Attention: a library's fused kernel where there is one, and plain products elsewhere.

No fused kernel has a JVP, and JAX takes both derivatives from one rule. So the tangent is a linear primitive, which
plain products evaluate and the kernel's own backward pass transposes.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from common.networks.backend.arithmetic import operand_dtype, rounded, widened
from common.networks.backend.selection import backend

SCORES_PER_HEAD = 2**22  # the plain form holds at most this much of a token × token matrix
FLASH_BLOCK = 512  # of tokens, on a TPU
ATTENDED = "attended"  # the result's name, for a remat policy

Kernel = Callable[[Array, Array, Array, Array | None], Array]
PullBack = Callable[[Array], tuple[Array, Array, Array]]  # the result's cotangent → those of q, k and v
Operands = tuple[Array, Array, Array, Array | None]  # q, k, v and the lengths


def attention(q: Array, k: Array, v: Array, dtype: DTypeLike = jnp.float32, lengths: Array | None = None) -> Array:
    """q [B, N, heads, D] attends to the first `lengths` [B] of k, v [B, M, heads, D] → float32."""
    read = operand_dtype(dtype)
    q, k, v = (rounded(x, read) for x in (q, k, v))
    if read == jnp.float32:
        return plain(q, k, v, lengths)
    return widened(checkpoint_name(_attend(_kernel(q, k), q, k, v, lengths), ATTENDED))


def _kernel(q: Array, k: Array) -> Kernel:
    tokens, width = (q.shape[1], k.shape[1]), q.shape[-1]
    if backend() == "cudnn" and width % 8 == 0 and width <= 128 and min(tokens) > 1:
        return _cudnn
    # XLA cannot split a Pallas kernel over devices.
    local = jax.sharding.get_abstract_mesh().are_all_axes_manual or jax.device_count() == 1
    if backend() == "tpu" and local and width <= 128 and tokens[0] % FLASH_BLOCK == tokens[1] % 128 == 0:
        return _flash
    return plain


def _cudnn(q: Array, k: Array, v: Array, lengths: Array | None) -> Array:
    queries, keys = q.shape[1], k.shape[1]
    if keys % 2 and lengths is None:
        lengths = jnp.full(len(k), keys, jnp.int32)
    # JAX differentiates it only for even numbers of tokens.
    q, k, v = (jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, implementation="cudnn")[:, :queries]


def _flash(q: Array, k: Array, v: Array, lengths: Array | None) -> Array:
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    keys = FLASH_BLOCK if k.shape[1] % FLASH_BLOCK == 0 else 128
    sizes = {name: FLASH_BLOCK if "_q" in name else keys for name in flash.BlockSizes.__annotations__}
    segments = None
    if lengths is not None:
        segments = flash.SegmentIds(jnp.ones(q.shape[:2], int), _visible(lengths, k.shape[1]).astype(int))
    options = {"sm_scale": q.shape[-1] ** -0.5, "block_sizes": flash.BlockSizes(**sizes | {"block_b": 1})}
    return flash.flash_attention(*_by_head(q, k, v), segment_ids=segments, **options).swapaxes(1, 2)


def plain(q: Array, k: Array, v: Array, lengths: Array | None) -> Array:
    """It rounds as the fused kernels do: the scores are float32, and the weights have the operands' type."""
    q, k, v = _by_head(q, k, v)

    def attend(queries: Array) -> Array:
        return _mixed(_weights(_scores(queries, k, jnp.float32), q.shape[-1], lengths), v)

    return _in_chunks(attend, k.shape[2], q)


def _plain_tangent(
    dq: Array, dk: Array, dv: Array, q: Array, k: Array, v: Array, *rest: Array, kernel: Kernel
) -> Array:
    lengths = rest[0] if rest else None
    from_values = _attend(kernel, q, k, dv, lengths)
    dq, dk, q, k, v = _by_head(dq, dk, q, k, v)
    both_keys = jnp.concatenate([k, dk], -1)

    def from_weights(queries: Array, both_queries: Array) -> Array:
        weights = _weights(_scores(queries, k, q.dtype), q.shape[-1], lengths)
        rates = _scores(both_queries, both_keys, q.dtype).astype(jnp.float32) * q.shape[-1] ** -0.5
        return _mixed(weights * (rates - (weights * rates).sum(-1, keepdims=True)), v)

    return from_values + _in_chunks(from_weights, k.shape[2], q, jnp.concatenate([dq, q], -1))


def _by_head(*arrays: Array) -> list[Array]:
    return [x.swapaxes(1, 2) for x in arrays]


def _visible(lengths: Array, keys: int) -> Array:
    return jnp.arange(keys) < lengths[:, None]


def _precision(x: Array) -> str | None:
    return "highest" if x.dtype == jnp.float32 else None


def _scores(queries: Array, k: Array, dtype: DTypeLike) -> Array:
    return jnp.einsum("bh...d,bhmd->bh...m", queries, k, precision=_precision(k), preferred_element_type=dtype)


def _weights(scores: Array, width: int, lengths: Array | None) -> Array:
    scores = scores.astype(jnp.float32) * width**-0.5
    if lengths is not None:
        visible = _visible(lengths, scores.shape[-1])
        scores = jnp.where(jnp.expand_dims(visible, range(1, scores.ndim - 1)), scores, -1e30)
    return jax.nn.softmax(scores)


def _mixed(weights: Array, v: Array) -> Array:
    return jnp.einsum("bh...m,bhmd->bh...d", weights.astype(v.dtype), v, precision=_precision(v))


def _in_chunks(attend: Callable[..., Array], keys: int, *queries: Array) -> Array:
    """`attend` on queries [B, heads, N, D], some at a time → [B, N, heads, D]."""
    chunk = max(1, SCORES_PER_HEAD // keys)
    if queries[0].shape[2] <= chunk:
        return attend(*queries).swapaxes(1, 2)
    by_token = [jnp.moveaxis(x, 2, 0) for x in queries]
    return jax.lax.map(jax.checkpoint(lambda token: attend(*token)), by_token, batch_size=chunk).swapaxes(0, 1)


def _with_pull_back(
    kernel: Kernel, q: Array, k: Array, v: Array, lengths: Array | None = None
) -> tuple[Array, PullBack]:
    return jax.vjp(lambda q, k, v: kernel(q, k, v, lengths), q, k, v)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend(kernel: Kernel, q: Array, k: Array, v: Array, lengths: Array | None) -> Array:
    # The very call that the transpose makes, so that XLA runs it once.
    return _with_pull_back(kernel, q, k, v, lengths)[0]


@_attend.defjvp
def _attend_jvp(kernel: Kernel, primals: Operands, tangents: Operands) -> tuple[Array, Array]:
    return _attend(kernel, *primals), TANGENT.bind(*tangents[:3], *jax.tree.leaves(primals), kernel=kernel)


def _transposed(cotangent: Array, *operands: Array, kernel: Kernel) -> list[Array | None]:
    gradients = _with_pull_back(kernel, *operands[3:])[1](ad.instantiate_zeros(cotangent))
    return [gradients[i] if ad.is_undefined_primal(x) else None for i, x in enumerate(operands)]


def _differentiated(primals: Sequence[Array], tangents: Sequence[Array], kernel: Kernel) -> tuple[Array, Array]:
    tangent = functools.partial(_plain_tangent, kernel=kernel)
    return jax.jvp(tangent, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batched(operands: Sequence[Array], axes: Sequence[int | None], kernel: Kernel) -> tuple[Array, int]:
    return jax.vmap(functools.partial(_plain_tangent, kernel=plain), tuple(axes))(*operands), 0


TANGENT = Primitive("attention_tangent")  # of (dq, dk, dv, q, k, v), and the lengths if there are any
TANGENT.def_impl(_plain_tangent)
TANGENT.def_abstract_eval(lambda dq, *rest, kernel: dq)
mlir.register_lowering(TANGENT, mlir.lower_fun(_plain_tangent, multiple_results=False))
ad.primitive_transposes[TANGENT] = _transposed
ad.primitive_jvps[TANGENT] = _differentiated
batching.primitive_batchers[TANGENT] = _batched
