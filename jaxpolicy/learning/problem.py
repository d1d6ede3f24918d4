"""What a planner is given: the learned system, its costs, and the rollouts to start from."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxpolicy.control.expansion import jacobians
from jaxpolicy.control.linear.riccati import backward_pass
from jaxpolicy.fitting.smooth.summaries import mean, variance
from jaxpolicy.foundations.masks import touched
from jaxpolicy.foundations.numerics.factorisations import psd_root
from jaxpolicy.foundations.numerics.products import diagonal, fenced_sum, inner, matvec
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.learning.models.coordinates import Coordinates
from jaxpolicy.learning.models.costs import fit_cost
from jaxpolicy.learning.models.endings import Endings, fit_endings
from jaxpolicy.learning.models.protocol import Fitted
from jaxpolicy.learning.objective import Objective
from jaxpolicy.learning.state import LearnerState
from jaxpolicy.vocabulary.cost import QuadraticCost
from jaxpolicy.vocabulary.gaussian import LinearGaussian

# Without limits, an action may sensibly go this many of the first noise's standard deviations.
_ACTION_SIZE = 3
# A tracker weighs an action's size as this many of a state's spreads. Less gives larger gains.
_EFFORT = 4.0
_PARTICLES = 16
# With exact states, the model is far better beyond its data than its doubt says.
_EXACT_WARINESS = 0.1
# The cost's scale is at least this share of what a step loses by coming after an end.
_STAKE = 0.1


class Tether(NamedTuple):
    """A pull towards another policy's mean: ½ |weight (u − K x − k)|², times the cost's scale."""

    policy: LinearGaussian
    weight: Float[Array, "T m m"]

    def cost(self, x: Array, u: Array, t: Array) -> Array:
        """The pull at one step."""
        gap = u - fenced_sum(self.policy.K[t] * x) - self.policy.k[t]
        return 0.5 * jnp.sum((self.weight[t] * gap).sum(-1) ** 2)


class Particles(NamedTuple):
    """Simulated rollouts, with time first."""

    states: Float[Array, "T+1 S n"]
    commanded: Float[Array, "T S m"]
    actions: Float[Array, "T S m"]
    alive: Float[Array, "T+1 S"]  # the chance of not having ended
    cost: Float[Array, ""]  # the expected total


class Problem(NamedTuple):
    """Everything that a planner may use.

    Attributes:
        base: The policy to improve, with the noise that the next one is to have.
        path: The mean of its rollouts' true states. Past their end, it stays at the start.
        measured: At which steps there was such a rollout.
        mask: Which of those rollouts' steps happened, and `actions` their clipped actions.
        scale: How much the cost of a step varies, which no constant in it changes.
        usual_cost: The mean cost of a step.
        ceiling: A total cost well above the first policy's, which no plan should risk.
        progress: How much less the best rollouts cost than the first.
        change: The size of a typical step's change in each coordinate.
        caution: How dearly to pay for the model's doubt. It starts at 1.
        wariness: The share of the doubt that a plan must survive.
        key: For any random choice. It differs from one update to the next.
    """

    fitted: Fitted
    costs: Any  # with `stage(x, u, t)` and `final(x)`
    endings: Endings
    limits: tuple[Array, Array] | None
    box: tuple[Array, Array]
    base: LinearGaussian
    path: Float[Array, "T+1 n"]
    measured: Bool[Array, " T"]
    mask: Bool[Array, "N T"]
    actions: Float[Array, "N T m"]
    scale: Float[Array, ""]
    usual_cost: Float[Array, ""]
    ceiling: Float[Array, ""]
    progress: Float[Array, ""]
    change: Float[Array, " n"]
    caution: Float[Array, ""]
    wariness: Float[Array, ""]
    tether: Tether
    max_kl: Float[Array, ""]
    key: Array

    @property
    def coordinates(self) -> Coordinates:
        """The sizes of the states and the actions."""
        return self.endings.coordinates

    @property
    def capped(self) -> Bool[Array, ""]:
        """Whether a step's divergence from the base is limited."""
        return self.max_kl < jnp.inf

    def step(self, x: Array, u: Array, t: Array) -> Array:
        """The model's next state, kept on its circles and within reach of the data."""
        return self._kept(
            self.fitted.dynamics.mean(self.coordinates.projected(x), u) + self.fitted.bias[t]
        )

    def stage(self, x: Array, u: Array, t: Array) -> Array:
        """The cost of one step, with any tether."""
        return self.costs.stage(x, u, t) + self.scale * self.tether.cost(x, u, t)

    def peril(self, x: Array, t: Array) -> Array:
        """About what the chance of ending at x costs, for a planner that must add up its steps."""
        loss = (len(self.base) - t) * (self.endings.afterwards - self.usual_cost)
        return (loss + self.endings.penalty) * self.endings.hazard(x)

    def applied(self, u: Array, t: Array) -> Array:
        """The action within its limits."""
        return u if self.limits is None else jnp.clip(u, self.limits[0][t], self.limits[1][t])

    def simulate(
        self,
        policy: LinearGaussian,
        key: Array,
        fading: Array | float = 1.0,
        doubting: bool = False,
    ) -> Particles:
        """Roll the policy out under its own noise, the sensor's and the model's.

        Derivatives are multiplied by `fading` at each step that they pass back through. If
        `doubting`, each particle also errs by its own lasting multiple of the model's doubt.
        """
        (horizon, m, n), fitted, dtype = policy.K.shape, self.fitted, policy.K.dtype
        keys, starts = jax.random.split(key, 4), fitted.states[:, 0]

        def noise(key: Array, size: int, steps: int = horizon) -> Array:
            # Only the variance matters here, and these are several times cheaper than normals.
            return 3**0.5 * jax.random.uniform(key, (steps, _PARTICLES, size), dtype, -1, 1)

        roots = lax.stop_gradient((psd_root(policy.cov), psd_root(fitted.noise)))
        offsets = policy.k[:, None] + inner(noise(keys[0], m), roots[0])
        errors, pushes = fitted.sensor * noise(keys[1], n), inner(noise(keys[2], n), roots[1])

        def advance(x: Array, now: tuple) -> tuple[Array, tuple]:
            t, K, offset, error, push = now
            x = x + (fading - 1) * (x - lax.stop_gradient(x))
            commanded = inner(x + error, K) + offset
            u = self.applied(commanded, t)
            if doubting:
                push += self.wariness * matvec(
                    psd_root(fitted.dynamics.doubt(x, u)), noise(keys[3], n, 1)[0]
                )
            return self._kept(fitted.dynamics.each(x, u) + fitted.bias[t] + push), (x, commanded, u)

        order = jnp.argsort(~self.mask[:, 0], stable=True)
        x0 = starts[order[jnp.arange(_PARTICLES) % self.mask[:, 0].sum().clip(1)]]
        steps = jnp.arange(horizon)
        last, (xs, commanded, us) = lax.scan(
            advance, x0, (steps, policy.K, offsets, errors, pushes)
        )
        stages = jax.vmap(jax.vmap(self.stage, (0, 0, None)))(xs, us, steps)
        xs = jnp.concatenate([xs, last[None]])
        alive = jnp.exp(-jnp.cumsum(self.endings.hazard(xs).at[0].set(0), axis=0))
        costs = jnp.concatenate([stages, jax.vmap(self.costs.final)(last)[None]])
        total = (alive * costs + (1 - alive) * self.endings.afterwards).mean(1).sum()
        total += (1 - alive[-1].mean()) * self.endings.penalty
        return Particles(xs, commanded, us, alive, total)

    def tracker(
        self, states: Float[Array, "T n"], actions: Float[Array, "T m"], gaps: bool = False
    ) -> LinearGaussian:
        """The LQR controller that holds the model near this trajectory."""
        n, points = states.shape[-1], jnp.concatenate([states, actions], axis=-1)
        unbiased = self._replace(fitted=self.fitted._replace(bias=0 * self.fitted.bias))
        slopes, reached = jacobians(lambda z, t: unbiased.step(z[:n], z[n:], t), points)
        Q = jnp.diag(self.coordinates.inverse_spread**2)
        cost = QuadraticCost(Q, jnp.diag(_EFFORT / self.coordinates.action_size**2), Q).checked()
        K, k, *_ = backward_pass(slopes, gaps * (reached - states), cost, len(states))
        return LinearGaussian(K, actions + k - matvec(K, states), self.base.cov)

    def _kept(self, x: Array) -> Array:
        return self.coordinates.projected(jnp.clip(x, *self.box))


