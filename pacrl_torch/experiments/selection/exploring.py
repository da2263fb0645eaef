"""Random exploration on top of any domain's policy."""

import numpy as np

from ...domains.base import Domain, Step
from ...features.base import FeatureMap


class Exploring(Domain):
    """A domain whose policy takes a uniformly random action with probability `epsilon`.

    Control needs logs of every action, which a domain's own policy may never take.
    """

    def __init__(self, domain: Domain, *, epsilon: float = 0.5) -> None:
        if not 0 <= epsilon <= 1:
            raise ValueError(f"exploration must be a probability, not {epsilon}.")
        self.domain, self.epsilon = domain, epsilon
        self.gamma, self.low, self.high = domain.gamma, domain.low, domain.high
        self.action_count, self.terminates = domain.action_count, domain.terminates
        self.true_value_rollouts = domain.true_value_rollouts

    def start(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return self.domain.start(count, generator)

    def act(self, states: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        random = generator.integers(self.action_count, size=len(states))
        explores = generator.random(len(states)) < self.epsilon
        return np.where(explores, random, self.domain.act(states, generator))

    def action_probabilities(self, states: np.ndarray) -> np.ndarray | None:
        own = self.domain.action_probabilities(states)
        return None if own is None else (1 - self.epsilon) * own + self.epsilon / self.action_count

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Step:
        return self.domain.step(states, actions, generator)

    def features(self) -> FeatureMap:
        return self.domain.features()
