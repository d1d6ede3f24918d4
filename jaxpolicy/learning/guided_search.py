"""Training one global policy from local controllers: mirror-descent guided policy search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxpolicy.control.expansion import linearize
from jaxpolicy.fitting.smooth.summaries import mean
from jaxpolicy.foundations.checks import as_array, checked_scalar, shape_error
from jaxpolicy.foundations.numerics.factorisations import eliminate
from jaxpolicy.foundations.numerics.products import matvec
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.foundations.transforms.tracing import Traced
from jaxpolicy.learning.arguments import Settings, checked_methods
from jaxpolicy.learning.memory import Batch
from jaxpolicy.learning.models import Model, smooth_model
from jaxpolicy.learning.objective import Objective
from jaxpolicy.learning.problem import Tether
from jaxpolicy.learning.sample_lqg import FALLBACK, PLANNERS
from jaxpolicy.learning.staging import each
from jaxpolicy.learning.state import Learner, LearnerInfo, LearnerState
from jaxpolicy.learning.update import Planner, Result, update
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import describe

# The global policy also learns on states jittered by this share of the spread between conditions.
# That teaches it the local gains, which carry it to start states that it has not seen.
_JITTER = 0.2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class GuidedState:
    """All that `guided_search` knows.

    Attributes:
        params: The global policy's parameters.
        local: One `sample_lqg` state per start condition.
    """

    params: Any
    optimizer_state: Any
    local: LearnerState

    @property
    def policies(self) -> LinearGaussian:
        """The local controllers to roll out next, with `K[C, T, m, n]`."""
        return self.local.policy

    policy = policies

    def __repr__(self) -> str:
        return f"GuidedState(best_cost={describe(self.local.best_cost)}, policies={self.policies})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class GuidedInfo(LearnerInfo):
    """A `LearnerInfo` with one entry per start condition, and how the global policy's fit went.

    Attributes:
        loss: The mean of ½ |apply(params, x) − local mean action|², in units of the first noise.
    """

    loss: Float[Array, ""]

    _advice: ClassVar = LearnerInfo._advice


def guided_search(
    cost: Callable[[Array, Array, Array], Array] | None,
    final_cost: Callable[[Array], Array] | None,
    apply: Callable[[Any, Array], Array],
    optimizer: optax.GradientTransformation,
    *,
    limits: tuple[ArrayLike, ArrayLike] | None = None,
    angles: Any = (),
    max_kl: ArrayLike | None = None,
    model: Model = smooth_model,
    planners: Sequence[Planner] = PLANNERS,
    fallback: tuple[Model, Sequence[Planner]] | None = FALLBACK,
    steps: int = 500,
    agreement: ArrayLike = 1e-2,
) -> Learner:
    """A learner that trains u = apply(params, x) to minimise the cost from C start conditions.

        state = learner.init(params, policies, rollouts=5)      # policies.K[C, T, m, n]
        state, info = learner.update(state, states, actions)    # rollouts of state.policies

    `update` takes `states[C, N, T+1, n]`, `actions[C, N, T, m]`, and optionally `mask[C, N, T]` and
    `costs[C, N, T]`. Each local controller p takes a `sample_lqg` step on E[cost] + η KL(p ‖ π),
    with π the global policy linearised about its rollouts. Then the optimizer fits π to the local
    controllers (Montgomery and Levine, 2016). The other arguments are those of `sample_lqg`.

    Args:
        steps: Optimizer steps per update, each on all the samples.
        agreement: η, as a share of the standard deviation of a step's cost. Raise it if the global
            policy cannot follow the local ones.
    """
    methods = checked_methods(model, planners, fallback)
    settings = Settings(cost, final_cost, limits, angles, max_kl, methods)

    def init(
        params: Any, policies: LinearGaussian, rollouts: int = 5, memory: int | None = None
    ) -> GuidedState:
        policies = jax.tree.map(as_array, policies)
        if policies.K.ndim != 4:
            mend = "Stack one policy per start condition."
            raise shape_error("policies.K", policies.K.shape, "(C, T, m, n)", mend)
        local = jax.vmap(lambda policy: settings.first_state(policy, rollouts, memory))(policies)
        _traced_policy(apply, params, local)
        return GuidedState(params, optimizer.init(params), local)

    def step(
        state: GuidedState,
        states: ArrayLike,
        actions: ArrayLike,
        mask: ArrayLike | None = None,
        costs: ArrayLike | None = None,
    ) -> tuple[GuidedState, GuidedInfo]:
        inputs, angles = settings.inputs(state.local, states, actions, mask, costs)
        policy = _traced_policy(apply, state.params, state.local)
        share = checked_scalar("agreement", agreement, inputs.max_kl.dtype)

        def improved(condition: tuple[LearnerState, Batch, Tether]) -> Result:
            local, batch, tether = condition
            return update(inputs._replace(state=local, batch=batch, tether=tether), methods, angles)

        tethers = _tethers(state, inputs.batch, policy, share)
        local, info = each(improved, (state.local, inputs.batch, tethers), together=True)
        state, loss = _trained(
            replace(state, local=local), inputs.objective, policy, optimizer, steps
        )
        return state, GuidedInfo(**vars(info), loss=loss)

    return Learner(init, step)


def _traced_policy(
    apply: Callable[[Any, Array], Array], params: Any, local: LearnerState
) -> Traced:
    """`apply` as a function of (x, *leaves of params), checked to return an action."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: params))
    m, n = local.policy.K.shape[-2:]
    x = jax.ShapeDtypeStruct((n,), local.policy.K.dtype)
    return Traced.of(
        "apply", lambda x, *leaves: apply(structure.unflatten(leaves), x), (m,), x, *leaves
    ).for_solver("apply")


