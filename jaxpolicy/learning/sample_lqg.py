"""Learning a time-varying controller from rollouts alone."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxpolicy.learning.arguments import Settings, checked_methods
from jaxpolicy.learning.models import Model, network_model, smooth_model
from jaxpolicy.learning.planners import (
    global_search,
    hold_start,
    local_step,
    policy_gradient,
    trajectory_step,
)
from jaxpolicy.learning.state import Learner, LearnerState
from jaxpolicy.learning.update import Planner, Result, update
from jaxpolicy.vocabulary.gaussian import LinearGaussian

PLANNERS = local_step, trajectory_step, global_search, hold_start
FALLBACK = network_model, (policy_gradient,)


def sample_lqg(
    cost: Callable[[Array, Array, Array], Array] | None = None,
    final_cost: Callable[[Array], Array] | None = None,
    *,
    limits: tuple[ArrayLike, ArrayLike] | None = None,
    angles: Any = (),
    max_kl: ArrayLike | None = None,
    model: Model = smooth_model,
    planners: Sequence[Planner] = PLANNERS,
    fallback: tuple[Model, Sequence[Planner]] | None = FALLBACK,
) -> Learner:
    """A learner that minimises E[Σₜ cost(xₜ, uₜ, t) + final_cost(x_T)] from rollouts alone.

        state = learner.init(policy, rollouts=5, memory=100)      # policy.K[T, m, n], with noise
        state, info = learner.update(state, states, actions, mask=None, costs=None)

    `update` takes `states[N, T+1, n]` and the commanded `actions[N, T, m]`, of `state.policy` or of
    any other. `mask[N, T]` is false after an early end. Without a formula, it takes the measured
    `costs[N, T]`. It remembers the rollouts, judges their policy, fits a model, has each planner
    propose a policy on it, and chooses the next. The manual's page on learning has the sources.

    Args:
        limits: `(low[m], high[m])`. The caller clips the actions to them before the system does.
        angles: The coordinates in which the dynamics are periodic. An angle that is given as its
            cosine and sine is found without this.
        max_kl: A cap on each step's divergence from the base policy, in nats over the horizon. With
            one, a step that turns out worse is followed by the base policy itself.
        model: One of `jaxpolicy.models`.
        planners: Some of `jaxpolicy.planners`, or any functions from a `Problem` to a policy.
        fallback: Another model and its planners, which take over if that model predicts better.
    """
    methods = checked_methods(model, planners, fallback)
    settings = Settings(cost, final_cost, limits, angles, max_kl, methods)

    def init(policy: LinearGaussian, rollouts: int = 5, memory: int | None = None) -> LearnerState:
        return settings.first_state(policy, rollouts, memory)

    def step(
        state: LearnerState,
        states: ArrayLike,
        actions: ArrayLike,
        mask: ArrayLike | None = None,
        costs: ArrayLike | None = None,
    ) -> Result:
        inputs, angles = settings.inputs(state, states, actions, mask, costs)
        return update(inputs, methods, angles)

    return Learner(init, step)
