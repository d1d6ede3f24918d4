"""One update of a learner: remember and judge, fit, explore, plan and choose.

Each stage is compiled on its own. So a plain call compiles only the stages that it reaches, and
learners of one size share them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.fitting.smooth.summaries import centred, mean
from jaxpolicy.foundations.checks import is_traced
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.foundations.transforms.solver import one_by_one
from jaxpolicy.learning.exploring import exploration
from jaxpolicy.learning.judging import Verdict, judge
from jaxpolicy.learning.memory import Batch, Memory
from jaxpolicy.learning.models.protocol import Fitted, Model
from jaxpolicy.learning.objective import Objective
from jaxpolicy.learning.problem import Problem, Tether, forecast, problem_of
from jaxpolicy.learning.state import LearnerInfo, LearnerState
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import Status, first_status

Planner = Callable[[Problem], LinearGaussian]
# The fallback is fitted once the first model's errors exceed this share of a typical change.
_ROUGH = 0.02
# While the fallback is the better, the first model is tried again once in this many updates.
_RETRIAL = 5


class Method(NamedTuple):
    """A model, and the planners that propose policies on it."""

    model: Model
    planners: tuple[Planner, ...]


class Inputs(NamedTuple):
    """The arguments of one update."""

    state: LearnerState
    objective: Objective
    batch: Batch
    max_kl: Array | None
    tether: Tether | None


def update(inputs: Inputs, methods: tuple[Method, ...], angles: tuple[int, ...]) -> tuple[LearnerState, LearnerInfo]:
    """The next state, and how the update went."""
    run = _batched if any(map(is_traced, jax.tree.leaves(inputs))) else _update
    return run(inputs, methods=methods, angles=angles)


def _update(inputs: Inputs, methods: tuple[Method, ...], angles: tuple[int, ...]) -> tuple[LearnerState, LearnerInfo]:
    state, verdict = judge(inputs.state, inputs.objective, inputs.batch)
    memory = _clipped(state.memory, inputs.objective)

    def fitted(index: int, wanted: Array) -> tuple[Fitted, Any]:
        fit = partial(methods[index].model.fit, state.models[index], memory, state.rollouts, angles)
        return _branch(wanted, fit, lambda: (_unfitted(jax.eval_shape(fit)[0]), state.models[index]))

    def planned(index: int, fit: Fitted, state: LearnerState) -> tuple[LearnerState, LearnerInfo]:
        state, problem = _explored(state, inputs, fit, verdict, angles)
        policies = [planner(problem) for planner in methods[index].planners]
        forecasts = [forecast(problem, policy) for policy in [problem.base, *policies]]
        if DEBUG: print([round(float(f[0]),1) for f in forecasts], end=" ")
        first = sum(len(method.planners) for method in methods[:index])
        return _chosen(state, problem, verdict, policies, forecasts, first)

    if len(methods) == 1:
        fit, kept = fitted(0, jnp.bool(True))
        return planned(0, fit, replace(state, models=(kept,), rough=fit.rough))
    usual, kept = fitted(0, ~state.rough | (state.updates % _RETRIAL == 0))
    error = _relative_error(usual.error, memory)
    other, other_kept = fitted(1, error > _ROUGH)
    rough = _relative_error(other.error, memory) < error
    if DEBUG: print("   err", error, _relative_error(other.error, memory), end=" ")
    state = replace(state, models=(kept, other_kept), rough=rough)
    return _branch(rough, lambda: planned(1, other, state), lambda: planned(0, usual, state))


DEBUG: Any = False
_batched = one_by_one("jaxpolicy_sample_lqg", _update, static=("methods", "angles"))


def _branch(condition: Array, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if is_traced(condition):
        return lax.cond(condition, chosen, otherwise)
    return chosen() if condition else otherwise()


def _unfitted(like: Fitted) -> Fitted:
    blank = jax.tree.map(jnp.zeros_like, like)
    return blank._replace(error=blank.error + jnp.inf)


@jax.jit
def _clipped(memory: Memory, objective: Objective) -> Memory:
    return memory._replace(rollouts=memory.rollouts._replace(actions=objective.applied(memory.rollouts.actions)))


@jax.jit
def _relative_error(error: Array, memory: Memory) -> Array:
    """The mean over the coordinates of a model's error, in units of a typical change."""
    states, _, mask, _ = memory.rollouts
    change = mean(jnp.abs(centred(jnp.diff(states, axis=1), mask)), mask)
    return jnp.nan_to_num(jnp.mean(error / change, where=change > 0), nan=jnp.inf, posinf=jnp.inf)


@partial(jax.jit, static_argnames="angles")
def _explored(state: LearnerState, inputs: Inputs, fit: Fitted, verdict: Verdict, angles: tuple[int, ...]) -> tuple[LearnerState, Problem]:
    problem = problem_of(state, inputs.objective, fit, inputs.tether, inputs.max_kl, angles)
    if inputs.max_kl is not None:  # under a cap, changing the noise would use up the step
        return state, problem
    state = replace(state, exploration=exploration(state, problem, verdict.kept & verdict.own))
    return state, problem._replace(base=replace(problem.base, cov=state.exploration * state.first_cov))


@partial(jax.jit, static_argnames="first")
def _chosen(state: LearnerState, problem: Problem, verdict: Verdict, policies: list[LinearGaussian], forecasts: list[tuple[Array, Array]], first: int) -> tuple[LearnerState, LearnerInfo]:
    """Take the proposal whose promise, times its planner's trust, is the greatest."""
    (baseline, *costs), (_, *kls) = zip(*forecasts, strict=True)
    costs, finite = jnp.stack(costs), jnp.stack([all_finite(policy) for policy in policies])

    finite &= jnp.isfinite(costs)
    # The model's bias cancels in the difference between two forecasts, unless the base diverges.
    promises = jnp.fmin(baseline, verdict.base_cost + len(problem.base) * problem.scale) - costs
    scores = jnp.where(promises > 0, state.trust[first : first + len(policies)], 1) * promises
    index = jnp.argmax(jnp.where(finite, scores, -jnp.inf))
    policy = jax.tree.map(lambda *leaves: jnp.stack(leaves)[index], *policies)
    blown = verdict.own & (verdict.cost == jnp.inf)
    retreat = ~finite.any() | blown | ((promises[index] < -verdict.base_error) & ~state.rough)
    base = select(all_finite(problem.base), problem.base, state.base_policy)
    promise = jnp.where(retreat, 0, promises[index])
    state = replace(
        state,
        policy=select(retreat, select(blown, state.best_policy, base), policy),
        promise=promise.clip(0),
        proposer=jnp.where(retreat, -1, first + index).astype(jnp.int32),
        updates=state.updates + 1,
    )
    explores = jnp.isfinite(replace(state.policy, cov=state.first_cov).entropy()).all()
    status = first_status(
        (~verdict.stored, Status.INVALID_INPUT),
        (~explores, Status.UNEXPLORED),
        (problem.fitted.hidden.found, Status.HIDDEN_STATE),
        (~finite.any(), Status.MAX_ITERATIONS),
    )
    kl = jnp.where(retreat, 0, jnp.stack(kls)[index])
    return state, LearnerInfo(status, verdict.cost, verdict.own, verdict.kept, verdict.base_cost - promise, kl, problem.fitted.hidden)
