"""A descent from the guess, and under constraints a second one if that gets stuck.

A guess that is symmetric or at rest can end where the violation has no slope, and a warm start can
hold another problem's multipliers. Neither says that the task is infeasible.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxpolicy.control.nonlinear.descent import descend, descend_within
from jaxpolicy.control.nonlinear.feedback import Point, Surroundings
from jaxpolicy.control.nonlinear.progress import Descent, Gains, falls_for_ever
from jaxpolicy.control.nonlinear.results import WarmStart
from jaxpolicy.control.nonlinear.risk import Tightening, descend_with_risk
from jaxpolicy.control.nonlinear.start import Inputs, begin, stiffened
from jaxpolicy.control.nonlinear.task import Task
from jaxpolicy.foundations.transforms.lanes import all_finite

# Violations within this share of each other are as good as equal.
_TIE = 0.01


class Outcome(NamedTuple):
    """Where a descent began and ended."""

    start: WarmStart
    valid: Bool[Array, ""]  # whether it could begin
    descent: Descent
    violation: Float[Array, ""]
    gains: Gains | None
    tightening: Tightening | None


def best_outcome(inputs: Inputs, newton: bool, entries: int) -> tuple[Task, Outcome]:
    """The task with its last backoff, and the better descent, with its gains."""
    task, attempt = inputs.task, partial(_attempt, inputs, newton=newton)
    iterations, history = jnp.int32(0), jnp.zeros((entries, 2), task.x0.dtype)
    if not task.constrained and inputs.risk is None:
        return task, attempt(iterations, history, None)

    def advance(carry: tuple[Outcome, Array]) -> tuple[Outcome, Array]:
        old, count = carry
        new = attempt(old.descent.iterations, old.descent.history, count > 0)
        spent = {"iterations": new.descent.iterations, "history": new.descent.history}
        old = old._replace(descent=old.descent._replace(**spent))
        return lax.cond((count == 0) | _is_better(new, old), lambda: new, lambda: old), count + 1

    def going(carry: tuple[Outcome, Array]) -> Array:
        (_, valid, descent, *_), count = carry
        again = valid & descent.failed & ~falls_for_ever(descent.path)
        again &= descent.iterations < inputs.settings.max_iterations
        return (count == 0) | ((count == 1) & again)

    like = jax.eval_shape(attempt, iterations, history, jnp.bool(False))
    found = lax.while_loop(going, advance, (jax.tree.map(jnp.zeros_like, like), iterations))[0]
    if found.tightening is not None:
        return task._replace(backoff=found.tightening.backoff), found
    return task, found._replace(gains=Surroundings.of(task, Point.of(found.descent), None).gains())


@partial(jax.jit, static_argnames="newton")
def _attempt(
    inputs: Inputs,
    iterations: Int[Array, ""],
    history: Float[Array, "H 2"],
    afresh: Bool[Array, ""] | None,
    newton: bool,
) -> Outcome:
    (task, start, path), risk, no = begin(inputs, afresh), inputs.in_deviations(), jnp.bool(False)
    memory = start.memory if afresh is None else stiffened(start.memory, path, afresh)
    descent = Descent(path, memory, iterations, history, no, no).recorded(task)
    valid = all_finite(path) & inputs.sensible()
    settings = inputs.settings._replace(max_iterations=inputs.settings.max_iterations * valid)
    gains, tightening = None, start.tightening
    if risk is not None and tightening is not None:
        given = settings, newton, tightening, risk, inputs.temperature
        descent, gains, tightening, *_ = descend_with_risk(task, descent, *given)
    elif task.constrained:
        descent = descend_within(task, descent, settings, newton)
    else:
        descent, gains = descend(task, descent, settings, newton)
    return Outcome(start, valid, descent, descent.path.violation(task), gains, tightening)


def _is_better(new: Outcome, old: Outcome) -> Bool[Array, ""]:
    costs = [outcome.descent.path.costs.sum() for outcome in (new, old)]
    nearer = new.violation < (1 - _TIE) * old.violation
    cheaper = (new.violation <= old.violation) & (costs[0] < costs[1]) & ~old.descent.infeasible
    return new.valid & (new.descent.converged | nearer | cheaper)
