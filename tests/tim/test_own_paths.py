"""Second-order sampling and the jumps on its paths, against a Gaussian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.tim.test_maths import MEAN, STD, keys, oracle
from tim import samplers
from tim.own_paths import OwnPaths, solve
from tim.transports import TRANSPORTS, ddpm

NOISE = np.float32([[-1.5], [0.2], [1.0]])
some_transports = pytest.mark.parametrize(
    "transport",
    [TRANSPORTS["ot_fm"](), TRANSPORTS["edm"](), ddpm(), ddpm("squaredcos_cap_v2", predicts="v_prediction")],
    ids=["ot_fm", "edm", "epsilon", "v"],
)


def field(transport):
    return samplers.conditioned(oracle(transport), None)


def exact(transport, t):
    """x_t on the path that `multistep` starts."""
    top, f = transport.below(80.0).clock.high, field(transport)
    start = transport.at(top).sigma * NOISE
    return transport.jump(start, f(start, top, t), top, t)


@some_transports
def test_multistep_is_of_second_order(transport, float64):
    low = transport.clock.low
    end, noise = exact(transport, low) / transport.at(low).alpha, NOISE.astype(float)
    run = jax.jit(lambda n: samplers.sample(samplers.multistep(), transport, field(transport), noise, keys(3), n))
    coarse, fine = (np.abs(run(steps) - end).max() for steps in (32, 64))
    assert coarse / fine > 3.3 and fine < 0.01


@some_transports
def test_a_path_is_right_between_its_points(transport):
    t = transport.below(30.0).clock.time(jnp.array([0.97, 0.51, 0.004]))
    path = jax.jit(lambda: solve(transport, field(transport), NOISE, keys(3), 64).at(t))()
    np.testing.assert_allclose(path, [exact(transport, time)[i] for i, time in enumerate(t)], atol=0.01)


def test_the_jumps_lead_from_pure_noise_to_the_whole_spread():
    """Though σ / α = 0.5 leaves half of the variance to the data."""
    transport, paths = ddpm().below(0.5), OwnPaths(calls=64, steps=(1, 3), others=4)
    rows = jax.jit(lambda: paths.examples(transport, field(transport), NOISE, keys(3)))()
    landed = jax.vmap(transport.jump)(rows["x_t"], rows["f"], rows["t"], rows["r"])
    start = transport.at(transport.clock.high).sigma * NOISE
    np.testing.assert_allclose(rows["x_t"][:2], [start, start], atol=1e-5)
    np.testing.assert_allclose(landed[1:3], rows["x_t"][2:4], atol=1e-5)
    np.testing.assert_allclose(landed[np.array([0, 3])], [MEAN + STD * NOISE] * 2, atol=0.01)
    assert (rows["r"] < rows["t"]).all() and len(np.unique(rows["t"][4:])) > 4
