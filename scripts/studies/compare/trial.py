"""One sample and one target, as the plain arrays that every rival reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from pacrl_torch import Transitions

from .tasks import Task, density, draw

DRAWS = 8  # of a continuous target's action, to average over at each state


@dataclass
class Trial:
    """The logs of a task, and the target "near" or "far"."""

    task: Task
    data: Transitions
    target: str

    @cached_property
    def actions(self) -> np.ndarray:
        assert self.data.actions is not None
        return self.data.actions.numpy()

    @property
    def discrete(self) -> bool:
        return self.actions.dtype.kind != "f"

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's episode, counted from 0, and its step."""
        first = np.diff(np.asarray(self.data.episode_ids), prepend=-1) != 0
        episodes = first.cumsum() - 1
        return episodes, np.arange(len(first)) - np.flatnonzero(first)[episodes]

    @cached_property
    def ended(self) -> np.ndarray:
        """(n,) whether no reward follows the row, by a termination or at the horizon."""
        return self.data.terminations.numpy() | (self.places[1] + 1 == (self.task.horizon or -1))

    @cached_property
    def logged(self) -> np.ndarray:
        """(n,) the logger's probability or density of each row's action."""
        return np.asarray(self.data.logged_probabilities())

    @cached_property
    def output(self) -> Any:
        """What the target gives at each row's observation."""
        return self.task.targets[self.target](self.data.observations)

    @cached_property
    def ratios(self) -> np.ndarray:
        """(n,) the target's probability over the logger's; 0 for a fixed continuous action."""
        if self.discrete:
            return np.asarray(self.output)[np.arange(len(self.data)), self.actions] / self.logged
        if isinstance(self.output, Distribution):
            return density(self.output, self.actions) / self.logged
        return np.zeros(len(self.data))

    @cached_property
    def weights(self) -> np.ndarray:
        """(episodes, steps) the products of ratios so far, which stay put after the end."""
        return self.padded(self.ratios, 1.0).cumprod(1)

    @cached_property
    def discounts(self) -> np.ndarray:
        return self.task.gamma ** np.arange(self.places[1].max() + 1)

    @property
    def effective_share(self) -> float:
        """The effective number of episodes under the products of ratios, over their number."""
        last = self.weights[:, -1]
        return float(last.mean() ** 2 / np.mean(last**2)) if last.any() else 0.0

    def padded(self, values: np.ndarray, fill: float = 0.0) -> np.ndarray:
        """(n,) values as (episodes, steps)."""
        table = np.full([index.max() + 1 for index in self.places], fill)
        table[self.places] = values
        return table

    def choices(self, observations: Tensor) -> np.ndarray:
        """The target's (n, actions) probabilities, or (n, `DRAWS`, j) continuous actions."""
        output, generator = self.task.targets[self.target](observations), np.random.default_rng(0)
        if self.discrete:
            return np.asarray(output)
        return np.stack([draw(output, generator) for _ in range(DRAWS)], axis=1)
