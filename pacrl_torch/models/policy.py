"""A user's policy, read as probabilities over discrete actions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.checks import as_numbers
from ..data.clock import Clock
from ..features.base import call_on
from ..features.saveable import Saveable

MOST_UNUSED_CODES = 1000


@dataclass
class TargetPolicy(Saveable, name="policy"):
    """A user's policy, which gives (n, actions) probabilities or (n,) actions.

    With a ``clock``, states end in their step, which the user's function does not get.
    """

    policy: Callable[[Tensor], Any]
    actions: int
    clock: Clock | None = None

    def arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    def __call__(self, observations: Tensor) -> Tensor:
        """(n, actions) probabilities."""
        states = observations if self.clock is None else self.clock.detach(observations)
        with torch.no_grad():
            output = call_on(self.policy, states)
        return as_probabilities(output, len(observations), self.actions)


def as_probabilities(output: Tensor, rows: int, actions: int) -> Tensor:
    """Check a policy's output, and return it as (rows, actions) float64 probabilities."""
    output = as_numbers(output, "The output of policy").double()
    # With a single action, a column of ones is its probability and a column of zeros its number.
    if output.shape == (rows,) or (output.shape == (rows, 1) and (actions > 1 or not output.any())):
        chosen = output.reshape(rows, 1) == torch.arange(actions, device=output.device)
        if not (known := chosen.any(1)).all():
            raise ValueError(
                f"policy chose the action {float(output[~known][0]):g}, but only the whole numbers "
                f"0 to {actions - 1} are known. Number each action from 0, and count all of them."
            )
        return chosen.double()
    if (
        output.shape != (rows, actions)
        or (output < 0).any()
        or ((output.sum(1) - 1).abs() > 1e-4).any()
    ):
        raise ValueError(
            f"policy must give one action, or {actions} probabilities that add up to 1, for each "
            f"of {rows} observations. It gave shape {tuple(output.shape)}; apply a softmax to "
            "logits, and an argmax to action values."
        )
    return output / output.sum(1, keepdim=True)


def count_actions(logged: Tensor, *outputs: Tensor) -> int:
    """How many actions there are, going by the logged ones and by what policies gave.

    That is the width of the probabilities, if any are given; else one more than the largest code.
    """
    widths = [output.shape[1] for output in outputs if output.ndim == 2 and output.shape[1] > 1]
    # A column of ones beside logs of action 0 alone is that action's probability.
    codes = [part for part in outputs if part.ndim < 2 or (part.shape[1] == 1 and logged.any())]
    parts = (as_numbers(part, "The output of policy").flatten().long() for part in codes)
    used = torch.cat([logged.flatten().long(), *parts]).unique()
    count, width = int(used[-1]) + 1, max(widths, default=0)
    if count > max(len(used) + MOST_UNUSED_CODES, width):
        raise ValueError(
            f"The actions are numbered up to {count - 1:,}, but only {len(used):,} numbers occur. "
            "Number them 0, 1, 2 and so on, as numpy.unique(actions, return_inverse=True) does."
        )
    return max(count, width)
