"""The controller around a solution, and the spread that it leaves.

Its gains are those of the Gauss-Newton model, with a stiff spring on each row that is active. Exact
constraints would ask for gains that correct any error within a step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxpolicy.control.linear.marginals import state_marginals
from jaxpolicy.control.linear.riccati import BackwardPass
from jaxpolicy.control.nonlinear import damping as damp
from jaxpolicy.control.nonlinear.model import Model, expand
from jaxpolicy.control.nonlinear.progress import Descent, Gains
from jaxpolicy.control.nonlinear.scales import measure
from jaxpolicy.control.nonlinear.task import EQUALITIES, TIGHTENED, Task, evaluated
from jaxpolicy.foundations.numerics.products import matmul, matvec, reciprocal_or_zero, sqrt_or_zero
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian

# A spring is 1 / this times as stiff as the cost: the whole cost at the end, and a step's along the
# path. Less holds the constraints closer under a disturbance, with larger gains.
_GIVE = 1e-3
# The least damping where the cost alone gives no gains, as for minimum time. Less gives huge ones.
_FLAT_DAMPING = 1e-2


class Point(NamedTuple):
    """The unknowns of the optimality conditions."""

    states: Float[Array, "T+1 n"]
    actions: Float[Array, "T m"]
    costates: Float[Array, "T+1 n"]
    multipliers: Float[Array, "T+1 p"] | None

    @classmethod
    def of(cls, descent: Descent) -> "Point":
        """Where the iterations stand."""
        path, (costates, barrier, *_) = descent.path, descent.memory
        return cls(path.states, path.actions, costates, barrier and barrier.multipliers)


class Risk(NamedTuple):
    """The process noise, and by how many deviations each inequality is to hold."""

    noise: Float[Array, "#T n n"]
    deviations: Float[Array, ""]


class Surroundings(NamedTuple):
    """The model that a solution's gains come from."""

    model: Model
    springs: Float[Array, "T+1 p"] | None  # the curvature that each row adds
    usual: Float[Array, "T+1 p"] | None  # one that is about as stiff as the cost
    pull: Float[Array, " m"] | None  # what damping multiplies
    pressed: Bool[Array, "T m"] | None  # which actions a barrier holds at a limit

    @classmethod
    def of(cls, task: Task, point: Point, risk: Risk | None) -> "Surroundings":
        """A differentiable function of the task and the point."""
        model, z = expand(task, point.states, point.actions), point.multipliers
        if z is None:
            return cls(model, None, None, None, None)
        (horizon, m), path = point.actions.shape, evaluated(task, *point[:2], None)
        assert path.rows is not None
        scales, equal = measure(task, path, model), task.are(horizon, *EQUALITIES)
        give = scales.rows**2 / scales.cost
        active = (horizon * give * z > -path.rows) | equal
        usual, give, pressed = 1 / (horizon * give), (_GIVE * give).at[:-1].multiply(horizon), None
        if risk is not None and task.backoff is not None:
            # A row costs z γ σ for its spread σ. A spring of z γ / σ has that slope in σ², so the
            # gains are the best ones for the risk (Messerer and Diehl, 2021).
            give += task.backoff * reciprocal_or_zero(risk.deviations**2 * z)
        elif task.limits is not None:
            pressed = active[:-1, task.columns()["limits"]].reshape(horizon, 2, m).any(1)
        springs = jnp.where(active & ~task.are(horizon, "limits"), 1 / give, 0)
        pull = damp.pull_of(scales.ranges[-m:], scales.cost, horizon)
        return cls(model.with_rows(z, jnp.zeros_like(z)), springs, usual, pull, pressed)

    def passed(self, damping: Array, held: Array | None) -> BackwardPass:
        """The backward pass, with no feedback on the actions that are held."""
        model, springs = self.model, self.springs
        model = model if springs is None else model.with_rows(jnp.zeros_like(springs), springs)
        return damp.damped(model, damping, self.pull, held=held)

    def gains(self) -> Gains:
        """The pass at the least damping that gives it a minimum."""
        (horizon, n, size), dtype = self.model.dynamics.shape, self.model.slope.dtype

        def run(damping: Array, _: Array) -> BackwardPass:
            found = self.passed(damping, self.pressed)
            return found._replace(pivots=found.pivots * (found.has_minimum | (damping > 0)))

        start = damp.blank(horizon, n, size - n, dtype), jnp.zeros((), dtype)
        attempt = damp.first_convex(run, *start, jnp.bool(False), jnp.bool(False), _FLAT_DAMPING)
        return Gains(attempt.found, attempt.damping)


def policy_of(found: BackwardPass, point: Point, temperature: Array | None) -> LinearGaussian:
    """uₜ = actionsₜ + Kₜ (x − statesₜ), in absolute coordinates."""
    cov = jnp.zeros_like(found.curvature) if temperature is None else found.covariance(temperature)
    return LinearGaussian(found.K, point.actions - matvec(found.K, point.states[:-1]), cov)


def needed_backoff(
    task: Task, model: Model, policy: LinearGaussian, risk: Risk
) -> Float[Array, "T+1 p"]:
    """γ √(∇cᵀ Σ ∇c) for each inequality, where the policy leaves (x, u) the covariance Σ."""
    assert model.normals is not None
    (horizon, n, _), zero = model.dynamics.shape, jnp.zeros_like(task.x0)
    dynamics, known = LinearGaussian(model.dynamics, zero, risk.noise), jnp.diag(zero)
    states, last = state_marginals(policy, dynamics.checked(), Gaussian(zero, known), horizon)
    joint = policy.joint(states).cov
    covs = jnp.concatenate([joint, jnp.zeros_like(joint[:1]).at[0, :n, :n].set(last.cov)])
    variances = (matmul(model.normals, covs) * model.normals).sum(-1)
    spread = sqrt_or_zero(jnp.where(variances > 0, variances, 0))
    return jnp.where(task.are(horizon, *TIGHTENED), risk.deviations * spread, 0)
