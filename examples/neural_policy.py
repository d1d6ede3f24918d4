"""Train a neural network to move a two-link arm to its goal, and test it from new start states."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from tasks import TASKS
from tqdm import trange

import jaxpolicy as jp
from jaxpolicy import plot

ROLLOUTS, UPDATES = 5, 10
task = TASKS["arm2"]
STARTS = jnp.array([[a, b, 0.0, 0.0] for a in (-0.6, 0.6) for b in (-0.6, 0.6)])


def network(key, sizes=(4, 64, 64, 2)):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(key, (out, size)) / size**0.5, jnp.zeros(out))
        for key, size, out in zip(keys, sizes, sizes[1:], strict=False)
    ]


def apply(params, x):
    hidden = x / jnp.array([1, 1, 4, 4])
    for weight, bias in params[:-1]:
        hidden = jnp.tanh(weight @ hidden + bias)
    return 20 * (params[-1][0] @ hidden + params[-1][1])


def main(picture="neural_policy.png"):
    learner = jp.guided_search(task.cost, task.final_cost, apply, optax.adam(3e-3))
    policies = jax.vmap(lambda _: task.first_policy())(STARTS)
    state, history = learner.init(network(jax.random.key(0)), policies, ROLLOUTS), []
    roll = jax.vmap(lambda key, policy, start: task.rollouts(key, policy, ROLLOUTS, start=start))
    for update in (progress := trange(UPDATES)):
        keys = jax.random.split(jax.random.key(update), len(STARTS))
        state, info = learner.update(state, *roll(keys, state.policies, STARTS))
        history.append(info)
        progress.set_postfix_str(f"cost {info.cost.mean():.1f}, imitation loss {info.loss:.2f}")

    def run(x0):
        return jp.rollout(None, task.step, lambda x, t: apply(state.params, x), x0, horizon=100)[0]

    new_starts = jax.random.uniform(jax.random.key(99), (50, 4), minval=-0.6, maxval=0.6)
    states = jax.vmap(run)(new_starts)
    misses = jnp.linalg.norm(states[:, -1, :2] - jnp.array(task.goal[:2]), axis=-1)
    print(f"{(misses < 0.2).sum()} of 50 new start states end within 0.2 rad of the goal")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    plot.learning_curve(history, rollouts=ROLLOUTS * len(STARTS), ax=left)
    right.plot(states[..., 0].T, states[..., 1].T, color="C0", linewidth=0.5)
    right.plot(*STARTS[:, :2].T, "ks", label="training starts")
    right.plot(*task.goal[:2], "r*", markersize=12, label="goal")
    right.set(xlabel="first angle", ylabel="second angle", title="the network, from new starts")
    right.legend()
    figure.savefig(picture)
    return misses


if __name__ == "__main__":
    main()
