"""What a policy will cost, by the model."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxpolicy.learning.problem import Problem
from jaxpolicy.learning.staging import branch, loop
from jaxpolicy.vocabulary.gaussian import LinearGaussian

# A forecast has this share of the noise's variance. With all, a timid plan beats the optimum.
_QUIET = 0.1
_HALVINGS = 5


def forecast(problem: Problem, policy: LinearGaussian) -> tuple[Array, Array]:
    """The policy's expected cost, and its KL divergence from the base.

    Without limits, feedback that has lost its path can command any force. So the cost then includes
    what the model's doubt could add beyond the ceiling.
    """
    cost, kl = _expected(problem, policy)
    return cost + (_excess(problem, policy) if problem.limits is None else 0), kl


def calibrated(problem: Problem) -> Problem:
    """With no more wariness than the base survives, since its rollouts were seen to."""

    def halve(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def again() -> tuple[Array, Array]:
            wariness = carry[0] / 2
            return wariness, _excess(problem._replace(wariness=wariness), problem.base) > 0

        return branch(carry[1], again, lambda: carry)

    if problem.limits is not None:
        return problem
    start = 2 * problem.wariness, problem.wariness > 0
    return problem._replace(wariness=loop(1 + _HALVINGS, halve, start)[0])


@jax.jit
def _expected(problem: Problem, policy: LinearGaussian) -> tuple[Array, Array]:
    # The same noise for every policy makes their differences precise, and the learner pure.
    found = problem.simulate(_quiet(problem, policy), problem.key)
    kl = policy.kl(problem.base, found.states[:-1].swapaxes(0, 1))
    return found.cost, (found.alive[:-1].T * kl).sum(-1).mean()


@jax.jit
def _excess(problem: Problem, policy: LinearGaussian) -> Array:
    feared = problem.simulate(_quiet(problem, policy), problem.key, doubting=True).cost
    return jnp.nan_to_num(feared - problem.ceiling, nan=jnp.inf).clip(0)


def _quiet(problem: Problem, policy: LinearGaussian) -> LinearGaussian:
    # Under a cap, the divergence must be that of the rollouts to come.
    return replace(policy, cov=jnp.where(problem.capped, policy.cov, _QUIET * policy.cov))
