"""Two small neural networks as a learner's model, for dynamics with contacts.

A Gaussian process has one length scale per input, so a contact blurs it everywhere. A network
bends only where it must, and two that are trained apart disagree where there is no data (Chua and
others, 2018). Each fit goes on from the last.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float

from jaxpolicy.fitting.smooth.hidden import Hidden
from jaxpolicy.fitting.smooth.model import embedded
from jaxpolicy.fitting.smooth.readings import flat, wrapped
from jaxpolicy.fitting.smooth.summaries import mean, standardised
from jaxpolicy.foundations.numerics.products import gram, matmul, reciprocal_or_zero
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.learning.memory import Batch, Memory
from jaxpolicy.learning.models.protocol import Fitted, Model, tails, typical

_MEMBERS, _WIDTH = 2, 96
# Each fit takes this many steps of AdamW, on this many runs each.
_STEPS, _BATCH, _RATE, _DECAY = 1500, 32, 5e-3, 0.02
# The steps in a run. Errors too small to show in one step add up, as to a drift that plans exploit.
_RUN = 4
# A rollout is drawn this much less often for each update of its age.
_RECENCY = 0.85
# Errors above this share of a typical change count linearly, so that impacts do not rule the fit.
_CORNER = 0.1
# One run of this many steps in this many is not trained on, and measures the error.
_SEGMENT, _FOLDS = 8, 12
# Its mean error at each step of the base recurs. Of the errors' variance, this share is fresh.
_FRESH = 0.25
# A network extrapolates badly.
_REACH = 0.5


class Weights(NamedTuple):
    """Each member's layers, from standardised inputs to standardised changes."""

    first: tuple[Float[Array, "E d H"], Float[Array, "E H"]]
    second: tuple[Float[Array, "E H H"], Float[Array, "E H"]]
    last: tuple[Float[Array, "E H n"], Float[Array, "E n"]]
    trend: Float[Array, "E d n"]


class Networks(NamedTuple):
    """The weights, with the scalings that they were trained under."""

    weights: Weights
    shift: Float[Array, " d"]
    scale: Float[Array, " d"]
    offset: Float[Array, " n"]
    unit: Float[Array, " n"]
    fits: Array


@partial(jax.tree_util.register_dataclass, data_fields=["networks"], meta_fields=["angles"])
class Ensemble:
    """The networks as `Dynamics`."""

    def __init__(self, networks: Networks, angles: tuple[int, ...]) -> None:
        self.networks, self.angles = networks, angles

    def mean(self, x: Array, u: Array) -> Array:
        """The next state."""
        return x + self._changes(x, u).mean(0)

    def doubt(self, x: Array, u: Array) -> Array:
        """The members' variance, as a diagonal matrix."""
        return self._changes(x, u).var(0)[..., None] * jnp.eye(x.shape[-1], dtype=x.dtype)

    def each(self, x: Array, u: Array) -> Array:
        """Share the particles out among the members, so that a policy must suit them all."""
        z = self.inputs(x, u)
        outputs = jax.vmap(_output)(self.networks.weights, z.reshape(_MEMBERS, -1, z.shape[-1]))
        return x + outputs.reshape(x.shape) * self.networks.unit + self.networks.offset

    def inputs(self, x: Array, u: Array) -> Float[Array, "N d"]:
        """Standardised, in rows."""
        z = embedded(jnp.concatenate([x, u], axis=-1), self.angles) - self.networks.shift
        return (z * self.networks.scale).reshape(-1, z.shape[-1])

    def _changes(self, x: Array, u: Array) -> Float[Array, "E ... n"]:
        outputs = jax.vmap(_output, (0, None))(self.networks.weights, self.inputs(x, u))
        return outputs.reshape(-1, *x.shape) * self.networks.unit + self.networks.offset


def _output(weights: Weights, z: Float[Array, "N d"]) -> Float[Array, "N n"]:
    hidden = z
    for matrix, bias in weights.first, weights.second:
        hidden = matmul(hidden, matrix) + bias
        hidden *= 0.5 + 0.5 * hidden * lax.rsqrt(hidden**2 + 2)  # like SiLU, without an exponential
    return matmul(hidden, weights.last[0]) + weights.last[1] + matmul(z, weights.trend)


def _init(n: int, m: int, angles: tuple[int, ...], dtype: Any) -> Networks:
    d, keys = n + m + len(angles), jax.random.split(jax.random.key(0), 3)

    def layer(key: Array, inputs: int, outputs: int, gain: float) -> tuple[Array, Array]:
        matrix = jax.random.normal(key, (_MEMBERS, inputs, outputs), dtype) * gain / inputs**0.5
        return matrix, jnp.zeros((_MEMBERS, outputs), dtype)

    hidden = layer(keys[0], d, _WIDTH, 1.4), layer(keys[1], _WIDTH, _WIDTH, 1.4)
    weights = Weights(*hidden, layer(keys[2], _WIDTH, n, 0.1), jnp.zeros((_MEMBERS, d, n), dtype))
    inputs, outputs = jnp.zeros(d, dtype), jnp.zeros(n, dtype)
    return Networks(weights, inputs, inputs, outputs, outputs, jnp.int32(0))


