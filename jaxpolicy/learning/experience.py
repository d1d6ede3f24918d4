"""The rollouts that a learner remembers, and what they cost."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxpolicy.control.expansion import stage_costs
from jaxpolicy.foundations.masks import held, touched
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.foundations.transforms.tracing import Traced

# How far beyond the states seen so far, in ranges, a failed rollout is still worth modelling.
_WORTH_MODELLING = 2


class Objective(NamedTuple):
    """What a learner minimises. Both the dynamics and the cost see the clipped action."""

    cost: Traced
    final_cost: Traced
    limits: tuple[Float[Array, "T m"], Float[Array, "T m"]] | None

    def applied(self, actions: Array) -> Array:
        """The commanded actions, clipped."""
        return actions if self.limits is None else jnp.clip(actions, *self.limits)

    def totals(self, states: Float[Array, "N T+1 n"], actions: Float[Array, "N T m"]) -> Array:
        """The cost of each rollout."""
        costs = jax.vmap(lambda x, u: stage_costs(self.cost, self.final_cost, x, u))
        return costs(states, self.applied(actions)).sum(-1)


class Batch(NamedTuple):
    """Rollouts, with any leading axes. Stored ones hold zeros where the mask is false."""

    states: Float[Array, "... T+1 n"]
    actions: Float[Array, "... T m"]
    mask: Bool[Array, "... T"]

    def measured_cost(self, objective: Objective) -> tuple[Array, Array]:
        """The mean cost and its standard error. The cost is infinite if a rollout blew up.

        A rollout that ended early is charged as if it had stayed where it ended, so that stopping
        is no way to save cost.
        """
        latest = held(self.mask, 1)
        first = latest[:, :1]
        states = jnp.take_along_axis(self.states, jnp.hstack([first, latest + 1])[..., None], 1)
        actions = jnp.take_along_axis(self.actions, latest[..., None], 1)
        totals, ran = objective.totals(states, actions), self.mask.any(1)
        mean = totals.mean(where=ran)
        error = totals.std(where=ran) / jnp.sqrt(jnp.maximum(ran.sum() - 1, 1)).astype(mean.dtype)
        sound = jnp.isfinite(mean + error) & (self._finite() | ~self.mask).all()
        return jnp.where(sound, mean, jnp.inf), jnp.where(sound, error, 0)

    def to_store(self, memory: "Batch", failed: Array) -> "Batch":
        """The transitions worth modelling: finite, and after a failure not wildly far out."""
        seen = memory.mask[..., None]
        axes, successors = tuple(range(memory.mask.ndim)), memory.states[..., 1:, :]
        low = successors.min(axes, where=seen, initial=jnp.inf)
        high = successors.max(axes, where=seen, initial=-jnp.inf)
        reach = (_WORTH_MODELLING + 0.5) * (high - low)
        wild = (jnp.abs(self.states[:, 1:] - (low + high) / 2) > reach).any(-1) & failed
        spoilt = self.mask & (wild | ~self._finite())
        mask = self.mask & (jnp.cumsum(spoilt, axis=1) == 0)
        return Batch(select(touched(mask), self.states, 0), select(mask, self.actions, 0), mask)

    def starts(self, count: int) -> Float[Array, "count n"]:
        """`count` start states, cycling through the rollouts that have a first step."""
        order = jnp.argsort(~self.mask[:, 0], stable=True)
        return self.states[order[jnp.arange(count) % jnp.maximum(self.mask[:, 0].sum(), 1)], 0]

    def _finite(self) -> Bool[Array, "N T"]:
        states = jnp.isfinite(self.states).all(-1)
        return states[:, :-1] & states[:, 1:] & jnp.isfinite(self.actions).all(-1)
