"""Every path and sampler against a Gaussian, whose exact denoiser is linear."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

from bridge import samplers
from bridge.anystep import to_flow
from bridge.losses import denoising_loss
from bridge.paths import PATHS, linear
from bridge.preconditioning import Denoiser, Statistics, scalings

MEAN, STD, SOURCE = 0.3, 0.5, -0.4
ALL_PATHS = {name: make() for name, make in PATHS.items()} | {"linear_k2": linear(0.25, 2.0)}
every_path = pytest.mark.parametrize("path", ALL_PATHS.values(), ids=list(ALL_PATHS))
pytestmark = pytest.mark.usefixtures("float64")


def marginal(path, t):
    alpha, beta, gamma = path.at(t)
    return alpha * MEAN + beta * SOURCE, jnp.sqrt(alpha**2 * STD**2 + gamma**2)


def gaussian_bridge(path, rows):
    def denoise(x, t):
        mean, std = marginal(path, t)
        return MEAN + jnp.where(std > 0, path.at(t).alpha * STD**2 * (x - mean) / std**2, 0)

    return samplers.Bridge(path, denoise, jnp.full((rows, 1), SOURCE))


def moments(run, draws):
    """A sampler is affine in its noise, so one row for each draw gives its exact mean and spread."""
    x = run(lambda i: (jnp.arange(draws + 1) == i + 1).astype(float)[:, None])[:, 0]
    return jnp.stack([x[0], jnp.linalg.norm(x - x[0])])


@every_path
@pytest.mark.parametrize(
    ("sampler", "order"),
    [
        (samplers.sdb(0.0), 1),
        (samplers.sdb(1.0), 1),
        (samplers.exact(0.5), 1),
        (samplers.dbim(0.0), 1),
        (samplers.dbim(1.0), 1),
        (samplers.dbim(order=2), 2),
        (samplers.ddbm(), 1),
        (samplers.ddbm(churn=1e-9), 2),
    ],
    ids=["sdb_0", "sdb_1", "exact", "dbim_0", "dbim_1", "dbim_order_2", "ddbm", "heun"],
)
def test_order_of_convergence(path, sampler, order):
    first, last, draws = 0.7 * min(path.end, 2), 0.3, 402
    mean, std = marginal(path, first)

    @jax.jit
    def error(count):
        def run(noise):
            start, bridge = mean + std * noise(count), gaussian_bridge(path, draws + 1)
            return samplers.integrate(
                sampler, bridge, start, lambda i: first + (last - first) * i / count, count, noise
            )

        return jnp.linalg.norm(moments(run, draws) - jnp.stack(marginal(path, last)))

    coarse, fine = error(200), error(400)
    assert fine < 0.01
    leading_term_cancels = fine * 400**order < 1e-3
    assert leading_term_cancels or np.log2(coarse / fine) > order - 0.2


@every_path
@pytest.mark.parametrize("name", samplers.SAMPLERS)
def test_any_sampler_runs_on_any_path_with_the_calls_asked_for(path, name):
    sampler, calls = samplers.SAMPLERS[name](), []
    bridge = gaussian_bridge(path, 1003)
    counted = bridge._replace(denoise=lambda x, t: jax.debug.callback(lambda: calls.append(1)) or bridge.denoise(x, t))
    run = jax.jit(lambda count: moments(lambda noise: samplers.sample(sampler, counted, noise, count), 1002))
    for wanted in 1, 2, 3, 7, 1000:
        calls.clear()
        result = np.asarray(run(sampler.calls(wanted)))
        jax.effects_barrier()
        assert np.isfinite(result).all()
        assert len(calls) == ({1: 2, 2: 2, 3: 2, 7: 5, 1000: 998}[wanted] if name == "ddbm" else wanted)
    assert result[0] == pytest.approx(MEAN, abs=0.02)


def test_sdb_is_diverse_from_three_steps():
    bridge = gaussian_bridge(linear(), 9)

    def spread(eta, steps):
        return moments(lambda noise: samplers.sample(samplers.sdb(eta), bridge, noise, steps), 8)[1]

    assert spread(1.0, 2) == spread(0.0, 5) == 0
    assert 0 < spread(1.0, 3) < spread(1.0, 5) < STD


@every_path
def test_the_forward_sde_has_the_paths_marginals(path):
    sde = jax.jit(path.forward_sde)

    def rates(t, state):
        f, s, g_squared = sde(t)
        return f * state[0] + s * SOURCE, 2 * f * state[1] + g_squared

    end = 0.9 * path.end
    mean, variance = scipy.integrate.solve_ivp(rates, (1e-9, end), [MEAN, 0], rtol=1e-8, atol=1e-10).y[:, -1]
    np.testing.assert_allclose((mean, variance), (marginal(path, end)[0], path.at(end).gamma ** 2), rtol=1e-5)


@pytest.mark.parametrize("name", ["linear", "ddbm_ve", "ddbm_vp", "i2sb"])
def test_bridges_are_pinned(name):
    path = ALL_PATHS[name]
    np.testing.assert_allclose(path.at(jnp.array([0, path.end])), [[1, 0], [0, 1], [0, 0]], atol=1e-12)


def test_special_cases_reduce_as_section_c_says():
    t = 0.3
    pull = 2 * t / (80**2 - t**2)
    assert ALL_PATHS["ddbm_ve"].forward_sde(t) == pytest.approx((-pull, pull, 2 * t))  # Eq. 61-63
    assert ALL_PATHS["ddbm_vp"].forward_sde(t)[2] == pytest.approx(0.1 + 2 * t)  # Eq. 67
    assert ALL_PATHS["edm"].forward_sde(t) == pytest.approx((0, 0, 2 * t))  # Eq. 84
    for time in t, 1 - t:
        assert ALL_PATHS["i2sb"].forward_sde(time)[2] == pytest.approx((0.1**0.5 + (1 - 0.1**0.5) * t) ** 2)
    trigflow = scalings(ALL_PATHS["trigflow"], Statistics(0.5, 0, 0), t)
    assert trigflow[:3] == pytest.approx((2, np.cos(t), 0.5 * np.sin(t)))  # Eq. 95-97


def test_the_exact_step_at_eta_1_is_i2sbs_sampler():
    path, t, s = ALL_PATHS["i2sb"], 0.7, 0.4
    x, denoised, noise = jax.random.normal(jax.random.key(0), (3, 5, 1))
    bridge = samplers.Bridge(path, lambda x, t: denoised, jnp.full((5, 1), SOURCE))
    ours = samplers.integrate(samplers.exact(1.0), bridge, x, lambda i: jnp.array([t, s])[i], 1, lambda i: noise)
    at_t, at_s = (path.at(time).gamma ** 2 / path.at(time).alpha for time in (t, s))  # σ², by Eq. 87
    expected = (1 - at_s / at_t) * denoised + at_s / at_t * x + np.sqrt(at_s * (at_t - at_s) / at_t) * noise  # Eq. 91
    np.testing.assert_allclose(ours, expected)


@every_path
def test_preconditioning_gives_unit_variances(path):
    """With base noise, which adds to the source's variance."""
    statistics, t = Statistics(0.6, 0.4, 0.1), 0.4
    covariance = np.array([[0.36, 0.1, 0], [0.1, 0.16 + 0.5**2, 0], [0, 0, 1]])  # of x₀, y + b n and z
    c, x = scalings(path, statistics.with_base_noise(0.5), t), np.array(path.at(t))
    target = (np.array([1, 0, 0]) - c.c_skip * x) / c.c_out
    assert c.c_in**2 * (x @ covariance @ x) == pytest.approx(1)
    assert target @ covariance @ target == pytest.approx(1)
    assert target @ covariance @ x == pytest.approx(0, abs=1e-9)  # c_skip leaves nothing that x_t explains


