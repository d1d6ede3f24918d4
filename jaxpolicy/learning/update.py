"""One update of a learner: remember and judge, fit, explore, plan and choose."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpolicy.foundations.checks import is_traced
from jaxpolicy.foundations.transforms.solver import one_by_one
from jaxpolicy.learning.choosing import choose
from jaxpolicy.learning.exploring import exploration
from jaxpolicy.learning.forecasting import calibrated
from jaxpolicy.learning.judging import Verdict, judge
from jaxpolicy.learning.memory import Batch, Memory
from jaxpolicy.learning.models.protocol import Fitted, Model
from jaxpolicy.learning.objective import Objective
from jaxpolicy.learning.problem import Problem, Tether, problem_of
from jaxpolicy.learning.staging import branch
from jaxpolicy.learning.state import LearnerInfo, LearnerState
from jaxpolicy.vocabulary.gaussian import LinearGaussian

Planner = Callable[[Problem], LinearGaussian]
Result = tuple[LearnerState, LearnerInfo]
# The fallback is fitted once the first model's errors exceed this share of a typical change, and
# have longer tails than this. Gaussian errors are noise, on which it could only win by chance.
_ROUGH, _TAILS = 0.02, 1.33
# While the fallback leads, the first model is tried again once in this many updates. It must then
# be this many times better, since it may be measured on newer and narrower data.
_RETRIAL, _MARGIN = 5, 2


class Method(NamedTuple):
    """A model, and the planners that propose policies on it."""

    model: Model
    planners: tuple[Planner, ...]


class Inputs(NamedTuple):
    """The arguments of one update. `max_kl` may be infinite."""

    state: LearnerState
    objective: Objective
    batch: Batch
    max_kl: Array
    tether: Tether


def update(inputs: Inputs, methods: tuple[Method, ...], angles: tuple[int, ...]) -> Result:
    """The next state, and how the update went, by a method and any fallback."""
    return (_batched if is_traced(inputs) else _update)(inputs, methods=methods, angles=angles)


def _update(inputs: Inputs, methods: tuple[Method, ...], angles: tuple[int, ...]) -> Result:
    state, verdict = judge(inputs.state, inputs.objective, inputs.batch)
    memory = _clipped(state.memory, inputs.objective)

    def fitted(index: int, wanted: Array) -> tuple[Fitted | None, Any, Array]:
        """The fit, what it keeps for the next, and its error."""
        kept = state.models[index]
        fit = partial(methods[index].model.fit, kept, memory, state.rollouts, angles)
        # A traced branch must return arrays, even if they are never used.
        blank = (lambda: _blank(jax.eval_shape(fit)[0])) if is_traced(wanted) else lambda: None
        found, kept = branch(wanted, fit, lambda: (blank(), kept))
        return found, kept, _relative_error(found and found.error, memory)

    def planned(index: int, fit: Any, state: LearnerState) -> Result:
        state, problem = _explored(inputs._replace(state=state), fit, verdict, angles)
        problem = calibrated(problem)
        proposals = [planner(problem) for planner in methods[index].planners]
        return choose(state, problem, verdict, proposals)

    if len(methods) == 1:
        fit, kept = methods[0].model.fit(state.models[0], memory, state.rollouts, angles)
        return planned(0, fit, replace(state, models=(kept,), rough=fit.rough))
    usual, kept, error = fitted(0, ~state.rough | (state.updates % _RETRIAL == 0))
    misfit = (error > _ROUGH) & (usual is not None and ~(usual.tails < _TAILS))
    other, other_kept, other_error = fitted(1, state.rough | misfit)
    rough = state.rough & ~(_MARGIN * error < other_error) | (other_error < error)
    state = replace(state, models=(kept, other_kept), rough=rough)
    return branch(rough, lambda: planned(1, other, state), lambda: planned(0, usual, state))


_batched = one_by_one("jaxpolicy_sample_lqg", _update, static=("methods", "angles"))


def _blank(like: Fitted) -> Fitted:
    zeros = jax.tree.map(jnp.zeros_like, like)
    return zeros._replace(error=zeros.error + jnp.inf)


@jax.jit
def _clipped(memory: Memory, objective: Objective) -> Memory:
    actions = objective.applied(memory.rollouts.actions)
    return memory._replace(rollouts=memory.rollouts._replace(actions=actions))


@jax.jit
def _relative_error(error: Array | None, memory: Memory) -> Array:
    """The mean over the coordinates of a model's error, in units of a typical change."""
    change = memory.rollouts.typical_change()
    shares = (jnp.inf if error is None else error) / change
    return jnp.nan_to_num(shares.mean(where=change > 0), nan=jnp.inf, posinf=jnp.inf)


@partial(jax.jit, static_argnames="angles")
def _explored(
    inputs: Inputs, fit: Fitted, verdict: Verdict, angles: tuple[int, ...]
) -> tuple[LearnerState, Problem]:
    """The state with the next policy's noise, and the problem for the planners."""
    state = inputs.state
    problem = problem_of(state, inputs.objective, fit, inputs.tether, inputs.max_kl, angles)
    share = exploration(state, problem, verdict)
    base = replace(problem.base, cov=share * state.first_cov)
    return replace(state, exploration=share), problem._replace(base=base)
