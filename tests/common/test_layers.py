import jax
import jax.numpy as jnp
import numpy as np
import pytest

from common import layers
from common.matmul import matmul


def normal(*shape):
    return jax.random.normal(jax.random.key(sum(shape)), shape)


@pytest.mark.parametrize("rows", [5, 6])
def test_bfloat16_matmul_differentiates_in_both_modes(rows):
    def through(dtype):
        def loss(x, w):
            y, tangent = jax.jvp(lambda x: jnp.sin(matmul(x, w, dtype)), (x,), (x,))
            return (y * jax.lax.stop_gradient(tangent)).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(normal(3, rows, 7), normal(7, 4) / 4)

    for ours, exact in zip(through(jnp.bfloat16), through(jnp.float32), strict=True):
        assert 0 < jnp.linalg.norm(ours - exact) / jnp.linalg.norm(exact) < 0.02


def test_attention_in_chunks_is_attention(monkeypatch):
    q, k, v, mask = normal(2, 11, 3, 4), normal(2, 7, 3, 4), -normal(2, 7, 3, 4), normal(2, 7) > -0.5
    expected = jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None])
    for scores in 2**22, 28:
        monkeypatch.setattr(layers, "SCORES_PER_HEAD", scores)
        np.testing.assert_allclose(layers.attention(q, k, v, mask=mask), expected, atol=1e-5)


def test_attention_at_4096_px_never_holds_the_whole_matrix():
    tokens = (4096 // 32) ** 2
    x = jax.ShapeDtypeStruct((1, tokens, 1, 8), jnp.float32)
    gradient = jax.jit(jax.grad(lambda x: layers.attention(x, x, x).sum()))
    assert gradient.lower(x).compile().memory_analysis().temp_size_in_bytes < 4 * tokens**2 / 8