def test_a_silent_network_has_unit_loss_on_data_with_those_statistics():
    first, second = 0.5 * jax.random.normal(jax.random.key(0), (2, 4000, 16))
    source, keys = first / 2 + 0.75**0.5 * second, jax.random.split(jax.random.key(1), 4000)
    loss, _ = denoising_loss(Denoiser(linear(), Statistics()), lambda x, t: 0 * x, first, source, keys)
    assert loss == pytest.approx(1, abs=0.02)


def test_the_true_score_has_no_loss():
    path, target, source = linear(), jnp.full((8, 3), MEAN), jnp.full((8, 3), SOURCE)

    def score(scaled, c_noise):
        t = jnp.exp(4 * c_noise)
        x = scaled / scalings(path, Statistics(), t).c_in[:, None]
        return (path.at(t).mix(target, source, 0) - x) / path.at(t).gamma[:, None] ** 2

    keys = jax.random.split(jax.random.key(1), 8)
    loss, metrics = denoising_loss(Denoiser(path, Statistics(), predicts_score=True), score, target, source, keys)
    assert (loss, metrics["loss"]) == pytest.approx((0, 0), abs=1e-12)


@every_path
def test_every_bridge_is_ot_fm_on_another_clock(path):
    target, source, noise = jax.random.normal(jax.random.key(0), (3, 4, 2))
    t = path.end * jnp.array([0.01, 0.3, 0.6, 0.99])
    u, tau = to_flow(path, path.at(t).mix(target, source, noise), t, source)
    np.testing.assert_allclose(u, (1 - tau[:, None]) * target + tau[:, None] * noise, atol=1e-9)
    assert (np.diff(tau) > 0).all()
