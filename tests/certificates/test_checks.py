"""Each check fires on data that breaks what it checks, and stays quiet on data that does not."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.stats import binom, poisson

import pacrl_torch as pacrl
from pacrl_torch.bounds import evidence
from pacrl_torch.bounds.mixing import forgetting_from_mixing, forgetting_gap
from pacrl_torch.certificates.checks import not_covered, not_stationary, still_remembers
from pacrl_torch.certificates.independence import chunks, copies, groups_by_state
from pacrl_torch.certificates.reuse import overlaps
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.data.fingerprint import KEPT
from pacrl_torch.data.survey import take_survey
from pacrl_torch.data.vocabulary import Vocabulary

pytestmark = pytest.mark.filterwarnings("error")
FORWARD, STILL, LAZY = (0, 0, 1), (0, 1, 0), (0.05, 0.9, 0.05)


def log(paths, rewards=0.0, *, ended=False, actions=None, **ids):
    """Transitions along (episodes, steps + 1, ...) paths; ``ids`` are given for each episode."""
    count, steps = len(paths), paths.shape[1] - 1
    paths = paths.reshape(count, steps + 1, -1)
    ids = {"episode_ids": np.arange(count), **ids}
    return pacrl.Transitions(
        observations=paths[:, :-1].reshape(count * steps, -1),
        next_observations=paths[:, 1:].reshape(count * steps, -1),
        rewards=np.zeros(count * steps) + rewards,
        actions=actions,
        terminations=np.tile(np.arange(steps) == steps - 1, count) & ended,
        **{name: values.repeat(steps) for name, values in ids.items()},
    )


def ring(rng, count, steps, size, moves=(0.2, 0.3, 0.5), first=None):
    first = rng.integers(size, size=count) if first is None else first
    return np.c_[first, rng.choice([-1, 0, 1], p=moves, size=(count, steps))].cumsum(1) % size


def drift(rng, count, steps, width, memory=0.98, spread=1.0):
    """An autoregression, which is stationary if ``spread`` is 1."""
    noise = rng.normal(size=(count, steps + 1, width))
    noise *= np.r_[spread, [math.sqrt(1 - memory**2)] * steps][:, None]
    return lfilter([1], [1, -memory], noise, axis=1)


def cut(runs, steps, *, final=True):
    rows = np.arange((runs.shape[1] - 1) // steps)[:, None] * steps + np.arange(steps + final)
    return np.concatenate(runs[:, rows])


def with_goal(rng, paths):
    return np.concatenate([paths, rng.normal(size=(len(paths), 1, 2)).repeat(paths.shape[1], 1)], 2)


def bandit(rewards, first=0):
    return log(np.zeros((len(rewards), 2), int) + np.reshape(first, (-1, 1)), rewards, ended=True)


def grouped(rng, first, groups):
    return log(ring(rng, len(first), 3, 50, first=first), group_ids=groups)


def unequal_groups(rng):
    groups = np.arange(200).repeat(rng.integers(1, 6, size=200))
    return grouped(rng, rng.integers(50, size=200)[groups], groups)


def survey(data):
    return take_survey([find_episodes(data)])


def objection(data):
    found = survey(data)
    return chunks(found) or copies(found, long_runs=False) or groups_by_state(found)


VALID = {
    "two states": lambda r: log(ring(r, 300, 3, 2)),
    "a cycle": lambda r: log(ring(r, 300, 5, 12, FORWARD)),
    "swapping pairs": lambda r: log(ring(r, 300, 20, 40, FORWARD)),
    "states that are never left": lambda r: log(ring(r, 300, 2, 30, STILL)),
    "continuous": lambda r: log(drift(r, 300, 9, 3)),
    "one state": lambda r: bandit(r.integers(2, size=500)),
    "sorted": lambda r: log(np.sort(drift(r, 500, 2, 1), 0)),
    "listed first states": lambda r: log(ring(r, 300, 1, 15, first=np.arange(300) % 15)),
    "each state once": lambda r: bandit(r.integers(2, size=500), np.arange(500)),
    "the next start stored at a termination": lambda r: log(cut(r.random((1, 901)), 3), ended=True),
    "enormous numbers": lambda r: log(drift(r, 300, 2, 12) * np.geomspace(1, 1e300, 12)),
    "unequal groups": unequal_groups,
    "chunks in clusters": lambda r: log(
        cut(drift(r, 60, 20, 2), 4), cluster_ids=np.arange(60).repeat(5)
    ),
}


@pytest.mark.parametrize("name", VALID)
def test_valid_data_passes_every_check(name):
    samples = [VALID[name](np.random.default_rng(seed)) for seed in range(12)]
    surveys = list(map(survey, samples))
    assert not any(map(objection, samples))
    assert not any(map(not_stationary, surveys))
    prints = [each.fingerprint for each in surveys]
    assert not any(overlaps(new, [old]) for new, old in itertools.pairwise(prints))
    assert all(overlaps(each, prints) for each in prints)


@pytest.mark.parametrize("count", [5, 400])
def test_identical_episodes_from_one_start_are_natural(count):
    data = log(np.tile(np.arange(301), (count, 1)))
    assert objection(data) is None
    assert objection(bandit(np.arange(4 * count) % 4 == 0)) is None


DEPENDENT = {
    "chunks": lambda r: log(cut(drift(r, 1, 400, 4), 20)),
    "chunks, shuffled": lambda r: log(r.permutation(cut(drift(r, 1, 1200, 4), 20))),
    "chunks, no final state": lambda r: log(cut(drift(r, 1, 1000, 4), 50, final=False)),
    "chunks, both": lambda r: log(
        r.permutation(cut(drift(r, 1, 20_000, 4, 0.99), 50, final=False))
    ),
    "chunks, a new goal in each": lambda r: log(
        with_goal(r, cut(drift(r, 1, 3000, 4), 50, final=False))
    ),
    "chunks, marked as terminated": lambda r: log(
        cut(drift(r, 1, 1000, 4), 20, final=False), ended=True
    ),
    "chunks of two states": lambda r: log(cut(ring(r, 1, 3000, 2, LAZY), 10)),
    "chunks of 8 states, shuffled": lambda r: log(
        r.permutation(cut(ring(r, 1, 3000, 8, LAZY), 10))
    ),
    "chunks of 40 states, shuffled": lambda r: log(r.permutation(cut(ring(r, 1, 3000, 40), 10))),
    "chunks of one row, many": lambda r: log(r.permutation(cut(drift(r, 8, 10_000, 1), 1))),
    "copies": lambda r: log(r.permutation(drift(r, 40, 3, 2).repeat(2, 0))),
    "copies of some": lambda r: log(drift(r, 1000, 3, 2)[np.r_[:1000, :250]]),
    "copies of few kinds": lambda r: log(r.permutation(ring(r, 75, 3, 4).repeat(4, 0))),
    "copies of coins, in blocks": lambda r: bandit(np.tile(r.integers(2, size=75), 4)),
    "copies of coins, in turns": lambda r: bandit(r.integers(2, size=75).repeat(4)),
    "multiples of first states": lambda r: bandit(r.random(200), r.random(50).repeat(4)),
    "group_ids by state": lambda r: grouped(r, *[r.choice(10, 300, p=[0.55] + [0.05] * 9)] * 2),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_units_are_caught_and_named(name):
    for seed in range(3):
        assert name.split()[0].strip(",") in objection(DEPENDENT[name](np.random.default_rng(seed)))


def test_groups_by_state_are_caught_where_states_lie_on_no_grid():
    rng = np.random.default_rng(0)
    paths = ring(rng, 2000, 3, 30, first=rng.geometric(0.15, 2000) % 30)
    assert "group_ids" in objection(log(rng.normal(size=(30, 5))[paths], group_ids=paths[:, 0]))


def test_long_runs_from_one_seed_are_copies():
    rng = np.random.default_rng(0)
    same, different = ring(rng, 1, 3000, 3).repeat(3, 0), ring(rng, 3, 3000, 3)
    assert copies(survey(log(same)), long_runs=True)
    assert not copies(survey(log(different)), long_runs=True)


@pytest.mark.parametrize(
    "paths",
    [
        lambda r: ring(r, 200, 2, 6, first=np.zeros(200, int)),
        lambda r: drift(r, 200, 1, 4, spread=0.05),
        lambda r: drift(r, 3000, 9, 2, 0.9, spread=0.7),
    ],
)
def test_first_states_that_are_not_stationary_are_refuted(paths):
    assert "stationary=True" in not_stationary(survey(log(paths(np.random.default_rng(0)))))


def test_the_visitation_of_complete_episodes_is_stationary():
    world = pacrl.FiniteMDP(np.eye(4)[[1, 2, 3, 3]], [0, 0, 1, 0], gamma=0.9, stop=[0, 0.3, 0, 1])
    assert world.stationary
    assert not not_stationary(survey(world.sample(3000, None, seed=0)))
    assert not_stationary(survey(world.replace(first=[0.2, 0.6, 0.2, 0]).sample(3000, 2, seed=0)))


def test_a_mixing_time_passed_as_a_forgetting_time_is_refuted():
    flip = 0.005
    mixing_time = math.log(0.5) / math.log(1 - 2 * flip)  # the distance is (1 - 2·flip)^t / 2
    for seed in range(10):
        run = find_episodes(log(ring(np.random.default_rng(seed), 1, 5000, 2, (0, 0.995, flip))))
        assert still_remembers(run, forgetting_gap(mixing_time, 1), "it")
        assert not still_remembers(run, forgetting_gap(forgetting_from_mixing(mixing_time), 1), "")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(2, 6))
def test_the_forgetting_time_of_a_mixing_time_gives_the_distances_that_are_assumed(seed, size):
    rng = np.random.default_rng(seed)
    chain = 0.9 * np.eye(size)[rng.permutation(size)] + 0.1 * rng.dirichlet([1] * size, size)
    limit = np.linalg.matrix_power(chain, 5000)

    def distance(steps):
        return np.abs(np.linalg.matrix_power(chain, steps) - limit).sum(1).max() / 2

    tau = forgetting_from_mixing(next(t for t in itertools.count(1) if distance(t) <= 0.25))
    assert all(distance(forgetting_gap(tau, j)) <= 4.0**-j for j in range(1, 6))


@pytest.mark.parametrize(
    ("logged", "target", "true", "false"),
    [
        ([[1, 0], [1, 0]], [0, 1], None, 10),  # never logged
        ([[0.9, 0.1], [0.9, 0.1]], [0, 1], 10, 3),
        ([[0.95, 0.05], [0.95, 0.05]], [0.2, 0.8], 16, 3),
        ([[0.5, 0.5], [1, 0]], [0, 1], None, 10),  # never logged in one state
        ([[0.5, 0.5], [0.5, 0.5]], [0.5, 0.5], 1, None),
    ],
)
def test_a_concentrability_is_refuted_only_if_it_is_false(logged, target, true, false):
    world = pacrl.FiniteMDP(np.full((2, 2, 2), 0.5), [0, 1], gamma=0.9, policy=logged)

    def refuted(concentrability, seed):
        episodes = find_episodes(world.sample(4000, 4, seed=seed))
        return not_covered(
            take_survey([episodes]),
            [episodes],
            lambda states: torch.tensor(target).double().expand(len(states), 2),
            gamma=0.9,
            concentrability=concentrability,
        )

    assert true is None or not any(refuted(true, seed) for seed in range(5))
    assert false is None or f"concentrability={false}" in refuted(false, 0)


@pytest.mark.parametrize(
    "paths",
    [
        lambda r: drift(r, 2000, 4, 2),
        lambda r: ring(r, 2000, 12, 5),
        lambda r: ring(r, 2000, 1, 2),
    ],
)
def test_a_fingerprint_sees_overlap(paths):
    old, new = (paths(np.random.default_rng(seed)) for seed in (0, 1))
    used = [survey(log(old)).fingerprint]
    for again in (old.astype(np.float32), old[700:1100], np.r_[new, old], np.r_[old[1500:], new]):
        assert overlaps(survey(log(again)).fingerprint, used)
    assert not overlaps(survey(log(new)).fingerprint, used)


def test_a_fingerprint_survives_shuffling_cutting_and_recoding():
    rng = np.random.default_rng(0)
    paths, labels = drift(rng, 300, 8, 2), ring(rng, 2000, 12, 5)
    whole = [survey(log(paths)).fingerprint]
    assert overlaps(survey(log(rng.permutation(cut(paths, 1)))).fingerprint, whole)
    assert overlaps(survey(log(paths, 7.0)).fingerprint, whole)
    named, recoded = log(labels), log(rng.permutation(labels)[:200] + 1)
    named.vocabulary, recoded.vocabulary = (Vocabulary((tuple(x),)) for x in ("bcdef", "abcdef"))
    assert overlaps(survey(recoded).fingerprint, [survey(named).fingerprint])
    run = ring(rng, 1, 5000, 3)
    assert overlaps(survey(log(run[:, :2500])).fingerprint, [survey(log(run)).fingerprint])


def test_batches_give_the_same_survey_as_the_whole():
    data = log(drift(np.random.default_rng(0), 70_000, 1, 2).round(3))
    data.file_rows = torch.arange(len(data))
    whole = survey(data)
    parts = take_survey(find_episodes(data[data.episode_ids % 3 == part]) for part in range(3))
    for one, other in zip(*([s.tables, s.sample, *s.heads] for s in (whole, parts)), strict=True):
        assert all(np.array_equal(one[name], other[name]) for name in one)
    assert max(map(len, whole.tables.values())) == KEPT


@pytest.mark.parametrize("total", [2, 3, 10, 64, 65, 500])
def test_no_coin_lets_a_bet_on_a_cell_gain_on_average(total):
    heads = np.arange(total + 1)
    equal = [evidence.too_equal(np.array([h, 999]), np.array([total - h, 999])) for h in heads]
    arrive = [2 * evidence.more_arrive(np.array([[h]]), np.array([[total - h]])) for h in heads]
    for bias in (0.1, 0.4, 0.5):
        odds = binom.pmf(heads, total, bias)
        assert odds @ np.exp(equal) <= 1 + 1e-9
        assert odds @ np.exp(arrive) <= 1 + 1e-9


def test_no_poisson_mean_lets_a_bet_on_a_count_gain_on_average():
    counts = np.arange(1, 60)
    regular = np.exp([evidence.too_regular(np.array([count, 999])) for count in counts])
    spikes = np.exp([evidence.spike(np.array([count]), 3) for count in counts])
    for mean in np.geomspace(0.01, 30, 40):
        odds = poisson.pmf(counts, mean) / poisson.sf(0, mean)
        assert max(odds @ regular, odds @ spikes) <= 1 + 1e-9


def test_keys_never_change_since_files_hold_them():
    found = survey(log(np.arange(42).reshape(21, 2) // 3 % 5 / 4, 0.5)).fingerprint
    longer = survey(log(np.arange(400).reshape(1, 200, 2) % 7, np.arange(199))).fingerprint
    order = survey(bandit(np.arange(300) ** 2 % 7)).fingerprint
    tables = (found.states, found.episodes, longer.states, longer.episodes, order.runs)
    assert [int(table[0, 0]) % 10**6 for table in tables] == [129179, 803019, 51024, 897467, 497634]
