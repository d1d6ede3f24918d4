"""From the arguments of `ilqr` to its first trajectory."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jaxtyping import Float

from jaxpolicy.control.nonlinear.feedback import Risk
from jaxpolicy.control.nonlinear.progress import Memory, Settings
from jaxpolicy.control.nonlinear.results import WarmStart
from jaxpolicy.control.nonlinear.risk import Tightening
from jaxpolicy.control.nonlinear.task import Path, Task, evaluated, follow
from jaxpolicy.foundations.numerics.factorisations import psd_root
from jaxpolicy.foundations.numerics.products import matvec
from jaxpolicy.foundations.transforms.lanes import all_finite, select

# Under a barrier, a first action stands this share of its size or its limits' width inside them.
_CLEARANCE = 0.01
# A second attempt moves each action by up to this share. Less may fall back to where it was.
_SHAKE = 0.2
# It starts this many times as stiff as its cost varies, or the cost would pull it
# straight back to rest. More takes short steps for longer.
_FIRMNESS = 1e4


class Guess(NamedTuple):
    """u = k + K x, and perhaps the states that it is to visit."""

    K: Float[Array, "T m n"]
    k: Float[Array, "T m"]
    states: Float[Array, "T+1 n"] | None


class Inputs(NamedTuple):
    """The arguments of `ilqr`."""

    task: Task
    guess: Guess | WarmStart
    temperature: Array | None
    risk: tuple[Array, Array] | None  # the noise and the probability
    settings: Settings

    def in_deviations(self) -> Risk | None:
        """The risk as a number of standard deviations."""
        return self.risk and Risk(self.risk[0], -ndtri(self.risk[1]))

    def sensible(self) -> Array:
        """Whether the numbers are within their ranges."""
        limits, temperature, risk = self.task.limits, self.temperature, self.risk
        valid = jnp.bool(True) if limits is None else (limits[0] <= limits[1]).all()
        valid &= True if temperature is None else temperature >= 0
        if risk is not None:
            valid &= all_finite(psd_root(risk[0])) & (risk[1] > 0) & (risk[1] <= 0.5)
        return valid


def begin(inputs: Inputs, afresh: Array | None) -> tuple[Task, WarmStart, Path]:
    """The task with its first backoff, the guess in full, and the path that this leads to.

    `afresh` shakes the actions, and forgets all else that a warm start has learned.
    """
    (task, start), cold = _completed(inputs, afresh), isinstance(inputs.guess, Guess)
    if cold and start.gaps is not None:  # rolling that out would magnify its rounding
        return task, start, evaluated(task, start.states, start.actions, start.gaps)
    bounds, barrier = _first_bounds(task, start.actions), start.memory.barrier
    if not cold and barrier is not None:  # only a fresh barrier needs room
        bounds = select(barrier.multipliers.any(), task.limits, bounds)
    return task, start, follow(task, start.states, start.actions, start.K, start.gaps, bounds)


def stiffened(memory: Memory, path: Path, afresh: Array) -> Memory:
    """The memory that a second attempt starts with along this path, if this is one."""
    assert memory.barrier is not None
    stages = path.costs[:-1]
    firm = _FIRMNESS * jnp.abs(stages - stages.mean()).sum()
    stiffness = jnp.where(afresh, firm, memory.barrier.stiffness)
    return memory._replace(barrier=memory.barrier._replace(stiffness=stiffness))


def _completed(inputs: Inputs, afresh: Array | None) -> tuple[Task, WarmStart]:
    task, guess = inputs.task, inputs.guess
    horizon, m = (guess.k if isinstance(guess, Guess) else guess.actions).shape
    n, dtype = len(task.x0), task.x0.dtype
    tightening = None
    if inputs.risk is not None:
        rows = jnp.zeros((horizon + 1, task._replace(backoff=task.x0).width), dtype)
        task, tightening = task._replace(backoff=rows), Tightening(rows, rows)
    memory = Memory.first(task, horizon, m)
    if isinstance(guess, WarmStart):
        learned, shapes = (guess.memory, guess.tightening), partial(jax.tree.map, jnp.shape)
        if shapes(learned) == shapes((memory, tightening)):  # or else it is of other constraints
            forget = guess.memory.spoilt | (False if afresh is None else afresh)
            memory, tightening = select(forget, (memory, tightening), learned)
        actions = _shaken(task, guess.actions, afresh)
        guess = replace(guess, actions=actions, memory=memory, tightening=tightening)
        return task._replace(backoff=guess.tightening and guess.tightening.backoff), guess
    K, k, states = guess
    # That is what a failed call returns, and in MPC it must not fail all the later ones.
    K, k = select(~(jnp.isnan(k).all() & jnp.isnan(K).all()), (K, k), 0)
    if states is None:
        k = _shaken(task, k, afresh)
        return task, WarmStart(jnp.zeros((horizon + 1, n), dtype), k, K, None, tightening, memory)
    states = states.at[0].set(task.x0)
    actions = _shaken(task, k + matvec(K, states[:-1]), afresh)
    bounds = _first_bounds(task, actions)
    actions = actions if bounds is None else jnp.clip(actions, *bounds)
    return task, WarmStart(states, actions, K, task.gaps(states, actions), tightening, memory)


def _first_bounds(task: Task, actions: Array) -> tuple[Array, Array] | None:
    if task.limits is None or not task.constrained:
        return task.limits
    (low, high), margin = task.limits, _CLEARANCE * _sizes(task, actions)
    return low + margin, high - margin


def _shaken(task: Task, actions: Array, wanted: Array | None) -> Array:
    if wanted is None:
        return actions
    pattern = np.random.default_rng(0).uniform(-_SHAKE, _SHAKE, actions.shape).astype(actions.dtype)
    return jnp.where(wanted, actions + pattern * _sizes(task, actions), actions)


def _sizes(task: Task, actions: Array) -> Array:
    """Each action's size, which is taken to be 1 or more, or else the width of its limits."""
    low, high = task.limits or (-jnp.inf, jnp.inf)
    return jnp.minimum(high - low, jnp.abs(jnp.clip(actions, low, high)).max(0).clip(1))
