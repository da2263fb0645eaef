import numpy as np
import pytest
import torch
from pacrl_torch.losses.evidence import Evidence

import pacrl_torch as pacrl
from pacrl_torch.domains.worlds import ring

WORLD = ring(6, gamma=0.7)
DATA, FEATURES = WORLD.sample(100, 3, seed=0), WORLD.features()
PRIOR = pacrl.GaussianPrior(WORLD.values, std=0.3)


def build(prior=PRIOR, features=FEATURES):
    return pacrl.PlugInLoss(DATA, features, prior, gamma=0.7)


def test_gradcheck_through_the_posterior_the_loss_and_a_network():
    network = torch.nn.Sequential(torch.nn.Linear(1, 3).double(), torch.nn.Tanh())
    with torch.no_grad():
        network[0].weight.copy_(torch.tensor([[0.9], [-0.7], [0.1]]))
        network[0].bias.copy_(torch.tensor([-1.0, 3.0, 1.0]))
    prior = pacrl.GaussianPrior(np.ones(3), std=0.3)
    loss, posterior = build(prior, network), pacrl.GaussianPosterior(prior, covariance="full")
    parameters = (*posterior.parameters(), *loss.parameters())
    assert torch.autograd.gradcheck(lambda *_: loss(posterior), parameters, fast_mode=True)


def test_the_terms_match_monte_carlo_and_torch_distributions():
    loss, posterior = build(), pacrl.GaussianPosterior(PRIOR)
    terms, whitened = loss.terms(posterior), loss.summary(None)
    draws = posterior.sample(100_000).detach()
    sampled = (whitened.vector - draws @ whitened.matrix.T).square().sum(1).mean() / 2
    assert terms["empirical"].item() == pytest.approx(sampled.item(), rel=0.01)
    normal = torch.distributions.MultivariateNormal
    wanted = torch.distributions.kl_divergence(
        normal(posterior.mean, posterior.covariance()), normal(0.5 * PRIOR.mean, loss.covariance())
    )
    torch.testing.assert_close(terms["kl"], wanted)


def test_descent_reaches_the_closed_form_optimum():
    loss, posterior = build(), pacrl.GaussianPosterior(PRIOR, covariance="full")
    pacrl.descend(loss, posterior)
    matrix, vector, _ = loss.summary(None)
    precision = loss.covariance().inverse()
    covariance = (matrix.T @ matrix + precision).inverse()
    mean = covariance @ (matrix.T @ vector + loss.lam * precision @ PRIOR.mean)
    torch.testing.assert_close(posterior.mean, mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(posterior.covariance(), covariance, atol=1e-5, rtol=1e-2)
    assert loss.lam > 0.9


def test_a_misleading_prior_is_left():
    prior = pacrl.GaussianPrior(np.roll(WORLD.values, 3), std=0.3)
    loss, posterior = build(prior), pacrl.GaussianPosterior(prior, covariance="full")
    pacrl.descend(loss, posterior)
    assert loss.lam < 0.1
    np.testing.assert_allclose(posterior.mean.detach(), WORLD.values, atol=0.15)


def test_the_profiled_loss_is_the_loss_at_its_best_posterior():
    loss, posterior = (
        build().requires_grad_(False),
        pacrl.GaussianPosterior(PRIOR, covariance="full"),
    )
    best = pacrl.descend(loss, posterior).value
    matrix, vector, _ = loss.summary(None)
    kernel, ones = loss.covariance(), torch.ones(1).double()
    evidence = Evidence(
        matrix, vector, torch.eye(6).double(), [kernel], ones, means=PRIOR.mean[:, None]
    )
    evidence.units[0] = 1
    point = torch.tensor([0.5, 0, 0]).double()
    assert evidence(point).item() == pytest.approx(best, abs=1e-6)
    evidence.precision = 1.0
    assert torch.autograd.gradcheck(evidence, (point + 0.1).requires_grad_())
