import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.bellman import sums
from pacrl_torch.domains.worlds import ring
from pacrl_torch.losses import inference, plug_in, statistics
from pacrl_torch.losses.covariance import Covariance
from pacrl_torch.losses.inference import gaussian_cost

WORLD = ring(6, gamma=0.7)
DATA, FEATURES = WORLD.sample(100, 3, seed=0), WORLD.features()
PRIOR = pacrl.GaussianPrior(WORLD.values, std=0.3)
Normal = torch.distributions.MultivariateNormal


def build(prior=PRIOR, features=FEATURES, data=DATA, **options):
    return pacrl.PlugInLoss(data, features, prior, **{"gamma": 0.7} | options)


@pytest.mark.parametrize("structure", ["auto", "sparse"])
def test_gradcheck_through_the_posterior_and_the_loss(structure):
    network = torch.nn.Sequential(torch.nn.Linear(1, 3).double(), torch.nn.Tanh())
    with torch.no_grad():
        network[0].weight.copy_(torch.tensor([[0.9], [-0.7], [0.1]]))
        network[0].bias.copy_(torch.tensor([-1.0, 3.0, 1.0]))
    prior, network = pacrl.GaussianPrior(np.ones(3), std=0.3), network.requires_grad_(False)
    loss = build([prior, pacrl.GaussianPrior([1, 0, 2], std=1)], network, structure=structure)
    posterior = pacrl.GaussianPosterior(prior, covariance="full")
    parameters = [part for part in (*posterior.parameters(), *loss.parameters()) if part.numel()]
    parameters = [part for part in parameters if part.requires_grad]
    assert torch.autograd.gradcheck(lambda *_: loss(posterior), parameters, fast_mode=True)


def test_the_gaussian_cost_is_a_log_density_with_its_gradient():
    generator = torch.Generator().manual_seed(0)
    factor, residual = (
        torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in ((4, 6), 4)
    )
    found = gaussian_cost(residual, factor @ factor.T) + 2 * np.log(2 * np.pi)
    wanted = -Normal(torch.zeros(4), factor @ factor.T).log_prob(residual)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, (factor, residual)) for x in (found, wanted))
    )


