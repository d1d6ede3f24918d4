"""Making a state whole with its own past."""

import operator

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxpolicy.foundations.checks import as_floats, shape_error


def with_history(
    states: ArrayLike, actions: ArrayLike, *, past_actions: int = 1, past_states: int = 0
) -> Float[Array, "... T+1 d"]:
    """The states (xₜ, uₜ₋₁, …, uₜ₋ₐ, xₜ₋₁, …, xₜ₋ₛ), for a `past_actions` and s `past_states`.

    That is the usual state of a system with a delay, or of one that is only partly measured (an ARX
    model: Ljung, 1999). Before the first step the system is taken to have been at rest: the actions
    are 0, and the state is the first. If it was not, mask the first max(a, s) steps.

    Args:
        states: `[..., T+1, n]`, or `[..., T, n]` without the last.
        actions: `[..., T, m]`.

    Returns:
        States with d = n + a m + s n coordinates, and the same leading axes.
    """
    x, u = as_floats(states, actions)
    if (
        min(x.ndim, u.ndim) < 2
        or x.shape[:-2] != u.shape[:-2]
        or x.shape[-2] - u.shape[-2] not in (0, 1)
    ):
        mend = f"`actions` has shape {u.shape}: time is the last axis but one."
        raise shape_error("states", x.shape, "(..., T+1, n)", mend)
    if min(operator.index(past_actions), operator.index(past_states)) < 0:
        raise ValueError("`past_actions` and `past_states` count steps, so cannot be negative.")

    def earlier(values: Array, lag: int, mode: str) -> Array:
        edges = [(0, 0)] * (x.ndim - 2) + [(lag, 0), (0, 0)]
        return jnp.pad(values, edges, mode)[..., : x.shape[-2], :]

    parts = [earlier(u, lag + 1, "constant") for lag in range(past_actions)]
    parts += [earlier(x, lag + 1, "edge") for lag in range(past_states)]
    return jnp.concatenate([x, *parts], axis=-1)
