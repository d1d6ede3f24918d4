"""What iLQR solves, and the trajectories that it tries."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxpolicy.control.expansion import stage_costs
from jaxpolicy.control.rollout import closed_loop
from jaxpolicy.foundations.transforms.tracing import Traced

# The kinds of rows, in their order. `limits` are low − u and u − high, which no trajectory breaks.
# Under a risk, `margins` are the same again, to be tightened like any other inequality.
STAGE_KINDS = "inequality", "equality", "limits", "margins"
FINAL_KINDS = "final_inequality", "final_equality"
EQUALITIES = "equality", "final_equality"
TIGHTENED = "inequality", "margins", "final_inequality"


class Task(NamedTuple):
    """An optimal control problem, whose constraints c ≤ 0 and c = 0 are one array of rows."""

    step: Traced
    cost: Traced
    final_cost: Traced
    x0: Float[Array, " n"]
    limits: tuple[Float[Array, "T m"], Float[Array, "T m"]] | None
    constraints: dict[str, Traced]
    backoff: Float[Array, "T+1 p"] | None = None  # added to the rows, to keep a risk

    @property
    def constrained(self) -> bool:
        """Whether it has rows. Limits on their own are solved within the backward pass."""
        return bool(self.constraints) or self.backoff is not None

    def columns(self) -> dict[str, slice]:
        """Where each kind stands among the rows of a step, or of the last state."""
        sizes = {kind: function.shape[0] for kind, function in self.constraints.items()}
        if self.limits is not None:
            sizes |= dict.fromkeys(self._limit_kinds, 2 * self.limits[0].shape[-1])
        found = {}
        for kinds in STAGE_KINDS, FINAL_KINDS:
            end = 0
            for kind in filter(sizes.__contains__, kinds):
                found[kind], end = slice(end, end + sizes[kind]), end + sizes[kind]
        return found

    @property
    def width(self) -> int:
        """p, the most rows at any step. Others are padded with inequalities that always hold."""
        return max((place.stop for place in self.columns().values()), default=1)

    def are(self, horizon: int, *kinds: str) -> Bool[np.ndarray, "T+1 p"]:
        """Which rows are of these kinds."""
        found = np.zeros((horizon + 1, self.width), bool)
        for kind, place in self.columns().items():
            found[-1 if kind in FINAL_KINDS else slice(-1), place] = kind in kinds
        return found

    def stage_rows(self, x: Array, u: Array, t: Array) -> Float[Array, " p"]:
        """The rows of one step."""
        parts = [self.constraints[k](x, u, t) for k in STAGE_KINDS if k in self.constraints]
        if self.limits is not None:
            parts += [self.limits[0][t] - u, u - self.limits[1][t]] * len(self._limit_kinds)
        return self._completed(parts, t, final=False)

    def final_rows(self, x: Array) -> Float[Array, " p"]:
        """The rows of the last state."""
        parts = [self.constraints[k](x) for k in FINAL_KINDS if k in self.constraints]
        return self._completed(parts, -1, final=True)

    def rows(self, states: Array, actions: Array) -> Float[Array, "T+1 p"]:
        """All the rows along a trajectory."""
        stages = jax.vmap(self.stage_rows)(states[:-1], actions, jnp.arange(len(actions)))
        return jnp.concatenate([stages, self.final_rows(states[-1])[None]])

    def violations(self, rows: Float[Array, "T+1 p"]) -> Float[Array, "T+1 p"]:
        """By how much each row is broken."""
        return jnp.where(self.are(len(rows) - 1, *EQUALITIES), jnp.abs(rows), rows.clip(0))

    def by_kind(self, rows: Any) -> dict[str, Array]:
        """The part of an array of rows that belongs to each of the caller's constraints."""
        steps = {kind: -1 if kind in FINAL_KINDS else slice(-1) for kind in self.constraints}
        return {kind: rows[step, self.columns()[kind]] for kind, step in steps.items()}

    def gaps(self, states: Array, actions: Array) -> Float[Array, "T n"]:
        """step(xₜ, uₜ) − xₜ₊₁."""
        return jax.vmap(self.step)(states[:-1], actions, jnp.arange(len(actions))) - states[1:]

    @property
    def _limit_kinds(self) -> tuple[str, ...]:
        return ("limits",) if self.backoff is None else ("limits", "margins")

    def _completed(self, parts: list[Array], t: Array | int, final: bool) -> Array:
        padding = jnp.full(self.width - sum(map(len, parts)), -1, self.x0.dtype)
        rows = jnp.concatenate([*parts, padding])
        # A side without a bound is padding too, whether that is written as inf or as 1e20.
        unbounded = rows < -(float(jnp.finfo(rows.dtype).max) ** 0.4)
        rows = jnp.where(unbounded & ~self.are(1, *EQUALITIES)[int(final)], -1, rows)
        return rows if self.backoff is None else rows + self.backoff[t]


class Path(NamedTuple):
    """A trajectory within the limits. It has gaps only if it comes from a guess of the states."""

    states: Float[Array, "T+1 n"]
    actions: Float[Array, "T m"]
    gaps: Float[Array, "T n"] | None
    costs: Float[Array, " T+1"]
    rows: Float[Array, "T+1 p"] | None

    def violation(self, task: Task) -> Float[Array, ""]:
        """The most by which it breaks a constraint or the dynamics."""
        parts = [jnp.zeros(1, self.costs.dtype)]
        parts += [] if self.rows is None else [task.violations(self.rows).ravel()]
        parts += [] if self.gaps is None else [jnp.abs(self.gaps).ravel()]
        return jnp.concatenate(parts).max()


def follow(
    task: Task, states: Array, actions: Array, K: Array, gaps: Array | None, bounds: tuple | None
) -> Path:
    """Roll out uₜ = clip(actionsₜ + Kₜ (xₜ − statesₜ)) and xₜ₊₁ = step(xₜ, uₜ) − gapsₜ."""

    def act(x: Array, now: dict) -> Array:
        u = now["u"] + (now["K"] * (x - now["x"])).sum(-1)
        return u if bounds is None else jnp.clip(u, *now["bounds"])

    def advance(x: Array, u: Array, now: dict) -> Array:
        reached = task.step(x, u, now["t"])
        return reached if gaps is None else reached - now["gap"]

    inputs = {"t": jnp.arange(len(K)), "x": states[:-1], "u": actions, "K": K}
    xs, us = closed_loop(act, advance, task.x0, inputs | {"gap": gaps, "bounds": bounds})
    return evaluated(task, xs, us, gaps)


def evaluated(task: Task, states: Array, actions: Array, gaps: Array | None) -> Path:
    """The trajectory with its costs and rows."""
    costs = stage_costs(task.cost, task.final_cost, states, actions)
    rows = task.rows(states, actions) if task.constrained else None
    return Path(states, actions, gaps, costs, rows)
