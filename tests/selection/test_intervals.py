"""Intervals and ties against exact errors, where error is finer than the spacing of the rows."""

import numpy as np
import pytest
from scipy.stats import norm

import pacrl_torch as pacrl

GAMMA, NOISE, FREQUENCY = 0.9, 0.05, 25.0
# Q = a·x₀ + b·sign(sin(25 x₀ + 25 x₁)). The ripples are hard to see, and the first has the most.
SLOPES, RIPPLES = np.array([1.0, 0.3, 0.0, 2.0]), np.array([0.5, 0.0, 0.15, 0.25])


def move(states):
    return np.roll(states, 1, axis=1) + 0.3 * np.sin(3 * states)


def q_values(states):
    return np.outer(states[:, 0], SLOPES) + np.outer(np.sign(np.sin(phase(states))), RIPPLES)


def phase(states):
    return FREQUENCY * (states[:, 0] + states[:, 1])


@pytest.fixture(scope="module")
def truth():
    states = np.random.default_rng(0).uniform(-1, 1, (100_000, 3))
    ahead, edges = move(states), np.pi * np.arange(-3, 5)
    cuts = norm.cdf((edges - phase(ahead)[:, None] % (2 * np.pi)) / (FREQUENCY * NOISE * 2**0.5))
    signs = np.diff(cuts, axis=1) @ (-1.0) ** np.arange(-3, 4)
    tails = np.outer(ahead[:, 0], SLOPES) + np.outer(signs, RIPPLES)
    return np.mean((states[:, :1] - 0.9 * states[:, 2:] + GAMMA * tails - q_values(states)) ** 2, 0)


def test_intervals_hold_the_exact_errors_and_the_best_is_tied(truth):
    held, tied = [], []
    for seed in range(25):
        generator = np.random.default_rng(seed)
        states = generator.uniform(-1, 1, (1000, 3))
        following = move(states) + NOISE * generator.normal(size=states.shape)
        data = pacrl.Transitions(
            observations=states,
            next_observations=following,
            rewards=generator.normal(states[:, 0] - 0.9 * states[:, 2], 0.2),
            episode_ids=np.arange(1000),
        )
        pairs = list(zip(q_values(states).T, q_values(following).T, strict=True))
        choice = pacrl.select(pairs, data, gamma=GAMMA)
        low, high = choice.intervals.numpy().T
        held.append((low <= truth) & (truth <= high))
        tied.append(truth.argmin() in choice.tied)
        assert (high - low < 0.5).all() and len(choice.tied) < 4
    assert np.mean(held, axis=0).min() >= 0.9 and np.mean(tied) >= 0.9


def test_intervals_are_sharp_where_states_recur(world):
    truth = np.array([world.error(table) for table in world.tables])
    runs = [world.domain.sample(200, 10, seed=seed) for seed in range(20)]
    choices = [pacrl.select(world.tables, data, gamma=0.9) for data in runs]
    low, high = np.moveaxis([choice.intervals.numpy() for choice in choices], 2, 0)
    spread = np.std([choice.scores.numpy() for choice in choices], axis=0)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert ((high - low).mean(0) < 7 * spread).all()  # a normal interval is 3.9 wide
