"""Ids never merge, clusters are whole, and rows come in the order of time."""

from contextlib import nullcontext

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.data.episodes import find_episodes

pytestmark = pytest.mark.filterwarnings("ignore:.*(count as truncated|one row|time limit)")
TERMINATED = {"ends": "terminated"}


def write(path, query):
    path.parent.mkdir(parents=True, exist_ok=True)
    duckdb.sql(query).write_parquet(str(path))
    return path


def streamed(path, **options):
    return pacrl.Transitions.concatenate(list(pacrl.stream(path, batch_rows=40, **options)))


def lengths(data):
    return find_episodes(data).lengths.tolist()


both = pytest.mark.parametrize("read", [pacrl.load, streamed])
EPISODES = "SELECT i // 3 AS episode, i % 3 AS obs, 1 AS reward FROM range(30) t(i)"


@both
def test_decimal_ids_keep_every_digit(tmp_path, read):
    query = EPISODES.replace("i // 3", f"(i // 3 + {2**63}::HUGEINT)::DECIMAL(38, 0)")
    assert lengths(read(write(tmp_path / "a.parquet", query), **TERMINATED)) == [3] * 10


def test_floats_too_large_to_be_exact_are_no_ids():
    with pytest.raises(ValueError, match="too large to be exact"):
        pacrl.load({"episode": np.float32([2**25, 2**25 + 1]), "obs": [0, 1], "r": [0, 0]})


@both
def test_shards_that_each_count_from_0(tmp_path, read):
    for shard in range(2):
        write(tmp_path / f"{shard}.parquet", EPISODES)
    with pytest.raises(ValueError, match=r"rows far from it.*'source_file'.*episodes='blocks'"):
        read(tmp_path, **TERMINATED)
    for remedy in (
        {"columns": {"episode_ids": ["source_file", "episode"]}},
        {"episodes": "blocks"},
    ):
        assert lengths(read(tmp_path, **TERMINATED, **remedy)) == [3] * 20
    assert lengths(read(tmp_path, **TERMINATED, episodes="ids")) == [6] * 10


def test_one_table_joined_from_two_that_count_from_0():
    frame = pd.concat([duckdb.sql(EPISODES).df()] * 2)
    with pytest.raises(ValueError, match="rows far from it"):
        pacrl.load(frame, **TERMINATED)
    assert lengths(pacrl.load(frame, **TERMINATED, episodes="blocks")) == [3] * 20


@both
@pytest.mark.parametrize("order", ["episode, obs", "episode // 5, obs, episode"])
def test_an_episode_may_run_on_into_the_next_shard(tmp_path, read, order):
    for shard, part in enumerate(("LIMIT 7", "OFFSET 7")):
        write(tmp_path / f"{shard}.parquet", f"{EPISODES} ORDER BY {order} {part}")
    assert lengths(read(tmp_path, **TERMINATED)) == [3] * 10


