"""A formula for costs that were only measured."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxpolicy.fitting.smooth.readings import flat
from jaxpolicy.fitting.smooth.regression import spread_points
from jaxpolicy.fitting.smooth.summaries import standardised
from jaxpolicy.foundations.numerics.products import epsilon, fenced_sum, gram, matmul
from jaxpolicy.foundations.transforms.lanes import select
from jaxpolicy.learning.memory import Batch
from jaxpolicy.learning.models.coordinates import Coordinates

# The bumps that follow what a quadratic cannot.
_CENTRES = 48
# Up to this many states and actions, the quadratic has cross terms. Beyond, it would need more
# data than the first updates have.
_CROSSED = 14
_RIDGES = 30
# In a final cost, a step's cost has this many times the prior weight of any other feature.
_LIKE_A_STEP = 10


class FittedCost(NamedTuple):
    """cₜ = g(xₜ, uₜ) + h(xₜ₊₁), and one more term in x_T at the last step.

    A simulator's reward often looks at the next state, which is why there is an h. Here it is
    charged to the step that starts from that state.
    """

    coordinates: Coordinates
    centres: Float[Array, "P k"]
    of_step: Float[Array, " F"]
    of_next: Float[Array, " G"]
    per_unit: Float[Array, ""]  # 1 / the costs' standard deviation
    constant: Float[Array, ""]
    of_last: Float[Array, " G+1"]
    last_constant: Float[Array, ""]

    def stage(self, x: Array, u: Array, t: Array) -> Array:
        """The cost of one step."""
        return self.constant + self._now(x, u) + (t > 0) * self._arrival(x)

    def final(self, x: Array) -> Array:
        """The cost of the last state."""
        return self.last_constant + self._arrival(x) + fenced_sum(self._last(x) * self.of_last)

    def _now(self, x: Array, u: Array) -> Array:
        return fenced_sum(_features(self.coordinates, self.centres, x, u) * self.of_step)

    def _arrival(self, x: Array) -> Array:
        return fenced_sum(self.coordinates.squares(x) * self.of_next)

    def _last(self, x: Array) -> Float[Array, "... G+1"]:
        """A rollout shows its final cost only once, but that is often a multiple of a step's."""
        still = jnp.zeros((*x.shape[:-1], len(self.coordinates.action_size)), x.dtype)
        usual = _LIKE_A_STEP * self.per_unit * (self._now(x, still) + self._arrival(x))
        return jnp.concatenate([self.coordinates.squares(x), usual[..., None]], axis=-1)


def fit_cost(rollouts: Batch, coordinates: Coordinates) -> FittedCost:
    """Regress the measured costs. The last step of a rollout may hold a bonus or a penalty."""
    states, actions, mask, costs, _ = rollouts
    centres = coordinates.state(flat(states[:, :-1])[spread_points(mask.ravel(), _CENTRES)])
    now = _features(coordinates, centres, states[:, :-1], actions)
    features = jnp.concatenate([now, coordinates.squares(states[:, 1:])], axis=-1)
    usual = rollouts.ordinary.ravel()
    weights, constant = _by_evidence(flat(features), costs.ravel(), usual)
    per_unit = standardised(costs.reshape(-1, 1), usual)[2][0]
    of_step, of_next = jnp.split(weights, [now.shape[-1]])
    cost = FittedCost(coordinates, centres, of_step, of_next, per_unit, constant, of_next, constant)
    extra = costs[:, -1] - constant - fenced_sum(features[:, -1] * weights)
    of_last, last_constant = _by_evidence(cost._last(states[:, -1]), extra, mask[:, -1])
    return cost._replace(of_last=of_last, last_constant=last_constant)


def _features(coordinates: Coordinates, centres: Array, x: Array, u: Array) -> Array:
    z = coordinates.state(x)
    both = jnp.concatenate([z, coordinates.action(u)], axis=-1)
    d = both.shape[-1]
    rows, columns = np.triu_indices(d) if d <= _CROSSED else np.diag_indices(d)
    products = both * both if d > _CROSSED else both[..., rows] * both[..., columns]
    distances = (
        fenced_sum(z * z)[..., None]
        + fenced_sum(centres**2)
        - 2 * jnp.matmul(z, centres.T, precision="highest")
    )
    return jnp.concatenate([both, 0.3 * products, jnp.exp(-distances / z.shape[-1])], axis=-1)


def _by_evidence(
    features: Float[Array, "N F"], targets: Float[Array, " N"], mask: Bool[Array, " N"]
) -> tuple[Float[Array, " F"], Float[Array, ""]]:
    """A ridge fit and its constant, at the ridge of greatest marginal likelihood (MacKay, 1992)."""
    count = mask.sum().clip(1).astype(features.dtype)
    y, level, per_unit = standardised(targets[:, None], mask)
    centre = select(mask, features, 0).sum(0) / count
    X = select(mask, features - centre, 0)
    values, vectors = jnp.linalg.eigh(gram(X.T))
    values = values.clip(0)[:, None]
    ridges = values.max().clip(1) * jnp.geomspace(8 * epsilon(X), 1e3, _RIDGES, dtype=X.dtype)
    fits = matmul(vectors, matmul(vectors.T, matmul(X.T, y)) / (values + ridges))
    misfit = ((y - matmul(X, fits)) ** 2).sum(0) + ridges * (fits**2).sum(0)
    best = jnp.argmin(
        (count - 1) * jnp.log(misfit + epsilon(X) ** 2) + jnp.log1p(values / ridges).sum(0)
    )
    weights = jnp.where(per_unit > 0, fits[:, best] / per_unit, 0)
    return weights, level[0] - fenced_sum(centre * weights)
