"""Every transport against a Gaussian, whose exact jumps are known."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from common.arrays import per_row
from tim import samplers
from tim.derivatives import Derivative, Rows, finite_difference, push_forward
from tim.losses import Method, composed_target, cosine_distance, loss_on_rows, transition_target
from tim.objectives import OBJECTIVES, Objective
from tim.outputs import as_transition, bounded, direct, image
from tim.transports import TRANSPORTS
from tim.weightings import WEIGHTINGS

MEAN, STD = 0.3, 0.5
every_transport = pytest.mark.parametrize("transport", [make() for make in TRANSPORTS.values()], ids=list(TRANSPORTS))


def keys(count):
    return jax.random.split(jax.random.key(0), count)


def spread(at):
    return jnp.sqrt(at.alpha**2 * STD**2 + at.sigma**2)


def posterior(transport, x_t, t):
    """The means of x and ε given x_t."""
    now = transport.at(per_row(t, x_t))
    deviation = (x_t - now.alpha * MEAN) / spread(now) ** 2
    return MEAN + now.alpha * STD**2 * deviation, now.sigma * deviation


def oracle(transport):
    def f(x_t, t, r, condition=None):
        now, then = transport.at(per_row(t, x_t)), transport.at(per_row(r, x_t))
        x_r = then.alpha * MEAN + spread(then) / spread(now) * (x_t - now.alpha * MEAN)
        a, b = transport.transition(per_row(t, x_t), per_row(r, x_t))
        return jnp.where(per_row(t == r, x_t), transport.target(*posterior(transport, x_t, t), t), (x_r - a * x_t) / b)

    return f


def interior_rows(transport):
    t, r = transport.clock.time(jnp.array([[0.9, 0.6, 0.3, 0.7], [0.1, 0.5, 0.0, 0.0]]))
    return Rows(*jax.random.normal(jax.random.key(1), (2, 4, 3)), t, r)


def smooth_network(x, t, r, condition=None, weight=1.0):
    return weight * jnp.sin(x / (1 + per_row(t, x))) + per_row(jnp.cos(jnp.log1p(t) - jnp.log1p(r)), x)


def exact_derivative(network, transport, rows):
    return push_forward(lambda *inputs: (network(*inputs), None), transport, rows)[1]


@every_transport
def test_the_true_target_jumps_along_the_path(transport, float64):
    x, noise, t, r, _ = interior_rows(transport)
    landed = transport.jump(transport.noised(x, noise, t), transport.target(x, noise, t), t, r)
    np.testing.assert_allclose(landed, transport.noised(x, noise, r), atol=1e-9)


@every_transport
def test_identity(transport, float64):
    """Along the ODE, B (α̂ x + σ̂ ε − f) is constant exactly when f is its own target."""

    @jax.jit
    def both(rows):
        x, noise = posterior(transport, transport.noised(rows.x, rows.noise, rows.t), rows.t)
        rows, f = rows._replace(x=x, noise=noise), oracle(transport)

        def conserved(t):
            gap = transport.target(x, noise, t) - f(transport.noised(x, noise, t), t, rows.r)
            return per_row(transport.transition(t, rows.r)[1], x) * gap

        target = transition_target(transport, rows, exact_derivative(f, transport, rows))
        return (
            jax.jvp(conserved, (rows.t,), (jnp.ones(4),))[1],
            target,
            f(transport.noised(x, noise, rows.t), *rows[2:]),
        )

    rate, target, output = both(interior_rows(transport))
    np.testing.assert_allclose(rate, 0, atol=1e-8)
    np.testing.assert_allclose(target, output, atol=1e-7)


@every_transport
def test_dde_agrees_with_jvp_to_second_order(transport, float64):
    @jax.jit
    def error(rows, epsilon):
        dde = finite_difference(smooth_network, transport, rows, epsilon)
        return jnp.linalg.norm(dde - exact_derivative(smooth_network, transport, rows))

    rows = interior_rows(transport)
    tolerance = 0.1 if transport.clock.ticks else 0.02  # a discrete schedule's slopes are differences themselves
    assert error(rows, 0.004) / error(rows, 0.002) == pytest.approx(4, rel=tolerance)


@every_transport
def test_corners_are_finite_under_both_derivatives(transport):
    units = [(t, r) for t, r in itertools.product([0, 1e-7, 1e-3, 0.5, 0.999, 1], repeat=2) if r <= t]
    t, r = transport.clock.time(jnp.array(units).repeat(2, 0).T)
    rows = Rows(*jax.random.normal(jax.random.key(1), (2, len(t), 2, 2)), t, r.at[::2].set(t[::2]))

    def loss(weight, epsilon):
        method = Method(transport, Objective(), Derivative(epsilon), WEIGHTINGS["sqrt"]("odds"))
        network = as_transition(
            lambda x, t, r, _: (weight * jnp.tanh(x) + per_row(jnp.sin(t) * (t - r), x), None), transport, direct()
        )
        return loss_on_rows(method, network, rows, has_extras=True)[:2]

    results = jax.jit(lambda: [jax.value_and_grad(loss, has_aux=True)(0.7, e) for e in (None, 0.005)])()
    assert np.isfinite(jax.tree.leaves(results)).all()


@every_transport
def test_samplers_reach_the_gaussian(transport, float64):
    noise = jax.random.normal(jax.random.key(2), (10_000, 1))
    noise, f = (noise - noise.mean()) / noise.std(), samplers.conditioned(oracle(transport), None)
    for sampler, step_counts, tolerance in (
        (samplers.deterministic(), (1, 3), 0.004),
        (samplers.stochastic(0.5), (2, 7), 0.015),
        (samplers.overshoot(noise_scale=1), (2, 9), 0.015),
        (samplers.sde(0.2), (250,), 0.02),
        (samplers.ddim(), (500,), 0.015),
        (samplers.multistep(), (40,), 0.015),
    ):
        run = jax.jit(lambda steps, sampler=sampler: samplers.sample(sampler, transport, f, noise, keys(10_000), steps))
        for x in map(run, step_counts):
            assert (x.mean(), x.std()) == pytest.approx((MEAN, STD), abs=tolerance)


@pytest.mark.parametrize(
    ("sampler", "steps"), [(samplers.euler(), 300), (samplers.phased(1), 3), (samplers.phased(2), 6)]
)
def test_the_special_cases_samplers_reach_the_gaussian(sampler, steps):
    transport, noise = TRANSPORTS["ot_fm"]().with_shift(2.0), jax.random.normal(jax.random.key(2), (20_000, 1))
    x = samplers.sample(sampler, transport, samplers.conditioned(oracle(transport), None), noise, keys(20_000), steps)
    assert (x.mean(), x.std()) == pytest.approx((MEAN, STD), abs=0.012)


@every_transport
def test_the_exact_jump_is_the_shortcut_target(transport, float64):
    rows, f = interior_rows(transport), oracle(transport)
    target = jax.jit(lambda: composed_target(f, transport, OBJECTIVES["shortcut"](), rows))()
    np.testing.assert_allclose(target, f(transport.noised(rows.x, rows.noise, rows.t), rows.t, rows.r), atol=1e-7)


def test_the_exact_jump_is_the_ctm_target_as_the_hop_shrinks(float64):
    transport = TRANSPORTS["tim"]()
    rows, f = interior_rows(transport), oracle(transport)
    output = f(transport.noised(rows.x, rows.noise, rows.t), rows.t, rows.r)
    errors = [np.linalg.norm(composed_target(f, transport, Objective(hop=h), rows) - output) for h in (0.004, 0.002)]
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize(
    ("name", "closed_form"),
    [
        ("ot_fm", lambda t, r: r - t),
        ("trigflow", lambda t, r: np.sin(r - t)),
        ("edm", lambda t, r: 0.5 * (t - r) / np.sqrt((t**2 + 0.25) * (r**2 + 0.25))),
        ("ve", lambda t, r: t - r),
        ("tim", lambda t, r: np.sin(np.pi / 2 * (r - t)) / (np.sin(np.pi / 2 * t) + np.cos(np.pi / 2 * t))),
        ("option_1", lambda t, r: 2 / np.pi * np.sin(np.pi / 2 * (r - t))),
        ("option_2", lambda t, r: np.sin(np.pi / 2 * (r - t))),
        ("option_3", lambda t, r: r**2 - t**2),
        ("option_4", lambda t, r: (r**2 - t**2) / (2 * t)),
        ("option_5", lambda t, r: (r**2 - t**2) / t),
        ("option_6", lambda t, r: np.sqrt(r) - np.sqrt(t)),
        ("vp", lambda t, r: (vp_beta(r) - vp_beta(t)) / np.sqrt(vp_beta(r) ** 2 + 1)),
    ],
)
def test_b_is_table_11s_corrected(name, closed_form):
    assert TRANSPORTS[name]().transition(0.7, 0.2)[1] == pytest.approx(closed_form(0.7, 0.2), rel=1e-5)


def vp_beta(t):
    return np.sqrt(np.exp(19.9 / 2 * t**2 + 0.1 * t) - 1)


@pytest.mark.parametrize(
    ("name", "to_normal", "moments"),
    [
        ("ot_fm", lambda t: np.log(t / (1 - t)), (-0.4, 1.0)),
        ("trigflow", lambda t: np.log(0.5 * np.tan(t)), (-1.0, 1.6)),
        ("edm", np.log, (-1.2, 1.2)),
        ("vp", lambda t: t, (0.5, 12**-0.5)),
        ("ve", lambda t: np.log(t / 0.02) / np.log(5000), (0.5, 12**-0.5)),
    ],
)
def test_times_follow_table_9(name, to_normal, moments):
    values = to_normal(np.asarray(TRANSPORTS[name]().clock.sample(keys(50_000))))
    assert (values.mean(), values.std()) == pytest.approx(moments, abs=0.02)


def test_time_shift_is_eq_48():
    clock = TRANSPORTS["ot_fm"]().clock
    t, shifted = clock.sample(keys(9)), TRANSPORTS["ot_fm"]().with_shift(2.0).clock.sample(keys(9))
    np.testing.assert_allclose(shifted, 2 * t / (1 + t), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "equal", "zero"),
    [("transition", 0.5, 0.1), ("diffusion", 1, 0), ("consistency", 0, 1), ("meanflow", 0.75, 0), ("ctm", 0.5, 0.1)],
)
def test_shares(name, equal, zero):
    t, r = OBJECTIVES[name]().draw_times(TRANSPORTS["ot_fm"]().clock, keys(20_000))
    assert (r <= t).all()
    assert ((r == t).mean(), (r == 0).mean()) == pytest.approx((equal, zero), abs=0.006)


def test_pcm_trains_to_the_start_of_the_segment():
    t, r = OBJECTIVES["pcm"]().draw_times(TRANSPORTS["ot_fm"]().clock, keys(200))
    np.testing.assert_allclose(r[1::2], np.floor(4 * t[1::2]) / 4)


@pytest.mark.parametrize("warp", ["t", "odds", "tan"])
def test_weightings_are_table_12s(warp):
    d = {"t": 0.75 - 0.5, "odds": 3 - 1, "tan": np.tan(0.75) - np.tan(0.5)}[warp]
    expected = {
        "reciprocal": 1 / (1 + d),
        "soft_min_snr": 1 / (1 + d**2),
        "sqrt": (1 + d) ** -0.5,
        "square": (1 + d) ** -2,
    }
    for name, value in expected.items():
        assert WEIGHTINGS[name](warp)(jnp.array(0.75), jnp.array(0.5)) == pytest.approx(value)


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("epsilon", [None, 0.005])
def test_the_gradient_is_that_of_a_fixed_target(name, epsilon, float64):
    """Written out row by row for OT-FM (Eq. 45-47), without the loss's splitting of the batch."""
    transport, objective = TRANSPORTS["ot_fm"](), OBJECTIVES[name]()
    t, r = objective.draw_times(transport.clock, keys(8))
    x, noise = jax.random.normal(jax.random.key(1), (2, 8, 2, 3))
    t_, r_ = t[:, None, None], r[:, None, None]
    x_t, v = (1 - t_) * x + t_ * noise, noise - x
    if objective.hop or objective.halve:
        s = (t + r) / 2 if objective.halve else jnp.maximum(t - objective.hop, r)
        s_, first = s[:, None, None], smooth_network(x_t, t, s if objective.halve else t)
        target = ((t_ - s_) * first + (s_ - r_) * smooth_network(x_t - (t_ - s_) * first, s, r)) / (t_ - r_)
        target = jnp.where(t_ == r_, v, target)
    else:
        tangents = smooth_network(x_t, t, t) if objective.model_tangent else v, jnp.ones(8)
        target = v - (t_ - r_) * jax.jvp(lambda x, t: smooth_network(x, t, r), (x_t, t), tangents)[1]

    def by_hand(weight):
        f = smooth_network(x_t, t, r, weight=weight)
        cosine = (f * target).sum(-1) / jnp.linalg.norm(f, axis=-1) / jnp.linalg.norm(target, axis=-1)
        loss = ((f - target) ** 2).mean((1, 2)) + objective.cosine_weight * (1 - cosine.mean(1))
        return (loss / (jax.lax.stop_gradient(loss) + 1e-5) / jnp.sqrt(1 + jnp.tan(t) - jnp.tan(r))).mean()

    def ours(weight):
        method = Method(transport, objective, Derivative(epsilon), WEIGHTINGS["sqrt"]())
        return loss_on_rows(method, lambda *inputs: smooth_network(*inputs, weight), Rows(x, noise, t, r)).value

    assert jax.jit(jax.grad(ours))(1.0) == pytest.approx(float(jax.jit(jax.grad(by_hand))(1.0)), rel=1e-3)


