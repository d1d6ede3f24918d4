from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from learning import learn
from support import assert_close, lane, no_compilation, stack
from tasks import TASKS

import jaxpolicy as jp

PENDULUM = TASKS["pendulum"]
LEARNER = jp.sample_lqg(PENDULUM.cost, PENDULUM.final_cost)


def is_finite(state):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def rollouts(policy, seed=0):
    return tuple(map(np.array, PENDULUM.rollouts(jax.random.key(seed), policy, 5)))


@pytest.mark.parametrize(
    ("name", "allowed"), [("point_mass", 5), ("arm2", 10), ("pendulum", 15), ("cartpole", 40)]
)
def test_it_reaches_the_optimum_in_few_rollouts_and_stays(name, allowed):
    gaps, state = learn(TASKS[name], 0, 50)
    assert is_finite(state) and max(gaps[allowed // 5 - 1 :]) < 0.01
    assert np.linalg.eigvalsh(state.policy.cov).min() >= 0.099 * TASKS[name].exploration ** 2


def test_the_seven_link_arm_improves_and_stays_finite():
    gaps, state = learn(TASKS["arm7"], 0, 20)
    assert is_finite(state) and np.isfinite(gaps).all() and gaps[-1] < 0.45
    assert TASKS["arm7"].gap(state.best_policy) < 0.45


def test_bad_steps_lead_back_to_the_best_policy():
    _, state = learn(PENDULUM, 0, 5)
    states, actions = rollouts(state.policy)
    states[1, 20:] = np.nan
    for blown in (states, np.full_like(states, np.inf)):
        after, info = LEARNER.update(state, blown, actions)
        assert not info.kept and is_finite(after) and after.caution > state.caution
        assert_close(after.policy, state.best_policy, 0)
    for worse in (rollouts(PENDULUM.first_policy()), (rollouts(state.policy)[0] * 1e6, actions)):
        after, info = LEARNER.update(state, *worse)
        assert not info.kept and PENDULUM.gap(after.policy) < 0.01
        assert_close(after.best_policy, state.best_policy, 0)
    masked, info = LEARNER.update(state, states, actions, np.isfinite(states[:, 1:, 0]))
    assert is_finite(masked) and np.isfinite(info.cost)


def test_a_failed_first_batch_and_a_policy_without_noise_are_reported():
    policy = PENDULUM.first_policy()
    states, actions = rollouts(policy)
    state, info = LEARNER.update(LEARNER.init(policy), states * np.nan, actions)
    assert is_finite(state) and not info.ok
    assert LEARNER.update(state, states, actions)[1].kept
    still = jp.LinearGaussian(policy.K, policy.k, 0 * policy.cov)
    state, info = LEARNER.update(LEARNER.init(still), *rollouts(still))
    assert is_finite(state) and info.status == jp.Status.UNEXPLORED


def test_resuming_from_a_checkpoint(tmp_path):
    _, state = learn(PENDULUM, 0, 2)
    np.savez(tmp_path / "state.npz", *jax.tree.leaves(state))
    with np.load(tmp_path / "state.npz") as saved:
        restored = jax.tree.structure(LEARNER.init(PENDULUM.first_policy())).unflatten(
            saved.values()
        )
    batch = rollouts(state.policy)
    assert_close(
        LEARNER.update(restored, *batch)[0].policy, LEARNER.update(state, *batch)[0].policy, 0
    )


def test_a_changed_cost_is_learned_without_compiling():
    goal, extra = jnp.array([1.0, 0.0]), 0.0

    def final_cost(x):
        return jnp.sum((x - goal) ** 2) + extra

    def cost(x, u, t):
        return final_cost(x) + 0.001 * u @ u

    def assert_learns(state):
        for seed in range(5):
            state, _ = learner.update(state, *rollouts(state.policy, seed))
        best = jp.ilqr(PENDULUM.step, cost, final_cost, PENDULUM.x0, jnp.zeros((60, 1)))[1]
        states, _ = jp.rollout(None, PENDULUM.step, state.best_policy, PENDULUM.x0)
        assert_close(states[:, 0], best.states[:, 0], 0.05)
        return state

    learner = jp.sample_lqg(cost, final_cost)
    state = assert_learns(learner.init(PENDULUM.first_policy()))
    goal, extra = -goal, 10.0  # so that no rollout can match the old record
    with no_compilation():
        assert_learns(state)


def test_guided_search_reads_its_policy_afresh():
    scale = 1.0
    learner = jp.guided_search(
        PENDULUM.cost, PENDULUM.final_cost, lambda k, x: scale * k, optax.adam(0.1), steps=300
    )
    policy = PENDULUM.first_policy()
    state = learner.init(jnp.zeros(1), stack([replace(policy, k=policy.k + 1)]))
    batch = [part[None] for part in rollouts(policy)]
    found = [learner.update(state, *batch)[0].params]
    scale = -2.0
    with no_compilation():
        found.append(learner.update(state, *batch)[0].params)
    assert_close(np.concatenate(found), np.array([1, -0.5]), 0.01)


def test_rollouts_that_float32_would_flatten_are_refused():
    states, actions = rollouts(PENDULUM.first_policy())
    with pytest.raises(ValueError, match="jax_enable_x64"):
        LEARNER.update(LEARNER.init(PENDULUM.first_policy()), np.float64(states) + 1e7, actions)


def test_wrong_shapes_are_shown():
    states, actions = rollouts(PENDULUM.first_policy())
    with pytest.raises(ValueError, match=r"`states` has shape \(4, 61, 2\) but needs \(5, 61, 2\)"):
        LEARNER.update(LEARNER.init(PENDULUM.first_policy()), states[:4], actions[:4])


def test_a_kl_cap_and_limits_under_scan_and_vmap(x64):
    task, limits = TASKS["point_mass"], (-4.0, 4.0)
    jacobian = jp.linearize(lambda z, t: task.step(z[:4], z[4:], t), jnp.zeros((50, 6)))
    start = jp.Gaussian(task.x0, task.start_noise**2 * jnp.eye(4))

    def experiment(max_kl):
        learner = jp.sample_lqg(task.cost, task.final_cost, limits=limits, max_kl=max_kl)

        def iterate(state, key):
            def roll(key):
                return jp.rollout(key, task.step, state.policy, start.sample(key), limits=limits)

            after, info = learner.update(state, *jax.vmap(roll)(jax.random.split(key, 5)))
            return after, (
                info,
                jp.trajectory_kl(after.policy, after.best_policy, jacobian, start).sum(),
            )

        keys = jax.random.split(jax.random.key(0), 6)
        return jax.lax.scan(iterate, learner.init(task.first_policy()), keys)

    state, (info, true_kl) = jax.jit(jax.vmap(experiment))(jnp.array([3.0, 1e4]))
    assert (
        (info.kl[0] <= 3).all()
        and 1.5 < true_kl[0, 0] < 3.5
        and info.cost[0, -1] < info.cost[0, 0] / 2
    )
    best = jp.ilqr(
        task.step, task.cost, task.final_cost, task.x0, jnp.zeros((50, 2)), limits=limits
    )[1]
    states, actions = jp.rollout(None, task.step, lane(state.policy, 1), task.x0, limits=limits)
    assert task.quadratic_cost().total(states, actions.clip(*limits)) < 1.01 * best.cost
