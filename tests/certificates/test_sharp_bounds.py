"""Paired first states, gains over a rival, the stationary interval and a few long episodes."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl
from pacrl_torch.certificates.declarations import Declarations
from pacrl_torch.certificates.sample import Sample
from pacrl_torch.data.source import TransitionStream
from pacrl_torch.domains.worlds import ring
from studies.audit.worlds import biased_coins, coin_flips

COINS = {"gamma": 1, "return_range": (0, 1)}
TWO = biased_coins([0.2, 0.8], [0.5, 0.5])
FLIPS = TWO.sample(3000, None, seed=0)


def table(*values):
    return lambda states: torch.tensor(values, dtype=torch.float64)[states[:, 0].long()]


def one_step(states, rewards):
    return pacrl.Transitions(
        observations=states,
        next_observations=states,
        rewards=rewards,
        terminations=states == states,
    )


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, 3.5]), min_size=1, max_size=12))
def test_partners_are_mutual_and_leave_one_of_a_state_at_most(states):
    states = np.array(states)
    cut = Sample.of(one_step(states, 0 * states), Declarations.check(**COINS)).kept(None)
    partners = cut.partners.numpy()
    assert (partners[partners] == np.arange(len(states))).all()
    assert (states[partners] == states).all()
    assert cut.alone.sum() == (np.unique(states, return_counts=True)[1] % 2).sum()


def test_states_that_only_round_alike_are_not_partners():
    states = 1 + 1e-12 * np.arange(6)
    assert (
        Sample.of(one_step(states, 0 * states), Declarations.check(**COINS)).kept(None).alone.all()
    )


def test_equal_first_states_cancel_the_noise_in_all_three_entries():
    world, prior = coin_flips(30), pacrl.GaussianPrior([0.5] * 32, std=0.01)
    data = world.sample(10_000, None, seed=0)
    loss = pacrl.PACBayesLoss(data, world.features(), prior, **COINS)
    for result in (
        pacrl.evaluate(data, **COINS),
        pacrl.certify(table(*[0.5] * 32), data, **COINS),
        loss.certify(prior),
    ):
        assert result.certificate.value_error < 0.025  # the return's variance is 0.25
    batch = torch.arange(0, 10_000, 97)
    torch.testing.assert_close(loss.unit_powers(prior, batch), loss.unit_powers(prior)[batch])


def test_a_long_stream_pairs_the_units_that_it_keeps():
    data = TWO.sample(60_000, None, seed=0)

    class Batches(TransitionStream):
        def __iter__(self):
            return (data[start : start + 25_000] for start in range(0, len(data), 25_000))

    wrong = table(0.4, 0.6, 0, 0)
    streamed, whole = (
        pacrl.certify(wrong, each, **COINS).certificate for each in (Batches(), data)
    )
    assert 0.04 < whole.value_error < streamed.value_error < 0.055
    assert streamed.policy_value == pytest.approx(whole.policy_value)
    assert streamed.gain_over_constant == pytest.approx(whole.gain_over_constant)


@pytest.mark.parametrize(
    ("function", "baseline", "gain", "words"),
    [
        ((0.2, 0.8), (0.4, 0.6), 0.04, "It beats the baseline"),
        ((0.4, 0.6), (0.2, 0.8), -0.04, "It is worse than the baseline"),
        ((0.3, 0.8), (0.2, 0.7), 0.0, "It is not shown to beat the baseline"),
    ],
)
def test_two_critics_are_compared(function, baseline, gain, words, tmp_path):
    function = table(*function, 0, 0)
    result = pacrl.certify(function, FLIPS, baseline=table(*baseline, 0, 0), **COINS)
    low, high = result.certificate.gain_over_baseline
    assert gain - 0.02 < low < gain < high < gain + 0.02
    assert str(result).splitlines()[2].startswith(words)
    result.save(tmp_path / "result")
    assert pacrl.load_result(tmp_path / "result", value_function=function).to_dict() == (
        result.to_dict()
    )


def test_a_comparison_that_is_the_only_claim_is_narrower():
    options = {"baseline": table(0.4, 0.6, 0, 0), **COINS}
    shared, alone = (
        pacrl.certify(table(0.2, 0.8, 0, 0), FLIPS, claims=claims, **options).certificate
        for claims in (None, ["gain_over_baseline"])
    )
    assert alone.value_error is alone.policy_value is None
    assert shared.gain_over_baseline[0] < alone.gain_over_baseline[0] < 0.04


def test_a_baseline_must_be_fixed_fresh_and_of_state_values():
    function = table(0.2, 0.8, 0, 0)
    fitted = pacrl.evaluate(FLIPS, **COINS)
    assert 0.05 < fitted.certificate.gain_over_constant < 0.09
    reused = pacrl.certify(function, FLIPS, baseline=fitted.value, **COINS).certificate
    assert reused.gain_over_baseline is None and "same data" in reused.reason
    with pytest.raises(ValueError, match="baseline gave shape"):
        pacrl.certify(function, FLIPS, baseline=lambda states: states.expand(-1, 2), **COINS)
    with pytest.raises(ValueError, match="output of baseline is NaN"):
        pacrl.certify(function, FLIPS, baseline=table(0, math.nan, 0, 0), **COINS)
    with pytest.raises(ValueError, match="Pass baseline="):
        pacrl.certify(function, FLIPS, claims=["gain_over_baseline"], **COINS)
    with pytest.raises(ValueError, match="Leave out policy="):
        pacrl.certify(function, FLIPS, baseline=function, policy=lambda s: 0 * s, **COINS)


def test_the_whole_range_is_not_printed_as_a_certificate():
    stated = pacrl.Certificate(0.05, 25.0, policy_value=(0.0, 10.0), assumptions=("a",), reason="b")
    assert str(stated) == "No certificate: b."


def test_a_constant_is_never_said_to_beat_the_best_one():
    result = pacrl.certify(table(0.5, 0.5, 0, 0), FLIPS, **COINS)
    assert -0.01 < result.certificate.gain_over_constant < 0
    answer, rest = str(result).split("\n\n")
    assert len(answer.splitlines()) == 3 and "not shown to beat the best constant" in answer
    assert "\nAssumes:\n  - the observations are Markov" in rest


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(0, 0.5), st.floats(0, 0.3), st.floats(0, 0.5))
def test_a_widened_certificate_holds_for_the_farthest_function(error, slack, radius):
    spread = 0.3  # the error of the best constant
    stated = pacrl.Certificate(
        0.05, 0.25, (error + slack) ** 2, gain_over_constant=spread**2 - error**2
    ).widened(radius)
    assert stated.value_error >= min((error + radius) ** 2, 1) - 1e-12
    assert stated.gain_over_constant <= spread**2 - (error + radius) ** 2 + 1e-12


def test_stationary_windows_bound_the_value_whatever_the_function():
    world = ring()
    options = {"gamma": 0.9, "reward_range": (0, 1), "stationary": True}
    result = pacrl.certify(lambda states: 0 * states, world.sample(3000, 5, seed=0), **options)
    low, high = result.certificate.policy_value
    assert high - 0.25 < low < world.truth().mean < high


def test_a_range_far_from_zero_keeps_its_digits():
    value, steps = 4e6 + 1.135, np.zeros(4000)
    data = pacrl.Transitions(
        observations=steps,
        next_observations=steps,
        rewards=steps + value / 2,
        episode_ids=np.arange(4000),
    )
    options = {"gamma": 0.5, "return_range": (4e6, 4e6 + 5), "stationary": True}
    low, high = pacrl.certify(
        lambda x: x.double() + value, data, **options
    ).certificate.policy_value
    assert high - 0.1 < low < value < high


def test_a_pilot_of_groups_does_not_make_groups_of_the_data():
    prior, pilot = (
        pacrl.GaussianPrior(TWO.values, std=0.01),
        TWO.sample(99, None, seed=1, rollouts=2),
    )
    loss = pacrl.PACBayesLoss(FLIPS, TWO.features(), prior, pilot=pilot, **COINS)
    assert 0.16 < loss(prior) < 0.25  # the return's variance is 0.16


def test_a_few_long_episodes_leave_the_bounds_at_visited_states_alone():
    def certificate(long):
        steps = np.concatenate([np.arange(n, 0, -1) for n in [8] * 2000 + [1000] * long])
        data = pacrl.Transitions(
            observations=steps,
            next_observations=steps - 1,
            rewards=0 * steps,
            terminations=steps == 1,
        )
        claims = ["visited_error", "bellman_residual"]
        return pacrl.certify(lambda states: 0 * states, data, claims=claims, **COINS).certificate

    clean, mixed, often = certificate(0), certificate(3), certificate(250)
    assert mixed.visited_steps == clean.visited_steps == 8
    assert math.isclose(mixed.visited_error, clean.visited_error, rel_tol=0.01)
    assert math.isclose(mixed.bellman_residual, clean.bellman_residual, rel_tol=0.01)
    assert mixed.visited_share == pytest.approx(8 * 2003 / 19_000)
    assert "first 8 steps (84% of the rows)" in str(mixed).splitlines()[0]
    assert often.visited_share is None
    assert often.visited_steps >= 1000


def test_the_returns_of_all_units_correct_a_slightly_biased_function():
    data = TWO.sample(40_000, None, seed=0)
    result = pacrl.certify(table(0.208, 0.808, 0, 0), data, claims=["value_error"], **COINS)
    margin = 1.96 * float(data.rewards.std()) / 200
    assert result.estimate == pytest.approx(float(data.rewards.mean()))
    assert result.interval == pytest.approx(result.estimate + np.array([-margin, margin]), abs=1e-4)
