"""`ilqr` on the model, paying for the model's doubt."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxpolicy.control.nonlinear.ilqr import ilqr
from jaxpolicy.foundations.numerics.products import fenced_sum, matvec
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.learning.planners.convex import convex_final, convex_stage
from jaxpolicy.learning.problem import Problem
from jaxpolicy.vocabulary.gaussian import LinearGaussian

# A model error e costs about λᵀe + ½ eᵀPe, for the slope λ and curvature P of the cost to go. A
# plan is charged these multiples of the typical size of each term. They exceed 1 because errors
# persist from step to step, and because a planner seeks out the ones that flatter it.
_SLOPE_CHARGE, _CURVATURE_CHARGE = 1.2, 8.0
_ITERATIONS, _TOLERANCE = 20, 1e-4
# Where actions are free, a plan would slam between its limits, and its gains would be huge. So a
# change of an action's whole size costs these shares of the cost's scale: in a step, and in gains.
_STEP_PRICE, _GAIN_PRICE = 0.05, 0.1
# Optimal gains fade in the last steps, where the model's bias then takes over. So the gains also
# hold the planned end, at this price for a miss of one spread.
_END_PRICE = 30.0


class Plan(NamedTuple):
    """A policy, and the states that it is meant to pass through."""

    policy: LinearGaussian
    states: Float[Array, "T+1 n"]


def trajectory_step(problem: Problem) -> LinearGaussian:
    """Optimise from the measured states, which need not obey the model and so cannot diverge."""
    return optimised(
        problem, Plan(problem.base, problem.path), problem.caution, jnp.int32(len(problem.base))
    ).policy


@jax.jit
def optimised(problem: Problem, guess: Plan, caution: Array, until: Array) -> Plan:
    """A locally optimal plan near the guess, or NaN. From step `until`, the system stands still."""
    (horizon, _, n), states = guess.policy.K.shape, guess.states

    def plan(index: Array, carry: tuple) -> tuple:
        policy, states, value = carry
        # The first round takes no step: it finds the cost to go that prices the doubt. Nor does the
        # last: it finds the gains without the doubt, whose curvature is erratic.
        stepping, actions = index == 1, policy.mean(states[:-1])
        price = problem.scale * jnp.where(stepping, _STEP_PRICE, _GAIN_PRICE)

        def cost(x: Array, u: Array, t: Array) -> Array:
            doubt, (slope, curvature) = (
                problem.fitted.dynamics.doubt(x, u),
                (a[t + 1] for a in value),
            )
            first_order = fenced_sum(slope * matvec(doubt, slope))
            risk = _SLOPE_CHARGE * jnp.sqrt(jnp.maximum(first_order, 1e-20))
            risk += _CURVATURE_CHARGE * 0.5 * jnp.abs(fenced_sum(curvature * doubt, (0, 1)))
            usual = convex_stage(problem, x, u, t) + jnp.where(stepping, caution, 0) * risk
            return (t < until) * usual + price * jnp.sum(
                problem.coordinates.action(u - actions[t]) ** 2
            )

        def final_cost(x: Array) -> Array:
            miss = jnp.sum(((x - states[-1]) * problem.coordinates.inverse_spread) ** 2)
            return convex_final(problem, x) + (index == 2) * problem.scale * _END_PRICE * miss

        found, info = ilqr(
            lambda x, u, t: jnp.where(t < until, problem.step(x, u, t), x),
            cost,
            final_cost,
            states[0],
            policy,
            states=states,
            limits=problem.limits,
            max_iterations=stepping * _ITERATIONS,
            tolerance=_TOLERANCE,
            second_order=False,
        )
        found = replace(found, cov=policy.cov), info.states, value
        return select(index == 0, (policy, states, (info.costates, info.value)), found)

    value = jnp.zeros_like(states), jnp.zeros((horizon + 1, n, n), states.dtype)
    return Plan(*lax.fori_loop(0, 3, plan, (*guess, value))[:2])