def test_the_loss_is_the_expected_misfit_plus_the_kl():
    """With every equation tested, its change between posteriors is that of the definition."""
    loss = build(data=WORLD.sample(200, 1, seed=0))
    scales, (equations,) = loss._noise * loss._scales()[1], loss._inference.equations
    found, noise = equations.sums, scales[-1] * equations.dense_noise()
    covariance = Covariance(loss._inference.shapes, scales[:-1]) @ torch.eye(6).double()
    prior = Normal(loss._centre(), (covariance + covariance.T) / 2)
    gaps = []
    for std in (0.05, 0.2):
        posterior = pacrl.GaussianPrior(WORLD.values + std, std=std)
        kl = torch.distributions.kl_divergence(
            Normal(posterior.mean, posterior.covariance()), prior
        )
        residuals = found.phi_y - posterior.sample(200_000) @ found.phi_psi.T
        misfit = (residuals @ noise.inverse() * residuals).sum(1) / 2
        terms = loss.terms(posterior)
        assert terms["kl"].item() == pytest.approx(kl.item(), rel=1e-6)
        assert terms["empirical"].item() == pytest.approx(misfit.mean().item(), rel=0.01)
        gaps.append(terms["total"].item())
    assert gaps[0] < gaps[1]


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_descent_ends_where_a_plain_optimiser_does(covariance):
    loss, posterior = build(), pacrl.GaussianPosterior(PRIOR, covariance=covariance)
    found = pacrl.descend(loss, posterior).value
    assert found == pytest.approx(loss(posterior).item())
    plain = pacrl.GaussianPosterior(PRIOR, covariance=covariance)
    optimizer = torch.optim.LBFGS(plain.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (value := loss(plain)).backward()
        return value

    optimizer.step(closure)
    torch.testing.assert_close(posterior.mean, plain.mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(posterior.covariance(), plain.covariance(), atol=1e-6, rtol=1e-2)
    assert loss.lam > 0.9


def test_a_misleading_prior_is_left():
    prior = pacrl.GaussianPrior(np.roll(WORLD.values, 3), std=0.3)
    loss, posterior = build(prior), pacrl.GaussianPosterior(prior, covariance="full")
    pacrl.descend(loss, posterior)
    assert loss.lam < 0.25
    np.testing.assert_allclose(posterior.mean.detach(), WORLD.values, atol=0.15)


def walk(states=150, *, rows=3000, actions=1):
    """A walk around a ring with smooth rewards, three steps at a time. Actions set its pace."""
    generator = np.random.default_rng(0)
    taken = generator.integers(actions, size=(rows // 3, 3))
    moves = generator.integers(-1, 2, size=taken.shape) + taken
    after = generator.integers(states, size=(rows // 3, 1)) + moves.cumsum(1)
    before = (after - moves).ravel() % states
    return pacrl.Transitions(
        observations=before,
        next_observations=after.ravel() % states,
        actions=taken.ravel(),
        rewards=np.sin(2 * np.pi * before / states) + 0.1 * generator.normal(size=rows),
        episode_ids=np.arange(rows) // 3,
    )


def fitted(features, data, **options):
    loss = build(None, features, data, **options)
    pacrl.descend(loss, posterior := loss.posterior())
    return posterior.mean.detach()


def test_the_fit_is_the_same_however_many_features_there_are():
    """Kernels, structure and shapes all remain, through every way of holding and solving."""
    data = walk()
    usual = fitted(pacrl.OneHot(160), data)
    for size in (2047, 2049, 20_000):
        torch.testing.assert_close(fitted(pacrl.OneHot(size), data)[:160], usual, atol=0.02, rtol=0)
    plain = fitted(pacrl.OneHot(20_000), data, structure="independent")
    assert (plain[:160] - usual).abs().max() > 0.1


@pytest.mark.parametrize("states", [2047, 2049, 20_000])
def test_smooth_values_are_learnt_from_fewer_rows_than_states(states):
    """On so large a ring a walk hardly moves, so a value is its reward over 1 - γ."""
    truth = torch.sin(2 * torch.pi * torch.arange(states) / states) / 0.3
    found = fitted(pacrl.OneHot(states), walk(states, rows=900))
    assert (found - truth).square().mean() < 0.01 * truth.var()


@pytest.mark.parametrize(("gamma", "allowed"), [(0.7, 2.2), (0.95, 1.5)])
@pytest.mark.parametrize("states", [400, 1500])
def test_scrambled_paths_to_a_goal_are_fitted_nearly_as_well_as_by_lstd(states, gamma, allowed):
    """Each step costs 1 and mostly leads nearer the goal. A state's number says nothing of it."""
    generator = np.random.default_rng(0)
    depth = np.arange(states) % 20
    onward = (generator.integers(states // 20, size=states) * 20 + depth - 1) % states
    names, before = generator.permutation(states), generator.integers(states, size=12 * states)
    moved = generator.random(len(before)) < 0.9
    ended = moved & (depth[before] == 0)
    data = pacrl.Transitions(
        observations=names[before],
        next_observations=names[np.where(moved, onward[before], before)],
        rewards=20.0 * ended - 1,
        terminations=ended,
        episode_ids=np.arange(len(before)),
    )
    truth = [(0.9 * 20 - 1) / (1 - 0.1 * gamma)]
    for _ in range(19):
        truth.append((0.9 * gamma * truth[-1] - 1) / (1 - 0.1 * gamma))
    features = pacrl.OneHot(states)
    ours, plain = (
        np.mean((weights.numpy()[names] - np.array(truth)[depth]) ** 2)
        for weights in (
            fitted(features, data, gamma=gamma),
            pacrl.lstd(data, features, gamma=gamma),
        )
    )
    assert ours < allowed * plain


def hesitant(states):
    return torch.softmax(torch.stack([(states / 9).sin(), (states / 5).cos()], 1).double(), 1)


@pytest.mark.parametrize(
    ("features", "policy"),
    [
        (pacrl.TileCoding([0], [149], tilings=3, tiles=40), None),
        (pacrl.RadialFeatures.grid([0], [149], 120), None),
        (pacrl.OneHot(170), hesitant),
        (pacrl.RadialFeatures.grid([0], [149], 60), hesitant),
        (pacrl.RadialFeatures.grid([0], [149], 60), lambda states: hesitant(states).round()),
    ],
)
def test_rows_and_moments_give_one_system_and_both_solvers_one_mean(monkeypatch, features, policy):
    data, systems = walk(rows=900, actions=2), []
    features = features if policy is None else pacrl.StateAction(features, 2)
    monkeypatch.setattr(inference, "WAY", 1e-12)
    monkeypatch.setattr(inference, "NOISE", 1e-8)
    monkeypatch.setattr(sums, "SMALL", 0)
    monkeypatch.setattr(statistics, "SMALL", 0)
    for kept in (0, 100):
        monkeypatch.setattr(statistics, "ROWS_PER_WEIGHT", kept)
        loss = build(None, features, data, policy=policy)
        found = loss._inference.found.sums
        assert (found[0].rows is not None) == bool(kept)
        weights = torch.arange(len(found[0].phi)).double().cos()[:, None]
        systems.append([(s.phi_y, s.tested_by(weights), s.differences(weights)) for s in found])
        means = []
        for dense in (512, 0):
            monkeypatch.setattr(plug_in, "SMALL", dense)
            with torch.no_grad():
                means.append(loss._forms(loss.posterior())[1].mean)
        torch.testing.assert_close(*means, atol=1e-3, rtol=0)
    torch.testing.assert_close(*systems)


def test_many_actions_learn_from_one_another():
    """Each action has four rows. What a state pays is the same for all, and γ is 0."""
    generator, actions = torch.Generator().manual_seed(0), 300
    states = torch.rand(1200, generator=generator)
    data = pacrl.Transitions(
        observations=states,
        next_observations=states,
        actions=torch.arange(1200) % actions,
        rewards=(6 * states).sin() + 0.3 * torch.randn(1200, generator=generator),
        terminations=torch.ones(1200, dtype=torch.bool),
    )
    bumps = pacrl.RadialFeatures.grid([0], [1], 15)
    evenly = lambda x: torch.full((len(x), actions), 1 / actions).double()  # noqa: E731
    weights = fitted(pacrl.StateAction(bumps, actions), data, policy=evenly).view(actions, -1)
    assert (bumps(states) @ weights.T - (6 * states).sin()[:, None]).square().mean() < 0.003


@pytest.mark.parametrize(
    "prior", [PRIOR, pacrl.GaussianPrior(np.ones(6), covariance=np.eye(6) + 1)]
)
def test_the_papers_family_with_a_free_estimate_reaches_the_best_mean(prior):
    free = pacrl.GaussianPosterior(prior)
    family = pacrl.LambdaPosterior(prior, empirical_mean=np.arange(6) * 1e4, learn_empirical=True)
    for posterior in (free, family):
        pacrl.descend(build(prior), posterior, steps=30)
    torch.testing.assert_close(family.mean, free.mean, atol=0.005, rtol=0)
