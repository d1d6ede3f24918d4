"""Whether the rollouts tell the actions' effect from the state's."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxpolicy.fitting.ridge import ridge_whitener
from jaxpolicy.fitting.rollouts.pooling import about_step_means, decay_for, pooled_mean, smoothed
from jaxpolicy.fitting.smooth.gaussian_process import kernel
from jaxpolicy.fitting.smooth.model import with_one
from jaxpolicy.fitting.smooth.regression import (
    Rows,
    at_most,
    neighbours,
    spread_points,
    standardised,
)
from jaxpolicy.foundations.numerics.factorisations import conditional_variances
from jaxpolicy.foundations.numerics.products import (
    diagonal,
    gram,
    inner,
    matmul,
    reciprocal_or_zero,
)
from jaxpolicy.foundations.transforms.lanes import select

# An action whose own variance is less than this share of its total is taken to have none. Less
# lets a changing gain pass for exploration; more flags exploration that is slight but real.
_LEAST_NOISE_SHARE = 1e-3
# An effect must be this many standard errors. Less passes ones that are half wrong.
_CLEARANCE = 4
# An action does nothing if it surely makes less than this share of the changes. More passes an
# effect that is real but poorly known.
_NEGLIGIBLE = 0.02
# The rows, inducing points and ridge of the regression of the actions on the state. More points and
# less ridge follow sharper feedback, until rounding spoils the fit.
_ROWS, _POINTS, _RIDGE = 1000, 50, 1e-5


class Exploration(NamedTuple):
    """How the actions varied."""

    varied: Bool[Array, " T"]  # whether each of them did at or near the step, apart from the state
    unexplained: Float[Array, " m"]  # the sum of squares of the part that did
    squares: Float[Array, " m"]  # that of all their differences between rollouts

    @classmethod
    def of(cls, x: Array, inputs: Float[Array, "T N n+m"], present: Array, n: int) -> "Exploration":
        """From what a controller could act on, and the inputs of each step's fit."""
        (mean, deviations), counts = (
            about_step_means(inputs, present),
            present.sum(1).astype(x.dtype),
        )
        variance, squares = (
            _unexplained(x, inputs[..., n:], present),
            (deviations[..., n:] ** 2).sum((0, 1)),
        )
        enough = (variance * (counts - 1).clip(0).sum() > _LEAST_NOISE_SHARE * squares).all()
        return cls(enough & _varied(mean, deviations, counts, n), variance * counts.sum(), squares)

    def widened(self, errors: Float[Array, "T n n+m"], noise: Float[Array, "T n n"]) -> Array:
        """Standard errors of [A, B] that claim no more than this exploration can show."""
        least = jnp.sqrt(diagonal(noise)[..., None] / self.unexplained)
        return select(self.varied, errors.at[..., noise.shape[-1] :].max(least), jnp.inf)

    def determines(
        self, K: Array, errors: Array, changes: Float[Array, "T N n"]
    ) -> Bool[Array, " T"]:
        """Whether each action's effect stands clear of its error, or is surely a small one."""
        B, errors = K[..., changes.shape[-1] :], errors[..., changes.shape[-1] :]
        clear = (jnp.abs(B) > _CLEARANCE * errors).any(-2)
        small = errors**2 * self.squares <= _NEGLIGIBLE**2 * (changes**2).sum((0, 1))[:, None]
        return self.varied & (clear | small.all(-2)).all(-1)


def _varied(mean: Array, deviations: Array, counts: Array, n: int) -> Bool[Array, " T"]:
    """Whether every action varies, at or near each step, beyond what the rest explains."""
    freedom, wanted = jnp.maximum(counts - 1, 0), mean.shape[-1] + 1
    scatter = gram(deviations.mT)
    spread = pooled_mean(scatter, freedom, wanted)
    own = conditional_variances(spread)[:, n:]
    rounding = (8 * jnp.finfo("float32").eps * mean[:, n:]) ** 2
    varies = (own > rounding) & ((diagonal(scatter)[:, n:] > rounding) | (freedom == 0)[:, None])
    # Where too few rollouts force steps to be pooled, a changing gain passes for a little noise.
    # Only a share that stays tiny over a stretch of steps tells the two apart.
    share = jnp.where(varies, own / diagonal(spread)[:, n:], 0).clip(1e-6)
    persists = smoothed(counts[:, None] * jnp.log(share / _LEAST_NOISE_SHARE), 0.8) >= 0
    return (varies & (persists | (decay_for(freedom, wanted) == 0))).all(-1)


def _unexplained(
    x: Float[Array, "T N n"], u: Float[Array, "T N m"], present: Bool[Array, "T N"]
) -> Float[Array, " m"]:
    """The variance of each action that the others and a smooth function of the state leave.

    Only that part tells its effect from the state's. The smooth model's own posterior cannot say
    so: its tuning settles on the simplest explanation, and is then sure of it.
    """
    rows = Rows(*(a.swapaxes(0, 1).reshape(present.size, *a.shape[2:]) for a in (x, u, u, present)))
    z, u, _, mask, *_ = at_most(_ROWS, standardised(rows)[0])
    points = z[spread_points(mask, min(_POINTS, len(mask) // 3 + 1))]
    bumps = kernel(z, points, jnp.full_like(z[0], math.log(z.shape[1]) / 2))
    design = select(mask, jnp.hstack([with_one(z), bumps]), 0)
    scatter = gram(design.T)
    basis = inner(design, ridge_whitener(scatter, _RIDGE * diagonal(scatter)))
    left = select(mask, u - u[jnp.argmax(mask)], 0)
    for _ in range(2):
        left -= matmul(basis, matmul(basis.T, left))
    # What this fit cannot follow is the same for neighbouring states, and exploration is not.
    rows, nearest = neighbours(z, mask)
    apart = gram((left[rows] - left[nearest]).T) / (2 * len(rows))
    cov = apart * mask.sum() / (mask.sum() - jnp.sum(basis**2)).clip(1)
    return reciprocal_or_zero(jnp.sum(ridge_whitener(cov, _RIDGE * diagonal(cov)) ** 2, axis=0))
