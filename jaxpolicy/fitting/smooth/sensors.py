"""Telling the state from the sensor's noise, given a model of the dynamics.

The readings are y = x + N(0, R), and the moves x' = x + f(x, u) + N(0, Q), with R and Q diagonal.
A Kalman filter runs on f's tangents. Its states are measured from the readings, so that they keep
their digits, in units of a typical change. An array with T + 1 steps has one for each reading.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxpolicy.estimation import recursions
from jaxpolicy.estimation.recursions import Chain, Gains
from jaxpolicy.fitting.smooth.glitches import stands_alone
from jaxpolicy.fitting.smooth.readings import Readings, before_each
from jaxpolicy.foundations.numerics.products import diagonal, matvec, reciprocal_or_zero
from jaxpolicy.foundations.transforms.lanes import select

# A reading this many deviations from what all the others imply is a glitch. Less drops sound ones.
GLITCH = 4.5
# A real jolt gives a reading up to half of its own squared score, and a glitch all of it or more.
_JOLT_SHARE = 0.75
# How many deviations of evidence show sensor noise. Less sends exact states the slow way.
_EVIDENCE = 3.5
# Noise under this share of a typical change is ignored. Less takes a model's ripple for it.
LEAST_NOISE = 3e-3
# One update changes a variance by at most this factor. More converges sooner, but can overshoot.
_GREATEST_CHANGE = 30


class Noise(NamedTuple):
    """The variances Q and R, the prior of each chain's first state, and the readings to trust."""

    process: Float[Array, " n"]
    sensor: Float[Array, " n"]
    start_mean: Float[Array, " n"]
    start_variance: Float[Array, " n"]
    seen: Bool[Array, "L T+1 n"]


class Scores(NamedTuple):
    """The log-likelihood's slope in each move's error and each reading's, and their variances."""

    moves: Float[Array, "L T+1 n"]
    move_variances: Float[Array, "L T+1 n"]
    readings: Float[Array, "L T+1 n"]
    reading_variances: Float[Array, "L T+1 n"]


class Track(NamedTuple):
    """A pass of the filter and the smoother over every chain."""

    chain: Chain
    gains: Gains
    estimates: Float[Array, "L T+1 n"]  # from the readings so far
    smoothed: Float[Array, "L T+1 n"]  # from all of them
    innovations: Float[Array, "L T+1 n"]
    unexplained: Float[Array, "n n"]  # the covariance that the readings leave of a move's error
    share: Float[Array, "n n"]  # of an innovation that is the move's error

    def respond(
        self, drift: Float[Array, "L T n"], readings: Array | None = None
    ) -> tuple[Array, Array]:
        """What changes to the moves and the readings add to the estimates and innovations."""
        drift = before_each(drift)
        readings = jnp.zeros_like(drift) if readings is None else readings
        found = _each(recursions.filtered, self.chain, self.gains.G, drift, readings)
        return found[0], jnp.where(self.chain.seen, found[1], 0)

    def scores(self, innovations: Float[Array, "L T+1 n"]) -> tuple[Array, Array]:
        """`recursions.scores`. Their sum is the log-likelihood's slope in each move."""
        return _each(recursions.scores, self.chain, self.gains, innovations)


def looks_noisy(errors: Float[Array, "L T k"], moved: Bool[Array, "L T"]) -> Bool[Array, ""]:
    """Whether a fit's errors hold the mark of a sensor: one that comes is undone at the next step.

    With e = w + v' − v, eₜ (eₜ₊₂ − eₜ₊₁) has the mean R. A model's own smooth error cancels in it.
    """
    now, following, later = (errors[:, i : max(errors.shape[1] - 2, 0) + i] for i in range(3))
    run = (moved[:, :-2] & moved[:, 1:-1] & moved[:, 2:])[..., None]
    # A sensor's noise is everywhere, so no step may count for more than another.
    size = now**2 + following**2 + later**2
    terms = jnp.where(run & (size > LEAST_NOISE**2), now * (later - following) / size, 0)
    return (terms.sum((0, 1)) > _EVIDENCE * jnp.sqrt(jnp.sum(terms**2, axis=(0, 1)))).any()


def first_noise(errors: Float[Array, "L T n"], readings: Readings, least: Array) -> Noise:
    """A guess that puts most of a fit's errors down to the sensor."""
    sensor = jnp.maximum(
        jnp.sum(errors**2, axis=(0, 1)) / (2 * readings.moved.sum().clip(1)), least
    )
    seen = readings.starts[..., None] & readings.seen
    enough = seen.sum((0, 1)) > 1
    mean, variance = _mean_and_variance(
        readings.y, jnp.where(enough, seen, readings.starts[..., None])
    )
    return Noise(
        sensor / 4, sensor, mean, jnp.maximum(variance - sensor, sensor / 4), readings.seen
    )


