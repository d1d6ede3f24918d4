"""The smooth model of the dynamics."""

import calibration
import jax
import numpy as np
from support import assert_close
from tasks import TASKS

import jaxpolicy as jp


def test_the_smooth_model(rng, dtype):
    step = jax.vmap(lambda x, u: TASKS["pendulum"].step(x, u, 0))
    x, u = rng.uniform(-3, 3, (900, 2)).astype(dtype), rng.normal(size=(900, 1)).astype(dtype)
    truth = step(x, u)

    def fitted():
        observed = truth + 1e-3 * rng.normal(size=x.shape).astype(dtype)
        model, info = jp.fit_smooth(x[:400], u[:400], observed[:400])
        assert info.ok
        variances = np.diagonal(model.uncertainty(x, u), 0, 1, 2)
        return model, np.array(model.mean(x, u) - truth)[400:], variances[400:]

    fits = [fitted() for _ in range(10)]
    model, errors, variances = fits[0]
    assert errors.std() < 3e-4
    assert_close(model.noise, 1e-6 * np.eye(2), 0.25)
    assert model.lengths[0] * 10 < model.lengths[1:].min()
    expected = jp.linearize(lambda z, t: step(z[None, :2], z[None, 2:])[0], np.hstack([x, u]))
    assert_close(model.linearize(x, u).K, expected.K, 0.01)
    assert model.uncertainty([7.0, 0], [0.0])[1, 1] > 1e3 * variances[:, 1].mean()
    # One fit's errors all come from a few coefficients, so this ratio varies fivefold between fits.
    ratios = [np.mean(errors**2 / variances) for _, errors, variances in fits]
    assert np.mean(ratios) > 0.2 and max(ratios) < 3


def test_uncertainty_covers_what_the_model_cannot_follow(rng):
    def step(x, u):
        rate = x[:, 1] + 0.05 * (u[:, 0] - 9.81 * np.sin(x[:, 0]) - np.sign(x[:, 1]))
        return np.stack([x[:, 0] + 0.05 * rate, rate], axis=-1)

    x, u = np.float32(rng.normal(size=(900, 2))), np.float32(rng.normal(size=(900, 1)))
    model, _ = jp.fit_smooth(x[:400], u[:400], step(x, u)[:400])
    errors = np.abs(model.mean(x, u) - step(x, u))[400:]
    spreads = np.sqrt(np.diagonal(model.uncertainty(x, u), 0, 1, 2))[400:]
    assert np.mean(errors < 2 * spreads) > 0.9 and np.mean(errors**2 / spreads**2) > 0.2


def test_uncertainty_covers_a_saturation_that_a_sensor_blurs(rng):
    case, scores = (calibration.pendulum, "saturation"), []
    for _ in range(8):
        (x,), (u,) = calibration.rollouts(rng, *case, count=1, spread=0.3, horizon=400)
        y = np.float32(x + 0.05 * x.std(0) * rng.normal(size=x.shape))
        model, _ = jp.fit_smooth(y[:-1], np.float32(u), y[1:])
        scores.append(calibration.scores(rng, model, *case))
    assert np.mean(np.array(scores) < 2) > 0.9 and np.median(scores) > 0.2


def test_actions_that_follow_from_the_state_are_unexplored(rng):
    x = np.float32(rng.normal(size=(400, 2)))
    u = np.sin(x[:, :1]) - x[:, 1:]
    assert jp.fit_smooth(x, u, x + 0.1 * u)[1].status == jp.Status.UNEXPLORED
