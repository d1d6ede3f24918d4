"""How large things are along a trajectory, so that no rule depends on a unit or an offset."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxpolicy.control.nonlinear.model import Model, joined
from jaxpolicy.control.nonlinear.task import Path, Task
from jaxpolicy.foundations.numerics.products import epsilon, matvec

# A coordinate at rest takes its size from those that drive it, through this many steps.
_LINKS = 3


class Scales(NamedTuple):
    """How far each coordinate moves, and how much that changes the cost and each row."""

    ranges: Float[Array, " n+m"]
    cost: Float[Array, ""]
    reach: Float[Array, "T+1 p"]  # how far moving through the ranges moves each row
    rows: Float[Array, "T+1 p"]  # that, or the violation if it is greater


def cost_scale(model: Model, ranges: Float[Array, " n+m"]) -> Float[Array, ""]:
    """How much the cost changes as each coordinate moves through its range."""
    return (jnp.abs(model.slope) * ranges).sum()


def extent(path: Path) -> Float[Array, " n+m"]:
    """The range of each coordinate."""
    return jnp.ptp(joined(path.states, path.actions), axis=0)


def largest_over_steps(rows: Float[Array, "T+1 p"]) -> Float[Array, "T+1 p"]:
    """Each constraint's largest value at any step. The last state's rows are other constraints."""
    return jnp.concatenate([jnp.broadcast_to(rows[:-1].max(0), rows[:-1].shape), rows[-1:]])


def measure(
    task: Task, path: Path, model: Model, share: Array | float = 0.0, least: Array | float = 0.0
) -> Scales:
    """The scales of a task with rows. No range is under `least`, or this share of its size."""
    assert path.rows is not None and model.normals is not None
    n, sizes = len(task.x0), jnp.abs(joined(path.states, path.actions)).max(0)
    coupling = jnp.abs(model.dynamics).mean(0)
    for _ in range(_LINKS):
        sizes = jnp.concatenate([jnp.maximum(sizes[:n], (coupling * sizes).max(-1)), sizes[n:]])
    # A range that is only rounding would ask for more digits than there are.
    least = jnp.maximum(least, jnp.maximum(share, epsilon(sizes) ** (1 / 3)) * sizes)
    ranges = jnp.maximum(extent(path), least)
    reach = matvec(jnp.abs(model.normals), ranges)
    rows = largest_over_steps(jnp.maximum(task.violations(path.rows), reach))
    rows = jnp.where(rows > 0, rows, jnp.where(path.rows != 0, jnp.abs(path.rows), 1))
    # At rest on a goal at 0 every range vanishes. The floors keep the barrier's terms in range.
    tiny = float(jnp.finfo(rows.dtype).tiny)
    rows = jnp.maximum(rows, epsilon(rows) * jnp.abs(path.rows)).clip(tiny**0.3)
    varies = ((model.slope != 0) & (ranges > 0)).any()
    cost = jnp.where(varies, cost_scale(model, ranges).clip(tiny**0.6), 1)
    return Scales(ranges, cost, reach, rows)
