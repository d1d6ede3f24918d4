"""Constraints as a smooth term of the cost: an augmented Lagrangian with a barrier.

A row c, with a slack s that is 0 for an equality, costs

    min over s of   z̄ (c + s) + (c + s)² / 2δ − μ log s

(Forsgren and Gill, 1998; Armand and Omheni, 2017). Unlike a plain barrier, that has a value where
the row is broken. Its slope is the force π, with c + s = δ (π − z̄) and s π = μ. Each time that its
minimum is near, the anchors z̄ take the multipliers' values, and μ and δ fall.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxpolicy.control.nonlinear.model import Model
from jaxpolicy.control.nonlinear.scales import Scales, measure
from jaxpolicy.control.nonlinear.task import EQUALITIES, TIGHTENED, Path, Task
from jaxpolicy.foundations.numerics.products import epsilon
from jaxpolicy.foundations.transforms.lanes import select

# The first level. More starts further from the constraints, and takes more iterations to get there.
_FIRST_LEVEL = 0.1
# The level falls by this factor, or to this power (Wächter and Biegler, 2006).
_FALL, _POWER = 0.2, 1.5
# The stiffness is at least this many times the cost's scale at the first level. More stays nearer
# to the constraints, at the price of short steps along curved ones.
_FIRST_STIFFNESS = 10.0
# Unless the residual falls by the first factor, the stiffness grows by the second.
_WANTED_FALL, _STIFFENING = 0.25, 10.0
# δ for a limit, as a share of that for other rows. It is not 0, so that low may equal high.
_HARD = 1e-6
# At the first level, a coordinate is expected to move by at least this share of its size.
_FIRST_SHARE = 0.03
# No multiplier falls by more than this factor in one step.
_BOUNDARY = 0.01
# After the first number of rises in stiffness that achieve nothing, the constraints are in doubt.
# After the second they cannot be met.
_SOME_STALLS, _MOST_STALLS = 2, 5
# While the cost pulls harder on the path than the rows do, a stall counts for only this much.
_WEAK_STALL = 0.25


class Barrier(NamedTuple):
    """What the method remembers between iterations."""

    multipliers: Float[Array, "T+1 p"]
    anchors: Float[Array, "T+1 p"]
    ranges: Float[Array, " n+m"]  # the widest at this level
    level: Float[Array, ""]  # Σ μ, as a share of the cost's scale
    stiffness: Float[Array, ""]  # twice the cost of breaking a row by its whole scale
    residual: Float[Array, ""]  # the worst |c + s| over its scale, when the anchors last moved
    scale: Float[Array, ""]  # the cost's, then
    stalls: Float[Array, ""]

    @classmethod
    def first(cls, task: Task, horizon: int, size: int) -> "Barrier":
        """The start, for z of this size."""
        dtype = task.x0.dtype
        rows, one = jnp.zeros((horizon + 1, task.width), dtype), jnp.ones((), dtype)
        level = _FIRST_LEVEL * one
        return cls(rows, rows, jnp.zeros(size, dtype), level, 0 * one, one, 0 * one, 0 * one)

    def loosened(self, level: Array | float) -> "Barrier":
        """Ready for a problem that differs by about this share of its scales."""
        return self._replace(
            level=jnp.maximum(self.level, level),
            stiffness=0 * self.stiffness,
            residual=jnp.maximum(self.residual, level),
            stalls=0 * self.stalls,
        )

    @property
    def doubtful(self) -> Bool[Array, ""]:
        """Whether more stiffness has stopped helping."""
        return self.stalls >= _SOME_STALLS

    @property
    def hopeless(self) -> Bool[Array, ""]:
        """Whether more stiffness has long stopped helping."""
        return self.stalls >= _MOST_STALLS


class Terms(NamedTuple):
    """What each row costs, the slope π of that, and the slack."""

    values: Float[Array, "T+1 p"]
    forces: Float[Array, "T+1 p"]
    slacks: Float[Array, "T+1 p"]


class Penalty(NamedTuple):
    """The rows' cost during one iteration."""

    barrier: Barrier
    scales: Scales
    equal: Bool[Array, "T+1 p"]
    give: Float[Array, "T+1 p"]  # δ
    mu: Float[Array, ""]
    inequalities: int

    @classmethod
    def of(cls, task: Task, barrier: Barrier, path: Path, model: Model) -> "Penalty":
        """Scale δ and μ to the path."""
        horizon, progress = len(path.actions), barrier.level / _FIRST_LEVEL
        scales = measure(task, path, model, _FIRST_SHARE * progress, barrier.ranges)
        stiffness = jnp.maximum(barrier.stiffness, _FIRST_STIFFNESS * scales.cost / progress**0.5)
        # A constraint along the path is as stiff in all as one at the end.
        shares = np.where(task.are(horizon, "limits"), _HARD, 1.0)
        shares[:-1] *= horizon
        give = scales.rows * shares.astype(stiffness.dtype) * (scales.rows / stiffness)
        count = int(task.are(horizon, "limits", *TIGHTENED).sum())
        mu, equal = barrier.level * scales.cost / max(count, 1), task.are(horizon, *EQUALITIES)
        # What was learned at a far smaller scale would now pull a row through more than its own.
        most = scales.rows / give
        barrier = barrier._replace(
            multipliers=barrier.multipliers.clip(-2 * most, 2 * most),
            anchors=barrier.anchors.clip(-most, most),
            ranges=scales.ranges,
            stiffness=stiffness,
        )
        return cls(barrier, scales, jnp.asarray(equal), give, mu, count)

    def terms(self, rows: Float[Array, "T+1 p"] | None) -> Terms:
        """The minimum over the slacks."""
        assert rows is not None
        anchors, sizes = self.barrier.anchors, self.scales.rows
        # π solves δ π² − (c + δ z̄) π − μ = 0. Each branch is the form that does not cancel.
        shifted, give = (rows + self.give * anchors) / sizes, self.give / sizes
        root = jnp.abs(shifted) + jnp.sqrt(shifted**2 + 4 * give * (self.mu / sizes))
        forces = jnp.where(shifted > 0, root / (2 * give), 2 * self.mu / (root * sizes))
        slacks = jnp.where(shifted > 0, self.mu / forces, root * sizes / 2)
        slacks = jnp.where(self.equal, 0, slacks)
        forces = jnp.where(self.equal, shifted / give, forces)
        values = 0.5 * self.give * (forces - anchors) * (forces + anchors)
        values -= self.mu * jnp.log(jnp.where(self.equal, 1, slacks / sizes))
        return Terms(values, forces, slacks)

    def multipliers(self, now: Terms) -> Float[Array, "T+1 p"]:
        """Those of the barrier, with the force for an inequality that has none yet."""
        known = self.barrier.multipliers
        return jnp.where(self.equal | (known > 0), known, now.forces)

    def weights(self, now: Terms) -> Float[Array, "T+1 p"]:
        """The rows' curvature, in the primal-dual form that survives a fall in μ."""
        return 1 / (self.give + jnp.where(self.equal, 0, now.slacks / self.multipliers(now)))

    def residual(self, rows: Array | None) -> Float[Array, ""]:
        """The worst |c + s| over its scale, in the form that does not cancel for a far row."""
        moved = self.terms(rows).forces - self.barrier.anchors
        return (jnp.abs(self.give * moved) / self.scales.rows).max()

    def stepped(self, now: Terms, change: Array, length: Array) -> Barrier:
        """With the multipliers moved this far along Newton's step, which changes the rows so."""
        old = self.multipliers(now)
        new = old + length * (now.forces + self.weights(now) * change - old)
        least = _BOUNDARY * jnp.minimum(old, now.forces)
        return self.barrier._replace(multipliers=jnp.where(self.equal, new, new.clip(least)))

    def error(self, barrier: Barrier) -> Float[Array, ""]:
        """About how far the minimum's cost is from the task's. It is no use to get nearer."""
        moved = barrier.multipliers - barrier.anchors
        return self.inequalities * self.mu + (self.give * moved * moved).sum()

    def tightened(
        self, barrier: Barrier, residual: Array, broken: Array, tolerance: Array
    ) -> Barrier:
        """The next problem, once this one is nearly solved with such a residual and violations."""
        scale, level = self.scales.cost, barrier.level
        last_level, accepted = final_accuracy(tolerance)
        lower = barrier._replace(
            ranges=0 * barrier.ranges,
            level=jnp.minimum(_FALL * level, level**_POWER).clip(last_level),
            stiffness=barrier.stiffness * jnp.minimum(1, scale / barrier.scale),
            stalls=0 * barrier.stalls,
        )
        # While the cost's scale grows, the stiffness was too small to say anything.
        stalled = (residual > 0.9 * barrier.residual) & (scale < 2 * barrier.scale)
        stalled &= (broken > accepted * self.scales.rows).any()
        strong = (jnp.abs(barrier.multipliers) * self.scales.reach).sum() > _FIRST_STIFFNESS * scale
        stalls = stalled * (barrier.stalls + jnp.where(strong, 1, _WEAK_STALL))
        stiffer = barrier._replace(stiffness=_STIFFENING * barrier.stiffness, stalls=stalls)
        close = residual <= jnp.maximum(_WANTED_FALL * barrier.residual, level).clip(accepted)
        chosen = select(close, lower, stiffer)
        return chosen._replace(anchors=barrier.multipliers, residual=residual, scale=scale)


def final_accuracy(tolerance: Array) -> tuple[Array, Array]:
    """The level at which the method ends, and the residual that it accepts."""
    eps = epsilon(tolerance)
    return tolerance.clip(2 * eps, _FIRST_LEVEL), tolerance.clip(100 * eps, _FIRST_LEVEL)
