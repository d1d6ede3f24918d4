"""`fit_dynamics` on logs as robots make them. The tests share one shape, and so one compilation."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import jaxpolicy as jp

N, T, DT, SENSOR = 10, 60, 0.05, np.array([0.02, 0.06])


def swing(rng, controller=None, delay=0, push=1e-3, start=0.0):
    """A damped pendulum's true states, and the commanded actions."""
    x, u = np.zeros((N, T + 1, 2)), np.zeros((N, T, 1))
    x[:, 0] = [start, 0] + 0.5 * rng.normal(size=(N, 2))
    for t in range(T):
        u[:, t] = controller(x[:, t]) if controller else 3 * rng.normal(size=(N, 1)) - x[:, t, 1:]
        torque = u[:, t - delay, 0] if t >= delay else 0
        rate = x[:, t, 1] + DT * (torque - 9.81 * np.sin(x[:, t, 0]) - 0.1 * x[:, t, 1])
        x[:, t + 1] = np.c_[x[:, t, 0] + DT * rate, rate] + push * rng.normal(size=(N, 2))
    return x, u


def jacobians(x):
    K = np.tile([[0, 1 - 0.1 * DT, DT]], (T, 2, 1))
    K[..., 0] = -9.81 * DT * np.cos(x[:, :-1, :1]).mean(0)
    return K * [[DT], [1]] + [[1, 0, 0], [0, 0, 0]]


def fit(y, u, observed=True, **options):
    return jp.fit_dynamics(y, u, observed=np.broadcast_to(observed, y.shape), **options)


def assert_found(x, dynamics, info):
    assert info.ok.all()
    assert np.abs(dynamics.K - jacobians(x)).max() < 0.02
    assert np.mean(np.abs(dynamics.K - jacobians(x)) < 2 * info.K_error) > 0.8
    np.testing.assert_allclose(np.sqrt(np.diag(info.sensor_cov)), SENSOR, rtol=0.15)
    assert np.std((info.states - x) / SENSOR) < 0.4


def read(rng, x):
    return x + SENSOR * rng.normal(size=x.shape)


def test_sensor_noise_is_seen_through(rng):
    x, u = swing(rng)
    assert_found(x, *fit(read(rng, x), u))


@pytest.mark.parametrize("size", [50, 1e6])
def test_glitches_are_left_out(rng, size):
    x, u = swing(rng)
    spikes = (rng.random(x.shape) < 0.01) * rng.choice([-size, size], x.shape) * SENSOR
    spikes[0, 0, 0] = spikes[1, -1, 1] = spikes[2, 30:32, 1] = size * SENSOR[1]
    assert_found(x, *fit(read(rng, x) + spikes, u))


def test_missing_readings(rng):
    x, u = swing(rng)
    observed = rng.random(x.shape) > 0.15
    assert_found(x, *fit(np.where(observed, read(rng, x), np.nan), u, observed))


def test_exact_states_stay_exact_beside_a_glitch(rng):
    x, u = swing(rng)
    dynamics, info = fit(x, u)
    assert info.ok.all() and not info.sensor_cov.any() and (info.states == np.float32(x)).all()
    x[3, 20, 1] += 30
    again, info = fit(x, u)
    assert info.ok.all() and not info.sensor_cov.any()
    assert_close(again.K, dynamics.K, 0.01)


def test_twenty_step_predictions_are_calibrated(rng):
    x, u = swing(rng, start=0.0)
    dynamics, info = fit(read(rng, x), u)
    x, u = map(np.concatenate, zip(*(swing(rng) for _ in range(10)), strict=True))
    y = read(rng, x)

    def predicted(reading, actions):
        replay = jp.LinearGaussian(np.zeros((20, 1, 2)), actions, np.zeros((1, 1)))
        return jp.marginals(replay, dynamics[30:50], jp.Gaussian(reading, info.sensor_cov))[1]

    last = jax.vmap(predicted)(y[:, 30], u[:, 30:50])
    errors = (y[:, 50] - last.mean)[..., None]
    assert 0.5 < np.mean(errors * np.linalg.solve(last.cov + info.sensor_cov, errors)) < 1.6


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("delay", [1, 3, -1])
def test_a_delay_is_named(rng, delay, noise):
    x, u = swing(rng, lambda x: 3 * rng.normal(size=(N, 1)), max(delay, 0))
    u = np.roll(u, 1, axis=1) if delay < 0 else u
    _, info = fit(x + noise * (read(rng, x) - x), u)
    assert (info.status == jp.Status.HIDDEN_STATE).all() and info.hidden.delay == delay
    with pytest.raises(jp.StatusError, match=f"past_actions={delay}" if delay > 0 else "row late"):
        info.check()


def test_missing_velocities_are_named_and_history_mends_them(rng):
    x, u = swing(rng, push=1e-4)
    _, info = fit(x * [1, 0], u)
    assert (info.status == jp.Status.HIDDEN_STATE).all() and info.hidden.velocities
    whole = jp.with_history(x[..., :1], u, past_actions=0, past_states=1)
    mask = np.tile(np.arange(T) > 0, (N, 1))
    dynamics, info = fit(whole, u, mask=mask)
    assert info.ok[1:].all()
    errors = np.abs(dynamics.K[1:, 0, 2] - DT**2)
    assert np.median(errors) < 0.02 * DT**2 and (errors < 3 * info.K_error[1:, 0, 2]).all()


def test_an_angle_that_wraps_is_flagged_or_periodic(rng):
    x, u = swing(rng, start=2 * np.pi)
    x[..., 0] -= 2 * np.pi
    y = read(rng, x)
    y[..., 0] %= 2 * np.pi
    with pytest.raises(jp.StatusError, match=r"angles=\(0,\)"):
        fit(y, u)[1].check()
    dynamics, info = fit(y, u, angles=0)
    turns = np.round((info.states - x)[0, 0] / (2 * np.pi))
    assert_found(x, dynamics, replace(info, states=info.states - 2 * np.pi * turns))
    with pytest.raises(ValueError, match="`angles` is"):
        fit(y, u, angles=(2,))


@pytest.mark.parametrize("push", [0, 0.02])
def test_nonlinear_feedback_without_noise_is_unexplored(rng, push):
    x, u = swing(rng, lambda x: 9.81 * np.sin(x[:, :1]) - 3 * x[:, :1] - x[:, 1:], push=push)
    assert (fit(x, u)[1].status == jp.Status.UNEXPLORED).all()


def test_derivatives_behind_the_sensors_follow_the_units(rng):
    x, u = swing(rng)
    y = read(rng, x)

    def B(scales):
        return jp.fit_dynamics(scales[0] * y, scales[1] * u)[0].K[:, 1, 2].mean()

    value, slopes = jax.value_and_grad(B)(jnp.ones(2))
    assert_close(slopes, np.array([value, -value]), 0.1)


def test_with_history():
    x, u = np.arange(4.0)[:, None], 10 + np.arange(3.0)[:, None]
    expected = [[0, 0, 0, 0], [1, 10, 0, 0], [2, 11, 10, 1], [3, 12, 11, 2]]
    assert jp.with_history(x, u, past_actions=2, past_states=1).tolist() == expected
    assert jp.with_history(x[:-1], u).tolist() == [[0, 0], [1, 10], [2, 11]]
    with pytest.raises(ValueError, match="cannot be negative"):
        jp.with_history(x, u, past_actions=-1)
