"""Recover the cost weights behind a demonstration, by differentiating through `ilqr`."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from tasks import TASKS
from tqdm import trange

import jaxpolicy as jp

task, optimizer = TASKS["pendulum"], optax.adam(0.1)
TRUE_WEIGHTS, GOAL = jnp.array([4.0, 0.3]), jnp.array([1.0, 0.0])


def optimal_states(weights):
    def cost(x, u, t):
        return jnp.sum(weights * (x - GOAL) ** 2) + 0.05 * jnp.sum(u**2)

    return jp.ilqr(
        task.step, cost, lambda x: cost(x, jnp.zeros(1), 0), task.x0, jnp.zeros((40, 1))
    )[1].states


@jax.jit
def train(log_weights, optimizer_state, demonstration):
    def loss(log_weights):
        return jnp.mean((optimal_states(jnp.exp(log_weights)) - demonstration) ** 2)

    change, optimizer_state = optimizer.update(jax.grad(loss)(log_weights), optimizer_state)
    return optax.apply_updates(log_weights, change), optimizer_state


def main(picture="tune_cost.png"):
    demonstration, log_weights = optimal_states(TRUE_WEIGHTS), jnp.zeros(2)
    optimizer_state, history = optimizer.init(log_weights), []
    for _ in trange(200):
        log_weights, optimizer_state = train(log_weights, optimizer_state, demonstration)
        history.append(jnp.exp(log_weights))
    print(f"true weights {TRUE_WEIGHTS}, recovered {history[-1]}")
    figure, axis = plt.subplots(layout="constrained")
    axis.semilogy(history, label=["angle", "rate"])
    axis.hlines(TRUE_WEIGHTS, 0, len(history), color="grey", linestyle=":", label="true")
    axis.set(xlabel="optimizer step", ylabel="cost weight")
    axis.legend()
    figure.savefig(picture)
    return history[-1]


if __name__ == "__main__":
    main()
