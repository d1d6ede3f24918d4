"""A backward pass that has a minimum, by damping, and a way down from a saddle."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxpolicy.control.linear.riccati import BackwardPass
from jaxpolicy.control.nonlinear.model import Model
from jaxpolicy.foundations.numerics.factorisations import eliminate
from jaxpolicy.foundations.numerics.products import diagonal, epsilon, reciprocal_or_zero
from jaxpolicy.foundations.transforms.lanes import select

# Damping has no units. Below the least it is switched off.
LEAST_DAMPING, MOST_DAMPING = 1e-5, 1e10
_RISE, _FALL = 16.0, 4.0
# Each action's curvature is raised by this many of its own roundings. Under a very stiff row, that
# is what keeps the cost to go from losing its sign.
_ROUNDINGS = 8
# A pull is at most this many times the action's own curvature. More would freeze one that has
# hardly moved, and hide a saddle that lies along it.
_MOST_PULL = 1e3


class Attempt(NamedTuple):
    """The first pass that had a minimum, or the last that was tried."""

    found: BackwardPass
    damping: Float[Array, ""]
    exact: Bool[Array, ""]  # whether it has the curvature of the dynamics
    failed: BackwardPass  # the last that had none
    tries: Int[Array, ""]


def raised(damping: Array) -> Array:
    """After a failure."""
    return _RISE * jnp.maximum(damping, LEAST_DAMPING)


def lowered(damping: Array) -> Array:
    """After a success."""
    return jnp.where(damping < LEAST_DAMPING, 0, damping / _FALL)


def damped(model: Model, damping: Array, pull: Array | None, **options: Any) -> BackwardPass:
    """The pass with `damping` times each action's `pull` added to its curvature.

    Without one, that is its own curvature (Marquardt, 1963), which a stiff row would swell.
    """

    def added(own: Array) -> Array:
        fallback = jnp.where(own > 0, own, 1)
        if pull is None:
            return damping * fallback
        weight = jnp.where(own > 0, jnp.minimum(pull, _MOST_PULL * own), pull)
        rounding = _ROUNDINGS * epsilon(own) * fallback
        return damping * jnp.where(pull > 0, weight, fallback) + rounding

    return model.backward(damping=added, **options)


def pull_of(ranges: Float[Array, " m"], scale: Array, horizon: int) -> Float[Array, " m"]:
    """The curvature at which a move through each action's range costs the cost's whole scale."""
    moves = ranges > float(jnp.finfo(ranges.dtype).tiny) ** 0.25  # less would overflow
    return scale / horizon * reciprocal_or_zero(ranges * moves) ** 2


def blank(horizon: int, n: int, m: int, dtype: jnp.dtype) -> BackwardPass:
    """A pass to start a loop with."""
    return BackwardPass(
        *(jnp.zeros((horizon, *shape), dtype) for shape in [(m, n), (m,), (m, m), (m,)]),
        free=jnp.ones((horizon, m), bool),
        values=jnp.zeros((horizon + 1, n + 1, n + 1), dtype),
        has_minimum=jnp.bool(False),
    )


def is_convex(found: BackwardPass) -> Bool[Array, ""]:
    """Whether every step's curvature is positive, beyond its rounding."""
    clear = found.pivots > 4 * epsilon(found.pivots) * jnp.abs(diagonal(found.curvature))
    return clear.all() & jnp.isfinite(found.values[0]).all()


def first_convex(
    run: Callable[[Array, Array], BackwardPass],
    like: BackwardPass,
    damping: Array,
    exact: Array,
    insist: Array,
    least: float = 0.0,
) -> Attempt:
    """Repeat `run(damping, exact)`: first without the curvature, unless `insist`, then damped.

    Damping that has to rise goes to `least` at once.
    """

    def attempt(last: Attempt) -> Attempt:
        again = last.tries > 0
        drop = again & last.exact & ~insist
        damping = jnp.where(again & ~drop, raised(last.damping).clip(least), last.damping)
        found = run(damping, last.exact & ~drop)
        return Attempt(found, damping, last.exact & ~drop, last.found, last.tries + 1)

    def failing(last: Attempt) -> Array:
        return (last.tries == 0) | (~is_convex(last.found) & (last.damping < MOST_DAMPING))

    start = Attempt(like, damping, exact, like, jnp.int32(0))
    return lax.while_loop(failing, attempt, start)


def negative_curvature(failed: BackwardPass, scale: Array) -> tuple[Array, Array, Array]:
    """A way down from a saddle: K, k and the decrease that they predict.

    It bends the action at the last step whose curvature is not positive. The steps after that one
    have valid gains, and those before it are left alone.
    """
    steps = jnp.arange(len(failed.K))
    t = jnp.where((failed.pivots <= 0).any(-1), steps, 0).max()
    done = eliminate(failed.curvature[t])
    j = jnp.argmin(done.pivots)
    predicted = jnp.where(done.pivots[j] < 0, 0.01 * jnp.where(scale > 0, scale, 1), 0)
    bend = done.unit[j] * jnp.sqrt(2 * predicted / jnp.abs(done.pivots[j]))
    K = select(steps > t, failed.K, 0)
    return K, select(steps == t, jnp.broadcast_to(bend, failed.k.shape), 0), predicted
