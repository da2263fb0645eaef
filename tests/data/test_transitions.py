import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.data.hashing import hash_ids
from pacrl_torch.data.ranges import ReturnRange


def rows(before, after, **fields):
    return pacrl.Transitions(
        observations=before, next_observations=after, **{"rewards": np.zeros(len(before)), **fields}
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rewards": [0, np.nan, 0]}, "rewards is NaN or infinite in row 1"),
        ({"actions": [0, 1, np.inf]}, "actions is NaN or infinite in row 2"),
        ({"rewards": [0, 0]}, "rewards has 2 rows"),
        ({"rewards": np.zeros((3, 2))}, "one value for each row"),
        ({"terminations": [0, 2, 0]}, "terminations is 2 in row 1"),
        ({"actions": ["a", "b", "c"]}, "Encode them"),
        ({"episode_ids": ["a", None, "b"]}, "episode_ids is missing in row 1"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        rows([0, 1, 2], [1, 2, 3], **fields)


def test_reversed_and_read_only_arrays_are_accepted():
    values = np.arange(3.0)
    values.flags.writeable = False
    assert rows(values[::-1], values).observations.tolist() == [2, 1, 0]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=30))
def test_interleaved_episodes_keep_their_order(ids):
    steps = [ids[:row].count(name) for row, name in enumerate(ids)]
    data = rows(steps, np.add(steps, 1), episode_ids=[f"run {name}" for name in ids])
    episodes = find_episodes(data)
    names = [ids[row] for row in episodes.order[episodes.starts]]
    assert sorted(names) == sorted(set(ids))
    assert episodes.lengths.tolist() == [ids.count(name) for name in names]
    assert torch.equal(episodes.steps, episodes.data.observations)
    assert torch.equal(episodes.units[episodes.owner], data.episode_ids[episodes.order])


def test_flags_delimit_episodes_and_a_continued_truncation_is_one_unit():
    data = rows(
        [0, 1, 2, 7, 8],
        [1, 2, 3, 8, 9],
        truncations=[0, 1, 1, 0, 0],
        terminations=[0, 0, 0, 1, 0],
    )
    episodes = find_episodes(data)
    assert episodes.lengths.tolist() == [3, 1, 1]
    assert episodes.terminated.tolist() == [False, True, False]
    assert (episodes.unknown, episodes.joined, episodes.ambiguous) == (None, 1, 0)


def test_a_joint_at_a_common_first_state_is_ambiguous():
    assert find_episodes(rows([0, 5, 0], [1, 0, 2], truncations=[1, 1, 1])).ambiguous == 1


def test_rows_that_do_not_chain_have_no_known_units():
    assert "row 1 does not continue row 0" in find_episodes(rows([0, 5], [1, 6])).unknown


@pytest.mark.parametrize(
    ("before", "fields", "message"),
    [
        ([0, 5], {"episode_ids": [0, 0]}, "Row 1 does not start at the next observation"),
        ([0, 1], {"episode_ids": [0, 0], "terminations": [1, 0]}, "follows a termination"),
        ([0, 1], {"episode_ids": [0, 0], "group_ids": [0, 1]}, "changes within an episode"),
        ([0, 1], {"episode_ids": [0, 1], "group_ids": [0, 0]}, "starts in another state"),
        ([0, 1], {"episode_ids": [0, 0], "cluster_ids": [0, 1]}, "cluster_ids changes within"),
        (
            [0, 0],
            {"episode_ids": [0, 1], "group_ids": [0, 0], "cluster_ids": [0, 1]},
            "is in another cluster",
        ),
    ],
)
def test_ids_that_contradict_the_rows_are_refused(before, fields, message):
    with pytest.raises(ValueError, match=message):
        find_episodes(rows(before, [1, 2], **fields))


@pytest.mark.parametrize("ids", [{"episode_ids": [0, 1, 2, 3]}, {"group_ids": [5, 1, 5, 2]}])
def test_a_cluster_is_one_unit_whose_episodes_are_averaged(ids):
    fields = {"rewards": [1, 2, 5, 4], "terminations": [1] * 4, "cluster_ids": [9, 7, 9, 7]}
    episodes = find_episodes(rows([0, 1, 0, 3], [4] * 4, **fields, **ids))
    assert episodes.units.tolist() == [7, 7, 9, 9]
    assert episodes.data.rewards.tolist() == [2, 4, 1, 5]
    assert episodes.mean_by_unit(episodes.data.rewards**2, lost=0).tolist() == [10, 13]


def test_lost_episodes_enter_the_mean_of_their_unit():
    data = rows([0, 1], [2, 2], rewards=[1, 4], terminations=[1, 1], cluster_ids=[0, 1])
    data.lost_siblings = torch.tensor([2, 0])
    episodes = find_episodes(data)
    assert episodes.mean_by_unit(episodes.data.rewards, lost=10).tolist() == [7, 4]
    assert episodes.mean_by_unit(episodes.data.rewards, lost="skip").tolist() == [1, 4]


def test_hashed_folds_are_balanced_and_differ_by_seed():
    ids = torch.arange(0, 80_000, 2)
    first, second = hash_ids(ids, 0) % 2, hash_ids(ids, 1) % 2
    for bits in (first, second, first ^ second, first[1:] ^ first[:-1]):
        assert bits.double().mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("rewards", "returns"), [((0, 1), (0, 10)), ((1, 2), (1, 20)), ((-2, -1), (-20, -1))]
)
def test_the_return_range_allows_an_episode_to_end_at_once(rewards, returns):
    limits = ReturnRange.declare(0.9, rewards, None)
    assert (limits.low, limits.high) == pytest.approx(returns)
