"""What every posterior promises, checked against torch.distributions and dense algebra."""

import copy

import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence

from pacrl_torch import GaussianPosterior, GaussianPrior, LambdaPosterior, TileCoding

SIZE = 8
FAMILIES = {
    "diagonal": GaussianPosterior,
    "full": lambda prior: GaussianPosterior(prior, covariance="full"),
    "lambda": lambda prior: LambdaPosterior(prior, empirical_mean=np.arange(SIZE)),
    "learnt": lambda prior: LambdaPosterior(
        prior, empirical_mean=np.arange(SIZE), empirical_std=0.7, learn_empirical=True
    ),
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def law(gaussian):
    return MultivariateNormal(gaussian.mean, gaussian.covariance())


@pytest.fixture(params=["std", "covariance"])
def prior(request):
    if request.param == "std":
        return GaussianPrior(noise(SIZE), std=noise(SIZE, seed=1).exp())
    factor = noise(SIZE, 2 * SIZE)
    return GaussianPrior(noise(SIZE), covariance=factor @ factor.T)


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture
def posterior(family, prior):
    moved = family(prior)
    with torch.no_grad():
        for seed, parameter in enumerate(moved.parameters()):
            parameter += 0.2 * noise(*parameter.shape, seed=seed)
    return moved


def test_kl_matches_torch_for_its_own_prior_and_another(posterior, prior):
    torch.testing.assert_close(posterior.kl(), kl_divergence(law(posterior), law(prior)))
    other = GaussianPrior(np.ones(SIZE), std=2)
    torch.testing.assert_close(
        other.divergence(posterior), kl_divergence(law(posterior), law(other))
    )


def test_moments_match_the_dense_covariance(posterior):
    covariance, matrix = posterior.covariance(), noise(SIZE, SIZE)
    torch.testing.assert_close(posterior.variance(), covariance.diagonal())
    torch.testing.assert_close(posterior.trace(matrix), (covariance @ matrix).trace())
    sparse = TileCoding([-3], [3], tilings=2, tiles=4).encode(noise(20, 1))
    dense = sparse.dense()
    for rows in (sparse, dense):
        torch.testing.assert_close(
            posterior.row_variance(rows), (dense @ covariance @ dense.T).diagonal()
        )


def test_samples_follow_the_law(posterior):
    draws = (posterior.sample(20_000, seed=1) - posterior.mean).detach()
    white = torch.linalg.solve(law(posterior).scale_tril.detach(), draws.T)
    assert (white @ white.T / len(draws) - torch.eye(SIZE)).abs().max() < 0.05


def test_gradients_reach_every_parameter_and_not_the_prior(posterior):
    parameters = tuple(posterior.parameters())
    assert torch.autograd.gradcheck(lambda *_: posterior.kl(), parameters)
    assert all(grad.all() for grad in torch.autograd.grad(posterior.kl(), parameters))
    assert not list(posterior.prior.parameters())


def test_state_round_trips(posterior, family, prior):
    restored = family(prior)
    restored.load_state_dict(posterior.state_dict())
    assert torch.equal(restored.mean, posterior.mean)
    assert torch.equal(restored.covariance(), posterior.covariance())


def test_to_converts_the_posterior_and_leaves_the_callers_prior(posterior, prior):
    exact = posterior.kl().item()
    single = posterior.to(torch.float32).kl()
    assert single.dtype == torch.float32
    assert single.item() == pytest.approx(exact, rel=1e-4)
    assert prior.mean.dtype == torch.float64


def test_a_full_posterior_starts_at_the_prior(prior):
    assert GaussianPosterior(prior, covariance="full").kl().item() == pytest.approx(0, abs=1e-12)


def test_diagonal_forms_scale_to_a_million_weights():
    prior = GaussianPrior(torch.zeros(10**6), std=1)
    assert GaussianPosterior(prior).kl().item() == 0
    halved = LambdaPosterior(prior, empirical_mean=prior.mean, empirical_std=1, lam=1)
    assert halved.kl().item() == pytest.approx(10**6 * (np.log(2) - 0.5) / 2)


@pytest.mark.parametrize("lam", [0, 0.3, 1])
def test_lambda_family_is_the_papers(prior, lam):
    estimate = noise(SIZE, seed=5)
    posterior = LambdaPosterior(prior, empirical_mean=estimate, empirical_std=0.5, lam=lam)
    weight = lam * prior.covariance().inverse()
    covariance = (weight + 4 * torch.eye(SIZE)).inverse()
    torch.testing.assert_close(posterior.covariance(), covariance)
    torch.testing.assert_close(posterior.mean, covariance @ (weight @ prior.mean + 4 * estimate))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.2, momentum=0.5),
        lambda parameters: torch.optim.Adam(parameters, lr=0.05, betas=(0.7, 0.9)),
        lambda parameters: torch.optim.LBFGS(parameters, line_search_fn="strong_wolfe"),
    ],
)
def test_lambda_reaches_each_end_exactly_and_leaves_it(optimizer):
    original = LambdaPosterior(GaussianPrior([0], std=1), empirical_mean=[1])
    assert original.lam == 0.5
    posterior = copy.deepcopy(original)

    def settle(goal):
        stepper = optimizer(posterior.parameters())

        def closure():
            stepper.zero_grad()
            # Two reads that pull opposite ways: only their sum may be projected.
            loss = (posterior.lam - goal + 5) ** 2 - 10 * posterior.lam
            loss.backward()
            return loss

        for _ in range(80):
            stepper.step(closure)
        return posterior.lam.item()

    assert settle(3) == 1
    assert settle(-3) == 0
    assert settle(0.4) == pytest.approx(0.4, abs=0.03)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda _: GaussianPrior([0]), "exactly one"),
        (lambda _: GaussianPrior([[0]], std=1), "one weight for each feature"),
        (lambda _: GaussianPrior([np.nan], std=1), "finite"),
        (lambda _: GaussianPrior([0], std=0), "positive"),
        (lambda _: GaussianPrior([0], std=[1, 1]), "shape"),
        (lambda _: GaussianPrior([0], std=1, features=TileCoding([0], [1])), "features"),
        (lambda _: GaussianPrior([0, 0], covariance=[1, 1]), "std="),
        (lambda _: GaussianPrior([0, 0], covariance=[[1, 0], [1, 1]]), "symmetric"),
        (lambda _: GaussianPrior([0, 0], covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda prior: GaussianPosterior(prior, covariance="dense"), '"full"'),
        (lambda prior: LambdaPosterior(prior, empirical_mean=[0, 0]), "empirical_mean"),
        (lambda prior: LambdaPosterior(prior, empirical_mean=[0], lam=1.5), r"\[0, 1\]"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build(GaussianPrior([0], std=1))
