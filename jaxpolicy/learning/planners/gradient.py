"""Stochastic gradient descent on the policy, through noisy rollouts of the model.

This is MC-PILCO's method (Amadio and others, 2022). It needs no tangent of a contact to be right,
only their mean, and it finds the gains that the noise calls for.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float

from jaxpolicy.fitting.smooth.summaries import mean
from jaxpolicy.foundations.numerics.products import diagonal, matvec, reciprocal_or_zero
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.learning.forecasting import forecast
from jaxpolicy.learning.problem import Problem
from jaxpolicy.learning.staging import branch
from jaxpolicy.vocabulary.gaussian import LinearGaussian

_STEPS, _RATE = 60, 0.02
# At a caution of 1, a step is charged these shares of the cost's scale: for the model's doubt, in
# units of a typical change, and for the square of its distance from the base's path.
_DOUBT_CHARGE, _DISTANCE_CHARGE = 10.0, 0.2
# With less caution than this, plans find gaits that only the model has.
_LEAST_CAUTION = 0.25
# A command beyond its limit has no slope, so this draws it back.
_EXCESS_CHARGE = 0.1
# Through contacts, slopes grow by the step and soon mean nothing.
# A fall must be seen coming, though, so where rollouts end they fade more slowly.
_FADING, _SLOW_FADING = 0.93, 0.98
# A step has stalled if it promises under this share of the progress so far.
_STALLED = 0.25


class Change(NamedTuple):
    """To a policy, without units. What all steps share carries over to those never yet reached."""

    gain: Float[Array, "m n"]
    offset: Float[Array, " m"]
    gains: Float[Array, "T m n"]
    offsets: Float[Array, "T m"]


_RATES = 1.0, 0.3, 0.3, 1.0  # of each field


def policy_gradient(problem: Problem) -> LinearGaussian:
    """Descend from the base policy on each action's near effects, or if that stalls on all."""
    fading = jnp.where(problem.endings.seen, _SLOW_FADING, _FADING).astype(problem.scale.dtype)
    near = _descended(problem, fading)
    before, after = (forecast(problem, policy)[0] for policy in (problem.base, near))

    def further() -> LinearGaussian:
        far = _descended(problem, jnp.ones_like(problem.scale))
        return select(forecast(problem, far)[0] < after, far, near)

    stalled = (before - after < _STALLED * problem.progress) & ~problem.endings.seen
    return branch(stalled, further, lambda: near)


@jax.jit
def _descended(problem: Problem, fading: Array | float) -> LinearGaussian:
    (horizon, m, n), dtype = problem.base.K.shape, problem.base.K.dtype
    size, inverse = problem.coordinates.action_size, problem.coordinates.inverse_spread
    path, per_gain = problem.path[:-1], size[:, None] * inverse / n**0.5
    states = problem.fitted.states
    centre = mean(states[:, :-1], problem.mask)
    per_change = reciprocal_or_zero(1.25 * problem.change)

    def changed(change: Change) -> LinearGaussian:
        gain, offset, gains, offsets = map(jnp.multiply, _RATES, change)
        gain, gains = gain * per_gain, gains * per_gain
        k = (offset + offsets) * size - matvec(gain, centre) - matvec(gains, path)
        return replace(problem.base, K=problem.base.K + gain + gains, k=problem.base.k + k)

    def loss(change: Change, key: Array) -> Array:
        found = problem.simulate(changed(change), key, fading)
        x, alive = found.states[:-1], lax.stop_gradient(found.alive[:-1])
        few = slice(None, None, 4)  # the doubt differs little between particles
        doubt = diagonal(problem.fitted.dynamics.doubt(x[:, few], found.actions[:, few]))
        doubt = (jnp.sqrt((doubt * per_change**2).mean(-1) + 1e-6) * alive[:, few]).mean()
        distance = (((x - path[:, None]) * inverse) ** 2).mean(-1) * problem.measured[:, None]
        excess = (((found.commanded - found.actions) / size) ** 2).mean(-1)
        charge = _DOUBT_CHARGE * doubt + _DISTANCE_CHARGE * (distance * alive).mean()
        # Where rollouts end, the chance of that is caution enough, and more would stall the plan.
        charge = (
            ~problem.endings.seen * problem.caution.clip(_LEAST_CAUTION) * charge
            + _EXCESS_CHARGE * (excess * alive).mean()
        )
        return found.cost * reciprocal_or_zero(horizon * problem.scale) + charge

    # One wild particle must not set the scale of all later steps, so each gradient has length 1.
    adam = optax.chain(
        optax.zero_nans(), optax.clip_by_global_norm(1e-6), optax.scale_by_adam(0.8, 0.95, 1e-14)
    )

    def descend(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        change, state = carry
        slope, state = adam.update(
            jax.grad(loss)(change, jax.random.fold_in(problem.key, index)), state
        )
        rate = (_RATE * jnp.minimum(1, 2.05 - 2 * index / _STEPS)).astype(dtype)
        return jax.tree.map(lambda a, b: a - rate * b, change, slope), state

    none = Change(
        *(jnp.zeros(shape, dtype) for shape in [(m, n), m, (horizon, m, n), (horizon, m)])
    )
    return changed(lax.fori_loop(0, _STEPS, descend, (none, adam.init(none)))[0])