def _rescaled(old: Networks, new: Networks) -> Weights:
    """The weights that give the old function under the new scalings."""
    (W, b), second, (V, c), trend = old.weights
    per_unit = reciprocal_or_zero(new.unit)
    inward = (old.scale * reciprocal_or_zero(new.scale))[:, None]
    moved, outward = ((new.shift - old.shift) * old.scale)[:, None], old.unit * per_unit
    first = W * inward, b + (moved * W).sum(1)
    c = (c + (moved * trend).sum(1)) * outward + (old.offset - new.offset) * per_unit
    return Weights(first, second, (V * outward, c), trend * inward * outward)


def _trained(
    networks: Networks,
    rollouts: Batch,
    odds: Float[Array, "R T"],
    key: Array,
    angles: tuple[int, ...],
) -> Weights:
    """Fit runs of a few steps, each from the last one's prediction. `odds` weighs their starts."""
    states, actions, mask, *_ = rollouts
    horizon, dtype = mask.shape[1], states.dtype
    rate = optax.linear_onecycle_schedule(_STEPS, _RATE, 0.02, 0.98, 50, 1)
    adam = optax.adamw(lambda step: jnp.asarray(rate(step), dtype), b2=0.99, weight_decay=_DECAY)
    starts = jax.random.choice(
        key, odds.size, (_STEPS, _MEMBERS, _BATCH), p=odds.ravel() / odds.sum()
    )
    per_unit, ahead = reciprocal_or_zero(networks.unit), jnp.arange(_RUN)[:, None]

    def loss(weights: Weights, starts: Array) -> Array:
        slots, steps = starts // horizon, starts % horizon + ahead
        counted = jnp.cumprod(mask[slots, steps] & (steps < horizon), axis=0)

        def advance(x: Array, u: Array) -> tuple[Array, Array]:
            change = _output(weights, Ensemble(networks, angles).inputs(x, u)) * networks.unit
            x += change + networks.offset
            return x, x

        reached = lax.scan(advance, states[slots, steps[0]], actions[slots, steps])[1]
        errors = wrapped(reached - states[slots, steps + 1], angles) * per_unit
        squares = errors**2 / (1 + ahead[..., None]).astype(dtype)  # as a random walk grows
        return jnp.sum(counted[..., None].astype(dtype) * jnp.sqrt(squares + _CORNER**2))

    def step(carry: tuple[Any, Any], starts: Array) -> tuple[tuple[Any, Any], None]:
        change, state = adam.update(jax.vmap(jax.grad(loss))(carry[0], starts), carry[1], carry[0])
        return (optax.apply_updates(carry[0], change), state), None

    return lax.scan(step, (networks.weights, adam.init(networks.weights)), starts)[0][0]


@partial(jax.jit, static_argnums=(2, 3))
def _fit(
    old: Networks, memory: Memory, count: int, angles: tuple[int, ...]
) -> tuple[Fitted, Networks]:
    states, actions, mask, *_ = memory.rollouts
    x, changes = states[:, :-1], wrapped(jnp.diff(states, axis=1), angles)
    _, shift, scale = standardised(
        flat(embedded(jnp.concatenate([x, actions], -1), angles)), mask.ravel()
    )
    _, offset, per_unit = standardised(flat(changes), mask.ravel())
    unit = reciprocal_or_zero(per_unit)
    new = Networks(old.weights, shift, scale, offset, unit, old.fits + 1)
    slots, steps = jnp.indices(mask.shape)
    unseen = mask & ((steps // _SEGMENT + 5 * slots) % _FOLDS == 5)
    odds = (mask & ~unseen) * _RECENCY ** memory.age[:, None].clip(max=30).astype(x.dtype)
    start = select(old.fits > 0, _rescaled(old, new), old.weights)
    key = jax.random.fold_in(jax.random.key(1), old.fits)
    new = new._replace(
        weights=_trained(
            new._replace(weights=start),
            memory.rollouts._replace(mask=mask & ~unseen),
            odds,
            key,
            angles,
        )
    )
    new = select(odds.any() & all_finite(new), new, old)

    dynamics, base = Ensemble(new, angles), memory.flagged(memory.base, count)
    errors = select(mask, wrapped(states[:, 1:] - dynamics.mean(x, actions), angles), 0)
    along = wrapped(base.states[:, 1:] - dynamics.mean(base.states[:, :-1], base.actions), angles)
    noise = gram(flat(select(base.mask, along, 0)).T) / base.mask.sum().clip(1)
    fitted = Fitted(
        dynamics,
        noise=_FRESH * noise,
        error=typical(errors, unseen),
        tails=tails(errors, unseen),
        sensor=jnp.zeros_like(unit),
        states=base.states,
        bias=mean(along, base.mask, 0),
        reach=jnp.full((), _REACH, x.dtype),
        hidden=Hidden(jnp.int32(0), jnp.bool(False), jnp.zeros(len(unit), bool)),
        rough=jnp.bool(True),
    )
    return fitted, new


network_model = Model(_init, _fit)
