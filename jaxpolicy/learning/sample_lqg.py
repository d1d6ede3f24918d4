"""Learning a time-varying controller from rollouts alone."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxpolicy.control.expansion import traced_costs
from jaxpolicy.foundations.checks import (
    as_array,
    cast,
    checked_angles,
    checked_limits,
    checked_scalar,
    require_rollouts_survive,
    require_shape,
    shape_error,
)
from jaxpolicy.learning.memory import Batch, Memory
from jaxpolicy.learning.models.network import network_model
from jaxpolicy.learning.models.protocol import Model
from jaxpolicy.learning.models.smooth import smooth_model
from jaxpolicy.learning.objective import Formula, Objective
from jaxpolicy.learning.planners.gradient import fading_gradient, policy_gradient
from jaxpolicy.learning.planners.holding import hold_start
from jaxpolicy.learning.planners.local import local_step
from jaxpolicy.learning.planners.search import global_search
from jaxpolicy.learning.planners.trajectory import trajectory_step
from jaxpolicy.learning.state import Learner, LearnerInfo, LearnerState
from jaxpolicy.learning.update import Inputs, Method, Planner, update
from jaxpolicy.vocabulary.gaussian import LinearGaussian

PLANNERS = local_step, trajectory_step, global_search, hold_start
FALLBACK = Method(network_model, (policy_gradient, fading_gradient, hold_start))
MEMORY = 100


def sample_lqg(
    cost: Callable[[Array, Array, Array], Array] | None = None,
    final_cost: Callable[[Array], Array] | None = None,
    *,
    limits: tuple[ArrayLike, ArrayLike] | None = None,
    angles: Any = (),
    max_kl: ArrayLike | None = None,
    model: Model = smooth_model,
    planners: Sequence[Planner] = PLANNERS,
    fallback: tuple[Model, Sequence[Planner]] | None = FALLBACK,
) -> Learner:
    """A learner that minimises E[Σₜ cost(xₜ, uₜ, t) + final_cost(x_T)] from rollouts alone."""
    methods = methods_of(model, planners, fallback)

    def init(policy: LinearGaussian, rollouts: int = 5, memory: int | None = None) -> LearnerState:
        return first_state(policy, rollouts, memory, methods, angles)

    def step(state: LearnerState, states: ArrayLike, actions: ArrayLike, mask: ArrayLike | None = None, costs: ArrayLike | None = None) -> tuple[LearnerState, LearnerInfo]:
        objective = checked_objective(state, cost, final_cost, limits, costs)
        batch = checked_batch(state, states, actions, mask, costs)
        cap = None if max_kl is None else checked_scalar("max_kl", max_kl, batch.states.dtype)
        return update(Inputs(state, objective, batch, cap, None), methods, checked_angles(angles, batch.states.shape[-1]))

    return Learner(init, step)


def methods_of(model: Model, planners: Sequence[Planner], fallback: tuple[Model, Sequence[Planner]] | None) -> tuple[Method, ...]:
    """The caller's parts, in a form that can be hashed."""
    pairs = [(model, planners)] + ([] if fallback is None else [fallback])
    if not all(planners for _, planners in pairs):
        raise ValueError("Each model needs at least one planner.")
    return tuple(Method(model, tuple(planners)) for model, planners in pairs)


def first_state(policy: LinearGaussian, rollouts: int, memory: int | None, methods: tuple[Method, ...], angles: Any) -> LearnerState:
    """The state before any rollout."""
    policy = policy.checked()
    if policy.K.ndim != 3:
        mend = "Its time axis sets the horizon. For a batch of learners, use vmap."
        raise shape_error("policy.K", policy.K.shape, "(T, m, n)", mend)
    if rollouts < 1:
        raise ValueError(f"`rollouts` must be at least 1, not {rollouts}.")
    memory = max(MEMORY, 4 * rollouts) if memory is None else memory
    if memory < 3 * rollouts:
        raise ValueError(f"`memory` must hold three batches, so {3 * rollouts} rollouts, not {memory}.")
    (horizon, m, n), dtype = policy.K.shape, policy.K.dtype
    zero, no, angles = jnp.zeros((), dtype), jnp.bool(False), checked_angles(angles, n)
    return LearnerState(
        policy=policy,
        best_policy=policy,
        best_cost=zero + jnp.finfo(dtype).max,
        base_policy=policy,
        borrowed=no,
        first_cost=zero,
        promise=zero,
        proposer=jnp.int32(-1),
        trust=jnp.ones(sum(len(method.planners) for method in methods), dtype),
        caution=zero + 1,
        first_cov=policy.cov,
        exploration=zero + 1,
        kl_price=zero,
        memory=Memory.empty(memory, horizon, n, m, dtype),
        models=tuple(method.model.init(n, m, angles, dtype) for method in methods),
        rough=no,
        updates=jnp.int32(0),
        rollouts=rollouts,
    )


def checked_objective(state: LearnerState, cost: Any, final_cost: Any, limits: Any, costs: Any) -> Objective:
    """The traced formula, or none if the costs are measured, and the limits."""
    (horizon, m, n), dtype = state.policy.K.shape[-3:], state.policy.K.dtype
    limits = checked_limits(limits, horizon, m, dtype)
    if (cost is None and final_cost is None) != (costs is not None):
        raise ValueError("Give the learner a `cost`, or give each update its measured `costs`, but not both.")
    if costs is not None:
        return Objective(None, limits)
    x, u = (jax.ShapeDtypeStruct((size,), dtype) for size in (n, m))
    formula = cost or (lambda x, u, t: 0.0), final_cost or (lambda x: 0.0)
    return Objective(Formula(*traced_costs(*formula, x, u)), limits)


def checked_batch(state: LearnerState, states: Any, actions: Any, mask: Any, costs: Any) -> Batch:
    """The rollouts, with absent ones added up to the number that `init` was given."""
    (*conditions, horizon, m, n), dtype = state.policy.K.shape, state.policy.K.dtype
    x, u, axis = cast(states, dtype), cast(actions, dtype), len(conditions)
    room = state.memory.age.shape[-1] - 2 * state.rollouts
    count = x.shape[axis] if x.ndim == axis + 3 else state.rollouts
    steps = (*conditions, count, horizon)
    batch = Batch(x, u, jnp.ones(steps, bool) if mask is None else as_array(mask) != 0, jnp.zeros(steps, dtype) if costs is None else cast(costs, dtype))
    mend = f"init was given {horizon} steps; states include the last."
    shapes = (*steps[:-1], horizon + 1, n), (*steps, m), steps, steps
    for name, array, shape in zip(Batch._fields, batch, shapes, strict=True):
        require_shape(name, array, shape, mend)
    if count > room:
        raise ValueError(f"An update has room for {room} rollouts, not {count}. Give init a larger `memory`.")
    require_rollouts_survive(states, actions, mask, dtype)
    padding = [(0, 0)] * axis + [(0, max(state.rollouts - count, 0))]
    return jax.tree.map(lambda a: jnp.pad(a, padding + [(0, 0)] * (a.ndim - axis - 1)), batch)
