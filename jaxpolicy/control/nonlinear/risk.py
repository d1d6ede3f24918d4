"""Inequalities that hold with a given probability under process noise.

Each is tightened by a backoff b = γ σ, where the returned policy leaves its row the spread σ. The
solution depends on b, the springs on the solution's multipliers, and σ on the springs.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Float, Int

from jaxpolicy.control.nonlinear.descent import descend_within
from jaxpolicy.control.nonlinear.feedback import (
    Point,
    Risk,
    Surroundings,
    needed_backoff,
    policy_of,
)
from jaxpolicy.control.nonlinear.iteration import blank_pass
from jaxpolicy.control.nonlinear.progress import Descent, Gains, Settings
from jaxpolicy.control.nonlinear.scales import largest_over_steps
from jaxpolicy.control.nonlinear.task import TIGHTENED, Task, evaluated
from jaxpolicy.foundations.numerics.products import epsilon, reciprocal_or_zero
from jaxpolicy.foundations.transforms.lanes import select

# The share of the way to their wanted values that the springs go in a round, and the factor by
# which that falls when they overshoot. Whole steps swing, since a spring lowers its own multiplier.
_SHARE, _CAUTION = 0.5, 0.7
# A round is solved to this share of the square of the backoff's error, in at most so many steps.
_LOOSENESS, _ROUND_ITERATIONS = 1e-3, 10
# The steps of GMRES between restarts, and how often it restarts.
_KRYLOV_STEPS, _RESTARTS = 40, 3


class Tightening(NamedTuple):
    """The backoff of each row, and the springs of the gains that it is meant for."""

    backoff: Float[Array, "T+1 p"]
    springs: Float[Array, "T+1 p"]


class Round(NamedTuple):
    """A solution for one backoff, and the backoff that its policy needs."""

    descent: Descent
    gains: Gains
    tightening: Tightening
    needed: Float[Array, "T+1 p"]
    miss: Float[Array, ""]  # their difference, as a share of each constraint's largest
    share: Float[Array, ""]
    rounds: Int[Array, ""]


def descend_with_risk(
    task: Task,
    start: Descent,
    settings: Settings,
    newton: bool,
    tightening: Tightening,
    risk: Risk,
    temperature: Array | None,
) -> Round:
    """Solve, find the spread, and repeat until the backoff is the one that is needed.

    Any springs give a policy that keeps the risk, so the rounds end even if those do not settle.
    """
    accuracy = jnp.maximum(10 * settings.tolerance**0.5, epsilon(task.x0) ** 0.4).clip(max=0.01)

    def advance(last: Round) -> Round:
        (path, memory, iterations, *_), first = last.descent, last.rounds == 0
        tight, rough = task._replace(backoff=last.needed), last.miss > accuracy
        assert memory.barrier is not None
        tolerance = jnp.maximum(settings.tolerance, rough * _LOOSENESS * last.miss**2)
        budget = jnp.where(rough & ~first, iterations + _ROUND_ITERATIONS, settings.max_iterations)
        barrier = select(rough, memory.barrier.loosened(tolerance), memory.barrier)
        begun = last.descent._replace(
            path=evaluated(tight, *path[:3]),
            memory=memory._replace(barrier=barrier),
            converged=jnp.bool(False),
        )
        budget = jnp.minimum(budget, settings.max_iterations)
        descent = descend_within(tight, begun, Settings(budget, tolerance), newton)
        point = Point.of(descent)
        around, springs = Surroundings.of(tight, point, risk), last.tightening.springs
        assert around.springs is not None and around.usual is not None
        # Without a backoff, an active row would ask for the stiffest spring there is.
        # Rows that a backoff has closed may open again under stiffer ones.
        share = last.needed.any() * jnp.where(rough, last.share, descent.stuck * _SHARE)
        ratio = (around.springs + around.usual) / (springs + around.usual)
        springs = ((springs + around.usual) * ratio**share - around.usual).clip(0)
        springs = jnp.where(task.are(horizon, *TIGHTENED), springs, around.springs)
        gains = around._replace(springs=springs).gains()
        policy = policy_of(gains.found, point, temperature)
        needed = needed_backoff(tight, around.model, policy, risk)
        sizes = largest_over_steps(jnp.maximum(needed, last.needed))
        miss = (jnp.abs(needed - last.needed) * reciprocal_or_zero(sizes)).max()
        share = last.share * jnp.where(miss > last.miss, _CAUTION, 1)
        settled = ~rough & (miss <= accuracy)
        done = descent.converged & settled
        descent = descent._replace(converged=done, stuck=descent.stuck & (settled | first))
        tightening = Tightening(last.needed, springs)
        return Round(descent, gains, tightening, needed, miss, share, last.rounds + 1)

    def going(last: Round) -> Array:
        spent = jnp.maximum(last.descent.iterations, last.rounds) >= settings.max_iterations
        return (last.rounds == 0) | ~(last.descent.converged | last.descent.stuck | spent)

    horizon, one = len(start.path.actions), jnp.ones((), task.x0.dtype)
    gains = Gains(blank_pass(start.path), 0 * one)
    miss = jnp.where(tightening.backoff.any(), 0.1, one)
    first = Round(start, gains, tightening, tightening.backoff, miss, _SHARE * one, jnp.int32(0))
    return lax.while_loop(going, advance, first)


def backoff_tangent(
    response: Callable[[Array], Array], direct: Float[Array, "T+1 p"], backoff: Array
) -> Float[Array, "T+1 p"]:
    """The db with db = response(db) + direct, for the needed backoff's linear `response` to b."""
    sizes = lax.stop_gradient(largest_over_steps(backoff))
    sizes = jnp.where(sizes > 0, sizes, 1)
    product = jax.jit(lambda change: change - response(change * sizes) / sizes)
    options = {"tol": epsilon(direct) ** 0.5, "restart": _KRYLOV_STEPS, "maxiter": _RESTARTS}

    def solve(product: Callable[[Array], Array], right: Array) -> Array:
        return gmres(product, right, **options)[0]

    # On its own, JAX 0.10.2's GMRES cannot be transposed, as its tolerance depends on `right`.
    return sizes * lax.custom_linear_solve(product, direct / sizes, solve, solve)