def tracked(
    readings: Readings, A: Float[Array, "L T n n"], drift: Float[Array, "L T n"], noise: Noise
) -> tuple[Track, Scores]:
    """Filter and smooth the moves x' − y' = A (x − y) + drift."""
    Q, R, start_mean, start_variance, seen = noise
    moved, identity = before_each(readings.moved), jnp.eye(len(R), dtype=R.dtype)
    W = jnp.where(moved[..., None], Q, start_variance)[..., None] * identity
    V = jnp.broadcast_to(R * identity, W.shape)
    chain = Chain(select(moved, before_each(A), 0), W, None, V, seen)
    drift = select(moved, before_each(drift), select(readings.starts, start_mean - readings.y, 0))

    def run(chain: Chain, drift: Array) -> tuple[Any, ...]:
        gains = recursions.gains(chain)
        estimates, errors = recursions.filtered(chain, gains.G, drift, jnp.zeros_like(drift))
        _, D, of_move = recursions.score_covariances(chain, gains)
        return gains, estimates, errors, *recursions.scores(chain, gains, errors), D, of_move

    gains, estimates, errors, r, u, D, of_move = _each(run, chain, drift)
    count = moved.sum().clip(1)
    G, precision, information = (
        select(moved, a, 0).sum((0, 1)) / count for a in (gains.G, gains.precision, of_move)
    )
    # A Q that the sensor hides comes out too small as often as not, so it gains its standard error.
    # The scores behind it stay correlated for about 1 / G steps.
    doubt = jnp.sqrt(2 * diagonal(G).clip(0, 1) / count) * reciprocal_or_zero(diagonal(information))
    unexplained = jnp.diag(Q + doubt) - Q[:, None] * information * Q
    smoothed, innovations = estimates + matvec(gains.cov, r), jnp.where(seen, errors, 0)
    track = Track(
        chain, gains, estimates, smoothed, innovations, unexplained, Q[:, None] * precision
    )
    return track, Scores(r + u, diagonal(of_move), u, diagonal(D))


def improved(noise: Noise, readings: Readings, track: Track, scores: Scores, least: Array) -> Noise:
    """Drop the worst glitches, and take the variances a step towards their likeliest values.

    Each is multiplied by a power of the ratio between its errors' squared scores and their expected
    value. That has the likelihood's fixed point, and is far faster than EM (MacKay, 1992).
    """
    moved, starts = before_each(readings.moved), readings.starts
    of_moves = select(moved, scores.moves**2 * reciprocal_or_zero(scores.move_variances), 0)
    seen = noise.seen & ~_glitches(
        scores.readings**2 * reciprocal_or_zero(scores.reading_variances), of_moves
    )
    Q = _rescaled(noise.process, scores.moves, scores.move_variances, moved[..., None])
    R = _rescaled(noise.sensor, scores.readings, scores.reading_variances, seen)
    mean, spread = _mean_and_variance(readings.y + track.smoothed, starts)
    known = noise.start_variance * _mean_and_variance(scores.move_variances, starts)[0]
    spread += noise.start_variance * (1 - known).clip(0)
    return Noise(jnp.maximum(Q, least), jnp.maximum(R, least), mean, spread + least, seen)


def _rescaled(variance: Array, scores: Array, expected: Array, counted: Array) -> Array:
    counted = jnp.broadcast_to(counted, scores.shape)
    found, expected = (jnp.where(counted, a, 0).sum((0, 1)) for a in (scores**2, expected))
    # The ratio is proportional to 1 / variance where this noise is all that shows, and to about the
    # root of that where the other noise hides it.
    share = (variance * expected / counted.sum((0, 1)).clip(1)).clip(0, 1)
    factor = jnp.where(expected > 0, found / expected, 1) ** (2 / (1 + share))
    return variance * factor.clip(1 / _GREATEST_CHANGE, _GREATEST_CHANGE)


def _glitches(of_readings: Float[Array, "L T+1 n"], of_moves: Float[Array, "L T+1 n"]) -> Array:
    """Readings whose squared standard score is large, and larger than any other explanation's.

    A glitch raises its neighbours' scores too, and so does a real jolt (de Jong and Penzer, 1998).
    """
    padded, moves = (jnp.pad(a, ((0, 0), (1, 1), (0, 0))) for a in (of_readings, of_moves))
    jolts = _JOLT_SHARE * jnp.maximum(of_moves, moves[:, 2:])
    rivals = jnp.stack([padded[:, :-2], padded[:, 2:], jolts]).max(0)
    alone = stands_alone(jnp.where(of_readings > 0, of_readings, jnp.nan), GLITCH**2)
    return (of_readings > GLITCH**2) & (of_readings >= rivals) & alone


def _mean_and_variance(values: Float[Array, "L T+1 n"], counted: Array) -> tuple[Array, Array]:
    counted = jnp.atleast_3d(counted)
    count = counted.sum((0, 1))
    mean = jnp.where(counted, values, 0).sum((0, 1)) / count.clip(1)
    return mean, jnp.where(counted, (values - mean) ** 2, 0).sum((0, 1)) / (count - 1).clip(1)


def _each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply a recursion to each row: in turn on a CPU, where that keeps it one fused call."""
    return lax.platform_dependent(
        *arguments,
        cpu=lambda *rows: lax.map(lambda row: function(*row), rows),
        default=jax.vmap(function),
    )
