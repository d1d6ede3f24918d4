"""How many rollouts `sample_lqg` needs, how bad its worst batch is, and how long it takes."""

import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tasks import TASKS
from timing import duration, progress, table

import jaxpolicy as jp

SEEDS = range(5)
GOALS = {  # the gap to reach, and the updates to run
    "point_mass": (0.01, 4),
    "arm2": (0.01, 5),
    "pendulum": (0.01, 5),
    "cartpole": (0.01, 10),
    "arm7": (0.05, 20),
}
ENVIRONMENTS = {  # the horizon, and the rollouts to spend
    "Pendulum-v1": (200, 15),
    "InvertedDoublePendulum-v5": (100, 50),
    "Swimmer-v5": (200, 100),
    "HalfCheetah-v5": (100, 100),
    "Hopper-v5": (200, 100),
    # No setting was chosen on these.
    "InvertedPendulum-v5": (100, 25),
    "Walker2d-v5": (200, 100),
}


def updates(learner, state, collect, seed, count):
    """Each update's state, info and time."""
    for key in jax.random.split(jax.random.key(seed), count):
        batch = jax.block_until_ready(collect(key, state.policy))
        start = time.perf_counter()
        state, info = jax.block_until_ready(learner.update(state, *batch))
        yield state, info, time.perf_counter() - start


def learn(task, seed, count):
    """Each update's state, info and time on one of the tasks."""
    learner = jp.sample_lqg(task.cost, task.final_cost)
    state = learner.init(task.first_policy())
    return list(updates(learner, state, lambda *given: task.rollouts(*given, 5), seed, count))


def costs_and_times(runs):
    costs = np.array([[info.cost for _, info, _ in run] for run in runs])
    times = np.array([[seconds for *_, seconds in run] for run in runs])
    # All that a run compiles shows as time beyond the usual.
    usual = np.median(times)
    return costs, [duration(usual), f"{times[0].sum() - usual * len(times[0]):.0f} s"]


def sample_lqg():
    rows = []
    for name, (goal, count) in GOALS.items():
        runs = [learn(TASKS[name], seed, count) for seed in SEEDS]
        gaps = np.median([[TASKS[name].gap(state.policy) for state, *_ in run] for run in runs], 0)
        last_miss = np.flatnonzero(~(gaps <= goal)).max(initial=-1)
        needed = f"not in {5 * count}" if last_miss == count - 1 else 5 * (last_miss + 2)
        costs, times = costs_and_times(runs)
        worst = f"{(costs / costs[:, :1]).max():.2f}×"
        rows.append(progress([name, goal, needed, f"{gaps[-1]:z.4f}", worst, *times]))
    header = ["Task", "Gap", "Rollouts to reach and keep it", "Last gap", "Worst batch"]
    return [], table([*header, "One update", "Compiling"], rows)


def noisy_cartpole():
    reference = Path(__file__).parents[2] / "shared/reference"
    sys.path.append(str((reference / "noisy_cartpole.py").resolve(strict=True).parent))
    task = __import__("noisy_cartpole")
    learner = jp.sample_lqg(
        task.cost, task.final_cost, limits=(-task.FORCE, task.FORCE), angles=[2]
    )
    cov, trial = task.FIRST_FORCE_SPREAD**2 * jnp.eye(1), jax.jit(task.trial)
    first = learner.init(jp.LinearGaussian(jnp.zeros((task.HORIZON, 1, 4)), jnp.zeros(1), cov), 1)

    def collect(key, policy):
        return [a[None] for a in trial(key, policy.K, policy.k, jnp.sqrt(policy.cov[:, 0]))[:2]]

    def succeeds(seed, policy):
        return task.succeeded(trial(jax.random.key(-seed), policy.K, policy.k, 0 * policy.k)[2])

    solved = [
        [succeeds(seed, state.policy) for state, *_ in updates(learner, first, collect, seed, 5)]
        for seed in range(1000, 1040)
    ]
    shares = [f"{share:.0%}" for share in np.mean(solved, 0)]
    return [], table(["Trials", *"12345"], [["Runs that succeed", *shares]])


def gymnasium():
    from gymnasium import make

    from jaxpolicy import gym

    def row(name, horizon, rollouts):
        env = make(name)
        learner, first = jp.sample_lqg(limits=gym.limits(env)), gym.first_policy(env, horizon)

        def collect(key, policy):
            return gym.collect(key, env, policy)

        state = learner.init(first)
        runs = [list(updates(learner, state, collect, seed, rollouts // 5)) for seed in SEEDS]
        found = [gym.collect(None, env, run[-1][0].best_policy, 1).returns[0] for run in runs]
        costs, times = costs_and_times(runs)
        returns = f"{np.median(found):.0f} ({min(found):.0f} to {max(found):.0f})"
        batches = f"{-np.median(costs[:, 0]):.0f}", f"{-costs.max():.0f}"
        return progress([name, horizon, rollouts, returns, *batches, *times])

    header = ["Task", "Steps", "Rollouts", "Return", "First batch", "Worst batch"]
    rows = [row(name, *budget) for name, budget in ENVIRONMENTS.items()]
    return [], table([*header, "One update", "Compiling"], rows)
