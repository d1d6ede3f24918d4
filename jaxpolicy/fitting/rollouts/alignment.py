"""Putting demonstrations on one clock, by dynamic time warping (Sakoe and Chiba, 1978)."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxpolicy.fitting.rollouts.arguments import checked_rollouts
from jaxpolicy.fitting.smooth.regression import Rows, standardised
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.vocabulary.status import Info, Status, first_status

# Skipping or repeating a step costs this many typical mismatches. Less warps to follow the noise;
# more follows a change of speed later.
_WARP_COST = 4
# Up to this many steps, every shift is tried. Longer rollouts are aligned at every fourth step
# first, and then within this reach of that, so the cost stays linear.
_FULL_SEARCH, _STRIDE, _REACH = 160, 4, 12


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class AlignInfo(Info):
    """How `align` went, for each rollout.

    Attributes:
        index: `[N, T]`, the step of the given rollout that each step of the result comes from. It
            runs outside the rollout where that had not begun or had ended.
        reference: The rollout whose clock is kept.
        mismatch: `[N]`, the root mean square distance from it, per coordinate and in units of each
            one's spread. Near 1 or above, a rollout shows some other motion.
    """

    index: Int[Array, "N T"]
    reference: Int[Array, ""]
    mismatch: Float[Array, " N"]

    _advice: ClassVar = {
        Status.INVALID_INPUT: "a step that happened holds NaN or inf: set `mask` to false there."
    }


def align(
    states: ArrayLike, actions: ArrayLike, mask: ArrayLike | None = None
) -> tuple[tuple[Array, Array, Array], AlignInfo]:
    """Match each rollout's steps to those of the one whose timing is the most typical.

        minimise Σₜ ‖z[j(t)] − reference[t]‖² + λ #{t: j(t+1) − j(t) ≠ 1},     z = (x, u)

    j starts anywhere, and moves on by 0, 1 or 2. Steps are picked, not interpolated, so each action
    stays with its own state. The result is for `fit_policy`; dynamics need the steps as they were.

    Args:
        states: `[N, T+1, n]` or `[N, T, n]`.
        actions: `[N, T, m]`.
        mask: `[N, T]`, true where a step happened. The rest may hold NaN.

    Returns:
        `(states, actions, mask)` in the same shapes, and an `AlignInfo`.
    """
    return _align(*checked_rollouts(states, actions, mask, needs_last_state=False))


@jax.jit
def _align(
    states: Array, actions: Array, mask: Array
) -> tuple[tuple[Array, Array, Array], AlignInfo]:
    steps = jnp.arange(mask.shape[1])
    z = lax.stop_gradient(jnp.concatenate([states[:, : len(steps)], actions], axis=-1))
    valid = jnp.isfinite(select(mask, z, 0)).all((1, 2))
    present = mask & valid[:, None]
    rows = select(present, z, 0).reshape(mask.size, -1)
    z = standardised(Rows(rows, rows, rows, present.ravel()))[0].inputs.reshape(z.shape)
    # Before it begins and after it ends, a rollout is taken to stand still.
    latest = lax.cummax(
        jnp.where(present, steps, jnp.argmax(present, axis=1, keepdims=True)), axis=1
    )
    z = jnp.take_along_axis(z, latest[..., None], axis=1)
    motion = jnp.sum(jnp.diff(z, axis=1, append=z[:, -1:]) ** 2, axis=-1)
    used = present.any(1)

    def attempt(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple]:
        reference, typical = carry
        price = _WARP_COST * (typical + motion.sum() / present.sum().clip(1))
        index = jax.vmap(_warp, (0, None, None, None))(z, z[reference], present[reference], price)
        matched = jnp.take_along_axis(z, index[..., None].clip(0, len(steps) - 1), axis=1)
        misses = jnp.mean(jnp.sum((matched - z[reference]) ** 2, -1), 1, where=present[reference])
        # Where nothing moves, timing means nothing.
        gaps = jnp.sum(
            motion[reference] * (index - index.mean(0, where=used[:, None])) ** 2, axis=1
        )
        whole = 2 * present.sum(1) > present.sum(1).max()
        central = jnp.argmin(jnp.where(whole, gaps, jnp.inf))
        return (central, jnp.nanmedian(jnp.where(used, misses, jnp.nan))), (
            index,
            reference,
            misses,
        )

    start = jnp.argmax(present.sum(1)), jnp.zeros((), z.dtype)
    index, reference, misses = (a[-1] for a in lax.scan(attempt, start, length=2)[1])
    index = select(valid, index, jnp.broadcast_to(steps, index.shape).astype(index.dtype))
    inside = index.clip(0, len(steps) - 1)
    mask = (index == inside) & jnp.take_along_axis(mask, inside, axis=1)
    onward = jnp.hstack([inside, inside[:, -1:] + 1])[:, : states.shape[1]]
    states, actions = (
        jnp.take_along_axis(a, i[..., None], 1) for a, i in ((states, onward), (actions, inside))
    )
    mismatch = jnp.where(valid & used, jnp.sqrt(misses / z.shape[-1]), jnp.nan)
    status = first_status((~valid, Status.INVALID_INPUT))
    return (states, actions, mask), AlignInfo(status, index, reference, mismatch)


def _warp(
    z: Float[Array, "T d"], reference: Float[Array, "T d"], counted: Bool[Array, " T"], price: Array
) -> Int[Array, " T"]:
    """The step of z for each of the reference's."""
    steps = jnp.arange(len(z))
    centre, reach = steps, len(z)
    if len(z) > _FULL_SEARCH:
        coarse = _STRIDE * _warp(z[::_STRIDE], reference[::_STRIDE], counted[::_STRIDE], price)
        centre, reach = coarse[steps // _STRIDE] + steps % _STRIDE, _REACH
    band, moves = jnp.arange(-reach, reach + 1), jnp.array([1, 0, 2])

    def extend(totals: Array, t: Array) -> tuple[Array, Array]:
        """The least cost of a path to each step in the band, and where in the band it came from."""
        sources = band + reach + (centre[t] - centre[(t - 1).clip(0)] + (t == 0)) - moves[:, None]
        costs = totals.at[sources].get(mode="fill", fill_value=jnp.inf, wrap_negative_indices=False)
        costs += price * (moves[:, None] != 1)
        misses = jnp.sum((z[(centre[t] + band).clip(0, len(z) - 1)] - reference[t]) ** 2, axis=-1)
        totals = costs.min(0) + counted[t] * misses
        return totals - totals.min(), jnp.take_along_axis(sources, costs.argmin(0)[None], 0)[0]

    # Of two shifts that fit alike, as for a motion that repeats, the smaller wins.
    totals, sources = lax.scan(
        extend, price * jnp.abs(band) / len(z) + 1e-20 * jnp.abs(band), steps
    )
    places = lax.scan(lambda at, row: (row[at], at), jnp.argmin(totals), sources, reverse=True)[1]
    return centre + places - reach
