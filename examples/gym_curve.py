"""Learn a Gymnasium task, beside what SAC reaches. This needs the `mujoco` extra."""

import sys

import gymnasium
import jax
import matplotlib.pyplot as plt
import numpy as np

from jaxpolicy import gym

# The horizon, the rollouts to spend, and SAC's best return after 100, 300 and 500 rollouts. That is
# sbx-rl 0.28 with a learning rate of 1e-3 and a gradient step per step, as the mean of two seeds.
TASKS = {
    "Pendulum-v1": (200, 15, None),
    "InvertedDoublePendulum-v5": (100, 50, (133, 607, 936)),
    "Swimmer-v5": (200, 100, (40, 44, 44)),
    "HalfCheetah-v5": (100, 100, (52, 215, 322)),
    "Hopper-v5": (200, 100, (223, 354, 587)),
}


def main(picture="gym_curve.png", task="Hopper-v5"):
    (horizon, rollouts, sac), env = TASKS[task], gymnasium.make(task)
    state, infos = gym.learn(jax.random.key(0), env, rollouts, horizon=horizon)
    returns = [-float(info.cost) for info in infos]
    print(
        f"return of the best policy: {gym.collect(None, env, state.best_policy, 1).returns[0]:.0f}"
    )

    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    spent = 5 * np.arange(1, len(returns) + 1)
    axes.plot(spent, returns, "C0.", label="jaxpolicy, each batch")
    axes.plot(spent, np.maximum.accumulate(returns), "C0", label="jaxpolicy, best so far")
    if sac:
        axes.plot((100, 300, 500), sac, "C1o--", label="SAC, best so far")
    axes.set(xlabel="rollouts", ylabel=f"return over {horizon} steps", title=task)
    axes.legend()
    figure.savefig(picture)
    return returns


if __name__ == "__main__":
    main("gym_curve.png", *sys.argv[1:])
