import jax
import jax.numpy as jnp
import numpy as np
import pytest

from common import convolution, layers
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


@pytest.mark.parametrize("shape", [(2, 16, 16), (5, 9, 14), (1, 1, 515)])
def test_winograd_is_the_direct_convolution_in_both_modes(shape, monkeypatch):
    def results():
        x, kernel = normal(*shape, 32), normal(3, 3, 32, 40)
        y, pull_back = jax.vjp(lambda x, kernel: convolution.convolve(x, kernel, jnp.float32), x, kernel)
        tangent = jax.jvp(lambda x: convolution.convolve(x, kernel, jnp.float32), (x,), (x**2,))[1]
        return y, tangent, *pull_back(normal(*y.shape))

    fast = jax.jit(lambda: results())()
    monkeypatch.setattr(convolution, "FEWEST_CHANNELS", 1000)
    for ours, direct in zip(fast, jax.jit(lambda: results())(), strict=True):
        assert 0 < jnp.linalg.norm(ours - direct) / jnp.linalg.norm(direct) < 3e-6
