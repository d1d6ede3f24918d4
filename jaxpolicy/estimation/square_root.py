"""The Kalman filter and smoother on roots of the covariances (Kailath, Sayed and Hassibi, 2000).

The estimate's error is L ξ, with ξ standard normal. One step makes the reading's error, the next
state's and ξ itself linear in the independent normals (ξ, w, v). Gram-Schmidt on those rows,

    reading   [ C A L   C √W   √V ]        [ √S    0    0 ]
    state     [   A L     √W    0 ]   →    [ G√S   L'   0 ]
    ξ         [     I      0    0 ]        [  E    J    R ]

gives the filter, and also ξ = E ε + J ξ' + R η for the whitened innovation ε. The smoother runs
that backwards. It inverts no state's covariance and subtracts none, so any of them may be singular.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxpolicy.foundations.numerics.factorisations import psd_root
from jaxpolicy.foundations.numerics.products import (
    at,
    congruence,
    diagonal,
    epsilon,
    gram,
    matmul,
    matvec,
    symmetrize,
    transposed_product,
)
from jaxpolicy.foundations.numerics.reflections import compress, reflect
from jaxpolicy.foundations.transforms.windows import map_windows, vector_width

# A spread under this many epsilons of its terms is rounding. Less lets that pass for a measurement;
# more drops a real one.
ROUNDING = 16


class System(NamedTuple):
    """The matrices of a model with T readings. A time axis of length 1 serves every step."""

    A: Float[Array, "#T-1 n n"]
    W: Float[Array, "#T-1 n n"]
    C: Float[Array, "#T p n"]
    V: Float[Array, "#T p p"]
    seen: Bool[Array, "#T p"]
    start: Float[Array, "n n"]


class Factors(NamedTuple):
    """The blocks on the right above, at each reading. E, J and R lead back to the one before."""

    G: Float[Array, "T n p"]
    unit: Float[Array, "T p p"]  # makes the innovation's coordinates independent
    pivots: Float[Array, "T p"]  # their variances, which are 0 where nothing is learned
    sizes: Float[Array, "T p"]  # of the terms that each predicted reading's spread is summed from
    Lt: Float[Array, "T n n"]
    Et: Float[Array, "T p n"]  # for the innovation itself
    Jt: Float[Array, "T n n"]
    Rt: Float[Array, "T n n"]


def factored(system: System, horizon: int) -> Factors:
    """Run the filter. Each step folds the n rows of ξ into the factor of (w, v)."""
    (p, n), dtype = system.C.shape[1:], system.A.dtype
    noises, noise_spreads = _noise_factors(system, horizon)
    identity, least = jnp.eye(n, dtype=dtype), ROUNDING * epsilon(noises)

    def step(Lt: Array, t: Array) -> tuple[Array, Factors]:
        A = at(system.A, jnp.maximum(t - 1, 0))  # JAX clamps each index to its axis
        C, noise = at(system.C, t) * at(system.seen, t)[:, None], at(noises, t)
        state = transposed_product(Lt.T, A.T)
        spread = jnp.sqrt(jnp.sum(state**2, axis=0)) + at(noise_spreads, t)
        sizes = matvec(jnp.abs(C), spread)
        # A reading with noise of its own always says something, however little that is.
        exact = diagonal(noise[:p, :p]) == 0
        rounding = jnp.concatenate([exact * least * sizes, epsilon(A) * spread, 0 * spread])
        rows = jnp.hstack([transposed_product(state.T, C.T), state, identity])
        upper = jnp.pad(noise, ((0, 0), (0, n)))[..., None]
        done = reflect(rows[..., None], p + n, upper, rounding=rounding[:, None], tracked=p)
        done = jax.tree.map(lambda leaf: leaf[..., 0], done)
        unit, roots = done.operations[:p], jnp.sqrt(done.pivots[p:, None])
        G, Et = jnp.split(transposed_product(unit, done.multipliers[:p, p:]), 2, axis=1)
        Lt, Jt = (done.multipliers[p:, p:-n] + identity) * roots, done.multipliers[p:, -n:] * roots
        Lt = jnp.where(jnp.sum(Lt**2, axis=0) <= (least * spread) ** 2, 0, Lt)
        return Lt, Factors(G.T, unit, done.pivots[:p], sizes, Lt, Et, Jt, done.rows[:, -n:])

    return lax.scan(step, jnp.zeros_like(identity), jnp.arange(horizon))[1]


def _noise_factors(system: System, horizon: int) -> tuple[Float[Array, "#T p+n p+n"], Array]:
    """The upper triangular root of the covariance of (C w + v, w), and the spreads of w.

    At the first reading, w is the error of the start. If nothing changes, the second serves all.
    """
    _, W, C, V, seen, start = system
    steps = min(horizon, 2) if max(map(len, (W, C, V, seen))) == 1 else horizon
    moves = jnp.concatenate([start[None], W])
    moves = jnp.take(psd_root(moves), jnp.arange(steps), 0, mode="clip")

    def factor(parts: tuple[Array, ...]) -> Array:
        move, C, error, seen = (jnp.broadcast_to(a, (len(parts[0]), *a.shape[1:])) for a in parts)
        reading = jnp.concatenate([matmul(C, move), error], axis=-1) * seen[..., None]
        columns = jnp.hstack([reading, jnp.pad(move, ((0, 0), (0, 0), (0, error.shape[-1])))])
        rounding = ROUNDING * epsilon(columns) * jnp.abs(columns).max(-1)
        return compress(columns, rounding=rounding).mT

    parts = moves, C, psd_root(V), seen
    factors = factor(parts) if steps <= 2 else map_windows(factor, parts, vector_width(parts, True))
    return factors, jnp.sqrt(jnp.sum(moves**2, axis=-1))


def smoothed_cov(factors: Factors) -> Float[Array, "T n n"]:
    """L Σ Lᵀ, where Σ = J Σ' Jᵀ + R Rᵀ is the covariance of ξ given all the readings."""

    def step(cov: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return congruence(now[0], cov) + now[1], cov

    Lt, last = factors.Lt, jnp.eye(factors.Lt.shape[-1], dtype=factors.Lt.dtype)
    cov = lax.scan(step, last, (factors.Jt, gram(factors.Rt.mT)), reverse=True)[1]
    return symmetrize(matmul(Lt.mT, matmul(cov, Lt)))


def smoothing_shift(factors: Factors, innovations: Float[Array, "T p"]) -> Float[Array, "T n"]:
    """What the later readings add to each estimate: L times the mean of ξ."""

    def step(mean: Array, now: tuple[Array, ...]) -> tuple[Array, Array]:
        Lt, Et, Jt, innovation = now
        return matvec(Et.T, innovation) + matvec(Jt.T, mean), matvec(Lt.T, mean)

    steps = factors.Lt, factors.Et, factors.Jt, innovations
    return lax.scan(step, jnp.zeros_like(factors.Lt[0, 0]), steps, reverse=True)[1]
