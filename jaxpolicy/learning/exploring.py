"""How much noise the next policy has."""

import jax.numpy as jnp
from jax import Array

from jaxpolicy.control.expansion import jacobians
from jaxpolicy.fitting.smooth.summaries import mean
from jaxpolicy.foundations.numerics.factorisations import eliminate
from jaxpolicy.foundations.numerics.products import matmul
from jaxpolicy.learning.judging import Verdict
from jaxpolicy.learning.problem import Problem
from jaxpolicy.learning.state import LearnerState

# The variance falls by the first factor in each update, or by the second on rough dynamics, which
# take longer to learn. It stops at this share of the first policy's.
_DECAY, _ROUGH_DECAY, _LEAST = 0.25, 0.64, 0.01
# It stops sooner if its effect on the next reading would be under this many times the error there.
_LEAST_EFFECT = 25.0


def exploration(state: LearnerState, problem: Problem, verdict: Verdict) -> Array:
    """The variance of the next noise, as a share of the first."""
    n, actions = problem.path.shape[-1], mean(problem.actions, problem.mask, 0)
    points = jnp.concatenate([problem.path[:-1], actions], axis=-1)
    B = jacobians(lambda z, t: problem.step(z[:n], z[n:], t), points)[0][..., n:]
    errors = problem.fitted.noise + jnp.diag(problem.fitted.sensor**2)
    seen = matmul(eliminate(errors).whitener, B)
    effect = jnp.sum(matmul(seen, state.first_cov) * seen, axis=-2).mean()
    needed = jnp.nan_to_num(_LEAST_EFFECT / effect, nan=1).clip(_LEAST)
    # At a contact or an early end, the noise itself trips a rollout up.
    needed = jnp.where(state.rough | problem.endings.seen, _LEAST, needed)
    lower = jnp.where(state.rough, _ROUGH_DECAY, _DECAY) * state.exploration
    # Under a cap, changing the noise would use up the step.
    due = verdict.own & verdict.stored & ~problem.capped
    return jnp.where(due, needed.clip(lower, state.exploration), state.exploration)
