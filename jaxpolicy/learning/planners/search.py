"""A search beyond the nearest basin: the cross-entropy method on a receding horizon.

It is run inside the model, as PETS runs it on the system (Chua and others, 2018), with noise that
is correlated in time (Pinneri and others, 2020). `ilqr` then turns its path into a controller.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpolicy.foundations.numerics.products import diagonal, matmul, reciprocal_or_zero
from jaxpolicy.learning.planners.trajectory import optimised
from jaxpolicy.learning.problem import Problem, forecast
from jaxpolicy.vocabulary.gaussian import LinearGaussian

# It looks this share of the horizon ahead, and at least this many steps, and plans this many times
# within that distance.
_SHARE, _LEAST_AHEAD, _PLANS = 0.25, 30, 10
_SAMPLES, _ELITES, _ROUNDS = 96, 10, 3
# The first noise, in units of an action's size, and the steps for which it lasts.
_SPREAD, _LASTING = 0.6, 4.0
# The caution that polishes its path. More would pull that back into the old basin.
_BOLDNESS = 0.1
_DOUBT_CHARGE = 1.0
# A system of d states and actions is searched this number / d times, up to the second.
_EFFORT, _MOST_SEARCHES = 30, 5


def global_search(problem: Problem) -> LinearGaussian:
    """Search from the start state, whatever the base policy does."""
    return optimised(problem, *_best_search(problem), _BOLDNESS * problem.caution)


@jax.jit
def _best_search(problem: Problem) -> tuple[LinearGaussian, Array]:
    def scored(key: Array) -> tuple[tuple, Array]:
        policy, states = _searched(problem._replace(key=key))
        return (policy, states), jnp.nan_to_num(forecast(problem, policy)[0], nan=jnp.inf)

    count = min(max(_EFFORT // sum(problem.base.K.shape[1:]), 1), _MOST_SEARCHES)
    found, costs = lax.map(scored, jax.random.split(problem.key, count))
    return jax.tree.map(lambda leaf: leaf[costs.argmin()], found)


def _searched(problem: Problem) -> tuple[LinearGaussian, Array]:
    (horizon, m, _), size = problem.base.K.shape, problem.coordinates.action_size
    ahead = min(max(int(_SHARE * horizon), _LEAST_AHEAD), horizon)
    stride, steps = -(-ahead // _PLANS), np.arange(ahead)
    colour = np.linalg.cholesky(np.exp(-np.abs(steps[:, None] - steps) / _LASTING)).astype(size.dtype)

    def totals(x: Array, actions: Array, start: Array) -> Array:
        def advance(x: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            u, t = now
            within = t.clip(max=horizon - 1)
            reached = problem.step(x, u, within)
            cost = jax.vmap(problem.stage, (0, 0, None))(x, u, within) + problem.peril(reached, within)
            cost += (t == horizon - 1) * jax.vmap(problem.costs.final)(reached)
            return reached, (jnp.where(t < horizon, cost, 0), x)

        costs, xs = lax.scan(advance, jnp.tile(x, (_SAMPLES, 1)), (actions, start + steps))[1]
        doubt = diagonal(problem.fitted.dynamics.doubt(xs[::stride], actions[::stride]))
        doubt = jnp.sqrt((doubt * problem.coordinates.inverse_spread**2).sum(-1)).sum(0) * stride
        return jnp.nan_to_num(costs.sum(0) + _DOUBT_CHARGE * problem.scale * doubt, nan=jnp.inf)

    def replan(carry: tuple[Array, Array], start: Array) -> tuple[tuple, tuple]:
        x, times = carry[0], (start + steps).clip(max=horizon - 1)

        def improve(belief: tuple[Array, Array], key: Array) -> tuple[tuple, None]:
            centre, spread = belief
            noise = matmul(colour, jax.random.normal(key, (ahead, _SAMPLES * m), size.dtype))
            noise = noise.reshape(ahead, _SAMPLES, m).at[:, 0].set(0)
            actions = jax.vmap(problem.applied)(centre[:, None] + spread[:, None] * noise, times)
            elites = actions[:, lax.top_k(-totals(x, actions, start), _ELITES)[1]]
            return (elites.mean(1), 0.8 * elites.std(1) + 0.2 * spread), None

        keys = jax.random.split(jax.random.fold_in(problem.key, start), _ROUNDS)
        plan = lax.scan(improve, (carry[1], jnp.tile(_SPREAD * size, (ahead, 1))), keys)[0][0]
        taken = plan[:stride]
        x, xs = lax.scan(lambda x, now: (problem.step(x, *now), x), x, (taken, times[:stride]))
        return (x, jnp.concatenate([plan[stride:], 0 * taken])), (xs, taken)

    start = problem.path[0], jnp.zeros((ahead, m), size.dtype)
    (last, _), (xs, us) = lax.scan(replan, start, jnp.arange(0, horizon, stride))
    states = jnp.concatenate([xs.reshape(-1, len(last)), last[None]])[: horizon + 1]
    return problem.tracker(states[:-1], us.reshape(-1, m)[:horizon]), states
