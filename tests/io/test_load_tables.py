"""Tables as people save them give the clean result, or an error that names the cause."""

import gzip
import json
import re

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl

CLEAN = """\
episode,obs_0,obs_1,action,reward,next_obs_0,next_obs_1,terminated,truncated
7,0.5,-1.25,0,1.5,0.75,2.5,0,0
7,0.75,2.5,1,0.25,1.5,3.5,1,0
3,1.125,0.5,1,-2.5,4.5,0.25,0,1
"""
EXPECTED = {
    "observations": [[0.5, -1.25], [0.75, 2.5], [1.125, 0.5]],
    "actions": [0, 1, 1],
    "rewards": [1.5, 0.25, -2.5],
    "next_observations": [[0.75, 2.5], [1.5, 3.5], [4.5, 0.25]],
    "terminations": [False, True, False],
    "truncations": [False, False, True],
    "episode_ids": [7, 7, 3],
}
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content, name="logs.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pacrl.load(path, **options)

    return read


def fields(data):
    return {name: getattr(data, name).tolist() for name in EXPECTED}


def spelled_flags(text):
    words = {"0": "FALSE", "1": "TRUE"}
    return re.sub(r",([01]),([01])\n", lambda m: f",{words[m[1]]},{words[m[2]]}\n", text)


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "titles": "Reward by episode, March\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,,,\n  \n"),
    "padded capitals": HEADER.upper().replace(",", " , ") + "\n" + BODY.replace(",", ", "),
    "spelled flags": spelled_flags(CLEAN),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "some trailing separators": CLEAN.replace("0,1\n", "0,1,\n"),
    "padded quotes": re.sub(r",([^,\n]+)", r', "\1"', CLEAN),
    "index column": "," + HEADER + "\n" + "".join(f"0,{row}\n" for row in BODY.split()),
    "other names": "Traj ID,s[0],s[1],a,r,s'[0],s'[1],terminals,timeouts\n" + BODY,
    "named coordinates": CLEAN.replace("obs_0", "state.x").replace("obs_1", "state.v"),
}
SAVED["everything"] = "\ufeffExport;;\r\n" + spelled_flags(CLEAN).translate(
    {ord(","): ";", ord("."): ",", ord("\n"): "\r\n"}
)


@pytest.mark.parametrize("style", SAVED)
def test_saved_forms_give_the_clean_result(read, style):
    assert fields(read(SAVED[style])) == EXPECTED


def test_compressed_and_encoded_text(read):
    assert fields(read(gzip.compress(CLEAN.encode()), "logs.csv.gz")) == EXPECTED
    assert fields(read(CLEAN.encode("utf-16"), encoding="utf-16")) == EXPECTED
    with pytest.raises(ValueError, match="encoding="):
        read(CLEAN.encode("utf-16"))


def records():
    return [dict(zip(EXPECTED, row, strict=True)) for row in zip(*EXPECTED.values(), strict=True)]


def test_json_lines_and_parquet_with_lists(read, tmp_path):
    assert fields(read("\n".join(map(json.dumps, records())), "logs.jsonl")) == EXPECTED
    duckdb.read_json(str(tmp_path / "logs.jsonl")).write_parquet(str(tmp_path / "logs.parquet"))
    assert fields(pacrl.load(tmp_path / "logs.parquet")) == EXPECTED


def test_json_whose_keys_change_type_and_ids_beyond_int64(read):
    rows = [
        row | {"info": {"note": note}} for row, note in zip(records(), (1, "a", []), strict=True)
    ]
    rows[0]["terminations"] = 0
    assert fields(read("\n".join(map(json.dumps, rows)), "logs.jsonl")) == EXPECTED
    rows = [{"ep": 2**63 + k, "obs": 0, "r": 1, "terminal": True} for k in range(3)]
    assert read("\n".join(map(json.dumps, rows)), "logs.jsonl").report.episodes == 3


def test_tensors_in_the_cells_of_a_frame_keep_every_digit():
    states = torch.rand(3, 2, 2, generator=torch.Generator().manual_seed(0))
    frame = pd.DataFrame({"obs": pd.Series(list(states), dtype=object), "r": 0, "terminal": 1})
    assert pacrl.load(frame).observations.tolist() == states.tolist()


def test_records_inside_a_row(read):
    row = {"obs": {"x": 1, "v": [2, 3]}, "next_obs": {"v": [5, 6], "x": 4}, "reward": 1}
    data = read(json.dumps(row), "logs.jsonl")
    assert data.observations.tolist() == [[1, 2, 3]]
    assert data.next_observations.tolist() == [[4, 5, 6]]


