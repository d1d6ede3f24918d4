"""A KL-bounded step on the dynamics at the measured rollouts, which never rolls the model out."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxpolicy.control.expansion import linearize, quadratize
from jaxpolicy.control.linear.kl_step import kl_step
from jaxpolicy.fitting.smooth.summaries import mean
from jaxpolicy.foundations.numerics.products import matvec
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.learning.planners.convex import convex_final, convex_stage
from jaxpolicy.learning.problem import Problem
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian

# The budget at a caution of 1, in nats for each action and step.
_BUDGET = 0.5


@jax.jit
def local_step(problem: Problem) -> LinearGaussian:
    """The step of Guided Policy Search (Levine and Abbeel, 2014), on the model's mean tangents."""
    (horizon, m, n), path, mask = problem.base.K.shape, problem.path, problem.mask
    mean_actions = mean(problem.actions, mask, 0)
    x = select(mask, problem.fitted.states[:, :-1], path[None, :-1])
    points = jnp.concatenate([x, select(mask, problem.actions, mean_actions[None])], axis=-1)
    K = linearize(lambda z, t: problem.step(z[:n], z[n:], t), points).K
    # These offsets reproduce the mean of the rollouts, whatever the model's bias.
    dynamics = LinearGaussian(K, path[1:] - matvec(K, points.mean(0)), problem.fitted.noise)

    cost = quadratize(
        partial(convex_stage, problem), partial(convex_final, problem), path, mean_actions
    )
    budget = jnp.minimum(_BUDGET * horizon * m / problem.caution, problem.max_kl)
    # It starts from what was applied, so that a clipped action is not taken for a large one.
    previous = replace(problem.base, k=mean_actions - matvec(problem.base.K, path[:-1]))
    policy = kl_step(previous, dynamics, cost, Gaussian(path[0], problem.fitted.noise), budget)[0]
    return replace(policy, cov=problem.base.cov)
