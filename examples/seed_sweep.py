"""Thirty-two whole learning experiments on the pendulum, in one compiled call."""

import jax
from tasks import TASKS
from tqdm import tqdm

import jaxpolicy as jp
from jaxpolicy import plot

ROLLOUTS, UPDATES = 5, 6
task = TASKS["pendulum"]
learner = jp.sample_lqg(task.cost, task.final_cost)


def main(picture="seed_sweep.png", seeds=32):
    def experiment(key):
        def iterate(state, inputs):
            index, key = inputs
            jax.debug.callback(lambda _: progress.update(), index)
            return learner.update(state, *task.rollouts(key, state.policy, ROLLOUTS))

        inputs = jax.numpy.arange(UPDATES), jax.random.split(key, UPDATES)
        state, history = jax.lax.scan(iterate, learner.init(task.first_policy(), ROLLOUTS), inputs)
        return task.gap(state.policy), history

    with tqdm(total=UPDATES, desc=f"{seeds} seeds") as progress:
        keys = jax.random.split(jax.random.key(0), seeds)
        gaps, history = jax.block_until_ready(jax.jit(jax.vmap(experiment))(keys))
    print(f"{(gaps < 0.01).sum()} of {seeds} seeds closed 99% of the gap to the optimum")
    plot.learning_curve(history, rollouts=ROLLOUTS, optimum=task.optimum).figure.savefig(picture)
    return gaps


if __name__ == "__main__":
    main()
