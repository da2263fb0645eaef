"""The learnt simulator, through `select_policy`, against values that can be worked out."""

from functools import partial

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.certificates.declarations import Declarations
from pacrl_torch.estimators.simulation.states import Rules
from pacrl_torch.evaluation.off_policy import Logs
from studies.compare import unusual


def logs(first, step, act, steps, *, shown=slice(None), timed_out=False):
    """Episodes from ``first`` states; ``step`` gives next states, rewards and terminations."""
    parts, states, ids = [], first, np.arange(len(first))
    for number in range(steps):
        following, rewards, ended = step(states, actions := act(states))
        ended = ended | (timed_out and number + 1 == steps)
        parts.append((states[:, shown], actions, rewards, following[:, shown], ended, ids))
        states, ids = following[~ended], ids[~ended]
    names = [
        "observations",
        "actions",
        "rewards",
        "next_observations",
        "terminations",
        "episode_ids",
    ]
    columns = map(np.concatenate, zip(*parts, strict=True))
    return pacrl.Transitions(**dict(zip(names, columns, strict=True)))


def test_a_noisy_regulator_has_its_exact_values_from_given_first_states():
    random, gains, misses = np.random.default_rng(0), np.array([0.3, 0.9]), 0
    policies = [lambda s, k=k: -k * s for k in gains]
    truths = -(1 + 0.09 * 0.8 / 0.2) / (1 - 0.8 * (1 - gains) ** 2)

    def step(x, a):
        return x + a + random.normal(0, 0.3, x.shape), -(x[:, 0] ** 2), np.zeros(len(x), bool)

    for _ in range(3):
        data = logs(random.normal(size=(150, 1)), step, lambda x: random.normal(-x / 2, 0.7), 15)
        choice = pacrl.select_policy(policies, data, gamma=0.8, first_states=[[1.0]])
        assert choice.estimates.tolist() == pytest.approx(truths, rel=0.08) and choice.tied == [1]
        misses += sum(not a < x < b for x, (a, b) in zip(truths, choice.intervals, strict=True))
    assert misses <= 1


def test_an_ending_is_learnt_and_a_policy_that_leaves_the_logs_does_not_win():
    """A walk pays 1 a step, and ends beyond ±1. The logs show that only on the right."""
    random = np.random.default_rng(0)

    def step(x, a):
        following = x + 0.1 * (2 * a[:, None] - 1)
        return following, np.ones(len(x)), np.abs(following[:, 0]) > 1

    def act(x):
        return ((random.random(len(x)) < 0.6) | (x[:, 0] < -0.2)).astype(int)

    data = logs(random.uniform(0, 0.1, (80, 1)), step, act, 40)
    policies = [lambda s: s[:, 0] < -5, lambda s: s[:, 0] > -5, lambda s: s[:, 0] < 0.3]
    choice = pacrl.select_policy(policies, data, gamma=0.9, reward_range=(0, 1))
    assert choice.index == 2 and choice.support[2].unseen < 0.01 < 0.4 < choice.support[0].unseen
    assert choice.estimates[1:].tolist() == pytest.approx([10 * (1 - 0.9**10), 10], rel=0.02)
    assert choice.intervals[0][0] < 10 * (1 - 0.9**11) < choice.intervals[0][1]


@pytest.mark.parametrize("hidden", [False, True])
def test_a_hidden_speed_is_noticed_and_a_time_limit_is_not_taken_for_chance(hidden):
    random = np.random.default_rng(0)

    def step(x, a):
        return x + x[:, ::-1] * [0.1, 0], a * 1.0, np.zeros(len(x), bool)

    first, shown = random.normal(size=(60, 2)), slice(2 - hidden)
    data = logs(first, step, lambda x: random.integers(2, size=60), 8, shown=shown, timed_out=True)
    choice = pacrl.select_policy([lambda s: torch.ones(len(s))], data, gamma=0.9)
    assert choice.estimates.item() == pytest.approx(10 * (1 - 0.9**8), rel=0.02)
    assert choice.support[0].markov != hidden
    assert np.isfinite(choice.intervals[0]).all() != hidden


def test_simulated_states_obey_what_all_logged_ones_do():
    random = np.random.default_rng(0)
    angles, speeds = random.uniform(0, 7, 500), random.normal(size=500).clip(-1, 1)
    visited = np.c_[np.cos(angles), np.sin(angles), speeds, random.integers(5, size=500)]
    moved = visited * [1.02, 1.02, 2, 1] + [0, 0, 0, 0.3]
    found = Rules(visited).restored(moved, random.random(500))
    assert np.hypot(*found[:, :2].T) == pytest.approx(1, abs=2e-3)
    assert np.abs(found[:, 2]).max() == pytest.approx(1)
    assert found[:, 3] == pytest.approx(found[:, 3].round())
    assert (found - visited)[visited[:, 3] < 4, 3].mean() == pytest.approx(0.3, abs=0.07)


def test_a_policy_that_knows_only_logged_states_is_still_valued():
    states, actions = np.random.default_rng(0).normal(size=(200, 1)), np.arange(200) % 2
    known = dict.fromkeys([*states[:, 0], *states[:, 0] + 1], 1)
    rows = {"observations": states, "next_observations": states + 1, "rewards": actions * 1.0}
    data = pacrl.Transitions(**rows, actions=actions, episode_ids=np.arange(200))
    policies = [lambda s: torch.tensor([known[x] for x in s[:, 0].tolist()])]
    assert pacrl.select_policy(policies, data, gamma=0.5).estimates.item() == pytest.approx(2, 0.05)


