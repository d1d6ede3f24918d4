"""The parts of one iteration: pass backward, search along the step, and take stock."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpolicy.control.linear.riccati import BackwardPass
from jaxpolicy.control.nonlinear import damping as damp
from jaxpolicy.control.nonlinear.barrier import Penalty
from jaxpolicy.control.nonlinear.model import Model, curvature, inside
from jaxpolicy.control.nonlinear.progress import Descent, Memory, Settings, falls_for_ever
from jaxpolicy.control.nonlinear.search import Step, rounding, search
from jaxpolicy.control.nonlinear.task import Path, Task
from jaxpolicy.foundations.numerics.products import epsilon

# Damping falls after a step of at least the first length, and rises after one under the second.
_LONG, _SHORT = 0.5, 0.1


class Local(NamedTuple):
    """What an iteration has learned when it starts to search."""

    attempt: damp.Attempt
    scale: Array
    rounding: Array  # of the cost, by that of the path
    negligible: Array  # a decrease that is within the tolerance
    small: Array  # whether the step's is
    may_kick: Array  # whether a step from a saddle may lead uphill


def blank_pass(path: Path) -> BackwardPass:
    """A pass of the path's shapes, to start a loop with."""
    (horizon, m), n = path.actions.shape, path.states.shape[-1]
    return damp.blank(horizon, n, m, path.states.dtype)


def assessed(
    task: Task,
    path: Path,
    memory: Memory,
    model: Model,
    run: partial[BackwardPass],
    scale: Array,
    settings: Settings,
    insist: Array | bool,
    newton: bool,
) -> Local:
    """Find a pass with a minimum, by `run(model, damping)`, and whether its step is small."""

    def bent() -> Array:
        multipliers = memory.barrier and memory.barrier.multipliers
        point = path.states, path.actions, memory.costates, multipliers
        return model.hessian + curvature(task, *point)

    def passed(damping: Array, exact: Array) -> BackwardPass:
        return run(model._replace(hessian=jnp.where(exact, hessian, model.hessian)), damping)

    hessian = model.hessian
    if newton:
        hessian = bent() if task.constrained else lax.cond(memory.exact, bent, lambda: hessian)
    attempt = damp.first_convex(
        passed, blank_pass(path), memory.damping, memory.exact, jnp.bool(insist)
    )
    blur = rounding(path, model, attempt.found)
    negligible = jnp.maximum(settings.tolerance * scale, blur)
    small = (jnp.abs(predicted_by(attempt.found)) <= negligible) & damp.is_convex(attempt.found)
    small &= jnp.isfinite(negligible) & (True if path.gaps is None else (path.gaps == 0).all())
    # A limit can block the one way down that the pass shows from a saddle, and leave others open.
    touching = jnp.bool(False)
    if task.limits is not None and not task.constrained:
        touching = attempt.failed.free & (inside(task, path.actions) != path.actions)
    return Local(attempt, scale, blur, negligible, small, touching.any() & ~memory.kicked)


def predicted_by(found: BackwardPass) -> Array:
    """The decrease in the cost that a pass predicts."""
    return -0.5 * found.values[0, -1, -1]


def moved(
    task: Task, path: Path, local: Local, flat: Array, penalty: Penalty | None, wanted: Array
) -> tuple[Path, Array, Step]:
    """The next path, the length of the step to it, and that step.

    If the path is `flat` and its model had no minimum, the step follows the negative curvature.
    """
    found, size = local.attempt.found, jnp.abs(path.costs).sum()
    before = 0.0
    if penalty is not None:
        before, forces, _ = penalty.terms(path.rows)
        size += (jnp.abs(before) + jnp.abs(forces) * penalty.scales.rows).sum()

    def saved(new: Path) -> Array:
        after = 0.0 if penalty is None else penalty.terms(new.rows).values
        return (path.costs - new.costs).sum() + jnp.sum(before - after)

    saddle = flat & (local.attempt.tries > 1)
    K, k, predicted = lax.cond(
        saddle,
        lambda: damp.negative_curvature(local.attempt.failed, local.scale + size),
        lambda: (found.K, found.k, predicted_by(found)),
    )
    step = Step(K, k, predicted, saddle, saddle & local.may_kick)
    noise = local.rounding + epsilon(size) * size + jnp.where(saddle, local.negligible, 0)
    wanted &= damp.is_convex(found) & (~saddle | (step.predicted > 0))
    return *search(task, path, step, saved, noise, wanted), step


def remembered(memory: Memory, local: Local, step: Step, length: Array, costates: Array) -> Memory:
    """The memory after a step of this length."""
    damping = local.attempt.damping
    damping = jnp.where(length >= _LONG, damp.lowered(damping), damping)
    damping = jnp.where(length < _SHORT, damp.raised(damping), damping)
    return memory._replace(
        costates=costates,
        damping=jnp.where(local.small, 0, damping),
        predicted=step.predicted,
        kicked=memory.kicked | step.kick,
    )


def counted(
    now: Descent,
    task: Task,
    path: Path,
    memory: Memory,
    local: Local,
    length: Array,
    converged: Array,
    searched: Array,
) -> Descent:
    """Where the iterations stand at the new path."""
    # Failures count only after a first success, or else a short call could end where it began.
    counts = searched & ((length > 0) | local.small | (now.iterations > 0))
    stuck = ~damp.is_convex(local.attempt.found) | (memory.damping >= damp.MOST_DAMPING)
    stuck |= falls_for_ever(path)
    after = Descent(path, memory, now.iterations + counts, now.history, converged, stuck)
    return after.recorded(task)
