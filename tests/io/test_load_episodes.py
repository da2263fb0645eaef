"""Episodes, their ends and their final observations, in tables and in other tools' layouts."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import pacrl_torch as pacrl

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data" / "logs"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the outside logs are absent")


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "logs.csv").write_text("\n".join(text.split()))
        return pacrl.load(tmp_path / "logs.csv", **options)

    return read


def steps(data):
    """Each row as "observation>next" and "|" for a truncation, or "observation." if terminal."""
    parts = (data.observations, data.next_observations, data.terminations, data.truncations)
    return " ".join(
        f"{here:g}." if ended else f"{here:g}>{there:g}" + "|" * int(cut)
        for here, there, ended, cut in zip(*(p.flatten().tolist() for p in parts), strict=True)
    )


def test_a_terminal_reward_is_kept_and_a_truncated_last_row_becomes_the_final_observation(read):
    data = read("obs,reward,terminal,timeout 1,0,0,0 2,9,1,0 3,0,0,0 4,0,0,0 5,7,0,1 6,8,1,1")
    assert steps(data) == "1>2 2. 3>4 4>5| 6."
    assert data.rewards.tolist() == [0, 9, 0, 0, 8]
    assert data.episode_ids.tolist() == [0, 0, 1, 1, 2]
    report = data.report
    assert (report.rows, report.episodes, report.terminated, report.truncated) == (6, 3, 2, 1)
    assert "Left out 1 row" in str(report)
    assert (data.lost_episodes, data.last_steps_dropped) == (0, True)


def test_an_episode_without_a_transition_is_counted(read):
    with pytest.warns(UserWarning, match="one row"):
        data = read("obs,reward,terminal,timeout 1,0,1,0 2,0,0,1 3,0,1,0")
    assert steps(data) == "1. 3."
    assert data.lost_episodes == 1


def test_terminations_that_alone_survive_at_a_time_limit_are_pointed_out(read):
    with pytest.warns(UserWarning, match="overrate termination"):
        read("obs,r,terminal,timeout" + " 1,0,0,0 2,0,1,0 1,0,0,0 2,0,0,1" * 10)


def test_interleaved_and_shuffled_episodes(read):
    data = read("episode,step,obs,r,terminal b,1,4,0,1 a,2,3,0,1 a,0,1,0,0 b,0,5,0,0 a,1,2,0,0")
    assert steps(data) == "5>4 4. 1>2 2>3 3."
    assert steps(read("ep,obs,r,terminal a,1,0,0 b,5,0,0 a,2,0,1 b,4,0,1")) == "1>2 2. 5>4 4."


def test_steps_must_be_complete_and_distinct(read):
    text = "episode,step,obs,r,terminal 0,0,1,0,0 0,1,2,0,0 0,3,3,0,1"
    with pytest.raises(ValueError, match=r"Row 3 of 'step'.*missing"):
        read(text)
    assert steps(read(text, columns={"steps": None, "times": "step"})) == "1>2 2>3 3."
    with pytest.raises(ValueError, match=r"Row 4 of 'step'.*duplicate"):
        read(text + " 0,1,2,0,0")


def test_a_clock_is_sorted_by_only_on_request(read):
    text = "ep,time,obs,r,terminal 0,2024-03-02,2,0,1 0,2024-03-01,1,0,0"
    with pytest.raises(ValueError, match="not in the order of 'time'"):
        read(text)
    assert steps(read(text, columns={"times": "time"})) == "1>2 2."


def test_steps_delimit_episodes_without_ids_but_not_interleaved_ones(read):
    assert steps(read("t,obs,r 0,1,0 1,2,0 0,3,0", ends="terminated")) == "1>2 2. 3."
    with pytest.raises(ValueError, match="episode ids"):
        read("t,obs,r 0,1,0 0,2,0 1,3,0 1,4,0", ends="terminated")


def test_parallel_environments_are_told_apart(read):
    data = read("env,obs,r,terminal 0,1,0,0 1,5,0,1 0,2,0,1 1,6,0,0 0,3,0,1 1,7,0,1")
    assert steps(data) == "1>2 2. 3. 5. 6>7 7."
    assert data.report.episodes == 4


def test_a_successor_is_not_taken_for_a_coordinate(read):
    rows = " 1,2,0,0 2,3,0,0 3,4,0,0 4,5,0,1"
    for names in ("state_before,state_after", "state_t,state_t+1"):
        assert steps(read(f"{names},r,terminal{rows}")) == "1>2 2>3 3>4 4."
    with pytest.raises(ValueError, match="'s2' always equals the next row's 's1'"):
        read(f"s1,s2,r,terminal{rows}")
    with pytest.raises(ValueError, match="Either 'prev_state' or 'state'"):
        read(f"prev_state,state,r,terminal{rows}")


def test_ids_that_repeat_across_runs(read):
    text = "run,episode,obs,r,terminal a,0,1,0,1 b,0,2,0,1"
    with pytest.raises(ValueError, match="numbers start again"):
        read(text)
    assert read(text, columns={"episode_ids": ["run", "episode"]}).report.episodes == 2


def test_a_lone_done_is_ambiguous(read):
    text = "obs,r,next_obs,done 1,0,2,0 2,0,3,1 4,0,5,1 6,0,7,0"
    with pytest.raises(ValueError, match=r"'done' alone is ambiguous.*ends=.*time_limit="):
        read(text)
    assert steps(read(text, ends="terminated")) == "1>2 2. 4. 6>7|"
    assert steps(read(text, ends="truncated")) == "1>2 2>3| 4>5| 6>7|"
    assert steps(read(text, time_limit=2)) == "1>2 2>3| 4. 6>7|"


@pytest.mark.parametrize(
    "text",
    [
        "obs,r,sp,done,truncated 1,0,2,1,0 3,0,4,1,1",
        "obs,r,sp,done,truncated 1,0,2,1,0 3,0,4,0,1",
        "obs,r,sp,done,terminated 1,0,2,1,1 3,0,4,1,0",
    ],
)
def test_done_beside_another_flag(read, text):
    assert steps(read(text)) == "1. 3>4|"


def test_without_flags_last_rewards_are_not_dropped_unasked(read):
    for text in ("ep,obs,r 0,1,0 0,2,1 1,3,0 1,4,0", "ep,obs,r 0,1,1 0,2,1 1,3,1"):
        with pytest.raises(ValueError, match=r"ambiguous.*ends="):
            read(text)
    with pytest.warns(UserWarning, match="count as truncated"):
        assert steps(read("ep,obs,r 0,1,1 0,2,1 1,3,1 1,4,1")) == "1>2| 3>4|"
    with pytest.raises(ValueError, match="one unbroken run"):
        read("obs,r 1,0 2,0")
    assert steps(read("obs,r 1,0 2,0", ends="truncated")) == "1>2|"


def test_a_time_limit_stored_as_a_termination(read):
    text = "obs,r,sp,terminal 5,0,6,1" + " 1,0,2,0 2,0,3,1" * 10
    with pytest.warns(UserWarning, match="time_limit=2"):
        read(text)
    assert steps(read(text, time_limit=2)).startswith("5. 1>2 2>3|")


@pytest.mark.parametrize(
    "text",
    [
        "ep,obs,a,r,terminal 0,1,0,5,1 0,2,,, 1,3,0,6,0 1,4,,,",
        "ep,obs,a,r,terminal 0,1,0,5,0 0,2,,,1 1,3,0,6,0 1,4,,,0",
        "ep,obs,a,r,terminal 0,1,0,5,1 1,3,0,6,0 1,4,,,",
        "obs,a,r,terminal,timeout 1,0,5,1,0 2,,,, 3,0,6,0,1 4,,,,",
        "obs,r,is_last,is_terminal 1,5,0,0 2,0,1,1 3,6,0,0 4,0,1,0",
        "ep,obs,r,sp,terminal 0,1,5,,1 1,3,6,4,0 1,4,7,,0",
    ],
)
def test_final_observations_in_rows_of_their_own(read, text):
    data = read(text)
    assert (steps(data), data.rewards.tolist()) == ("1. 3>4|", [5, 6])


def test_a_shuffled_buffer_gets_no_ids(read):
    data = read("obs,r,sp,terminal 1,0,2,0 7,0,,1 4,0,5,0 2,0,3,0")
    assert data.episode_ids is data.report.episodes is None
    assert "row 2 does not continue row 1" in str(data.report)


def test_archives_are_checked_and_never_unpickled(tmp_path):
    path, arrays = tmp_path / "logs.npz", {"obs": np.zeros((2, 3, 3)), "terminals": np.ones(2)}
    np.savez(path, rewards=np.ones(2), infos=np.array([{}, {}]), **arrays)
    assert pacrl.load(path).observations.shape == (2, 3, 3)
    np.savez(path, rewards=np.array([1.0, 1.0], dtype=object), **arrays)
    with pytest.raises(ValueError, match=r"'rewards'.*never unpickled"):
        pacrl.load(path)
    np.savez(path, rewards=np.ones(3), **arrays)
    with pytest.raises(ValueError, match=r"unequal lengths.*'rewards': 3"):
        pacrl.load(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="not a complete"):
        pacrl.load(path)


def write_hdf5(path, arrays):
    path.parent.mkdir(exist_ok=True)
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def test_d4rl_and_d3rlpy_layouts(tmp_path):
    flat = {"observations": [[1], [2], [3], [4]], "rewards": [0, 5, 6, 7], "actions": [0] * 4}
    d4rl = flat | {"terminals": [0, 1, 0, 0], "timeouts": [0, 0, 0, 1], "infos/goal": [0] * 9}
    first = flat | {"terminals": [1, 1, 0, 0], "episode_terminals": [0, 1, 0, 1], "version": "1.0"}
    second = {
        "num_episodes": 2,
        "columns": ["rewards"],
        "terminated_0": True,
        "terminated_1": False,
    }
    second |= {f"{k}_{i}": values[2 * i : 2 * i + 2] for k, values in flat.items() for i in (0, 1)}
    for arrays in (d4rl, first, second):
        data = pacrl.load(write_hdf5(tmp_path / "logs.h5", arrays))
        assert (steps(data), data.rewards.tolist()) == ("1>2 2. 3>4|", [0, 5, 6])


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari_layouts_keep_final_observations_and_numeric_order(tmp_path, storage):
    folder, arrays = tmp_path / "data", {}
    for number in range(12):
        episode = {"actions": [0], "rewards": [1.0], "truncations": [True]}
        episode["terminations"] = [number == 2]
        if storage == "hdf5":
            episode["observations"] = [[number], [number + 0.5]]
            arrays |= {f"episode_{number}/{name}": values for name, values in episode.items()}
            continue
        padded = {name: [*values, type(values[0])()] for name, values in episode.items()}
        table = pytest.importorskip("pyarrow").table(
            padded | {"observations": [[number], [number + 0.5]]}
        )
        pytest.importorskip("pyarrow.dataset").write_dataset(
            table, folder / str(number), format=storage
        )
        (folder / str(number) / "metadata.json").write_text("{}")
    if arrays:
        write_hdf5(folder / "main_data.hdf5", arrays)
    (folder / "metadata.json").write_text(json.dumps({"data_format": storage}))
    expected = " ".join("2." if n == 2 else f"{n}>{n}.5|" for n in range(12))
    assert steps(pacrl.load(tmp_path)) == expected


def test_a_missing_extra_gives_the_install_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "logs.h5").write_bytes(b"x")
    with pytest.raises(ValueError, match="pip install h5py"):
        pacrl.load(tmp_path / "logs.h5")


def assert_cartpole_dynamics(data):
    """A cart's next position is its position plus 0.02 s of its velocity."""
    here, there = (part[~data.terminations] for part in (data.observations, data.next_observations))
    np.testing.assert_allclose(there[:, 0], here[:, 0] + 0.02 * here[:, 1], atol=1e-5)


@needs_shared
def test_outside_file_with_only_episode_starts():
    path = SHARED / "sb2_expert_cartpole.npz"
    with pytest.raises(ValueError, match=r"100 episodes of 27 to 500 steps.*time_limit="):
        pacrl.load(path)
    data = pacrl.load(path, time_limit=500)
    assert (data.report.terminated, data.report.truncated, len(data)) == (1, 99, 49_527 - 99)
    assert_cartpole_dynamics(data)


@needs_shared
def test_outside_file_with_doubled_terminals():
    pytest.importorskip("h5py")
    data = pacrl.load(SHARED / "d3rlpy_v1_cartpole_random.h5")
    assert (data.report.terminated, data.report.truncated, len(data)) == (4511, 1, 99_998)
    assert_cartpole_dynamics(data)
