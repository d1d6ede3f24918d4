"""Which of the planners' proposals is tried next."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.learning.forecasting import forecast
from jaxpolicy.learning.judging import Verdict
from jaxpolicy.learning.problem import Problem
from jaxpolicy.learning.staging import branch, each, loop, stacked
from jaxpolicy.learning.state import LearnerInfo, LearnerState
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import Status, first_status

# Under a cap, a step is shortened up to this many times, each time aiming at this share of the cap.
_SHORTENINGS, _AIM = 5, 0.9
# Of two plans that nearly tie, one near the base is safer. So a plan that is over a nat away for
# each action, under the first noise, is charged this share of the progress so far.
_NOVELTY = 0.01


def choose(
    state: LearnerState, problem: Problem, verdict: Verdict, proposals: list[LinearGaussian]
) -> tuple[LearnerState, LearnerInfo]:
    """Take the proposal that costs least on the model, or else the base again."""
    policies = stacked([problem.base, *proposals])
    policies, costs, kls = each(lambda policy: _within_cap(problem, policy), policies)
    return _chosen(state, problem, verdict, policies, costs, kls)


def _within_cap(problem: Problem, policy: LinearGaussian) -> tuple[LinearGaussian, Array, Array]:
    """The step from the base, shortened to `max_kl`, with its forecast cost and divergence."""

    def attempt(_: Array, last: tuple) -> tuple:
        def again() -> tuple:
            trial = _shortened(problem, last[0], last[2])
            return trial, *forecast(problem, trial)

        return branch(~(last[2] <= problem.max_kl), again, lambda: last)

    unknown = jnp.full_like(problem.max_kl, jnp.nan)
    return loop(1 + _SHORTENINGS, attempt, (policy, unknown, unknown))


@jax.jit
def _shortened(problem: Problem, policy: LinearGaussian, kl: Array) -> LinearGaussian:
    share = jnp.sqrt(_AIM * problem.max_kl / kl).clip(0.1)
    shorter = jax.tree.map(lambda old, new: old + share * (new - old), problem.base, policy)
    return select(kl > problem.max_kl, shorter, policy)


@jax.jit
def _chosen(
    state: LearnerState,
    problem: Problem,
    verdict: Verdict,
    policies: LinearGaussian,
    costs: Array,
    kls: Array,
) -> tuple[LearnerState, LearnerInfo]:
    usable = (jax.vmap(all_finite)(policies) & jnp.isfinite(costs) & ~(kls > problem.max_kl))[1:]
    # The model's bias cancels in the difference between two forecasts, unless the base diverges.
    baseline = jnp.fmin(costs[0], verdict.base_cost + len(problem.base) * problem.scale)
    promises = baseline - costs[1:]
    far = kls[1:] * state.exploration > problem.base.k.size
    scores = promises - far * _NOVELTY * problem.progress
    index = jnp.argmax(jnp.where(usable, scores, -jnp.inf))

    blown = verdict.own & (verdict.cost == jnp.inf)
    # A rough model's forecasts are too poor to turn a step down.
    hopeless = (promises[index] < -verdict.base_error) & ~state.rough
    retreat = ~usable.any() | blown | hopeless | (problem.capped & verdict.own & ~verdict.kept)
    base = select(all_finite(problem.base), problem.base, state.base_policy)
    proposal = jax.tree.map(lambda leaf: leaf[1 + index], policies)
    promise, kl = select(~retreat, (promises[index], kls[1 + index]), 0)
    state = replace(
        state,
        policy=select(retreat, select(blown, state.best_policy, base), proposal),
        base_policy=select(state.borrowed, base, state.base_policy),
        promise=promise.clip(0),
        proposer=jnp.where(retreat, -1, index).astype(jnp.int32),
        updates=state.updates + 1,
    )
    explores = jnp.isfinite(replace(state.policy, cov=state.first_cov).entropy()).all()
    status = first_status(
        (~verdict.stored, Status.INVALID_INPUT),
        (~explores, Status.UNEXPLORED),
        (problem.fitted.hidden.found, Status.HIDDEN_STATE),
        (~usable.any(), Status.MAX_ITERATIONS),
    )
    predicted, hidden = verdict.base_cost - promise, problem.fitted.hidden
    return state, LearnerInfo(
        status, verdict.cost, verdict.own, verdict.kept, predicted, kl, hidden
    )
