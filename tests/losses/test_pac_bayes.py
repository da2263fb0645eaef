import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pacrl_torch.bounds.kl_inverse import kl_upper
from scipy import integrate, optimize, special, stats

import pacrl_torch as pacrl
from pacrl_torch.domains.worlds import chain, ring
from pacrl_torch.models.clipped import clipped_normal

WORLD = chain(6, gamma=0.7, episodic=True)
FEATURES = WORLD.features()
OPTIONS = {"gamma": 0.7, "reward_range": (0, 1)}
HIGH = 1 / 0.3
PRIOR = pacrl.GaussianPrior(WORLD.values + 0.1, std=0.1)


def scalar(number):
    return torch.tensor(float(number), dtype=torch.float64, requires_grad=True)


def inverse(mean, budget):
    def excess(q):
        return special.rel_entr(mean, q) + special.rel_entr(1 - mean, 1 - q) - budget

    return 1.0 if excess(1 - 1e-15) < 0 else optimize.brentq(excess, mean, 1 - 1e-15, xtol=1e-15)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.floats(0, 0.999), st.floats(1e-6, 50))
def test_kl_upper_is_the_inverse_rounded_up_and_never_flat(mean, budget):
    exact, inputs = inverse(mean, budget), (scalar(mean), scalar(budget))
    bound = kl_upper(*inputs)
    assert bound.item() >= exact - 1e-13
    if exact < 1 - 1 / math.e:
        assert bound.item() == pytest.approx(exact, rel=1e-7)
    assert min(torch.autograd.grad(bound, inputs)) > 0.3


def test_the_moment_bound_holds_for_the_fewest_units():
    for units in range(1, 9):
        moment = sum(stats.binom.pmf(k, units, k / units) for k in range(units + 1))
        assert moment <= 2 * math.sqrt(units)


@pytest.mark.parametrize(("mean", "std"), [(0.3, 0.2), (-1, 0.5), (1.2, 3), (0.5, 1e-9), (9, 1)])
def test_clipped_moments_match_quadrature(mean, std):
    def expect(function):
        kinks = [z for z in (-mean / std, (1 - mean) / std) if abs(z) < 12]
        weighted = lambda z: function(mean + std * z) * math.exp(-z * z / 2)  # noqa: E731
        return integrate.quad(weighted, -12, 12, points=kinks)[0] / math.sqrt(2 * math.pi)

    centre = expect(lambda v: np.clip(v, 0, 1))
    parts = (lambda v: (np.clip(v, 0, 1) - centre) ** 2, lambda v: 0 < v < 1)
    expected = [centre, *map(expect, (*parts, lambda v: max(-v, 0), lambda v: max(v - 1, 0)))]
    found = clipped_normal(scalar(mean), scalar(std**2), 0.0, 1.0)
    assert [part.item() for part in found] == pytest.approx(expected, abs=1e-7)


def sampled_losses(data, weights, horizon):
    """(draws, episodes) the losses of docs/losses.md, one episode at a time."""
    values, losses = weights.clamp(0, HIGH), []
    for episode in data.episode_ids.unique():
        rows = data[data.episode_ids == episode][:horizon]
        start, decay = values[:, rows.observations[0, 0]], 0.7 ** len(rows)
        seen = sum(0.7**step * reward for step, reward in enumerate(rows.rewards))
        if rows.terminations[-1]:
            losses.append((start - seen) ** 2)
        elif len(rows) == horizon:
            target = seen + decay * values[:, rows.next_observations[-1, 0]]
            losses.append((start - target) ** 2 / (1 - decay))
        else:
            losses.append(torch.maximum(start - seen, seen + decay * HIGH - start) ** 2)
    return torch.stack(losses, 1)


@pytest.mark.parametrize("horizon", [None, 2, 4])
@pytest.mark.parametrize(("centre", "std"), [(1.6, 0.25), (0.0, 0.5), (3.5, 3.0)])
def test_unit_losses_bound_monte_carlo_and_match_it_inside_the_range(horizon, centre, std):
    data = WORLD.sample(25, 3, seed=0)
    prior = pacrl.GaussianPrior(np.full(6, centre), covariance=std**2 * (np.eye(6) + 1) / 2)
    loss = pacrl.PACBayesLoss(
        data, FEATURES, prior, stationary=horizon is not None, horizon=horizon, **OPTIONS
    )
    draws = sampled_losses(data, prior.sample(20_000), horizon)
    excess = (loss.unit_losses(prior) - draws.mean(0)) / (draws.std(0) / 20_000**0.5)
    assert excess.min() > -4
    assert centre != 1.6 or excess.max() < 4


@pytest.mark.parametrize("horizon", [2, None])
def test_total_is_the_theorem_and_a_chosen_horizon_is_paid_for(horizon):
    data, posterior = ring(6).sample(300, 2, seed=0), pacrl.GaussianPosterior(PRIOR, mean=[1.2] * 6)
    loss = pacrl.PACBayesLoss(data, FEATURES, PRIOR, stationary=True, horizon=horizon, **OPTIONS)
    nats = posterior.kl().item() + math.log(2 * 300**0.5 / 0.04 * (1 if horizon else 2 * 3))
    share = inverse(loss.unit_losses(posterior).mean().item() / HIGH**2, nats / 300)
    assert loss.horizon == 2
    assert loss(posterior).item() == pytest.approx(HIGH**2 * share / (1 - 0.7**2))


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_certify_returns_the_mean_clipped_value_with_the_losses_bound(covariance, tmp_path):
    prior = pacrl.GaussianPrior(WORLD.values, std=0.5)
    loss = pacrl.PACBayesLoss(WORLD.sample(500, None, seed=0), FEATURES, prior, **OPTIONS)
    posterior = pacrl.GaussianPosterior(prior, covariance=covariance)
    draws = posterior.sample(50_000).detach().clamp(0, HIGH).mean(0)
    result = loss.certify(posterior)
    certificate = result.certificate
    assert certificate.value_error == loss(posterior).item()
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


def test_certify_sees_weights_loaded_into_the_features_later():
    table = torch.nn.Embedding.from_pretrained(torch.eye(6))
    loss = pacrl.PACBayesLoss(WORLD.sample(2000, None, seed=0), table, PRIOR, **OPTIONS)
    before = loss(PRIOR).item()
    table.load_state_dict({"weight": 9 * torch.eye(6)})
    result = loss.certify(PRIOR)
    assert before < WORLD.truth().error(result.value(WORLD.states)) < result.certificate.value_error


def test_rows_without_known_units_are_refused():
    rows = pacrl.Transitions(observations=[1, 3], next_observations=[2, 4], rewards=[0, 0])
    with pytest.raises(ValueError, match="episode_ids"):
        pacrl.PACBayesLoss(rows, FEATURES, PRIOR, **OPTIONS)
