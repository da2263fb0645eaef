"""The methods that `evaluate` is compared with. All are built on one-step LSTD."""

from collections.abc import Iterator
from functools import reduce
from operator import add

import torch
from torch import Tensor

from ...bellman.moments import Moments, td_moments
from ...bellman.solver import solve_lstd
from ...bellman.windows import windows
from ...data.episodes import find_episodes
from ...data.ranges import ReturnRange
from ...data.transitions import Transitions
from ...features.base import FeatureMap

RIDGES = torch.logspace(-8, 3, 23, dtype=torch.float64)
LAMBDAS = torch.tensor([0, 0.01, 0.03, *(tenth / 10 for tenth in range(1, 11))]).double()
FOLDS = 5


def ridge_path(moments: Moments) -> Tensor:
    """(d, ridges) the LSTD solution for each of `RIDGES`."""
    solutions = [solve_lstd(moments.phi_psi, moments.phi_y, ridge=float(ridge)) for ridge in RIDGES]
    return torch.stack(solutions, dim=1)


def paper_family(empirical: Tensor, prior: Tensor) -> Iterator[Tensor]:
    """For each of `LAMBDAS`, the values of the family's mean, from (n, ridges) and (n,) values.

    With σ0 = σ̂, as in the paper, that mean is (λ θ0 + θ̂) / (λ + 1).
    """
    return (torch.lerp(empirical, prior[:, None], lam / (lam + 1)) for lam in LAMBDAS.tolist())


def cross_validate_ridge(
    data: Transitions, features: FeatureMap, *, gamma: float, limits: ReturnRange
) -> int:
    """The index in `RIDGES` with the least held-out error, over folds of whole episodes.

    The held-out target of a state is the return to the end of its trajectory, then a fitted value.
    When each ridge supplies its own tail, shrinking wins by making the target less noisy. So that
    is only a first choice. It gives way to the next smaller ridge for as long as that one predicts
    its own targets better.
    """
    assert data.episode_ids is not None
    folds = [data[data.episode_ids % FOLDS == fold] for fold in range(FOLDS)]
    moments = [td_moments(fold, features, gamma=gamma) for fold in folds]
    # errors[i, j] is the held-out error of ridge j when ridge i supplies the tail.
    errors = torch.zeros(len(RIDGES), len(RIDGES), dtype=torch.float64)
    for index, fold in enumerate(folds):
        weights = ridge_path(reduce(add, moments[:index] + moments[index + 1 :]))
        episodes = find_episodes(fold)
        cut = windows(episodes, gamma=gamma, horizon=None, every_step=True)
        here = limits.clip(features.values(episodes.data.observations, weights))
        there = limits.clip(features.values(episodes.data.next_observations[cut.last], weights))
        targets = cut.returns[:, None] + cut.discounts[:, None] * there
        errors += torch.cdist(targets.T, here.T).square()
    chosen = int(errors.diagonal().argmin())
    while chosen > 0 and errors[chosen - 1, chosen - 1] < errors[chosen - 1, chosen]:
        chosen -= 1
    return chosen
