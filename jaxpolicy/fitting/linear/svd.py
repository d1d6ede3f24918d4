"""The solve of last resort, which decides the rank where the faster ones are in doubt."""

import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.fitting.linear.design import Design
from jaxpolicy.fitting.linear.problem import Solution
from jaxpolicy.fitting.linear.rounding import blur
from jaxpolicy.fitting.linear.samples import about_mean
from jaxpolicy.foundations.numerics.products import (
    epsilon,
    gram,
    matmul,
    matvec,
    reciprocal_or_zero,
    root_sum_square,
)
from jaxpolicy.foundations.numerics.reflections import LONG_SUM, compress
from jaxpolicy.foundations.transforms.lanes import select

# A singular value below this many epsilons of the largest is rounding. Less passes the solve's own
# rounding for rank; more drops directions that the samples do span.
RANK_CUTOFF = 16
# A singular value above this is kept even if rounding could explain it: the gain along it stays
# modest, while cutting it would lose that share of the signal.
_ALWAYS_KEPT = 0.1


def by_svd(design: Design) -> Solution:
    """The least-squares gain that is smallest once each coordinate has unit spread."""
    (x, u, roots), (n, m), total = design.all_rows(), design.problem.sizes, design.total[:, None]
    columns, count = jnp.hstack([x.mT, u.mT]), x.shape[1]
    centred, mean = about_mean(columns, roots, design.total)
    columns, sums = centred if design.intercept else columns, mean * total
    if count > max(LONG_SUM, n + m):  # LAPACK's own long sums are not accurate enough
        columns, count = compress(columns), n + m
    max_rank = design.problem.rows - design.intercept
    if design.ridge is not None:
        penalty = jnp.sqrt(design.ridge)[:, None, None] * jnp.eye(n + m, n, dtype=columns.dtype)
        columns = jnp.concatenate([columns, penalty], axis=-1)
        max_rank = jnp.where(design.ridge > 0, n, max_rank)
    columns = jnp.where(jnp.isfinite(columns), columns, 0)  # an SVD of inf may never return
    x, u = columns[:, :n], columns[:, n:]
    spread = root_sum_square(x) * lax.rsqrt(total)
    given = design.rounding(sums, spread)
    inverse_spread = reciprocal_or_zero(jnp.where(spread > given, spread, 0))
    scale = (inverse_spread * lax.rsqrt(total))[..., None]
    patterns, values, directions = jnp.linalg.svd((x * scale).mT, full_matrices=False)
    explained = jnp.sqrt(matvec(directions**2, (given * inverse_spread) ** 2))
    kept = values > RANK_CUTOFF * epsilon(x) * values[:, :1]
    kept &= values > jnp.minimum(explained, _ALWAYS_KEPT)
    kept &= jnp.arange(values.shape[-1]) < max_rank[:, None]
    whitener = directions * scale.mT * reciprocal_or_zero(kept * values)[..., None]

    def refine(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        K, residuals = carry
        K += matmul(matmul(residuals, patterns), whitener)
        return K, u - matmul(K, x)

    K, residuals = lax.fori_loop(0, 2, refine, (jnp.zeros_like(u, shape=(len(u), m, n)), u))
    rank, scatter = jnp.sum(kept, axis=-1, dtype=jnp.int32), gram(residuals[..., :count])
    null = None
    if design.with_inverse:
        null = jnp.eye(n, dtype=x.dtype) - gram((directions * kept[..., None]).mT)
        null = select(rank < jnp.sum(scale > 0, axis=(1, 2)), null * scale * scale.mT, 0)
    return design.solution(sums, K, scatter, rank, blur(given, spread), whitener, null)
