import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl
from pacrl_torch.bounds import betting
from pacrl_torch.certificates.declarations import Declarations
from pacrl_torch.certificates.targets import Targets
from pacrl_torch.certificates.unit_losses import Predicted, Residuals
from pacrl_torch.data.episodes import find_episodes

quick = settings(derandomize=True, max_examples=60, deadline=None)
UNIT = st.floats(0, 1)


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


@quick
@given(st.lists(st.floats(-1, 1), min_size=1, max_size=20))
def test_power_sums_bound_the_lost_wealth(losses):
    stakes = torch.tensor(betting.STAKES)
    exact = -(-stakes[:, None] * double(*losses)).log1p().sum(1)
    assert (
        betting.wealth_lost(betting.powers(double(*losses)).sum(0)) >= exact.numpy() - 1e-12
    ).all()


def scored(first, last, rewards, discounts, decay, **ids):
    """Windows of one step whose values lie in [0, 1], with a function's values on them."""
    steps = np.zeros(len(rewards))
    data = pacrl.Transitions(
        observations=steps,
        next_observations=steps,
        rewards=rewards,
        terminations=np.equal(discounts, 0),
        episode_ids=np.arange(len(rewards)),
        **ids,
    )
    declared = Declarations.check(gamma=decay, return_range=(0, 1))
    cut = Targets.of(find_episodes(data), declared, 1)
    ends = None if last is None else Predicted(double(*last))
    return Residuals(cut, declared.limits, decay, Predicted(double(*first)), ends)


@quick
@given(UNIT, UNIT, UNIT, st.floats(-0.2, 1), st.floats(0.25, 0.99), st.floats(1, 1.6))
def test_the_stationary_losses_are_the_maxima_that_they_claim(
    value, end, rival, reward, decay, power
):
    found, credit = scored([value], [end], [reward], [decay], decay), decay**power
    tails = np.linspace(max(0, -reward / decay), min(1, (1 - reward) / decay), 4001)
    own, other = ((each - reward - decay * tails) ** 2 for each in (value, rival))
    for powers, losses in (
        (found.squares([credit]), own),
        (found.excess(double(rival), 1, credit), own - other),
        (found.excess(double(rival), -1, credit), other - own),
    ):
        wanted = max((losses - credit * (end - tails) ** 2).max(), -1)
        assert float(powers[0, 1]) == pytest.approx(wanted, abs=1e-6)


def test_paired_losses_take_the_worst_corners_within_each_group():
    found = scored([0.5] * 3, None, [0.0, 0.6, 0.1], [0.3] * 3, 0.3, group_ids=[7, 7, 9])
    assert found.products(grouped=True)[:, 1].tolist() == pytest.approx([0.2 * -0.1, 0.4**2])


@pytest.mark.parametrize(("rate", "count"), [(0.0, 1000), (0.002, 10_000), (0.3, 100_000)])
def test_the_stakes_posterior_nears_the_best_stake_and_beats_any_other(rate, count):
    sums, confidence = count * double(1, rate, rate, rate), math.log(20)
    prior = betting.stake_prior(sums, count, confidence)[0]
    bound = float(betting.place_bet(sums, prior, confidence).bound())
    best = betting.best_bound(sums, confidence)
    assert best <= bound <= rate + 1.15 * (best - rate)
    stakes = torch.tensor(betting.STAKES)
    lost = torch.tensor(betting.wealth_lost(sums)[0])
    for worth in torch.logspace(0, 5, 200):
        logs = (prior - lost + worth * stakes).log_softmax(0)
        cost = logs.exp() @ (lost + logs - prior) + confidence
        assert bound <= -math.expm1(-cost / count) / (logs.exp() @ stakes) * (1 + 1e-6)


@quick
@given(st.floats(-1, 1), st.lists(st.floats(-1, 1), min_size=1, max_size=6))
def test_powers_bound_the_mean_lost_wealth_of_a_random_loss(loss, changes):
    stakes, changes = torch.tensor(betting.STAKES), double(*changes)
    exact = -(-stakes[:, None] * (loss + changes).clamp(max=1)).log1p().mean(1)
    rise, swing = changes.mean()[None], changes.square().mean().sqrt()[None]
    sums = betting.powers(double(loss), rise, swing).sum(0)
    assert (betting.wealth_lost(sums) >= exact.numpy() - 1e-9).all()