@pytest.mark.parametrize(("epsilon", "expected"), [(None, [4, 4]), (0.005, [8, 8])])
def test_derivatives_touch_only_the_moving_rows(epsilon, expected):
    """The JVP's half is also that half's training pass. The DDE adds two sides of four rows to a pass of eight."""
    transport, seen = TRANSPORTS["ot_fm"](), []
    method = Method(transport, Objective(), Derivative(epsilon), WEIGHTINGS["sqrt"]())
    rows = Rows(jnp.ones((8, 3)), jnp.ones((8, 3)), *Objective().draw_times(transport.clock, keys(8)))
    jax.eval_shape(lambda: loss_on_rows(method, lambda x, *_: seen.append(len(x)) or x, rows))
    assert seen == expected


def test_one_channel_has_a_cosine_over_the_image():
    a, b = jnp.array([3.0, 4.0]).reshape(1, 2, 1, 1), jnp.array([4.0, 3.0]).reshape(1, 2, 1, 1)
    assert cosine_distance(a, b)[0] == pytest.approx(1 - 24 / 25, rel=1e-4)


@pytest.mark.parametrize(("t", "expected"), [(1.0, 2 + 3 * (5 - 2)), (0.4, 2 + 3 * (5 - 2)), (0.39, 5)])
def test_guidance_includes_the_ends_of_its_interval(t, expected):
    clock, conditions = TRANSPORTS["ot_fm"]().clock, (jnp.array([5.0]), jnp.array([2.0]))
    f = samplers.guided(lambda x, t, r, condition: condition, clock, *conditions, 3.0, (0.4, 1.0))
    assert f(jnp.zeros(1), jnp.array(t), jnp.array(0.0))[0] == expected


