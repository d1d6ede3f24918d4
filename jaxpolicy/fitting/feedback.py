"""A controller whose gain and offset are smooth in time, as smooth as left-out rollouts ask.

Arrays are time first. A fold is the data without one fifth of the rollouts. Every estimate is made
on each fold, to be judged on the rollouts that it lacks, and once more on all the data.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxpolicy.fitting.pooling import about_step_means, beliefs, smoothed
from jaxpolicy.fitting.steps import Guide
from jaxpolicy.foundations.factor import eliminate
from jaxpolicy.foundations.lanes import select
from jaxpolicy.foundations.linalg import gram, inner, matmul, matvec, reciprocal_or_zero

_FOLDS = 5
# The gain is corrected over these reaches in steps, from one gain for all time to the finest.
_REACHES = (1e9, 60, 15, 5, 1.5)
# The ridges to choose among for each correction, in samples.
_RIDGES = (0.03, 0.3, 1.5, 6, 25, 100, 1e3, 1e9)
# The half-widths in steps of the local quadratics to choose among for the offset. 0 is none.
_WIDTHS = (0, 2, 3, 5, 8, 13, 21, 34)
_NEARBY_ERRORS = 40


def smooth_feedback(
    x: Float[Array, "T N n"], u: Float[Array, "T N m"], present: Bool[Array, "T N"]
) -> Guide:
    """Fit the controller, for rollouts whose padding is zero."""
    (x_mean, x), (u_mean, u) = about_step_means(x, present), about_step_means(u, present)
    x_scale, u_scale = (
        lax.stop_gradient(jnp.sqrt(reciprocal_or_zero((a**2).sum((0, 1)) / present.sum().clip(1))))
        for a in (x, u)
    )
    x, u = x * x_scale, u * u_scale
    fold = (jnp.cumsum(present.any(0)) - 1) % _FOLDS
    kept = present & (fold != jnp.arange(_FOLDS + 1)[:, None])[:, None]  # the last keeps all
    judged = present & (present.sum(1, keepdims=True) > 1)
    (x_shift, x_folds), (u_shift, u_folds) = (
        jax.vmap(about_step_means, (None, 0), 1)(a, kept) for a in (x, u)
    )

    def errors(K: Array, offsets: Array) -> Array:
        """Each rollout's error under each fold, `[T, N, folds, m]`."""
        return jnp.moveaxis(u[:, None] - inner(x[:, None], K) - offsets[:, :, None], 1, 2)

    def left_out(K: Array, offsets: Array) -> Array:
        return select(judged, errors(K, offsets)[:, jnp.arange(len(fold)), fold], 0)

    def blend(candidates: Array, errors: Array) -> Array:
        counts = judged.sum(1).astype(x.dtype) * errors.shape[-1]
        weights = beliefs((errors**2).sum((-2, -1)).T, counts, _NEARBY_ERRORS * errors.shape[-1])
        return jnp.sum(jnp.expand_dims(weights.T, range(2, candidates.ndim)) * candidates, axis=0)

    Sxx, Sux = gram(x_folds.mT), inner(u_folds.mT, x_folds.mT)
    identity = jnp.eye(x.shape[-1], dtype=x.dtype)

    def correct(K: Array, reach: Array) -> tuple[Array, None]:
        spread, slope = (smoothed(a, jnp.exp(-1 / reach)) for a in (Sxx, Sux - matmul(K, Sxx)))

        def with_ridge(ridge: Array) -> tuple[Array, Array]:
            whitener = eliminate(spread * (1 + 1e-5 * identity) + ridge * identity).whitener
            candidate = K + matmul(inner(slope, whitener), whitener)
            return candidate, left_out(candidate, u_shift - matvec(candidate, x_shift))

        return blend(*lax.map(with_ridge, jnp.array(_RIDGES, x.dtype))), None

    K = lax.scan(correct, jnp.zeros_like(Sux), jnp.array(_REACHES, x.dtype))[0]

    # What each nearby step's mean says about this step's offset, once the gain is allowed for.
    lags = np.arange(-_WIDTHS[-1], _WIDTHS[-1] + 1)
    near = jnp.arange(len(x))[:, None] + lags
    counts = select((near >= 0) & (near < len(x)), kept.sum(-1).T[near].astype(x.dtype), 0).mT
    x_gaps, u_gaps = (
        jnp.moveaxis(((mean[near] - mean[:, None]) * scale)[:, :, None] + shift[near], 1, 2)
        for mean, scale, shift in ((x_mean, x_scale, x_shift), (u_mean, u_scale, u_shift))
    )
    readings = u_gaps - inner(x_gaps, K)

    def with_width(width: Array) -> tuple[Array, Array]:
        offsets = matvec(readings.mT, _local_quadratic(counts, jnp.divide(lags, width + 1)))
        return offsets, left_out(K, offsets)

    offsets = blend(*lax.map(with_width, jnp.array(_WIDTHS, x.dtype)))
    u_unit = reciprocal_or_zero(u_scale)
    gain = K[:, -1] * u_unit[:, None] * x_scale
    by_fold = select(judged, errors(K, offsets)[:, :, :-1] * u_unit, 0)
    return Guide(gain, u_mean + offsets[:, -1] * u_unit, by_fold, fold, judged)


def _local_quadratic(counts: Float[Array, "... L"], lags: Float[Array, " L"]) -> Array:
    """The weights that give the value at lag 0 of a quadratic fitted over lags within ±1."""
    weights = counts * jnp.maximum(1 - lags**2, 0) ** 2
    powers = lags.clip(-1, 1).astype(counts.dtype) ** jnp.arange(5)[:, None]
    sums = inner(weights, powers)[..., np.add.outer(range(3), range(3))]
    whitener = eliminate(sums + 1e-4 * sums[..., :1, :1] * jnp.diag(jnp.arange(3) > 0)).whitener
    return weights * matmul(gram(whitener.mT)[..., 0], powers[:3])
