"""A search beyond the nearest basin: `ilqr` from random starts, on a growing horizon.

Over a short horizon there are few basins, and no room to put the task off. Each longer one starts
from the guess that the system stays where the last plan left it.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.learning.forecasting import forecast
from jaxpolicy.learning.planners.trajectory import Plan, optimised
from jaxpolicy.learning.problem import Problem
from jaxpolicy.learning.staging import loop
from jaxpolicy.vocabulary.gaussian import LinearGaussian

# The first horizons range from this many steps to this share of them all. Each grows to the whole
# in this many stages.
_SHORTEST, _LONGEST, _STAGES = 12, 0.5, 4
# More caution than this keeps a search to the old basin.
_CAUTION = 0.1
# The random actions' spread, as a share of their size, and the share of the first horizon for
# which they last.
_SPREAD, _LASTING = 0.6, 0.2
# A system of d states and actions gets this number / d starts, and at most the second.
_EFFORT, _MOST_STARTS = 40, 8
Scored = tuple[LinearGaussian, Array]


def global_search(problem: Problem) -> LinearGaussian:
    """Search from the start state, whatever the base policy does."""

    def search(start: Array, best: Scored) -> Scored:
        plan, horizons = _random_plan(problem, start)
        # Without limits, a bold plan can run away.
        last = problem.caution if problem.limits is None else _CAUTION
        cautions = jnp.array([_CAUTION] * (_STAGES - 1) + [last], problem.scale.dtype)
        plan = loop(
            _STAGES, lambda i, plan: optimised(problem, plan, cautions[i], horizons[i]), plan
        )
        return _better((plan.policy, forecast(problem, plan.policy)[0]), best)

    return loop(_starts(problem), search, (problem.base, jnp.full_like(problem.scale, jnp.inf)))[0]


def _starts(problem: Problem) -> int:
    return min(max(_EFFORT // sum(problem.base.K.shape[1:]), 1), _MOST_STARTS)


@jax.jit
def _better(new: Scored, old: Scored) -> Scored:
    return select(new[1] < old[1], new, old)


@jax.jit
def _random_plan(problem: Problem, start: Array) -> tuple[Plan, Array]:
    """Actions that are correlated in time, their path on the model, and the horizons."""
    (horizon, m, _), size = problem.base.K.shape, problem.coordinates.action_size
    keys, steps = jax.random.split(jax.random.fold_in(problem.key, start)), jnp.arange(horizon)
    place = (start + jax.random.uniform(keys[0], (), size.dtype)).astype(size.dtype) / _starts(
        problem
    )
    least = min(_SHORTEST / horizon, _LONGEST / 2)
    share = least * (_LONGEST / least) ** place
    horizons = jnp.ceil(horizon * share ** jnp.linspace(1, 0, _STAGES, dtype=size.dtype)).astype(
        jnp.int32
    )
    memory = jnp.exp(-1 / (_LASTING * horizons[0])).astype(size.dtype)

    def advance(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple:
        (x, noise), (t, fresh) = carry, now
        noise = memory * noise + jnp.sqrt(1 - memory**2) * fresh
        u = jnp.where(t < horizons[0], problem.applied(_SPREAD * size * noise, t), 0)
        return (jnp.where(t < horizons[0], problem.step(x, u, t), x), noise), (x, u)

    noise = jax.random.normal(keys[1], (horizon + 1, m), size.dtype)
    (last, _), (xs, us) = lax.scan(advance, (problem.path[0], noise[0]), (steps, noise[1:]))
    policy = replace(problem.base, K=jnp.zeros_like(problem.base.K), k=us)
    return Plan(policy, jnp.concatenate([xs, last[None]])), horizons
