import math

import numpy as np
import pytest
import torch
from scipy import integrate

import pacrl_torch as pacrl
from pacrl_torch.bounds.betting import STAKES, wealth_lost
from pacrl_torch.certificates.held_out import CREDITS
from pacrl_torch.domains.worlds import chain, ring
from pacrl_torch.models.clipped import clipped_normal

WORLD = chain(6, gamma=0.7, episodic=True)
FEATURES = WORLD.features()
OPTIONS = {"gamma": 0.7, "reward_range": (0, 1)}
HIGH = 1 / 0.3
PRIOR = pacrl.GaussianPrior(WORLD.values + 0.1, std=0.1)


def scalar(number):
    return torch.tensor(float(number), dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(("mean", "std"), [(0.3, 0.2), (-1, 0.5), (1.2, 3), (0.5, 1e-9), (9, 1)])
def test_clipped_moments_match_quadrature(mean, std):
    def expect(function):
        kinks = [z for z in (-mean / std, (1 - mean) / std) if abs(z) < 12]
        weighted = lambda z: function(mean + std * z) * math.exp(-z * z / 2)  # noqa: E731
        return integrate.quad(weighted, -12, 12, points=kinks)[0] / math.sqrt(2 * math.pi)

    centre = expect(lambda v: np.clip(v, 0, 1))
    parts = (lambda v: (np.clip(v, 0, 1) - centre) ** 2,)
    expected = [centre, *map(expect, (*parts, lambda v: max(-v, 0), lambda v: max(v - 1, 0)))]
    found = clipped_normal(scalar(mean), scalar(std**2), 0.0, 1.0)
    assert [part.item() for part in found] == pytest.approx(expected, abs=1e-7)


def true_residuals(data, weights, horizon):
    """(3, draws, episodes) V less its true target, V less its own, and the error at the end."""
    values, exact, found = weights.clamp(0, HIGH), torch.as_tensor(WORLD.values), []
    for episode in data.episode_ids.unique():
        rows = data[data.episode_ids == episode][:horizon]
        start, end = values[:, rows.observations[0, 0]], rows.next_observations[-1, 0]
        decay = 0.7 ** len(rows) * float(~rows.terminations[-1])
        seen = sum(0.7**step * reward for step, reward in enumerate(rows.rewards))
        error = (values[:, end] - exact[end]) * (len(rows) == horizon and decay > 0)
        true = start - seen - decay * exact[end]
        found.append(torch.stack([true, true - decay * error, error]))
    return torch.stack(found, 2) / HIGH


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("length", "horizon"), [(None, None), (3, None), (3, 2), (3, 4)])
@pytest.mark.parametrize(("centre", "std"), [(1.6, 0.03), (1.6, 0.25), (0.0, 0.5), (3.5, 3.0)])
def test_unit_powers_bound_the_monte_carlo_loss_of_wealth(length, horizon, centre, std, grouped):
    data, pilot = (WORLD.sample(15, length, seed=s, rollouts=1 + grouped) for s in (0, 1))
    posterior = pacrl.GaussianPrior(np.full(6, centre), covariance=std**2 * (np.eye(6) + 1) / 2)
    options = {"stationary": horizon is not None, "horizon": horizon, "pilot": pilot}
    loss = pacrl.PACBayesLoss(data, FEATURES, PRIOR, **options, **OPTIONS)
    true, own, error = true_residuals(data, posterior.sample(10_000), horizon)
    if grouped:
        kinds = [(own.view(len(own), -1, 2).prod(2), 1)]
    else:  # the losses of docs/theory.md, each with the share of it that one episode holds
        credits = [0] if horizon is None else [0.7 ** (horizon * power) for power in CREDITS]
        partners = loss.sample.kept(horizon).partners
        alone = partners == torch.arange(15)
        kinds = [(true**2 - credit * error**2, 1) for credit in credits]
        kinds.append((own * own[:, partners] / (1 + alone), (1 + alone) / 2))
    stakes = torch.tensor(STAKES)[[30, 50, 70]]
    bounds = np.stack([wealth_lost(unit) for unit in loss.unit_powers(posterior)])
    bounds = torch.tensor(bounds[..., [30, 50, 70]])
    for (losses, share), bound in zip(kinds, bounds.permute(1, 2, 0), strict=True):
        draws = -(-stakes[:, None, None] * losses).log1p() * share
        assert (bound >= draws.mean(1) - 4 * draws.std(1) / 100 - 1e-12).all()
        if length is None and std < 0.1:
            torch.testing.assert_close(bound[0], draws[0].mean(0), rtol=0.02, atol=1e-5)


@pytest.mark.parametrize("horizon", [2, None])
def test_total_is_the_theorem_and_a_chosen_horizon_is_paid_for(horizon):
    data, posterior = ring(6).sample(300, 2, seed=0), pacrl.GaussianPosterior(PRIOR, mean=[1.2] * 6)
    loss = pacrl.PACBayesLoss(data, FEATURES, PRIOR, stationary=True, horizon=horizon, **OPTIONS)
    nats = posterior.kl().item() + math.log((1 if horizon else 3 * 4) / 0.03)
    stakes, kept = torch.tensor(STAKES), 1 - 0.7**2
    rates = torch.cat([stakes * kept, stakes * kept**2 / 2])  # squares, and then pairs
    prior = (torch.tensor([32, 1]).double() / 33 / 96).log().repeat_interleave(96)
    lost = torch.tensor(wealth_lost(loss.unit_powers(posterior).sum(0))).flatten() - prior
    logs = (torch.linspace(0, 800, 8001)[:, None] * rates - lost).log_softmax(1)
    costs = (logs.exp() * (lost + logs)).sum(1) + nats
    share = (-(-costs / 300).expm1() / (logs.exp() @ rates)).min().item()
    assert loss.horizon == 2
    assert loss(posterior).item() == pytest.approx(HIGH**2 * share)


