import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pacrl_torch.domains import worlds
from pacrl_torch.domains.base import Domain
from pacrl_torch.domains.finite import FiniteMDP
from pacrl_torch.domains.priors import source_prior

COIN = [[0.5, 0.5], [0.5, 0.5]]


def test_values_of_a_corridor_in_closed_form():
    corridor = FiniteMDP(np.eye(4)[[1, 2, 3, 3]], np.ones(4), gamma=1, stop=[0, 0, 0, 1])
    assert corridor.values[:3].tolist() == [3, 2, 1]
    assert corridor.first == pytest.approx([1 / 6, 2 / 6, 3 / 6, 0])
    assert not corridor.stationary


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), gamma=st.sampled_from([0, 0.5, 0.8]), stop=st.floats(0, 0.5))
def test_exact_values_agree_with_rollouts(seed, gamma, stop):
    world = worlds.random_mdp(6, seed=seed, gamma=gamma, stop=np.full(6, stop), first="uniform")
    returns = world.returns(world.states, rollouts=500, seed=seed)
    gap = returns.mean(dim=1) - torch.from_numpy(world.values)
    assert (gap.abs() < 5 * returns.std(dim=1) / 500**0.5).all()


def test_monte_carlo_noise_is_taken_out_of_an_error():
    world = worlds.ring(gamma=0.5, reward_noise=0.4)
    noisy = Domain.truth(world, 20_000, rollouts=2)
    exact = world.true_values(noisy.states)
    assert (exact - noisy.values).square().mean() > 0.03
    assert noisy.error(exact) < 0.002
    assert noisy.error(exact + 0.2) == pytest.approx(0.04, abs=0.003)
    with pytest.raises(ValueError, match="2 or more"):
        Domain.truth(world, rollouts=1)


def test_visitation_matches_complete_episodes():
    world = worlds.chain(6, episodic=True)
    data = world.replace(first="uniform").sample(5000, None, seed=0)
    shares = np.bincount(world.index(data.observations), minlength=6) / len(data)
    assert shares == pytest.approx(world.first, abs=0.015)


def test_time_limited_visitation_is_not_called_stationary():
    world = worlds.ring(10, forward=1.0)
    limited = world.visitation(np.eye(10)[0], steps=4)
    assert limited == pytest.approx([0.25] * 4 + [0] * 6)
    assert world.stationary
    assert not world.replace(first=limited).stationary


def test_optimal_q_values_are_the_fixed_point():
    world = worlds.grid(4, goals=1)
    best = world.optimal_q_values()
    assert world.backup(best.max(axis=1)) == pytest.approx(best)
    assert np.all(best >= world.q_values - 1e-12)


def test_prior_is_close_to_the_source_values_and_never_fitted_on_the_sample():
    world = worlds.ring(8)
    assert source_prior(world, world.features()).mean.numpy() == pytest.approx(world.values, 0.02)
    seeds = []
    sample = world.sample
    world.sample = lambda *counts, seed: seeds.append(seed) or sample(*counts, seed=seed)
    source_prior(world, world.features(), trajectories=10, seed=7)
    assert seeds != [7]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": [[0.5, 0.6], [0.5, 0.5]]}, "sum to 1"),
        ({"rewards": [0, 1, 2]}, "rewards"),
        ({"rewards": [0, np.nan]}, "finite"),
        ({"gamma": 1}, "every episode ends"),
        ({"policy": [0, 3]}, "policy"),
        ({"stop": [0, 2]}, "stop"),
        ({"first": "visitation"}, "never end"),
        ({"first": "stationary", "stop": [0, 1]}, "nothing is stationary"),
        ({"first": "anywhere"}, "first must be"),
        ({"shape": (2, 2)}, "shape"),
        ({"reward_noise": -1}, "reward_noise"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        FiniteMDP(COIN, [0, 1], gamma=0.5).replace(**changes)
