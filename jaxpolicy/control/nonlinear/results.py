"""What `ilqr` returns beside its policy."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxpolicy.control.nonlinear.progress import Memory
from jaxpolicy.control.nonlinear.risk import Tightening
from jaxpolicy.vocabulary.status import Info, Status

# After a shift, the barrier goes back to this level. Less takes many short steps whenever another
# constraint becomes active; more takes longer to come back.
_SHIFTED_LEVEL = 1e-4


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class WarmStart:
    """Where a call of `ilqr` stopped. As the `guess` of another, it continues from there.

    It holds the trajectory, the gains, the multipliers and the damping. Its fields are private.
    """

    states: Float[Array, "T+1 n"]
    actions: Float[Array, "T m"]
    K: Float[Array, "T m n"]
    gaps: Float[Array, "T n"] | None
    tightening: Tightening | None
    memory: Memory

    def shifted(self) -> "WarmStart":
        """The same plan one step later, for MPC. Its last step is repeated."""
        return _shifted(self)

    def __repr__(self) -> str:
        return f"WarmStart({self.actions.shape[-2]} steps)"


@jax.jit
def _shifted(start: WarmStart) -> WarmStart:
    def later(steps: Array) -> Array:
        return jnp.concatenate([steps[1:], steps[-1:]])

    def later_rows(rows: Array) -> Array:
        return jnp.concatenate([later(rows[:-1]), rows[-1:]])

    memory = start.memory._replace(costates=later(start.memory.costates))
    if (barrier := memory.barrier) is not None:
        barrier = barrier._replace(
            multipliers=later_rows(barrier.multipliers), anchors=later_rows(barrier.anchors)
        )
        memory = memory._replace(barrier=barrier.loosened(_SHIFTED_LEVEL))
    states, actions, K, gaps = jax.tree.map(
        later, (start.states, start.actions, start.K, start.gaps)
    )
    # The spread grows from the present, so the backoff stays where it is.
    return WarmStart(
        states, actions, K, gaps, start.tightening, memory._replace(kicked=jnp.bool(False))
    )


class History(NamedTuple):
    """The cost and the violation at the start and after each iteration, and then the last again."""

    cost: Float[Array, " H"]
    violation: Float[Array, " H"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class ILQRInfo(Info):
    """How `ilqr` went, and the trajectory that its policy follows.

    Attributes:
        cost: The total cost of `states[T+1, n]` and `actions[T, m]`.
        costates: `[T+1, n]`, the gradient of the cost to go at each state.
        value: `[T+1, n, n]`, its Hessian in the model that the gains come from.
        saturated: `[T, m]`, which actions are held at a limit. They have no feedback.
        damping: The regularisation in the returned gains, which has no units. It is 0 unless their
            model is not strictly convex.
        violation: The most by which a constraint is broken, in its own units. Until the gaps of a
            guess of the states are closed, they count too.
        multipliers: For each kind of constraint that was given, by its argument's name, `[T, rows]`
            or `[rows]`. Each is the rise in the least cost per unit added to its row.
        history: `.cost` and `.violation` by iteration. They have no derivatives.
        warm_start: A `WarmStart`. After `INVALID_INPUT` it is the guess, so MPC can carry on.
    """

    cost: Float[Array, ""]
    iterations: Int[Array, ""]
    states: Float[Array, "T+1 n"]
    actions: Float[Array, "T m"]
    costates: Float[Array, "T+1 n"]
    value: Float[Array, "T+1 n n"]
    saturated: Bool[Array, "T m"]
    damping: Float[Array, ""]
    violation: Float[Array, ""]
    multipliers: dict[str, Array]
    history: History
    warm_start: WarmStart

    _advice: ClassVar = {
        Status.MAX_ITERATIONS: (
            "the solver stopped early. Raise max_iterations or pass info.warm_start back as the "
            "guess. If info.history has stalled, smooth any kink in the cost, step or constraints."
        ),
        Status.INVALID_INPUT: (
            "rolling out the guess gave NaN or inf, a derivative is not finite on it (as for a "
            "norm at 0), a low limit is above its high one, the temperature is negative, the noise "
            "is indefinite, or the risk is not above 0 and at most 0.5. For an unstable system, "
            "pass a guess of the trajectory as states=, or a stabilising policy as the guess."
        ),
        Status.NOT_POSITIVE_DEFINITE: (
            "the cost falls without end. Check its signs, or add limits or a cost on the actions."
        ),
        Status.INFEASIBLE: (
            "no trajectory near this one meets the constraints, and the largest multipliers show "
            "which conflict. Relax those, or try another guess or states=. If x0 itself breaks a "
            "constraint, switch that row off at the first steps with jnp.where. Under a risk, the "
            "noise may spread the state wider than the constraints allow."
        ),
    }
