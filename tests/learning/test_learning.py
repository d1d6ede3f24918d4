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


def measured(states, actions):
    costs = jax.vmap(jax.vmap(lambda x, u: PENDULUM.cost(x, u, 0)))(states[:, :-1], actions)
    return costs.at[:, -1].add(jax.vmap(PENDULUM.final_cost)(states[:, -1]))


def learned(learner, updates, state=None, count=5, costs=lambda *_: None):
    state = state or learner.init(PENDULUM.first_policy())
    for seed in range(updates):
        batch = [part[:count] for part in rollouts(state.policy, seed)]
        state, _ = learner.update(state, *batch, costs=costs(*batch))
    return state


@pytest.fixture(scope="module")
def run():
    states = [state for state, *_ in learn(PENDULUM, 0, 8)]
    return [PENDULUM.gap(state.policy) for state in states], states[-1]


def test_it_reaches_the_optimum_in_few_rollouts_and_stays(run):
    gaps, state = run
    assert is_finite(state) and max(gaps[2:]) < 0.01 and not state.rough
    assert np.linalg.eigvalsh(state.policy.cov).min() >= 0.0099 * PENDULUM.exploration**2


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "allowed"), [("point_mass", 5), ("arm2", 10), ("pendulum", 15), ("cartpole", 40)]
)
def test_each_task_keeps_its_budget_over_a_long_run(name, allowed):
    states = [state for state, *_ in learn(TASKS[name], 0, 50)]
    gaps = [TASKS[name].gap(state.policy) for state in states]
    assert is_finite(states[-1]) and max(gaps[allowed // 5 - 1 :]) < 0.01


@pytest.mark.long
def test_the_seven_link_arm_improves_and_stays_finite():
    states = [state for state, *_ in learn(TASKS["arm7"], 0, 20)]
    gaps = [TASKS["arm7"].gap(state.policy) for state in states]
    assert is_finite(states[-1]) and np.isfinite(gaps).all() and gaps[-1] < 0.45
    assert TASKS["arm7"].gap(states[-1].best_policy) < 0.45


def test_measured_costs_are_enough():
    assert PENDULUM.gap(learned(jp.sample_lqg(), 5, costs=measured).best_policy) < 0.01


def test_fewer_rollouts_than_planned_need_no_padding():
    assert PENDULUM.gap(learned(LEARNER, 5, count=2).best_policy) < 0.01


def test_demonstrations_seed_the_next_policy_and_are_never_its_cost(run):
    expert = replace(run[1].best_policy, cov=PENDULUM.first_policy().cov)
    first = LEARNER.init(PENDULUM.first_policy())
    state, info = LEARNER.update(first, *rollouts(expert))
    assert not info.own and state.best_cost == first.best_cost
    assert PENDULUM.gap(state.policy) < 0.01
    assert PENDULUM.gap(learned(LEARNER, 1, state).best_policy) < 0.01


def test_a_noisy_sensor_makes_no_policy_diverge(rng):
    def trial(key, policy):
        errors = rng.normal(size=(5, 61, 2)).astype("f") * np.float32([0.05, 0.1])

        def one(key, errors):
            seen = replace(policy, k=policy.mean(errors[:-1]))
            return jp.rollout(key, PENDULUM.step, seen, PENDULUM.x0)

        states, actions = jax.vmap(one)(jax.random.split(key, 5), errors)
        return states + errors, actions

    state, costs = LEARNER.init(PENDULUM.first_policy()), []
    for key in jax.random.split(jax.random.key(0), 6):
        state, info = LEARNER.update(state, *trial(key, state.policy))
        costs.append(info.cost)
    assert max(costs) < 2 * costs[0] and PENDULUM.gap(state.best_policy) < 0.01


def test_a_delay_is_reported():
    policy = PENDULUM.first_policy()
    states, actions = rollouts(policy)
    info = LEARNER.update(LEARNER.init(policy), states, np.roll(actions, -1, 1))[1]
    assert info.status == jp.Status.HIDDEN_STATE and info.hidden.delay == 1


def test_a_planner_of_the_callers_own_is_used_if_it_is_the_best(run):
    def expert(problem):
        return replace(run[1].best_policy, cov=problem.base.cov)

    def broken(problem):
        return jax.tree.map(lambda leaf: leaf * jnp.nan, problem.base)

    parts = broken, jp.planners.hold_start, expert, broken
    state = learned(jp.sample_lqg(PENDULUM.cost, PENDULUM.final_cost, planners=parts), 1, run[1])
    assert state.proposer == 2
    learner = jp.sample_lqg(PENDULUM.cost, PENDULUM.final_cost, planners=[broken] * 4)
    state, info = learner.update(run[1], *rollouts(run[1].policy))
    assert info.status == jp.Status.MAX_ITERATIONS and is_finite(state)


def test_a_kl_cap_holds():
    learner = jp.sample_lqg(PENDULUM.cost, PENDULUM.final_cost, max_kl=30.0)
    state, costs = learner.init(PENDULUM.first_policy()), []
    for seed in range(4):
        state, info = learner.update(state, *rollouts(state.policy, seed))
        true_kl = state.policy.kl(state.base_policy, rollouts(state.policy)[0][:, :-1]).sum(-1)
        assert info.kl <= 30 and 15 < true_kl.mean() < 35
        costs.append(info.cost)
    assert costs[-1] < 0.9 * costs[0]


def test_bad_steps_lead_back_to_the_best_policy(run):
    _, state = run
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
    assert is_finite(state) and info.status == jp.Status.INVALID_INPUT
    assert LEARNER.update(state, states, actions)[1].kept
    still = jp.LinearGaussian(policy.K, policy.k, 0 * policy.cov)
    state, info = LEARNER.update(LEARNER.init(still), *rollouts(still))
    assert is_finite(state) and info.status == jp.Status.UNEXPLORED


def test_resuming_from_a_checkpoint(run, tmp_path):
    _, state = run
    jp.save(tmp_path / "state.npz", state)
    restored = jp.load(tmp_path / "state.npz", LEARNER.init(PENDULUM.first_policy()))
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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": np.zeros((5, 60, 2))}, r"`states` has shape \(5, 60, 2\) but needs \(5, 61"),
        ({"actions": np.zeros((4, 60, 1))}, r"`actions` has shape \(4, 60, 1\)"),
        ({"mask": np.ones(60)}, "`mask` has shape"),
        ({"costs": np.zeros((5, 60))}, "Either give the learner a `cost`"),
        ({"states": np.zeros((91, 61, 2)), "actions": np.zeros((91, 60, 1))}, "larger `memory`"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    sound = {"states": np.zeros((5, 61, 2)), "actions": np.zeros((5, 60, 1))}
    with pytest.raises(ValueError, match=message):
        LEARNER.update(LEARNER.init(PENDULUM.first_policy()), **sound | change)


def test_networks_learn_to_bounce_and_not_to_fall():
    """A ball pays to be high, and may be pushed too weakly to hover. Above 1 its rollout ends."""

    def step(x, u, t):
        speed = x[1] + 0.1 * (u[0] - 2)
        speed = jnp.where(x[0] + 0.1 * speed < 0, -0.9 * speed, speed)
        return jnp.array([x[0] + 0.1 * speed, speed])

    @jax.jit
    def episodes(key, policy):
        states, actions = jax.vmap(
            lambda key: jp.rollout(key, step, policy, jnp.array([0.8, 0]), limits=(-1.5, 1.5))
        )(jax.random.split(key, 5))
        return states, actions, jnp.cumsum(states[:, :-1, 0] > 1, 1) == 0, -states[:, 1:, 0]

    learner = jp.sample_lqg(limits=(-1.5, 1.5))
    state, infos = learner.init(replace(PENDULUM.first_policy(), cov=jnp.eye(1))), []
    for key in jax.random.split(jax.random.key(0), 8):
        state, info = learner.update(state, *episodes(key, state.policy))
        infos.append(info)
    assert state.rough and is_finite(state) and state.best_cost < 1.3 * infos[0].cost
    assert episodes(jax.random.key(1), state.best_policy)[2].mean() > 0.9


@pytest.mark.long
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
                jp.trajectory_kl(after.policy, after.base_policy, jacobian, start).sum(),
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
