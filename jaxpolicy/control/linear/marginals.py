"""Where a linear-Gaussian policy takes a linear-Gaussian system, in closed form."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxpolicy.control.problem import checked_problem
from jaxpolicy.foundations.numerics.factorisations import whiten
from jaxpolicy.foundations.numerics.products import (
    congruence,
    fenced_sum,
    inner,
    matmul,
    matvec,
    symmetrize,
)
from jaxpolicy.vocabulary.cost import QuadraticCost
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian, over_time


def marginals(
    policy: LinearGaussian, dynamics: LinearGaussian, start: Gaussian, *, horizon: int | None = None
) -> tuple[Gaussian, Gaussian]:
    """The distributions of (xₜ, uₜ) for t < T, and of the final state, given x₀ ~ `start`.

        μ' = F μ + c,   Σ' = F Σ Fᵀ + W,   with μ and Σ those of (x, u) and F = [A, B]

    Returns Gaussians with `mean[T, n+m]` and `mean[n]`. `horizon` is needed only if nothing has a
    time axis.
    """
    horizon, parts = checked_problem(horizon, policy=policy, dynamics=dynamics, start=start)
    return _marginals(*parts, horizon=horizon)


def expected_cost(
    policy: LinearGaussian,
    dynamics: LinearGaussian,
    cost: QuadraticCost,
    start: Gaussian,
    *,
    horizon: int | None = None,
) -> Float[Array, ""]:
    """E[cost] = the cost of the mean trajectory + ½ Σₜ tr(Cₜ Σₜ), with Cₜ the cost's Hessian."""
    horizon, parts = checked_problem(
        horizon, policy=policy, dynamics=dynamics, cost=cost, start=start
    )
    return _expected_cost(*parts, horizon=horizon)


def trajectory_kl(
    policy: LinearGaussian,
    previous: LinearGaussian,
    dynamics: LinearGaussian,
    start: Gaussian,
    *,
    horizon: int | None = None,
) -> Float[Array, " T"]:
    """E[KL(policyₜ(·|x) ‖ previousₜ(·|x))] at each step, with x distributed as under `policy`.

    The sum is the divergence between the two distributions of trajectories, in nats. It is NaN
    where `previous.cov` is singular.
    """
    horizon, parts = checked_problem(
        horizon, policy=policy, previous=previous, dynamics=dynamics, start=start
    )
    return _trajectory_kl(*parts, horizon=horizon)


def state_marginals(
    policy: LinearGaussian, dynamics: LinearGaussian, start: Gaussian, horizon: int
) -> tuple[Gaussian, Gaussian]:
    """The distributions of xₜ for t < T, and of the final state, for checked arguments."""
    policy, dynamics = over_time(policy, horizon), over_time(dynamics, horizon)
    n = len(start.mean)
    A, B = dynamics.K[..., :n], dynamics.K[..., n:]
    closed_loop = (
        (A + matmul(B, policy.K)).mT,
        dynamics.k + matvec(B, policy.k),
        dynamics.cov + inner(matmul(B, policy.cov), B),
    )

    def advance(state: Gaussian, step: tuple[Array, Array, Array]) -> tuple[Gaussian, Gaussian]:
        transposed, drift, noise = step
        mean = fenced_sum(transposed * state.mean[:, None], 0) + drift
        return Gaussian(mean, symmetrize(congruence(transposed, state.cov) + noise)), state

    last, states = lax.scan(advance, start, closed_loop)
    return states, last


def expected_kl(policy: LinearGaussian, previous: LinearGaussian, states: Gaussian) -> Array:
    """The divergence at the mean state, plus what the states' spread adds through the gains."""
    change = matmul(whiten(previous.cov)[0], policy.K - previous.K)
    spread = jnp.sum(matmul(change, states.cov) * change, axis=(-2, -1))
    return policy.kl(previous, states.mean) + 0.5 * spread


@partial(jax.jit, static_argnames="horizon")
def _marginals(
    policy: LinearGaussian, dynamics: LinearGaussian, start: Gaussian, horizon: int
) -> tuple[Gaussian, Gaussian]:
    states, last = state_marginals(policy, dynamics, start, horizon)
    return policy.joint(states), last


@partial(jax.jit, static_argnames="horizon")
def _expected_cost(
    policy: LinearGaussian,
    dynamics: LinearGaussian,
    cost: QuadraticCost,
    start: Gaussian,
    horizon: int,
) -> Array:
    joint, last = _marginals(policy, dynamics, start, horizon)
    n = len(last.mean)
    spread = (
        0.5 * jnp.sum(cost.Q * joint.cov[:, :n, :n])
        + 0.5 * jnp.sum(cost.R * joint.cov[:, n:, n:])
        + jnp.sum(cost.S * joint.cov[:, :n, n:])
        + 0.5 * jnp.sum(cost.Q_final * last.cov)
    )
    states = jnp.concatenate([joint.mean[:, :n], last.mean[None]])
    return cost.total(states, joint.mean[:, n:]) + spread


@partial(jax.jit, static_argnames="horizon")
def _trajectory_kl(
    policy: LinearGaussian,
    previous: LinearGaussian,
    dynamics: LinearGaussian,
    start: Gaussian,
    horizon: int,
) -> Array:
    return expected_kl(policy, previous, state_marginals(policy, dynamics, start, horizon)[0])
