"""A search over gaits: each action as a sine wave, all of one period.

Descent from doing nothing finds one good stroke and then glides. A few numbers describe a rhythm
(Raffin and others, 2024), so the cross-entropy method can search them all on the model.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.fitting.smooth.summaries import mean
from jaxpolicy.foundations.numerics.products import diagonal
from jaxpolicy.learning.problem import Problem
from jaxpolicy.vocabulary.gaussian import LinearGaussian

_SAMPLES, _ELITES, _ROUNDS = 128, 12, 5
_SHORTEST_PERIOD = 4


@jax.jit
def rhythm_search(problem: Problem) -> LinearGaussian:
    """The best open-loop rhythm from the start state, whatever the base policy does."""
    (horizon, m, _), size = problem.base.K.shape, problem.coordinates.action_size
    steps, middle = jnp.arange(horizon), jax.vmap(problem.applied, (None, 0))(0 * size, jnp.arange(horizon))
    periods = jnp.log(jnp.array([_SHORTEST_PERIOD, max(horizon / 2, _SHORTEST_PERIOD)], size.dtype))

    def actions(wave: Array) -> Array:
        """From the period's logarithm, and each action's sine, cosine and constant."""
        phase = 2 * jnp.pi * steps.astype(size.dtype)[:, None] / jnp.exp(wave[0])
        sine, cosine, level = wave[1:].reshape(3, m)
        u = middle + size * (sine * jnp.sin(phase) + cosine * jnp.cos(phase) + 0.3 * level)
        return jax.vmap(problem.applied)(u, steps)

    def improve(belief: tuple[Array, Array], key: Array) -> tuple[tuple, tuple]:
        waves = belief[0] + belief[1] * jax.random.normal(key, (_SAMPLES, 1 + 3 * m), size.dtype)
        costs = jnp.nan_to_num(_totals(problem, jax.vmap(actions, 0, 1)(waves)), nan=jnp.inf)
        gains, order = lax.top_k(-costs, _ELITES)
        return (waves[order].mean(0), waves[order].std(0)), (waves[order[0]], gains[0])

    centre = jnp.zeros(1 + 3 * m, size.dtype).at[0].set(periods.mean())
    spread = jnp.full_like(centre, problem.knobs['amp']).at[0].set((periods[1] - periods[0]) / 3)
    waves, gains = lax.scan(improve, (centre, spread), jax.random.split(problem.key, _ROUNDS))[1]
    return replace(problem.base, K=jnp.zeros_like(problem.base.K), k=actions(waves[gains.argmax()]))


def _totals(problem: Problem, actions: Array) -> Array:
    """The expected cost of each sequence of `actions[T, S, m]`."""

    states = problem.fitted.states
    per_change = 1 / (1.25 * mean(jnp.abs(jnp.diff(states, axis=1)), problem.mask))

    def advance(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[tuple, Array]:
        (x, alive), (u, t) = carry, now
        cost = alive * jax.vmap(problem.stage, (0, 0, None))(x, u, t) + (1 - alive) * problem.endings.afterwards
        doubt = jnp.sqrt((diagonal(problem.fitted.dynamics.doubt(x, u)) * per_change**2).mean(-1))
        cost += problem.scale * problem.knobs['rdoubt'] * alive * doubt
        x = problem._kept(problem.fitted.dynamics.mean(x, u))
        return (x, alive * jnp.exp(-problem.endings.hazard(x))), cost

    x = jnp.tile(problem.path[0], (actions.shape[1], 1))
    (x, alive), costs = lax.scan(advance, (x, jnp.ones_like(x[:, 0])), (actions, jnp.arange(len(actions))))
    return costs.sum(0) + alive * jax.vmap(problem.costs.final)(x) + (1 - alive) * problem.endings.penalty