@both
def test_a_column_in_the_folders_names_and_files_that_pandas_skips(tmp_path, read):
    for folder in ("run=7", "run=it%27s", "_temporary/run=7", ".trash"):
        write(tmp_path / folder / "0.parquet", EPISODES)
    with pytest.raises(ValueError, match=r"several values of 'run'"):
        read(tmp_path, **TERMINATED)
    data = read(tmp_path, **TERMINATED, columns={"episode_ids": ["run", "episode"]})
    assert lengths(data) == [3] * (len(pd.read_parquet(tmp_path)) // 3) == [3] * 20


@both
def test_episode_ids_in_the_folders_names(tmp_path, read):
    duckdb.sql(EPISODES).write_parquet(str(tmp_path / "logs"), partition_by=["episode"])
    data = read(tmp_path / "logs", **TERMINATED)
    assert sorted(data.episode_ids.tolist()) == [row // 3 for row in range(30)]


def one_step_each(ids, **fields):
    zeros = np.zeros(len(ids))
    fields = {"observations": zeros, "next_observations": zeros, "rewards": zeros, **fields}
    return pacrl.Transitions(episode_ids=ids, **fields)


@pytest.mark.parametrize(
    "names",
    [list("abcd"), [0.5, 1.5, 2.0, 3.0], [2**70 + k for k in range(4)], [1, "a", 2**63, 2**63 + 1]],
)
def test_ids_keep_their_meaning_when_batches_are_joined(names):
    parts = [one_step_each(names[:2]), one_step_each(names[1:])]
    assert sorted(lengths(pacrl.Transitions.concatenate(parts))) == [1, 1, 1, 2]


def test_text_ids_of_two_files_stay_apart():
    parts = [pacrl.load({"ep": [name], "obs": [0], "r": [1], "terminal": [1]}) for name in "ab"]
    assert lengths(pacrl.Transitions.concatenate(parts)) == [1, 1]


@pytest.mark.parametrize("dtype", ["string", "Int64", "object", "category"])
def test_an_id_that_pandas_marks_as_missing(dtype):
    ids = pd.Series([1, pd.NA, 2]).astype(dtype)
    with pytest.raises(ValueError, match="episode_ids is missing in row 1"):
        one_step_each(ids)
    with pytest.raises(ValueError, match="Row 2 of 'episode'"):
        pacrl.load(pd.DataFrame({"episode": ids, "obs": 0, "reward": 0, "terminal": 1}))


def test_masks_odd_integer_types_and_numpy_indices():
    with pytest.raises(ValueError, match="rewards is masked in row 1"):
        one_step_each([0, 1], rewards=np.ma.masked_equal([1, -999], -999))
    with pytest.raises(ValueError, match="Row 2 of 'r'"):
        pacrl.load({"obs": [0, 1], "r": np.ma.masked_equal([1, -999], -999), "terminal": [1, 1]})
    for actions in (np.uint16([3, 4]), torch.tensor([3, 4], dtype=torch.uint16)):
        data = one_step_each([0, 1], actions=actions, rewards=np.ma.asarray([1, 2]))
        assert (data.actions + 1).tolist() == [4, 5]
    for index in (1, -1, np.int64(1), torch.tensor(1)):
        assert data[index].rewards.tolist() == [2]


VISITS = """
SELECT 'p' || (i // 2 % 6) AS patient, i // 2 AS episode, i % 2 AS obs, i AS reward,
       i % 2 = 1 AS terminated FROM range(120) t(i)
"""


@both
@pytest.mark.parametrize("name", ["patient", "subject_id", "user"])
def test_a_person_is_a_cluster_and_never_cut(tmp_path, read, name):
    path = write(tmp_path / "a.parquet", VISITS.replace("patient", name))
    episodes = find_episodes(read(path))
    assert episodes.units.unique(return_counts=True)[1].tolist() == [10] * 6
    firsts = episodes.data.rewards[episodes.starts]
    assert sorted(episodes.mean_by_unit(firsts, lost=0).tolist()) == [54, 56, 58, 60, 62, 64]
    assert sum(len(batch.cluster_ids.unique()) for batch in pacrl.stream(path, batch_rows=40)) == 6
    assert read(path, columns={"cluster_ids": None}).cluster_ids is None


@both
def test_episodes_that_are_numbered_within_each_person(tmp_path, read):
    path = write(
        tmp_path / "a.parquet", f"SELECT * REPLACE (episode // 6 AS episode) FROM ({VISITS})"
    )
    with pytest.raises(ValueError, match=r"'episode_ids': \['patient', 'episode'\]"):
        read(path)
    episodes = find_episodes(read(path, columns={"episode_ids": ["patient", "episode"]}))
    assert (len(episodes), int(episodes.leads.sum())) == (60, 6)


def test_a_person_is_a_cluster_without_episode_ids():
    episodes = find_episodes(pacrl.load(duckdb.sql(VISITS).df().drop(columns="episode")))
    assert (len(episodes), int(episodes.leads.sum())) == (60, 6)


@both
def test_a_lost_episode_stays_in_its_unit(tmp_path, read):
    """Group g has three rollouts of one row, of which g % 4 are truncated and so leave nothing."""
    query = """SELECT i // 3 AS group_id, i AS episode, 0 AS obs, 0 AS reward,
               i % 3 >= i // 3 % 4 AS terminated FROM range(120) t(i)"""
    path = write(tmp_path / "a.parquet", query)
    episodes = find_episodes(read(path))
    shares = episodes.mean_by_unit(episodes.data.rewards, lost=3)
    assert shares.tolist() == (episodes.units[episodes.leads] % 4).tolist()
    for data in (pacrl.load(path), pacrl.stream(path, batch_rows=40)):
        assert (len(shares), data.lost_episodes, data.report.lost_episodes) == (30, 10, 60)


@pytest.mark.parametrize(
    "marks",
    [
        {"done": [0, 0, 0, 1] * 10},
        {"episode_start": [1, 0, 0, 0] * 10},
        {"terminal": [0, 0, 0, 1] * 10},
        {"terminal": [0] * 40, "timeout": [0, 0, 0, 1] * 10},
        {"patient": np.arange(40) // 4},
        {"terminal": [0, 0, 0, 1] * 10, "next_obs": [1, 2, 3, 4] * 10},
        {"next_obs": [1, 2, 3, 4] * 10},
    ],
)
def test_an_episode_beyond_the_time_limit_is_refused(marks):
    with pytest.raises(ValueError, match="beyond time_limit=2"):
        pacrl.load({"obs": [0, 1, 2, 3] * 10, "reward": [1] * 40} | marks, time_limit=2)


def test_a_time_limit_that_no_column_marks():
    log = {"obs": [0, 1, 0, 1, 2, 0, 1], "reward": [1] * 7, "terminal": [0, 1, 0, 0, 0, 0, 1]}
    assert pacrl.load(log, time_limit=3).report.episodes == 3


def dated(*dates):
    return {"ep": [0] * 3, "date": list(dates), "obs": [2, 1, 0], "reward": [0] * 3}


@pytest.mark.parametrize(
    "dates",
    [
        ("01/01/2025", "13/03/2024", "2/3/2024"),
        ("1.1.25 0:01", "13.03.24 10:00", "13.03.24 9:00"),
        ("3/13/2024 1:00 PM", "3/13/2024 11:00 AM", "12/1/2023 1:00 AM"),
        ("1-Apr-2024", "20-Mar-2024", "3-Mar-2024"),
        ("April 1, 2024", "March 20, 2024", "March 3, 2024"),
        ("10:00:00", "9:59:59", "9:00:00"),
    ],
)
def test_dates_in_usual_formats_are_checked_and_sorted(dates):
    assert len(pacrl.load(dated(*reversed(dates)), **TERMINATED)) == 3
    with pytest.raises(ValueError, match="not in the order of 'date'"):
        pacrl.load(dated(*dates), **TERMINATED)
    data = pacrl.load(dated(*dates), columns={"times": "date"}, **TERMINATED)
    assert data.observations.tolist() == [0, 1, 2]


@pytest.mark.parametrize("columns", [{}, {"times": "date"}])
@pytest.mark.parametrize(
    ("dates", "pattern"),
    [
        (("01/03/2024", "02/02/2024", "03/01/2024"), "%m/%d/%Y"),
        (("2024-01 week", "2024-02 week", "2024-03 week"), "%Y-%m week"),
    ],
)
def test_ambiguous_and_unusual_dates_need_their_format(columns, dates, pattern):
    with pytest.raises(ValueError, match=r"date format.*time_format="):
        pacrl.load(dated(*dates), columns=columns, **TERMINATED)
    data = pacrl.load(dated(*dates), columns=columns, time_format=pattern, **TERMINATED)
    assert data.observations.tolist() == [2, 1, 0]


def test_rewards_that_come_only_on_rows_that_would_be_dropped():
    log = {"obs": [0, 1, 2] * 9, "reward": [0, 0, 1] * 9, "terminal": [0] * 27}
    with pytest.raises(ValueError, match=r"Row 3 of 'reward'.*would vanish"):
        pacrl.load(log | {"timeout": [0, 0, 1] * 9})
    flags = {"terminations": ["terminal", "timeout"]}
    assert pacrl.load(log | {"timeout": [0, 0, 1] * 9}, columns=flags).rewards.sum() == 9
    log |= {"is_last": [0, 0, 1] * 9, "terminal": [0, 0, 1] * 9}
    with pytest.raises(ValueError, match=r"Row 3 of 'reward'.*final observation.*late_rewards"):
        pacrl.load(log)
    assert pacrl.load(log, late_rewards=True).rewards.tolist() == [0, 1] * 9
    assert pacrl.load(log, columns={"final_rows": None}).rewards.tolist() == [0, 0, 1] * 9
    assert pacrl.load(log, drop=["last_rewards"]).rewards.tolist() == [0, 0] * 9


@pytest.mark.parametrize(
    ("rewards", "refused"),
    [([0.84, 0.84, 0.96], False), ([-1, -1, 0], False), ([-1, -1, 1], True), ([1, 1, 50], True)],
)
def test_a_last_reward_may_differ_a_little_from_constant_earlier_ones(rewards, refused):
    log = {"obs": [0, 1, 2] * 9, "reward": rewards * 9, "timeout": [0, 0, 1] * 9}
    with pytest.raises(ValueError, match="would vanish") if refused else nullcontext():
        assert pacrl.load(log).rewards.tolist() == rewards[:2] * 9


def test_a_stream_of_independent_rows(tmp_path):
    path = write(tmp_path / "a.parquet", "SELECT i % 2 AS obs, i AS reward FROM range(100) t(i)")
    data = streamed(path, episodes="rows")
    assert sorted(data.rewards[data.terminations].tolist()) == list(range(100))
    assert len(data.episode_ids.unique()) == 100


COLUMNS = {
    "episode": ["b", "b", "a"],
    "time": [np.datetime64(f"2024-03-0{day}T00:00:00.000").item() for day in (2, 1, 3)],
    "obs": [[0.5, 1.0], [1.5, 2.0], [2.5, 3.0]],
    "action": ["go", "stop", "go"],
    "reward": [1.0, 2.0, 3.0],
    "terminated": [True, False, True],
}


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).set_index(["episode", "time"]).astype({"action": "category"}),
        pd.DataFrame(COLUMNS | {"obs": list(np.array(COLUMNS["obs"])), 7: [None, {}, 1]}),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).lazy().cast({"action": pl.Categorical}),
    ],
    ids=["pandas", "indexed", "arrays", "polars", "lazy"],
)
def test_frames(frame):
    data = pacrl.load(frame, columns={"times": "time"})
    assert data.observations.tolist() == [[1.5, 2], [0.5, 1], [2.5, 3]]
    assert data.action_vocabulary.decode(data.actions) == ["stop", "go", "go"]
    assert (data.rewards.tolist(), lengths(data)) == ([2, 1, 3], [2, 1])
    with pytest.raises(ValueError, match="not a path"):
        pacrl.stream(frame)
