"""A user's policy, read as probabilities of discrete actions or as a law of continuous ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..data.checks import as_numbers
from ..data.clock import Clock
from ..features.base import call_on, output_of
from ..features.discrete import as_indices
from ..features.numbers import row_keys
from ..features.saveable import Saveable

MOST_UNUSED_CODES = 1000
BLOCK = 2**20  # probabilities that are held at a time
DRAWS = 4  # of a random continuous action, whose mean stands for its expectation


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

    def likelihood(self, observations: Tensor, actions: Tensor) -> Tensor:
        """(n,) the probability of each action."""
        taken, rows = as_indices(actions, self.actions, "action"), BLOCK // self.actions + 2
        blocks = (x.tensor_split(len(taken) // rows + 1) for x in (observations, taken[:, None]))
        return torch.cat(
            [self(part).gather(1, own)[:, 0] for part, own in zip(*blocks, strict=True)]
        )


@dataclass
class ContinuousPolicy(Saveable, name="continuous_policy"):
    """A user's policy, which gives (n, ``width``) actions or, if ``random``, their distribution."""

    policy: Callable[[Tensor], Any]
    width: int
    random: bool
    clock: Clock | None = None

    def arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    @torch.no_grad()
    def draws(self, observations: Tensor) -> Tensor:
        """(draws, n, width) actions. The same batch gives the same ones."""
        states = observations if self.clock is None else self.clock.detach(observations)
        if self.random:
            law = output_of(self.policy, states)
            with torch.random.fork_rng(None if torch.cuda.is_initialized() else []):
                seed = int(row_keys(states[:64].reshape(len(states[:64]), -1)).sum()) % 2**62
                torch.default_generator.manual_seed(seed)
                if torch.cuda.is_initialized():
                    torch.cuda.manual_seed_all(seed)
                actions = law.sample((DRAWS,))
        else:
            actions = call_on(self.policy, states)[None]
        if actions[0].numel() != len(states) * self.width:
            raise ValueError(
                f"policy gave actions of shape {tuple(actions.shape[1:])} for {len(states)} "
                f"observations. The logged actions are continuous: give {self.width} for each."
            )
        actions = as_numbers(actions, "The output of policy")
        return actions.reshape(-1, len(states), self.width).to(states.device, torch.float64)

    @torch.no_grad()
    def likelihood(self, observations: Tensor, actions: Tensor) -> Tensor:
        """(n,) the density of each action, which is 0 outside the distribution's support."""
        states = observations if self.clock is None else self.clock.detach(observations)
        law = output_of(self.policy, states)
        with torch.random.fork_rng(None if torch.cuda.is_initialized() else []):
            some = law.sample()  # stands in for an action that the distribution would refuse
        given = actions.reshape(some.shape).to(some)
        inside = law.support.check(given).reshape(len(states), -1).all(1)
        given = torch.where(inside.reshape(-1, *[1] * (given.ndim - 1)), given, some)
        logs = law.log_prob(given).reshape(len(states), -1).double().sum(1)
        return (logs.exp().nan_to_num(0.0) * inside).to(actions.device)


Target = TargetPolicy | ContinuousPolicy


def joined(states: Tensor, actions: Tensor) -> Tensor:
    """(n, k) states and continuous actions, side by side."""
    return torch.cat([part.reshape(len(part), -1).double() for part in (states, actions)], 1)


def continuous_policy(
    policy: Callable[[Tensor], Any], states: Tensor, actions: Tensor, clock: Clock | None
) -> ContinuousPolicy | None:
    """The policy as one of continuous actions, or None if these logged actions are numbered."""
    output, width = output_of(policy, states), actions[0].numel()
    numbered = torch.equal(actions, actions.long().to(actions))
    random = isinstance(output, Distribution)
    counted = random and output.support.is_discrete
    if counted and not numbered:
        raise ValueError(
            "policy gives a distribution of discrete actions, but the logged actions are not "
            "whole numbers. Number them 0, 1, 2 and so on."
        )
    if counted or (numbered and not random):
        return None
    return ContinuousPolicy(policy, width, random, clock)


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
