"""Derivatives of the rollout fits, against finite differences that hold the tuning fixed."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close

import jaxpolicy as jp
from jaxpolicy.fitting.rollouts import arguments, dynamics, feedback, policy, pooling, steps
from jaxpolicy.fitting.smooth import estimate, glitches, prediction_error, readings, regression

STEP = 1e-6
SMOOTH = estimate, glitches, prediction_error, readings, regression


def random_rollouts(rng, count, horizon, n, m):
    A, B = rng.normal(size=(n, n)) / n**0.5, rng.normal(size=(m, n))
    x, u = rng.normal(size=(count, horizon + 1, n)), rng.normal(size=(count, horizon, m))
    for t in range(horizon):
        u[:, t] += np.cos(t / 5) * x[:, t, :m]
        x[:, t + 1] = np.sin(x[:, t] @ A) + 0.3 * u[:, t] @ B + 0.05 * x[:, t + 1]
    return x, u


@jax.custom_batching.custom_vmap
def first_lane(tree):
    return tree


@first_lane.def_vmap
def _(size, batched, tree):
    first = jax.tree.map(lambda leaf, mapped: leaf[0] if mapped else leaf, tree, batched[0])
    return first, jax.tree.map(lambda _: False, first)


def at_the_first_tuning(monkeypatch, function, lanes):
    """Map over the lanes, with all that the fits hold fixed taken from the first of them."""
    frozen = types.SimpleNamespace(**{**vars(lax), "stop_gradient": first_lane})
    for module in (arguments, dynamics, feedback, pooling, steps, *SMOOTH):
        monkeypatch.setattr(module, "lax", frozen)
    monkeypatch.setattr(dynamics, "fit_transitions", estimate._solve)
    monkeypatch.setattr(prediction_error, "regress", regression.regress.__wrapped__)
    for module, name in ((dynamics, "_fit_dynamics"), (policy, "_fit_policy")):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    return jax.jit(jax.vmap(function))(*lanes)


@pytest.mark.parametrize("fit", [jp.fit_dynamics, jp.fit_policy])
@pytest.mark.parametrize("sizes", [(5, 12, 2, 1), (12, 50, 17, 2)], ids=["narrow", "wide"])
def test_against_finite_differences(x64, rng, monkeypatch, fit, sizes):
    data = random_rollouts(rng, *sizes)
    direction = [rng.normal(size=part.shape) for part in data]

    def scores(x, u):
        return jnp.stack([jnp.sin(leaf + 1).sum() for leaf in jax.tree.leaves(fit(x, u)[0])])

    slopes = jax.jit(jax.jacrev(scores, (0, 1)))(*data)
    found = sum(np.tensordot(slope, d, 3) for slope, d in zip(slopes, direction, strict=True))
    moved = [
        np.stack([a, a + STEP * d, a - STEP * d]) for a, d in zip(data, direction, strict=True)
    ]
    _, ahead, behind = at_the_first_tuning(monkeypatch, scores, moved)
    np.testing.assert_allclose(found, (ahead - behind) / (2 * STEP), rtol=1e-4)


@pytest.mark.parametrize("rows", [1500, 1501])  # the length scales are tuned on at most 1500
def test_the_smooth_model_against_ridge_regression(x64, rng, rows):
    x, u = random_rollouts(rng, rows, 1, 2, 1)
    x, u, x_next = x[:, 0], u[:, 0], x[:, 1]

    def predicted(x_next):
        model, _ = jp.fit_smooth(x, u, x_next, centres=20)
        return model.mean(x[:9], u[:9]), model

    direction = rng.normal(size=x.shape)
    value, slope, model = jax.jvp(predicted, (x_next,), (direction,), has_aux=True)
    # At fixed tuning each independent output is a ridge fit, and so is linear in the targets.
    z, variance = (np.hstack([x, u]) - model.shift) * model.scale, model.variance
    bumps = regression.kernel(z, model.centres, -model.relevance) @ variance.basis
    design = np.hstack([np.ones((rows, 1)), z, bumps])

    def ridge_fit(changes):
        columns = []
        for target, ridge in zip(
            (changes @ np.linalg.inv(variance.unmixing)).T, variance.ridges, strict=True
        ):
            rows = np.vstack([design, np.sqrt(ridge) * np.eye(24)[4:]])
            columns.append(design[:9] @ np.linalg.lstsq(rows, np.pad(target, (0, 20)))[0])
        return np.stack(columns, axis=1) @ variance.unmixing

    assert_close((value, slope), (x[:9] + ridge_fit(x_next - x), ridge_fit(direction)), 1e-6)
