import math

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.selection.complexity import PaperConstants, PenalisedSelector, delta_schedule
from pacrl_torch.selection.regression.base import BoundedRegressor


class Constant(BoundedRegressor):
    """Predicts the mean of its targets, claims b̄ = 0.25, and keeps what it was given."""

    def fit_with_bounds(self, covariates, targets, deltas, *, seed=0):
        self.targets, self.deltas = targets, deltas
        bounds = torch.full_like(deltas, 0.25)
        return lambda new: targets.mean(0).expand(len(new), -1), bounds


def test_algorithm_1_line_by_line():
    data = pacrl.Transitions(
        observations=[0] * 40, rewards=[1.0] * 40, next_observations=[0] * 40, episode_ids=range(40)
    )
    regressor = Constant()
    choice = pacrl.select(
        [[0.0], [2.0], [1.0]],
        data,
        gamma=0.5,
        reward_range=(0, 1),
        regressor=regressor,
        penalty="paper",
        forgetting_time=3,
    )
    assert regressor.targets.shape == (20, 3)
    assert sorted(regressor.targets[0].tolist()) == [1.0, 1.5, 2.0]  # the backups themselves
    assert sorted(regressor.deltas.tolist()) == pytest.approx(
        [0.05 / 3 * 6 / (math.pi * k) ** 2 for k in (3, 2, 1)]
    )
    b = 20 * (4 * 2**2 * (1 + 4)) * 3 / 3
    expected = [
        4 * e + 0.25 + b * math.log(k) / (0.125 * 20) for k, e in [(1, 1), (2, 0), (3, 0.25)]
    ]
    assert choice.scores.tolist() == pytest.approx(expected)
    assert choice.index == 0  # the penalty outweighs the second candidate's zero error
    right = 3 * (8 * 1.25 + 12 * 0.25) + 34 * 80 * 3 * math.log(math.pi**2 / 0.05) / 10
    assert choice.oracle_bound == pytest.approx(right)


def test_remark_5_measures_a_poor_regressions_error(world):
    table = world.tables[0]
    choice = pacrl.select(
        [table], world.data, gamma=0.9, penalty="paper", regressor=pacrl.Ridge(penalty=1e15)
    )
    backup = world.domain.backup(table.max(1))
    assert choice.parts["regression_error"][0] == pytest.approx(
        world.domain.first @ (backup**2).mean(1), rel=0.02
    )


def test_the_posteriors_bound_covers_its_error(world):
    data, table = world.domain.sample(1500, 1, seed=0), world.tables[3]
    regressor = pacrl.PosteriorRegressor()
    choice = pacrl.select([table], data, gamma=0.9, penalty="paper", regressor=regressor)
    distance, bound = choice.parts["distance"][0], choice.parts["regression_error"][0]
    assert world.error(table) <= 2 * (distance + bound) and bound < 0.5


def test_the_schedule_spends_a_third_of_delta():
    assert delta_schedule(0.06, torch.arange(1, 10**5)).sum() == pytest.approx(0.02, rel=1e-4)


def test_both_guarantees_of_theorem_1_hold_and_need_the_penalty():
    # R = (L - E)/(1 - a) with E exponential has the lower tail that the theorem assumes, exactly.
    count, rate, a = 300, 50.0, 0.5
    losses = torch.cat([torch.zeros(1), torch.full((count - 1,), 0.08)]).double()
    draws = torch.from_numpy(np.random.default_rng(0).exponential(1 / rate, (2000, count)))
    risks, means = (losses - draws) / (1 - a), (losses - 1 / rate) / (1 - a)
    penalties = 2 * torch.arange(1, count + 1).double().log() / (rate * (1 - a))
    # R/(1 + a) - E R never exceeds 2/rate, so this upper tail is true as well.
    selector = PenalisedSelector(penalties, a, (1.0, rate), (math.exp(2), rate))
    picked = losses[selector.choose(risks)]
    assert (picked >= selector.loss_bound(means, delta=0.1)).double().mean() <= 0.1
    bad = selector.oracle(means) + 0.1
    assert 0 < (picked > bad).double().mean() < min(selector.bad_pick_probability(0.1), 0.05)
    assert (losses[risks.argmin(1)] > bad).double().mean() > 0.8


def test_theorem_1s_constants():
    selector = PenalisedSelector(torch.tensor([0.0, 1.0]), 0.5, (2.0, 4.0), (3.0, 6.0))
    c5, c6, means = 1 + math.exp(-2), 1 + math.exp(-8), torch.tensor([5.0, 1.0])
    expected = 0.75 * 3 + 2 * math.log(40 * c5) / 4 + 1.5 * math.log(60 * c6) / 6
    assert selector.loss_bound(means, delta=0.1) == pytest.approx(expected)
    expected = 2 * c5 * math.exp(-2) + 3 * c6 * math.exp(-4)
    assert selector.bad_pick_probability(1.0) == pytest.approx(expected)


def test_the_printed_penalty_at_ordinary_sizes():
    penalty = PaperConstants(largest=10, rows=1).penalties(torch.tensor([math.e]))
    assert penalty == pytest.approx(1.0667e5, rel=1e-4)
