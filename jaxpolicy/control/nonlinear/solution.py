"""One problem, from checked arguments to its policy and its info."""

import jax
import jax.numpy as jnp

from jaxpolicy.control.nonlinear.attempts import best_outcome
from jaxpolicy.control.nonlinear.derivatives import tangent
from jaxpolicy.control.nonlinear.feedback import Point, policy_of
from jaxpolicy.control.nonlinear.progress import falls_for_ever, ran_off
from jaxpolicy.control.nonlinear.results import History, ILQRInfo, WarmStart
from jaxpolicy.control.nonlinear.start import Inputs
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.foundations.transforms.solver import one_by_one
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import Status, first_status


def _solve(inputs: Inputs, newton: bool, entries: int) -> tuple[LinearGaussian, ILQRInfo]:
    task, outcome = best_outcome(inputs, newton, entries)
    start, valid, descent, violation, gains, tightening = outcome
    assert gains is not None
    path, memory, iterations, history = descent[:4]
    point = Point.of(descent)._replace(costates=gains.found.values[:, :-1, -1])
    policy = policy_of(gains.found, point, inputs.temperature)
    valid &= all_finite(policy) | (iterations > 0)
    unbounded = falls_for_ever(path) | (descent.converged & ran_off(path, gains))
    status = first_status(
        (~valid, Status.INVALID_INPUT),
        (unbounded, Status.NOT_POSITIVE_DEFINITE),
        (~descent.converged & descent.infeasible, Status.INFEASIBLE),
        (~descent.converged, Status.MAX_ITERATIONS),
    )
    # A path on which a derivative is not finite is still the best so far: give it without feedback.
    open_loop = LinearGaussian(jnp.zeros_like(policy.K), path.actions, jnp.zeros_like(policy.cov))
    policy, valid = select(all_finite(policy), policy, open_loop), valid & ~unbounded
    memory = memory._replace(spoilt=descent.failed)
    resumed = WarmStart(path.states, path.actions, policy.K, path.gaps, tightening, memory)
    last = jnp.stack([path.costs.sum(), violation])
    history = History(*select(jnp.arange(len(history)) < iterations, history, last[None]).T)
    answer = policy, point, path.costs.sum(), gains.found.values[:, :-1, :-1], violation, history
    policy, point, cost, value, violation, history = select(valid, answer, jnp.nan)
    return policy, ILQRInfo(
        status,
        cost,
        iterations,
        *point[:3],
        value,
        ~gains.found.free,
        gains.damping,
        violation,
        task.by_kind(point.multipliers),
        history,
        select(valid, resumed, _mended(start)),
    )


def _mended(start: WarmStart) -> WarmStart:
    """The guess, with zeros for what a bad x0 or a bad guess has spoilt."""
    return jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, jnp.zeros_like(a)), start)


solve = one_by_one("jaxpolicy_ilqr", _solve, tangent, static=("newton", "entries"))
