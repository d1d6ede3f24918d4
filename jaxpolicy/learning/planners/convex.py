"""A cost with its own values and slopes, but a curvature that is never negative.

A swing-up starts where the cost is concave. There the cost to go explodes over a long horizon, and
damping leaves neither a step nor gains of any use.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxpolicy.foundations.numerics.products import fenced_sum, gram, matvec
from jaxpolicy.learning.problem import Problem


def convexified(
    cost: Callable[..., Array], z: Float[Array, " d"], inverse_sizes: Array, *fixed: Any
) -> Array:
    """cost(z, *fixed), with each eigenvalue of its Hessian in z replaced by its size.

    That is saddle-free Newton's method (Dauphin and others, 2014).
    `cost` must close over no arrays, and nothing but z has a derivative.
    """

    @jax.custom_jvp
    def slope(z: Array, scale: Array, fixed: tuple) -> Array:
        return jax.grad(cost)(z, *fixed)

    @slope.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        z, scale, fixed = primals
        hessian = jax.hessian(cost)(z, *fixed) / scale / scale[:, None]
        values, vectors = jnp.linalg.eigh(jnp.nan_to_num(hessian, posinf=0, neginf=0))
        root = scale[:, None] * vectors * jnp.sqrt(jnp.abs(values))
        return slope(*primals), matvec(gram(root), tangents[0])

    @jax.custom_jvp
    def value(z: Array, scale: Array, fixed: tuple) -> Array:
        return cost(z, *fixed)

    value.defjvp(
        lambda primals, tangents: (value(*primals), fenced_sum(slope(*primals) * tangents[0]))
    )
    return value(z, jnp.where(inverse_sizes > 0, inverse_sizes, 1), fixed)


def convex_stage(problem: Problem, x: Array, u: Array, t: Array) -> Array:
    """A step's cost and peril."""

    def cost(z: Array, problem: Problem, t: Array) -> Array:
        return problem.stage(z[: len(x)], z[len(x) :], t) + problem.peril(z[: len(x)], t)

    sizes = jnp.concatenate(
        [problem.coordinates.inverse_spread, 1 / problem.coordinates.action_size]
    )
    return convexified(cost, jnp.concatenate([x, u]), sizes, problem, t)


def convex_final(problem: Problem, x: Array) -> Array:
    """The last state's cost."""
    return convexified(
        lambda x, costs: costs.final(x), x, problem.coordinates.inverse_spread, problem.costs
    )
