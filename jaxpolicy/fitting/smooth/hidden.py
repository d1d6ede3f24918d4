"""Whether a log lacks part of the state, and which part.

If x is the whole state, nothing from other steps predicts a fit's errors (Ljung, 1999, section
16.6).
A long log shows some correlation for any model, so each test also asks that the effect be large.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxpolicy.fitting.ridge import ridge_gain
from jaxpolicy.fitting.smooth.readings import Log, shifted, touched
from jaxpolicy.foundations.numerics.products import (
    diagonal,
    gram,
    inner,
    reciprocal_or_zero,
    root_sum_square,
)
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.vocabulary.status import Info, Status

# Actions up to this many steps back are tried. More finds longer delays, at a quadratic cost.
_LONGEST_DELAY = 12
# The χ² beyond its mean that an effect needs. Less passes chance for one; more misses it in short
# logs.
_EVIDENCE = 30
# An earlier action must act this strongly beside the current one, and explain this share of the
# errors. Less flags lags that hardly matter; more passes gains that are further off.
_LAG_STRENGTH, _LAG_SHARE = 0.3, 0.03
# The last change must explain this share of the errors, and of how the changes differ between rows.
# Less takes a model's own smooth error for a missing velocity.
_ERROR_SHARE, _CHANGE_SHARE = 0.3, 0.1
# The next action must explain this share. Less takes a controller's own filter for a late log.
_LEAD_SHARE = 0.5
# An error counts for at most this many times the mean one. More lets a few impacts decide.
_GREATEST_ERROR = 3
# On correlations, so that a coordinate which repeats another explains nothing more.
_RIDGE = 1e-4
# An angle that wraps jumps by one of these, in radians or degrees, to within this share.
_TURNS, _TURN_TOLERANCE = (2 * math.pi, 360.0), 0.15


class Hidden(NamedTuple):
    """What the state lacks. It is all zeros if the log shows nothing.

    Attributes:
        delay: How many steps after its row an action takes effect. −1 is a step before.
        velocities: Whether the last change of the state predicts the next.
        wraps: `[n]`, which coordinates jump by a whole turn.
    """

    delay: Int[Array, ""]
    velocities: Bool[Array, ""]
    wraps: Bool[Array, " n"]

    @property
    def found(self) -> Bool[Array, ""]:
        return (self.delay != 0) | self.velocities | self.wraps.any(-1)

    def advice(self) -> str:
        """The cause and the mend, for each problem of a batch that has its own."""
        delays, causes = np.unique(self.delay), []
        if (
            wraps := np.flatnonzero(np.reshape(self.wraps, (-1, self.wraps.shape[-1])).any(0))
        ).size:
            causes += [f"an angle wraps round. In radians, pass angles={tuple(wraps.tolist())}."]
        for delay in delays[delays > 0]:
            causes += [
                f"actions take effect {delay} step(s) after their row, so there is a delay or they "
                f"were logged early. Fit with_history(states, actions, past_actions={delay})."
            ]
        if (delays < 0).any():
            causes += ["actions were logged a row late. Fit states[:, :-1] with actions[:, 1:]."]
        if np.any(self.velocities):
            causes += [
                "the state 1 step back predicts the errors, as when velocities are missing or are "
                "filtered from the positions. Fit with_history(states, actions, past_states=1), or "
                "with one more than now."
            ]
        return " Also, ".join(causes)


class Diagnosed(Info):
    """An `Info` with the field `hidden`, whose advice names the lag."""

    hidden: Hidden

    def _advise(self, status: Status) -> str:
        return self.hidden.advice() if status == Status.HIDDEN_STATE else super()._advise(status)


class Moves(NamedTuple):
    """Estimated states and actions, and what followed in units of a typical change."""

    x: Float[Array, "L T n"]
    u: Float[Array, "L T m"]
    changes: Float[Array, "L T n"]  # of the estimated true state
    steps: Float[Array, "L T n"]  # of `x`, which unlike those know nothing of later readings
    errors: Float[Array, "L T n"]  # of the fit's prediction of the next reading
    moved: Bool[Array, "L T"]


def hidden_state(moves: Moves, wraps: Bool[Array, " n"], rounding: Float[Array, " n"]) -> Hidden:
    """Regress the errors on each other step's values, given the current state and action."""
    x, u, changes, steps, errors, moved = select(moves.moved, moves, False)
    n, m, count = errors.shape[-1], u.shape[-1], moved.sum().clip(1)
    x, u = _standardised(x, moved), _standardised(u, moved)
    # What a state lacks shows throughout, while a model's own error is mostly in a few places.
    most = _GREATEST_ERROR * jnp.abs(errors).sum((0, 1)) / count
    errors = errors.clip(-most, most)
    # Feedback ties the next action to this error, but only through the next state.
    unexpected = _standardised(_left_by(x, u), moved)
    chain, longest = (
        jnp.cumsum(~moved, axis=1) * 2 + moved,
        min(_LONGEST_DELAY, moved.shape[1] // 4 + 1),
    )
    earlier = [shifted(u, chain, lag, 0) for lag in range(1, longest + 1)]
    last, lead = shifted(steps, chain, 1, 0), shifted(unexpected, chain, -1, 0)
    whole = shifted(moved, chain, longest, False) & shifted(moved, chain, -1, False)
    # What all the rows share at a step is time's doing, which a fit per step follows.
    across = 0 if len(x) > 1 else (0, 1)
    now, parts = (
        _centred(jnp.concatenate(a, axis=-1), whole, across)
        for a in ([x, u], [errors, last, lead, *earlier])
    )
    count = (whole.sum() - (whole.any(0).sum() if len(x) > 1 else 1)).clip(1)
    cov = gram(_left_by(now, parts).reshape(moved.size, -1).T) / count
    variance = diagonal(cov)[:n] + rounding

    def regressed(columns: np.ndarray) -> tuple[Array, Array]:
        """The slopes on these columns, and the share of each error that they surely explain."""
        own, cross = cov[columns[..., None], columns[..., None, :]], cov[:n].T[columns].mT
        slopes = ridge_gain(own, cross, _RIDGE)
        share = jnp.sum(slopes * cross, axis=-1) / variance
        return slopes, jnp.where(share * count > columns.shape[-1] + _EVIDENCE, share, 0)

    by_last, by_lead = (regressed(np.arange(*ends))[1] for ends in ((n, 2 * n), (2 * n, 2 * n + m)))
    slopes, by_lag = regressed(2 * n + m + np.arange(longest * m).reshape(-1, m))
    acting = jnp.sum(_slopes(unexpected, changes) ** 2, axis=-1)
    B = _slopes(_left_by(x, u), changes)
    strong = jnp.sum(slopes**2, axis=-1) > _LAG_STRENGTH**2 * jnp.sum(B**2, axis=-1)
    by_lag = jnp.where(strong & (by_lag > _LAG_SHARE), by_lag, 0).max(-1)
    between_rows = jnp.sum(_centred(changes, whole, across) ** 2, axis=(0, 1)) / count
    # A controller answers the sensor's noise too, but that is no change of the state.
    real = _LEAD_SHARE * by_lead * variance < between_rows
    late = ((by_lead > _LEAD_SHARE) & real & (acting < _LAG_SHARE * by_lead * variance)).any()
    large = by_last * variance > _CHANGE_SHARE * between_rows
    by_last = jnp.where(large & (by_last > _ERROR_SHARE), by_last, 0).max()
    # The last change holds a delayed action's effect too, so a delay wins unless it explains far
    # less.
    delay = jnp.where(late, -1, jnp.where(2 * by_lag.max() > by_last, jnp.argmax(by_lag) + 1, 0))
    velocities = (delay == 0) & (by_last > 0)
    # A jump spoils the errors, so nothing else can be told until it is mended.
    return Hidden(
        *select(wraps.any(), (jnp.int32(0), jnp.bool(False)), (delay.astype("int32"), velocities)),
        wraps,
    )


def wrapping(log: Log) -> Bool[Array, " n"]:
    """Which coordinates stay within one turn, move little as a rule, and yet jump by a turn."""
    y, _, moved = log.readings
    turns, sizes = jnp.array(_TURNS, y.dtype)[:, None], jnp.abs(log.changes)
    where = touched(moved)[..., None]
    extent = y.max((0, 1), where=where, initial=-jnp.inf) - y.min(
        (0, 1), where=where, initial=jnp.inf
    )
    small = sizes.sum((0, 1)) < _TURN_TOLERANCE * turns * moved.sum()
    jumps = sizes.max((0, 1)) > (1 - _TURN_TOLERANCE) * turns
    return (small & jumps & (extent < (1 + _TURN_TOLERANCE) * turns)).any(0)


def _centred(values: Array, moved: Array, axis: int | tuple[int, ...] = (0, 1)) -> Array:
    total, count = select(moved, values, 0).sum(axis), moved.sum(axis)[..., None]
    return select(moved, values - total / count.clip(1), 0)


def _standardised(values: Array, moved: Array) -> Array:
    values = _centred(values - values[jnp.unravel_index(jnp.argmax(moved), moved.shape)], moved)
    spread = root_sum_square(values.reshape(moved.size, -1).T) / moved.sum().clip(1) ** 0.5
    return values * reciprocal_or_zero(spread.astype(values.dtype))


def _slopes(inputs: Float[Array, "L T d"], outputs: Float[Array, "L T k"]) -> Float[Array, "k d"]:
    inputs, outputs = (a.reshape(-1, a.shape[-1]).T for a in (inputs, outputs))
    own = gram(inputs)
    return ridge_gain(own, inner(outputs, inputs), _RIDGE * diagonal(own))


def _left_by(inputs: Float[Array, "L T d"], outputs: Float[Array, "L T k"]) -> Array:
    """What a linear fit leaves of centred outputs."""
    return outputs - inner(inputs, _slopes(inputs, outputs))
