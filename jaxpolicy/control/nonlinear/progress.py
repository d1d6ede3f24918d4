"""Where the iterations of iLQR stand, and what they remember."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxpolicy.control.linear.riccati import BackwardPass
from jaxpolicy.control.nonlinear.barrier import Barrier
from jaxpolicy.control.nonlinear.task import Path, Task


class Settings(NamedTuple):
    """When to stop."""

    max_iterations: Int[Array, ""]
    tolerance: Float[Array, ""]


class Memory(NamedTuple):
    """What one iteration hands to the next, beside the path."""

    costates: Float[Array, "T+1 n"]
    barrier: Barrier | None
    damping: Float[Array, ""]
    exact: Bool[Array, ""]  # whether to try Newton's step
    predicted: Float[Array, ""]  # by the last step
    wait: Int[Array, ""]  # the iterations until that is worth trying again
    kicked: Bool[Array, ""]  # whether a step uphill from a saddle has been taken
    spoilt: Bool[Array, ""]  # whether the call got stuck, so that all this would mislead the next

    @classmethod
    def first(cls, task: Task, horizon: int, m: int) -> "Memory":
        """The start."""
        n, zero = len(task.x0), jnp.zeros((), task.x0.dtype)
        barrier = Barrier.first(task, horizon, n + m) if task.constrained else None
        costates = jnp.zeros((horizon + 1, n), zero.dtype)
        no = jnp.bool(False)
        return cls(costates, barrier, zero, no, zero, jnp.int32(0), no, no)


class Descent(NamedTuple):
    """Where the iterations stand."""

    path: Path
    memory: Memory
    iterations: Int[Array, ""]
    history: Float[Array, "H 2"]  # the cost and the violation after each
    converged: Bool[Array, ""]
    stuck: Bool[Array, ""]

    @property
    def failed(self) -> Bool[Array, ""]:
        """Whether it can go no further, short of a solution."""
        return self.stuck & ~self.converged

    @property
    def infeasible(self) -> Bool[Array, ""]:
        """Whether more stiffness has stopped bringing the path nearer to the constraints."""
        barrier = self.memory.barrier
        if barrier is None:
            return jnp.bool(False)
        return barrier.doubtful | (self.stuck & (barrier.stalls > 0))

    def recorded(self, task: Task) -> "Descent":
        """With the path in the history. The last entry serves all later iterations."""
        entry = jnp.stack([self.path.costs.sum(), self.path.violation(task)])
        history = lax.dynamic_update_index_in_dim(self.history, entry, self.iterations, 0)
        return self._replace(history=history)


class Gains(NamedTuple):
    """The Gauss-Newton pass along a path, at the least damping that gives it a minimum."""

    found: BackwardPass
    damping: Float[Array, ""]


def falls_for_ever(path: Path) -> Bool[Array, ""]:
    """Whether the cost is so far below zero that its squares would overflow."""
    return path.costs.sum() < -(float(jnp.finfo(path.costs.dtype).max) ** 0.5)


def ran_off(path: Path, gains: Gains) -> Bool[Array, ""]:
    """Whether the path is so far out that the cost looks flat as its curvature underflows."""
    far = jnp.abs(path.states).max() > float(jnp.finfo(path.states.dtype).max) ** 0.4
    return far & (gains.damping > 0)
