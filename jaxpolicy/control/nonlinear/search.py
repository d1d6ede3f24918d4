"""How far to go along a step."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxpolicy.control.linear.riccati import BackwardPass
from jaxpolicy.control.nonlinear.model import Model
from jaxpolicy.control.nonlinear.task import Path, Task, follow
from jaxpolicy.foundations.numerics.products import diagonal, epsilon, matvec
from jaxpolicy.foundations.transforms.lanes import all_finite, select

# A step is halved this often before damping is tried. One from a saddle has no natural length.
_HALVINGS, _SADDLE_HALVINGS = 10, 40
# A kick from a saddle has this length. Less may be lost in rounding; more may leave the basin.
_KICK = 0.5**5
# A step must achieve this share of the decrease that its model predicts.
_SUFFICIENT = 0.05
# Under a barrier, an action keeps this share of its distance from a limit.
_BOUNDARY = 0.01


class Step(NamedTuple):
    """du = length k + K dx, and what its model promises at a length of 1."""

    K: Float[Array, "T m n"]
    k: Float[Array, "T m"]
    predicted: Float[Array, ""]  # the decrease, which closing gaps can make negative
    from_saddle: Bool[Array, ""]
    kick: Bool[Array, ""]  # whether to take a short one from there even if it leads uphill


def rounding(path: Path, model: Model, found: BackwardPass) -> Float[Array, ""]:
    """How much rounding the states and the actions changes the total cost."""
    eps, x, u = epsilon(path.states), jnp.abs(path.states), path.actions
    slope, curvature = jnp.abs(found.values[:, -1, :-1]), jnp.abs(diagonal(found.values)[:, :-1])
    # The pass's own curvature holds its damping, which is no part of the cost.
    B, R = model.dynamics[..., x.shape[1] :], diagonal(model.hessian)[:-1, x.shape[1] :]
    of_actions = (4 * eps * (jnp.abs(R) + matvec((B * B).mT, curvature[1:])) * u * u).sum()
    return eps * ((x * (slope + 4 * eps * curvature * x)).sum() + of_actions)


def search(
    task: Task, path: Path, step: Step, saved: Callable[[Path], Array], noise: Array, wanted: Array
) -> tuple[Path, Array]:
    """Halve the step until it has `saved` enough. The length is 0 if it never does.

    A step closes its own share of the gaps (Mastalli and others, 2020). One whose effect is lost in
    the `noise` is taken on trust, since the slopes behind it have more digits than the costs.
    """
    bounds = task.limits
    if task.constrained and bounds is not None:
        bounds = tuple(_BOUNDARY * path.actions + (1 - _BOUNDARY) * side for side in bounds)
    shortest = jnp.where(step.from_saddle, 0.5**_SADDLE_HALVINGS, 0.5**_HALVINGS)

    def attempt(carry: tuple[Path, Array, Array]) -> tuple[Path, Array, Array]:
        # A saddle falls away on both sides, but a limit may block one.
        length = carry[1] * jnp.where(step.from_saddle, -0.5, 0.5).astype(noise.dtype)
        gaps = None if path.gaps is None else (1 - jnp.abs(length)) * path.gaps
        trial = follow(task, path.states, path.actions + length * step.k, step.K, gaps, bounds)
        # Closing gaps may raise the cost, by up to twice its share of what the whole step does.
        share = length * jnp.where(step.predicted > 0, _SUFFICIENT * (2 - length), 2)
        needed = jnp.where(step.from_saddle, noise, share * step.predicted - noise)
        decrease = saved(trial)
        enough = jnp.where(step.from_saddle, decrease > needed, decrease >= needed)
        enough |= step.kick & (jnp.abs(length) <= _KICK) & jnp.isfinite(decrease)
        return trial, length, enough & (decrease < jnp.inf) & all_finite(trial.states)

    trial, length, accepted = lax.while_loop(
        lambda carry: wanted & ~carry[2] & (jnp.abs(carry[1]) > shortest),
        attempt,
        (path, jnp.full((), 2, noise.dtype), jnp.bool(False)),
    )
    return select(accepted, trial, path), jnp.where(accepted, jnp.abs(length), 0)
