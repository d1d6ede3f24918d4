"""Swing up a pendulum from five rollouts at a time, without differentiating the simulator.

Each iteration rolls out, fits every step's dynamics and takes a damped backward pass. Five samples
barely determine a step's four coefficients, so a prior pooled over all the steps steadies the fit.
"""

import argparse
from dataclasses import replace

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from tasks import TASKS

import jaxpolicy as jp

ROLLOUTS, ITERATIONS = 5, 40
task = TASKS["pendulum"]
cost = task.quadratic_cost()


@jax.jit
def improve(key, policy):
    states, actions = task.rollouts(key, policy, ROLLOUTS)
    inputs, successors = jnp.concatenate([states[:, :-1], actions], axis=-1), states[:, 1:]
    prior = jp.moments(inputs.reshape(-1, 3), successors.reshape(-1, 2)).with_count(1e-3)
    dynamics, _ = jax.vmap(jp.fit_with_prior, in_axes=(1, 1, None))(inputs, successors, prior)
    better, info = jp.lqr(dynamics, cost + jp.QuadraticCost.near(policy, 0.03))
    return replace(better, cov=policy.cov), info  # keep exploring


def learn(key):
    policy, costs = task.first_policy(), []
    for iteration in range(ITERATIONS):
        policy, info = improve(jax.random.fold_in(key, iteration), policy)
        info.check()
        costs.append(cost.total(*jp.rollout(None, task.step, policy, task.x0)))
        print(f"iteration {iteration + 1:2}: cost {costs[-1]:7.2f} (optimum {task.optimum:.2f})")
    return policy, costs


def recover(key, policy, count=20_000):
    """Fit the controller back from its own rollouts, which start far apart."""
    start_key, noise_key = jax.random.split(key)
    starts = task.x0 + jax.random.normal(start_key, (count, 2))
    roll = jax.vmap(lambda key, x0: jp.rollout(key, task.step, policy, x0))
    states, actions = roll(jax.random.split(noise_key, count), starts)
    fitted, info = jax.vmap(jp.fit_affine, in_axes=1)(states[:, :-1], actions)
    info.check()
    return fitted


def main(picture, seed=0):
    learn_key, recover_key = jax.random.split(jax.random.key(seed))
    policy, costs = learn(learn_key)
    fitted = recover(recover_key, policy)

    figure, axes = plt.subplots(1, 4, figsize=(13, 3), layout="constrained")
    axes[0].semilogy(range(ROLLOUTS, ROLLOUTS * ITERATIONS + 1, ROLLOUTS), costs)
    axes[0].axhline(task.optimum, color="grey", linestyle=":")
    axes[0].set(xlabel="rollouts", title="cost, and the optimum")
    errors = {}
    for axis, name in zip(axes[1:], ("K", "k", "cov"), strict=True):
        true, found = (getattr(model, name).reshape(len(policy), -1) for model in (policy, fitted))
        errors[name] = jnp.linalg.norm(found - true) / jnp.linalg.norm(true)
        print(f"{name} is {errors[name]:.1%} off. Step 30: true {true[30]}, fitted {found[30]}")
        lines = axis.plot(true, color="C0")[:1] + axis.plot(found, ".", color="C1")[:1]
        axis.set(xlabel="step", title=name)
    axes[3].set_ylim(bottom=0, top=1.5 * policy.cov.max())
    axes[3].legend(lines, ["true", "fitted"])
    figure.savefig(picture)
    print(f"saved {picture}")
    return costs[-1], errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="ilqr_loop.png")
    main(parser.parse_args().picture)
