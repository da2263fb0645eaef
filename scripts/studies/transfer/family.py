"""A task, its features, and the neighbouring tasks that its priors are fitted to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pacrl_torch.domains.base import Domain, Step
from pacrl_torch.features.base import FeatureMap

NEIGHBOURS = ("near", "far", "partial", "unrelated")
PRIORS = (*NEIGHBOURS, "none")


@dataclass(frozen=True)
class Family:
    """One family of the suite. A prior is LSTD on a large sample of a neighbour.

    Attributes:
        domain: the task to evaluate.
        features: shared by the task and its neighbours.
        length: the steps of a logged trajectory; None for whole episodes.
        near, far: the same world with slightly and with strongly changed dynamics or rewards.
        partial: the same task in one part of the space, and another elsewhere.
        unrelated: another task on the same states.
    """

    domain: Domain
    features: FeatureMap
    length: int | None
    near: Domain
    far: Domain
    partial: Domain
    unrelated: Domain


class Simulator(Domain):
    """A chain given by two functions on NumPy batches. ``declared`` sets attributes of `Domain`."""

    action_count = 1

    def __init__(
        self,
        start: Callable[[int, np.random.Generator], np.ndarray],
        move: Callable[[np.ndarray, np.random.Generator], Step],
        **declared: Any,
    ) -> None:
        self._start, self._move = start, move
        vars(self).update(declared)

    def start(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return self._start(count, generator)

    def act(self, states: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return np.zeros(len(states), dtype=np.int64)

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Step:
        return self._move(states, generator)

    def features(self) -> FeatureMap:
        raise NotImplementedError("A family names its own features.")
