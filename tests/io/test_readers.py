"""A reader gives every row of a file, or says what is wrong with it."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = ["note", "obs", "reward", "comment", "terminated", "remark"]


def rows(count):
    return [["ok", str(row), str(row / 4), "fine", "1", "none"] for row in range(count)]


def load_rows(folder, table, names=NAMES):
    (folder / "logs.csv").write_text("".join(",".join(row) + "\n" for row in [names, *table]))
    return pacrl.load(folder / "logs.csv")


@pytest.mark.parametrize("column", range(len(NAMES)))
@pytest.mark.parametrize("row", [0, 150, 299])
def test_a_quote_that_is_never_closed_is_refused(tmp_path, row, column):
    table = rows(300)
    table[row][column] = '"' + table[row][column]
    with pytest.raises(ValueError, match=rf"Row ({row}|{row + 1})\b|Line: {row + 1}\b"):
        load_rows(tmp_path, table)


@pytest.mark.parametrize("column", [0, 3, 5])
@pytest.mark.parametrize("gap", [1, 7])
def test_rows_between_two_stray_quotes_are_not_taken_for_one_cell(tmp_path, column, gap):
    table = rows(20)
    table[2][column] = table[2 + gap][column] = '"'  # ditto marks
    with pytest.raises(ValueError, match="Row 3 opens a quote that encloses the rows after it"):
        load_rows(tmp_path, table)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(notes=st.lists(st.text('ab ,;"\n', max_size=12), min_size=3, max_size=9))
def test_properly_quoted_text_of_several_lines_is_read(tmp_path_factory, notes):
    table, path = rows(3), tmp_path_factory.mktemp("quoted") / "logs.csv"
    for place, note in enumerate(notes):
        table[place % 3][(0, 3, 5)[place // 3]] = note
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([NAMES, table[0], [], *table[1:]])
    assert pacrl.load(path).rewards.tolist() == [0, 0.25, 0.5]


def test_a_vector_printed_over_two_lines_is_one_cell(tmp_path):
    table = [["1", '"tensor([1., 2.,\n 3., 4.])"', "1"]]
    data = load_rows(tmp_path, table, ["reward", "obs", "terminated"])
    assert data.observations.tolist() == [[1, 2, 3, 4]]


def test_a_cell_may_be_longer_than_the_csv_module_allows_and_its_limit_is_left_alone(tmp_path):
    table, limit = rows(2), csv.field_size_limit()
    table[0][3] = f'"{"x" * limit}\ny"'
    assert load_rows(tmp_path, table).rewards.tolist() == [0, 0.25]
    assert csv.field_size_limit() == limit


def test_rows_above_the_header_are_not_skipped_as_titles(tmp_path):
    first, *others = rows(5)
    with pytest.raises(ValueError, match=r"Line 1 looks like a row.*header in line 2"):
        load_rows(tmp_path, [NAMES, *others], first)
    assert len(load_rows(tmp_path, [NAMES, *others], ["Exported", "2024", "", "", "", ""])) == 4


def test_a_json_array_that_is_cut_between_rows_is_refused(tmp_path):
    path, text = tmp_path / "logs.json", json.dumps([{"obs": 1, "r": 2, "terminal": True}] * 3)
    path.write_text(f" {text}\n")
    assert len(pacrl.load(path)) == 3
    path.write_text(text[: text.rindex("{")])
    with pytest.raises(ValueError, match="never closed"):
        pacrl.load(path)


def test_each_line_may_be_a_batch_of_rows():
    data = pacrl.load(FIXTURES / "batches_of_rows.json", ends="terminated")
    assert data.observations[:, 0].tolist() == [0, 1, 2, 0, 1]
    assert data.next_observations[:, 0].tolist() == [1, 2, 3, 1, 2]
    assert data.episode_ids.tolist() == [7, 7, 7, 8, 8]
    assert data.terminations.tolist() == [False, False, True, False, True]


def test_a_batch_may_have_one_id_but_needs_every_other_field_for_each_step(tmp_path):
    def load(*lines):
        (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return pacrl.load(tmp_path / "logs.jsonl")

    batch = {"obs": [1, 2], "reward": [0, 5], "terminal": [False, True]}
    assert load(batch | {"ep": 4}, batch | {"ep": 9}).episode_ids.tolist() == [4, 4, 9, 9]
    assert load(batch).rewards.tolist() == [0, 5]
    assert load(batch | {"reward": [5], "terminal": True}).observations.tolist() == [[1, 2]]
    for odd in ({"terminal": True}, {"obs": [1, 2, 3]}):
        with pytest.raises(ValueError, match=f"{next(iter(odd))!r} is not a list of the same"):
            load(batch | odd)
    with pytest.raises(ValueError, match="parallel environments"):
        load(batch, batch)
    with pytest.raises(ValueError, match=r"'obs' is not a list.*unpacked"):
        pacrl.load(FIXTURES / "packed_observations.json")


def test_each_group_of_an_hdf5_file_may_be_an_episode(tmp_path):
    h5py = pytest.importorskip("h5py")
    data = pacrl.load(FIXTURES / "demo_groups.hdf5", ends="terminated")
    assert (data.episode_ids.tolist(), data.rewards.tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert data.next_observations.flatten().tolist() == [1, 2, 1, 2]
    with h5py.File(tmp_path / "logs.h5", "w") as file:
        for number, lengths in enumerate([(2, 3), (3, 2)]):  # equal in total, so easily misaligned
            file[f"run{number}/obs"], file[f"run{number}/reward"] = map(np.ones, lengths)
    with pytest.raises(ValueError, match=r"'run0' has 3 rewards, but its 'obs' has the shape \(2,"):
        pacrl.load(tmp_path / "logs.h5")


ARRAYS = {"obs": np.arange(40.0), "reward": np.arange(40.0) / 8, "terminal": np.ones(40)}
STEPS = [dict(zip(ARRAYS, step, strict=True)) for step in zip(*ARRAYS.values(), strict=True)]


def whole_file(name):
    buffer = io.BytesIO()
    if name.endswith(".npz"):
        (np.savez_compressed if name.startswith("small") else np.savez)(buffer, **ARRAYS)
    elif name.endswith(".h5"):
        with pytest.importorskip("h5py").File(buffer, "w", libver="latest") as file:
            for field, values in ARRAYS.items():
                file.create_dataset(field, data=values, compression="gzip")
    else:
        table = [",".join(ARRAYS), *(",".join(map(str, step.values())) for step in STEPS)]
        lines = table if ".csv" in name else map(json.dumps, STEPS)
        buffer.write(gzip.compress("\n".join(lines).encode(), mtime=0))
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["a.npz", "small.npz", "a.h5", "a.csv.gz", "a.jsonl.GZ"])
def test_a_damaged_file_is_refused_or_reads_as_it_was(tmp_path, name):
    whole, path, draw = whole_file(name), tmp_path / name, random.Random(0)
    path.write_bytes(whole)
    wanted, refused = pacrl.load(path), 0
    for trial in range(40):
        damaged, place = bytearray(whole), draw.randrange(len(whole))
        damaged[place] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged if trial % 4 else whole[:place])
        try:
            data = pacrl.load(path)
        except ValueError:
            refused += 1
            continue
        for field in ("observations", "rewards", "terminations"):
            assert getattr(data, field).tolist() == getattr(wanted, field).tolist()
    assert refused >= 10


def test_a_damaged_index_cannot_hide_an_array_of_an_archive(tmp_path):
    damaged = bytearray(whole_file("a.npz"))
    damaged[damaged.rindex(b"reward.npy") - 14] = 128  # its comment now covers the last entry
    (tmp_path / "a.npz").write_bytes(damaged)
    with pytest.raises(ValueError, match="not a complete"):
        pacrl.load(tmp_path / "a.npz")


def write_minari(folder, episodes, storage):
    """As Minari 0.6 stores them. An episode maps each field to an array, dictionary or tuple."""

    def parts(tree, label):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {name if isinstance(tree, dict) else label % name: part for name, part in items}

    def store(group, tree):
        for name, part in parts(tree, "_index_%d").items():
            if isinstance(part, dict | tuple):
                store(group.create_group(name), part)
            else:
                group[name] = part

    def column(tree, pad):
        arrow = pytest.importorskip("pyarrow")
        if not isinstance(tree, dict | tuple):
            return arrow.array(np.pad(tree, (0, pad)))
        columns = {name: column(part, pad) for name, part in parts(tree, "%d").items()}
        return arrow.StructArray.from_arrays(list(columns.values()), list(columns))

    folder.mkdir()
    metadata = {"data_format": storage, "total_episodes": len(episodes)}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    if storage == "hdf5":
        with pytest.importorskip("h5py").File(folder / "main_data.hdf5", "w") as file:
            store(file, {f"episode_{number}": each for number, each in enumerate(episodes)})
        return folder
    for number, episode in enumerate(episodes):
        observations, steps = column(episode["observations"], 0), len(episode["rewards"])
        others = {name: tree for name, tree in episode.items() if name != "observations"}
        columns = {name: column(tree, len(observations) - steps) for name, tree in others.items()}
        table = pytest.importorskip("pyarrow").table(columns | {"observations": observations})
        dataset = pytest.importorskip("pyarrow.dataset")
        dataset.write_dataset(table, folder / str(number), format=storage)
        (folder / str(number) / "metadata.json").write_text(json.dumps({"total_steps": steps}))
    return folder


def mapped(tree, leaf, mapping=dict, sequence=tuple):
    if isinstance(tree, dict):
        return mapping([(key, mapped(part, leaf, mapping, sequence)) for key, part in tree.items()])
    if isinstance(tree, tuple):
        return sequence([mapped(part, leaf, mapping, sequence) for part in tree])
    return leaf(tree)


class Constant(gymnasium.Env):
    """Always shows ``tree``, whose spaces keep its keys in their unsorted order."""

    def __init__(self, tree):
        self.tree = tree
        space = mapped(tree, lambda _: spaces.Discrete(99), spaces.Dict, spaces.Tuple)
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        return self.tree, {}

    def step(self, action):
        return self.tree, 1.0, True, False, {}


ENDING = {"rewards": [1.0], "terminations": [True], "truncations": [False]}


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
@pytest.mark.parametrize(
    ("tree", "count"),
    [
        ({"y": 3, "x10": 2, "x2": 1, "a": 0}, 4),
        ({"goal-z": 2, "goal": {"b": 1, "a": 0}}, 3),
        ((0, {"b": 2, "a": 1}, (3, 4), 5), 6),
        (tuple(range(12)), 12),
    ],
)
def test_tuples_and_dictionaries_have_one_order_from_every_source(tmp_path, storage, tree, count):
    episode = ENDING | {
        "observations": mapped(tree, lambda number: [number, number]),
        "actions": mapped(tree, lambda number: [number]),
    }
    loaded = pacrl.load(write_minari(tmp_path / "data", [episode], storage))
    for data in (loaded, pacrl.collect(Constant(tree), lambda seen: seen, episodes=1)):
        for field in (data.observations, data.next_observations, data.actions):
            assert field.tolist() == [list(range(count))]


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_what_a_minari_dataset_lacks_is_named(tmp_path, storage):
    whole, short = (ENDING | {"observations": seen, "actions": [0]} for seen in ([1, 2], [1]))
    for number, episodes in enumerate(([short, whole], [whole, short])):
        with pytest.raises(ValueError, match=f"Episode {number} lacks its final observation"):
            pacrl.load(write_minari(tmp_path / str(number), episodes, storage))
    folder = write_minari(tmp_path / "short", [short, short], storage)
    assert pacrl.load(folder).rewards.tolist() == [1, 1]
    (folder / "metadata.json").write_text(json.dumps({"total_episodes": 3}))
    with pytest.raises(ValueError, match="counts 3 episodes, but 2 are stored"):
        pacrl.load(folder)
