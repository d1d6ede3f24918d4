"""The summary of a set of samples that every fit can start from."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxpolicy.fitting.linear.roots import as_triangular, joint_root, root_of
from jaxpolicy.fitting.linear.rounding import merged_tails, rounding_spread
from jaxpolicy.foundations.checks import as_floats, cast, common_leading_shape, require_trailing
from jaxpolicy.foundations.numerics.factorisations import psd_root
from jaxpolicy.foundations.numerics.products import epsilon, outer, root_sum_square, symmetrize
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.vocabulary.gaussian import Gaussian, LinearGaussian
from jaxpolicy.vocabulary.status import describe

# What each merge rounds the root by, in epsilons, with a margin. Less lets a long chain of merges
# pass for rank; more drops narrow directions from one sooner.
_MERGE_ROUNDING = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The count, mean and covariance of z = (x, u), with d = n + m and any leading axes.

    Make one with `moments`, `from_gaussian` or `from_policy`. A prior is a `Moments` of imagined
    samples.

    Attributes:
        count: Σw. It is NaN if the samples were invalid.
        rows: How many samples have a positive weight; infinite for a distribution.
        origin: With `offset`, the mean in two parts, so that many merges do not blur it.
        offset: The mean less `origin`.
        cov: Σ w (z − mean)(z − mean)ᵀ / Σw. Fits take their derivatives from it.
        root: Lower triangular, with L Lᵀ = cov. Fits take their values from it: it holds twice the
            digits.
        rounding: How much of each state's spread rounding can explain.
        tails: The share of the count that is left without the 0, 1, … n + 1 heaviest rows. It
            tells a fit how many rows are not lost beside the others.
        state_dim: n.
    """

    count: Float[Array, "..."]
    rows: Float[Array, "..."]
    origin: Float[Array, "... d"]
    offset: Float[Array, "... d"]
    cov: Float[Array, "... d d"]
    root: Float[Array, "... d d"]
    rounding: Float[Array, "... n"]
    tails: Float[Array, "... n+2"]
    state_dim: int = field(metadata={"static": True})

    @property
    def mean(self) -> Float[Array, "... d"]:
        """The weighted mean of (x, u)."""
        return self.origin + self.offset

    @classmethod
    def from_gaussian(
        cls, mean: ArrayLike, cov: ArrayLike, count: ArrayLike, state_dim: int
    ) -> "Moments":
        """`count` imagined samples of (x, u) ~ N(mean[n+m], cov[n+m, n+m]); n is `state_dim`."""
        joint = Gaussian(*as_floats(mean, cov)).checked("prior")
        if not 0 < state_dim < joint.mean.shape[-1]:
            raise ValueError(
                f"`state_dim` is {state_dim} but `mean` has shape {joint.mean.shape}. "
                "Pass the mean of (x, u) together, and the size of x alone."
            )
        return _imagined(joint, None, state_dim).with_count(count)

    @classmethod
    def from_policy(cls, policy: LinearGaussian, states: Gaussian, count: ArrayLike) -> "Moments":
        """`count` imagined samples of x ~ `states` and u ~ N(K x + k, cov)."""
        policy, states = policy.checked(), states.checked("states")
        n = policy.K.shape[-1]
        require_trailing("states.mean", states.mean, (n,), "It describes the policy's input.")
        common_leading_shape("Time comes first.", K=(policy.K, 2), states=(states.mean, 1))
        return _imagined_from_policy(policy, states).with_count(count)

    def with_count(self, count: ArrayLike) -> "Moments":
        """The same mean and spread, weighing as much as `count` samples.

        To forget old data, use `summary.with_count(0.99 * summary.count)`.
        """
        count = cast(count, self.cov.dtype)
        common_leading_shape("Pass one count, or one each.", count=(count, 0), cov=(self.cov, 2))
        return _with_count(self, count)

    def merge(self, other: "Moments") -> "Moments":
        """The summary of both sets of samples together. A count of 0 is the identity.

        With s the other's share of the count and g the gap between the means, the covariance is
        (1 − s) cov + s other.cov + s (1 − s) g gᵀ (Chan, Golub and LeVeque, 1979).
        """
        require_same_sizes("other", other, self.state_dim, self.cov.shape[-1] - self.state_dim)
        common_leading_shape("Merge like with like.", self=(self.cov, 2), other=(other.cov, 2))
        return _merge(self, other)

    def expanded(self, batch: tuple[int, ...], dtype: Any) -> "Moments":
        """With these leading axes and this dtype on every field."""
        axes = self.count.ndim
        return jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf.astype(dtype), (*batch, *leaf.shape[axes:])), self
        )

    def __getitem__(self, index: Any) -> "Moments":
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], self)

    # JAX clamps indices, so Python's fallback of counting up until an IndexError would never end.
    __iter__ = None

    def __repr__(self) -> str:
        count, origin, cov = map(describe, (self.count, self.origin, self.cov))
        return f"Moments(count={count}, mean={origin}, cov={cov}, state_dim={self.state_dim})"


def require_same_sizes(name: str, summary: Moments, n: int, m: int) -> None:
    """Raise unless the summary describes n states and m actions."""
    if not isinstance(summary, Moments):
        raise TypeError(
            f"`{name}` must be a Moments, not a {type(summary).__name__}. Make one with "
            "`moments`, `Moments.from_gaussian` or `Moments.from_policy`."
        )
    found = (summary.state_dim, summary.cov.shape[-1] - summary.state_dim)
    if found != (n, m):
        raise ValueError(
            f"`{name}` describes x and u of sizes {found} but needs {(n, m)}. "
            "For dynamics, x is the concatenation of state and action."
        )


