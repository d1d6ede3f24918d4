"""The Riccati recursion, which every solver over time shares (Anderson and Moore, 1990).

Each quadratic is one symmetric matrix over (u, x, 1), so a step is two products and one solve:

    H = C + Fᵀ V F,     [K, k] = −Huu⁻¹ Hu·,     V ← H·· + H·u [K, k]

C is twice the stage cost, F maps (u, x, 1) to (x', 1), and V is twice the cost to go.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxpolicy.control.linear.box import solve_within, uncoupled
from jaxpolicy.foundations.numerics.factorisations import minimiser, whiten
from jaxpolicy.foundations.numerics.products import (
    congruence,
    diagonal,
    epsilon,
    gram,
    symmetrize,
    transposed_product,
)
from jaxpolicy.vocabulary.cost import QuadraticCost


class BackwardPass(NamedTuple):
    """What a backward pass finds at each step."""

    K: Float[Array, "T m n"]
    k: Float[Array, "T m"]
    curvature: Float[Array, "T m m"]  # Quu, with a saturated action uncoupled from the others
    pivots: Float[Array, "T m"]  # of the curvature: a minimum exists if all are positive
    free: Bool[Array, "T m"]  # which actions are not held at a limit
    values: Float[Array, "T+1 n+1 n+1"]  # the cost to go is ½ (x, 1)ᵀ V (x, 1)
    has_minimum: Bool[Array, ""]  # whether every pivot is positive, and stands clear of rounding
    magnification: Float[Array, ""] | None = None  # of rounding errors, if it was asked for

    def covariance(self, temperature: Array) -> Float[Array, "T m m"]:
        """temperature · Quu⁻¹."""
        return temperature * gram(whiten(self.curvature)[0].mT)


def backward_pass(
    jacobian: Float[Array, "*T n n+m"],
    drift: Float[Array, "*T n"],
    cost: QuadraticCost,
    horizon: int,
    *,
    damping: Callable[[Array], Array] | None = None,
    bounds: tuple[Float[Array, "T m"], Float[Array, "T m"]] | None = None,
    held: Bool[Array, "T m"] | None = None,
    with_magnification: bool = False,
) -> BackwardPass:
    """Minimise a checked cost under x' = jacobian (x, u) + drift.

    Args:
        damping: What to add to each action's curvature, given the size of that.
        bounds: Limits on k, which must enclose 0.
        held: Without `bounds`, the actions to keep at 0.
        with_magnification: Also find how much larger the terms of the gains and of the values are,
            at worst, than the sums that they make.
    """
    n, m = cost.S.shape[-2:]
    chex.assert_shape([jacobian, drift], [(..., n, n + m), (..., n)])
    chex.assert_shape(jax.tree.leaves((bounds, held)), (horizon, m))
    dtype = jacobian.dtype
    terms = (jacobian, drift, cost.Q, cost.R, cost.S, cost.q, cost.r, cost.constant)
    timed = [term.ndim > axes for term, axes in zip(terms, (2, 1, 2, 2, 2, 1, 1, 0), strict=True)]

    def step(carry: tuple, inputs: tuple) -> tuple[tuple, tuple]:
        (value, worst), (now, bound, hold) = carry, inputs
        AB, c, Q, R, S, q, r, constant = (
            always if given is None else given for always, given in zip(terms, now, strict=True)
        )
        F = jnp.block([[AB[:, n:], AB[:, :n], c[:, None]], [jnp.eye(1, m + n + 1, m + n, dtype)]])
        ahead = congruence(F, value, unroll=True)
        rows = ahead[:m] + jnp.concatenate([symmetrize(R), S.T, r[:, None]], axis=1)
        # A cost to go that is huge along a mode that no action reaches leaves only rounding in
        # BᵀPB. This is the size of the terms that it was summed from.
        weights = jnp.abs(diagonal(value))[:n, None]
        terms_size = (AB[:, n:] ** 2 * weights).sum(0)
        if damping is not None:
            added = damping(jnp.abs(diagonal(R)) + jnp.abs(diagonal(ahead[:m, :m])))
            rows += jnp.eye(*rows.shape, dtype=dtype) * added[:, None]
        curvature, earlier = rows[:, :m], ahead[m:, m:] + _bordered(Q, q, constant)
        if bound is None:
            free = jnp.ones(m, bool) if hold is None else ~hold
            if hold is not None:
                curvature = uncoupled(curvature, free)
                rows = jnp.concatenate([curvature, jnp.where(free[:, None], rows[:, m:], 0)], 1)
            gain, pivots = minimiser(rows)
        else:
            gain, pivots, free, curvature = solve_within(rows, *bound)
            slope = rows[:, m:] + transposed_product(rows[:, :m], gain, unroll=True)  # 0 if free
            earlier += transposed_product(gain, slope, unroll=True)
        earlier += transposed_product(rows[:, m:], gain, unroll=True)
        clear = pivots > epsilon(rows) ** (2 / 3) * (terms_size + jnp.abs(diagonal(R)))
        if worst is not None:
            of_states = (AB[:, :n] ** 2 * weights).sum(0)
            in_gain = jnp.sqrt(terms_size * of_states.sum() / jnp.sum(gain[:, :n] ** 2, axis=1))
            in_gain = jnp.fmax(in_gain, terms_size + jnp.abs(diagonal(R))) / pivots
            in_value = (of_states + jnp.abs(diagonal(Q))) / jnp.abs(diagonal(earlier))[:n]
            worst = tuple(map(jnp.fmax, worst, lax.stop_gradient((in_gain, in_value))))
        return (symmetrize(earlier), worst), (gain, curvature, pivots, free, clear, value)

    final = _bordered(symmetrize(cost.Q_final), cost.q_final, cost.constant_final)
    varying = [term if has_time else None for term, has_time in zip(terms, timed, strict=True)]
    worst = (jnp.ones(m, dtype), jnp.ones(n, dtype)) if with_magnification else None
    (first, worst), (gain, curvature, pivots, free, clear, later) = lax.scan(
        step, (final, worst), (varying, bounds, held), horizon, reverse=True
    )
    values = jnp.concatenate([first[None], later])
    has_minimum = clear.all() & jnp.isfinite(first).all()
    magnification = None if worst is None else worst[0].max() * worst[1].max()
    K, k = gain[..., :n], gain[..., n]
    return BackwardPass(K, k, curvature, pivots, free, values, has_minimum, magnification)


def _bordered(matrix: Array, vector: Array, constant: Array) -> Array:
    return jnp.block([[matrix, vector[:, None]], [vector[None], 2 * constant[None, None]]])
