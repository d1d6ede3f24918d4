"""Checking rollouts, and putting them in the order and the units that the fits per step work in."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.fitting.linear.moments import rescaled
from jaxpolicy.fitting.rollouts.steps import RolloutFitInfo
from jaxpolicy.foundations.checks import (
    as_array,
    as_floats,
    require_rollouts_survive,
    require_shape,
    require_sizes,
    shape_error,
)
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import Status

# Between this size and its reciprocal, float32 holds the squares of the smallest differences.
_ORDINARY_SIZE = 1e9


def checked_rollouts(
    states: Any, actions: Any, mask: Any, needs_last_state: bool = True
) -> tuple[Array, Array, Array]:
    """`states[N, T+1, n]`, `actions[N, T, m]` and a boolean `mask[N, T]`, or a `ValueError`."""
    xs, us = as_floats(states, actions)
    require_sizes(states=xs, actions=us)
    if us.ndim != 3 or us.size == 0:
        raise shape_error("actions", us.shape, "(N, T, m)", "For one rollout, use actions[None].")
    count, horizon, _ = us.shape
    lengths = (horizon + 1,) if needs_last_state else (horizon + 1, horizon)
    if xs.ndim != 3 or len(xs) != count or xs.shape[1] not in lengths:
        mend = f"`actions` has shape {us.shape}: rollouts come first, and states include the last."
        raise shape_error("states", xs.shape, f"({count}, {horizon + 1}, n)", mend)
    present = jnp.ones((count, horizon), bool) if mask is None else as_array(mask) != 0
    require_shape("mask", present, (count, horizon), "It has one entry per action.")
    require_rollouts_survive(states, actions, mask, xs.dtype)
    return xs, us, present


def safe_unit(values: Array, mask: Array) -> Array:
    """Each coordinate's size if sums of its squares could overflow or vanish, and 1 otherwise."""
    size = jnp.abs(select(mask, lax.stop_gradient(values), 0)).max((0, 1))
    extreme = (size > _ORDINARY_SIZE) | ((size < 1 / _ORDINARY_SIZE) & (size > 0))
    return jnp.where(extreme & (size < jnp.inf), size, 1)


def in_units(
    fit: LinearGaussian, info: RolloutFitInfo, inputs: Array, outputs: Array
) -> tuple[LinearGaussian, RolloutFitInfo]:
    """The fit for inputs and outputs that are these multiples of the ones it was made on."""
    column = outputs[:, None]
    fit = LinearGaussian(fit.K * column / inputs, fit.k * outputs, fit.cov * column * outputs)
    finite = all_finite(fit)
    return select(finite, fit, jnp.nan), replace(
        info,
        status=jnp.where(finite, info.status, int(Status.INVALID_INPUT)),
        held_out_error=info.held_out_error * outputs,
        prior=rescaled(info.prior, jnp.concatenate([inputs, outputs])),
    )


def time_first(parts: tuple[Array, ...], mask: Array) -> tuple[Array, Array, tuple[Array, ...]]:
    """Whether the rollouts are valid, then the mask and the arrays, with zeros for padding."""
    valid = all_finite(select(mask, parts, 0)) & mask.any()
    return valid, mask.T, tuple(part.swapaxes(0, 1) for part in select(mask & valid, parts, 0))
