import math

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.bellman.variance import co_estimated_variance, double_sampled_variance
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.domains.worlds import chain, ring

WORLD = ring(6, gamma=0.5)
DATA = WORLD.sample(200, 4, seed=0)
FEATURES = WORLD.features()
PRIOR = pacrl.GaussianPrior(np.zeros(6), std=0.5)
POSTERIOR = pacrl.LambdaPosterior(PRIOR, empirical_mean=WORLD.values, empirical_std=0.3)


def terms(data=DATA, posterior=POSTERIOR, **options):
    loss = pacrl.Theorem3Loss(data, FEATURES, PRIOR, gamma=0.5, reward_range=(0, 1), **options)
    return {name: term.item() for name, term in loss.terms(posterior).items()}


def deviation(rate, extra=0.0):
    return math.sqrt((math.log(rate / 0.05) + extra + POSTERIOR.kl().item()) / (rate - 1))


def squared_residuals(weights):
    psi = FEATURES(DATA.observations) - 0.5 * FEATURES(DATA.next_observations)
    return (DATA.rewards - weights @ psi.T).square()


def test_empirical_term_matches_monte_carlo():
    draws = squared_residuals(POSTERIOR.sample(4000).detach()).mean(1).numpy()
    found = terms()
    assert found["empirical"] == pytest.approx(draws.mean(), abs=4 * draws.std() / 4000**0.5)
    assert found["total"] == pytest.approx(4 * (found["empirical"] + found["complexity"]))


def test_each_kind_of_constant():
    assert terms()["complexity"] == pytest.approx(4 * deviation(100))
    assert terms(forgetting_time=10)["complexity"] == pytest.approx(4 * deviation(40))
    assert terms(constants=(5, 3))["complexity"] == pytest.approx(deviation(40, math.log(3)))
    by_unit = squared_residuals(pacrl.lstd(DATA, FEATURES, gamma=0.5)).view(200, 4).mean(1)
    assert terms(constants="estimated")["complexity"] == pytest.approx(
        by_unit.std(correction=0).item() * deviation(100)
    )


def test_a_step_does_not_touch_the_rows():
    calls = []

    def counted(states):
        calls.append(len(states))
        return FEATURES(states)

    loss = pacrl.Theorem3Loss(DATA, counted, PRIOR, gamma=0.5, reward_range=(0, 1))
    calls.clear()
    assert loss(POSTERIOR, [0, 1]) == loss(POSTERIOR)
    assert not calls


def test_variance_estimates_approach_the_exact_term():
    world = chain(5, gamma=0.8, episodic=True)
    data, weights = world.sample(20_000, 1, seed=0, rollouts=3), np.array([3.0, -1, 2, 0, 1])
    moves = world.policy[:, :, None] * world.transitions
    targets = world.rewards + 0.8 * (1 - world.stop) * weights
    spread = (moves * targets**2).sum((1, 2)) - (moves * targets).sum((1, 2)) ** 2
    exact = world.first @ spread + world.reward_noise**2 / 3
    for term in (
        double_sampled_variance(find_episodes(data), world.features(), gamma=0.8),
        co_estimated_variance(pacrl.td_moments(data, world.features(), gamma=0.8)),
    ):
        assert term(torch.from_numpy(weights)).item() == pytest.approx(exact, rel=0.03)


def test_known_variance_leaves_the_bellman_residual():
    ahead = np.diag(WORLD.first @ WORLD.chain) - WORLD.chain.T * WORLD.first @ WORLD.chain
    known = pacrl.known_variance(WORLD.reward_noise**2 / 3, ahead, gamma=0.5)
    found = terms(WORLD.sample(20_000, 4, seed=1), variance=known)
    draws = POSTERIOR.sample(20_000).detach().numpy()
    residuals = WORLD.mean_rewards[:, 0] + 0.5 * draws @ WORLD.chain.T - draws
    exact = (residuals**2 @ WORLD.first).mean()
    assert found["empirical"] - found["variance"] == pytest.approx(exact, rel=0.03)


def test_co_estimation_removes_the_bias_of_the_residual_minimiser():
    solution = pacrl.lstd(DATA, FEATURES, gamma=0.5, ridge=0)
    narrow = pacrl.LambdaPosterior(PRIOR, empirical_mean=solution, empirical_std=1e-6, lam=0)
    found = terms(posterior=narrow, variance="co_estimated")
    assert found["variance"] == pytest.approx(found["empirical"], rel=1e-6)


def test_an_overstated_variance_cannot_make_the_loss_negative():
    found = terms(variance=pacrl.known_variance(0, 100 * np.eye(6), gamma=0.5))
    assert found["total"] == pytest.approx(4 * found["complexity"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constants": "guessed"}, "constants"),
        ({"constants": (1e3, 1)}, "c > 1"),
        ({"constants": (1, 0.5)}, "c2"),
        ({"data": WORLD.sample(1, 50, seed=0)}, "forgetting_time"),
        ({"variance": "known"}, "known_variance"),
        ({"variance": "double_sampled"}, "group_ids"),
        ({"variance": pacrl.known_variance(0, np.eye(2), gamma=0.5)}, "2 features"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        terms(**options)
