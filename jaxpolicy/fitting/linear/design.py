"""A batch of problems as weighted rows, and what every way of solving them shares."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxpolicy.fitting.linear.moments import without_absent_values
from jaxpolicy.fitting.linear.problem import Problem, Solution
from jaxpolicy.fitting.linear.rounding import blur, exposed_share, rounding_spread
from jaxpolicy.fitting.linear.samples import heaviest, weighted_rows
from jaxpolicy.foundations.numerics.products import (
    computed_once,
    gram,
    matvec,
    representable,
    short_sum,
    symmetrize,
)
from jaxpolicy.foundations.transforms.lanes import lane_count, select


class Design:
    """R rows for each problem, measured from `origin` and multiplied by `roots`.

    Attributes:
        x: `[lanes, R, n]`. The last row is the prior's mean, if there is one.
        u: `[lanes, R, m]`.
        roots: `[lanes, R]`, the square roots of the weights, or `None` if all are 1.
        root: `[lanes or 1, d, d]`, the prior's. Times its mean's root, it gives the rows of spread.
        total: `[lanes]`, the sum of the weights.
    """

    def __init__(self, problem: Problem, intercept: bool, with_inverse: bool) -> None:
        self.intercept, self.with_inverse, self.root = intercept, with_inverse, None
        if problem.prior is not None:
            prior = without_absent_values(problem.prior)
            # The root is taken before the broadcast, so that a shared one is worked on only once.
            problem, self.root = problem._replace(prior=prior), prior.root
        lanes = lane_count(problem)
        self.problem = jax.tree.map(lambda a: jnp.broadcast_to(a, (lanes, *a.shape[1:])), problem)
        samples, prior, ridge = self.problem
        # Weights are taken relative to the greatest, so that their scale cannot overflow a sum.
        anchors = [] if samples is None else [heaviest(samples)]
        anchors += [] if prior is None else [(prior.origin, prior.count)]
        origin, unit = select(anchors[0][1] >= anchors[-1][1], anchors[0], anchors[-1])
        self.origin = origin if intercept else jnp.zeros_like(origin)
        self.ridge = None if ridge is None else ridge / unit

        groups = []
        if samples is not None:
            unweighted = samples.weights is None and prior is None
            groups.append(weighted_rows(samples, self.origin, None if unweighted else unit))
        if prior is not None:
            root = jnp.sqrt(prior.count / unit)[:, None]
            mean = ((prior.origin - self.origin) + prior.offset) * root
            groups.append((*jnp.split(mean[:, None], [prior.state_dim], axis=-1), root))
        self.x, self.u, self.roots = _stacked(*groups)
        count = jnp.full_like(unit, self.x.shape[1])
        self.total = count if self.roots is None else short_sum(self.roots**2)

    def all_rows(self) -> tuple[Array, Array, Array | None]:
        """x, u and the roots, with the prior's rows of spread, which hold no share of the mean."""
        rows = self.x, self.u, self.roots
        if self.root is None:
            return rows
        x, u = jnp.split(self.root.mT * self.roots[:, -1:, None], [self.x.shape[-1]], axis=-1)
        return _stacked(rows, (x, u, jnp.zeros_like(self.origin)))

    def offset(self, sums: Float[Array, "lanes d"]) -> Float[Array, "lanes d"]:
        """The point that the fit passes through, less `origin`, given Σ root · row."""
        return sums / self.total[:, None] if self.intercept else jnp.zeros_like(sums)

    def rounding(self, sums: Array, spread: Float[Array, "lanes n"]) -> Float[Array, "lanes n"]:
        """How much of each state's spread the rounding of the samples can explain."""
        samples, prior, _ = self.problem
        own = imagined = 0
        if samples is not None:
            centre = (self.origin + self.offset(sums))[:, : spread.shape[1]]
            largest, rest = samples.heaviest_and_rest
            exposed = exposed_share(largest, rest, 0 if prior is None else prior.count)
            own = rounding_spread(samples.resolution, centre, spread, exposed)
        if prior is not None:
            imagined = prior.rounding * jnp.sqrt(prior.count / self.problem.total_weight)[:, None]
        return jnp.maximum(own, imagined)

    def span(
        self, sums: Array, squares: Array, pivots: Array, inverse: Array
    ) -> tuple[Array, Array, Array]:
        """The rank and the blur if each coordinate that varies adds a direction, and if it does.

        Args:
            squares: `[lanes, d]`, the diagonal of the scatter of (x, u).
            pivots: `[lanes, n]`, those of Sxx.
            inverse: `[lanes, n]`, the diagonal of Sxx⁻¹.
        """
        n = pivots.shape[-1]
        # A square can vanish where the numbers did not. Their sum, or a prior, still shows them.
        constant = (squares == 0) & (sums == 0)
        if self.root is not None:
            constant &= (short_sum(jnp.abs(self.root)) == 0) | (self.roots[:, -1:] == 0)
        spread = jnp.sqrt(jnp.maximum(squares[:, :n], 0) / self.total[:, None])
        given = self.rounding(sums, spread)
        # This trace bounds the share of any direction's variance that rounding could explain.
        explained = jnp.where(constant[:, :n] | (pivots > 0), inverse * given**2, jnp.inf)
        clear = (constant | representable(squares)).all(-1)
        clear &= short_sum(explained) * self.total < 1
        return jnp.sum(~constant[:, :n], axis=-1, dtype=jnp.int32), blur(given, spread), clear

    def solution(
        self,
        sums: Array,
        K: Array,
        scatter: Array,
        rank: Array,
        blur: Array,
        whitener: Array | None,
        null: Array | None = None,
    ) -> Solution:
        """Complete a gain, given its residual scatter and W with WᵀW = Sxx⁻¹."""
        n, total, offset = K.shape[-1], self.total[:, None, None], self.offset(sums)
        k = self.origin[:, n:] - matvec(K, self.origin[:, :n])
        k += offset[:, n:] - matvec(K, offset[:, :n])
        # Anything invalid, from a NaN sample to a negative weight, has made a sum NaN or infinite.
        valid = jnp.isfinite(short_sum(sums)) & (self.total > 0)
        if self.ridge is not None:
            valid &= (self.ridge >= 0) & (self.ridge < jnp.inf)
        k, valid = computed_once(k), computed_once(valid)
        inverses = None, None
        if self.with_inverse:
            assert whitener is not None
            inverse = gram(whitener.mT) * total
            inverses = inverse, jnp.zeros_like(inverse) if null is None else null * total
        solution = Solution(K, k, symmetrize(scatter) / total, rank, blur, valid, *inverses)
        return select(valid, solution, jax.tree.map(jnp.zeros_like, solution))


def _stacked(*groups: tuple) -> tuple:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *groups)