def problem_of(
    state: LearnerState,
    objective: Objective,
    fitted: Fitted,
    tether: Tether,
    max_kl: Array,
    angles: tuple[int, ...],
) -> Problem:
    """Fit the costs and the endings, and gather the rest."""
    rollouts, base = state.memory.rollouts, state.memory.flagged(state.memory.base, state.rollouts)
    size = _ACTION_SIZE * jnp.sqrt(diagonal(state.first_cov).max(0))
    if objective.limits is not None:
        size = jnp.fmin(size, (objective.limits[1] - objective.limits[0]).max(0) / 2)
    coordinates = Coordinates.of(rollouts, jnp.where(size > 0, size, 1), angles)
    step_costs = objective.step_costs(rollouts)
    costs = objective.formula or fit_cost(
        rollouts._replace(actions=objective.applied(rollouts.actions)), coordinates
    )
    endings, (low, high) = fit_endings(rollouts, step_costs, coordinates), rollouts.extent()
    usual = step_costs[:, :-1, None], rollouts.ordinary
    usual_cost = mean(*usual)[0]
    # Where a step alive always earns the same, all that varies is whether it comes.
    stake = endings.seen * _STAKE * jnp.abs(endings.afterwards - usual_cost)
    scale = jnp.maximum(jnp.sqrt(variance(*usual))[0], stake)
    visited, measured = touched(base.mask), base.mask.any(0)
    path = coordinates.projected(mean(fitted.states, visited, 0))
    path, actions = select(visited.any(0), path, path[:1]), objective.applied(base.actions)
    problem = Problem(
        fitted,
        costs,
        endings,
        objective.limits,
        (low - fitted.reach * (high - low), high + fitted.reach * (high - low)),
        replace(state.base_policy, cov=state.exploration * state.first_cov),
        path,
        measured,
        base.mask,
        actions,
        scale,
        usual_cost,
        objective.measured(base)[0] + state.progress + len(path) * scale,
        state.progress,
        rollouts.typical_change(),
        state.caution,
        jnp.where(fitted.sensor.any(), 1, _EXACT_WARINESS).astype(scale.dtype),
        tether,
        max_kl,
        jax.random.fold_in(jax.random.key(2), state.updates),
    )
    borrowed = problem.tracker(path[:-1], mean(actions, base.mask, 0))
    return problem._replace(base=select(state.borrowed, borrowed, problem.base))
