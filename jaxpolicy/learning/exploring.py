"""How much noise the next policy has."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxpolicy.control.expansion import jacobians
from jaxpolicy.fitting.smooth.summaries import mean
from jaxpolicy.foundations.numerics.factorisations import eliminate
from jaxpolicy.foundations.numerics.products import matmul
from jaxpolicy.learning.problem import Problem
from jaxpolicy.learning.state import LearnerState

# The variance halves down to the first share of the first policy's. Where the noise itself trips a
# rollout up, at a contact or an early end, it goes on to the second.
_LEAST, _LEAST_IF_FRAGILE = 0.1, 0.01
# It stays where its effect on the next state is only this many times the model's error.
_LEAST_EFFECT = 25.0


@jax.jit
def exploration(state: LearnerState, problem: Problem, kept: Array, knobs) -> Array:
    """The variance of the next noise, as a share of the first."""
    n, actions = problem.path.shape[-1], mean(problem.actions, problem.mask, 0)
    points = jnp.concatenate([problem.path[:-1], actions], axis=-1)
    B = jacobians(lambda z, t: problem.step(z[:n], z[n:], t), points)[0][..., n:]
    seen = matmul(eliminate(problem.fitted.noise).whitener, B)
    effect = jnp.sum(matmul(seen, state.first_cov) * seen, axis=-2).mean()
    needed = jnp.clip(jnp.nan_to_num(_LEAST_EFFECT / effect, nan=1), knobs['least'], 1)
    fragile = state.rough | problem.endings.seen
    needed = jnp.where(fragile, knobs['rleast'], needed)
    lower = jnp.maximum(state.exploration * jnp.where(state.rough, knobs['rdecay'], knobs['decay']), jnp.minimum(needed, state.exploration))
    due = (kept & (state.updates > 0)) | fragile | (knobs['always'] > 0)
    # Under a cap, changing the noise would use up the step.
    return jnp.where(due & ~problem.capped, lower, state.exploration)
