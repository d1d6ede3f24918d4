"""The parts of an update that need no model, each against an answer known beforehand."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.linear_model import LogisticRegression
from support import assert_close

import jaxpolicy as jp
from jaxpolicy.learning.arguments import Settings, checked_methods
from jaxpolicy.learning.judging import judge
from jaxpolicy.learning.models.coordinates import Coordinates
from jaxpolicy.learning.models.costs import fit_cost
from jaxpolicy.learning.models.endings import fit_endings
from jaxpolicy.learning.planners.convex import convexified

T = 40
POLICY = jp.LinearGaussian(jnp.zeros((T, 1, 3)), jnp.zeros(1), jnp.eye(1))
METHODS = checked_methods(jp.models.smooth_model, [jp.planners.local_step], None)
MEASURED = Settings(None, None, None, (), None, METHODS)
FIRST = MEASURED.first_state(POLICY, 5, 20)


def inputs(rng, state=FIRST, settings=MEASURED, **given):
    drawn = {
        "states": rng.normal(size=(5, T + 1, 3)),
        "actions": state.policy.k + rng.normal(size=(5, T, 1)),
        "mask": None,
        "costs": np.zeros((5, T)),
    }
    return settings.inputs(state, **drawn | given)[0]


def judged(rng, *arguments, **given):
    found = inputs(rng, *arguments, **given)
    return judge(found.state, found.objective, found.batch)


@pytest.mark.parametrize("constant", [0, 100])
def test_ties_do_not_ratchet_the_best_policy_down(rng, constant):
    state = FIRST
    for worse in range(12):
        state = replace(state, policy=replace(state.policy, k=jnp.full((T, 1), 0.01 * worse)))
        totals = worse + np.arange(-2, 3)[:, None]
        state, _ = judged(rng, state, costs=np.tile(constant + totals / T, T))
    assert not state.best_policy.k.any() and abs(state.best_cost - constant * T) < 0.01
    assert state.base_policy.k.max() <= 0.03


def test_the_memory_keeps_the_best_rollouts_and_the_newest(rng):
    state = FIRST
    for cost in [3, 1, 4, 5, 6, 7, 8]:
        state, _ = judged(rng, state, costs=np.full((5, T), cost))
    assert sorted(state.memory.rollouts.costs[:, 0]) == sorted([1, 6, 7, 8] * 5)


def test_another_policys_rollouts_are_told_apart(rng):
    noise = rng.normal(size=(5, T, 1))
    assert all(judged(rng, actions=actions)[1].own for actions in (noise, 0.3 * noise, 0 * noise))
    for actions in (noise + 1.5, 2 * noise, lfilter([0.4], [1, -0.9], noise, axis=1)):
        state, verdict = judged(rng, actions=actions)
        assert not verdict.own and state.borrowed and state.best_cost == FIRST.best_cost


@pytest.mark.parametrize(("each", "total"), [(-1, -5), (1, T)])
def test_an_early_end_earns_nothing_and_saves_nothing(rng, each, total):
    mask = np.tile(np.arange(T) < 5, (5, 1))
    formula = MEASURED._replace(cost=lambda x, u, t: each + 0 * u[0])
    assert judged(rng, FIRST, formula, mask=mask, costs=None)[1].cost == total
    assert judged(rng, mask=mask, costs=np.where(mask, each, np.nan))[1].cost == total


def test_a_rollout_that_blows_up_is_cut_but_has_not_ended(rng):
    states = rng.normal(size=(5, T + 1, 3))
    states[0, 20:] = np.nan
    state, verdict = judged(rng, states=states)
    assert verdict.cost == np.inf and state.memory.rollouts.mask.sum() == 4 * T + 19
    assert not state.memory.rollouts.ends.any()


def test_a_cosine_and_its_sine_are_found_behind_noise(rng):
    angle, other = rng.uniform(-2, 2, (2, 5, T + 1))
    states = np.stack([np.sin(angle), np.cos(other), np.cos(angle)], -1)
    batch = inputs(rng, states=states + 0.01 * rng.normal(size=states.shape)).batch
    found = Coordinates.of(batch, jnp.ones(1), ()).projected(jnp.array([3.0, 7, 4]))
    assert_close(found, np.array([0.6, 7, 0.8]), 1e-6)


def test_a_measured_cost_may_look_at_the_next_state(rng):
    def costs(x, u):
        return (x[:, :-1, 0] - u[..., 0]) ** 2 + 3 * x[:, 1:, 2] + 100

    seen, (x, u, *_) = inputs(rng).batch, inputs(rng).batch
    batch = seen._replace(costs=costs(seen.states, seen.actions))
    cost = jax.jit(fit_cost)(batch, Coordinates.of(batch, jnp.ones(1), ()))
    total = jax.vmap(cost.stage)(x[0, :-1], u[0], jnp.arange(T)).sum() + cost.final(x[0, -1])
    assert abs(total - costs(x, u)[0].sum()) < 0.1


def test_the_chance_of_ending_is_a_logistic_regression(rng):
    states, mask = rng.normal(size=(5, T + 1, 3)), np.tile(np.arange(T) < 30, (5, 1))
    states[:, 30, 1] += 3
    costs = np.full((5, T + 1), -1.0)
    costs[:, 29], costs[:, 30:] = 9, 0
    batch = inputs(rng, states=states, mask=mask).batch
    coordinates = Coordinates.of(batch, jnp.ones(1), ())
    endings = jax.jit(fit_endings)(batch, jnp.array(costs), coordinates)
    features = np.array(coordinates.squares(batch.states[:, 1:]))[mask]
    peer = LogisticRegression(C=10, tol=1e-8).fit(features, batch.ends[mask])
    going_on = np.exp(-endings.hazard(batch.states[:, 1:])[mask])
    assert_close(going_on, peer.predict_proba(features)[:, 0], 1e-3)
    assert endings.penalty == 10 and endings.afterwards == 0


def test_a_convexified_cost_keeps_its_value_and_slope():
    def cost(z):
        return convexified(lambda z: z[0] ** 2 - 3 * z[1] ** 2, z, jnp.array([1.0, 5.0]))

    z = jnp.array([1.0, 2.0])
    found = cost(z), jax.grad(cost)(z), jax.jacfwd(jax.grad(cost))(z)
    assert_close(found, (np.array(-11.0), np.array([2.0, -12]), np.diag([2.0, 6])), 1e-6)
