"""Checking what callers give a learner, and its first state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpolicy.control.expansion import traced_costs
from jaxpolicy.foundations.checks import (
    as_array,
    cast,
    checked_angles,
    checked_limits,
    checked_scalar,
    is_traced,
    require_rollouts_survive,
    require_shape,
    require_type,
    shape_error,
)
from jaxpolicy.learning.memory import Batch, Memory
from jaxpolicy.learning.models.protocol import Model
from jaxpolicy.learning.objective import Formula, Objective
from jaxpolicy.learning.problem import Tether
from jaxpolicy.learning.state import LearnerState
from jaxpolicy.learning.update import Inputs, Method, Planner
from jaxpolicy.vocabulary.gaussian import LinearGaussian

_MEMORY = 100


def checked_methods(
    model: Model, planners: Sequence[Planner], fallback: tuple[Model, Sequence[Planner]] | None
) -> tuple[Method, ...]:
    """The caller's parts, in a form that can be hashed."""
    pairs = [(model, planners)] + ([] if fallback is None else [fallback])
    for model, planners in pairs:
        require_type("model", model, Model)
        if not isinstance(planners, Sequence) or not planners:
            raise ValueError("Each model needs a list of at least one planner.")
    return tuple(Method(model, tuple(planners)) for model, planners in pairs)


class Settings(NamedTuple):
    """The arguments that `sample_lqg` and `guided_search` share."""

    cost: Any
    final_cost: Any
    limits: Any
    angles: Any
    max_kl: Any
    methods: tuple[Method, ...]

    def first_state(
        self, policy: LinearGaussian, rollouts: int, memory: int | None
    ) -> LearnerState:
        """The state before any rollout."""
        policy = policy.checked()
        if policy.K.ndim != 3:
            mend = "Its time axis sets the horizon. For a batch of learners, use vmap."
            raise shape_error("policy.K", policy.K.shape, "(T, m, n)", mend)
        if rollouts < 1:
            raise ValueError(f"`rollouts` must be at least 1, not {rollouts}.")
        memory = max(_MEMORY, 4 * rollouts) if memory is None else memory
        if memory < 3 * rollouts:
            raise ValueError(f"`memory` must hold three batches, so {3 * rollouts}, not {memory}.")
        (horizon, m, n), dtype = policy.K.shape, policy.K.dtype
        zero, no, angles = jnp.zeros((), dtype), jnp.bool(False), checked_angles(self.angles, n)
        return LearnerState(
            policy=policy,
            best_policy=policy,
            best_cost=zero + jnp.finfo(dtype).max,
            base_policy=policy,
            borrowed=no,
            progress=zero,
            promise=zero,
            proposer=jnp.int32(-1),
            caution=zero + 1,
            first_cov=policy.cov,
            exploration=zero + 1,
            memory=Memory.empty(memory, horizon, n, m, dtype),
            models=tuple(method.model.init(n, m, angles, dtype) for method in self.methods),
            rough=no,
            updates=jnp.int32(0),
            rollouts=rollouts,
        )

    def inputs(
        self, state: LearnerState, states: Any, actions: Any, mask: Any, costs: Any
    ) -> tuple[Inputs, tuple[int, ...]]:
        """The arguments of an update without a tether, and the angles."""
        require_type("state", state, LearnerState)
        if len(state.models) != len(self.methods):
            raise ValueError("`state` is of a learner with other models.")
        dtype, n = state.policy.K.dtype, state.policy.K.shape[-1]
        cap = checked_scalar("max_kl", jnp.inf if self.max_kl is None else self.max_kl, dtype)
        if not (is_traced(cap) or cap > 0):
            raise ValueError(f"`max_kl` must be positive, not {cap}.")
        objective, batch = (
            self._objective(state, costs),
            _batch(state, states, actions, mask, costs),
        )
        slack = Tether(state.base_policy, jnp.zeros_like(state.first_cov))
        return Inputs(state, objective, batch, cap, slack), checked_angles(self.angles, n)

    def _objective(self, state: LearnerState, costs: Any) -> Objective:
        (horizon, m, n), dtype = state.policy.K.shape[-3:], state.policy.K.dtype
        limits = checked_limits(self.limits, horizon, m, dtype)
        if (self.cost is None and self.final_cost is None) != (costs is not None):
            raise ValueError(
                "Either give the learner a `cost`, or give each update its measured `costs`."
            )
        if costs is not None:
            return Objective(None, limits)
        x, u = (jax.ShapeDtypeStruct((size,), dtype) for size in (n, m))
        stage = (lambda x, u, t: 0 * u[0]) if self.cost is None else self.cost
        final = (lambda x: 0 * x[0]) if self.final_cost is None else self.final_cost
        return Objective(Formula(*traced_costs(stage, final, x, u)), limits)


def _batch(state: LearnerState, states: Any, actions: Any, mask: Any, costs: Any) -> Batch:
    """The rollouts, with absent ones added up to the number that `init` was given."""
    (*conditions, horizon, m, n), dtype = state.policy.K.shape, state.policy.K.dtype
    x, u, axis = cast(states, dtype), cast(actions, dtype), len(conditions)
    room = state.memory.age.shape[-1] - 2 * state.rollouts
    count = x.shape[axis] if x.ndim == axis + 3 else state.rollouts
    steps = (*conditions, count, horizon)
    happened = jnp.ones(steps, bool) if mask is None else as_array(mask) != 0
    parts = x, u, happened, jnp.zeros(steps, dtype) if costs is None else cast(costs, dtype)
    mend = f"init was given {horizon} steps; states include the last."
    shapes = (*steps[:-1], horizon + 1, n), (*steps, m), steps, steps
    for name, array, shape in zip(Batch._fields, parts, shapes, strict=False):
        require_shape(name, array, shape, mend)
    if count > room:
        raise ValueError(
            f"An update has room for {room} rollouts, not {count}. Give init a larger `memory`."
        )
    require_rollouts_survive(states, actions, mask, dtype)
    batch = Batch(*parts, ended=happened.any(-1) & ~happened[..., -1])
    padding = [(0, 0)] * axis + [(0, max(state.rollouts - count, 0))]
    return jax.tree.map(lambda a: jnp.pad(a, padding + [(0, 0)] * (a.ndim - axis - 1)), batch)
