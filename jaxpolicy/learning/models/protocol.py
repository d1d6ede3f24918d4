"""What a learner needs of a model of the dynamics."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxpolicy.fitting.smooth.hidden import Hidden
from jaxpolicy.fitting.smooth.summaries import mean
from jaxpolicy.foundations.numerics.products import gram
from jaxpolicy.learning.memory import Memory

_CUT = 4  # in typical errors


class Dynamics(Protocol):
    """A pytree that predicts from `x[..., n]` and `u[..., m]`."""

    def mean(self, x: Array, u: Array) -> Float[Array, "... n"]:
        """The next state."""
        ...

    def each(self, x: Float[Array, "S n"], u: Float[Array, "S m"]) -> Float[Array, "S n"]:
        """The next state of each particle, which may keep to one plausible model of its own."""
        ...

    def doubt(self, x: Array, u: Array) -> Float[Array, "... n n"]:
        """The covariance of the error in that."""
        ...


class Fitted(NamedTuple):
    """A model, and what it found out about the rollouts. N is the number of the base's."""

    dynamics: Dynamics
    noise: Float[Array, "n n"]  # the covariance of its errors along the base's rollouts
    error: Float[Array, " n"]  # the median error on unseen steps, by which models are compared
    tails: Float[Array, ""]  # their mean size over that median, which is 1.18 if they are Gaussian
    sensor: Float[Array, " n"]  # the standard deviation of a reading
    states: Float[Array, "N T+1 n"]  # the true states behind the base's rollouts
    bias: Float[Array, "T n"]  # the part of each step's error there that will recur
    reach: Float[Array, ""]  # how far beyond the data it may be asked, in ranges
    hidden: Hidden
    rough: Bool[Array, ""]  # whether its tangents and forecasts are only rough guides


class Model(NamedTuple):
    """A way to fit the dynamics.

    Attributes:
        init: `init(n, m, angles, dtype)` gives what one fit hands to the next.
        fit: `fit(kept, memory, count, angles)` gives a `Fitted` and the next `kept`. The base has
            up to `count` rollouts, and the memory's actions are clipped.
    """

    init: Callable[[int, int, tuple[int, ...], Any], Any]
    fit: Callable[[Any, Memory, int, tuple[int, ...]], tuple[Fitted, Any]]


def typical(errors: Float[Array, "N T n"], mask: Bool[Array, "N T"]) -> Float[Array, " n"]:
    """The median size of the flagged errors, which a few wild extrapolations do not sway."""
    sizes = jnp.where(mask[..., None], jnp.abs(errors), jnp.inf).reshape(mask.size, -1)
    return jnp.sort(sizes, axis=0)[mask.sum() // 2]


def tails(errors: Float[Array, "N T n"], mask: Bool[Array, "N T"]) -> Float[Array, ""]:
    """The flagged errors' mean size over their median, as a mean over the coordinates."""
    median = typical(errors, mask)
    return jnp.mean(mean(jnp.abs(errors), mask) / median, where=median > 0)


def usual_cov(errors: Float[Array, "N T n"], mask: Bool[Array, "N T"]) -> Float[Array, "n n"]:
    """The covariance of the flagged errors, cut at a few typical sizes.

    An impact is rare. As Gaussian noise at every step, it would wreck any plan.
    """
    limit = _CUT * typical(errors, mask)
    rows = jnp.where(mask[..., None], errors.clip(-limit, limit), 0).reshape(mask.size, -1)
    return gram(rows.T) / mask.sum().clip(1)
