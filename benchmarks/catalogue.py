"""One call of every public function, beside the obvious hand-written version where there is one.

Each case is a function of one array, so that it can be jitted, mapped and differentiated alike.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from control import random_problem, scan_lqr
from fits import by_cholesky, centred_fit
from jax.scipy.linalg import cho_factor, cho_solve
from jax.scipy.stats import multivariate_normal

import jaxpolicy as jp


class Case(NamedTuple):
    argument: jax.Array
    ours: Callable
    by_hand: Callable | None = None
    reverse_mode: bool = True


def catalogue(horizon, count, n, m, **learner_parts):
    rng, key = np.random.default_rng(0), jax.random.key(0)

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape))

    x, weights = normal(horizon, count, n), jnp.abs(normal(horizon, count))
    u = x @ normal(n, m) + normal(horizon, count, m)
    dynamics, cost = random_problem(horizon, n, m)
    dynamics = replace(dynamics, K=0.9 * dynamics.K, cov=dynamics.cov + 0.01 * jnp.eye(n))
    cost, start = cost.checked(), jp.Gaussian(normal(n), jnp.eye(n))
    other, _ = jp.lqr(dynamics, cost, temperature=2.0)
    policy = jp.LinearGaussian(0.8 * other.K, 0.5 * other.k, 0.5 * other.cov)
    summary, prior = jp.moments(x, u), jp.moments(x[0], u[0]).with_count(3.0)
    A, B = dynamics.K[0, :, :n], dynamics.K[0, :, n:]
    points, actions = x.swapaxes(0, 1), u.swapaxes(0, 1)

    def step(x, u, t):
        return jnp.tanh((A * x).sum(-1)) + (B * u).sum(-1)

    def stage(x, u, t):
        return jnp.sum(jnp.hypot(x, 1)) + jnp.sum(u**2)

    def final(x):
        return jnp.sum(x**2)

    def plan(x0, **options):
        return jp.ilqr(step, stage, final, x0, jnp.zeros((horizon, m)), **options)[0]

    rules = {
        "inequality": lambda x, u, t: jnp.where(t > horizon // 2, 0.2 - x[:1], -1),
        "final_equality": lambda x: x[1:2] - 0.1,
    }

    def squash(x, t):
        return jnp.tanh((A * x).sum(-1))

    def disturbed(key, x0, pushes):
        return jp.rollout(key, lambda x, u, t: step(x, u, t) + pushes[t], policy, x0)

    # Noiseless rollouts from one state would leave the first steps' slopes to rounding.
    starts, pushes = start.mean + normal(5, n), 0.1 * normal(5, horizon, n)
    xs, us = jax.vmap(disturbed)(jax.random.split(key, 5), starts, pushes)
    learner = jp.sample_lqg(stage, final, **learner_parts)
    guide = jp.guided_search(
        stage, final, lambda K, x: (K * x).sum(-1), optax.adam(0.01), steps=50, **learner_parts
    )
    learning = learner.init(policy)
    guiding = guide.init(jnp.zeros((m, n)), jax.tree.map(lambda leaf: leaf[None], policy))

    def gaussian_of(x, u, w):
        z = jnp.concatenate([x, u], axis=-1)
        mean = w @ z / w.sum()
        return mean, (z - mean).T * w @ (z - mean) / w.sum()

    def conditional(mean, cov):
        K = cho_solve(cho_factor(cov[:n, :n]), cov[:n, n:]).T
        return K, mean[n:] - K @ mean[:n], cov[n:, n:] - K @ cov[:n, n:]

    def merged(mean, cov, size):
        share, gap = prior.count / (prior.count + size), prior.mean - mean
        return mean + share * gap, (1 - share) * (
            cov + share * jnp.outer(gap, gap)
        ) + share * prior.cov

    def weighted(x, u, w):
        x_mean, u_mean = w @ x / w.sum(), w @ u / w.sum()
        x, u = (a * jnp.sqrt(w)[:, None] for a in (x - x_mean, u - u_mean))
        gain = by_cholesky(x, u)
        return gain.T, u_mean - x_mean @ gain, (u - x @ gain).T @ (u - x @ gain) / w.sum()

    def errors(mean, cov):
        inverse, noise = jnp.linalg.inv(cov[:n, :n]), jnp.diag(conditional(mean, cov)[2])
        leverage = 1 + mean[:n] @ inverse @ mean[:n]
        return jnp.sqrt(jnp.outer(noise, jnp.append(jnp.diag(inverse), leverage)) / (count - n - 1))

    def mean_of(model, x):
        return jnp.einsum("tij,...tj->...ti", model.K, x) + model.k

    def kl(x):
        inverse, gap = jnp.linalg.inv(other.cov), mean_of(policy, x) - mean_of(other, x)
        ratio = inverse @ policy.cov
        constant = jnp.trace(ratio, axis1=1, axis2=2) - m - jnp.linalg.slogdet(ratio)[1]
        return 0.5 * (constant + jnp.einsum("...ti,tij,...tj->...t", gap, inverse, gap))

    def draw(mean):
        return mean + jnp.einsum(
            "tij,...tj->...ti", jnp.linalg.cholesky(policy.cov), jax.random.normal(key, mean.shape)
        )

    def scan_rollout(x0):
        def advance(x, inputs):
            u = inputs[0] @ x + inputs[1]
            return step(x, u, 0), (x, u)

        return jax.lax.scan(advance, x0, (policy.K, draw(policy.k)))[1]

    def scan_marginals(K):
        def advance(state, inputs):
            (mean, cov), (K, pi, f) = state, inputs
            lift = jnp.vstack([jnp.eye(n), K])
            mean = jnp.append(mean, K @ mean + pi.k)
            cov = (lift @ cov @ lift.T).at[n:, n:].add(pi.cov)
            return (f.K @ mean + f.k, f.K @ cov @ f.K.T + f.cov), (mean, cov)

        return jax.lax.scan(advance, (start.mean, start.cov), (K, policy, dynamics))[1]

    def jacobians(points):
        K = jax.vmap(jax.vmap(jax.jacfwd(squash), (0, None)), (0, None))(points, 0).mean(0)
        values = jax.vmap(jax.vmap(squash, (0, None)), (0, None))(points, 0).mean(0)
        return K, values - jnp.einsum("tij,tj->ti", K, points.mean(0))

    def hessians(states):
        def expand(z):
            value, slope = jax.value_and_grad(of_z := lambda z: stage(z[:n], z[n:], 0))(z)
            curvature = jax.hessian(of_z)(z)
            return curvature, slope - curvature @ z, value - slope @ z + z @ curvature @ z / 2

        return jax.vmap(expand)(jnp.concatenate([states[:-1], us[0]], axis=-1))

    def with_gain(K):
        return replace(policy, K=K)

    def with_cov(cov):
        return jp.Moments.from_gaussian(summary.mean, cov, count, n)

    def guided(us):
        state, _ = guide.update(guiding, xs[None], us[None])
        return state.params, state.policies

    def each(function, *rest):
        return lambda first: jax.vmap(function)(first, *rest)

    ones = jnp.ones((horizon, count))
    return {
        "fit_affine": Case(
            x,
            lambda x: jp.fit_affine(x, u)[0],
            each(lambda x, u: centred_fit(by_cholesky, x, u), u),
        ),
        "fit_affine, weights": Case(
            x, lambda x: jp.fit_affine(x, u, weights)[0], each(weighted, u, weights)
        ),
        "fit_with_prior": Case(
            x,
            lambda x: jp.fit_with_prior(x, u, prior)[0],
            each(lambda *a: conditional(*merged(*gaussian_of(*a), count)), u, ones),
        ),
        "moments": Case(x, lambda x: jp.moments(x, u), each(gaussian_of, u, ones)),
        "Moments.merge": Case(
            summary.cov,
            lambda cov: replace(summary, cov=cov, root=summary.root + 0 * cov).merge(prior),
            each(lambda cov, mean: merged(mean, cov, count), summary.mean),
        ),
        "fit_moments": Case(
            summary.cov,
            lambda cov: jp.fit_moments(with_cov(cov))[0],
            each(lambda cov, mean: conditional(mean, cov), summary.mean),
        ),
        "standard_errors": Case(
            summary.cov,
            lambda cov: jp.standard_errors(with_cov(cov)),
            each(lambda cov, mean: errors(mean, cov), summary.mean),
        ),
        "LinearGaussian.mean": Case(points, policy.mean, lambda x: mean_of(policy, x)),
        "LinearGaussian.sample": Case(
            points, lambda x: policy.sample(key, x), lambda x: draw(mean_of(policy, x))
        ),
        "LinearGaussian.log_prob": Case(
            points,
            lambda x: policy.log_prob(x, actions),
            lambda x: multivariate_normal.logpdf(actions, mean_of(policy, x), policy.cov),
        ),
        "LinearGaussian.entropy": Case(
            policy.cov,
            lambda cov: replace(policy, cov=cov).entropy(),
            lambda cov: jnp.linalg.slogdet(2 * np.pi * np.e * cov)[1] / 2,
        ),
        "LinearGaussian.kl": Case(points, lambda x: policy.kl(other, x), kl),
        "QuadraticCost.total": Case(xs, lambda xs: cost.total(xs, us)),
        "rollout": Case(start.mean, lambda x0: jp.rollout(key, step, policy, x0), scan_rollout),
        "linearize": Case(points, lambda points: jp.linearize(squash, points), jacobians),
        "quadratize": Case(xs[0], lambda xs: jp.quadratize(stage, final, xs, us[0]), hessians),
        "lqr": Case(
            dynamics.K,
            lambda K: jp.lqr(replace(dynamics, K=K), cost)[0],
            lambda K: scan_lqr(replace(dynamics, K=K), cost),
        ),
        "marginals": Case(
            policy.K, lambda K: jp.marginals(with_gain(K), dynamics, start), scan_marginals
        ),
        "expected_cost": Case(
            policy.K, lambda K: jp.expected_cost(with_gain(K), dynamics, cost, start)
        ),
        "trajectory_kl": Case(
            policy.K, lambda K: jp.trajectory_kl(with_gain(K), other, dynamics, start)
        ),
        "steady_lqr": Case(A, lambda A: jp.steady_lqr(A, B, cost.Q[0], cost.R[0])[0]),
        "ilqr": Case(start.mean, plan),
        "ilqr, constraints": Case(start.mean, partial(plan, **rules)),
        "ilqr, risk": Case(start.mean, partial(plan, **rules, noise=1e-5 * jnp.eye(n), risk=0.05)),
        "kl_step": Case(
            policy.k, lambda k: jp.kl_step(replace(policy, k=k), dynamics, cost, start, 1.0)[0]
        ),
        "fit_smooth": Case(
            us, lambda us: jp.fit_smooth(xs[:, :-1], us, xs[:, 1:])[0].mean(xs[0, 1:], actions[0])
        ),
        "fit_dynamics": Case(us, lambda us: jp.fit_dynamics(xs, us)[0]),
        "fit_policy": Case(us, lambda us: jp.fit_policy(xs, us)[0]),
        "with_history": Case(us, lambda us: jp.with_history(xs, 9 * us, past_states=1)),
        "align": Case(us, lambda us: jp.align(xs, us)[0][:2]),
        "fit_lqr": Case(A, lambda A: jp.fit_lqr(x[0], u[0], A, B)[0], reverse_mode=False),
        "kalman_filter": Case(
            dynamics.K, lambda K: jp.kalman_filter(replace(dynamics, K=K), policy[0], start)[0]
        ),
        "kalman_smoother": Case(
            us[1],
            lambda u: jp.kalman_smoother(dynamics, policy[0], start, xs[0, :, :1] * jnp.ones(m), u)[
                0
            ],
        ),
        "fit_mixture": Case(
            x[:, 0],
            lambda x: jp.fit_mixture(key, x, u[:, 0], 3)[0].prior(x, u[:, 0], 1.0),
            reverse_mode=False,
        ),
        "sample_lqg": Case(
            us, lambda us: learner.update(learning, xs, us)[0].policy, reverse_mode=False
        ),
        "guided_search": Case(us, guided, reverse_mode=False),
    }


def transformed(case, function):
    """The function and its argument for each way of calling it."""

    def total(argument):
        return sum(
            jnp.sum(jnp.nan_to_num(leaf, posinf=0) ** 2)
            for leaf in jax.tree.leaves(function(argument))
        )

    ways = {
        "jit": (function, case.argument),
        "vmap": (jax.vmap(function), jnp.stack([case.argument * s for s in (0.7, 1.2, 0.85, 1)])),
        "grad": (jax.grad(total), case.argument),
    }
    return ways if case.reverse_mode else {"jit": ways["jit"], "vmap": ways["vmap"]}
