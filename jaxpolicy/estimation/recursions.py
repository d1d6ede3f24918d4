"""The Kalman recursions on covariances, which can be differentiated (Durbin and Koopman, 2012).

Each of the T steps is a move and then a reading. Nothing is known to vary before the first, so a
step with A = 0 starts a chain afresh from N(c, W). `square_root` finds the same gains with twice
the digits; these serve its derivatives, and the fits, whose covariances stand clear of singular.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxpolicy.foundations.numerics.factorisations import minimiser
from jaxpolicy.foundations.numerics.products import (
    congruence,
    matvec,
    outer,
    symmetrize,
    transposed_product,
)


class Chain(NamedTuple):
    """x ← A x + c + N(0, W), then y = C x + N(0, V), of which only some coordinates are seen."""

    A: Float[Array, "T n n"]
    W: Float[Array, "T n n"]
    C: Float[Array, "T p n"] | None  # None reads the state itself
    V: Float[Array, "T p p"]
    seen: Bool[Array, "T p"]


class Gains(NamedTuple):
    """What the filter does at each step, whatever the readings are."""

    G: Float[Array, "T n p"]  # estimate = prediction + G innovation
    precision: Float[Array, "T p p"]  # the innovation's, with zeros where nothing is seen
    pivots: Float[Array, "T p"]  # of the innovation's covariance, with ones there
    cov: Float[Array, "T n n"]  # of the estimate's error


def gains(chain: Chain, known: Float[Array, "T n n"] | None = None) -> Gains:
    """P⁻ = A P Aᵀ + W,  S = C P⁻ Cᵀ + V,  G = P⁻ Cᵀ S⁻¹,  P = (I − G C) P⁻ (I − G C)ᵀ + G V Gᵀ.

    If each P is `known` more accurately, it takes that value and keeps its own derivative.
    """
    n, p, dtype = chain.A.shape[-1], chain.V.shape[-1], chain.A.dtype

    def step(cov: Array, now: tuple[Chain, Array | None]) -> tuple[Array, Gains]:
        (A, W, C, V, seen), known = now
        cov = congruence(A.T, cov) + W
        cross = cov if C is None else transposed_product(C.T, cov)
        S = (cov if C is None else transposed_product(C.T, cross.T)) + V
        identity = jnp.eye(p, dtype=dtype)
        right = jnp.where(seen[:, None], jnp.hstack([cross, identity]), 0)
        solved, pivots = minimiser(jnp.hstack([jnp.where(outer(seen, seen), S, identity), -right]))
        cov = congruence(_kept(solved[:, :n].T, C).T, cov) + congruence(solved[:, :n], V)
        cov = symmetrize(cov)
        if known is not None:
            cov = known + (cov - lax.stop_gradient(cov))
        return cov, Gains(solved[:, :n].T, solved[:, n:], pivots, cov)

    return lax.scan(step, jnp.zeros((n, n), dtype), (chain, known))[1]


def filtered(
    chain: Chain, G: Float[Array, "T n p"], c: Float[Array, "T n"], y: Float[Array, "T p"]
) -> tuple[Float[Array, "T n"], Float[Array, "T p"]]:
    """The estimates and the innovations, which are linear in c and y. y must be finite."""

    def step(mean: Array, now: tuple) -> tuple[Array, tuple[Array, Array]]:
        A, C, G, c, y = now
        mean = matvec(A, mean) + c
        innovation = y - (mean if C is None else matvec(C, mean))
        mean += matvec(G, innovation)
        return mean, (mean, innovation)

    return lax.scan(step, jnp.zeros_like(c[0]), (chain.A, chain.C, G, c, y))[1]


def scores(
    chain: Chain, found: Gains, innovations: Float[Array, "T p"]
) -> tuple[Float[Array, "T n"], Float[Array, "T p"]]:
    """The slopes r and u of the log-likelihood in each step's estimate and sensor error.

    Given all the readings, the state is the estimate + P r, the sensor's error is V u, and the
    move's is W (r + Cᵀ u) (de Jong, 1989).
    """

    def step(r: Array, now: tuple) -> tuple[Array, tuple[Array, Array]]:
        A, C, G, precision, innovation = now
        u = matvec(precision, innovation) - matvec(G.T, r)
        return matvec(A.T, r + (u if C is None else matvec(C.T, u))), (r, u)

    steps = chain.A, chain.C, found.G, found.precision, innovations
    return lax.scan(step, jnp.zeros_like(chain.A[0, 0]), steps, reverse=True)[1]


def score_covariances(chain: Chain, found: Gains) -> tuple[Array, Array, Array]:
    """The covariances N of r, D of u, and Λ of r + Cᵀ u. The smoothed state's is P − P N P."""

    def step(N: Array, now: tuple) -> tuple[Array, tuple[Array, Array, Array]]:
        A, C, G, precision = now
        of_move = congruence(_kept(G, C), N)
        of_move += precision if C is None else congruence(C, precision)
        return congruence(A, of_move), (N, precision + congruence(G, N), of_move)

    steps = chain.A, chain.C, found.G, found.precision
    return lax.scan(step, jnp.zeros_like(chain.A[0]), steps, reverse=True)[1]


def _kept(G: Array, C: Array | None) -> Array:
    """I − G C."""
    return jnp.eye(len(G), dtype=G.dtype) - (G if C is None else transposed_product(G.T, C))
