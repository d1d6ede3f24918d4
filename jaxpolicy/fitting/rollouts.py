"""A fit for every time step from a few rollouts, with a prior drawn from all the steps."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from jaxpolicy.fitting.affine import FitInfo, fit_affine, fit_with_prior
from jaxpolicy.fitting.feedback import smooth_feedback
from jaxpolicy.fitting.moments import Moments
from jaxpolicy.fitting.pooling import about_step_means, beliefs, decay_for, pooled_mean
from jaxpolicy.fitting.smooth import fit_smooth
from jaxpolicy.foundations.checks import (
    as_array,
    as_floats,
    require_shape,
    require_variation_survives,
    shape_error,
)
from jaxpolicy.foundations.factor import eliminate, psd_root
from jaxpolicy.foundations.lanes import all_finite, select
from jaxpolicy.foundations.linalg import (
    diagonal,
    epsilon,
    gram,
    inner,
    matmul,
    matvec,
    reciprocal_or_zero,
    sqrt_or_zero,
    symmetrize,
)
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian
from jaxpolicy.vocabulary.status import Status, first_status

# The prior counts to choose among. The last is finite, so that enough rollouts outweigh any prior.
_COUNTS = (0.01, 0.1, 0.5, 2, 8, 30, 150, 1000)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class RolloutFitInfo(FitInfo):
    """How `fit_dynamics` or `fit_policy` went, at each step.

    Attributes:
        rank: `[T]`, how many directions the step's own inputs span.
        prior_share: `[T]`, the prior's count as a share of it and the step's rollouts together.
        held_out_error: `[T, outputs]`, the root mean square error on left-out samples.
        prior: Each step's prior. `fit_with_prior` with it gives the same K and k.
    """

    prior_share: Float[Array, " T"]
    held_out_error: Float[Array, "T outputs"]
    prior: Moments

    _advice: ClassVar = {
        Status.UNDERDETERMINED: (
            "no rollout reached the step, which copies the nearest one that was reached, or the "
            "rollouts are too few to show how the inputs act. Collect more, or longer, rollouts."
        ),
        Status.UNEXPLORED: (
            "the actions did not vary apart from the state. The model predicts such rollouts, but "
            "cannot tell A from B. Add exploration noise to the actions."
        ),
        Status.INVALID_INPUT: (
            "a step that happened holds NaN or inf, or none did. Set `mask` to false for padding."
        ),
    }


def fit_dynamics(
    states: ArrayLike, actions: ArrayLike, mask: ArrayLike | None = None
) -> tuple[LinearGaussian, RolloutFitInfo]:
    """Fit xₜ₊₁ ~ N(Kₜ (xₜ, uₜ) + kₜ, covₜ) at every step, with nothing to tune.

    Each step is `fit_with_prior` on the tangent of one smooth model of all the transitions. Errors
    on left-out samples set each prior's count, and give `cov`. Derivatives hold the tuning fixed.

    Args:
        states: `[N, T+1, n]`.
        actions: `[N, T, m]`.
        mask: `[N, T]`, true where a step happened. The rest may hold NaN.

    Returns:
        Dynamics with `K[T, n, n+m]`, and a `RolloutFitInfo` with one status per step.
    """
    return _fit_dynamics(*checked_rollouts(states, actions, mask))


def fit_policy(
    states: ArrayLike, actions: ArrayLike, mask: ArrayLike | None = None
) -> tuple[LinearGaussian, RolloutFitInfo]:
    """Fit uₜ ~ N(Kₜ xₜ + kₜ, covₜ) at every step, with nothing to tune.

    Each step is `fit_with_prior` on a controller that is smooth in time. Errors on left-out
    rollouts set its smoothness and each prior's count, and give `cov`. Derivatives hold those
    choices fixed.

    Args:
        states: `[N, T+1, n]` or `[N, T, n]`.
        actions: `[N, T, m]`.
        mask: `[N, T]`, true where a step happened. The rest may hold NaN.

    Returns:
        A policy with `K[T, m, n]`, and a `RolloutFitInfo` with one status per step.
    """
    return _fit_policy(*checked_rollouts(states, actions, mask, needs_last_state=False))


def checked_rollouts(
    states: Any, actions: Any, mask: Any, needs_last_state: bool = True
) -> tuple[Array, Array, Array]:
    """`states[N, T+1, n]`, `actions[N, T, m]` and a boolean `mask[N, T]`, or a `ValueError`."""
    xs, us = as_floats(states, actions)
    if us.ndim != 3 or us.size == 0:
        raise shape_error("actions", us.shape, "(N, T, m)", "For one rollout, use actions[None].")
    count, horizon, _ = us.shape
    lengths = (horizon + 1,) if needs_last_state else (horizon + 1, horizon)
    if xs.ndim != 3 or len(xs) != count or xs.shape[1] not in lengths:
        mend = f"`actions` has shape {us.shape}: rollouts come first, and states include the last."
        raise shape_error("states", xs.shape, f"({count}, {horizon + 1}, n)", mend)
    present = jnp.ones((count, horizon), bool) if mask is None else as_array(mask) != 0
    require_shape("mask", present, (count, horizon), "It has one entry per action.")
    require_variation_survives("states", states, (0, 1))
    require_variation_survives("actions", actions, (0, 1))
    return xs, us, present


@jax.jit
def _fit_dynamics(
    states: Array, actions: Array, mask: Array
) -> tuple[LinearGaussian, RolloutFitInfo]:
    n = states.shape[-1]
    transitions = states[:, :-1], actions, states[:, 1:]
    valid, present, (x, u, x_next) = _time_first(transitions, mask)
    model, smooth = fit_smooth(*(a.swapaxes(0, 1) for a in (x, u, x_next, present)))
    inputs, counts = jnp.concatenate([x, u], axis=-1), present.sum(1).astype(x.dtype)
    mean, deviations = about_step_means(inputs, present)
    K = (
        select(present, model.linearize(x, u).K, 0).sum(1)
        * reciprocal_or_zero(counts)[:, None, None]
    )
    centre, bends = about_step_means(model.mean(x, u), present)
    # A new rollout also meets the curvature, at its distance from the mean of the others.
    bends = (bends - inner(deviations, K)) * (counts * reciprocal_or_zero(counts - 1))[
        :, None, None
    ]
    left_out = smooth.residuals.swapaxes(0, 1) + bends
    fit, info = _fit_steps(
        inputs, x_next, present, present, (K, centre, left_out), valid & smooth.answered
    )
    unexplored = info.ok & ~_explored(*lax.stop_gradient((mean, deviations)), counts, n)
    return fit, replace(info, status=jnp.where(unexplored, int(Status.UNEXPLORED), info.status))


@jax.jit
def _fit_policy(
    states: Array, actions: Array, mask: Array
) -> tuple[LinearGaussian, RolloutFitInfo]:
    valid, present, (x, u) = _time_first((states[:, : actions.shape[1]], actions), mask)
    judged = present & (present.sum(1, keepdims=True) > 1)
    return _fit_steps(x, u, present, judged, smooth_feedback(x, u, present), valid)


def _time_first(parts: tuple[Array, ...], mask: Array) -> tuple[Array, Array, tuple[Array, ...]]:
    """Whether the rollouts are valid, then the mask and the arrays, with zeros for padding."""
    valid = all_finite(select(mask, parts, 0)) & mask.any()
    return valid, mask.T, tuple(part.swapaxes(0, 1) for part in select(mask & valid, parts, 0))


def _fit_steps(
    inputs: Float[Array, "T N d"],
    outputs: Float[Array, "T N m"],
    present: Bool[Array, "T N"],
    judged: Bool[Array, "T N"],
    smooth: tuple[Float[Array, "T m d"], Float[Array, "T m"], Float[Array, "T N m"]],
    valid: Array,
) -> tuple[LinearGaussian, RolloutFitInfo]:
    """Fit each step with a prior from a smooth model: its gain, mean output and left-out errors."""
    K, centre, left_out = smooth
    (horizon, _, d), m = inputs.shape, outputs.shape[-1]
    counts, judges = (flags.sum(1).astype(inputs.dtype) for flags in (present, judged))
    mean, deviations = about_step_means(inputs, present)
    spread = lax.stop_gradient(_prior_spread(mean, deviations, counts))
    whitened = inner(deviations, eliminate(spread).whitener)
    design = jnp.concatenate([present[..., None].astype(inputs.dtype), whitened], axis=-1)

    def errors_at(count: Array) -> Array:
        return select(judged, _leave_one_out(design, left_out, count), 0)

    def noise(errors: Array) -> Array:
        return symmetrize(pooled_mean(gram(errors.mT), judges, 10 * m + 20))

    weighing = eliminate(noise(left_out) * (1 + 1e-3 * jnp.eye(m, dtype=inputs.dtype))).whitener
    grid = jnp.array(_COUNTS, inputs.dtype)
    scores = lax.map(lambda count: (inner(errors_at(count), weighing) ** 2).sum((1, 2)), grid)
    belief = beliefs(scores.T, judges * m**0.5, 20 * m**0.5)
    count = jnp.exp(matvec(belief, jnp.log(grid)))
    errors = errors_at(count[:, None, None])

    tangent = LinearGaussian(K, centre - matvec(K, mean), jnp.zeros((m, m), K.dtype))
    prior = Moments.from_policy(tangent, Gaussian(mean, spread), count)
    reached, steps = counts > 0, jnp.arange(horizon)
    earlier = lax.cummax(jnp.where(reached, steps, -1))
    prior = prior[jnp.where(earlier < 0, jnp.argmax(reached), earlier)]
    fit, _ = fit_with_prior(inputs, outputs, prior, present)
    rank = fit_affine(*lax.stop_gradient((inputs, outputs[..., :1])), present)[1].rank

    too_few = jnp.maximum(counts - 1, 0).sum() <= d
    status = first_status(
        (~valid, Status.INVALID_INPUT), (~reached | too_few, Status.UNDERDETERMINED)
    )
    held_out = sqrt_or_zero((errors**2).sum(1) / judges[:, None])
    diagnostics = select(valid, (count / (count + counts), held_out), jnp.nan)
    fit = select(valid, replace(fit, cov=noise(errors)), jnp.nan)
    return fit, RolloutFitInfo(status, rank, *diagnostics, prior)


def _prior_spread(mean: Array, deviations: Array, counts: Array) -> Array:
    """The inputs' covariance near each step, widened to every coordinate that ever varies."""
    d, total = mean.shape[-1], jnp.maximum(counts.sum(), 1)
    spread = pooled_mean(gram(deviations.mT), jnp.maximum(counts - 1, 0), 4 * d)
    within = (deviations**2).sum((0, 1)) / total
    between = (about_step_means(mean[None], counts[None] > 0)[1] ** 2).sum((0, 1)) / total
    floor = 1e-3 * diagonal(spread) + 1e-4 * jnp.where(within > 0, within, between)
    return spread + floor[..., None] * jnp.eye(d, dtype=mean.dtype)


def _leave_one_out(design: Array, targets: Array, ridge: Array) -> Array:
    """The error of each row under a ridge fit to the others."""
    penalty = ridge * jnp.eye(design.shape[-1], dtype=design.dtype)
    basis = inner(design, eliminate(gram(design.mT) + penalty).whitener)
    unexplained = jnp.maximum(1 - jnp.sum(basis**2, axis=-1, keepdims=True), epsilon(basis))
    return (targets - matmul(basis, matmul(basis.mT, targets))) / unexplained


def _explored(mean: Array, deviations: Array, counts: Array, n: int) -> Bool[Array, " T"]:
    """Whether every action varies, at or near each step, beyond what the rest explains."""
    freedom, wanted = jnp.maximum(counts - 1, 0), mean.shape[-1] + 6
    spread = pooled_mean(gram(deviations.mT), freedom, wanted)
    own = diagonal(psd_root(spread))[:, n:] ** 2
    # Over several steps, a changing gain leaves a little that looks like noise.
    drift = jnp.where(decay_for(freedom, wanted) > 0, 2e-3, 0) * diagonal(spread)[:, n:]
    return (own > drift + (8 * jnp.finfo("float32").eps * mean[:, n:]) ** 2).all(-1)