def test_hundreds_of_actions_each_get_their_own_value():
    random = np.random.default_rng(0)
    states, actions = random.normal(size=(2000, 2)), np.arange(2000) % 200
    rows = {"observations": states, "next_observations": states, "terminations": actions >= 0}
    data = pacrl.Transitions(**rows, actions=actions, rewards=actions % 7 + states[:, 0])
    verdict = pacrl.compare(data, lambda s: torch.full((len(s),), 6), gamma=1)["policy"]
    assert verdict.value == pytest.approx(6 + states[:, 0].mean(), abs=0.1)


@pytest.mark.parametrize(
    ("case", "runs"),
    [
        (partial(unusual.arms, actions=150, width=2, episodes=2000), 1),
        (partial(unusual.arms, actions=3, width=130, episodes=1000), 1),
        (partial(unusual.point, actions=3, width=130, episodes=150, bowl=False), 1),
        (partial(unusual.risks, actions=140, episodes=500), 1),
        (partial(unusual.rooms, names=20, episodes=150), 1),
        (partial(unusual.point, actions=3, width=2, episodes=8, bowl=True), 20),
    ],
    ids=["many actions", "wide bandit", "wide states", "many risks", "named values", "few rows"],
)
def test_without_probabilities_the_interval_holds_the_value_and_tells_something(case, runs):
    made, held = case(), 0
    truth, target = made.task.truth("far")[0], made.task.targets["far"]
    gain = truth - made.task.truth("logger")[0]
    for seed in range(runs):
        choice = pacrl.select_policy([target], made.logs(seed), gamma=unusual.GAMMA)
        (low, high), (least, most) = choice.intervals[0], choice.verdict.interval
        held += low < truth < high and least < gain < most and high - low < 3 * gain
    assert held >= 0.85 * runs


def test_a_reward_that_the_simulator_misses_gives_no_false_interval():
    case = unusual.point(actions=3, width=70, episodes=150, bowl=True)
    choice = pacrl.select_policy([case.task.targets["far"]], case.logs(0), gamma=unusual.GAMMA)
    assert choice.intervals[0][0] < case.task.truth("far")[0] < choice.intervals[0][1]


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("ended", [False, True])
def test_a_handful_of_rows_cannot_tell(rows, ended):
    states = np.random.default_rng(0).normal(size=(rows, 2))
    moves = {"observations": states, "next_observations": states + 1, "rewards": states[:, 0]}
    ids = np.arange(rows)
    data = pacrl.Transitions(**moves, actions=ids % 2, episode_ids=ids, terminations=[ended] * rows)
    assert pacrl.compare(data, lambda s: s[:, 0] > 0, gamma=0.9)["policy"].outcome == "cannot tell"


def test_a_policy_sees_whole_numbers_that_no_float_holds():
    random, base = np.random.default_rng(0), 2**60
    states, actions = random.integers(1000, size=(400, 2)), np.arange(400) % 2
    rows = {"observations": states + base, "next_observations": states + base}
    paid = 1.0 * (actions == (states[:, 0] > 500))
    data = pacrl.Transitions(**rows, actions=actions, rewards=paid, terminations=actions >= 0)
    choice = pacrl.select_policy([lambda s: s[:, 0] - base > 500], data, gamma=1)
    assert choice.estimates.item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("horizon", [None, 5])
def test_continuous_actions_get_their_exact_values_far_from_the_logger(horizon):
    random = np.random.default_rng(0)

    def step(x, a):
        return 0.9 * x + a, -(x[:, 0] ** 2), np.zeros(len(x), bool)

    data = logs(random.uniform(-1, 1, (300, 1)), step, lambda x: random.normal(0, 0.4, x.shape), 5)
    result = pacrl.evaluate(data, policy=lambda s: -0.4 * s, gamma=0.8, finite_horizon=horizon)
    states, ratio = torch.linspace(-1, 1, 9)[:, None].double(), 0.8 * 0.5**2
    exact = -(states[:, 0] ** 2) * (1 - ratio ** (horizon or np.inf)) / (1 - ratio)
    np.testing.assert_allclose(result.value(states), exact, atol=0.06)
    pushed = -(states[:, 0] ** 2) - 0.8 * (0.9 * states[:, 0] + 0.2) ** 2 / (1 - ratio)
    np.testing.assert_allclose(result.action_value(states, 0 * states + 0.2), pushed, atol=0.12)
    if horizon:
        np.testing.assert_allclose(result.value(states, step=4), -(states[:, 0] ** 2), atol=0.03)


def test_the_loggers_value_from_brief_logs_allows_for_the_noise_of_what_follows():
    """The value is 0. Two thirds of the discount fall after the logs end."""
    random, found = np.random.default_rng(0), []

    def step(x, a):
        return 0.8 * x + 0.6 * random.normal(size=x.shape), x[:, 0], np.zeros(len(x), bool)

    for _ in range(20):
        data = logs(random.normal(size=(30, 1)), step, lambda x: np.zeros(len(x), int), 2)
        logged = Logs.of(data, Declarations.check(gamma=0.8, off_policy=True), None, seed=0)
        found.append(
            logged.approximate(logged.judge(None).estimates.named("auto"), 0.05, gain=False)
        )
    assert sum(low < 0 < high for low, high in found) >= 18
