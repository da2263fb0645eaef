"""The policy that takes the action of highest value, for a Q-function in any form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.checks import as_numbers
from ..data.transitions import Transitions
from ..features.base import evaluation_copy
from ..features.scaling import standardiser
from .candidates import Candidate, call, pair_of, precomputed


def greedy(
    q: Candidate, *, data: Transitions | None = None, actions: Any = None
) -> Callable[[Any], Tensor]:
    """The policy that maps (n, ...) observations to the (n,) actions of highest Q.

    Ties go to the first action. A module is copied, so further training does not change the policy.

    Args:
        q: a function or module from observations to (n, actions) values, a (states, actions)
            table, a pair (Q(s), Q(s′)) of precomputed values, or a critic Q(s, a).
        data: for a pair, the rows on which it was computed. In any other state the policy acts
            as in the nearest of theirs.
        actions: for a critic, the (m, k) actions to choose among; the policy gives (n, k). If the
            critic has an actor, pass that to `select_policy` instead.

    Example:
        >>> greedy([[0.0, 1.0, 0.5], [2.0, 1.0, 0.0]])([1, 0]).tolist()
        [0, 1]
    """
    if actions is not None:
        if not callable(q):
            raise ValueError("actions is for a critic, which is a function of (states, actions).")
        return BestOf(evaluation_copy(q), as_numbers(actions, "actions"))
    if callable(q):
        return Greedy(evaluation_copy(q))
    if not precomputed(q):
        return Greedy(torch.as_tensor(q).detach().clone())
    if data is None:
        raise ValueError(
            "A pair (Q(s), Q(s')) does not say which states it belongs to. Pass greedy(q, "
            "data=data), or the Q-function itself."
        )
    states = torch.cat([data.observations, data.next_observations])
    return Greedy(_at_nearest(states, torch.cat(pair_of(q, data))))


@dataclass(frozen=True, eq=False)
class Greedy:
    """Takes the column of ``q`` that is highest."""

    q: Candidate

    def __call__(self, observations: Any) -> Tensor:
        return _best(self._values(observations))

    def probabilities(self, observations: Any, *, fewest: int) -> Tensor:
        """The same as (n, actions) probabilities, for at least ``fewest`` actions."""
        values = self._values(observations)
        return torch.nn.functional.one_hot(_best(values), max(values.shape[1], fewest))

    def _values(self, observations: Any) -> Tensor:
        states = as_numbers(observations, "observations")
        try:
            values = call(self.q, states)
        except TypeError as error:
            raise ValueError(
                f"q could not be called on observations alone: {error}. For a critic Q(s, a), "
                "pass its actor as the policy, or greedy(q, actions=...) with actions to try."
            ) from error
        if values.ndim != 2:
            raise ValueError(
                f"q gave shape {tuple(values.shape)}. A greedy policy needs a value for each "
                f"action: ({len(states)}, actions)."
            )
        return values


@dataclass(frozen=True, eq=False)
class BestOf:
    """Takes the one of ``actions`` that a critic values most."""

    critic: Callable[[Tensor, Tensor], Any]
    actions: Tensor

    def __call__(self, observations: Any) -> Tensor:
        states = as_numbers(observations, "observations")
        options = self.actions.to(states.device)
        given = options.to(states) if states.is_floating_point() else options
        columns = [call(self.critic, states, a.expand(len(states), *a.shape)) for a in given]
        return options[_best(torch.stack(columns, 1).reshape(len(states), -1))]


def _best(values: Tensor) -> Tensor:
    if values.isnan().any():
        raise ValueError("q gave NaN, so it has no greedy action. Its training may have diverged.")
    return values.argmax(1)


def _at_nearest(states: Tensor, values: Tensor) -> Callable[[Tensor], Tensor]:
    """The function that gives each observation the values of the nearest of these states."""
    from scipy.spatial import KDTree  # slow to import

    points = states.reshape(len(states), -1).double().cpu()
    standardise = standardiser(points)
    tree = KDTree(standardise(points))

    def function(observations: Tensor) -> Tensor:
        given = observations.reshape(len(observations), -1).double().cpu()
        return values[tree.query(standardise(given).clamp(-1e6, 1e6))[1]]

    return function
