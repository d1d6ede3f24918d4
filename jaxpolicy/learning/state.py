"""What a learner knows between updates, and what it reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxpolicy.fitting.smooth.hidden import Diagnosed, Hidden
from jaxpolicy.learning.memory import Memory
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import Status, describe


class Learner(NamedTuple):
    """A pair of pure functions: `state = init(...)`, then `state, info = update(state, ...)`."""

    init: Callable[..., Any]
    update: Callable[..., Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LearnerState:
    """All that `sample_lqg` knows. Every field is finite arrays of a fixed shape.

    Attributes:
        policy: The policy to roll out next, with its exploration noise.
        best_policy: The one whose rollouts cost least, and `best_cost` their mean. That is the
            largest float until a policy has been tried.
        base_policy: Where the next plan starts: the newest policy that was about as good.
        borrowed: Whether it starts from another policy's rollouts instead, since they cost less.
        progress: How much less the best rollouts cost than the first.
        promise: How much less than the base the model expects `policy` to cost.
        proposer: The index of the planner that made `policy`, or −1 if it is the base again.
        caution: How dearly plans pay for the model's uncertainty.
        exploration: The noise's variance, as a share of `first_cov`.
        models: What each model keeps from one fit to the next.
        rough: Whether the fallback model made the better predictions.
        updates: How many there have been.
        rollouts: How many rollouts an update takes without compiling again.
    """

    policy: LinearGaussian
    best_policy: LinearGaussian
    best_cost: Float[Array, ""]
    base_policy: LinearGaussian
    borrowed: Bool[Array, ""]
    progress: Float[Array, ""]
    promise: Float[Array, ""]
    proposer: Int[Array, ""]
    caution: Float[Array, ""]
    first_cov: Float[Array, "T m m"]
    exploration: Float[Array, ""]
    memory: Memory
    models: tuple[Any, ...]
    rough: Bool[Array, ""]
    updates: Int[Array, ""]
    rollouts: int = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"LearnerState(best_cost={describe(self.best_cost)}, policy={self.policy})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LearnerInfo(Diagnosed):
    """How one update went. The state stays finite whatever the status.

    Attributes:
        cost: The mean cost of the rollouts given, and infinite if one blew up.
        own: Whether they were rollouts of `state.policy`.
        kept: Whether they were about as good as the best, so that the next plan starts from them.
        predicted_cost: What the model expects of the next rollouts.
        kl: The next policy's divergence from the base, on the model, summed over time.
        hidden: What the state lacks, if the status is `HIDDEN_STATE`.
    """

    cost: Float[Array, ""]
    own: Bool[Array, ""]
    kept: Bool[Array, ""]
    predicted_cost: Float[Array, ""]
    kl: Float[Array, ""]
    hidden: Hidden

    _advice: ClassVar = {
        Status.INVALID_INPUT: (
            "the rollouts or their costs hold NaN or inf from the first step, or none ran, so "
            "there was nothing to learn from. Check the sensors, the cost and `mask`."
        ),
        Status.UNEXPLORED: (
            "the policy's cov is singular, so its rollouts cannot show what the actions do. "
            "Start from a policy with exploration noise."
        ),
        Status.MAX_ITERATIONS: (
            "no planner gave a finite policy, so the next is the base again. Check that the cost "
            "has finite derivatives (a norm has none at 0)."
        ),
    }
