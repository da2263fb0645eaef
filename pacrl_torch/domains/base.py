"""What every simulator offers: trajectories, true values, features and a source task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..data.checks import check_count
from ..data.ranges import ReturnRange
from ..data.transitions import Transitions
from ..features.base import FeatureMap
from .truth import Truth

if TYPE_CHECKING:
    from .environment import DomainEnv

# A rollout for a true value stops once the discount has fallen this far.
NEGLIGIBLE_DISCOUNT = 1e-6
MAX_EPISODE_STEPS = 100_000


class Step(NamedTuple):
    """One step of n copies of a domain: (n, k), (n,) and (n,) arrays."""

    next_states: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray


class Domain(ABC):
    """A Markov decision process, the policy to evaluate in it, and where trajectories start.

    A subclass gives `start`, `act` and `step` on NumPy batches, and `features`. The observation
    is the whole state. Everything else is derived from those and returns tensors.

    Attributes:
        gamma: the discount.
        low, high: (k,) corners of the box that holds the observations.
        action_count: actions are the integers below it.
        reward_range, return_range: what to declare to `evaluate`; one of them may be None.
        stationary: whether first states follow a ρ with ρP ≤ ρ.
        assumptions: what a certificate on this domain's data rests on, besides the library's own.
        terminates: whether every episode ends.
        true_value_rollouts: returns averaged for one true value; 1 only where nothing is random.
    """

    gamma: float
    low: np.ndarray
    high: np.ndarray
    action_count: int
    reward_range: tuple[float, float] | None = None
    return_range: tuple[float, float] | None = None
    stationary: bool = False
    assumptions: tuple[str, ...] = ()
    terminates: bool = False
    true_value_rollouts: int = 64

    def __init_subclass__(cls) -> None:
        # A class that acts in its own way does not inherit another policy's probabilities.
        if "act" in vars(cls) and "action_probabilities" not in vars(cls):
            cls.action_probabilities = Domain.action_probabilities  # type: ignore[method-assign]

    @abstractmethod
    def start(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Draw `count` independent first states, (count, k)."""

    @abstractmethod
    def act(self, states: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Draw the policy's actions, (n,) integers."""

    @abstractmethod
    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Step:
        """Advance every state by one step, independently, leaving `states` as it is."""

    @abstractmethod
    def features(self) -> FeatureMap:
        """The default features, fixed without any sample that will be certified."""

    def action_probabilities(self, states: np.ndarray) -> np.ndarray | None:
        """The probabilities with which `act` draws, (n, action_count); None if they are unknown."""
        return None

    def source(self) -> "Domain":
        """The related task from which a prior is learnt; by default this very task."""
        return self

    def environment(self) -> "DomainEnv":
        """The domain as a Gymnasium environment."""
        from .environment import DomainEnv

        return DomainEnv(self)

    @property
    def value_range(self) -> ReturnRange:
        """The range of returns, whichever way it was declared."""
        declared = ReturnRange.declare(self.gamma, self.reward_range, self.return_range)
        if declared is None:
            raise ValueError(f"{type(self).__name__} must set reward_range or return_range.")
        return declared

    def first_states(self, count: int, *, seed: int) -> Tensor:
        """`count` independent first states, (count, k)."""
        check_count(count, "count")
        return torch.from_numpy(self.start(count, np.random.default_rng(seed)))

    def sample(
        self, trajectories: int, length: int | None, *, seed: int, rollouts: int = 1
    ) -> Transitions:
        """Log the policy from `trajectories` independent first states.

        Args:
            trajectories: the number of independent units.
            length: episodes are truncated after this many steps; None runs them to their end.
            seed: one seed gives one sample.
            rollouts: episodes from each first state. With more than one (double sampling), those
                of one start share a `group_ids` value.
        """
        check_count(trajectories, "trajectories")
        check_count(rollouts, "rollouts")
        if length is not None:
            check_count(length, "length")
        elif not self.terminates:
            raise ValueError(f"Episodes of this {type(self).__name__} never end: give a length.")
        generator = np.random.default_rng(seed)
        first = self.start(trajectories, generator).repeat(rollouts, axis=0)
        steps = [
            (episodes, states, actions, *step)
            for episodes, states, actions, step in self.walk(first, length, generator)
        ]
        columns = [np.concatenate(column) for column in zip(*steps, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        episodes, states, actions, next_states, rewards, ended = (part[order] for part in columns)
        last = np.append(episodes[1:] != episodes[:-1], True)
        return Transitions(
            observations=torch.from_numpy(states),
            actions=torch.from_numpy(actions),
            rewards=torch.from_numpy(rewards),
            next_observations=torch.from_numpy(next_states),
            terminations=torch.from_numpy(ended),
            truncations=torch.from_numpy(last & ~ended),
            episode_ids=torch.from_numpy(episodes),
            group_ids=torch.from_numpy(episodes // rollouts) if rollouts > 1 else None,
            action_probabilities=self.action_probabilities(states),
        )

    def walk(
        self, states: np.ndarray, length: int | None, generator: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, Step]]:
        """Follow the policy. Yield (episodes still running, states, actions, step) at each time."""
        episodes = np.arange(len(states))
        for _ in range(MAX_EPISODE_STEPS if length is None else length):
            actions = self.act(states, generator)
            step = self.step(states, actions, generator)
            yield episodes, states, actions, step
            states = step.next_states
            if step.terminations.any():
                episodes, states = episodes[~step.terminations], states[~step.terminations]
            if len(episodes) == 0:
                return
        if length is None:
            raise ValueError(f"An episode outlasted {MAX_EPISODE_STEPS:,} steps: give a length.")

    def returns(self, states: ArrayLike | Tensor, *, rollouts: int, seed: int) -> Tensor:
        """Discounted returns of independent long rollouts, (n, rollouts)."""
        check_count(rollouts, "rollouts")
        first = np.asarray(states, dtype=self.low.dtype).reshape(-1, len(self.low))
        first = first.repeat(rollouts, axis=0)
        length = None
        if self.gamma < 1:
            length = math.ceil(math.log(NEGLIGIBLE_DISCOUNT, max(self.gamma, NEGLIGIBLE_DISCOUNT)))
        total = np.zeros(len(first))
        # A stream of its own: the same seed may have drawn `states`.
        generator = np.random.default_rng([seed, 1])
        for time, (episodes, _, _, step) in enumerate(self.walk(first, length, generator)):
            total[episodes] += self.gamma**time * step.rewards
        return torch.from_numpy(total.reshape(-1, rollouts))

    def true_values(self, states: ArrayLike | Tensor, *, seed: int = 0) -> Tensor:
        """V^π at `states`, (n,). To measure an error use `truth`, which allows for their noise."""
        return self.returns(states, rollouts=self.true_value_rollouts, seed=seed).mean(dim=1)

    def truth(self, count: int = 2000, *, seed: int = 0, rollouts: int | None = None) -> Truth:
        """True values at `count` first states, with the Monte Carlo variance of each."""
        rollouts = self.true_value_rollouts if rollouts is None else rollouts
        if rollouts == 1 and self.true_value_rollouts > 1:
            raise ValueError("One rollout cannot show its own noise: ask for 2 or more rollouts.")
        check_count(count, "count")
        # Not the states that `sample` starts from under the same seed.
        states = torch.from_numpy(self.start(count, np.random.default_rng([seed, 2])))
        returns = self.returns(states, rollouts=rollouts, seed=seed)
        values = returns.mean(dim=1)
        noise = returns.var(dim=1) / rollouts if rollouts > 1 else torch.zeros_like(values)
        return Truth(states, values, torch.full_like(values, 1 / count), noise)
