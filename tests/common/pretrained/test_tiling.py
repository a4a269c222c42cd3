import jax
import jax.numpy as jnp
import numpy as np
import pytest

from common.pretrained.tiling import tiled


def shrink(x):
    return jnp.tanh(x[:, ::2, ::2] - x[:, 1::2, 1::2])[..., :2]


def enlarge(x):
    return jnp.tanh(x).repeat(3, 1).repeat(3, 2)


@pytest.mark.parametrize("size", [(18, 16), (46, 30), (6, 70)])
@pytest.mark.parametrize(("network", "cell"), [(shrink, 2), (enlarge, 1)])
def test_tiling_changes_nothing_for_a_network_that_sees_one_cell(network, cell, size):
    x = np.random.default_rng(0).normal(size=(2, *size, 3)).astype(np.float32)
    np.testing.assert_allclose(jax.jit(lambda x: tiled(network, x, 8, cell))(x), network(x), atol=1e-6)


def test_tiles_that_disagree_leave_no_seam():
    x = jnp.linspace(0, 1, 112).reshape(1, 1, 112, 1).repeat(64, 1)
    steps = np.diff(tiled(lambda x: jnp.full_like(x, x.mean()), x, 64, 1)[0, 0, :, 0])
    assert steps.sum() == pytest.approx(48 / 111, abs=1e-4)  # the two tiles' means
    assert np.abs(steps).max() < 1.01 * steps.sum() / 16  # spread over their overlap
