"""The solve as a JAX operation, with derivatives of every order that hold the rank fixed.

The fit depends on the samples only through their mean and covariance. So JAX differentiates those,
and the rule here differentiates the normal equations K G = C, with G the covariance of x plus the
ridge and C that of u with x (at a fixed rank: Golub and Pereyra, 1973). No factorisation is
differentiated, so repeated singular values and singular covariances are ordinary cases.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxpolicy.fitting.linear.least_squares import solve
from jaxpolicy.fitting.linear.problem import Problem, Solution
from jaxpolicy.fitting.linear.summarizing import summarize
from jaxpolicy.foundations.numerics.products import (
    diagonal,
    inner,
    matmul,
    matvec,
    outer,
    symmetrize,
)
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.foundations.transforms.primitive import BatchedPrimitive


def least_squares(problem: Problem, intercept: bool, with_inverse: bool = False) -> Solution:
    """Solve problems whose fields all have the same leading axes."""
    axes = jax.eval_shape(lambda: problem.rows).ndim
    return _primitive(problem, axes, intercept=intercept, with_inverse=with_inverse)


def _outputs(problem: Problem, intercept: bool, with_inverse: bool) -> Solution:
    n, m = problem.sizes
    dtype = jax.tree.leaves(problem)[0].dtype
    square = ((n, n), dtype) if with_inverse else None
    parts = [
        ((m, n), dtype),
        ((m,), dtype),
        ((m, m), dtype),
        ((), "int32"),
        ((), dtype),
        ((), bool),
    ]
    return Solution(*(part and jax.ShapeDtypeStruct(*part) for part in [*parts, square, square]))  # pyright: ignore[reportArgumentType]


def _statistics(problem: Problem, valid: Array, intercept: bool) -> tuple[Array, Array, Array]:
    """The mean and covariance that the fit depends on, and the ridge per unit of weight."""
    # A failed problem must not send NaN back to anything that it shares with the others.
    samples, prior, ridge = select(valid, problem, 0)
    summary = prior if samples is None else summarize(samples)
    assert summary is not None
    if samples is not None and prior is not None:
        summary = summary.merge(prior)
    penalty = jnp.zeros_like(summary.count)
    if ridge is not None:
        penalty = ridge / jnp.where(valid, summary.count, 1)
    if intercept:
        return summary.mean, summary.cov, penalty
    return jnp.zeros_like(summary.mean), summary.cov + outer(summary.mean, summary.mean), penalty


def _jvp(
    problem: Problem, tangents: Problem, _axes: int, intercept: bool, with_inverse: bool
) -> tuple[Solution, Solution]:
    solution = least_squares(problem, intercept, with_inverse=True)
    K, inverse, null = solution.K, solution.inverse, solution.null
    assert inverse is not None and null is not None
    n = K.shape[-1]
    (mean, joint, penalty), (d_mean, d_joint, d_penalty) = jax.jvp(
        lambda problem: _statistics(problem, solution.valid, intercept), (problem,), (tangents,)
    )
    d_G = d_joint[..., :n, :n]
    # The change in the covariance of the residuals with (x, u), for a fixed K.
    d_residual = d_joint[..., n:, :] - matmul(K, d_joint[..., :n, :])
    d_slope = d_residual[..., :n]
    if problem.ridge is not None:
        d_G = d_G + d_penalty[..., None, None] * jnp.eye(n, dtype=K.dtype)
        d_slope = d_slope - d_penalty[..., None, None] * K
    squares = (diagonal(joint)[..., :n] + penalty[..., None])[..., None, :]
    d_squares = diagonal(d_G)[..., None, :]

    def keep_smallest(gain: Array) -> Array:
        """The change that keeps `gain` the smallest solution as the null space and scales move."""
        return matmul(matmul(matmul(gain * squares, inverse), d_G) - gain * d_squares, null)

    d_K = matmul(d_slope, inverse) + keep_smallest(K)
    d_k = d_mean[..., n:] - matvec(K, d_mean[..., :n]) - matvec(d_K, mean[..., :n])
    d_cov = d_residual[..., n:] - inner(d_residual[..., :n], K)
    if problem.ridge is not None:  # without one, K minimises cov and so does not move it
        d_cov = d_cov - 2 * penalty[..., None, None] * inner(d_K, K)
    change = solution._replace(K=d_K, k=d_k, cov=symmetrize(d_cov), inverse=None, null=None)
    change = change._replace(blur=jnp.zeros_like(solution.blur))
    if not with_inverse:
        return solution._replace(inverse=None, null=None), change
    turned = matmul(inverse, d_G)
    d_inverse = symmetrize(2 * keep_smallest(inverse) - matmul(turned, inverse))
    d_null = -symmetrize(matmul(2 * turned + null * d_squares, null))
    return solution, change._replace(inverse=d_inverse, null=d_null)


_primitive = BatchedPrimitive("jaxpolicy_least_squares", solve, _outputs, _jvp, shared=True)