@pytest.mark.parametrize("cell", ["[0.5, 2.0]", "[0.5 2. ]", "(0.5, 2)", "tensor([0.5, 2.0])"])
def test_vectors_printed_into_a_cell(read, cell):
    assert read(f'obs,reward,terminal\n"{cell}",1,1\n').observations.tolist() == [[0.5, 2.0]]


def test_coordinates_go_by_number_not_by_place(read):
    numbers = [10, 2, 0, 1, *range(3, 10)]
    header = [f"obs_{n}" for n in numbers] + [f"next_obs_{n}" for n in reversed(numbers)]
    row = numbers + [-n for n in reversed(numbers)]
    data = read(f"{','.join(header)},r\n{','.join(map(str, row))},0\n")
    assert data.observations.tolist() == (-data.next_observations).tolist() == [list(range(11))]


def test_any_column_can_be_mapped_and_the_rest_is_reported(read):
    text = "lab_a,lab_b,next_lab_b,next_lab_a,profit,reward,note\n1,2,4,3,5,6,x\n"
    data = read(text, columns={"obs": "lab_*", "rewards": "Profit"})
    assert (data.next_observations.tolist(), data.rewards.tolist()) == ([[3, 4]], [5])
    assert data.report.unused == ("reward", "note")


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_names_and_paths_stay_text(tmp_path, kind):
    name = "x\" FROM t; -- it's $1 ?"
    table = duckdb.sql("SELECT 2 AS obs, true AS terminal, 5 AS " + '"x"" FROM t; -- it\'s $1 ?"')
    plain, folder = tmp_path / f"plain.{kind}", tmp_path / "obs=9"
    table.query("t", f"COPY t TO '{plain}'")
    folder.mkdir()
    (folder / f"it's 1.{kind}").write_text("a neighbour that the pattern would match")
    path = plain.rename(folder / f"it's [1]*.{kind}")
    data = pacrl.load(path, columns={"rewards": name})
    assert (data.observations.tolist(), data.rewards.tolist()) == ([2], [5])


@pytest.mark.parametrize(
    ("cell", "comma", "point"), [("1,234", 1.234, 1234), ("1.234", 1234, 1.234)]
)
def test_a_mark_that_could_group_thousands_needs_evidence(read, cell, comma, point):
    text = f"obs;reward;terminal\n3;{cell};1\n"
    with pytest.raises(ValueError, match=r"Row 1 of 'reward'.*decimal="):
        read(text)
    assert read(text, decimal=",").rewards.tolist() == [comma]
    assert read(text, decimal=".").rewards.tolist() == [point]
    assert read(text + "0,5;1;1\n").rewards[0] == comma
    assert read(text + "0.5;1;1\n").rewards[0] == point


def test_a_declared_decimal_comma_refuses_points(read):
    with pytest.raises(ValueError, match="Row 1 of 'reward'"):
        read("obs;reward;terminal\n3;0.5;1\n", decimal=",")


def test_text_states_are_coded_and_can_be_named(read):
    data = read("state,action,reward,next_state\nwell,wait,0,sick \nsick,treat,1,home\n")
    assert data.vocabulary.decode(data.observations) == ["well", "sick"]
    assert data.vocabulary.decode(data.next_observations) == ["sick", "home"]
    assert data.action_vocabulary.decode(data.actions) == ["wait", "treat"]
    assert torch.equal(data[1:].vocabulary.encode("sick"), data.observations[1:])
    with pytest.raises(ValueError, match=r"'sik'.*'sick'"):
        data.vocabulary.encode(["sik"])


def test_a_row_of_names_is_not_taken_for_the_header(read):
    assert read(",state,action,reward,terminal\n0,s1,r,2,T\n").rewards.tolist() == [2]


def test_text_among_numbers_must_be_declared(read):
    text = "state,reward,next_state\n1,0,dead\ndead,0,1\n"
    with pytest.raises(ValueError, match=r"Row 2 of 'state'.*text="):
        read(text)
    assert read(text, text=["state"]).observations.tolist() == [0, 1]
    assert read(text, text={"state": ["dead", "2", "1"]}).next_observations.tolist() == [0, 2]


def test_names_that_look_alike_are_pointed_out(read):
    with pytest.warns(UserWarning, match="'Sick' and 'sick'"):
        read("state,reward,terminal\nsick,0,1\nSick,0,1\n")


def test_ids_are_never_rounded_together(read):
    for ids in (
        ["007", "7"],
        [2**60, 2**60 + 1],
        [2**70, 2**70 + 1],
        ["1e1", "10"],
        ["1.1", "1.10"],
    ):
        data = read("episode,obs,reward,terminal\n" + "".join(f"{i},0,1,1\n" for i in ids))
        assert data.report.episodes == 2


