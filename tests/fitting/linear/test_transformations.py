"""The fits under vmap, scan and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import assert_close, exact_fit, noisy_samples, random_psd

import jaxpolicy as jp


def score(policy):
    return sum(jnp.sum(jnp.sin(leaf + 1)) for leaf in jax.tree.leaves(policy))


def textbook_fit(x, u, weights, ridge=0.0):
    x_mean, u_mean = (weights @ a / weights.sum() for a in (x, u))
    x, u = x - x_mean, u - u_mean
    K = jnp.linalg.solve(x.T * weights @ x + ridge * jnp.eye(x.shape[1]), x.T * weights @ u).T
    residuals = u - x @ K.T
    return jp.LinearGaussian(
        K, u_mean - K @ x_mean, residuals.T * weights @ residuals / weights.sum()
    )


def test_any_axes_and_nesting(rng):
    x, u = noisy_samples(rng, 10, 3, 2, (4, 2))
    weights = rng.uniform(1, 2, (4, 10))
    nested = jax.vmap(jax.vmap(jp.fit_affine, (1, 2, None)), (2, 0, 0))
    policy, _ = jax.jit(nested)(x.transpose(2, 1, 0, 3), u.transpose(0, 2, 3, 1), weights)
    assert_close(policy[3][1], exact_fit(x[3, 1], u[3, 1], weights[3]), 1e-3)
    assert_close(jp.fit_affine(x, u, weights[:, None])[0], policy, 1e-3)
    assert jp.fit_affine(x[:0], u[:0])[0].K.shape == (0, 2, 2, 3)


@pytest.mark.parametrize("route", ["samples", "moments", "prior"])
def test_second_derivatives_through_scan_and_vmap(x64, rng, route):
    x, u = noisy_samples(rng, 8, 2, 2, (2, 2))
    x[0, 0] = np.tile(np.vstack([np.eye(2), -np.eye(2)]), (2, 1))  # repeated singular values
    inputs = (x, u, np.ones((2, 2, 8)), np.array([[0.0, 0.5], [1.0, 0.0]]))
    direction = jax.tree.map(lambda a: rng.normal(size=a.shape), inputs)

    def ours(x, u, w, ridge):
        if route == "samples":
            return jp.fit_affine(x, u, w, ridge=ridge)[0]
        prior = jp.moments(x[:3], u[:3], w[:3])
        if route == "prior":
            return jp.fit_with_prior(x[3:], u[3:], prior, w[3:], ridge=ridge)[0]
        return jp.fit_moments(prior.merge(jp.moments(x[3:], u[3:], w[3:])), ridge=ridge)[0]

    def derivatives(fit):
        def loss(inputs):
            return jax.lax.scan(lambda s, a: (s + score(jax.vmap(fit)(*a)), None), 0.0, inputs)[0]

        def along(inputs):
            return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(loss)(inputs), direction)))

        forward_over_reverse = jax.jvp(jax.grad(loss), (inputs,), (direction,))
        return forward_over_reverse, jax.grad(along)(inputs)

    assert_close(*(jax.jit(lambda f=f: derivatives(f))() for f in (ours, textbook_fit)), 1e-9)


@pytest.mark.parametrize("case", ["few samples", "dependent", "constant", "no intercept"])
def test_derivatives_hold_the_rank_fixed(x64, rng, case):
    x, u = noisy_samples(rng, 3 if case == "few samples" else 9, 4, 2)

    @jax.jit
    def loss(x, u, mixing):
        if case == "dependent":
            x = x[:, :2] @ mixing
        if case == "constant":
            x = x.at[:, 1].set(0.3)
        return score(jp.fit_affine(x, u, intercept=case != "no intercept", unbiased=True)[0])

    check_grads(loss, (x, u, rng.normal(size=(2, 4))), 2, ("rev",), atol=1e-4, rtol=1e-4, eps=1e-5)


def test_derivatives_of_a_prior(x64, rng):
    x, u = noisy_samples(rng, 3, 3, 2)

    @jax.jit
    def loss(mean, cov, count):
        return score(jp.fit_with_prior(x, u, jp.Moments.from_gaussian(mean, cov, count, 3))[0])

    check_grads(loss, (rng.normal(size=5), random_psd(rng, 5), 2.0), 1, eps=1e-6)


def test_absent_rows_and_failed_problems_leave_gradients_alone(rng, dtype):
    x, u = (a.astype(dtype) for a in noisy_samples(rng, 10, 3, 2, (3,)))
    weights = np.ones((3, 10), dtype)
    expected = jax.grad(lambda *a: score(textbook_fit(*a)), (0, 3))(
        x[0, 1:], u[0, 1:], weights[0, 1:], 0.1
    )
    x[0, 0], u[0, 0], weights[0, 0], x[1, 4] = np.nan, np.inf, 0, np.nan
    x[2] = x[2, 0]  # one start state

    def loss(x, weights, ridge):
        policy, info = jp.fit_affine(x, u, weights, ridge=ridge)
        return score(jax.tree.map(lambda leaf: leaf[::2], policy)) - score(policy[2]) * info.ok[2]

    d_x, d_weights, d_ridge = jax.grad(loss, (0, 1, 2))(x, weights, 0.1)
    assert_close((d_x[0, 1:], d_ridge), expected, 1e-3)
    assert (d_x[0, 0] == 0).all() and d_weights[0, 0] == 0 and (d_x[1] == 0).all()
    assert np.isfinite(jax.grad(lambda x: score(jp.fit_affine(x, u[2])[0]))(x[2])).all()


def test_a_failed_summary_leaves_a_shared_gradient_alone(rng):
    x, u = noisy_samples(rng, 20, 3, 1, (2,))
    x[0, 0, 0] = np.nan
    slope = jax.grad(lambda scale: jp.fit_moments(jp.moments(x, scale * u))[0].K[1].sum())(1.0)
    assert_close(slope, exact_fit(x[1], u[1]).K.sum(), 1e-4)
