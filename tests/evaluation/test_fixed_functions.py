"""The function that is returned is the one that was certified, and stays so."""

import pytest
import torch
from torch import nn

import pacrl_torch as pacrl
from pacrl_torch.certificates import held_out, sample
from pacrl_torch.certificates.declarations import Declarations

TASK = {"gamma": 1.0, "return_range": (0, 1)}
STATES = torch.rand(400, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def single_steps(states, rewards, **more):
    ends = torch.ones(len(states), dtype=torch.bool)
    return pacrl.Transitions(
        observations=states, next_observations=states, rewards=rewards, terminations=ends, **more
    )


class Gate(nn.Module):
    """Nearly even shares while it trains, and all on the first feature afterwards."""

    def forward(self, states):
        scores = torch.cat([0.1 + 0.01 * states, 0 * states], 1)
        return (scores * (1 if self.training else 1e6)).softmax(1)


class Switched(Gate):
    """The same, by a switch of its own."""

    sharpness = 1.0

    def train(self, mode=True):
        self.sharpness = 1.0 if mode else 1e6
        return super().train(mode)

    def forward(self, states):
        return (torch.cat([0.1 + 0.01 * states, 0 * states], 1) * self.sharpness).softmax(1)


@pytest.mark.parametrize("kind", [Gate, Switched])
def test_features_are_certified_in_the_mode_that_is_returned(kind):
    data, prior = (
        single_steps(STATES, 0.9 + 0 * STATES[:, 0]),
        pacrl.GaussianPrior([0, 1.9], std=1e-3),
    )
    loss = pacrl.PACBayesLoss(data, kind(), prior, **TASK)
    result = loss.certify(loss.posterior())
    error = float((result.value(STATES) - 0.9).square().mean())
    assert 0.8 < error <= result.certificate.value_error


@pytest.mark.parametrize("by_hand", [False, True])
def test_training_a_priors_features_leaves_its_result_alone(by_hand):
    network = nn.Sequential(nn.Linear(1, 4), nn.Tanh()).double()
    data, prior = single_steps(STATES, STATES[:, 0]), pacrl.GaussianPrior([0.2] * 4, std=0.01)
    loss = pacrl.PACBayesLoss(data, network.requires_grad_(False), prior, **TASK)
    result = loss.certify(loss.posterior()) if by_hand else pacrl.evaluate(data, network, **TASK)
    before = result.value(STATES)
    for weight in result.as_prior().features.parameters():
        weight.data.add_(1)
    assert torch.equal(result.value(STATES), before)


class Batches(pacrl.TransitionStream):
    def __init__(self, data, size):
        self.data, self.size = data, size

    def __iter__(self):
        return (self.data[row : row + self.size] for row in range(0, len(self.data), self.size))


def test_a_streams_pairs_do_not_depend_on_its_batches_even_if_all_units_are_kept():
    def coins(count, first):
        generator = torch.Generator().manual_seed(1)
        states, flips = (torch.randint(top, (count,), generator=generator) for top in (500, 2))
        return single_steps(states, flips.double(), episode_ids=first + torch.arange(count))

    declared, count = Declarations.check(**TASK), sample.MOST_KEPT + 1
    pilot, bounds = sample.Sample.of(coins(3000, 10**7), declared), []
    data = next(
        each
        for each in (coins(count, first) for first in range(0, 10**6, 10**5))
        if len(sample.Sample.of(Batches(each, count), declared).kept(None)) == count
    )
    for size in (count, 2000):
        held = held_out.HeldOut(sample.Sample.of(Batches(data, size), declared), pilot)
        outcome = held.test(lambda states: torch.full((len(states),), 0.5).double())
        bounds.append(float(held.error_bound(outcome.bets["value_error"])))
    assert bounds[0] == pytest.approx(bounds[1]) and bounds[0] < 0.02
