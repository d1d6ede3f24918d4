"""Collecting rollouts. The README and `gym_curve` run the whole loop."""

from dataclasses import replace

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

from jaxpolicy import gym


class Walk(gymnasium.Env):
    """It earns its position, and ends beyond 2."""

    action_space = spaces.Box(np.float32([[0, -np.inf]]), np.float32([[1, np.inf]]))
    observation_space = spaces.Dict({"at": spaces.Box(-9, 9, (1,)), "seed": spaces.Box(0, 9, (1,))})

    def reset(self, seed=None):
        self.at, self.seed = 0.0, seed
        return self.seen(), {}

    def step(self, action):
        assert action in self.action_space
        self.at += action[0, 0]
        return self.seen(), self.at, self.at > 2, False, {}

    def seen(self):
        return {"at": [self.at], "seed": [self.seed]}


def test_actions_are_clipped_and_an_end_is_masked():
    policy = gym.first_policy(Walk(), 5)
    assert policy.k[0].tolist() == [0.5, 0]
    found = gym.collect(None, Walk(), replace(policy, k=policy.k + 3), 2, seed=[4, 7])
    assert found.mask.tolist() == [[True, True, True, False, False]] * 2
    assert found.states[1].T.tolist() == [[0, 1, 2, 3, 0, 0], [7, 7, 7, 7, 0, 0]]
    assert found.actions[0, 0, 0] == 3.5 and found.returns.tolist() == [6, 6]


def test_the_noise_is_the_policys():
    policy = replace(gym.first_policy(Walk(), 1), cov=np.array([[1, 0.8], [0.8, 4]]))
    actions = gym.collect(jax.random.key(0), Walk(), policy, 4000).actions[:, 0]
    np.testing.assert_allclose(np.cov(actions.T), policy.cov, rtol=0.1)


def test_what_cannot_be_learned_is_refused():
    pendulum = gymnasium.make("Pendulum-v1")
    with pytest.raises(TypeError, match="continuous"):
        gym.learn(jax.random.key(0), gymnasium.make("CartPole-v1"))
    with pytest.raises(TypeError, match="vector"):
        gym.limits(gymnasium.make_vec("Pendulum-v1"))
    with pytest.raises(ValueError, match="horizon"):
        gym.first_policy(Walk())
    with pytest.raises(ValueError, match="episodes stop after 200"):
        gym.collect(None, pendulum, gym.first_policy(pendulum, 300))
    with pytest.raises(ValueError, match="policy.K"):
        gym.collect(None, pendulum, gym.first_policy(Walk(), 5))
