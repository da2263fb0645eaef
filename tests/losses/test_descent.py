from functools import partial

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.domains.worlds import chain, random_mdp

WORLD = chain(5, gamma=0.6, episodic=True)
DATA = WORLD.sample(600, 3, seed=0)
PRIOR = pacrl.GaussianPrior(WORLD.values + np.array([0, 0.3, -0.2, 0.4, 0]), std=0.3)


def proved_loss(features=None):
    features = features or WORLD.features()
    return pacrl.PACBayesLoss(
        DATA, features, PRIOR, gamma=0.6, reward_range=(0, 1), stationary=True
    )


def random_problem(seed):
    """A loss, a posterior, and the loss at 1,001 values of λ from the paper's formulas."""
    random = np.random.default_rng(seed)
    size, units, gamma = random.integers(3, 12), random.integers(10, 300), random.uniform(0.3, 0.95)
    world = random_mdp(size, gamma=gamma, seed=seed, first="uniform")
    data, features = world.sample(units, 2, seed=seed), world.features()
    prior_mean = world.values + random.normal(size=size) * 10 ** random.uniform(-2, 0.5)
    prior_std = 10 ** random.uniform(-2, 0, size if seed % 2 else 1) * np.ones(size)
    estimate, std = pacrl.lstd(data, features, gamma=gamma).numpy(), 10 ** random.uniform(-2, 0)
    prior = pacrl.GaussianPrior(prior_mean, std=prior_std)
    constants = "estimated" if seed % 3 else "proved"
    loss = pacrl.Theorem3Loss(
        data, features, prior, gamma=gamma, reward_range=(0, 1), constants=constants
    )
    weight = np.linspace(0, 1, 1001)[:, None] / prior_std**2
    variance = 1 / (weight + std**-2)
    mean = variance * (weight * prior_mean + estimate / std**2)
    psi = (features(data.observations) - gamma * features(data.next_observations)).numpy()
    risk = ((data.rewards.numpy() - mean @ psi.T) ** 2).mean(1) + variance @ (psi**2).mean(0)
    ratio = variance / prior_std**2
    kl = (ratio - 1 - np.log(ratio) + ((mean - prior_mean) / prior_std) ** 2).sum(1) / 2
    grid = risk + loss.scale * np.sqrt((np.log(units / 0.1) + kl) / (units / 2 - 1))
    posterior = pacrl.LambdaPosterior(prior, empirical_mean=estimate, empirical_std=std)
    return loss, posterior, grid / (1 - gamma) ** 2


def test_lambda_descent_beats_a_fine_grid_in_few_evaluations():
    evaluations, interior = [], 0
    for seed in range(100):
        loss, posterior, grid = random_problem(seed)
        descent = pacrl.descend(loss, posterior)
        assert descent.value <= grid.min() * (1 + 1e-6)
        assert descent.value == pytest.approx(loss(posterior).item())
        evaluations.append(descent.evaluations)
        interior += 0 < posterior.lam < 1
    assert np.median(evaluations) <= 20
    assert 20 < interior < 90


class TwoBasins(pacrl.Theorem3Loss):
    def terms(self, posterior, batch=None):
        lam = posterior.lam
        return {"total": 2 + ((lam - 0.1) * (lam - 0.7)) ** 2 * 50 + lam / 10}


def test_lambda_descent_leaves_the_basin_that_it_starts_in():
    loss = TwoBasins(DATA, WORLD.features(), PRIOR, gamma=0.6, reward_range=(0, 1))
    posterior = pacrl.LambdaPosterior(PRIOR, empirical_mean=WORLD.values, lam=0.7)
    steps = []
    pacrl.descend(loss, posterior, on_step=steps.append)
    assert posterior.lam.item() == pytest.approx(0.097, abs=0.002)
    assert steps[0] == pytest.approx({"objective/total": 2.07, "posterior/lambda": 0.7})


@pytest.mark.parametrize(
    ("options", "prefix"),
    [
        ({"batch_size": 30, "steps": 400}, "objective"),
        (
            {"optimizer": partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"), "steps": 3},
            "bound",
        ),
    ],
)
def test_other_optimisers_reach_the_same_optimum(options, prefix):
    loss, steps = proved_loss(), []
    best = pacrl.descend(loss, pacrl.GaussianPosterior(PRIOR)).value
    found = pacrl.descend(loss, pacrl.GaussianPosterior(PRIOR), on_step=steps.append, **options)
    assert best * (1 - 1e-6) <= found.value <= best * 1.005
    assert len(steps) == options["steps"] + 1
    assert steps[0][f"{prefix}/total"] > 1.5 * found.value
    assert steps[-1]["bound/total"] == found.value


def test_lambda_rests_on_an_end_while_the_rest_descends():
    loss = pacrl.Theorem3Loss(DATA, WORLD.features(), PRIOR, gamma=0.6, reward_range=(0, 1))
    posterior = pacrl.LambdaPosterior(PRIOR, empirical_mean=WORLD.values + 3, learn_empirical=True)
    posterior.empirical_mean.requires_grad_(False)
    start = loss(posterior).item()
    assert pacrl.descend(loss, posterior).value < start
    assert posterior.lam == 1


def test_a_feature_network_is_trained_and_its_loss_is_no_bound():
    table, steps = torch.nn.Embedding.from_pretrained(torch.eye(5), freeze=False), []
    pacrl.descend(
        proved_loss(table), pacrl.GaussianPosterior(PRIOR), steps=10, on_step=steps.append
    )
    assert not torch.equal(table.weight, torch.eye(5))
    assert steps[-1]["objective/total"] < steps[0]["objective/total"]


def test_divergence_and_frozen_parameters_are_named():
    wild = partial(torch.optim.SGD, lr=1e9)
    with pytest.raises(ValueError, match="learning rate"):
        pacrl.descend(proved_loss(), pacrl.GaussianPosterior(PRIOR), optimizer=wild, steps=5)
    with pytest.raises(ValueError, match="frozen"):
        pacrl.descend(proved_loss(), pacrl.GaussianPosterior(PRIOR).requires_grad_(False))
