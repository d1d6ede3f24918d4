"""The solves for few rows: QR factorisations, accurate wherever the rank is not in doubt.

Each returns the solutions, and which of them can be trusted. The problems are the last axis here,
so that every operation fills the vector lanes.
"""

import jax.numpy as jnp
from jax import Array

from jaxpolicy.fitting.linear.design import Design
from jaxpolicy.fitting.linear.problem import Solution
from jaxpolicy.fitting.linear.rounding import blur
from jaxpolicy.fitting.linear.svd import RANK_CUTOFF
from jaxpolicy.foundations.numerics.products import (
    computed_once,
    epsilon,
    reciprocal_or_zero,
    representable,
    short_sum,
    sum_of_products,
)
from jaxpolicy.foundations.numerics.reflections import reflect


def by_qr(design: Design) -> tuple[Solution, Array]:
    """Factor the samples, for rows that can span every direction."""
    n = design.x.shape[-1]
    rows, roots, sums = _lanes_last(design)
    if design.intercept:
        rows -= roots * (sums / design.total)
    upper = None if design.root is None else design.root.T
    done = reflect(rows, n, upper, roots[-1, 0])
    squares = done.squares
    scatter = sum_of_products(done.rows[:, n:, None], done.rows[:, None, n:])
    if upper is not None:
        squares += sum_of_products(upper, upper) * roots[-1] ** 2
        scatter += sum_of_products(upper[n:, n:, None], upper[n:, None, n:]) * roots[-1] ** 2
    whitener = done.operations[:n] * jnp.sqrt(reciprocal_or_zero(done.pivots))[:, None]
    inverse = sum_of_products(whitener, whitener)
    rank, blur, clear = design.span(sums.T, squares.T, done.pivots.T, inverse.T)
    clear &= short_sum((inverse * squares[:n]).T) * _least_eigenvalue(rows, n) < 1
    K, whitener = (jnp.moveaxis(a, -1, 0) for a in (-done.operations[n:], whitener))
    return design.solution(sums.T, K, scatter.T, rank, blur, whitener), clear


def by_transposed_qr(design: Design) -> tuple[Solution, Array]:
    """The smallest gain through every sample, for fewer rows than states (Björck, 1996).

    Measured from one of themselves and scaled, the states are X = T⁻¹ Q, where the rows of Q are
    orthogonal and have the squared lengths D. Then K = Uᵀ Tᵀ D⁻¹ Q. Q is not orthogonal enough to
    give the null space, so this cannot serve derivatives.
    """
    n, total = design.x.shape[-1], design.total
    rows, roots, sums = _lanes_last(design)
    centred = rows[:, :n] - roots * design.offset(sums.T).T[:n]
    squares = sum_of_products(centred, centred)
    spread = jnp.sqrt(squares / total)
    given = design.rounding(sums.T, spread.T).T
    scale = jnp.sqrt(reciprocal_or_zero(jnp.where(spread > given, squares, 0)))
    if design.intercept and design.roots is None:  # otherwise the origin is a sample already
        rows = rows[1:] - rows[0]
    x, u = rows[:, :n], rows[:, n:]
    done = reflect((x * scale).swapaxes(0, 1), len(rows))
    T, inverse_D = done.operations, reciprocal_or_zero(done.pivots)
    Q = done.rows.swapaxes(0, 1)
    pseudoinverse = sum_of_products(T[:, :, None], (Q * inverse_D[:, None] * scale)[:, None])
    K = sum_of_products(pseudoinverse[:, :, None], u[:, None])
    # Q is only nearly orthogonal. One correction takes the residuals down to rounding.
    residuals = u - sum_of_products(x.swapaxes(0, 1)[:, :, None], K[:, None])
    K += sum_of_products(pseudoinverse[:, :, None], residuals[:, None])

    rank, blurred = jnp.sum(done.pivots > 0, axis=0, dtype=jnp.int32), blur(given.T, spread.T)
    # Centring shrinks no eigenvalue of X Xᵀ by more than the total weight.
    trace = short_sum((sum_of_products(T.swapaxes(0, 1), T.swapaxes(0, 1)) * inverse_D).T)
    clear = trace * total * jnp.maximum(blurred, _least_eigenvalue(rows, n)) < 1
    clear &= rank == design.problem.rows - design.intercept
    clear &= (representable(squares) | (centred == 0).all(0)).all(0)
    scatter = jnp.zeros_like(K, shape=(len(total), *u.shape[1:2] * 2))
    return design.solution(sums.T, K.T, scatter, rank, blurred, None), clear


def _lanes_last(design: Design) -> tuple[Array, Array, Array]:
    """The rows (x, u) as `[R, d, lanes]`, their roots as `[R, 1, lanes]`, and Σ root · row."""
    rows = computed_once(jnp.hstack([jnp.moveaxis(part, 0, -1) for part in (design.x, design.u)]))
    roots = jnp.ones_like(rows[:, :1]) if design.roots is None else design.roots.T[:, None]
    return rows, roots, sum_of_products(rows, roots)


def _least_eigenvalue(like: Array, n: int) -> float:
    """One of n states' correlations whose root keeps a tenfold distance from the SVD's cut."""
    return n * (10 * RANK_CUTOFF * epsilon(like)) ** 2
