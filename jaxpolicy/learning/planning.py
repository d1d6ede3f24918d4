"""Improving a policy on a learned model, without trusting the model further than its data."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxpolicy.control.nonlinear.ilqr import ilqr
from jaxpolicy.control.rollout import rollout
from jaxpolicy.fitting.smooth.model import SmoothModel, posterior_cov
from jaxpolicy.foundations.numerics.factorisations import eliminate
from jaxpolicy.foundations.numerics.products import fenced_sum, matmul, matvec
from jaxpolicy.foundations.transforms.lanes import all_finite, select
from jaxpolicy.learning.experience import Objective
from jaxpolicy.vocabulary.gaussian import LinearGaussian

# A model error e costs about λᵀe + ½ eᵀPe, for the slope λ and curvature P of the cost to go. A
# plan is charged these multiples of the typical size of each term. They exceed 1 because errors
# persist from step to step, and because a planner seeks out the ones that flatter it.
_SLOPE_CHARGE, _CURVATURE_CHARGE = 1.2, 8.0
_ITERATIONS, _TOLERANCE = 20, 1e-4
# Under a KL cap, how many times its price is adjusted, and the share of the cap that is aimed for.
_PRICINGS, _AIM = 5, 0.8


class Tether(NamedTuple):
    """A pull towards a policy's mean: ½ price |u − K x − k|², in units of its own noise."""

    policy: LinearGaussian
    price: Float[Array, ""]

    def cost(self, whitener: Array, x: Array, u: Array, t: Array) -> Array:
        """The pull at one step, given each step's whitener of the noise."""
        gap = u - fenced_sum(self.policy.K[t] * x) - self.policy.k[t]
        return 0.5 * self.price * jnp.sum((whitener[t] * gap).sum(-1) ** 2)


class Planner(NamedTuple):
    """A model to plan on, and the start states to judge a plan from."""

    objective: Objective
    model: SmoothModel
    starts: Float[Array, "S n"]

    def forecast(self, policy: LinearGaussian, reference: LinearGaussian) -> tuple[Array, Array]:
        """The policy's expected cost on the model, and its KL divergence from the reference."""

        def simulate(key: Array, x0: Array) -> tuple[Array, Array]:
            return rollout(
                key, partial(_step, self.model), policy, x0, limits=self.objective.limits
            )

        # The same noise for every policy makes their differences precise, and the learner pure.
        keys = jax.random.split(jax.random.key(0), len(self.starts))
        states, actions = jax.vmap(simulate)(keys, self.starts)
        kl = policy.kl(reference, states[:, :-1]).sum(-1).mean()
        return self.objective.totals(states, actions).mean(), kl

    def improved(
        self, base: Tether, other: Tether | None, caution: Array, max_kl: Array | None
    ) -> tuple[LinearGaussian, Array]:
        """A better policy with the base's noise, and the price that keeps it within `max_kl`.

        The policy is NaN if the planner could not start.
        """
        (horizon, _, n), dtype = base.policy.K.shape, base.policy.K.dtype
        whiteners = [eliminate(t.policy.cov).whitener for t in (base, other) if t is not None]

        rounds = 2 + (1 if max_kl is None else _PRICINGS)

        def plan(index: Array, carry: tuple) -> tuple:
            policy, value, price = carry
            # The first round takes no step: it finds the cost to go that prices the risk. Nor does
            # the last: it finds the gains without the risk, whose curvature is erratic.
            stepping = (index > 0) & (index < rounds - 1)
            tethers = [t for t in (base._replace(price=price), other) if t is not None]

            def cost(x: Array, u: Array, t: Array) -> Array:
                doubt = posterior_cov(self.model, jnp.concatenate([x, u]))
                slope, curvature = (a[t + 1] for a in value)
                first_order = fenced_sum(slope * matvec(doubt, slope))
                risk = _SLOPE_CHARGE * jnp.sqrt(jnp.maximum(first_order, 1e-20))
                risk += _CURVATURE_CHARGE * 0.5 * jnp.abs(fenced_sum(curvature * doubt, (0, 1)))
                pulls = (
                    tether.cost(w, x, u, t) for tether, w in zip(tethers, whiteners, strict=True)
                )
                return (
                    self.objective.cost(x, u, t)
                    + jnp.where(stepping, caution, 0) * risk
                    + sum(pulls)
                )

            found, info = ilqr(
                partial(_step, self.model),
                cost,
                partial(self.objective.final_cost),
                self.starts.mean(0),
                policy,
                limits=self.objective.limits,
                max_iterations=jnp.where(stepping, _ITERATIONS, 0),
                tolerance=_TOLERANCE,
                second_order=False,
            )
            policy = select(index == 0, policy, replace(found, cov=policy.cov))
            if max_kl is not None:
                excess = self.forecast(policy, base.policy)[1] / (_AIM * max_kl)
                price *= jnp.where(stepping, jnp.clip(excess**0.6, 1 / 30, 30), 1)
            return policy, select(index == 0, (info.costates, info.value), value), price

        value = jnp.zeros((horizon + 1, n), dtype), jnp.zeros((horizon + 1, n, n), dtype)
        policy, _, price = lax.fori_loop(0, rounds, plan, (base.policy, value, base.price))
        return policy if max_kl is None else self._within(policy, base.policy, max_kl), price

    def action_effect(self, states: Array, actions: Array, cov: Array) -> Array:
        """The variance that action noise gives the next state, in units of the model's error."""
        B = self.model.linearize(states, actions).K[..., states.shape[-1] :]
        seen = matmul(eliminate(self.model.noise).whitener, B)
        return jnp.sum(matmul(seen, cov) * seen, axis=-2).mean()

    def _within(
        self, policy: LinearGaussian, base: LinearGaussian, max_kl: Array
    ) -> LinearGaussian:
        """Shorten the step from the base until it is within the cap, to nothing if need be."""

        def shorten(carry: tuple[Array, LinearGaussian, Array, Array]) -> tuple:
            share, _, _, tries = carry
            trial = jax.tree.map(lambda old, new: old + share * (new - old), base, policy)
            kl = self.forecast(trial, base)[1]
            return (
                share * jnp.fmax(0.95 * jnp.sqrt(max_kl / kl), 0.1),
                trial,
                kl <= max_kl,
                tries + 1,
            )

        start = (jnp.ones_like(max_kl), policy, jnp.bool(False), jnp.int32(0))
        _, trial, within, _ = lax.while_loop(lambda c: ~c[2] & (c[3] < 20), shorten, start)
        return select(within | ~all_finite(policy), trial, base)


def _step(model: SmoothModel, x: Array, u: Array, t: Array) -> Array:
    return model.mean(x, u)
