import csv
import json

import pytest
from omegaconf import OmegaConf

from pacrl_torch.experiments.directory import run_directory, write_result
from pacrl_torch.experiments.gather import gather, main


def record(path, overrides, result=None):
    with run_directory(path, OmegaConf.create({"seed": 0}), overrides) as directory:
        if result is not None:
            write_result(directory, result)


def test_runs_come_in_numeric_order_with_unfinished_ones_marked(tmp_path):
    for seed in (10, 2):
        record(tmp_path / str(seed), [f"seed={seed}"], {"certificate": {"value_error": seed / 4}})
    record(tmp_path / "3", ["seed=3"])
    rows = gather([tmp_path])
    assert [row["seed="] for row in rows] == [2, 3, 10]
    assert [row["status"] for row in rows] == ["done", "unfinished", "done"]
    assert [row.get("certificate.value_error") for row in rows] == [0.5, None, 2.5]


def test_text_stays_text_in_both_tables(tmp_path, capsys):
    overrides = ["domain.path==1+1|<b>_x_${y}.csv", "domain.low=-0.5"]
    record(tmp_path / "0", overrides, {"estimate": -2.0, "note": "@SUM(A1)"})
    main([str(tmp_path), "--csv", str(tmp_path / "table.csv")])
    assert r"=1+1\|\<b\>\_x\_${y}.csv" in capsys.readouterr().out
    with (tmp_path / "table.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert row["domain.path="] == "'=1+1|<b>_x_${y}.csv"
    assert (row["note"], row["estimate"], row["domain.low="]) == ("'@SUM(A1)", "-2.0", "-0.5")


def test_an_empty_folder_or_an_unknown_column_is_one_line(tmp_path):
    with pytest.raises(SystemExit, match="holds no run"):
        main([str(tmp_path)])
    record(tmp_path / "0", [], {"lam": 1.0})
    with pytest.raises(SystemExit, match=r"no run has lamb; they have .*lam"):
        main([str(tmp_path), "--columns", "lamb"])


def test_a_second_run_cannot_take_a_directory(tmp_path):
    record(tmp_path, ["seed=1"], {"lam": float("nan")})
    with pytest.raises(ValueError, match="holds another run"):
        record(tmp_path, ["seed=2"], {"lam": 1.0})
    assert json.loads((tmp_path / "result.json").read_text()) == {"lam": None}
    assert gather([tmp_path])[0]["seed="] == 1


def test_only_the_first_process_of_a_distributed_run_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    (tmp_path / "run").mkdir()
    record(tmp_path / "run", [], {"lam": 1.0})
    assert list(tmp_path.iterdir()) == []


def test_a_stray_rank_does_not_silence_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    record(tmp_path, [], {"lam": 1.0})
    assert gather([tmp_path])[0]["lam"] == 1


@pytest.mark.parametrize("name", ["result.json", "posterior.safetensors", "table1.md"])
def test_results_are_never_overwritten_but_other_files_may_stay(tmp_path, name):
    (tmp_path / name).write_text("precious")
    with pytest.raises(ValueError, match=f"holds another run's {name}"):
        record(tmp_path, [], {"lam": 1.0})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
    (tmp_path / name).rename(tmp_path / "job.log")
    record(tmp_path, [], {"lam": 1.0})
    assert gather([tmp_path])[0]["status"] == "done"
