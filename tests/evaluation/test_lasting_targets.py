"""A policy that lasts, judged from the logs of one that soon fails."""

import gymnasium
import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.certificates import held_out

TASK = {"gamma": 0.97, "reward_range": (0, 1)}


def balance(states):
    return 1 * (states[:, 2] + 0.5 * states[:, 3] > 0)


def returns(policy):
    environments = gymnasium.make_vec("CartPole-v1", num_envs=200)
    states, _ = environments.reset(seed=1)
    total, alive = np.zeros(200), np.ones(200, dtype=bool)
    for step in range(300):
        total += 0.97**step * alive
        states, _, ended, _, _ = environments.step(policy(states))
        alive &= ~ended
    return total


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)

    def logger(states):
        guesses = random.integers(2, size=len(states))
        return np.where(random.random(len(states)) < 0.7, guesses, balance(states))

    environments = gymnasium.make_vec("CartPole-v1", num_envs=50)
    return pacrl.collect(environments, logger, episodes=200, seed=0)


def test_values_that_contradict_the_estimate_are_fitted_again_at_a_price(data, monkeypatch):
    deltas, honest = [], held_out.HeldOut.delta
    monkeypatch.setattr(
        held_out.HeldOut, "delta", lambda *given: deltas.append(honest(*given)) or deltas[-1]
    )
    truth, upright = returns(balance).mean(), torch.zeros(1, 4)
    result = pacrl.evaluate(data, policy=balance, **TASK)
    both = sum(set(deltas))
    fixed = pacrl.evaluate(data, policy=balance, train_features=False, **TASK)
    assert abs(result.value(upright) - truth) < 1.5 < abs(fixed.value(upright) - truth)
    assert both == pytest.approx(deltas[-1])


def test_an_interval_allows_for_endings_after_the_rollouts_stop():
    """Each step pays 1, and action 1 ends the episode. Rollouts of action 0 stop at step 124."""
    random = np.random.default_rng(0)
    states, actions = random.random(1501), 1 * (random.random(1500) < 0.1)
    actions[-1] = 1
    logs = pacrl.Transitions(
        observations=states[:-1],
        actions=actions,
        rewards=np.ones(1500),
        next_observations=states[1:],
        terminations=actions == 1,
        episode_ids=actions.cumsum() - actions,
    )
    low, high = pacrl.evaluate(logs, policy=lambda x: torch.zeros(len(x)), **TASK).interval
    assert 31 < low <= (1 - 0.97**125) / 0.03 and high == pytest.approx(1 / 0.03)
