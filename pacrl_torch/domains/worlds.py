"""Families of noisy finite processes. Rewards lie in [0, 1] unless a builder says otherwise.

Every builder passes further options, such as `policy=` and `first=`, on to `FiniteMDP`.
"""

from typing import Any

import numpy as np

from ..data.checks import check_count
from .finite import FiniteMDP

COMPASS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])


def ring(
    size: int = 20,
    *,
    gamma: float = 0.9,
    forward: float = 0.7,
    reward_noise: float = 0.25,
    **options: Any,
) -> FiniteMDP:
    """A walk round a ring, forward with probability `forward`, else back. Rewards follow a sine."""
    check_count(size, "size")
    stay = np.eye(size)
    transitions = forward * np.roll(stay, 1, axis=1) + (1 - forward) * np.roll(stay, -1, axis=1)
    wave = (1 + np.sin(2 * np.pi * np.arange(size) / size)) / 2
    rewards = _leave_room(wave, reward_noise)
    return FiniteMDP(transitions, rewards, gamma=gamma, reward_noise=reward_noise, **options)


def chain(
    size: int = 20,
    *,
    gamma: float = 0.9,
    slip: float = 0.1,
    reward_noise: float = 0.25,
    episodic: bool = False,
    **options: Any,
) -> FiniteMDP:
    """A line with actions left and right, reversed with probability `slip`.

    Rewards peak a quarter of the way along and, higher, at the right end. If `episodic`, reaching
    either end terminates.
    """
    check_count(size, "size")
    states = np.arange(size)
    moves = np.eye(size)[np.clip(states[:, None] + [-1, 1], 0, size - 1)]
    transitions = (1 - slip) * moves + slip * moves[:, ::-1]
    place = np.linspace(0, 1, size)
    peaks = np.maximum(0.6 * np.exp(-(((place - 0.25) / 0.1) ** 2)), place**4)
    stop = np.isin(states, [0, size - 1]) if episodic else None
    rewards = _leave_room(peaks, reward_noise)
    return FiniteMDP(
        transitions, rewards, gamma=gamma, reward_noise=reward_noise, stop=stop, **options
    )


def grid(
    side: int = 10,
    *,
    gamma: float = 0.9,
    slip: float = 0.2,
    reward_noise: float = 0.25,
    hills: int = 4,
    goals: int = 0,
    coordinates: bool = True,
    seed: int = 0,
    **options: Any,
) -> FiniteMDP:
    """A square with four moves, each replaced by a random one with probability `slip`.

    Rewards are `hills` random bumps, and `goals` random cells terminate. Observations are
    (row, column), or the cell's number without `coordinates`.
    """
    check_count(side, "side")
    check_count(hills, "hills")
    generator = np.random.default_rng(seed)
    cells = np.indices((side, side)).reshape(2, -1).T
    targets = np.clip(cells[:, None] + COMPASS, 0, side - 1) @ [side, 1]
    moves = np.eye(side**2)[targets]
    transitions = (1 - slip) * moves + slip * moves.mean(axis=1, keepdims=True)
    summits = generator.uniform(0, side - 1, (hills, 2))
    widths = generator.uniform(0.1, 0.25, hills) * side
    landscape = np.exp(-((cells[:, None] - summits) ** 2).sum(axis=2) / widths**2).sum(axis=1)
    return FiniteMDP(
        transitions,
        _leave_room(landscape / landscape.max(), reward_noise),
        gamma=gamma,
        reward_noise=reward_noise,
        stop=generator.permutation(side**2) < goals,
        shape=(side, side) if coordinates else None,
        **options,
    )


def random_mdp(
    size: int = 30,
    *,
    actions: int = 2,
    branching: int = 3,
    gamma: float = 0.9,
    reward_noise: float = 0.25,
    seed: int = 0,
    **options: Any,
) -> FiniteMDP:
    """Each state and action leads to `branching` random states. Their numbers mean nothing."""
    check_count(size, "size")
    check_count(actions, "actions")
    check_count(branching, "branching")
    if branching > size:
        raise ValueError(f"branching ({branching}) cannot exceed size ({size}).")
    generator = np.random.default_rng(seed)
    reachable = generator.random((size, actions, size)).argsort(axis=2) < branching
    odds = reachable * generator.exponential(size=reachable.shape)
    transitions = odds / odds.sum(axis=2, keepdims=True)
    rewards = _leave_room(generator.random((size, actions)), reward_noise)
    return FiniteMDP(transitions, rewards, gamma=gamma, reward_noise=reward_noise, **options)


def hazard_ring(
    size: int = 40, *, gamma: float = 0.9, hazard: float = 0.03, **options: Any
) -> FiniteMDP:
    """A ring with rare large losses: on one quarter of it a step may fall back to state 0.

    A fall has probability `hazard` and pays -10; any other step pays about 0.1.
    """
    walk = ring(size).transitions[:, 0]
    risk = hazard * (np.abs(np.arange(size) / size - 0.625) <= 0.125)
    transitions = (1 - risk[:, None]) * walk
    transitions[:, 0] += risk
    rewards = np.full((size, 1, size), 0.1)
    rewards[risk > 0, 0, 0] = -10
    options.setdefault("reward_noise", 0.1)
    return FiniteMDP(transitions, rewards, gamma=gamma, **options)


def _leave_room(rewards: np.ndarray, noise: float) -> np.ndarray:
    """Squeeze means in [0, 1] so that the noisy rewards stay in [0, 1]."""
    if not 0 <= noise <= 0.5:
        raise ValueError(f"reward_noise must be in [0, 0.5] for rewards in [0, 1], not {noise}.")
    return noise + (1 - 2 * noise) * rewards
