"""The Gaussian process of `fit_smooth` as a learner's model."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpolicy.fitting.smooth.estimate import Found, default_centres, fit_transitions
from jaxpolicy.fitting.smooth.hidden import Hidden
from jaxpolicy.fitting.smooth.model import SmoothModel, posterior_cov
from jaxpolicy.fitting.smooth.readings import Transitions, wrapped
from jaxpolicy.foundations.numerics.products import diagonal
from jaxpolicy.learning.memory import Memory
from jaxpolicy.learning.models.protocol import Fitted, Model, tails, typical, usual_cov

# It is fitted to about this many recent transitions. More spreads its inducing points over ground
# that the policy has left.
_TRANSITIONS = 3000
# Its trend extrapolates well, so this limit only keeps a plan finite.
_REACH = 100.0


class Posterior(NamedTuple):
    """A `SmoothModel` as `Dynamics`."""

    model: SmoothModel

    def mean(self, x: Array, u: Array) -> Array:
        """The next state."""
        return self.model.mean(x, u)

    each = mean

    def doubt(self, x: Array, u: Array) -> Array:
        """The posterior's covariance."""
        return posterior_cov(self.model, jnp.concatenate([x, u], axis=-1))


def _fit(kept: None, memory: Memory, count: int, angles: tuple[int, ...]) -> tuple[Fitted, None]:
    given = _transitions(memory, count)
    centres = default_centres(given.x, given.u)
    (found, _), info = fit_transitions((given, None), centres=centres, angles=angles)
    return _fitted(found, info.hidden, given, count), kept


@partial(jax.jit, static_argnames="count")
def _transitions(memory: Memory, count: int) -> Transitions:
    horizon = memory.rollouts.mask.shape[1]
    states, actions, mask, *_ = memory.latest(max(_TRANSITIONS // horizon, 3 * count))
    return Transitions(states[:, :-1], actions, states[:, 1:], mask)


@partial(jax.jit, static_argnames="count")
def _fitted(found: Found, hidden: Hidden, given: Transitions, count: int) -> Fitted:
    # Left-out errors would be those of a model without the very rollouts that the plan starts from.
    states, mask = found.smoothed[:count], given.mask
    along = wrapped(
        states[:, 1:] - found.model.mean(states[:, :-1], given.u[:count]), found.model.angles
    )
    return Fitted(
        Posterior(found.model),
        noise=usual_cov(along, mask[:count]),
        error=typical(found.left_out, mask),
        tails=tails(found.left_out, mask),
        sensor=jnp.sqrt(diagonal(found.sensor_cov)),
        states=states,
        bias=jnp.zeros_like(found.residuals[0]),
        reach=jnp.full((), _REACH, along.dtype),
        hidden=hidden,
        rough=jnp.bool(False),
    )


smooth_model = Model(lambda n, m, angles, dtype: None, _fit)
