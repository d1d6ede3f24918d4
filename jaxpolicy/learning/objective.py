"""What a learner minimises, and what rollouts cost by it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxpolicy.control.expansion import stage_costs
from jaxpolicy.foundations.masks import held
from jaxpolicy.foundations.transforms.tracing import Traced
from jaxpolicy.learning.memory import Batch


class Formula(NamedTuple):
    """The caller's costs."""

    stage: Traced
    final: Traced


class Objective(NamedTuple):
    """A formula, or else the measured costs. Dynamics and costs both see the clipped action."""

    formula: Formula | None
    limits: tuple[Float[Array, "T m"], Float[Array, "T m"]] | None

    def applied(self, actions: Float[Array, "... T m"]) -> Array:
        """The commanded actions, clipped."""
        return actions if self.limits is None else jnp.clip(actions, *self.limits)

    def step_costs(self, batch: Batch) -> Float[Array, "N T+1"]:
        """The cost of each step and of the last state.

        After an early end, a rollout earns nothing further. It pays on as if it had stayed where it
        ended, so that stopping is no way to save cost.
        """
        latest = held(batch.mask, 1)
        if self.formula is None:
            costs = jnp.take_along_axis(batch.costs, held(batch.ordinary, 1), 1)
            costs = jnp.pad(jnp.where(batch.mask, batch.costs, costs), ((0, 0), (0, 1)))
        else:
            visited = jnp.hstack([latest[:, :1], latest + 1])
            states = jnp.take_along_axis(batch.states, visited[..., None], 1)
            actions = self.applied(jnp.take_along_axis(batch.actions, latest[..., None], 1))
            formula = self.formula
            costs = jax.vmap(lambda x, u: stage_costs(*formula, x, u))(states, actions)
        over = jnp.cumsum(batch.ends, axis=1) > 0
        return jnp.where(jnp.pad(over, ((0, 0), (1, 0))), costs.clip(0), costs)

    def measured(self, batch: Batch) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The mean cost and its standard error. It is infinite if a rollout blew up or none ran."""
        totals, ran = self.step_costs(batch).sum(-1), batch.mask.any(1)
        mean = totals.mean(where=ran)
        error = totals.std(where=ran) / jnp.sqrt((ran.sum() - 1).clip(1).astype(mean.dtype))
        sound = jnp.isfinite(mean + error) & (batch.finite | ~batch.mask).all()
        return jnp.where(sound, mean, jnp.inf), jnp.where(sound, error, 0)
