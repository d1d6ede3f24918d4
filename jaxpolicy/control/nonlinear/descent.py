"""The iterations of iLQR: expand, pass backward, search along the step.

They end with a Newton step, whose pass shows that the path is a minimum and not a saddle. Under
constraints every step is Newton's. Otherwise most leave out the curvature of the dynamics, which
is slow to compute and misleads from afar.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.control.nonlinear import damping as damp
from jaxpolicy.control.nonlinear.barrier import Penalty, final_accuracy
from jaxpolicy.control.nonlinear.iteration import (
    Local,
    assessed,
    blank_pass,
    counted,
    moved,
    predicted_by,
    remembered,
)
from jaxpolicy.control.nonlinear.model import costates_at, expand, joined
from jaxpolicy.control.nonlinear.progress import Descent, Gains, Memory, Settings
from jaxpolicy.control.nonlinear.scales import cost_scale, extent
from jaxpolicy.control.nonlinear.task import Task
from jaxpolicy.foundations.numerics.products import matvec
from jaxpolicy.foundations.transforms.lanes import all_finite, select

# Newton's steps take over once a step saves under the first share of the cost's scale, and its
# prediction is over the second share of the last. More of the first wastes passes on saddles.
_NEAR, _SLOW = 1e-2, 0.2
# After Newton's model had no minimum, it is left alone for this many iterations.
_WAIT = 4


def descend(task: Task, start: Descent, settings: Settings, newton: bool) -> tuple[Descent, Gains]:
    """Improve a path without rows. The last pass takes no step, and gives the gains."""

    def iterate(carry: tuple[Descent, Gains, Array, Array]) -> tuple[Descent, Gains, Array, Array]:
        now, _, confirming, _ = carry
        path, memory = now.path, now.memory
        ended, spent = now.converged | now.stuck, now.iterations >= settings.max_iterations
        last = ended | (spent & ~confirming)
        model = expand(task, path.states, path.actions)
        bounds = task.limits and tuple(side - path.actions for side in task.limits)
        # Damping weakens the feedback, so the pass whose gains are returned starts without any.
        tried = memory._replace(exact=memory.exact & ~last, damping=memory.damping * ~last)
        scale = cost_scale(model, extent(path))
        run = partial(damp.damped, pull=None, gaps=path.gaps, bounds=bounds)
        local = assessed(task, path, tried, model, run, scale, settings, confirming, newton)
        # Only a pass that is Newton's, and that started undamped, can end the search.
        final = local.small & (tried.damping == 0) & (tried.exact | (not newton))
        # A path that looks final is confirmed at once, even if the iterations are spent.
        confirm = local.small & ~final & ~ended & (tried.damping == 0)
        moving = ~last & ~spent & ~confirm
        new, length, step = moved(task, path, local, final, None, moving)
        costates = costates_at(local.attempt.found, new.states - path.states)
        memory = remembered(memory, local, step, length, costates)
        memory = _scheduled(memory, now.memory, local, length) if newton else memory
        converged = final & ~(step.from_saddle & ((length > 0) | ~moving))
        after = counted(now, task, new, memory, local, length, converged, moving)
        after = after._replace(stuck=after.stuck | (spent & confirming))
        after = select(last & ~confirm, now._replace(converged=now.converged | converged), after)
        gains = Gains(local.attempt.found, local.attempt.damping)
        return after, gains, confirm, last & ~confirm

    gains = Gains(blank_pass(start.path), start.memory.damping)
    carry = start, gains, jnp.bool(False), ~all_finite(start.path)
    return lax.while_loop(lambda carry: ~carry[3], iterate, carry)[:2]


def descend_within(task: Task, start: Descent, settings: Settings, newton: bool) -> Descent:
    """Improve a path under constraints, by the method of `barrier`."""
    horizon, n = len(start.path.actions), len(task.x0)
    lowest, accepted = final_accuracy(settings.tolerance)

    def iterate(now: Descent) -> Descent:
        path, memory = now.path, now.memory
        assert memory.barrier is not None and path.rows is not None
        model = expand(task, path.states, path.actions)
        penalty = Penalty.of(task, memory.barrier, path, model)
        terms, scales = penalty.terms(path.rows), penalty.scales
        memory = memory._replace(barrier=penalty.barrier)
        model = model.with_rows(terms.forces, penalty.weights(terms))
        pull = damp.pull_of(scales.ranges[n:], scales.cost, horizon)
        run = partial(damp.damped, pull=pull, gaps=path.gaps)
        local = assessed(task, path, memory, model, run, scales.cost, settings, True, newton)
        final = local.small & (memory.damping == 0) & (memory.exact | (not newton))
        # A saddle is left early: once the rows are stiff, a curved one blocks the way down.
        flat = jnp.abs(predicted_by(local.attempt.found)) <= penalty.error(penalty.barrier)
        new, length, step = moved(task, path, local, final | flat, penalty, jnp.bool(True))
        at_rest = ~(step.from_saddle & (length > 0))

        # The multipliers follow the model's step, since a stiff row would magnify the rollout's.
        assert model.normals is not None and new.rows is not None
        dx, du = model.forward(local.attempt.found, jnp.zeros_like(task.x0), path.gaps)
        share = jnp.where(step.from_saddle, 0, length)
        barrier = penalty.stepped(terms, matvec(model.normals, joined(dx, du)), share)
        residual = penalty.residual(new.rows)
        # Heavy damping makes any step look like the last.
        trusted = (length == 1) & (local.attempt.damping * scales.cost <= 0.1 * barrier.stiffness)
        near = local.small | (step.predicted <= penalty.error(barrier))
        solved = (final | (trusted & near)) & at_rest
        converged = final & at_rest & (barrier.level <= lowest) & (residual <= accepted)
        broken = task.violations(new.rows)
        tighter = penalty.tightened(barrier, residual, broken, settings.tolerance)
        barrier = select(solved & ~converged, tighter, barrier)
        change = costates_at(local.attempt.found, dx) - memory.costates
        memory = remembered(memory, local, step, length, memory.costates + share * change)
        memory = memory._replace(barrier=barrier, exact=jnp.bool(newton))
        after = counted(now, task, new, memory, local, length, converged, jnp.bool(True))
        return after._replace(stuck=after.stuck | barrier.hopeless)

    def going(now: Descent) -> Array:
        return ~now.converged & ~now.stuck & (now.iterations < settings.max_iterations)

    return lax.while_loop(going, iterate, start._replace(stuck=~all_finite(start.path)))


def _scheduled(memory: Memory, before: Memory, local: Local, length: Array) -> Memory:
    """Whether the next step is to be Newton's: if it may be the last, or others are slow."""
    predicted, used = memory.predicted, local.attempt.exact
    rate = jnp.where(before.predicted > 0, predicted / before.predicted, jnp.nan)
    wait = jnp.where(before.exact & ~used, _WAIT, before.wait - 1)
    slow = (rate > _SLOW) & (length * predicted < _NEAR * local.scale) & (wait <= 0)
    ending = local.small | (predicted * rate <= local.negligible)
    return memory._replace(exact=used | slow | ending, wait=wait)
