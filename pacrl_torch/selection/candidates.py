"""Calling candidates and policies, in whichever form they come."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.checks import check_actions
from ..data.transitions import Transitions
from ..features.base import call_on
from ..features.network import evaluating

# A callable or module; a (Q(s), Q(s')) pair of (n, actions) arrays; a (states, actions) table; or
# a (Q-function, policy) pair.
Candidate = Any
# A callable or module, or its output at the next observations.
Policy = Any

BATCH_ENTRIES = 2**19  # a batch of observations or of action values holds one to two times as many
BATCH_ROWS = (64, 2**14)  # but no fewer rows than the first, and no more than the second


def batches(rows: Tensor, width: int = 1) -> tuple[Tensor, ...]:
    """Even batches, for results this wide. None is a lone row, which NumPy takes for a scalar."""
    size = BATCH_ENTRIES // max(rows.shape[1:].numel(), width)
    return rows.tensor_split(max(len(rows) // min(max(size, BATCH_ROWS[0]), BATCH_ROWS[1]), 1))


def pair_of(q: Candidate, data: Transitions) -> list[Tensor]:
    """Precomputed values at the observations and the next observations, each (n, actions)."""
    parts = [as_array(part).to(data.rewards.device) for part in q]
    if parts[0].shape != parts[1].shape or parts[0].shape[:1] != (len(data),) or parts[0].ndim > 2:
        shapes = " and ".join(str(tuple(part.shape)) for part in parts)
        raise ValueError(f"it gave shapes {shapes}, not ({len(data)}, actions)")
    return [part.reshape(len(data), -1) for part in parts]


def call(function: Any, observations: Tensor, actions: Tensor | None = None) -> Tensor:
    """Apply a callable, a module or a table of integer states, in batches and without gradients.

    A module runs in evaluation mode, on its own device and in its own precision. A critic gets
    the `actions` as its second argument.
    """
    if not callable(function):
        return _look_up(as_array(function).to(observations.device), observations)
    parts, outputs = batches(observations), []
    taken = [None] * len(parts) if actions is None else actions.tensor_split(len(parts))
    with torch.no_grad(), evaluation_mode(function):
        for batch, own in zip(parts, taken, strict=True):
            output = call_on(function if own is None else _AtActions(function, own), batch)
            if output.shape[:1] != batch.shape[:1]:
                raise ValueError(
                    f"the function gave shape {tuple(output.shape)} for {len(batch)} rows"
                )
            outputs.append(output)
    return torch.cat(outputs)


class _AtActions(torch.nn.Module):
    """A critic Q(s, a) at fixed actions, as a function of the observations alone."""

    def __init__(self, critic: Callable[[Tensor, Tensor], Any], actions: Tensor) -> None:
        super().__init__()
        self.critic, self.actions = critic, actions

    def forward(self, observations: Tensor) -> Any:
        like = next(self.parameters(), self.actions)
        return self.critic(observations, self.actions.to(like, copy=True))


def evaluation_mode(function: Any) -> AbstractContextManager[None]:
    """Turn off dropout and the like for a while, if this is a module."""
    return evaluating(function) if isinstance(function, torch.nn.Module) else nullcontext()


def with_policy(candidate: Candidate) -> bool:
    """Whether this is a (Q-function, policy) pair."""
    return isinstance(candidate, tuple | list) and len(candidate) == 2 and callable(candidate[1])


def has_continuous_actions(data: Transitions) -> bool:
    """Whether the actions are anything but the numbers 0, 1, 2 and so on."""
    actions = data.actions
    if actions is None:
        return False
    return actions[0].numel() > 1 or bool(((actions != actions.long()) | (actions < 0)).any())


def next_choices(policy: Policy | None, data: Transitions) -> Tensor | None:
    """What the policy does at the next observations; None stands for the greedy action."""
    if policy is None:
        return None
    if callable(policy):
        return call(policy, data.next_observations)
    return as_array(policy).to(data.rewards.device)


def state_values(q_values: Tensor, odds: Tensor | None) -> Tensor:
    """(n,) float64: the best of (n, actions) values, or their mean under a policy's odds."""
    if odds is None:
        return q_values.amax(1).double()
    return (q_values * odds).masked_fill_(odds == 0, 0).sum(1)


def logged_actions(data: Transitions) -> Tensor:
    """The (n,) int64 actions; zeros if the data has none."""
    if data.actions is None:
        return data.rewards.new_zeros(len(data), dtype=torch.int64)
    return check_actions(data.actions)


def as_array(values: Any) -> Tensor:
    """A tensor outside any graph."""
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def precomputed(q: Candidate) -> bool:
    """Whether this is a pair (Q(s), Q(s')), and neither a function nor a table."""
    return not callable(q) and len(q) == 2 and (isinstance(q, tuple) or np.ndim(q[0]) == 2)


def _look_up(table: Tensor, observations: Tensor) -> Tensor:
    states = observations.reshape(len(observations), -1)
    if states.shape[1] != 1 or not ((states == states.long()) & (states >= 0)).all():
        raise ValueError("a single array is a table of numbered states; pass (Q(s), Q(s')) instead")
    if states.max() >= len(table):
        raise ValueError(f"its table has {len(table)} rows but a state is {int(states.max())}")
    return table[states[:, 0].long()]
