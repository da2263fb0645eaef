"""A true error of 1 must not hide in wide observations."""

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from studies.selection.width import KINDS, score_of_zero, wide_logs


@pytest.mark.parametrize("kind", KINDS)
def test_the_score_finds_the_error_or_its_interval_owns_up(kind):
    score, low, high = score_of_zero(wide_logs(kind, 513, 2000, seed=100))
    assert low < 1 < high
    assert kind == "squared norm" or abs(score - 1) < 0.25  # no sample of this size shows that one
    assert kind in ("squared norm", "sum of all columns") or high - low < 1.5


def test_constant_columns_change_nothing():
    narrow = wide_logs("product of two columns", 2, 500, seed=0)
    wide = narrow[:]
    wide.observations, wide.next_observations = (
        torch.nn.functional.pad(part, (300, 700), value=3.0)
        for part in (narrow.observations, narrow.next_observations)
    )
    assert score_of_zero(wide) == pytest.approx(score_of_zero(narrow), rel=1e-3)


def test_padding_with_noise_keeps_the_right_values_ahead_of_flat_ones():
    generator = np.random.default_rng(0)
    before, after = generator.normal(size=(2, 3000, 600))
    after[:, 0] = 0.5 * before[:, 0] + after[:, 0]
    data = pacrl.Transitions(
        observations=before, next_observations=after, rewards=before[:, 0], episode_ids=range(3000)
    )
    slopes = np.array([1.0, 1 / 0.55, 2.5])
    choice = pacrl.select([lambda x, k=k: k * x[:, 0] for k in slopes], data, gamma=0.9)
    assert choice.tied == [1] and choice.parts["td_error"].argmin() == 0
    assert np.all(np.abs(choice.scores.numpy() - (1 - 0.55 * slopes) ** 2) < 0.1)


def test_linear_dynamics_are_seen_to_be_deterministic_in_many_dimensions():
    generator = np.random.default_rng(0)
    states = generator.normal(size=(2000, 100))
    following = states @ generator.normal(size=(100, 100)) / 12
    data = pacrl.Transitions(
        observations=states,
        next_observations=following,
        rewards=states[:, 0],
        episode_ids=range(2000),
    )
    choice = pacrl.select([lambda x: x.square().sum(1) - 100], data, gamma=0.9)
    gaps = states[:, 0] + 0.9 * (np.square(following).sum(1) - 100) - np.square(states).sum(1) + 100
    assert choice.deterministic and choice.scores[0] == pytest.approx(np.mean(gaps**2), rel=0.01)


def test_a_users_regressor_sees_the_observations_as_they_are():
    data, seen = wide_logs("one column", 600, 50, seed=0), []

    def learn(rows, gamma):
        seen.append(rows.observations)
        return lambda states: torch.zeros(len(states), 2)

    pacrl.select([np.zeros((2, 50, 2))], data, gamma=0.9, regressor=pacrl.LearnerRegressor(learn))
    assert torch.isin(seen[0], data.observations.double()).all() and seen[0].shape[1] == 600
