"""What `evaluate`, `certify` and `plan` refuse, and what they say when they cannot certify."""

from itertools import cycle

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.certificates import held_out
from pacrl_torch.domains import worlds

RING = worlds.ring(8)
DATA, FEATURES = RING.sample(200, 5, seed=0), RING.features()
OPTIONS = {"gamma": 0.9, "reward_range": (0, 1)}


def exact(states):
    return torch.as_tensor(RING.values)[states[:, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1.5}, "gamma is 1.5"),
        ({"gamma": 1}, "Pass return_range"),
        ({"delta": 0}, "delta is 0"),
        ({"reward_range": (0, 0.5)}, r"in row \d+ is outside reward_range"),
        ({"reward_range": (1, 0)}, "the lower one first"),
        ({"return_range": (0, 0.7)}, "outside return_range"),
        ({"prior": pacrl.GaussianPrior([0.0], std=1)}, "1 weights but there are 8"),
        ({"claims": ["everything"]}, "Name one or more"),
        ({"concentrability": 2}, "Pass policy= too"),
        ({"forgetting_time": 0}, "forgetting_time is 0"),
        ({"structure": "dense"}, "Use one of"),
        ({"features": lambda s: s - s.double().mean(0)}, "changes from call to call"),
        ({"policy": lambda s: torch.rand(len(s), 2).softmax(1)}, "changes from call to call"),
        ({"policy": lambda s: torch.ones(len(s), 2)}, "add up to 1"),
    ],
)
def test_bad_options_name_their_remedy(options, message):
    with pytest.raises(ValueError, match=message):
        pacrl.evaluate(DATA, **{"features": FEATURES, **OPTIONS, **options})


def test_a_shuffled_buffer_is_fitted_but_not_certified():
    rows = np.random.default_rng(0).permutation(len(DATA))
    names = ("observations", "rewards", "next_observations")
    buffer = pacrl.Transitions(**{name: getattr(DATA, name)[rows] for name in names})
    result = pacrl.evaluate(buffer, FEATURES, **OPTIONS)
    assert RING.truth().error(result.value(RING.states)) < 0.05
    assert result.certificate.value_error is result.certificate.policy_value is None
    assert "episode_ids" in result.certificate.reason


def test_without_a_range_the_reason_names_the_option():
    assert "reward_range=" in str(pacrl.evaluate(DATA, FEATURES, gamma=0.9))


def test_too_few_units_give_the_largest_error_and_advice():
    certificate = pacrl.evaluate(DATA[:50], FEATURES, **OPTIONS).certificate
    assert certificate.value_error == pytest.approx(100)
    assert certificate.vacuous
    assert "more trajectories" in str(certificate)


def test_short_trajectories_blame_their_tails():
    certificate = pacrl.evaluate(RING.sample(3000, 1, seed=0), FEATURES, **OPTIONS).certificate
    assert "unseen tails" in certificate.advice


def test_certify_tells_a_good_function_from_a_bad_one():
    data = RING.sample(3000, 40, seed=0)
    good, bad = (
        pacrl.certify(lambda s, by=shift: exact(s) + by, data, **OPTIONS).certificate.value_error
        for shift in (0, 2)
    )
    assert good < 1 and 4 < bad < 6


def test_a_certified_module_is_not_changed_by_later_training():
    critic = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout(0.5))
    torch.nn.init.constant_(critic[0].bias, 9)
    result = pacrl.certify(critic, DATA, **OPTIONS)
    before = result.value(RING.states)
    torch.nn.init.zeros_(critic[0].bias)
    assert torch.equal(result.value(RING.states), before)


def test_lost_episodes_and_dropped_steps_count_at_their_worst():
    def certificate(**attributes):
        data = DATA[:]
        vars(data).update(attributes)
        claims = ["value_error", "bellman_residual"]
        return pacrl.certify(exact, data, claims=claims, **OPTIONS).certificate

    assert certificate(lost_episodes=200).value_error > 50 > certificate().value_error
    assert certificate(last_steps_dropped=True).bellman_residual > 100 / 6
    assert certificate().bellman_residual < 100 / 6
    assert certificate().visited_steps == 8


@pytest.mark.parametrize("options", [{"stationary": True, "length": 5}, {}])
def test_a_plan_is_what_a_perfect_fit_needs(options):
    plan = pacrl.plan(2.0, **OPTIONS, **options)
    world = worlds.ring(8, forward=1.0, reward_noise=0)

    def bound(share):
        data = world.sample(int(share * plan.trajectories), plan.length, seed=0)
        result = pacrl.evaluate(data, FEATURES, stationary=bool(options), **OPTIONS)
        return result.certificate.value_error

    assert bound(1.5) < 2.0 < bound(0.9)


def test_a_plan_says_when_no_number_of_trajectories_will_do():
    with pytest.raises(ValueError, match="unseen tails"):
        pacrl.plan(1.0, length=2, **OPTIONS)


def test_the_cap_on_visited_steps_is_paid_for_in_delta():
    # With no loss at all, the bound is B·(exp(ln(1/δ')/(m·b)) - 1), for a stake b just below 1.
    steps = np.tile(np.arange(4), 2000)
    data = pacrl.Transitions(
        observations=steps, next_observations=steps + 1, rewards=0 * steps, terminations=steps == 3
    )
    options = {"gamma": 1, "return_range": (0, 1), "claims": ["visited_error"]}
    certificate = pacrl.certify(lambda states: 0 * states, data, **options).certificate
    paid = np.log(3 * 4 / 0.05) / certificate.units  # H = 2², so δ' = δ/(3·4)
    assert certificate.visited_steps == 4
    assert paid < certificate.visited_error < 1.1 * paid


def test_folds_may_choose_different_kinds_of_horizon(monkeypatch):
    choices = cycle([3, None])
    monkeypatch.setattr(held_out, "choose_horizon", lambda *_: next(choices))
    result = pacrl.evaluate(DATA, FEATURES, stationary=True, **OPTIONS)
    low, high = result.certificate.policy_value
    assert low < RING.truth().mean < high
