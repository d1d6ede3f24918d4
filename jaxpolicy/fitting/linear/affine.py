"""The least-squares fit u ≈ K x + k, from samples, from a summary, or from both."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from jaxpolicy.fitting.linear.derivatives import least_squares
from jaxpolicy.fitting.linear.moments import Moments, merge_across, require_same_sizes
from jaxpolicy.fitting.linear.problem import Problem
from jaxpolicy.fitting.linear.samples import Samples, checked_samples
from jaxpolicy.fitting.linear.summarizing import summarize
from jaxpolicy.foundations.checks import as_array, common_leading_shape
from jaxpolicy.foundations.numerics.products import diagonal, matvec, outer, sqrt_or_zero
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import Info, Status, first_status


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class FitInfo(Info):
    """How a fit went.

    Attributes:
        rank: How many directions the inputs span, each coordinate divided by its spread.
    """

    rank: Int[Array, "..."]

    _advice: ClassVar = {
        Status.UNDERDETERMINED: (
            "the samples are so few, or their weights so uneven, that they say nothing about the "
            "noise, so cov is too small. Collect more, flatten the weights, or borrow strength "
            "with fit_with_prior or fit_policy."
        ),
        Status.INVALID_INPUT: (
            "a counted row or the prior holds NaN or inf, a weight, count or ridge is negative, "
            "the prior's cov is indefinite, no row has any weight, or the answer overflows. "
            "Give bad rows a weight of 0, and rescale huge numbers."
        ),
    }


def fit_affine(
    x: ArrayLike,
    u: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
    unbiased: bool = False,
    axis_name: Hashable = None,
) -> tuple[LinearGaussian, FitInfo]:
    """Fit u ~ N(K x + k, cov) by minimising Σ w ‖u − K x − k‖² + ridge ‖K‖².

        K = Sux (Sxx + ridge I)⁻¹,   k = ū − K x̄,   cov = Σ w r rᵀ / Σ w,   r = u − K x − k

    Where the states do not span every direction, K is the smallest solution once each coordinate
    is divided by its spread, and a constant coordinate gets no gain (Björck, 1996, chapter 2).

    Args:
        x: States, `[..., M, n]`. Leading axes are a batch.
        u: Actions, `[..., M, m]`.
        weights: `[..., M]`, the number of times that each row counts. A row of weight 0 is absent,
            even if it holds NaN.
        ridge: scikit-learn's `alpha`: one number, or one per problem. It leaves k unpenalised.
        intercept: If false, k is 0 and nothing is centred.
        unbiased: Divide cov by Σw less the number of fitted coefficients.
        axis_name: The `shard_map` or `vmap` axis that the samples are split over, if any.

    Returns:
        A model with `K[..., m, n]`, `k[..., m]` and `cov[..., m, m]`, and a `FitInfo`.
    """
    return _fit(checked_samples(x, u, weights), None, ridge, intercept, unbiased, axis_name)


def fit_with_prior(
    x: ArrayLike,
    u: ArrayLike,
    prior: Moments,
    weights: ArrayLike | None = None,
    *,
    ridge: ArrayLike = 0.0,
    intercept: bool = True,
    unbiased: bool = False,
    axis_name: Hashable = None,
) -> tuple[LinearGaussian, FitInfo]:
    """Fit u ~ N(K x + k, cov) to the samples together with the prior's imagined ones.

    This is the normal-inverse-Wishart update (Murphy, 2007). For z = (x, u), N samples of mean z̄
    and scatter S, and a prior of count c, mean μ and covariance Σ, it fits the scatter

        S + c Σ + N c / (N + c) (z̄ − μ)(z̄ − μ)ᵀ

    The prior's leading axes broadcast against the samples'. Shapes, options and results are those
    of `fit_affine`.
    """
    samples = checked_samples(x, u, weights)
    require_same_sizes("prior", prior, samples.x.shape[-1], samples.u.shape[-1])
    return _fit(samples, prior, ridge, intercept, unbiased, axis_name)


def fit_moments(
    summary: Moments, *, ridge: ArrayLike = 0.0, intercept: bool = True, unbiased: bool = False
) -> tuple[LinearGaussian, FitInfo]:
    """Fit u ~ N(K x + k, cov) to the samples that a summary stands for: K = Sux Sxx⁻¹.

    Shapes, options and results are those of `fit_affine`.
    """
    return _fit(None, summary, ridge, intercept, unbiased, None)


@partial(jax.jit, static_argnames="intercept")
def standard_errors(
    summary: Moments, *, intercept: bool = True
) -> tuple[Float[Array, "... m n"], Float[Array, "... m"]]:
    """The standard errors of `fit_moments(summary)`'s K and k, for independent samples.

        var K[i, j] = s²ᵢ (Sxx⁻¹)ⱼⱼ,   var k[i] = s²ᵢ (1 / Σw + x̄ᵀ Sxx⁻¹ x̄)

    s² is the unbiased residual variance. A coefficient that the samples do not determine has an
    infinite error. Where they say nothing about the noise, or are invalid, every error is NaN.
    """
    problem = Problem(None, summary, None)
    solution = least_squares(problem, intercept, with_inverse=True)
    assert solution.inverse is not None and solution.null is not None
    n, fitted = summary.state_dim, solution.rank + intercept
    known = solution.valid & (summary.count > fitted)
    known &= problem.counted_rows(solution.blur, intercept) > fitted
    variance = diagonal(solution.cov) / jnp.where(known, summary.count - fitted, jnp.nan)[..., None]
    mean = summary.mean[..., :n]
    squares = diagonal(summary.cov)[..., :n] + (0 if intercept else mean**2)
    tolerance = jnp.finfo(mean.dtype).eps ** 0.5
    constant = diagonal(solution.inverse) == 0
    free = constant | (diagonal(solution.null) * squares > tolerance)
    K_error = outer(jnp.sqrt(variance), sqrt_or_zero(diagonal(solution.inverse)))
    K_error += jnp.where(free, jnp.inf, 0)[..., None, :]
    if not intercept:
        return K_error, 0 * variance
    leverage = 1 + jnp.sum(mean * matvec(solution.inverse, mean), axis=-1, keepdims=True)
    # k is undetermined if the mean state has a part along a direction that the samples lack.
    lacking = jnp.sum(mean * matvec(solution.null, mean), axis=-1)
    k_free = lacking > tolerance * jnp.sum(mean**2 * diagonal(solution.null), axis=-1)
    k_free |= (constant & (mean != 0)).any(-1)
    return K_error, jnp.sqrt(variance * leverage) + jnp.where(k_free, jnp.inf, 0)[..., None]


def _fit(
    samples: Samples | None,
    prior: Moments | None,
    ridge: ArrayLike,
    intercept: bool,
    unbiased: bool,
    axis_name: Hashable,
) -> tuple[LinearGaussian, FitInfo]:
    penalty = None if isinstance(ridge, (int, float)) and ridge == 0 else as_array(ridge)
    if samples is not None and axis_name is not None:
        summary = merge_across(summarize(samples), axis_name)
        samples, prior = None, summary if prior is None else summary.merge(prior)
    return _fit_problem(Problem(samples, prior, penalty), bool(intercept), bool(unbiased))


@partial(jax.jit, static_argnames=("intercept", "unbiased"))
def _fit_problem(
    problem: Problem, intercept: bool, unbiased: bool
) -> tuple[LinearGaussian, FitInfo]:
    problem = _broadcast(problem)
    solution = least_squares(problem, intercept)
    rank, cov = solution.rank, solution.cov
    if problem.ridge is not None:
        # A ridge hides the samples' own rank. XLA drops this second solve if nothing reads it.
        rank = least_squares(jax.lax.stop_gradient(problem._replace(ridge=None)), intercept).rank
    fitted = rank + intercept
    underdetermined = problem.counted_rows(solution.blur, intercept) <= fitted
    if unbiased:
        count = jnp.where(solution.valid, problem.total_weight, 0)
        underdetermined |= count <= fitted
        freedom = jnp.where(underdetermined, 1, count - fitted)
        cov = cov * jnp.where(underdetermined, 1, count / freedom)[..., None, None]
    # An overflow in K reaches k, and one in cov reaches its diagonal.
    valid = solution.valid & (jnp.isfinite(solution.k) & jnp.isfinite(diagonal(cov))).all(-1)
    status = first_status((~valid, Status.INVALID_INPUT), (underdetermined, Status.UNDERDETERMINED))
    model = select(valid, LinearGaussian(solution.K, solution.k, cov), jnp.nan)
    return model, FitInfo(status, rank)


def _broadcast(problem: Problem) -> Problem:
    """Give every field the same leading axes and dtype."""
    samples, prior, ridge = problem
    named = {} if samples is None else {"x": (samples.x, 2), "u": (samples.u, 2)}
    if samples is not None and samples.weights is not None:
        named["weights"] = (samples.weights, 1)
    if prior is not None:
        named["prior"] = (prior.cov, 2)
    dtype = jnp.result_type(*(array for array, _ in named.values()))
    batch = common_leading_shape("Pass one prior, or one per problem.", **named)
    if ridge is not None:
        mend = "Pass one ridge, or one per problem."
        batch = common_leading_shape(mend, **named, ridge=(ridge, 0))
        ridge = jnp.broadcast_to(ridge.astype(dtype), batch)
    if samples is not None:
        samples = jax.tree.map(lambda leaf: leaf.astype(dtype), samples).expanded(batch)
    return Problem(samples, None if prior is None else prior.expanded(batch, dtype), ridge)
