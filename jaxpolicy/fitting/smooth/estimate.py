"""From checked transitions to the smooth model, the states behind them, and a status."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxpolicy.fitting.smooth.excitation import Excitation, excitation
from jaxpolicy.fitting.smooth.hidden import Diagnosed, Hidden, Moves, hidden_state, wrapping
from jaxpolicy.fitting.smooth.model import SmoothModel, embedded
from jaxpolicy.fitting.smooth.prediction_error import Round, fit_in_rounds, with_derivatives
from jaxpolicy.fitting.smooth.readings import Log, Transitions, before_each, flat, wrapped
from jaxpolicy.fitting.smooth.regression import Rows
from jaxpolicy.fitting.smooth.screening import Screened, exact_states, screened
from jaxpolicy.foundations.numerics.products import diagonal, gram, matmul
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.foundations.transforms.solver import one_by_one
from jaxpolicy.vocabulary.status import Status, first_status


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
        Status.UNEXPLORED: (
            "the actions were a function of the state. The model predicts such transitions, but "
            "cannot tell the actions' effect from the state's. Add exploration noise to them."
        ),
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
    residuals: Float[Array, "L T n"]  # the move's part of those
    unexplained: Float[Array, "n n"]  # the part of `model.noise` that no reading can show
    sensor_cov: Float[Array, "n n"]
    memory: Float[Array, "L T"]  # the share of an innovation that lasts from the one before
    used: Bool[Array, "L T"]  # which transitions were fitted


def default_centres(x: Array, u: Array) -> int:
    """The number of inducing points. More follows sharper dynamics, at a quadratic cost."""
    return min(max(20 * (x.shape[-1] + u.shape[-1]), 80), 340)


def _solve(
    inputs: tuple[Transitions, Bool[Array, "L T+1 n"] | None], centres: int, angles: tuple[int, ...]
) -> tuple[tuple[Found, Excitation], SmoothInfo]:
    data = screened(*inputs, angles)
    given, log = data.transitions, data.log
    rows = _rows(select(data.trusted, given, False), angles)
    last = fit_in_rounds(rows, log, data.gaps, centres, angles)
    found = _found(last, rows, data, angles)
    hidden, excited = _diagnosed(
        *lax.stop_gradient((found, given, log)), last.coloured(log.readings.moved)
    )
    exact, errors, sound = exact_states(found.model, inputs[0], log.readings)
    restored = sound & ~found.used & ~last.noisy
    found = found._replace(
        smoothed=jnp.where(last.noisy, found.smoothed, exact),
        estimates=jnp.where(last.noisy, found.estimates, exact),
        residuals=select(restored, errors, found.residuals),
        used=found.used | restored,
    )
    valid = data.valid & all_finite(found.model)
    coefficients = jnp.sum(last.regression.data.trend**2)
    status = first_status(
        (~valid, Status.INVALID_INPUT),
        (given.mask.sum() <= coefficients + 0.5, Status.UNDERDETERMINED),
        # Without exploration, feedback passes for a delay.
        (~excited.enough & ~hidden.wraps.any(), Status.UNEXPLORED),
        (hidden.found, Status.HIDDEN_STATE),
    )
    states = select(log.readings.moved, found.smoothed[:, :-1], given.x)
    blanked, states = select(valid, (found, states), jnp.nan)
    info = SmoothInfo(status, blanked.residuals, blanked.sensor_cov, states, hidden)
    return (blanked._replace(used=found.used), excited), info


fit_transitions = one_by_one("jaxpolicy_fit_smooth", _solve, static=("centres", "angles"))


def _found(last: Round, rows: Rows, data: Screened, angles: tuple[int, ...]) -> Found:
    """The last round's results in the caller's units, with their derivatives."""
    regression, track, noisy, log = last.regression, last.track, last.noisy, data.log
    moved, unit = log.readings.moved, log.unit
    behind = with_derivatives(last, log, angles)
    errors = regression.mixed(flat(select(moved, behind.innovations[:, 1:], 0)) * unit)
    coefficients, errors = select(
        noisy, (behind.coefficients, errors), regression.with_derivatives(rows)
    )
    innovations = log.unflat(matmul(errors, regression.unmixing))
    left_out = log.unflat(regression.left_out(errors))

    def of_moves() -> Array:
        r, u = track.scores(before_each(left_out / unit))
        return matmul(select(moved, (r + u)[:, 1:], 0), last.noise.process) * unit

    residuals = lax.cond(noisy, of_moves, lambda: left_out)
    covs = select(noisy, (track.unexplained, jnp.diag(last.noise.sensor)), 0)
    unexplained, sensor_cov = (cov * unit * unit[:, None] for cov in covs)
    used, model = jnp.where(noisy, moved, data.trusted), regression.model(coefficients, angles)
    noise = _mean_square(flat(residuals), used) + unexplained
    misfit = regression.misfit(flat(residuals)) * lax.stop_gradient(diagonal(noise))
    variance = model.variance._replace(misfit=misfit, blurred=noisy.astype(misfit.dtype))
    assert last.rows.memory is not None
    return Found(
        model=replace(model, noise=noise, variance=variance),
        smoothed=log.states(jnp.where(noisy, behind.smoothed, 0)),
        estimates=log.states(jnp.where(noisy, behind.estimates, 0)),
        innovations=innovations,
        left_out=left_out,
        residuals=residuals,
        unexplained=unexplained,
        sensor_cov=sensor_cov,
        memory=jnp.where(noisy, last.rows.memory, 0).reshape(moved.shape),
        used=used,
    )


def _diagnosed(
    found: Found, given: Transitions, log: Log, coloured: Bool[Array, ""]
) -> tuple[Hidden, Excitation]:
    """What the state lacks, and how the actions varied."""
    angles, states = found.model.angles, (found.smoothed, found.estimates)
    changes, steps = (wrapped(jnp.diff(a, axis=1), angles) / log.unit for a in states)
    x, errors = embedded(found.estimates[:, :-1], angles), found.innovations / log.unit
    moved = log.readings.moved & found.used
    moves = Moves(x, given.u, changes, steps, errors, found.memory, moved)
    hidden = hidden_state(moves, wrapping(log), log.least_variance)
    hidden = hidden._replace(velocities=hidden.velocities | (coloured & ~hidden.found))
    corrections = jnp.concatenate([a - log.readings.y for a in states], axis=-1)[:, :-1]
    corrections = select(moved & found.sensor_cov.any(), corrections, 0)
    # A stand-in is not what the controller saw, so would pass for exploration.
    seen = found.used & (log.readings.seen[:, :-1].all(-1) | ~log.readings.moved)
    seen = jnp.where(4 * seen.sum() > found.used.sum(), seen, found.used)
    return hidden, excitation(embedded(given.x, angles), corrections, given.u, seen)


def _rows(transitions: Transitions, angles: tuple[int, ...]) -> Rows:
    x, u, x_next, mask = map(flat, transitions)
    inputs = select(mask, embedded(jnp.concatenate([x, u], axis=-1), angles), 0)
    return Rows(inputs, wrapped(x_next - x, angles), x_next, mask)


def _mean_square(errors: Float[Array, "N n"], mask: Array) -> Float[Array, "n n"]:
    return gram(errors.T * lax.rsqrt(mask.sum().clip(1).astype(errors.dtype)))
