"""The sizes of the states and the actions, and the pairs of coordinates that lie on a circle."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxpolicy.fitting.smooth.model import embedded
from jaxpolicy.fitting.smooth.readings import flat
from jaxpolicy.fitting.smooth.summaries import centred, mean, standardised
from jaxpolicy.foundations.numerics.products import diagonal, gram
from jaxpolicy.learning.memory import Batch

# a² + b² − 1 has at most this share of the variance of a² and b² for a cosine and its sine. More
# allows for a noisier sensor, but finds circles by chance.
_OFF_CIRCLE = 0.05


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Coordinates:
    """Where the remembered states lie, and how far an action may sensibly go."""

    shift: Float[Array, " k"]  # of the state, with each angle as its sine and cosine
    scale: Float[Array, " k"]
    inverse_spread: Float[Array, " n"]  # of the state as it is
    action_size: Float[Array, " m"]
    partner: Int[Array, " n"]
    on_circle: Bool[Array, " n"]
    angles: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, rollouts: Batch, action_size: Array, angles: tuple[int, ...]) -> "Coordinates":
        """Measure the rollouts."""
        x, mask = rollouts.states[:, 1:], rollouts.mask
        _, shift, scale = standardised(flat(embedded(x, angles)), mask.ravel())
        cov = gram(flat(centred(x * x, mask)).T) / mask.sum().clip(1)
        squares, both = mean(x * x, mask), diagonal(cov)[:, None] + diagonal(cov)
        miss = both + 2 * cov + (squares[:, None] + squares - 1) ** 2
        miss = jnp.where((both > 0) & ~jnp.eye(len(cov), dtype=bool), miss / both, jnp.inf)
        partner = miss.argmin(1)
        paired = (miss.min(1) < _OFF_CIRCLE) & (partner[partner] == jnp.arange(len(cov)))
        own = standardised(flat(x), mask.ravel())[2]
        return cls(shift, scale, own, action_size, partner, paired, angles)

    def state(self, x: Array) -> Float[Array, "... k"]:
        """In units of its spread."""
        return (embedded(self.projected(x), self.angles) - self.shift) * self.scale

    def action(self, u: Array) -> Float[Array, "... m"]:
        """In units of its size."""
        return u / self.action_size

    def squares(self, x: Array) -> Float[Array, "... 2*k"]:
        """The features of a quadratic without cross terms."""
        z = self.state(x)
        return jnp.concatenate([z, 0.3 * z * z], axis=-1)

    def projected(self, x: Array) -> Array:
        """The nearest state with each pair on its circle."""
        radii = jnp.where(self.on_circle, x * x + x[..., self.partner] ** 2, 1)
        return x * lax.rsqrt(radii + jnp.finfo(x.dtype).tiny ** 0.25 * self.on_circle)