@partial(jax.jit, static_argnames="axis_name")
def merge_across(summary: Moments, axis_name: Hashable) -> Moments:
    """Merge the summaries held along a named axis, giving every member the same result."""
    mine = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    # Unlike all_gather, a sum tells shard_map's checks that the result is the same everywhere.
    stacked = lax.psum(select(mine, jax.tree.map(lambda leaf: leaf[None], summary), 0), axis_name)
    return lax.scan(lambda so_far, one: (_merge(so_far, one), None), stacked[0], stacked[1:])[0]


def rescaled(summary: Moments, factors: Float[Array, " d"]) -> Moments:
    """The summary of the same samples with each coordinate times its factor."""
    return replace(
        summary,
        origin=summary.origin * factors,
        offset=summary.offset * factors,
        cov=summary.cov * factors[:, None] * factors,
        root=summary.root * factors[:, None],
        rounding=summary.rounding * factors[: summary.state_dim],
    )


def without_absent_values(summary: Moments) -> Moments:
    """Replace the NaN that a summary of count 0 may hold, so that 0 × NaN cannot spread."""
    cleaned = jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), summary)
    absent = summary.count == 0
    return replace(select(absent, cleaned, summary), rows=jnp.where(absent, 0, summary.rows))


@jax.jit
def _merge(a: Moments, b: Moments) -> Moments:
    batch, dtype = jnp.broadcast_shapes(a.count.shape, b.count.shape), jnp.result_type(a.cov, b.cov)
    a, b = (without_absent_values(part).expanded(batch, dtype) for part in (a, b))
    a, b = select(a.count >= b.count, (a, b), (b, a))
    count = a.count + b.count
    share = (b.count / jnp.where(count == 0, 1, count))[..., None]
    gap = (b.origin - a.origin) + (b.offset - a.offset)
    mean = two_parts(a.origin, a.offset + share * gap)
    share = share[..., None]
    cov = (1 - share) * (a.cov + share * outer(gap, gap)) + share * b.cov
    parts = [(a.root, 1 - share), (b.root, share), (gap[..., None], share * (1 - share))]
    root, *columns = (part * jnp.sqrt(lax.stop_gradient(weight)) for part, weight in parts)
    root = root_of(jnp.concatenate(columns, axis=-1), root)
    rounding, tails = _merged_rounding(*lax.stop_gradient((a, b, share[..., 0], root)))
    return Moments(count, a.rows + b.rows, *mean, cov, root, rounding, tails, a.state_dim)


def _merged_rounding(a: Moments, b: Moments, share: Array, root: Array) -> tuple[Array, Array]:
    """The rounding and the tails of a merge in which b has this share, `[..., 1]`."""
    # The gap between the two means brings the rounding of the heaviest row behind each.
    exposed = (share * (1 - share))[..., 0] * (2 - a.tails[..., 1] - b.tails[..., 1])
    of_gap = rounding_spread(0.0, a.origin[..., : a.state_dim], 0 * a.rounding, exposed)
    own = jnp.hypot(a.rounding * jnp.sqrt(1 - share), b.rounding * jnp.sqrt(share))
    of_merge = _MERGE_ROUNDING * epsilon(root) * root_sum_square(root[..., : a.state_dim, :])
    added = jnp.maximum(of_gap, (share > 0) * of_merge)
    return jnp.hypot(own, added), merged_tails((1 - share) * a.tails, share * b.tails)


@jax.jit
def _with_count(summary: Moments, count: Array) -> Moments:
    batch = jnp.broadcast_shapes(summary.count.shape, count.shape)
    summary = summary.expanded(batch, count.dtype)
    count = jnp.where((count >= 0) & (count < jnp.inf), count, jnp.nan)
    return replace(summary, count=jnp.where(summary.rows > 0, count, summary.count))


@partial(jax.jit, static_argnames="state_dim")
def _imagined(joint: Gaussian, given: Array | None, state_dim: int) -> Moments:
    cov = symmetrize(joint.cov)
    root = as_triangular(psd_root(lax.stop_gradient(cov)) if given is None else given)
    one = jnp.ones_like(joint.mean[..., 0])
    rows, zeros = jnp.inf * lax.stop_gradient(one), jnp.zeros_like(joint.mean)
    # Factoring x and u together leaks the rounding of `cov` into the directions that x lacks.
    leak = 2 * epsilon(cov) ** 0.5 if given is None else 0
    rounding = leak * root_sum_square(root[..., :state_dim, :])
    tails = jnp.ones_like(one, shape=(*one.shape, state_dim + 2))
    return Moments(one, rows, joint.mean, zeros, cov, root, rounding, tails, state_dim)


@jax.jit
def _imagined_from_policy(policy: LinearGaussian, states: Gaussian) -> Moments:
    return _imagined(policy.joint(states), joint_root(policy, states), policy.K.shape[-1])


def two_parts(origin: Array, offset: Array) -> tuple[Array, Array]:
    """origin + offset, as the nearest float and what rounding to it leaves over."""
    nearest = lax.stop_gradient(origin + offset)
    return nearest, offset - (nearest - origin)