FAULTS = [
    ("", "empty"),
    (HEADER + "\n", "empty"),
    (CLEAN + "3,4.5,0.2", "Row 4 does not have the header's 9 cells"),
    (CLEAN + "9,1,1,1,1,1,1,1,0,5\n", "Row 4 does not have"),
    (CLEAN + "9,1,1,1,1,1,1,1,0,,5\n", "Row 4 does not have"),
    (CLEAN + '9,1,1,1,1,1,1,1,"0', "Row 4 opens a quote"),
    ('obs,r,terminal,note\n1,0,1,"open\n2,0,1,x\n', "Row 1 opens a quote"),
    (CLEAN.replace("reward", "gain"), "No column holds the rewards.*columns="),
    (CLEAN.replace("action", "reward"), "Two columns are called 'reward'"),
    (CLEAN.replace("action", "state"), "Both 'state' and 'obs_0'"),
    (CLEAN.replace("next_obs_1", "x"), "next one in 'next_obs_0'"),
    (CLEAN.replace("-2.5", "NaN"), "Row 3 of 'reward' holds nan"),
    (CLEAN.replace("-2.5", ""), "Row 3 of 'reward' holds nothing"),
    (CLEAN.replace("-2.5", "(2.5)"), "Row 3 of 'reward'"),
    (CLEAN.replace("-1.25", "-inf"), "Row 1 of 'obs_1' holds -inf"),
    (CLEAN.replace("-1.25", "high"), "Row 1 of 'obs_1' holds 'high'"),
    (CLEAN.replace("1.5,0.75", "1.5,"), "Row 1 of 'next_obs_0' holds nothing"),
    (CLEAN.replace("3.5,1,0", "3.5,2,0"), "Row 2 of 'terminated'.*flag"),
    (CLEAN.replace("2.5,0,0", "2.5,1,0"), "Row 1 of 'terminated'.*more rows"),
    (CLEAN.replace("7,0.75", "7,0.8"), "Row 2 does not start at the next observation of row 1"),
    (CLEAN.replace("\n3,", "\n,"), "Row 3 of 'episode'"),
    ("state,reward,terminal\n12%,0,1\n", "Row 1 of 'state'"),
    ("state,reward,terminal\nsick,0,1\nNA,0,1\n", "Row 2 of 'state'"),
]


@pytest.mark.parametrize(("text", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_faults_are_named_in_one_line(read, text, message):
    with pytest.raises(ValueError, match=message) as caught:
        read(text)
    assert "logs.csv" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_json_faults(read):
    lines = list(map(json.dumps, records()))
    with pytest.raises(ValueError, match="Malformed JSON"):
        read("\n".join(lines)[:-9], "logs.jsonl")
    with pytest.raises(ValueError, match="unequal length, first in row 3"):
        read("\n".join(lines).replace("[1.125, 0.5]", "[1.125]"), "logs.jsonl")


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_numbers_survive_either_decimal_mark_exactly(tmp_path_factory, numbers):
    text = "obs;reward;terminal\n" + "".join(f"0.5;{number!r};1\n" for number in numbers)
    path = tmp_path_factory.mktemp("marks") / "logs.csv"
    for mark in ".,":
        path.write_text(text.replace(".", mark))
        np.testing.assert_array_equal(pacrl.load(path).rewards, numbers)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_wide_file_with_a_header_longer_than_any_one_cell_may_be(tmp_path, kind):
    states = np.arange(3 * 1200).reshape(3, 1200) / 4
    names = [f"{index}_{'measurement' * 10}" for index in range(1200)]
    frame = pd.DataFrame(states, columns=[f"state.{name}" for name in names])
    frame = frame.assign(episode=[0, 1, 2], reward=1, terminal=True)
    path = tmp_path / f"logs.{kind}"
    frame.to_csv(path) if kind == "csv" else frame.to_parquet(path)
    np.testing.assert_array_equal(pacrl.load(path).observations, states)
    if kind == "parquet":
        data = pacrl.Transitions.concatenate(list(pacrl.stream(path, batch_rows=2)))
        np.testing.assert_array_equal(data.observations[data.episode_ids.argsort()], states)


def test_lists_of_lists_keep_their_shape_and_may_be_absent_after_a_termination(read):
    grid = [[1, 2, 3], [4, 5, 6]]
    rows = [
        {"obs": grid, "next_obs": after, "r": 0, "terminal": not after} for after in (grid, None)
    ]
    lines = "\n".join(map(json.dumps, rows))
    assert read(lines, "logs.jsonl").next_observations.tolist() == [grid, grid]
    with pytest.raises(ValueError, match="unequal length, first in row 1"):
        read(lines.replace("[4, 5, 6]", "[4, 5]", 1), "logs.jsonl")
