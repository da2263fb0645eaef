"""The Q-functions that the learners return, and the actions on which the logs inform them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.checks import as_numbers, check_count, check_gamma
from ..data.transitions import Transitions
from ..features.base import FeatureMap
from ..models.policy import as_probabilities, count_actions
from .candidates import Policy, logged_actions, next_choices
from .regression.base import Covariates, Predictor
from .sample import as_vectors


class LinearQ(torch.nn.Module):
    """Q(s, ·) = φ(s)ᵀW, for (d, actions) weights W. One more row, if there is one, is added."""

    weights: Tensor

    def __init__(self, features: FeatureMap, weights: Tensor) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("weights", weights)

    def forward(self, observations: Any) -> Tensor:
        """Map (n, ...) observations to (n, actions) values, on the observations' device."""
        states, size = as_numbers(observations, "observations"), self.features.size
        weights = self.weights.to(states.device)
        values = self.features.values(states, weights[:size])
        return values if len(weights) == size else values + weights[size]


class LoggedActions:
    """The actions and discounts of the data. A learner fits logged actions alone, renumbered.

    Attributes:
        codes: The actions that were logged, rising.
        taken: (n,) each row's place among them.
        count: The number of actions, logged or not.
        odds: (n, logged) the policy's probabilities at the next observations, or None. What it
            gives to other actions is spread evenly.
        gap: The size of the largest reward, or 1 if all are 0.
        discounts: (n,) γ, or 0 after a termination.
    """

    def __init__(
        self,
        data: Transitions,
        gamma: float,
        policy: Policy | None,
        actions: int | None,
        *,
        finite: bool = False,
        part: bool = False,
    ) -> None:
        """A ``finite`` number of steps needs no discount; a ``part`` of logs may lack an action."""
        self.discounts = check_gamma(gamma) * (~data.terminations).double()
        if not finite and self.discounts.min() == 1:
            raise ValueError(
                "With gamma = 1 and no termination in the data, the value is undefined. Mark the "
                "terminations, or pass a gamma below 1."
            )
        self.codes, self.taken = logged_actions(data).unique(return_inverse=True)
        choices, self.odds = next_choices(policy, data), None
        if actions is None:
            actions = count_actions(self.codes, *([] if choices is None else [choices]))
        elif check_count(actions, "actions") <= (last := int(self.codes[-1])):
            raise ValueError(f"actions is {actions}, but the data holds action {last}.")
        self.count, self.gap = actions, float(data.rewards.abs().max()) or 1.0
        if choices is not None:
            odds = as_probabilities(choices, len(data), actions)
            if not part and (refusal := unlogged(odds[~data.terminations], self.codes)):
                raise ValueError(refusal)
            odds = odds[:, self.codes]
            self.odds = odds + (1 - odds.sum(1, keepdim=True)).clamp_min(0) / len(self.codes)

    def widen(self, columns: Tensor, constant: Tensor | float = 1.0) -> Tensor:
        """Columns for all actions. One never logged gets the others' mean, less a whole reward.

        It thus never has the largest value. ``constant`` is the column of the function 1.
        """
        every = (columns.mean(1) - self.gap * constant)[:, None].repeat(1, self.count)
        return every.index_copy_(1, self.codes.to(columns.device), columns)


@dataclass(frozen=True)
class RegressedQ:
    """Q(s, ·) from a regressor's fit to states, less an offset, and actions; plus a constant."""

    predict: Predictor
    constant: float
    logged: LoggedActions
    offset: Tensor | None

    def __call__(self, observations: Any) -> Tensor:
        """Map (n, ...) observations to (n, actions) values."""
        states = as_vectors(as_numbers(observations, "observations"), self.offset)
        zeros = states.new_zeros(len(states), dtype=torch.int64)
        places = range(len(self.logged.codes))
        columns = [self.predict(Covariates(states, zeros + place)) for place in places]
        return self.logged.widen(torch.cat(columns, dim=1) + self.constant)


def unlogged(odds: Tensor, codes: Tensor) -> str | None:
    """Why a policy with these (n, actions) odds has no value, if it leaves the logged actions."""
    wanted = odds.any(0).index_fill_(0, codes.to(odds.device), False)
    if not wanted.any():
        return None
    return (
        f"A policy takes action {int(wanted.nonzero()[0])}, which the data never does, so its "
        "value is unknown. Log that action, or give it probability 0."
    )
