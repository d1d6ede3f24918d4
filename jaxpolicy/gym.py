"""Rollouts of a Gymnasium environment, and the loop that learns from them.

This needs the `gym` extra. Observations and actions are flattened, and a cost is minus a reward.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxpolicy.foundations.checks import require_shape
from jaxpolicy.foundations.numerics.factorisations import psd_root
from jaxpolicy.learning.sample_lqg import sample_lqg
from jaxpolicy.learning.state import LearnerInfo, LearnerState
from jaxpolicy.vocabulary.gaussian import LinearGaussian
from jaxpolicy.vocabulary.status import Status

try:
    import gymnasium
    from tqdm.auto import tqdm
except ImportError as error:
    raise ImportError('jaxpolicy.gym needs an extra: pip install "jaxpolicy[gym]"') from error

Seed = int | Sequence[int] | None


class Rollouts(NamedTuple):
    """Episodes, in the order that a learner's `update` takes them. After an end all is zero."""

    states: np.ndarray  # [N, T+1, n]
    actions: np.ndarray  # [N, T, m], as commanded
    mask: np.ndarray  # [N, T]
    costs: np.ndarray  # [N, T]

    @property
    def returns(self) -> np.ndarray:
        """`[N]`, the sum of each episode's rewards."""
        return -self.costs.sum(1)


def limits(env: gymnasium.Env) -> tuple[np.ndarray, np.ndarray]:
    """The `(low[m], high[m])` of the actions."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise TypeError("`env` is a vector of environments. Pass one, from gymnasium.make.")
    space = env.action_space
    if not isinstance(space, gymnasium.spaces.Box) or space.dtype.kind != "f":  # type: ignore[union-attr]
        raise TypeError(f"The actions must be continuous, in a Box of floats, not {space}.")
    return space.low.ravel(), space.high.ravel()


def first_policy(
    env: gymnasium.Env, horizon: int | None = None, noise: float = 0.3
) -> LinearGaussian:
    """White noise about the middle of the actions' range.

    Args:
        horizon: The number of steps. By default it is the environment's time limit.
        noise: Its standard deviation, as a share of half the range, or of 1 if that is infinite.
    """
    low, high = limits(env)
    horizon = _time_limit(env) if horizon is None else horizon
    if horizon is None or horizon < 1:
        raise ValueError("Pass a positive `horizon`: the number of steps in a rollout.")
    bounded = np.isfinite(low) & np.isfinite(high)
    ends = np.where(bounded, [low, high], np.clip(0, low, high))
    spread = noise * np.where(bounded, (ends[1] - ends[0]) / 2, 1)
    K = np.zeros((horizon, len(low), gymnasium.spaces.flatdim(env.observation_space)))
    return LinearGaussian(K, ends.mean(0), np.diag(spread**2)).checked()  # type: ignore[arg-type]


def collect(
    key: Array | None,
    env: gymnasium.Env,
    policy: LinearGaussian,
    rollouts: int = 5,
    *,
    seed: Seed = 0,
) -> Rollouts:
    """Run u = K[t] x + k[t] + noise for T steps, or until the episode ends.

    The environment gets the action clipped to its limits.

    Args:
        key: For the policy's noise. With None, the mean action is applied.
        seed: For `env.reset`: one for all the episodes, so that they share a start, or one each.
            With None, the environment's own random stream goes on.
    """
    (low, high), policy = limits(env), policy.checked()
    horizon, m, n = len(policy), len(low), gymnasium.spaces.flatdim(env.observation_space)
    require_shape("policy.K", policy.K, (horizon, m, n), "That is (T, actions, observations).")
    if horizon > (limit := _time_limit(env) or horizon):
        raise ValueError(
            f"The policy has {horizon} steps, but episodes stop after {limit}. Shorten it, or give "
            "gymnasium.make a larger `max_episode_steps`."
        )
    seeds = [seed] * rollouts if np.ndim(seed) == 0 else list(seed)  # type: ignore[arg-type]
    if len(seeds) != rollouts:
        raise ValueError(f"There are {len(seeds)} seeds for {rollouts} rollouts.")
    K, offsets = np.asarray(policy.K), np.tile(policy.k, (rollouts, 1, 1))
    if key is not None:
        noise = jax.random.normal(key, (rollouts, horizon, m, 1), policy.k.dtype)
        offsets = offsets + (np.asarray(psd_root(policy.cov)) @ np.asarray(noise))[..., 0]
    steps = rollouts, horizon
    found = Rollouts(
        np.zeros((rollouts, horizon + 1, n)),
        np.zeros((*steps, m)),
        np.zeros(steps, bool),
        np.zeros(steps),
    )
    space = env.action_space
    for states, actions, mask, costs, offset, start in zip(*found, offsets, seeds, strict=True):
        states[0] = _flat(env, env.reset(seed=None if start is None else int(start))[0])  # type: ignore[arg-type]
        for t in range(horizon):
            actions[t] = K[t] @ states[t] + offset[t]
            action = actions[t].clip(low, high).astype(space.dtype).reshape(space.shape)
            seen, reward, terminated, truncated, _ = env.step(action)
            states[t + 1], mask[t], costs[t] = _flat(env, seen), True, -float(reward)
            if terminated or truncated:
                break
    return found


def learn(
    key: Array,
    env: gymnasium.Env,
    rollouts: int = 100,
    *,
    horizon: int | None = None,
    batch: int = 5,
    noise: float = 0.3,
    seed: Seed = 0,
    progress: bool = True,
    **options: Any,
) -> tuple[LearnerState, list[LearnerInfo]]:
    """Learn from `rollouts` episodes with `sample_lqg`, on the environment's own rewards.

    Args:
        horizon: As for `first_policy`, and so is `noise`.
        batch: The rollouts for each update.
        seed: As for `collect`, with one for each rollout of a batch.
        progress: Whether to show a progress bar.
        options: For `sample_lqg`, such as `angles` or `max_kl`.

    Returns:
        The last state, whose `best_policy` is the result, and each update's info.
    """
    learner = sample_lqg(limits=limits(env), **options)
    state, infos = learner.init(first_policy(env, horizon, noise), batch), []
    with tqdm(total=rollouts, unit="rollout", disable=not progress) as bar:
        for done in range(0, rollouts, batch):
            count = min(batch, rollouts - done)
            seeds = seed if np.ndim(seed) == 0 else seed[:count]  # type: ignore[index]
            found = collect(jax.random.fold_in(key, done), env, state.policy, count, seed=seeds)
            state, info = learner.update(state, *found)
            infos.append(info)
            status = "" if info.ok else f", {Status(int(info.status)).name}"
            bar.set_postfix_str(f"return {-info.cost:.4g}, best {-state.best_cost:.4g}{status}")
            bar.update(count)
    return state, infos


def _time_limit(env: gymnasium.Env) -> int | None:
    return None if env.spec is None else env.spec.max_episode_steps


def _flat(env: gymnasium.Env, observation: Any) -> Any:
    return gymnasium.spaces.flatten(env.observation_space, observation)
