"""Learn Gymnasium's MuJoCo Reacher from a plain Python loop. This needs the `mujoco` extra."""

import gymnasium
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from tqdm import trange

import jaxpolicy as jp
from jaxpolicy import plot

HORIZON, ROLLOUTS, UPDATES = 50, 5, 6


def distance(x):
    """From the fingertip to the target, smoothed because a norm has no gradient at zero."""
    return jnp.sqrt(jnp.sum(x[8:10] ** 2) + 1e-4)


def cost(x, u, t):
    # The reward measures the distance after each action, so the start state is not charged.
    return jnp.where(t > 0, distance(x), 0) + jnp.sum(u**2)


def episode(env, policy, rng, seed):
    """One rollout and its true return. Without `rng`, it applies the mean action."""
    K, k, root = np.asarray(policy.K), np.asarray(policy.k), np.linalg.cholesky(policy.cov)
    states, actions, total = [env.reset(seed=seed)[0]], [], 0.0
    for t in range(HORIZON):
        noise = 0 if rng is None else root[t] @ rng.normal(size=2)
        actions.append(K[t] @ states[-1] + k[t] + noise)
        state, reward, *_ = env.step(np.clip(actions[-1], -1, 1))
        states.append(state)
        total += reward
    return np.array(states), np.array(actions), total


def main(picture="reacher.png", seed=0):
    env, rng = gymnasium.make("Reacher-v5"), np.random.default_rng(0)
    # The elbow can bend either way. Shorter steps more often find the side that the start favours.
    learner = jp.sample_lqg(cost, distance, limits=(-1, 1), max_kl=300)
    first = jp.LinearGaussian(jnp.zeros((HORIZON, 2, 10)), jnp.zeros(2), 0.05**2 * jnp.eye(2))
    state, returns = learner.init(first, ROLLOUTS), []
    print(f"return of doing nothing: {episode(env, state.policy, None, seed)[2]:.2f}")
    for _ in (progress := trange(UPDATES)):
        states, actions, _ = zip(
            *(episode(env, state.policy, rng, seed) for _ in range(ROLLOUTS)), strict=True
        )
        state, info = learner.update(state, np.stack(states), np.stack(actions))
        info.check()
        path, _, total = episode(env, state.policy, None, seed)  # only to report
        returns.append(total)
        progress.set_postfix_str(f"return {total:.2f}")
    print(f"return after {UPDATES * ROLLOUTS} rollouts: {returns[-1]:.2f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    plot.learning_curve(returns, rollouts=ROLLOUTS, ax=left).set(ylabel="true return")
    right.plot(np.linalg.norm(path[:, 8:10], axis=1))
    right.set(xlabel="step", ylabel="distance to the target (m)")
    figure.savefig(picture)
    return returns


if __name__ == "__main__":
    main()
