"""From samples to their `Moments`, a cache's worth of problems at a time."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpolicy.fitting.linear.moments import Moments, merge_across, two_parts
from jaxpolicy.fitting.linear.roots import root_of
from jaxpolicy.fitting.linear.rounding import exposed_share, rounding_spread, weight_tails
from jaxpolicy.fitting.linear.samples import (
    Samples,
    about_mean,
    checked_samples,
    heaviest,
    weighted_rows,
)
from jaxpolicy.foundations.numerics.products import gram, root_sum_square
from jaxpolicy.foundations.transforms.lanes import lane_count, select
from jaxpolicy.foundations.transforms.primitive import BatchedPrimitive
from jaxpolicy.foundations.transforms.windows import cache_width, map_windows

# A summary is made through this many copies of its samples, which a window must hold too.
_COPIES = 4


def moments(
    x: ArrayLike, u: ArrayLike, weights: ArrayLike | None = None, *, axis_name: Hashable = None
) -> Moments:
    """Summarise `x[..., M, n]` and `u[..., M, m]` by their count Σw, mean and covariance.

    Args:
        weights: `[..., M]`, the number of times that each row counts. A row of weight 0 is absent.
        axis_name: The `shard_map` or `vmap` axis that the samples are split over, if any. Only
            summaries cross it.
    """
    summary = summarize(checked_samples(x, u, weights))
    return summary if axis_name is None else merge_across(summary, axis_name)


@jax.jit
def summarize(samples: Samples) -> Moments:
    """`moments` of checked samples."""
    return _in_windows(samples.expanded(samples.batch_shape), len(samples.batch_shape))


@jax.jit
def _summarize(samples: Samples) -> Moments:
    origin, largest = heaviest(samples)
    unit = jnp.where(largest > 0, largest, 1)
    x, u, roots = weighted_rows(samples, origin, None if samples.weights is None else unit)
    count = samples.total_weight
    total = jnp.where(count == 0, 1, count) / unit
    columns, offset = about_mean(jnp.concatenate([x.mT, u.mT], axis=-2), roots, total)
    scatter = gram(columns)
    cov = scatter / total[..., None, None]
    root = root_of(columns, scatter=scatter) * lax.stop_gradient(lax.rsqrt(total))[..., None, None]
    count = jnp.where(jnp.isfinite(offset).all(-1), count, jnp.nan)
    (origin, offset), n = two_parts(origin, offset), samples.x.shape[-1]
    spread, tails = root_sum_square(root[..., :n, :]), weight_tails(samples, n + 2)
    exposed = exposed_share(1 - tails[..., 1], tails[..., 1])
    rounding = rounding_spread(samples.resolution, origin[..., :n], spread, exposed)
    return Moments(count, samples.rows, origin, offset, cov, root, rounding, tails, n)


def _summarize_lanes(samples: Samples, on_cpu: bool) -> Moments:
    width = cache_width((samples,) * _COPIES, on_cpu)
    fits = width == lane_count(samples)
    return _summarize(samples) if fits else map_windows(_summarize, samples, width)


def _summary_jvp(samples: Samples, tangents: Samples, _axes: int) -> tuple[Moments, Moments]:
    summary, linear = jax.linearize(_summarize, samples)
    # A failed problem must not send NaN back to anything that it shares with the others.
    return summary, linear(select(jnp.isfinite(summary.count), tangents, 0))


_in_windows = BatchedPrimitive(
    "jaxpolicy_moments", _summarize_lanes, _summarize.eval_shape, _summary_jvp
)
