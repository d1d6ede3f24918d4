"""The best policy within a KL divergence of the previous one."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxpolicy.control.linear.centring import centred_problem
from jaxpolicy.control.linear.conditioning import Gains, gains_are_reliable
from jaxpolicy.control.linear.marginals import expected_kl, state_marginals
from jaxpolicy.control.linear.riccati import backward_pass
from jaxpolicy.control.problem import checked_problem
from jaxpolicy.foundations.checks import checked_scalar
from jaxpolicy.foundations.numerics.factorisations import whiten
from jaxpolicy.foundations.numerics.products import (
    diagonal,
    epsilon,
    gram,
    matmul,
    matvec,
    symmetrize,
)
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.foundations.transforms.solver import one_by_one
from jaxpolicy.vocabulary.cost import QuadraticCost
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian, over_time
from jaxpolicy.vocabulary.status import Info, Status, first_status

# The shares of the budget between which the search ends. Wider takes fewer passes, and the top
# leaves room for a caller's rounding.
_LEAST_SHARE, _MOST_SHARE = 0.972, 0.998
# The most passes, and the most that log η moves in one. Longer moves find a far η sooner, but
# overshoot a near one.
_MAX_PASSES, _MAX_LOG_STEP = 40, 8.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class KLStepInfo(Info):
    """How `kl_step` went.

    Attributes:
        kl: The divergence from the previous policy, summed over time.
        eta: Its Lagrange multiplier. It is infinite if the previous policy was returned.
        eta_floor: The least multiplier tried, which scales with the cost.
        iterations: How many backward passes the search took.
    """

    kl: Float[Array, ""]
    eta: Float[Array, ""]
    eta_floor: Float[Array, ""]
    iterations: Int[Array, ""]

    _advice: ClassVar = {
        Status.MAX_ITERATIONS: (
            "no multiplier used 97% of max_kl, or rounding has spoilt the gains. The policy is "
            "within the budget, but may not be the best. A budget this small, or dynamics this "
            "unstable, need float64."
        ),
        Status.INVALID_INPUT: "an argument holds NaN or inf, or max_kl or temperature is negative.",
        Status.NOT_POSITIVE_DEFINITE: (
            "previous.cov is singular, so any change has an infinite divergence. Give the previous "
            "policy some action noise, for instance by solving for it with a temperature above 0."
        ),
    }

    @property
    def at_floor(self) -> Bool[Array, ""]:
        """Whether the multiplier is at its floor, so that the budget need not be used up."""
        return self.eta <= self.eta_floor


class _Inputs(NamedTuple):
    previous: LinearGaussian
    dynamics: LinearGaussian
    cost: QuadraticCost
    start: Gaussian
    max_kl: Array
    temperature: Array
    eta: Array | None


class _Trial(NamedTuple):
    log_eta: Array
    excess: Array  # log(kl / target), and infinite where no minimum exists


class _Search(NamedTuple):
    log_eta: Array  # the next to try, between `low` and `high`
    low: Array
    high: Array
    last: _Trial
    best: tuple[LinearGaussian, Array, Array, Gains]  # within the budget, with its KL and its η
    passes: Array
    done: Array


def kl_step(
    previous: LinearGaussian,
    dynamics: LinearGaussian,
    cost: QuadraticCost,
    start: Gaussian,
    max_kl: ArrayLike,
    *,
    temperature: ArrayLike = 0.0,
    eta: ArrayLike | None = None,
    horizon: int | None = None,
) -> tuple[LinearGaussian, KLStepInfo]:
    """Minimise E[cost] − temperature · entropy subject to Σₜ KL(policyₜ ‖ previousₜ) ≤ max_kl.

    For a multiplier η this is `lqr` on cost − η log previous(u|x), at temperature + η (Levine and
    Abbeel, 2014). The search for η ends between 97% and 100% of the budget, or at η's floor. The
    cost need not be convex.

    Args:
        previous: `K[T, m, n]`, with a positive definite `cov`.
        dynamics: `K[T, n, n+m]`.
        start: The distribution of x₀.
        eta: Where to start the search, such as the last step's `info.eta`.
        horizon: T, needed only if nothing has a time axis.
    """
    horizon, parts = checked_problem(
        horizon, previous=previous, dynamics=dynamics, cost=cost, start=start
    )
    dtype = parts[0].K.dtype
    numbers = {"max_kl": max_kl, "temperature": temperature, "eta": eta}
    scalars = [v if v is None else checked_scalar(name, v, dtype) for name, v in numbers.items()]
    return _kl_step(_Inputs(*parts, *scalars), horizon=horizon)


class _Change:
    """The problem in terms of v = u − previous.mean(x), where a small step loses no digits."""

    def __init__(self, inputs: _Inputs, horizon: int) -> None:
        self.inputs, self.horizon = inputs, horizon
        self.previous = over_time(inputs.previous, horizon)
        dynamics, cost, self.reference = centred_problem(
            over_time(inputs.dynamics, horizon), inputs.cost, horizon
        )
        self.start = replace(inputs.start, mean=inputs.start.mean - self.reference.states[0])
        K, n = self.previous.K, len(self.start.mean)
        k = self.previous.k - self.reference.action_offset(K)
        A, B = dynamics.K[..., :n], dynamics.K[..., n:]
        jacobian = jnp.concatenate([A + matmul(B, K), B], axis=-1)
        self.dynamics = LinearGaussian(jacobian, dynamics.k + matvec(B, k), dynamics.cov)
        R = symmetrize(cost.R)
        S, r = cost.S + matmul(K.mT, R), cost.r + matvec(R, k)
        q = cost.q + matvec(cost.S, k) + matvec(K.mT, r)
        self.cost = replace(cost, Q=cost.Q + matmul(S + cost.S, K), S=S, q=q, r=r)
        self.precision = gram(whiten(self.previous.cov)[0].mT)

    def scale(self) -> Array:
        """The cost of one step's action noise: the multiplier's natural unit."""
        cost, n = self.inputs.cost, len(self.inputs.start.mean)
        weights = jnp.abs(diagonal(cost.Q)) + jnp.abs(diagonal(cost.Q_final))
        curvature = jnp.abs(diagonal(cost.R)) + matvec(self.dynamics.K[..., n:].mT ** 2, weights)
        scale = jnp.mean(curvature * diagonal(self.previous.cov))
        return jnp.where(scale > 0, scale, 1)

    def priced(self, eta: Array) -> QuadraticCost:
        """The cost plus η times the divergence of the mean action."""
        return replace(self.cost, R=self.cost.R + eta * self.precision)

    def at(self, eta: Array) -> tuple[LinearGaussian, Array, Gains]:
        """The policy for a multiplier, its divergence (infinite if no minimum), and its pass."""
        found = backward_pass(
            self.dynamics.K,
            self.dynamics.k,
            self.priced(eta),
            self.horizon,
            with_magnification=True,
        )
        change = LinearGaussian(found.K, found.k, found.covariance(eta + self.inputs.temperature))
        states, _ = state_marginals(change, self.dynamics, self.start, self.horizon)
        centres = self.reference.states[:-1]
        # The divergence is that of the policy as it is returned, rounding included.
        K = self.previous.K + change.K
        k = self.previous.k + (change.k - matvec(K - self.previous.K, centres))
        policy, states = replace(change, K=K, k=k), replace(states, mean=states.mean + centres)
        kl = expected_kl(policy, self.previous, states).sum()
        return policy, jnp.where(found.has_minimum & ~jnp.isnan(kl), kl, jnp.inf), Gains.of(found)


def _next_log_eta(last: _Trial, before: _Trial, low: Array, high: Array) -> Array:
    """A secant step on log KL against log η, kept inside the bracket (low, high)."""
    slope = (last.excess - before.excess) / (last.log_eta - before.log_eta)
    slope = jnp.where((slope < 0) & jnp.isfinite(slope), slope, -1.5)  # far out, KL falls as 1 / η²
    step = jnp.where(jnp.isfinite(last.excess), -last.excess / slope, jnp.sign(last.excess) * 3)
    guess = last.log_eta + jnp.clip(step, -_MAX_LOG_STEP, _MAX_LOG_STEP)
    return jnp.where((guess > low) & (guess < high), guess, (low + high) / 2)


def _solve(inputs: _Inputs, horizon: int) -> tuple[LinearGaussian, KLStepInfo]:
    problem, budget = _Change(inputs, horizon), inputs.max_kl
    valid = all_finite(inputs[:4]) & (budget >= 0) & (inputs.temperature >= 0)
    valid &= inputs.temperature < jnp.inf
    invertible = all_finite(problem.precision)
    scale = problem.scale()
    floor = scale * epsilon(scale) ** (2 / 3)
    first = 10 * scale
    if inputs.eta is not None:
        first = jnp.where((inputs.eta > 0) & (inputs.eta < jnp.inf), inputs.eta, first)

    def attempt(now: _Search) -> _Search:
        at_floor = now.log_eta <= jnp.log(floor)
        eta = jnp.where(at_floor, floor, jnp.exp(now.log_eta))
        policy, kl, gains = problem.at(eta)
        within = (kl <= _MOST_SHARE * budget) & (kl < jnp.inf)
        target = 0.5 * (_LEAST_SHARE + _MOST_SHARE) * budget
        excess = jnp.where(kl < jnp.inf, jnp.log(jnp.maximum(kl, 0) / target), jnp.inf)
        trial = _Trial(jnp.log(eta), jnp.where(budget < jnp.inf, excess, jnp.where(within, -99, 1)))
        bracket = select(within, (now.low, trial.log_eta), (trial.log_eta, now.high))
        done = within & (at_floor | (kl >= _LEAST_SHARE * budget))
        best = select(within, (policy, kl, eta, gains), now.best)
        following = _next_log_eta(trial, now.last, *bracket)
        return _Search(following, *bracket, trial, best, now.passes + 1, done)

    inf = jnp.full_like(scale, jnp.inf)
    exact = Gains(problem.previous.K, problem.previous.k, jnp.zeros_like(scale))
    unchanged = (problem.previous, jnp.zeros_like(scale), inf, exact)
    start = _Search(
        jnp.log(first), -inf, inf, _Trial(inf, inf), unchanged, jnp.int32(0), budget == 0
    )
    *_, best, passes, done = lax.while_loop(
        lambda now: valid & invertible & ~now.done & (now.passes < _MAX_PASSES), attempt, start
    )
    done = gains_are_reliable(problem.dynamics.K, problem.priced(best[2]), best[3], wanted=done)
    status = first_status(
        (~valid, Status.INVALID_INPUT),
        (~invertible, Status.NOT_POSITIVE_DEFINITE),
        (~done, Status.MAX_ITERATIONS),
    )
    policy, kl, eta = select(valid & invertible, best[:3], jnp.nan)
    return policy, KLStepInfo(status, kl, eta, floor, passes)


def _tangent(
    inputs: _Inputs, tangents: _Inputs, result: tuple[LinearGaussian, KLStepInfo], horizon: int
) -> tuple[LinearGaussian, KLStepInfo]:
    """The multiplier moves so that the divergence keeps its share of the budget."""
    info = result[1]
    moved = jnp.isfinite(info.eta)
    eta = jnp.where(moved, info.eta, info.eta_floor / epsilon(info.eta))

    def outputs(inputs: _Inputs, eta: Array) -> tuple[LinearGaussian, Array, Array]:
        problem = _Change(inputs, horizon)
        return *problem.at(eta)[:2], jnp.log(problem.scale())

    d_policy, d_kl, d_log_scale = jax.jvp(lambda i: outputs(i, eta), (inputs,), (tangents,))[1]
    policy_slope, kl_slope, _ = jax.jvp(
        lambda e: outputs(inputs, e), (eta,), (jnp.ones_like(eta),)
    )[1]
    binding = moved & ~info.at_floor
    share = jnp.where(binding, info.kl / jnp.where(binding, inputs.max_kl, 1), 0)
    d_floor = info.eta_floor * d_log_scale
    d_eta = (share * tangents.max_kl - d_kl) / jnp.where(binding, kl_slope, 1)
    d_eta = jnp.where(binding, d_eta, d_floor)
    d_policy = jax.tree.map(lambda d, slope: d + slope * d_eta, d_policy, policy_slope)
    return d_policy, replace(info, kl=d_kl + kl_slope * d_eta, eta=d_eta, eta_floor=d_floor)


_kl_step = one_by_one("jaxpolicy_kl_step", _solve, _tangent, static=("horizon",))
