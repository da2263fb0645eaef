"""`select` tells the noise of a task from the error of a candidate."""

from functools import partial

import numpy as np
import pytest

import pacrl_torch as pacrl
from pacrl_torch.domains import worlds
from pacrl_torch.experiments.selection.exploring import Exploring
from studies.selection.worlds import GustyCar

select = partial(pacrl.select, gamma=0.9)


def test_it_escapes_the_td_errors_preference_for_flat_functions():
    domain = worlds.ring(6, forward=0.5, reward_noise=0)
    data = domain.sample(500, 4, seed=0)
    shrunk = [0.75 * domain.values + 0.25 * domain.values.mean(), domain.values]
    assert select(shrunk, data, selector="td_error").index == 0
    assert select(shrunk, data).index == 1


@pytest.mark.parametrize("wind", [0.0, 0.005])
def test_the_score_is_the_td_error_only_where_dynamics_are_deterministic(wind):
    behaviour = Exploring(GustyCar(wind=wind))
    training, data = (behaviour.sample(150, 20, seed=seed) for seed in (0, 1))
    features = behaviour.features()
    fits = [pacrl.fitted_q_iteration(training, features, gamma=0.9, iterations=k) for k in (3, 30)]
    choice = select(fits, data)
    ratio = choice.scores[1] / choice.parts["td_error"][1]
    assert choice.deterministic == (wind == 0)
    assert ratio == pytest.approx(1, abs=0.03) if wind == 0 else ratio < 0.8


def test_reward_noise_is_not_error_under_deterministic_dynamics():
    domain = worlds.grid(5, slip=0, reward_noise=0.4, first="uniform")
    optimal = domain.optimal_q_values()
    tables = [lambda s, shift=shift: optimal[domain.index(s)] + shift for shift in (0, 2)]
    choice = select(tables, domain.sample(400, 10, seed=0))
    assert choice.deterministic and choice.parts["td_error"][0] > 0.05
    assert choice.scores.tolist() == pytest.approx([0, 0.04], abs=0.005)


def test_a_jump_in_the_reward_is_not_taken_for_its_noise():
    states = np.random.default_rng(0).uniform(-1, 1, (2000, 2))
    rewards = 1.0 * (states.sum(1) > 0)
    data = pacrl.Transitions(
        observations=states,
        next_observations=0.9 * states,
        rewards=rewards,
        episode_ids=range(2000),
    )
    choice = select([(rewards + 0.1, 0 * rewards)], data)
    assert choice.deterministic and choice.scores[0] == pytest.approx(0.01, rel=1e-3)


def test_terminations_stop_the_backup_and_truncations_do_not():
    rows = {"observations": [0] * 12, "next_observations": [0] * 12, "rewards": [1.0] * 12}
    tables = [[1.0], [10.0]]
    assert select(tables, pacrl.Transitions(**rows, terminations=[1] * 12)).index == 0
    assert select(tables, pacrl.Transitions(**rows, truncations=[1] * 12)).index == 1


@pytest.mark.parametrize(("slip", "hazard"), [(0.1, 0.0), (0.0, 0.05)])
def test_rare_chance_in_smooth_dynamics_is_noise_not_error(slip, hazard):
    generator = np.random.default_rng(0)
    states, draws = generator.random(6000), generator.random(6000)
    data = pacrl.Transitions(
        observations=states,
        next_observations=states + np.where(draws < slip, -0.3, 0.1),
        rewards=states,
        terminations=draws < hazard,
        episode_ids=np.arange(6000),
    )
    shifts, mean_step = np.array([0.0, 3.0, 6.0, 9.0]), 0.1 - 0.4 * slip
    choice = select([lambda x, shift=shift: 10 * x + shift for shift in shifts], data)
    values = 10 * states[:, None] + shifts
    gaps = states[:, None] + 0.9 * (1 - hazard) * (values + 10 * mean_step) - values
    np.testing.assert_allclose(choice.scores, (gaps**2).mean(0), atol=0.03, rtol=0.15)


@pytest.mark.parametrize("last", ["logged", "repeated", "reset"])
def test_an_ending_that_the_state_decides_is_error_not_noise(last):
    generator = np.random.default_rng(0)
    states = generator.uniform(-1, 1, (6000, 4))
    following = states + 0.1 * np.roll(states, 1, axis=1)
    ended = np.abs(following[:, 0] + following[:, 1] * following[:, 2]) > 0.95  # no box
    stored = {"logged": following, "repeated": states, "reset": 0.01 * states[::-1]}[last]
    data = pacrl.Transitions(
        observations=states,
        next_observations=np.where(ended[:, None], stored, following),
        rewards=np.ones(6000),
        terminations=ended,
        episode_ids=np.arange(6000),
    )
    levels = np.array([5.0, 10.0])
    choice = select([lambda x, level=level: 0 * x[:, 0] + level for level in levels], data)
    gaps = 1 + 0.9 * ~ended[:, None] * levels - levels
    np.testing.assert_allclose(choice.scores, (gaps**2).mean(0), rtol=0.05)
