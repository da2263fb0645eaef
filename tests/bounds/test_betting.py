import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pacrl_torch.losses.minimise import minimise

from pacrl_torch.bellman.windows import Windows
from pacrl_torch.bounds import betting
from pacrl_torch.certificates import unit_losses
from pacrl_torch.data.ranges import ReturnRange

quick = settings(derandomize=True, max_examples=60, deadline=None)
UNIT = st.floats(0, 1)


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


@quick
@given(st.lists(st.floats(-1, 1), min_size=1, max_size=20))
def test_power_sums_bound_the_lost_wealth(losses):
    stakes = betting.stake_ladder(torch.device("cpu"))
    exact = -(-stakes[:, None] * double(*losses)).log1p().sum(1)
    assert (betting.wealth_lost(betting.power_sums(double(*losses)), stakes) >= exact - 1e-12).all()


@quick
@given(UNIT, UNIT, st.floats(-0.2, 1), st.floats(0.25, 0.99))
def test_the_stationary_loss_is_the_maximum_that_it_claims(value, end, reward, decay):
    cut = Windows(None, None, double(reward), double(decay), torch.tensor([True]))
    loss = unit_losses.stationary_loss(double(value), double(end), cut, ReturnRange(0, 1), decay)
    tails = np.linspace(max(0, -reward / decay), min(1, (1 - reward) / decay), 4001)
    wanted = ((value - reward - decay * tails) ** 2 - decay * (end - tails) ** 2).max()
    assert float(loss) == pytest.approx(wanted, abs=1e-6)


def test_paired_losses_take_the_worst_corners_within_each_group():
    lowest, highest = double(0.0, 0.6, 0.1), double(0.2, 0.9, 0.7)
    units = torch.tensor([7, 7, 9])
    losses = unit_losses.paired_loss(double(0.5, 0.5, 0.5), lowest, highest, units)
    assert losses.tolist() == pytest.approx([0.3 * -0.1, 0.3 * -0.1, 0.4**2])


@pytest.mark.parametrize(("rate", "count"), [(0.0, 1000), (0.002, 10_000), (0.3, 100_000)])
def test_descent_reaches_the_bound_of_the_best_stake(rate, count):
    sums, confidence = count * double(1, rate, rate, rate), math.log(20)
    prior = betting.stake_prior(sums, sums[0], confidence)
    bet, path = betting.Bet(sums, prior[None], confidence), []
    bound = float(bet(bet.descend(lambda value, _: path.append(float(value)))))
    best = betting.best_bound(sums, confidence)
    assert best <= bound <= rate + 1.15 * (best - rate)
    assert path == sorted(path, reverse=True)
    assert path[-1] < path[0]


@pytest.mark.parametrize("rate", [0.01, 0.5])
def test_the_mean_interval_covers_and_beats_empirical_bernstein(rate):
    generator, count, misses = torch.Generator().manual_seed(0), 2000, 0
    for _ in range(200):
        draws = (torch.rand(count, generator=generator) < rate).double()
        sums = betting.interval_sums(draws, draws, torch.arange(count) % 64, 64)
        low, high = betting.mean_interval(sums, 0.1).tolist()
        misses += not low <= rate <= high
    log = math.log(4 / 0.1)
    assert misses <= 20
    assert high - low < 2 * (math.sqrt(2 * draws.var() * log / count) + 7 * log / (3 * (count - 1)))


@pytest.mark.parametrize(("upper", "wanted"), [(5.0, [1, 1]), (0.5, [0.5, 0.25])])
def test_minimise_solves_rosenbrock_within_a_box(upper, wanted):
    def valley(at):
        return (1 - at[0]) ** 2 + 10 * (at[1] - at[0] ** 2) ** 2

    found = minimise(valley, double(-1, 1), double(-5, -5), double(upper, 5), steps=100)
    assert found.point.tolist() == pytest.approx(wanted, abs=1e-4)
