"""From checked transitions to the smooth model, the states behind them, and a status."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxpolicy.fitting.smooth.glitches import cleaned
from jaxpolicy.fitting.smooth.hidden import Diagnosed, Hidden, Moves, hidden_state, wrapping
from jaxpolicy.fitting.smooth.model import SmoothModel, embedded
from jaxpolicy.fitting.smooth.prediction_error import fit_in_rounds, with_derivatives
from jaxpolicy.fitting.smooth.readings import (
    Log,
    Readings,
    Transitions,
    before_each,
    chained,
    flat,
    wrapped,
)
from jaxpolicy.fitting.smooth.regression import TUNING_STEPS, Rows, first_lengths, regress
from jaxpolicy.fitting.smooth.sensors import GLITCH
from jaxpolicy.foundations.numerics.products import diagonal, gram, matmul
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.foundations.transforms.solver import one_by_one
from jaxpolicy.vocabulary.status import Status, first_status

# Exact states can spare this share of their transitions for unseen readings. More is faster than
# filtering across the gaps, but wastes more.
_SPARE = 0.2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SmoothInfo(Diagnosed):
    """How `fit_smooth` went.

    Attributes:
        residuals: `[..., n]`, each transition's error under a fit that left it and its neighbours
            out, less the sensor's part. It is 0 where the mask is false.
        sensor_cov: `[n, n]`, the covariance of the sensor's noise. It is diagonal, and 0 if the
            transitions show none.
        states: `[..., n]`, the estimate of the true state behind each `x`.
        hidden: What the state lacks, if the status is `HIDDEN_STATE`.
    """

    residuals: Float[Array, "... n"]
    sensor_cov: Float[Array, "n n"]
    states: Float[Array, "... n"]
    hidden: Hidden

    _advice: ClassVar = {
        Status.UNDERDETERMINED: "there are no more transitions than linear coefficients. Add more.",
        Status.INVALID_INPUT: (
            "a transition holds NaN or inf, or there is none: set `mask` to false for bad steps. "
            "Or the numbers are so large that the noise overflows: change their units."
        ),
    }


class Found(NamedTuple):
    """The model, and what a fit per step needs beside it. Exact states are their own estimates."""

    model: SmoothModel
    smoothed: Float[Array, "L T+1 n"]
    estimates: Float[Array, "L T+1 n"]  # from the readings so far, so independent of the next error
    innovations: Float[Array, "L T n"]  # the next reading less the model's mean at the estimate
    left_out: Float[Array, "L T n"]  # the same, under a fit that left it and its neighbours out
    unexplained: Float[Array, "n n"]  # the part of `model.noise` that no reading can show
    share: Float[Array, "n n"]  # of an innovation that is the move's error
    used: Bool[Array, "L T"]  # which transitions were fitted


def default_centres(x: Array, u: Array) -> int:
    """The number of inducing points. More follows sharper dynamics, at a quadratic cost."""
    return min(max(20 * (x.shape[-1] + u.shape[-1]), 80), 340)


def fit_exact(x: Array, u: Array, x_next: Array, mask: Array) -> SmoothModel:
    """The model of finite transitions that are taken as exact. It is NaN if there are none."""
    parts = (a.reshape(1, mask.size, *a.shape[mask.ndim :]) for a in (x, u, x_next, mask))
    rows = _rows(select(mask.reshape(1, -1), Transitions(*parts), False), ())
    regression = regress(rows, default_centres(x, u), first_lengths(rows.inputs), TUNING_STEPS)
    coefficients, errors = regression.with_derivatives(rows)
    model = regression.model(coefficients, ())
    model = replace(model, noise=_mean_square(regression.left_out(errors), mask))
    return select(mask.any() & all_finite(model), model, jnp.nan)


def _solve(
    inputs: tuple[Transitions, Bool[Array, "L T+1 n"] | None], centres: int, angles: tuple[int, ...]
) -> tuple[Found, SmoothInfo]:
    valid, given, readings = _screened(*inputs, angles)
    log, moved = Log.of(readings, given.u, angles), readings.moved
    trusted, gaps = _trusted(given.mask, readings)
    rows = _rows(select(trusted, given, False), angles)
    last = fit_in_rounds(rows, log, gaps, centres, angles)
    regression, track, noisy, unit = last.regression, last.track, last.noisy, log.unit

    behind = with_derivatives(last, log, angles)
    errors = regression.mixed(flat(select(moved, behind.innovations[:, 1:], 0)) * unit)
    coefficients, errors = select(
        noisy, (behind.coefficients, errors), regression.with_derivatives(rows)
    )
    innovations = log.unflat(matmul(errors, regression.unmixing))
    left_out = log.unflat(regression.left_out(errors))

    def of_moves() -> Array:
        r, u = track.scores(before_each(left_out / unit))
        return select(moved, (r + u)[:, 1:], 0) * last.noise.process * unit

    residuals = lax.cond(noisy, of_moves, lambda: left_out)
    covs = select(noisy, (track.unexplained, jnp.diag(last.noise.sensor)), 0)
    unexplained, sensor_cov = (cov * unit * unit[:, None] for cov in covs)
    model = regression.model(coefficients, angles)
    variance = model.variance._replace(misfit=regression.misfit(flat(residuals)))
    used = jnp.where(noisy, moved, trusted)
    noise = _mean_square(flat(residuals), used) + unexplained
    model = replace(model, noise=noise, variance=variance)

    estimates, smoothed = (log.states(jnp.where(noisy, a, 0)) for a in behind[1:3])
    smoothed = jnp.where(noisy, smoothed, _reinstated(model, inputs[0], readings))
    changes = [wrapped(jnp.diff(a, axis=1), angles) / unit for a in (smoothed, estimates)]
    x = embedded(estimates[:, :-1], angles)
    moves = Moves(x, given.u, changes[0], changes[1], innovations / unit, moved & used)
    hidden = hidden_state(*lax.stop_gradient((moves, wrapping(log), log.least_variance)))
    hidden = hidden._replace(velocities=hidden.velocities | (last.coloured & ~hidden.found))
    valid &= all_finite(model)
    status = first_status(
        (~valid, Status.INVALID_INPUT),
        (given.mask.sum() <= jnp.sum(regression.data.trend**2) + 0.5, Status.UNDERDETERMINED),
        (hidden.found, Status.HIDDEN_STATE),
    )
    share = track.share * unit[:, None] / unit
    found = Found(model, smoothed, estimates, innovations, left_out, unexplained, share, used)
    states = select(moved, smoothed[:, :-1], given.x)
    results = found._replace(used=None), residuals, sensor_cov, states
    found, residuals, sensor_cov, states = select(valid, results, jnp.nan)
    return found._replace(used=used), SmoothInfo(status, residuals, sensor_cov, states, hidden)


fit_transitions = one_by_one("jaxpolicy_fit_smooth", _solve, static=("centres", "angles"))


def _screened(
    given: Transitions, observed: Array | None, angles: tuple[int, ...]
) -> tuple[Array, Transitions, Readings]:
    """Whether the transitions are valid; them with stand-ins; and their clean readings."""
    given = select(given.mask, given, False)
    valid = all_finite(given) & given.mask.any()
    given = Transitions(*select(valid, given[:3], 0), given.mask)
    raw = chained(given)
    readings = cleaned(raw if observed is None else raw._replace(seen=raw.seen & observed), angles)
    unseen, moved = ~readings.seen, readings.moved[..., None]
    x = jnp.where(moved & unseen[:, :-1], readings.y[:, :-1], given.x)
    x_next = jnp.where(moved & unseen[:, 1:], readings.y[:, 1:], given.x_next)
    return valid, given._replace(x=x, x_next=x_next), readings


def _rows(transitions: Transitions, angles: tuple[int, ...]) -> Rows:
    x, u, x_next, mask = map(flat, transitions)
    inputs = select(mask, embedded(jnp.concatenate([x, u], axis=-1), angles), 0)
    return Rows(inputs, wrapped(x_next - x, angles), x_next, mask)


def _trusted(mask: Bool[Array, "L T"], readings: Readings) -> tuple[Array, Bool[Array, ""]]:
    """The transitions for the first fit, and whether those hold stand-ins for unseen readings."""

    def without(bad: Array) -> Array:
        return mask & ~(readings.moved & (bad[:, :-1] | bad[:, 1:]))

    unseen = ~readings.seen.all(-1)
    gaps = without(unseen).sum() < (1 - _SPARE) * mask.sum()
    # An interpolated reading will do to start from, but the fit would bend to an extrapolated one.
    inner = without(unseen & (readings.starts | readings.ends))
    return jnp.where(
        gaps, jnp.where(2 * inner.sum() > mask.sum(), inner, mask), without(unseen)
    ), gaps


def _reinstated(model: SmoothModel, raw: Transitions, readings: Readings) -> Array:
    """The exact states, with any wild-looking one put back that the model itself predicts."""
    raw = select(readings.moved, raw, False)
    x, u, x_next, moved = lax.stop_gradient(raw)
    errors = wrapped(x_next - model.mean(x, u), model.angles)
    sound = moved & (errors**2 <= GLITCH**2 * diagonal(model.noise)).all(-1)
    confirmed = before_each(sound) | (readings.starts & jnp.pad(sound, ((0, 0), (0, 1))))
    return select(confirmed, chained(raw).y, readings.y)


def _mean_square(errors: Float[Array, "N n"], mask: Array) -> Float[Array, "n n"]:
    return gram(errors.T * lax.rsqrt(mask.sum().clip(1).astype(errors.dtype)))
