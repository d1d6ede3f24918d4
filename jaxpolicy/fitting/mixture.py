"""A Gaussian mixture over (x, u), the prior in Guided Policy Search (Levine and Abbeel, 2014)."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxpolicy.fitting.linear.moments import Moments
from jaxpolicy.fitting.linear.rounding import rounding_spread
from jaxpolicy.fitting.linear.samples import Samples, checked_samples
from jaxpolicy.fitting.linear.summarizing import summarize
from jaxpolicy.foundations.checks import checked_scalar, require_shape, shape_error
from jaxpolicy.foundations.numerics.factorisations import eliminate
from jaxpolicy.foundations.numerics.products import (
    computed_once,
    diagonal,
    epsilon,
    inner,
    matvec,
    outer,
    reciprocal_or_zero,
)
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.vocabulary.status import Info, Status, describe, first_status

# A component with too few samples for a covariance has up to this many imagined ones, with the mean
# covariance within components. More steadies it, but blurs it with the others.
_IMAGINED = 1e-2
# Rounds of k-means before EM. Each is far cheaper than one of EM, but soon stops saving any.
_SEEDING_ROUNDS = 5


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Mixture:
    """z = (x, u) ~ Σ weights[c] N(means[c], covs[c]), over C components."""

    weights: Float[Array, " C"]
    means: Float[Array, "C d"]
    covs: Float[Array, "C d d"]

    def log_prob(self, x: ArrayLike, u: ArrayLike) -> Float[Array, "... M"]:
        """The log density of each of `x[..., M, n]` and `u[..., M, m]`."""
        return jax.nn.logsumexp(_log_joint(self, self._checked(x, u, None)), axis=-2)

    def prior(
        self, x: ArrayLike, u: ArrayLike, count: ArrayLike, weights: ArrayLike | None = None
    ) -> Moments:
        """`count` imagined samples from the components that explain these samples.

        With πc the samples' mean responsibility, the prior has mean μ = Σ πc μc and covariance
        Σ πc (Σc + (μc − μ)(μc − μ)ᵀ). `x[..., M, n]` and `u[..., M, m]` give one per leading index.
        """
        samples = self._checked(x, u, weights)
        mean, cov = _matched(self, samples)
        prior = Moments.from_gaussian(mean, cov, count, samples.x.shape[-1])
        # Unlike other imagined samples, these have the spread of numbers that were rounded.
        centre, ones = prior.origin[..., : prior.state_dim], jnp.ones_like(prior.count)
        rounded = rounding_spread(samples.resolution, centre, 0 * centre, ones)
        return replace(prior, rounding=jnp.maximum(prior.rounding, rounded))

    def __repr__(self) -> str:
        return f"Mixture(weights={describe(self.weights)}, means={describe(self.means)})"

    def _checked(self, x: ArrayLike, u: ArrayLike, weights: ArrayLike | None) -> Samples:
        samples = checked_samples(x, u, weights)
        m = self.means.shape[-1] - samples.x.shape[-1]
        require_shape("u", samples.u, (*samples.u.shape[:-1], m), "The mixture was fitted to that.")
        return samples.expanded(samples.batch_shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class MixtureInfo(Info):
    """How `fit_mixture` went.

    Attributes:
        log_likelihood: The weighted mean over the samples, before the last update.
        imagined: The most samples of the mean spread within components that any component was
            given, in units of the mean weight. One with n + m + 2 samples of its own gets none.
    """

    log_likelihood: Float[Array, ""]
    iterations: Int[Array, ""]
    imagined: Float[Array, ""]

    _advice: ClassVar = {
        Status.MAX_ITERATIONS: "EM had not settled. Raise max_iterations, or pass start=mixture.",
        Status.INVALID_INPUT: (
            "a counted row holds NaN or inf, a weight is negative, no row has any weight, or a "
            "coordinate's variance is beyond the range of the dtype: change its units."
        ),
    }


class _Iterate(NamedTuple):
    mixture: Mixture
    likelihood: Array
    settled: Array
    iterations: Array


def fit_mixture(
    key: Array,
    x: ArrayLike,
    u: ArrayLike,
    components: int,
    weights: ArrayLike | None = None,
    *,
    start: Mixture | None = None,
    max_iterations: ArrayLike = 200,
    tolerance: ArrayLike = 1e-3,
) -> tuple[Mixture, MixtureInfo]:
    """Fit a Gaussian mixture to the rows (x, u) by EM (Dempster, Laird and Rubin, 1977).

    Args:
        key: For the k-means++ start (Arthur and Vassilvitskii, 2007).
        x: `[M, n]`. For dynamics, the concatenation of state and action.
        u: `[M, m]`.
        weights: `[M]`. A row of weight 0 is absent.
        start: A mixture to continue from, instead of k-means++.
        tolerance: Stop once the mean log-likelihood changes by less than this, in nats.
    """
    samples = checked_samples(x, u, weights)
    if samples.batch_shape:
        raise shape_error("x", samples.x.shape, "(M, n)", "Use x.reshape(-1, n), or vmap.")
    if components < 1:
        raise ValueError(f"`components` must be at least 1, not {components}.")
    dtype = samples.x.dtype
    if start is not None:
        shape = (components, samples.x.shape[1] + samples.u.shape[1])
        require_shape("start.means", start.means, shape, "Continue with the same sizes.")
    limit = checked_scalar("max_iterations", max_iterations, jnp.int32)
    return _fit(
        key, samples, start, limit, checked_scalar("tolerance", tolerance, dtype), components
    )


@partial(jax.jit, static_argnames="components")
def _fit(
    key: Array,
    samples: Samples,
    start: Mixture | None,
    limit: Array,
    tolerance: Array,
    components: int,
) -> tuple[Mixture, MixtureInfo]:
    samples = samples.expanded(())
    overall = summarize(samples)
    count, mean, cov = overall.count, overall.mean, overall.cov
    weights = jnp.ones_like(samples.x[:, 0]) if samples.weights is None else samples.weights
    weights = weights / count * samples.rows
    z = select(weights > 0, jnp.concatenate([samples.x, samples.u], axis=-1), 0)
    vanished = (diagonal(cov) == 0) & (overall.root != 0).any(-1)
    valid = (count > 0) & jnp.isfinite(cov).all() & ~vanished.any()
    n, d = samples.x.shape[1], z.shape[1]
    present = Samples(z[:, :n], z[:, n:], None)
    # A coordinate that is constant within every component, as a contact flag is, still tells them
    # apart. This variance is too small to show beside any that the numbers can hold.
    least = jnp.diag(epsilon(z) ** 3 * diagonal(cov))

    def maximise(responsibilities: Array) -> Mixture:
        parts = summarize(replace(present, weights=responsibilities * weights))
        sizes = parts.count
        within = jnp.sum((sizes / sizes.sum())[:, None, None] * parts.cov, axis=0)
        imagined = _IMAGINED * jnp.maximum(1 - sizes / (d + 2), 0)
        share = (imagined / (sizes + imagined))[:, None, None]
        covs = (1 - share) * parts.cov + share * within + least
        means = jnp.where(sizes[:, None] > 0, parts.mean, mean)
        return Mixture((sizes + imagined) / (sizes + imagined).sum(), means, covs)

    def iterate(now: _Iterate) -> _Iterate:
        log_joint = _log_joint(now.mixture, present)
        log_prob = jax.nn.logsumexp(log_joint, axis=0)
        likelihood = jnp.sum(weights * log_prob) / weights.sum()
        settled = jnp.abs(likelihood - now.likelihood) < tolerance
        mixture = maximise(jnp.exp(log_joint - log_prob))
        return _Iterate(mixture, likelihood, settled, now.iterations + 1)

    if start is None:
        scaled = (z - mean) * jnp.sqrt(reciprocal_or_zero(diagonal(cov)))
        first = maximise(_clusters(key, lax.stop_gradient(scaled), weights, components))
    else:
        first = jax.tree.map(lambda a: a.astype(z.dtype), start)
    mixture, likelihood, settled, iterations = lax.while_loop(
        lambda now: valid & ~now.settled & (now.iterations < limit),
        iterate,
        _Iterate(first, jnp.full_like(count, -jnp.inf), jnp.bool(False), jnp.int32(0)),
    )
    valid &= jnp.isfinite(mixture.means).all()
    status = first_status((~valid, Status.INVALID_INPUT), (~settled, Status.MAX_ITERATIONS))
    mixture = select(valid, mixture, jnp.nan)
    return mixture, MixtureInfo(status, likelihood, iterations, jnp.full_like(count, _IMAGINED))


def _clusters(key: Array, z: Array, weights: Array, components: int) -> Float[Array, "C M"]:
    """Membership after k-means++ seeding and a few rounds of k-means. Ties are shared."""

    def seed(nearest: Array, key: Array) -> tuple[Array, Array]:
        odds = jnp.cumsum(weights * (nearest + 1e-20))
        centre = z[jnp.argmax(odds >= odds[-1] * (1 - jax.random.uniform(key, (), z.dtype)))]
        return jnp.minimum(nearest, jnp.sum((z - centre) ** 2, axis=-1)), centre

    def members(centres: Array) -> Array:
        distances = jnp.sum(centres**2, axis=-1, keepdims=True) - 2 * inner(centres, z)
        distances = computed_once(distances)  # or two uses may round apart, and none be the least
        nearest = (distances == distances.min(0)).astype(z.dtype)
        return nearest / nearest.sum(0)

    def recentre(_: Array, centres: Array) -> Array:
        shares = members(centres) * weights
        return inner(shares, z.T) * reciprocal_or_zero(shares.sum(1, keepdims=True))

    centres = lax.scan(seed, jnp.full_like(weights, 1e10), jax.random.split(key, components))[1]
    return members(lax.fori_loop(0, _SEEDING_ROUNDS, recentre, centres))


@jax.jit
def _log_joint(mixture: Mixture, samples: Samples) -> Float[Array, "... C M"]:
    """log weight + log density, in which a coordinate that never varied has no say."""
    d = mixture.means.shape[-1]
    # Coordinates that depend on each other exactly leave only rounding to divide by.
    done = eliminate(
        mixture.covs * (1 + 4 * d * epsilon(mixture.covs) * jnp.eye(d, dtype=mixture.covs.dtype))
    )
    z = jnp.concatenate([samples.x, samples.u], axis=-1)
    z = z.mT[..., None, :, :] - mixture.means[..., None]
    distances = jnp.sum(inner(done.whitener, z.mT) ** 2, axis=-2)
    volume = jnp.log(jnp.where(done.pivots > 0, 2 * math.pi * done.pivots, 1)).sum(-1)
    return (jnp.log(mixture.weights) - 0.5 * volume)[:, None] - 0.5 * distances


@jax.jit
def _matched(mixture: Mixture, samples: Samples) -> tuple[Array, Array]:
    """The mean and covariance of the mixture, reweighted by the samples' responsibilities."""
    weights = jnp.ones_like(samples.x[..., 0]) if samples.weights is None else samples.weights
    present = Samples(*select(weights != 0, (samples.x, samples.u), 0), None)
    shares = matvec(jax.nn.softmax(_log_joint(mixture, present), axis=-2), weights)
    shares = jnp.where(shares.sum(-1, keepdims=True) == 0, mixture.weights, shares)
    shares /= shares.sum(-1, keepdims=True)
    # Measuring from the likeliest component keeps its digits, and a constant coordinate exact.
    likeliest = lax.stop_gradient(mixture.means[jnp.argmax(shares, axis=-1)])
    mean = likeliest + matvec((mixture.means - likeliest[..., None, :]).mT, shares)
    gaps = mixture.means - mean[..., None, :]
    return mean, jnp.sum(shares[..., None, None] * (mixture.covs + outer(gaps, gaps)), axis=-3)
