"""`split` gives the folds of `evaluate`, as data that keeps its units."""

import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.data.hashing import hash_ids

EPISODES = torch.arange(60).repeat_interleave(3)


def logs(**ids):
    """60 episodes of three steps. A row's reward is its number."""
    states = torch.arange(180) % 3
    return pacrl.Transitions(
        observations=states,
        next_observations=states + 1,
        rewards=torch.arange(180),
        truncations=states == 2,
        **ids,
    )


@pytest.mark.parametrize(
    "ids",
    [
        {},
        {"episode_ids": 900 - 7 * EPISODES},
        {"group_ids": EPISODES // 2},
        {"episode_ids": EPISODES, "cluster_ids": EPISODES % 11},
    ],
)
def test_each_unit_goes_whole_to_the_fold_of_its_hash(ids):
    units = list(ids.values())[-1] if ids else EPISODES
    for fold, part in enumerate(pacrl.split(logs(**ids), seed=5)):
        rows = part.rewards.long()
        expected = (hash_ids(units, 5) % 64 % 2 == fold).nonzero()[:, 0]
        assert torch.equal(rows.sort().values, expected)
        assert torch.equal(part.unit_ids, units[rows])
        assert (find_episodes(part).lengths == 3).all()


def test_lost_episodes_are_shared_out():
    data = logs()
    data.lost_episodes = 50
    expected = (hash_ids(torch.arange(50) - 2**62, 0) % 2).bincount().tolist()
    assert [part.lost_episodes for part in pacrl.split(data)] == expected
    assert data.lost_episodes == 50 and data.episode_ids is None


def test_unknown_units_stay_unknown():
    data = logs()
    data.truncations[2] = False
    with pytest.raises(ValueError, match="episode_ids"):
        pacrl.split(data)
    data.truncations[:] = False
    assert all(find_episodes(part).unknown for part in pacrl.split(data))


def test_one_unit_cannot_be_split():
    with pytest.raises(ValueError, match="hold_out"):
        pacrl.split(logs()[:3])


def test_hold_out_holds_the_episodes_of_least_hash():
    _, held = pacrl.hold_out(logs(episode_ids=EPISODES), fraction=0.25, seed=3)
    expected = hash_ids(torch.arange(60), 3).argsort()[:15]
    assert set(held.episode_ids.tolist()) == set(expected.tolist())
