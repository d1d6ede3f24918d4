"""Estimating the state of a linear-Gaussian system from noisy readings."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxpolicy.estimation.posterior import Record, Verdict, posterior
from jaxpolicy.estimation.square_root import System
from jaxpolicy.foundations.checks import (
    as_array,
    as_floats,
    cast,
    common_horizon,
    float_dtype,
    require_shape,
    require_type,
    require_variation_survives,
    shape_error,
)
from jaxpolicy.foundations.numerics.products import matmul, matvec
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian
from jaxpolicy.vocabulary.status import Info, Status, first_status


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class FilterInfo(Info):
    """How `kalman_filter` went."""

    _advice: ClassVar = {
        Status.INVALID_INPUT: (
            "the model, an action or an observed reading holds NaN or inf, a covariance is "
            "indefinite, or an unseen mode grows until it overflows. Set `observed` to false for "
            "missing readings, and if the dynamics were fitted, check that fit's info."
        ),
        Status.NOT_POSITIVE_DEFINITE: (
            "a reading's noise is lost in the rounding of the state's spread, or a reading without "
            "noise contradicts what is known exactly. Narrow start.cov, give the sensor or the "
            "dynamics more noise, or use float64."
        ),
    }


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SmootherInfo(FilterInfo):
    """How `kalman_smoother` went.

    Attributes:
        log_likelihood: log p(observed readings | actions), in nats.
        filtered: A `Gaussian[T+1]`: each state given the readings up to its own.
    """

    log_likelihood: Float[Array, ""]
    filtered: Gaussian


def kalman_filter(
    dynamics: LinearGaussian, sensor: LinearGaussian, start: Gaussian, *, horizon: int | None = None
) -> tuple[LinearGaussian, FilterInfo]:
    """The estimator for x' ~ N(A x + B u + c, W) and readings y ~ N(C x + d, V) (Kalman, 1960).

        estimate = prediction + G (y − C prediction − d),     G = P⁻ Cᵀ (C P⁻ Cᵀ + V)⁻¹

    The first prediction is `start.mean`, and each later one is the dynamics' mean at the last
    estimate and action. P⁻ is its error's covariance. Any covariance may be singular.

    Args:
        dynamics: `K[T, n, n+m]`, or `K[n, n+m]` if constant.
        sensor: `K[T+1, p, n]`, or `K[p, n]` if constant.
        start: The first state, before its reading.
        horizon: The number of readings. By default it is T + 1; T leaves out the last state's.

    Returns:
        A `LinearGaussian` from (prediction, reading) to the estimate, with `K[horizon, n, n+p]` and
        the covariance of the estimate's error as `cov`. And a `FilterInfo`.
    """
    dynamics, sensor, start = _checked(dynamics, sensor, start)
    moves, readings = _steps(dynamics), _steps(sensor)
    if moves is not None and moves not in (horizon, readings):
        moves += 1
    horizon = common_horizon(horizon=horizon, sensor=readings, **{"dynamics, plus one": moves})
    return _filter(dynamics, sensor, start, horizon)


def kalman_smoother(
    dynamics: LinearGaussian,
    sensor: LinearGaussian,
    start: Gaussian,
    readings: ArrayLike,
    actions: ArrayLike | None = None,
    observed: ArrayLike | None = None,
) -> tuple[Gaussian, SmootherInfo]:
    """p(xₜ | all the readings), for the model of `kalman_filter` (Rauch, Tung and Striebel, 1965).

        meanₜ = estimateₜ + Pₜ Aᵀ P⁻ₜ₊₁⁻¹ (meanₜ₊₁ − predictionₜ₊₁)

    It is computed on roots of the covariances, and any of those may be singular.

    Args:
        readings: `[T+1, p]`. For several rollouts, use `vmap`.
        actions: `[T, m]`, or `None` for dynamics with `K[..., n, n]`.
        observed: `[T+1, p]` or `[T+1]`, true where there is a reading. The rest may hold NaN.

    Returns:
        A `Gaussian` with `mean[T+1, n]`, and a `SmootherInfo` with the log-likelihood.
    """
    dynamics, sensor, start = _checked(dynamics, sensor, start)
    (y,), (p, n) = as_floats(readings), sensor.K.shape[-2:]
    if y.ndim != 2 or y.shape[1] != p or len(y) == 0:
        mend = "For a single sensor, use readings[:, None]; for several rollouts, vmap."
        raise shape_error("readings", y.shape, f"(T+1, {p})", mend)
    shape = len(y) - 1, dynamics.K.shape[-1] - n
    u = jnp.zeros((len(y) - 1, 0), y.dtype) if actions is None else as_floats(actions)[0]
    require_shape("actions", u, shape, "There is one action between each two readings.")
    for name, model, steps in (("dynamics", dynamics, len(u)), ("sensor", sensor, len(y))):
        if _steps(model) not in (None, steps):
            mend = f"`readings` has shape {y.shape}."
            raise shape_error(f"{name}.K", model.K.shape, str((steps, *model.K.shape[1:])), mend)
    seen = None if observed is None else as_array(observed) != 0
    if seen is not None and seen.shape != y.shape[:1]:
        require_shape("observed", seen, y.shape, "It has one entry per reading, or per step.")
    require_variation_survives("readings", readings, float_dtype(y, start.mean), 0)
    return _smoother(dynamics, sensor, start, y, u, seen)


def _checked(
    dynamics: Any, sensor: Any, start: Any
) -> tuple[LinearGaussian, LinearGaussian, Gaussian]:
    require_type("dynamics", dynamics, LinearGaussian)
    require_type("sensor", sensor, LinearGaussian)
    require_type("start", start, Gaussian)
    dynamics, sensor = dynamics.checked("dynamics"), sensor.checked("sensor")
    start, n = start.checked("start"), dynamics.K.shape[-2]
    sizes = f"The dynamics have n = {n}. For a batch of problems, use vmap."
    if dynamics.K.ndim > 3 or dynamics.K.shape[-1] < n:
        raise shape_error("dynamics.K", dynamics.K.shape, "(T, n, n + m)", sizes)
    require_shape("sensor.K", sensor.K, (*sensor.K.shape[:-1][-2:], n), sizes)
    require_shape("start.mean", start.mean, (n,), sizes)
    return dynamics, sensor, start


def _steps(model: LinearGaussian) -> int | None:
    return len(model.K) if model.K.ndim == 3 else None


def _in_one_dtype(*parts: Any) -> Any:
    dtype = float_dtype(*jax.tree.leaves(parts))
    return jax.tree.map(lambda leaf: cast(leaf, dtype), parts)


def _system(
    dynamics: LinearGaussian,
    sensor: LinearGaussian,
    start: Gaussian,
    seen: Array | None,
    horizon: int,
) -> System:
    (p, n), moves = sensor.K.shape[-2:], max(horizon - 1, 1)
    A, W = (a.reshape(-1, n, n)[:moves] for a in (dynamics.K[..., :n], dynamics.cov))
    seen = jnp.ones((1, p), bool) if seen is None else seen
    return System(A, W, sensor.K.reshape(-1, p, n), sensor.cov.reshape(-1, p, p), seen, start.cov)


def _status(verdict: Verdict) -> Array:
    return first_status(
        (~verdict.valid, Status.INVALID_INPUT), (~verdict.accurate, Status.NOT_POSITIVE_DEFINITE)
    )


@partial(jax.jit, static_argnames="horizon")
def _filter(
    dynamics: LinearGaussian, sensor: LinearGaussian, start: Gaussian, horizon: int
) -> tuple[LinearGaussian, FilterInfo]:
    dynamics, sensor, start = _in_one_dtype(dynamics, sensor, start)
    found, verdict = posterior(_system(dynamics, sensor, start, None, horizon), None, horizon)
    kept = jnp.eye(len(start.mean), dtype=found.G.dtype) - matmul(found.G, sensor.K)
    K, k = jnp.concatenate([kept, found.G], axis=-1), -matvec(found.G, sensor.k)
    valid = verdict.valid & all_finite((dynamics, sensor.k, start.mean))
    info = FilterInfo(_status(verdict._replace(valid=valid)))
    return select(info.ok, LinearGaussian(K, k, found.filtered_cov), jnp.nan), info


@jax.jit
def _smoother(
    dynamics: LinearGaussian,
    sensor: LinearGaussian,
    start: Gaussian,
    y: Array,
    u: Array,
    seen: Array | None,
) -> tuple[Gaussian, SmootherInfo]:
    dynamics, sensor, start, y, u = _in_one_dtype(dynamics, sensor, start, y, u)
    drift = matvec(dynamics.K[..., len(start.mean) :], u) + dynamics.k
    y = y - sensor.k
    if seen is not None:
        seen = jnp.broadcast_to(seen.reshape(len(y), -1), y.shape)
        y = jnp.where(seen, y, 0)
    record = Record(jnp.concatenate([start.mean[None], drift]), y)
    found, verdict = posterior(_system(dynamics, sensor, start, seen, len(y)), record, len(y))
    status = _status(verdict)
    found: Any = select(status == int(Status.OK), found, jnp.nan)
    filtered = Gaussian(found.filtered_mean, found.filtered_cov)
    return Gaussian(found.smoothed_mean, found.smoothed_cov), SmootherInfo(
        status, found.log_likelihood, filtered
    )
