"""Batch learners that produce candidates: fitted Q-iteration and LSPI."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..bellman.solver import solve_lstd
from ..data.checks import as_numbers, check_at_least, check_count, check_gamma
from ..data.transitions import Transitions
from ..features.base import FeatureMap, as_features
from ..models.policy import as_probabilities, count_actions
from .candidates import Policy, logged_actions, next_choices
from .regression.base import Covariates, Predictor, Regressor
from .sample import state_values

Features = Callable[[Tensor], Any]

MAX_UNKNOWNS = 8192  # the side of the largest dense system that a learner will solve


class LinearQ(torch.nn.Module):
    """Q(s, ·) = φ(s)ᵀW, for (d, actions) weights W."""

    weights: Tensor

    def __init__(self, features: FeatureMap, weights: Tensor) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("weights", weights)

    def forward(self, observations: Any) -> Tensor:
        """Map (n, ...) observations to (n, actions) values."""
        return self.features.values(as_numbers(observations, "observations"), self.weights)


class RegressedQ:
    """Q(s, ·) from a regressor's fit to states and actions."""

    def __init__(self, predict: Predictor, actions: int) -> None:
        self.predict, self.actions = predict, actions

    def __call__(self, observations: Any) -> Tensor:
        """Map (n, ...) observations to (n, actions) values."""
        states = as_numbers(observations, "observations").reshape(len(observations), -1).double()
        zeros = states.new_zeros(len(states), dtype=torch.int64)
        columns = [self.predict(Covariates(states, zeros + a)) for a in range(self.actions)]
        return torch.cat(columns, dim=1)


@torch.no_grad()
def fitted_q_iteration(
    data: Transitions,
    features: Features | Regressor,
    *,
    gamma: float,
    iterations: int | None = None,
    ridge: float = 0.01,
    policy: Policy | None = None,
    actions: int | None = None,
    seed: int = 0,
) -> LinearQ | RegressedQ:
    """Start from Q = 0 and regress r + γV(s') on (s, a), again and again (Ernst et al., 2005).

    Args:
        data: Training transitions. Keep them apart from those given to `select`.
        features: State features, for ridge regression on each action; or a `Regressor`.
        gamma: The discount.
        iterations: The number of regressions. By default enough for γ^k to fall to 0.001, but
            no more than 1,000.
        ridge: The penalty on the squared weights of the features.
        policy: Evaluate this policy. By default V is the largest action value.
        actions: The number of actions, if the data does not hold the last of them.
        seed: Passed to a `Regressor`.
    """
    discounts, taken, count, odds = _prepare(data, gamma, policy, actions)
    if iterations is None:
        iterations = next((k for k in range(1, 1000) if gamma**k <= 1e-3), 1000)
    check_count(iterations, "iterations")
    targets = data.rewards
    if isinstance(features, Regressor):
        covariates = Covariates(data.observations.reshape(len(data), -1).double(), taken)
        for _ in range(iterations):
            q = RegressedQ(features.fit(covariates, targets[:, None], seed=seed), count)
            targets = data.rewards + discounts * state_values(q(data.next_observations), odds)
        return q
    basis = _checked_features(features, data, copies=1)
    rows, following = basis.encode(data.observations), basis.encode(data.next_observations)
    penalty = torch.diag(targets.new_full((basis.size,), check_at_least(ridge, 1e-12, "ridge")))
    groups = [(taken == action).nonzero()[:, 0] for action in range(count)]
    blocks = [(group, rows[group]) for group in groups]
    inverses = [torch.linalg.inv(block.cross(block) + penalty) for _, block in blocks]
    for _ in range(iterations):
        sums = [block.transposed_times(targets[group]) for group, block in blocks]
        weights = torch.stack([m @ v for m, v in zip(inverses, sums, strict=True)], dim=1)
        targets = data.rewards + discounts * state_values(following @ weights, odds)
    return LinearQ(basis, weights)


@torch.no_grad()
def lspi(
    data: Transitions,
    features: Features,
    *,
    gamma: float,
    iterations: int = 20,
    ridge: float = 0.01,
    policy: Policy | None = None,
    actions: int | None = None,
) -> LinearQ:
    """Least-squares policy iteration (Lagoudakis and Parr, 2003), from the uniform policy.

    It stops once the greedy actions repeat. Given a `policy` it solves once, for that policy's
    values, which is LSTD-Q. The arguments are those of `fitted_q_iteration`.
    """
    discounts, taken, count, odds = _prepare(data, gamma, policy, actions)
    basis = _checked_features(features, data, copies=count)
    rows, following = basis.encode(data.observations), basis.encode(data.next_observations)
    groups = [(taken == action).nonzero()[:, 0] for action in range(count)]
    gram = torch.block_diag(*(rows[group].cross(rows[group]) for group in groups))
    vector = torch.cat([rows[group].transposed_times(data.rewards[group]) for group in groups])
    odds = discounts.new_full((len(data), count), 1 / count) if odds is None else odds
    for _ in range(check_count(iterations, "iterations")):
        system = gram.clone()
        blocks = system.view(count, basis.size, count, basis.size)
        for action, group in enumerate(groups):
            for successor, shares in enumerate(odds.T * discounts):
                used = group[shares[group] > 0]
                blocks[action, :, successor] -= rows[used].cross(following[used], shares[used])
        weights = solve_lstd(system, vector, ridge=ridge).view(count, -1).T.contiguous()
        greedy = as_probabilities((following @ weights).argmax(1), len(data), count)
        if policy is not None or torch.equal(greedy, odds):
            break
        odds = greedy
    return LinearQ(basis, weights)


def _prepare(
    data: Transitions, gamma: float, policy: Policy | None, actions: int | None
) -> tuple[Tensor, Tensor, int, Tensor | None]:
    """Each row's discount and action, the number of actions, and the policy's next odds."""
    taken, choices = logged_actions(data), next_choices(policy, data)
    if actions is None:
        count = count_actions(taken, *([] if choices is None else [choices]))
    elif (count := check_count(actions, "actions")) <= taken.max():
        raise ValueError(f"actions is {actions}, but the data holds action {int(taken.max())}.")
    odds = None if choices is None else as_probabilities(choices, len(data), count)
    return check_gamma(gamma) * (~data.terminations).double(), taken, count, odds


def _checked_features(features: Features, data: Transitions, *, copies: int) -> FeatureMap:
    basis = as_features(features, data.observations)
    if basis.size * copies > MAX_UNKNOWNS:
        raise ValueError(
            f"These features need a dense system of {basis.size * copies:,} unknowns, and the "
            f"limit is {MAX_UNKNOWNS:,}. Use fewer features."
        )
    return basis
