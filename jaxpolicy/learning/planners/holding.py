"""A controller that holds the start state, for a system that falls before much can be learned."""

import jax
import jax.numpy as jnp

from jaxpolicy.learning.problem import Problem
from jaxpolicy.vocabulary.gaussian import LinearGaussian


@jax.jit
def hold_start(problem: Problem) -> LinearGaussian:
    """LQR on the model's tangent there. No search finds such gains by chance."""
    horizon = len(problem.base)
    states = jnp.tile(problem.path[0], (horizon, 1))
    return problem.tracker(states, jnp.zeros_like(problem.base.k), gaps=True)
