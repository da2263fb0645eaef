"""The step number as part of the state, for tasks that end after a fixed number of steps."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .episodes import Episodes


@dataclass(frozen=True)
class Clock:
    """Appends the step to an observation, and takes it off again.

    Attributes:
        horizon: the task ends after this many steps.
        shape, dtype: of one observation without its step; ``dtype`` is a name in torch.
    """

    horizon: int
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def of(horizon: int, observations: Tensor) -> "Clock":
        """The clock for observations like these."""
        name = str(observations.dtype).removeprefix("torch.")
        return Clock(horizon, tuple(observations.shape[1:]), name)

    def attach(self, observations: Tensor, steps: Tensor) -> Tensor:
        """(n, k + 1) flat observations, then ``steps``, in a type that holds both exactly."""
        wide = torch.float64 if observations.is_floating_point() else torch.int64
        flat = observations.reshape(len(observations), -1).to(wide)
        return torch.cat([flat, steps.to(flat).expand(len(flat))[:, None]], 1)

    def detach(self, states: Tensor) -> Tensor:
        """The observations as they were."""
        dtype = vars(torch)[self.dtype]
        own = dtype if dtype.is_floating_point == states.is_floating_point() else states.dtype
        return states[:, :-1].reshape(len(states), *self.shape).to(own)

    def timed(self, episodes: Episodes) -> Episodes:
        """The same episodes with steps in their states, terminated at the horizon."""
        if (longest := int(episodes.lengths.max())) > self.horizon:
            advice = episodes.select(episodes.lengths > self.horizon).join_advice()
            raise ValueError(
                f"An episode has {longest} steps, more than finite_horizon={self.horizon}. Pass "
                f"the number of steps after which the task itself ends.{advice}"
            )
        if episodes.unknown:
            raise ValueError(f"finite_horizon counts each episode's steps, but {episodes.unknown}.")
        data, steps = episodes.data[:], episodes.steps
        data.observations = self.attach(data.observations, steps)
        data.next_observations = self.attach(data.next_observations, steps + 1)
        data.terminations = data.terminations | (steps + 1 == self.horizon)
        return replace(episodes, data=data)
