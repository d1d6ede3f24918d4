"""Gaussians, plain and conditional."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxpolicy.foundations.checks import (
    as_floats,
    common_leading_shape,
    require_sizes,
    require_trailing,
    shape_error,
)
from jaxpolicy.foundations.numerics.factorisations import cholesky, psd_root, whiten
from jaxpolicy.foundations.numerics.products import (
    diagonal,
    fenced_sum,
    inner,
    matmul,
    matvec,
    symmetrize,
)
from jaxpolicy.vocabulary.status import describe

_LOG_TWO_PI = math.log(2 * math.pi)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Gaussian:
    """x ~ N(mean, cov), with `mean[..., n]` and `cov[..., n, n]`. `cov` may be singular."""

    mean: Float[Array, "... n"]
    cov: Float[Array, "... n n"]

    def checked(self, name: str = "gaussian") -> "Gaussian":
        """The same distribution as float arrays with equal leading axes, or a `ValueError`."""
        mean, cov = as_floats(self.mean, self.cov)
        if mean.ndim == 0:
            raise shape_error(f"{name}.mean", (), "(..., n)", "Wrap a single number in a list.")
        require_sizes(**{f"{name}.mean": mean})
        n = mean.shape[-1]
        require_trailing(f"{name}.cov", cov, (n, n), "For variances, use jnp.diag(variances).")
        leading = common_leading_shape("Give both the same ones.", mean=(mean, 1), cov=(cov, 2))
        return Gaussian(_expand(mean, leading, 1), _expand(cov, leading, 2))

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Float[Array, "... n"]:
        """Draw mean + L ε with L Lᵀ = cov. `shape` adds leading axes of independent draws."""
        mean = self.checked().mean
        return _sample(key, jnp.broadcast_to(mean, (*shape, *mean.shape)), *as_floats(self.cov))

    def __repr__(self) -> str:
        return f"Gaussian(mean={describe(self.mean)}, cov={describe(self.cov)})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LinearGaussian:
    """u ~ N(K x + k, cov), with `K[..., m, n]`, `k[..., m]` and `cov[..., m, m]`.

    It is every policy, and with (x, u) as its input every dynamics model. Over time, time is the
    leading axis: `policy[t]` is one step and `len(policy)` the horizon. In the methods, leading
    axes broadcast against those of `x` from the right, so `states[N, T, n]` works as it is.
    """

    K: Float[Array, "... m n"]
    k: Float[Array, "... m"]
    cov: Float[Array, "... m m"]

    def checked(self, name: str = "policy") -> "LinearGaussian":
        """The same model as float arrays with equal leading axes, or a `ValueError`."""
        K, k, cov = as_floats(self.K, self.k, self.cov)
        if K.ndim < 2:
            raise shape_error(f"{name}.K", K.shape, "(..., m, n)", "One output is K[None, :].")
        require_sizes(**{f"{name}.K": K, f"{name}.k": k})
        m = K.shape[-2]
        require_trailing(f"{name}.k", k, (m,), f"It has one entry per row of K, {K.shape}.")
        require_trailing(f"{name}.cov", cov, (m, m), "For variances, use jnp.diag(variances).")
        mend = "Before stacking models whose k or cov has no time axis, call their checked()."
        leading = common_leading_shape(mend, K=(K, 2), k=(k, 1), cov=(cov, 2))
        return LinearGaussian(
            _expand(K, leading, 2), _expand(k, leading, 1), _expand(cov, leading, 2)
        )

    def mean(self, x: ArrayLike) -> Float[Array, "... m"]:
        """K x + k, for `x[..., n]`."""
        return _mean(*self._with_input(x))

    def sample(self, key: Array, x: ArrayLike) -> Float[Array, "... m"]:
        """Draw u for each `x[..., n]`, independently. `cov` may be singular."""
        return _sample(key, self.mean(x), *as_floats(self.cov))

    def log_prob(self, x: ArrayLike, u: ArrayLike) -> Float[Array, "..."]:
        """log N(u; K x + k, cov), for `x[..., n]` and `u[..., m]`. NaN if `cov` is singular."""
        mean, u, cov = as_floats(self.mean(x), u, self.cov)
        require_trailing("u", u, mean.shape[-1:], "It has one entry per row of K.")
        common_leading_shape("Pass one action per state.", u=(u, 1), mean=(mean, 1))
        return _log_prob(u, mean, cov)

    def entropy(self) -> Float[Array, "..."]:
        """½ log det(2πe cov), in nats. It is −∞ if `cov` is singular."""
        return _entropy(self.checked().cov)

    def kl(self, other: "LinearGaussian", x: ArrayLike) -> Float[Array, "..."]:
        """KL(self(·|x) ‖ other(·|x)) in nats, for `x[..., n]`. NaN if `other.cov` is singular."""
        mine, theirs = self._with_input(x), other._with_input(x)
        K, k, x, other_K, other_k, cov, other_cov = as_floats(
            *mine, *theirs[:2], self.cov, other.cov
        )
        require_trailing("other.cov", other_cov, cov.shape[-2:], "Both need the same outputs.")
        common_leading_shape("Both need one horizon.", self=(K, 2), other=(other_K, 2))
        return _kl(LinearGaussian(K, k, cov), LinearGaussian(other_K, other_k, other_cov), x)

    def joint(self, states: Gaussian) -> Gaussian:
        """The distribution of (x, u) for x ~ `states` = N(μ, Σ).

        Its mean is (μ, K μ + k) and its covariance [[Σ, Σ Kᵀ], [K Σ, K Σ Kᵀ + cov]].
        """
        model, states = self.checked(), states.checked("states")
        mean = model.mean(states.mean)
        leading = mean.shape[:-1]
        cross = matmul(model.K, states.cov)
        spread = symmetrize(inner(cross, model.K) + model.cov)
        return Gaussian(
            jnp.concatenate([_expand(states.mean, leading, 1), mean], axis=-1),
            jnp.block([[_expand(states.cov, leading, 2), cross.mT], [cross, spread]]),
        )

    def __len__(self) -> int:
        K = self.checked().K
        if K.ndim == 2:
            raise TypeError(f"This LinearGaussian has no time axis: K has shape {K.shape}.")
        return K.shape[0]

    def __getitem__(self, t: Any) -> "LinearGaussian":
        horizon = len(self)
        # JAX clamps an index that is out of range, which would hide an off-by-one.
        concrete = hasattr(t, "__index__") and not isinstance(t, jax.core.Tracer)
        if concrete and jnp.ndim(t) == 0 and not -horizon <= operator.index(t) < horizon:
            raise IndexError(f"Step {t} is out of range for a horizon of {horizon}.")
        return jax.tree.map(lambda leaf: leaf[t], self.checked())

    def __iter__(self) -> Iterator["LinearGaussian"]:
        return (self[t] for t in range(len(self)))

    def __repr__(self) -> str:
        K, k, cov = map(describe, (self.K, self.k, self.cov))
        return f"LinearGaussian(K={K}, k={k}, cov={cov})"

    def _with_input(self, x: ArrayLike) -> tuple[Array, ...]:
        model = self.checked()
        K, k, x = as_floats(model.K, model.k, x)
        require_trailing("x", x, K.shape[-1:], "A dynamics model takes the concatenation (x, u).")
        common_leading_shape(
            "Time is x's last leading axis. To drop the final state, use states[..., :-1, :].",
            K=(K, 2),
            x=(x, 1),
        )
        return K, k, x


def linear_dynamics(
    A: ArrayLike, B: ArrayLike, c: ArrayLike | None = None, cov: ArrayLike | None = None
) -> LinearGaussian:
    """x' ~ N(A x + B u + c, cov), as a `LinearGaussian` with K = [A, B].

    Each of `A[n, n]`, `B[n, m]`, `c[n]` and `cov[n, n]` may have a leading time axis. `c` and `cov`
    default to zero.
    """
    A, B = as_floats(A, B)
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise shape_error("A", A.shape, "(..., n, n)", "It maps a state to a state.")
    n = A.shape[-1]
    if B.ndim < 2 or B.shape[-2] != n:
        raise shape_error("B", B.shape, f"(..., {n}, m)", "For one action, use B[:, None].")
    leading = common_leading_shape("Time comes first.", A=(A, 2), B=(B, 2))
    return LinearGaussian(
        jnp.concatenate([_expand(A, leading, 2), _expand(B, leading, 2)], axis=-1),
        jnp.zeros(n, A.dtype) if c is None else as_floats(c)[0],
        jnp.zeros((n, n), A.dtype) if cov is None else as_floats(cov)[0],
    ).checked("dynamics")


def over_time(model: LinearGaussian, horizon: int) -> LinearGaussian:
    """A checked model with a time axis, repeated if it had none."""
    if model.K.ndim == 3:
        return model
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (horizon, *leaf.shape)), model)


def _expand(array: Array, leading: tuple[int, ...], trailing: int) -> Array:
    shape = (*leading, *array.shape[array.ndim - trailing :])
    return array if array.shape == shape else jnp.broadcast_to(array, shape)


@jax.jit
def _mean(K: Array, k: Array, x: Array) -> Array:
    return matvec(K, x) + k


@jax.jit
def _sample(key: Array, mean: Array, cov: Array) -> Array:
    noise = jax.random.normal(key, mean.shape, mean.dtype)
    return mean + fenced_sum(psd_root(cov) * noise[..., None, :])


@jax.jit
def _log_prob(u: Array, mean: Array, cov: Array) -> Array:
    whitener, log_det = whiten(cov)
    distance = jnp.sum(matvec(whitener, u - mean) ** 2, axis=-1)
    return -0.5 * (distance + log_det + cov.shape[-1] * _LOG_TWO_PI)


@jax.jit
def _entropy(cov: Array) -> Array:
    return 0.5 * (whiten(cov)[1] + cov.shape[-1] * (1 + _LOG_TWO_PI))


@jax.jit
def _kl(model: LinearGaussian, other: LinearGaussian, x: Array) -> Array:
    """Each term comes from a difference of parameters, so a tiny divergence keeps its digits."""
    whitener, other_log_det = whiten(other.cov)
    shift = matvec(model.K - other.K, x) + (model.k - other.k)
    distance = jnp.sum(matvec(whitener, shift) ** 2, axis=-1)
    change = inner(matmul(whitener, symmetrize(model.cov - other.cov)), whitener)
    # The covariances add tr D − log det(I + D) for this change D, which cancels if D is small.
    # Then the pivots of I + D are 1 + excess, and the rest of its trace is a sum of squares.
    small = jnp.sum(change**2, axis=(-2, -1)) < 0.25
    change_if_small = jnp.where(small[..., None, None], change, 0)
    root = cholesky(change_if_small + jnp.eye(change.shape[-1], dtype=change.dtype))
    coupling = jnp.sum(jnp.tril(root, -1) ** 2, axis=-1)
    excess = diagonal(change_if_small) - coupling
    near = jnp.sum(coupling + (excess - jnp.log1p(excess)), axis=-1)
    far = diagonal(change).sum(-1) + other_log_det - whiten(model.cov)[1]
    return 0.5 * (jnp.where(small, near, far) + distance)
