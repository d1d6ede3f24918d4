"""The controller behind a few rollouts, at every time step."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxpolicy.fitting.rollouts.arguments import checked_rollouts, in_units, safe_unit, time_first
from jaxpolicy.fitting.rollouts.feedback import smooth_feedback
from jaxpolicy.fitting.rollouts.steps import RolloutFitInfo, fit_steps
from jaxpolicy.vocabulary.gaussian import LinearGaussian


def fit_policy(
    states: ArrayLike, actions: ArrayLike, mask: ArrayLike | None = None
) -> tuple[LinearGaussian, RolloutFitInfo]:
    """Fit uₜ ~ N(Kₜ xₜ + kₜ, covₜ) at every step, with nothing to tune.

    Each step is `fit_with_prior` on a controller that is smooth in time, whose gain is built up by

        Kₜ += ⟨Sux − K Sxx⟩ₜ (⟨Sxx⟩ₜ + λ I)⁻¹,     ⟨A⟩ₜ = Σₛ exp(−|t − s| / ρ) Aₛ

    for ever shorter reaches ρ. Errors on left-out rollouts set λ and each prior's count, and give
    `cov`. Derivatives hold those choices fixed.

    Args:
        states: `[N, T+1, n]` or `[N, T, n]`.
        actions: `[N, T, m]`.
        mask: `[N, T]`, true where a step happened. The rest may hold NaN.

    Returns:
        A policy with `K[T, m, n]`, and a `RolloutFitInfo` with one status per step.
    """
    return _fit_policy(*checked_rollouts(states, actions, mask, needs_last_state=False))


@jax.jit
def _fit_policy(
    states: Array, actions: Array, mask: Array
) -> tuple[LinearGaussian, RolloutFitInfo]:
    states = states[:, : actions.shape[1]]
    x_unit, u_unit = safe_unit(states, mask), safe_unit(actions, mask)
    valid, present, (x, u) = time_first((states / x_unit, actions / u_unit), mask)
    fit, info, _ = fit_steps(x, u, present, smooth_feedback(x, u, present), valid)
    return in_units(fit, info, x_unit, u_unit)