@every_transport
def test_an_image_output_is_where_the_jump_to_zero_lands(transport, float64):
    x_t, picture, t, r, _ = interior_rows(transport)
    f, low = as_transition(lambda *_: (picture, None), transport, image())(x_t, t, r, None)[0], transport.clock.low
    np.testing.assert_allclose(transport.jump(x_t, f, t, low) / transport.at(low).alpha, picture, atol=1e-8)


def test_the_models_tangent_removes_the_targets_noise(float64):
    """For the exact model, only the noise of the r = t target is left in the error."""
    transport = TRANSPORTS["ot_fm"]()
    rows, f = interior_rows(transport), oracle(transport)
    method = Method(transport, Objective(0, 0, model_tangent=True), Derivative(None), WEIGHTINGS["sqrt"]())
    noise = transport.target(*rows[:3]) - f(transport.noised(*rows[:3]), rows.t, rows.t)
    assert jax.jit(lambda: loss_on_rows(method, f, rows).metrics["loss"])() == pytest.approx(float((noise**2).mean()))


def test_a_bounded_output_reaches_every_pixel_value_and_keeps_a_gradient():
    transport, one = TRANSPORTS["ot_fm"](), jnp.ones(1)

    def landing(raw):
        return transport.jump(one, bounded()(transport, raw * one, one, one), one, 0 * one)[0]

    assert landing(0.0) == 0 and 1 < landing(4.0) < landing(30.0) < 1.05 and -1.05 < landing(-30.0) < -1
    assert jax.grad(landing)(30.0) == pytest.approx(1.05 * 901**-1.5, rel=0.01)


@pytest.mark.parametrize(("progress", "is_mean"), [(0.0, False), (0.75, False), (0.875, True), (1.0, True)])
def test_the_faded_loss_is_least_at_the_mean_of_skewed_data(progress, is_mean):
    """The adaptive weight pulls towards the common rows, and away from the rare one."""
    objective = OBJECTIVES["improved"](diffusion_share=1.0, consistency_share=0.0)
    method = Method(TRANSPORTS["ot_fm"](), objective, Derivative(None), WEIGHTINGS["sqrt"]())
    x, t = jnp.array([[1.0, 0], [1, 0], [1, 0], [1, 8]]), jnp.ones(4)

    def loss(f):
        return loss_on_rows(method, lambda *_: f + 0 * x, Rows(x, 0 * x, t, t), progress=progress).value

    assert (jnp.abs(jax.grad(loss)(-x.mean(0))).max() < 1e-6) == is_mean
