import jax
import jax.numpy as jnp
import numpy as np
import pytest

from common.errors import UserError
from common.networks.backend import norms, winograd
from common.networks.backend.arithmetic import convolve, convolve_doubled, matmul, stream, swap_pairs
from common.networks.backend.selection import backend as current_backend
from common.networks.backend.selection import finely, using
from tests.reference import error


def normal(*shape):
    return jax.random.normal(jax.random.key(sum(shape)), shape)


@pytest.mark.parametrize("rows", [5, 6])
def test_bfloat16_matmul_differentiates_in_both_modes(rows, backend):
    def through(dtype):
        def loss(x, w):
            y, tangent = jax.jvp(lambda x: jnp.sin(matmul(x, w, dtype)), (x,), (x,))
            return (y * jax.lax.stop_gradient(tangent)).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(normal(3, rows, 7), normal(7, 4) / 4)

    for ours, exact in zip(through(jnp.bfloat16), through(jnp.float32), strict=True):
        assert 0 < error(ours, exact) < 0.02


@pytest.mark.skipif(current_backend() != "cpu", reason="Only CPUs use it.")
@pytest.mark.parametrize(
    ("shape", "convolve"),
    [((2, 16, 16), convolve), ((5, 9, 14), convolve), ((1, 1, 515), convolve), ((5, 5, 6), convolve_doubled)],
)
def test_winograd_is_the_direct_convolution_in_both_modes(shape, convolve, monkeypatch):
    def results():
        x, kernel = normal(*shape, 32), normal(3, 3, 32, 40)
        y, pull_back = jax.vjp(lambda x, kernel: convolve(x, kernel, jnp.float32), x, kernel)
        tangent = jax.jvp(lambda x: convolve(x, kernel, jnp.float32), (x,), (x**2,))[1]
        return y, tangent, *pull_back(normal(*y.shape))

    fast = jax.jit(lambda: results())()
    monkeypatch.setattr(winograd, "FEWEST_CHANNELS", 1000)
    for ours, direct in zip(fast, jax.jit(lambda: results())(), strict=True):
        assert 0 < error(ours, direct) < 3e-6


def test_winograd_takes_a_large_batch_in_parts_and_a_still_kernel_costs_no_product(monkeypatch):
    monkeypatch.setattr(winograd, "PART_VALUES", 2**13)
    x, kernel = normal(8, 32, 32, 4), normal(3, 3, 4, 4)
    assert "scan" in str(jax.make_jaxpr(winograd.convolve)(x, kernel))
    assert error(winograd.convolve(x, kernel), convolve(x, kernel, jnp.float32)) < 3e-6
    pushed = jax.make_jaxpr(lambda x: jax.jvp(lambda x: winograd.convolve(x, kernel), (x,), (x,)))(x)
    assert str(pushed).count("dot_general") == 2


def test_float32_is_float32(backend):
    x, w = normal(64, 256), normal(256, 32)
    assert error(matmul(x, w, jnp.float32), np.float64(x) @ np.float64(w)) < 1e-6


def test_fine_products_keep_three_more_bits_and_saturate(accelerator):
    x, w = normal(64, 256), normal(256, 32)
    coarse = error(matmul(x, w, jnp.bfloat16), np.float64(x) @ np.float64(w))
    with finely():
        assert error(matmul(x, w, jnp.bfloat16), np.float64(x) @ np.float64(w)) < coarse / 6
        assert jnp.isfinite(matmul(1e4 * x, w, jnp.bfloat16)).all()


def test_the_stream_keeps_large_values_and_tiny_gradients(accelerator):
    x = jnp.array([0.01, -3.14159, 9e5])
    kept, pull_back = jax.vjp(lambda x: stream(x, jnp.bfloat16), x)
    np.testing.assert_allclose(kept, x, rtol=2**-11)
    np.testing.assert_allclose(pull_back(1e-20 * x)[0], 1e-20 * x, rtol=2**-8)


def test_swap_pairs(backend):
    assert swap_pairs(jnp.arange(6.0)[None]).tolist() == [[1, 0, 3, 2, 5, 4]]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("width", [64, 384])
def test_standardise_in_both_modes(width, dtype, backend):
    def results(function):
        x = 2 + normal(5, width)
        return function(x), jax.jvp(function, (x,), (x**2,))[1], jax.grad(lambda x: (function(x) ** 3).sum())(x)

    expected = results(lambda x: jax.nn.standardize(x, epsilon=1e-6, algorithm="stable"))
    for ours, exact in zip(results(lambda x: norms.standardise(x, dtype)), expected, strict=True):
        assert error(ours, exact) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 5e-3)])
def test_group_norm_with_a_folded_bias(dtype, tolerance, backend):
    def plain(x, bias, scale, shift):
        grouped = (x + bias).reshape(2, 30, 3, 4)
        return jax.nn.standardize(grouped, (1, 3), epsilon=1e-5, algorithm="stable").reshape(x.shape) * scale + shift

    def results(function):
        y, pull_back = jax.vjp(function, normal(2, 5, 6, 12), normal(12), normal(2, 1, 1, 12), 1 - normal(12))
        return y, *pull_back(normal(2, 5, 6, 12) ** 2)

    folded = jax.jit(lambda: results(lambda *inputs: norms.group_norm(*inputs, 3, dtype, 1e-5)))()
    for ours, exact in zip(folded, jax.jit(lambda: results(plain))(), strict=True):
        assert error(ours, exact) < tolerance


def test_a_trace_for_one_backend_is_not_reused_for_another():
    product = jax.jit(lambda x: matmul(x, x, jnp.bfloat16))
    with using("gpu"):
        rounded = product(normal(8, 8))
        with finely():
            assert error(product(normal(8, 8)), rounded) > 0


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("ANYSTEP_BACKEND", "cuda")
    with pytest.raises(UserError, match="cudnn"):
        current_backend()
