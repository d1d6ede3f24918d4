"""The rollouts that a learner remembers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxpolicy.fitting.smooth.summaries import centred, mean
from jaxpolicy.foundations.masks import touched
from jaxpolicy.foundations.transforms.lanes import select

# How far beyond the states seen so far, in ranges, a failed rollout is still worth modelling.
_WORTH_MODELLING = 2


class Batch(NamedTuple):
    """Rollouts. Stored ones hold zeros where the mask is false."""

    states: Float[Array, "N T+1 n"]
    actions: Float[Array, "N T m"]  # as commanded
    mask: Bool[Array, "N T"]
    costs: Float[Array, "N T"]  # as measured, or zeros
    ended: Bool[Array, " N"]  # whether the system stopped it early, rather than the memory

    @property
    def finite(self) -> Bool[Array, "N T"]:
        """Which transitions hold no NaN or inf."""
        states, actions = jnp.isfinite(self.states).all(-1), jnp.isfinite(self.actions).all(-1)
        return states[:, :-1] & states[:, 1:] & actions & jnp.isfinite(self.costs)

    @property
    def ends(self) -> Bool[Array, "N T"]:
        """Which transitions were the last of a rollout that ended early."""
        last = self.mask & (jnp.cumsum(self.mask, axis=1) == self.mask.sum(1, keepdims=True))
        return last & self.ended[:, None]

    @property
    def ordinary(self) -> Bool[Array, "N T"]:
        """Which transitions were not a rollout's last, whose cost may hold a bonus or a penalty."""
        return self.mask & (jnp.pad(self.mask[:, 1:], ((0, 0), (0, 1))) | (self.mask.shape[1] == 1))

    def only(self, mask: Bool[Array, "N T"]) -> "Batch":
        """With zeros for all other transitions."""
        actions, costs = select(mask, (self.actions, self.costs), 0)
        ended = (self.ends & mask).any(1)
        return Batch(select(touched(mask), self.states, 0), actions, mask, costs, ended)

    def typical_change(self) -> Float[Array, " n"]:
        """How far a step's change in each coordinate lies from the mean change, on average."""
        return mean(jnp.abs(centred(jnp.diff(self.states, axis=1), self.mask)), self.mask)

    def extent(self) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """The least and the greatest value of each coordinate of the state."""
        seen = touched(self.mask)[..., None]
        low = self.states.min((0, 1), where=seen, initial=jnp.inf)
        return low, self.states.max((0, 1), where=seen, initial=-jnp.inf)


class Memory(NamedTuple):
    """A fixed number of rollouts. New ones replace the oldest, but never the best or the base's."""

    rollouts: Batch
    age: Int[Array, " R"]  # in updates
    best: Bool[Array, " R"]  # those of the best policy tried
    base: Bool[Array, " R"]  # those that the next plan starts from

    @classmethod
    def empty(cls, size: int, horizon: int, n: int, m: int, dtype: jnp.dtype) -> "Memory":
        """Room for `size` rollouts."""
        steps, none = jnp.zeros((size, horizon), dtype), jnp.zeros(size, bool)
        states, actions = (
            jnp.zeros((size, horizon + 1, n), dtype),
            jnp.zeros((size, horizon, m), dtype),
        )
        return cls(
            Batch(states, actions, steps > 0, steps, none), jnp.zeros(size, jnp.int32), none, none
        )

    def flagged(self, flags: Bool[Array, " R"], count: int) -> Batch:
        """The first `count` flagged rollouts, and then absent ones."""
        slots = jnp.argsort(~flags, stable=True)[:count]
        found = jax.tree.map(lambda leaf: leaf[slots], self.rollouts)
        return found.only(found.mask & flags[slots, None])

    def latest(self, count: int) -> Batch:
        """The base's rollouts, in the order of `flagged`, and then the newest others."""
        slots = jnp.argsort(jnp.where(self.base, -1, self._staleness), stable=True)[:count]
        return jax.tree.map(lambda leaf: leaf[slots], self.rollouts)

    def remember(self, batch: Batch, failed: Array) -> tuple["Memory", Bool[Array, " R"]]:
        """Store what is worth modelling, and flag its slots.

        That is all that is finite, except what a `failed` batch did wildly far from the rest.
        """
        low, high = self.rollouts.extent()
        reach = (_WORTH_MODELLING + 0.5) * (high - low)
        wild = (jnp.abs(batch.states[:, 1:] - (low + high) / 2) > reach).any(-1) & failed
        spoilt = batch.mask & (wild | ~batch.finite)
        batch = batch.only(batch.mask & (jnp.cumsum(spoilt, axis=1) == 0))
        ran, size = batch.mask.any(1), len(self.age)
        spare = jnp.argsort(jnp.where(self.best | self.base, 1, -self._staleness), stable=True)
        slots = jnp.where(ran, spare[jnp.cumsum(ran) - 1], size)  # absent rollouts take no room
        new = jnp.zeros(size, bool).at[slots].set(True, mode="drop")
        stored = jax.tree.map(
            lambda old, a: old.at[slots].set(a, mode="drop"), self.rollouts, batch
        )
        return self._replace(rollouts=stored, age=jnp.where(new, 0, self.age + 1)), new

    @property
    def _staleness(self) -> Int[Array, " R"]:
        return jnp.where(self.rollouts.mask.any(1), self.age, jnp.iinfo(self.age.dtype).max)