@jax.jit
def _tethers(state: GuidedState, batches: Batch, policy: Traced, agreement: Array) -> Tether:
    """For each condition, the pull of the global policy, linearised about the rollouts."""

    def tether(local: LearnerState, batch: Batch) -> Tether:
        points = _filled(batch.only(batch.mask & batch.finite))
        view = linearize(
            lambda x, t: policy(x, *jax.tree.leaves(state.params)), points, local.first_cov
        )
        weight = jnp.sqrt(agreement) * eliminate(local.first_cov).whitener
        # Until it has been trained once, the global policy has nothing to say.
        return select((local.updates > 0) & all_finite((view, weight)), Tether(view, weight), 0)

    return jax.vmap(tether)(state.local, batches)


@partial(jax.jit, static_argnames=("optimizer", "steps"))
def _trained(
    state: GuidedState,
    objective: Objective,
    policy: Traced,
    optimizer: optax.GradientTransformation,
    steps: int,
) -> tuple[GuidedState, Array]:
    """The state with the global policy fitted to the local ones, and its loss."""
    local = state.local
    loss_of = _imitation_loss(
        lambda params, x: policy(x, *jax.tree.leaves(params)), objective, local
    )

    def train(_: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, optimizer_state = carry
        value, grad = jax.value_and_grad(loss_of)(params)
        extras: dict[str, Any] = {"value": value, "grad": grad, "value_fn": loss_of}
        descend = optax.with_extra_args_support(optimizer).update
        change, optimizer_state = descend(grad, optimizer_state, params, **extras)
        return optax.apply_updates(params, change), optimizer_state

    before = state.params, state.optimizer_state
    after = lax.fori_loop(0, steps, train, before)
    loss = loss_of(after[0])
    params, optimizer_state = select(all_finite((after[0], loss)), after, before)
    return GuidedState(params, optimizer_state, local), loss


def _filled(batch: Batch) -> Float[Array, "N T n"]:
    """The states of each step, with a missing one replaced by the mean of the others."""
    states = batch.states[:, :-1]
    return select(batch.mask, states, mean(states, batch.mask, 0)[None])


def _imitation_loss(
    apply: Callable[[Any, Array], Array], objective: Objective, local: LearnerState
) -> Callable[[Any], Array]:
    """The KL divergence from each local base policy, less a constant, near its rollouts."""
    batch = jax.vmap(lambda memory: memory.flagged(memory.base, local.rollouts))(local.memory)
    states = jax.vmap(_filled)(batch)
    spread = states.std((0, 1)).mean(0)
    jitter = _JITTER * spread * jax.random.normal(jax.random.key(0), states.shape, states.dtype)
    states = jnp.concatenate([states, states + jitter], axis=1)
    weights = jnp.tile(batch.mask, (1, 2, 1)) / jnp.maximum(2 * batch.mask.sum(), 1)
    targets = objective.applied(jax.vmap(LinearGaussian.mean)(local.base_policy, states))
    whitener = eliminate(local.first_cov).whitener[:, None]

    def loss(params: Any) -> Array:
        actions = jax.vmap(lambda x: apply(params, x))(states.reshape(-1, states.shape[-1]))
        errors = matvec(whitener, actions.reshape(targets.shape) - targets)
        return 0.5 * jnp.sum(weights[..., None].astype(errors.dtype) * errors**2)

    return loss
