"""Any domain as a Gymnasium environment."""

from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium import spaces

if TYPE_CHECKING:
    from .base import Domain


class DomainEnv(gymnasium.Env[np.ndarray, np.int64]):
    """One copy of a domain's batched dynamics. `reset` draws one of the domain's first states.

    Episodes are never truncated; wrap the environment in `gymnasium.wrappers.TimeLimit` for that.
    """

    def __init__(self, domain: "Domain") -> None:
        self.domain = domain
        self.action_space = spaces.Discrete(domain.action_count)
        self.observation_space = spaces.Box(domain.low, domain.high, dtype=domain.low.dtype.type)
        self._states: np.ndarray | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._states = self.domain.start(1, self.np_random)
        return self._states[0].copy(), {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._states is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if not self.action_space.contains(action):
            raise ValueError(f"The action must be in {self.action_space}, not {action!r}.")
        self._states, rewards, ended = self.domain.step(
            self._states, np.array([action]), self.np_random
        )
        return self._states[0].copy(), float(rewards[0]), bool(ended[0]), False, {}

    def policy(self, observation: np.ndarray) -> np.int64:
        """The action of the policy that the domain evaluates."""
        return np.int64(self.domain.act(observation[None], self.np_random)[0])
