"""Finite Markov decision processes, whose values are known exactly."""

import math
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import breadth_first_order
from torch import Tensor

from ..features.base import FeatureMap
from ..features.discrete import OneHot
from ..features.tiles import TileCoding
from .base import Domain, Step
from .truth import Truth

First = Literal["stationary", "visitation", "uniform"] | ArrayLike


class Categorical:
    """Draws from many rows of a probability table in one binary search."""

    def __init__(self, table: np.ndarray) -> None:
        rows, self.outcomes = np.nonzero(table)
        cumulative = table.cumsum(axis=1)
        self.edges = rows + (cumulative / cumulative[:, -1:])[rows, self.outcomes]

    def draw(self, rows: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        # Rounding must not carry a draw over into the next row.
        points = np.minimum(rows + generator.random(len(rows)), np.nextafter(rows + 1.0, 0))
        return self.outcomes[np.searchsorted(self.edges, points, side="right")]


class FiniteMDP(Domain):
    """A tabular process with S states and A actions.

    An observation is the state's number, (n, 1), or its coordinates if `shape` is given.

    Args:
        transitions: (S, A, S) probabilities, or (S, S) for a chain with one action.
        rewards: mean rewards, (S,), (S, A) or (S, A, S).
        gamma: the discount; 1 only if every episode ends.
        policy: (S, A) probabilities or (S,) actions; uniform by default.
        stop: (S,) the probability that the episode terminates on entering each state.
        reward_noise: each reward has Uniform(-reward_noise, reward_noise) added.
        first: where trajectories start. "stationary"; "visitation", of episodes that start
            uniformly and run to their end; "uniform"; or (S,) probabilities. By default, whichever
            of the first two exists. No named choice starts in a state where `stop` is 1.
        shape: lays the states out on a grid of this shape, in row-major order.
        return_range: a tighter range than the rewards imply. Needed for a certificate at γ = 1.

    Example:
        >>> chain = FiniteMDP([[0.5, 0.5], [0.5, 0.5]], [0.0, 1.0], gamma=0.5)
        >>> chain.values.round(6).tolist()
        [0.5, 1.5]
    """

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        *,
        gamma: float,
        policy: ArrayLike | None = None,
        stop: ArrayLike | None = None,
        reward_noise: float = 0.0,
        first: First | None = None,
        shape: tuple[int, ...] | None = None,
        return_range: tuple[float, float] | None = None,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        table = _probabilities(transitions, "transitions")
        self.transitions = table[:, None] if table.ndim == 2 else table
        self.size = len(table)
        if self.transitions.ndim != 3 or table.shape[-1] != self.size:
            raise ValueError(f"transitions must be (S, A, S) or (S, S), not {table.shape}.")
        self.action_count = self.transitions.shape[1]
        self.rewards = self._reward_table(rewards)
        self.policy = self._policy_table(policy)
        self.stop = np.zeros(self.size) if stop is None else np.asarray(stop, dtype=np.float64)
        if self.stop.shape != (self.size,) or not np.all((self.stop >= 0) & (self.stop <= 1)):
            raise ValueError(f"stop must hold {self.size} probabilities, one a state.")
        self.shape = (self.size,) if shape is None else tuple(shape)
        if math.prod(self.shape) != self.size:
            raise ValueError(f"shape {self.shape} does not hold {self.size} states.")
        if not reward_noise >= 0:
            raise ValueError(f"reward_noise must be at least 0, not {reward_noise}.")

        # chain[s, s'] is the probability of reaching s' with the episode still running.
        self.chain = np.einsum("sa,sat->st", self.policy, self.transitions) * (1 - self.stop)
        self.terminates = _always_ends(self.chain)
        if not (0 <= gamma < 1 or (gamma == 1 and self.terminates)):
            raise ValueError(f"gamma must be in [0, 1), or 1 if every episode ends; got {gamma}.")
        self.gamma, self.reward_noise = gamma, reward_noise
        self.low = np.zeros(len(self.shape), dtype=np.int64)
        self.high = np.array(self.shape, dtype=np.int64) - 1
        self.return_range = return_range
        if return_range is None:
            paid = self.rewards[self.transitions > 0]
            self.reward_range = (float(paid.min() - reward_noise), float(paid.max() + reward_noise))
        self.first = self._first_distribution(first)
        self.stationary = gamma < 1 and bool(np.all(self.first @ self.chain <= self.first + 1e-12))
        self._first = Categorical(self.first[None])
        self._actions = Categorical(self.policy)
        self._successors = Categorical(self.transitions.reshape(-1, self.size))

    def replace(self, **changes: Any) -> "FiniteMDP":
        """The same process with other constructor arguments, such as `policy=` or `first=`."""
        return FiniteMDP(**(self._arguments | changes))

    @cached_property
    def mean_rewards(self) -> np.ndarray:
        """The expected reward of each state and action, (S, A)."""
        return np.einsum("sat,sat->sa", self.transitions, self.rewards)

    @cached_property
    def values(self) -> np.ndarray:
        """V^π, (S,)."""
        rewards = (self.policy * self.mean_rewards).sum(axis=1)
        return np.linalg.solve(np.eye(self.size) - self.gamma * self.chain, rewards)

    @property
    def q_values(self) -> np.ndarray:
        """Q^π, (S, A)."""
        return self.backup(self.values)

    def backup(self, values: np.ndarray) -> np.ndarray:
        """E[r + γ values(s')] for each state and action, (S, A); no tail after a termination."""
        return self.mean_rewards + self.gamma * self.transitions @ ((1 - self.stop) * values)

    def optimal_q_values(self) -> np.ndarray:
        """Q*, (S, A), by policy iteration."""
        q_values = self.q_values
        while True:
            improved = self.replace(policy=q_values.argmax(axis=1), first="uniform").q_values
            if np.allclose(improved, q_values, rtol=1e-12, atol=1e-12 * np.abs(q_values).max()):
                return improved
            q_values = improved

    @property
    def states(self) -> Tensor:
        """The observation of every state, in order."""
        return torch.from_numpy(self.observe(np.arange(self.size)))

    def observe(self, numbers: np.ndarray) -> np.ndarray:
        """The observations, (n, k), of the states with these numbers."""
        return np.stack(np.unravel_index(numbers, self.shape), axis=1)

    def index(self, observations: ArrayLike | Tensor) -> np.ndarray:
        """The numbers, (n,), of the states with these observations."""
        coordinates = np.asarray(observations).astype(np.int64).reshape(-1, len(self.shape))
        return np.asarray(np.ravel_multi_index(tuple(coordinates.T), self.shape))

    def start(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return self.observe(self._first.draw(np.zeros(count, dtype=np.int64), generator))

    def act(self, states: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return self._actions.draw(self.index(states), generator)

    def action_probabilities(self, states: np.ndarray) -> np.ndarray:
        return self.policy[self.index(states)]

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Step:
        here = self.index(states)
        there = self._successors.draw(here * self.action_count + actions, generator)
        noise = generator.uniform(-self.reward_noise, self.reward_noise, len(here))
        ended = generator.random(len(here)) < self.stop[there]
        return Step(self.observe(there), self.rewards[here, actions, there] + noise, ended)

    def features(self) -> FeatureMap:
        """One feature a state, or tiles on a grid."""
        if len(self.shape) == 1:
            return OneHot(self.size)
        return TileCoding(self.low, self.high)

    def true_values(self, states: ArrayLike | Tensor, *, seed: int = 0) -> Tensor:
        return torch.from_numpy(self.values[self.index(states)])

    def truth(self, count: int = 2000, *, seed: int = 0, rollouts: int | None = None) -> Truth:
        """Exact values at every state, weighted by the distribution of first states."""
        values = torch.tensor(self.values)
        return Truth(self.states, values, torch.tensor(self.first), torch.zeros_like(values))

    def visitation(self, start: ArrayLike, *, steps: int | None = None) -> np.ndarray:
        """The share of time, (S,), that episodes from `start` spend in each state.

        Episodes run to their end, or for at most `steps`.
        """
        origin = _probabilities(start, "start")
        if steps is not None:
            visits = origin
            for _ in range(steps - 1):
                visits = origin + visits @ self.chain
        elif self.terminates:
            visits = np.linalg.solve(np.eye(self.size) - self.chain.T, origin).clip(min=0)
        else:
            raise ValueError('Some episodes never end: set stop=, or use first="stationary".')
        return visits / visits.sum()

    def _reward_table(self, rewards: ArrayLike) -> np.ndarray:
        table, full = np.asarray(rewards, dtype=np.float64), self.transitions.shape
        if table.shape not in (full[:1], full[:2], full) or not np.isfinite(table).all():
            raise ValueError(f"rewards must be finite, of shape {full[:1]}, {full[:2]} or {full}.")
        return np.broadcast_to(table.reshape(table.shape + (1,) * (3 - table.ndim)), full)

    def _policy_table(self, policy: ArrayLike | None) -> np.ndarray:
        shape = (self.size, self.action_count)
        table = np.full(shape, 1 / self.action_count) if policy is None else np.asarray(policy)
        if table.ndim == 1:
            table = table[:, None] == np.arange(self.action_count)
        if table.shape != shape:
            raise ValueError(f"policy must be {shape} probabilities or {self.size} actions.")
        return _probabilities(table, "policy")

    def _first_distribution(self, first: First | None) -> np.ndarray:
        if first is None:
            first = "visitation" if self.terminates else "stationary"
        if not isinstance(first, str):
            if np.shape(first) != (self.size,):
                raise ValueError(f"first must hold {self.size} probabilities, one a state.")
            return _probabilities(first, "first")
        uniform = (self.stop < 1) / max((self.stop < 1).sum(), 1)
        if first == "uniform":
            return _probabilities(uniform, "first")
        if first == "visitation":
            return self.visitation(uniform)
        if first != "stationary":
            raise ValueError(f"first must be stationary, visitation or uniform, not {first!r}.")
        if self.terminates:
            raise ValueError('Episodes end, so nothing is stationary: use first="visitation".')
        balance = np.vstack([self.chain.T - np.eye(self.size), np.ones(self.size)])
        solution = np.linalg.lstsq(balance, np.eye(self.size + 1)[-1], rcond=None)[0].clip(min=0)
        return solution / solution.sum()


def _probabilities(values: ArrayLike, name: str) -> np.ndarray:
    table = np.asarray(values, dtype=np.float64)
    if table.ndim == 0 or not np.all(table >= 0) or not np.allclose(table.sum(axis=-1), 1):
        raise ValueError(f"{name} must be probabilities that sum to 1 along the last axis.")
    return table / table.sum(axis=-1, keepdims=True)


def _always_ends(chain: np.ndarray) -> bool:
    """Whether a termination can be reached from every state."""
    size = len(chain)
    backwards = np.zeros((size + 1, size + 1), dtype=bool)
    backwards[:size, :size] = chain.T > 0
    backwards[size, :size] = chain.sum(axis=1) < 1 - 1e-12
    return len(breadth_first_order(backwards, size, return_predecessors=False)) == size + 1
