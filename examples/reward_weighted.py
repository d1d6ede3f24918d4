"""Reward-weighted regression: no model and no gradients, on a cost that jumps at a wall."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from tqdm import trange

import jaxpolicy as jp
from jaxpolicy import plot

HORIZON, ROLLOUTS, UPDATES = 20, 200, 60
GOAL = jnp.array([2.0, 0.0])


def step(x, u, t):
    return x + 0.1 * u


def in_wall(x):
    return (jnp.abs(x[..., 0] - 1) < 0.2) & (jnp.abs(x[..., 1] + 0.2) < 0.5)


@jax.jit
def improve(key, policy):
    start_key, noise_key = jax.random.split(key)
    starts = 0.05 * jax.random.normal(start_key, (ROLLOUTS, 2))
    roll = jax.vmap(lambda key, x0: jp.rollout(key, step, policy, x0))
    states, actions = roll(jax.random.split(noise_key, ROLLOUTS), starts)
    costs = in_wall(states).sum(1) + 10 * jnp.sum((states[:, -1] - GOAL) ** 2, axis=-1)
    costs += 0.02 * jnp.sum(actions**2, axis=(1, 2))

    weights = ROLLOUTS * jax.nn.softmax(-2 * costs / costs.std())
    x, u = states[:, :-1].swapaxes(0, 1), actions.swapaxes(0, 1)
    visited = jp.Gaussian(x.mean(1), jp.moments(x, u).cov[:, :2, :2])
    prior = jp.Moments.from_policy(policy, visited, ROLLOUTS / 4)  # stay near the last policy
    better, _ = jp.fit_with_prior(x, u, prior, weights)
    return replace(better, cov=better.cov + 1e-3 * jnp.eye(2)), costs.mean(), states


def main(picture="reward_weighted.png"):
    policy = jp.LinearGaussian(jnp.zeros((HORIZON, 2, 2)), jnp.zeros(2), jnp.eye(2)).checked()
    costs = []
    for update in (progress := trange(UPDATES)):
        policy, cost, states = improve(jax.random.key(update), policy)
        costs.append(cost)
        progress.set_postfix_str(f"cost {cost:.2f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    plot.learning_curve(costs, rollouts=ROLLOUTS, ax=left)
    right.add_patch(plt.Rectangle((0.8, -0.7), 0.4, 1.0, color="0.8"))
    right.plot(states[:20, :, 0].T, states[:20, :, 1].T, color="C0", linewidth=0.5)
    right.plot(*GOAL, "r*", markersize=12)
    right.set(title="the last rollouts, and the wall", aspect="equal")
    figure.savefig(picture)
    return states


if __name__ == "__main__":
    main()
