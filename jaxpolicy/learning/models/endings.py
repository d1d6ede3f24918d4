"""How likely a rollout is to end on reaching a state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxpolicy.fitting.ridge import ridge_gain
from jaxpolicy.fitting.smooth.readings import flat
from jaxpolicy.foundations.numerics.products import fenced_sum, inner, matvec
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.learning.memory import Batch
from jaxpolicy.learning.models.coordinates import Coordinates

# Ends are few and separable, so this ridge sets how sharp the boundary is.
_RIDGE = 0.1
# Newton's method takes this many steps, none of which moves a log-odds by more than the second.
_STEPS, _LONGEST = 30, 6


class Endings(NamedTuple):
    """A logistic regression, and what each step costs after an end."""

    coordinates: Coordinates
    weights: Float[Array, " G+1"]
    seen: Array  # whether any rollout has ended
    afterwards: Float[Array, ""]
    penalty: Float[Array, ""]  # what the last step costs beyond the one before: a fine, or a prize

    def hazard(self, x: Array) -> Array:
        """−log of the chance of going on from x."""
        odds = self.weights[0] + fenced_sum(self.coordinates.squares(x) * self.weights[1:])
        return self.seen * jax.nn.softplus(odds)


def fit_endings(rollouts: Batch, costs: Float[Array, "N T+1"], coordinates: Coordinates) -> Endings:
    """Tell the last states of the rollouts that ended early from all the others."""
    mask, ends = rollouts.mask.ravel(), rollouts.ends.ravel()
    X = jnp.pad(
        flat(coordinates.squares(rollouts.states[:, 1:])), ((0, 0), (1, 0)), constant_values=1
    )
    X = select(mask, X, 0).T
    ridge = jnp.full(len(X), _RIDGE, X.dtype).at[0].multiply(1e-3)

    def newton(_: Array, weights: Array) -> Array:
        p = jax.nn.sigmoid(fenced_sum(X * weights[:, None], 0))
        slope = matvec(X, p - ends) + ridge * weights
        step = ridge_gain(inner(X * p * (1 - p), X), slope[None], ridge)[0]
        return weights - step / (jnp.abs(fenced_sum(X * step[:, None], 0)).max() / _LONGEST).clip(1)

    start = (
        jnp.zeros_like(ridge)
        .at[0]
        .set(jnp.log(ends.sum().clip(1) / mask.sum().clip(1)).astype(X.dtype))
    )
    weights = lax.fori_loop(0, _STEPS * ends.any(), newton, start)
    ended = rollouts.ends.any(1)
    afterwards = jnp.where(ended, costs[:, -2], 0).sum() / ended.sum().clip(1)
    jumps = jnp.where(rollouts.ends[:, 1:], jnp.diff(costs[:, :-1], axis=1), 0)
    penalty = jumps.sum() / rollouts.ends[:, 1:].sum().clip(1)
    return Endings(
        coordinates, weights, ends.any(), *(a.astype(X.dtype) for a in (afterwards, penalty))
    )