@pytest.mark.parametrize(("length", "moves"), [(None, True), (3, False)])
def test_the_mean_moves_only_where_the_loss_is_unbiased(length, moves):
    data, pilot = (WORLD.sample(500, length, seed=seed) for seed in (0, 1))
    loss = pacrl.PACBayesLoss(data, FEATURES, PRIOR, pilot=pilot, **OPTIONS)
    posterior = loss.posterior()
    start = loss(posterior).item()
    assert pacrl.descend(loss, posterior).value < start
    assert posterior.kl() > 0
    assert torch.equal(posterior.mean, PRIOR.mean) != moves


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_certify_returns_the_mean_clipped_value_with_the_losses_bound(covariance, tmp_path):
    prior = pacrl.GaussianPrior(WORLD.values, std=0.5)
    loss = pacrl.PACBayesLoss(WORLD.sample(500, None, seed=0), FEATURES, prior, **OPTIONS)
    posterior = pacrl.GaussianPosterior(prior, covariance=covariance)
    draws = posterior.sample(50_000).detach().clamp(0, HIGH).mean(0)
    result = loss.certify(posterior)
    certificate = result.certificate
    assert certificate.value_error == pytest.approx(loss(posterior).item(), rel=1e-12)
    assert sum(certificate.terms.values()) == pytest.approx(certificate.value_error)
    pacrl.descend(loss, posterior)  # the result must not follow
    values = result.value(WORLD.states)
    torch.testing.assert_close(values, draws, atol=0.01, rtol=0)
    assert WORLD.truth().error(values) < loss(posterior) < certificate.value_error
    low, high = certificate.policy_value
    assert high - 0.5 < low < WORLD.truth().mean < high
    result.save(tmp_path / "result")
    assert torch.equal(pacrl.load_result(tmp_path / "result").value(WORLD.states), values)


@pytest.mark.parametrize("stationary", [False, True])
def test_descent_returns_from_far_outside_the_range(stationary):
    prior = pacrl.GaussianPrior(np.full(6, 60.0), std=30)
    data = WORLD.sample(1500, 8, seed=0)
    loss = pacrl.PACBayesLoss(data, FEATURES, prior, stationary=stationary, **OPTIONS)
    posterior = pacrl.GaussianPosterior(prior)
    with torch.no_grad():
        posterior.log_scale -= 4
    assert loss(posterior) > HIGH**2
    pacrl.descend(loss, posterior, steps=120)
    result = loss.certify(posterior)
    assert not result.certificate.vacuous
    assert WORLD.truth().error(result.value(WORLD.states)) < 0.02


def test_groups_count_once_and_lost_episodes_count_as_the_worst():
    data = WORLD.sample(100, None, seed=0, rollouts=3)
    whole = pacrl.PACBayesLoss(data, FEATURES, PRIOR, **OPTIONS)
    assert whole.certify(PRIOR).certificate.units == 100
    data.lost_episodes = 25
    holed = pacrl.PACBayesLoss(data, FEATURES, PRIOR, **OPTIONS)
    assert holed.terms(PRIOR)["empirical"].item() == pytest.approx(
        0.8 * whole.terms(PRIOR)["empirical"].item() + 0.2 * HIGH**2
    )


def test_certify_refuses_features_that_may_have_seen_the_data():
    data = WORLD.sample(20, 3, seed=0)
    table = torch.nn.Embedding.from_pretrained(torch.eye(6), freeze=False)
    for features in (lambda states: table(states), table):
        loss = pacrl.PACBayesLoss(data, features, PRIOR, **OPTIONS)
        with pytest.raises(ValueError, match="trainable"):
            loss.certify(PRIOR)
    table.requires_grad_(False)
    with pytest.raises(ValueError, match="were trainable"):
        loss.certify(PRIOR)
    assert pacrl.PACBayesLoss(data, table, PRIOR, **OPTIONS).certify(PRIOR).certificate.units == 20
    centred = pacrl.PACBayesLoss(data, lambda x: table(x) - table(x).mean(0), PRIOR, **OPTIONS)
    with pytest.raises(ValueError, match="from call to call"):
        centred.certify(PRIOR)


def test_certify_refuses_weights_loaded_into_the_features_later():
    table = torch.nn.Embedding.from_pretrained(torch.eye(6))
    loss = pacrl.PACBayesLoss(WORLD.sample(2000, None, seed=0), table, PRIOR, **OPTIONS)
    table.load_state_dict({"weight": 9 * torch.eye(6)})
    with pytest.raises(ValueError, match="changed since this loss was built"):
        loss.certify(PRIOR)


def test_rows_without_known_units_are_refused():
    rows = pacrl.Transitions(observations=[1, 3], next_observations=[2, 4], rewards=[0, 0])
    with pytest.raises(ValueError, match="episode_ids"):
        pacrl.PACBayesLoss(rows, FEATURES, PRIOR, **OPTIONS)
