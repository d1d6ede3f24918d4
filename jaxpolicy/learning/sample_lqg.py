"""Learning a time-varying controller from rollouts alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxpolicy.control.expansion import traced_costs
from jaxpolicy.fitting.smooth.estimate import fit_exact
from jaxpolicy.foundations.checks import (
    as_array,
    cast,
    checked_limits,
    checked_scalar,
    require_rollouts_survive,
    require_shape,
    shape_error,
)
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.foundations.transforms.solver import one_by_one
from jaxpolicy.learning.experience import Batch, Objective
from jaxpolicy.learning.planning import Planner, Tether
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import Info, Status, describe, first_status

# The model is fitted to about this many recent rollouts, always including the best policy's.
_REMEMBERED = 20
_FORECAST_ROLLOUTS = 16
_LEAST_CAUTION, _MOST_CAUTION = 1 / 30, 1e3
# The price of leaving the best policy, as a share of the cost per step. It only settles directions
# that neither the cost nor the model's uncertainty cares about.
_LEAST_PRICE = 1e-5
# Each kept step halves the noise's variance, until it is this share of the first policy's, or its
# effect on the next state is only this many times the model's error.
_LEAST_EXPLORATION, _LEAST_EFFECT = 0.1, 25.0


class Learner(NamedTuple):
    """A pair of pure functions: `state = init(...)`, then `state, info = update(state, ...)`."""

    init: Callable[..., Any]
    update: Callable[..., Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LearnerState:
    """All that `sample_lqg` knows. Every field is arrays of a fixed shape.

    Attributes:
        policy: The policy to roll out next, with its exploration noise.
        best_policy: The best that has been rolled out. Of two that tie within noise, the newer.
        best_cost: Its measured cost, and `best_error` its standard error.
        predicted_cost: What the model expects `policy` to cost.
        caution: How dearly plans pay for the model's uncertainty.
        exploration: The noise's variance, as a share of `first_cov`.
        kl_price: The multiplier that kept the last step within `max_kl`.
        stepped: Whether `policy` is a new plan, rather than the best policy again.
        memory: Recent batches of rollouts. `best_slot` is the best policy's, and is not replaced.
    """

    policy: LinearGaussian
    best_policy: LinearGaussian
    best_cost: Float[Array, ""]
    best_error: Float[Array, ""]
    predicted_cost: Float[Array, ""]
    caution: Float[Array, ""]
    first_cov: Float[Array, "T m m"]
    exploration: Float[Array, ""]
    kl_price: Float[Array, ""]
    stepped: Bool[Array, ""]
    memory: Batch
    best_slot: Int[Array, ""]
    next_slot: Int[Array, ""]

    def __repr__(self) -> str:
        return f"LearnerState(best_cost={describe(self.best_cost)}, policy={self.policy})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LearnerInfo(Info):
    """How one update went. The state stays finite whatever the status.

    Attributes:
        cost: The mean cost of the rollouts given, and infinite if one blew up.
        kept: Whether their policy was as good as the best, within noise.
        predicted_cost: What the model expects of the next rollouts.
        kl: The next policy's divergence from the best one, on the model, summed over time.
    """

    cost: Float[Array, ""]
    kept: Bool[Array, ""]
    predicted_cost: Float[Array, ""]
    kl: Float[Array, ""]

    _advice: ClassVar = {
        Status.UNEXPLORED: (
            "the policy's cov is singular, so its rollouts cannot show what the actions do. "
            "Start from a policy with exploration noise."
        ),
        Status.MAX_ITERATIONS: (
            "no step could be planned, so the policy is the best so far. Check that the rollouts "
            "are finite, and that the cost has finite derivatives (a norm has none at 0)."
        ),
    }


def sample_lqg(
    cost: Callable[[Array, Array, Array], Array],
    final_cost: Callable[[Array], Array],
    *,
    limits: tuple[ArrayLike, ArrayLike] | None = None,
    max_kl: ArrayLike | None = None,
) -> Learner:
    """A learner that minimises E[Σₜ cost(xₜ, uₜ, t) + final_cost(x_T)] from rollouts alone.

        state = learner.init(policy, rollouts=5)                  # policy.K[T, m, n], with noise
        state, info = learner.update(state, states, actions)      # rollouts of state.policy

    `update` takes `states[N, T+1, n]`, the commanded `actions[N, T, m]`, and optionally
    `mask[N, T]`. It fits a smooth model to the recent rollouts and runs `ilqr` on it from the best
    policy so far, charging for the model's uncertainty by how well it last predicted.

    Args:
        limits: `(low[m], high[m])`. The caller clips the actions to them before the system does.
        max_kl: A cap on each step's divergence from the best policy so far, in nats over the
            horizon. With one, a step that turns out worse is followed by the best policy itself.
    """

    def update(
        state: LearnerState, states: ArrayLike, actions: ArrayLike, mask: ArrayLike | None = None
    ) -> tuple[LearnerState, LearnerInfo]:
        objective, batch = checked_update(state, (cost, final_cost, limits), states, actions, mask)
        cap = None if max_kl is None else checked_scalar("max_kl", max_kl, batch.states.dtype)
        return update_learner((objective, state, batch, cap, None))

    return Learner(first_state, update)


def first_state(policy: LinearGaussian, rollouts: int = 5) -> LearnerState:
    """The state before any rollout, for updates of `rollouts` rollouts each."""
    policy = policy.checked()
    if policy.K.ndim != 3:
        mend = "Its time axis sets the horizon. For a batch of learners, use vmap."
        raise shape_error("policy.K", policy.K.shape, "(T, m, n)", mend)
    if rollouts < 1:
        raise ValueError(f"`rollouts` must be at least 1, not {rollouts}.")
    (horizon, m, n), dtype = policy.K.shape, policy.K.dtype
    leading = (max(-(-_REMEMBERED // rollouts), 3), rollouts)
    memory = Batch(
        jnp.zeros((*leading, horizon + 1, n), dtype),
        jnp.zeros((*leading, horizon, m), dtype),
        jnp.zeros((*leading, horizon), bool),
    )
    # The largest float stands for "nothing measured yet", so that the state is always finite.
    zero, one, unknown = (jnp.full((), value, dtype) for value in (0, 1, jnp.finfo(dtype).max))
    slot = jnp.zeros((), jnp.int32)
    return LearnerState(
        policy,
        policy,
        unknown,
        zero,
        unknown,
        one,
        policy.cov,
        one,
        zero,
        jnp.bool(False),
        memory,
        slot,
        slot,
    )


def checked_update(
    state: LearnerState, task: tuple[Any, Any, Any], states: Any, actions: Any, mask: Any
) -> tuple[Objective, Batch]:
    """The traced (cost, final_cost, limits), and the rollouts in the shapes that `init` fixed."""
    *conditions, _, rollouts, horizon, m = state.memory.actions.shape
    n, dtype = state.memory.states.shape[-1], state.memory.states.dtype
    leading = (*conditions, rollouts)
    batch = Batch(
        cast(states, dtype),
        cast(actions, dtype),
        jnp.ones((*leading, horizon), bool) if mask is None else as_array(mask) != 0,
    )
    mend = f"init was given rollouts={rollouts} and {horizon} steps; states include the last."
    require_shape("states", batch.states, (*leading, horizon + 1, n), mend)
    require_shape("actions", batch.actions, (*leading, horizon, m), mend)
    require_shape("mask", batch.mask, (*leading, horizon), mend)
    require_rollouts_survive(states, actions, mask, dtype)
    x, u = (jax.ShapeDtypeStruct((size,), dtype) for size in (n, m))
    limits = checked_limits(task[2], horizon, m, dtype)
    return Objective(*traced_costs(*task[:2], x, u), limits), batch


def _repriced(state: LearnerState, objective: Objective) -> LearnerState:
    """The state with its record measured again, if the cost has changed since it was set."""
    best_batch = jax.tree.map(lambda leaf: leaf[state.best_slot], state.memory)
    cost, error = best_batch.measured_cost(objective)
    # Under one cost, the record is an average of ties with these very rollouts.
    changed = jnp.abs(cost - state.best_cost) > 16 * state.best_error + 2e-4 * jnp.abs(cost)
    changed &= (cost < jnp.inf) & (state.best_cost < jnp.finfo(cost.dtype).max)
    repriced = replace(state, best_cost=cost, best_error=error, predicted_cost=cost)
    return select(changed, repriced, state)


def _judged(
    state: LearnerState, objective: Objective, batch: Batch
) -> tuple[LearnerState, Array, Array]:
    """The state once it has taken in the rollouts, their cost, and whether the step is kept."""
    cost, error = batch.measured_cost(objective)
    # A batch whose cost scatters widely must not pass as a tie for that very reason.
    slack = 3 * jnp.hypot(state.best_error, jnp.minimum(error, 2 * state.best_error))
    slack += 1e-4 * jnp.abs(cost)
    kept = (cost < jnp.inf) & (cost - slack <= state.best_cost)
    measured_before = state.best_cost < jnp.finfo(cost.dtype).max
    promised = jnp.maximum(state.best_cost - state.predicted_cost, 0)
    delivered = (state.best_cost - cost + slack) / (promised + slack)
    # A step that promised and changed nothing beyond noise is no evidence that the model is good.
    idle = kept & (cost + slack >= state.best_cost) & (promised <= slack)
    factor = jnp.select([~kept, delivered > 0.5, delivered < 0.2], [3, 1 / 4, 3**0.5], 1)
    caution = state.caution * jnp.where(measured_before, factor, 1).astype(cost.dtype)
    caution = jnp.where(idle, jnp.maximum(state.caution, 1), caution)

    # Its rollouts replace their twins, or the model would forget all but one narrow tube. But a
    # model that offered no step needs its old rollouts flushed out.
    twin = idle & state.stepped
    slot, slots = jnp.where(twin, state.best_slot, state.next_slot), len(state.memory.mask)
    stored = batch.to_store(state.memory, failed=~kept)
    best_slot = jnp.where(kept | ~measured_before, slot, state.best_slot)
    # Averaging over ties keeps one lucky batch from setting a record that nothing can match.
    share = jnp.where(idle, 0.3, 1).astype(cost.dtype)
    best = state.best_cost, state.best_error
    best_cost, best_error = select(
        kept,
        tuple(
            (1 - share) * old + share * new for old, new in zip(best, (cost, error), strict=True)
        ),
        best,
    )
    following = (slot + 1 + ((slot + 1) % slots == best_slot)) % slots
    state = replace(
        state,
        best_policy=select(kept, state.policy, state.best_policy),
        best_cost=best_cost,
        best_error=best_error,
        caution=jnp.clip(caution, _LEAST_CAUTION, _MOST_CAUTION),
        memory=jax.tree.map(lambda old, new: old.at[slot].set(new), state.memory, stored),
        best_slot=best_slot,
        next_slot=jnp.where(twin, state.next_slot, following),
    )
    return state, cost, kept


def _update(
    inputs: tuple[Objective, LearnerState, Batch, Array | None, Tether | None],
) -> tuple[LearnerState, LearnerInfo]:
    objective, state, batch, max_kl, tether = inputs
    state, cost, kept = _judged(_repriced(state, objective), objective, batch)
    memory, best = state.memory, state.best_policy
    actions = objective.applied(memory.actions)
    model = fit_exact(memory.states[:, :, :-1], actions, memory.states[:, :, 1:], memory.mask)
    best_batch = jax.tree.map(lambda leaf: leaf[state.best_slot], memory)
    planner = Planner(objective, model, best_batch.starts(_FORECAST_ROLLOUTS))
    baseline, _ = planner.forecast(best, best)
    scale = jnp.abs(baseline) / len(best)

    exploration, price = state.exploration, _LEAST_PRICE * state.caution * scale
    if max_kl is None:  # under a cap, changing the noise would use up the step
        effect = planner.action_effect(
            best_batch.states[0, :-1], actions[state.best_slot, 0], state.first_cov
        )
        needed = jnp.clip(jnp.nan_to_num(_LEAST_EFFECT / effect, nan=1), _LEAST_EXPLORATION, 1)
        halved = kept & (memory.mask.any((1, 2)).sum() > 1)
        exploration = jnp.where(
            halved, jnp.maximum(exploration / 2, jnp.minimum(needed, exploration)), exploration
        )
    else:
        price = jnp.maximum(price, jnp.where(state.kl_price > 0, state.kl_price, scale))
    base = replace(best, cov=exploration * state.first_cov)
    policy, price = planner.improved(Tether(base, price), tether, state.caution, max_kl)
    forecast, kl = planner.forecast(policy, best)

    planned = all_finite((policy, forecast, baseline, price))
    measured = state.best_cost < jnp.finfo(cost.dtype).max
    retreat = ~planned | (forecast > baseline + state.best_error)
    retreat |= measured & ~kept & ((cost == jnp.inf) | (max_kl is not None))
    # The model's bias cancels in the difference between two forecasts.
    predicted = jnp.where(retreat | ~measured, 0, forecast - baseline) + state.best_cost
    state = replace(
        state,
        policy=select(retreat, best, policy),
        stepped=~retreat,
        predicted_cost=predicted,
        exploration=exploration,
        kl_price=jnp.where(retreat, state.kl_price, price),
    )
    explores = jnp.isfinite(replace(best, cov=state.first_cov).entropy()).all()
    status = first_status((~explores, Status.UNEXPLORED), (~planned, Status.MAX_ITERATIONS))
    return state, LearnerInfo(status, cost, kept, predicted, jnp.where(retreat, 0, kl))


update_learner = one_by_one("jaxpolicy_sample_lqg", _update)
