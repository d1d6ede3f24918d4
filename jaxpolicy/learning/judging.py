"""What a batch of rollouts says of the policy that was tried, and of the plan behind it."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxpolicy.foundations.numerics.factorisations import eliminate
from jaxpolicy.foundations.numerics.products import epsilon, matvec
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.learning.memory import Batch
from jaxpolicy.learning.objective import Objective
from jaxpolicy.learning.state import LearnerState
from jaxpolicy.vocabulary.gaussian import LinearGaussian

# Costs tie within this many standard errors.
_TIE = 3
# On rough dynamics, plans go on from a policy that gives up this share of the progress so far. Its
# rollouts show where the model was wrong, which the best policy's cannot.
_PATIENCE = 0.25
# There, caution falls unless a step gains this share of the progress, and rises if it loses twice
# as much.
_MARKED = 0.05
# Caution falls after a step that keeps over the first share of its promise, and rises after one
# that keeps under the second, as a trust region's radius does the other way.
_GOOD, _POOR = 0.5, 0.2
_LEAST_CAUTION, _IDLE_CAUTION, _MOST_CAUTION = 1 / 30, 10, 1e3
# A policy's own noise passes the tests of size and of whiteness at this many standard errors.
_OWN = 6


class Verdict(NamedTuple):
    """A batch's mean cost, whether it is the policy's own, and whether it is the new base."""

    cost: Float[Array, ""]
    base_cost: Float[Array, ""]
    base_error: Float[Array, ""]
    own: Bool[Array, ""]
    kept: Bool[Array, ""]
    stored: Bool[Array, ""]  # whether any of it was worth remembering


def is_own(policy: LinearGaussian, batch: Batch, objective: Objective) -> Bool[Array, ""]:
    """Whether the actions differ from the policy's mean by white noise, no larger than its own."""
    used = (batch.mask & batch.finite)[..., None]
    if objective.limits is not None:  # a caller may log the clipped action
        used &= (
            (batch.actions != objective.limits[0]) & (batch.actions != objective.limits[1])
        ).all(-1, keepdims=True)
    noise = jnp.where(used, batch.actions - policy.mean(batch.states[:, :-1]), 0)
    z = matvec(eliminate(policy.cov).whitener, noise)
    count = (used.sum() * z.shape[-1]).clip(1).astype(z.dtype)
    size, lagged = (z * z).sum() / count, z[:, 1:] * z[:, :-1]
    white = lagged.sum() <= _OWN * jnp.sqrt((lagged**2).sum())
    # The mean action alone leaves only rounding, which need not be white.
    return (size <= 2 + _OWN * jnp.sqrt(2 / count)) & (white | (size < 1e-3))


@jax.jit
def judge(state: LearnerState, objective: Objective, batch: Batch) -> tuple[LearnerState, Verdict]:
    """Remember the rollouts, and update the best policy, the base and the caution."""
    memory, own = state.memory, is_own(state.policy, batch, objective)
    # Pricing the records afresh lets the cost change between updates.
    best, base = (memory.flagged(flags, state.rollouts) for flags in (memory.best, memory.base))
    (best_cost, best_error), (base_cost, base_error) = map(objective.measured, (best, base))
    cost, error = objective.measured(batch)
    sound, started = cost < jnp.inf, base_cost < jnp.inf

    # A batch whose cost scatters widely must not pass as a tie for that very reason.
    slack = _TIE * jnp.hypot(base_error, jnp.minimum(error, 2 * base_error))
    slack += 8 * epsilon(cost) * jnp.abs(cost)
    record = jnp.minimum(best_cost, base_cost)
    progress = state.progress
    patience = jnp.where(state.rough, _PATIENCE * progress, 0)
    # Another policy's rollouts become the base only if they cost less.
    kept = sound & (cost <= record + own * jnp.maximum(slack, patience))
    better = own & sound & (cost < best_cost)
    factor = _caution_factor(state, base_cost - cost, slack, progress, kept)
    caution = state.caution * jnp.where(own & started, factor, 1).astype(cost.dtype)

    memory, new = memory.remember(batch, failed=own & ~kept & ~better)
    state = replace(
        state,
        best_policy=select(better, state.policy, state.best_policy),
        best_cost=jnp.where(better, cost, best_cost).clip(max=jnp.finfo(cost.dtype).max),
        base_policy=select(kept & own, state.policy, state.base_policy),
        borrowed=jnp.where(kept, ~own, state.borrowed),
        # Summed from gains, it stays right if a constant joins the cost.
        progress=progress + jnp.where(started & sound, (record - cost).clip(0), 0),
        caution=caution.clip(_LEAST_CAUTION, _MOST_CAUTION),
        memory=memory._replace(
            best=jnp.where(better, new, memory.best), base=jnp.where(kept, new, memory.base)
        ),
    )
    base_cost, base_error = select(kept, (cost, error), (base_cost, base_error))
    return state, Verdict(cost, base_cost, base_error, own, kept, new.any())


def _caution_factor(
    state: LearnerState, gain: Array, slack: Array, progress: Array, kept: Array
) -> Array:
    """What the last step, which cost `gain` less than its base, says of the caution."""
    delivered = (gain + slack) / (state.promise + slack)
    smooth = jnp.select([~kept, delivered > _GOOD, delivered < _POOR], [3, 1 / 4, 3**0.5], 1)
    # A rough model keeps none of its promises, so only the gain counts.
    marked = _MARKED * progress
    rough = jnp.select([gain > marked, gain < -jnp.maximum(2 * marked, slack)], [1, 2], 0.5)
    # If no plan was worth trying, shorter ones may be.
    idle = jnp.where(state.caution < _IDLE_CAUTION, 3, 1)
    return jnp.select([state.proposer < 0, state.rough], [idle, rough], smooth)
