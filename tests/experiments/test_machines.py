"""The command on other people's machines: odd paths and consoles, full disks, schedulers."""

import io
import json
import os
import signal
import subprocess
import sys

import duckdb
import pytest

from pacrl_torch.experiments import gather
from pacrl_torch.experiments.cli import main

LOGS = "SELECT i AS episode, i % 2 AS obs, i % 2 AS reward, true AS terminated FROM range(200) t(i)"
DECLARED = ["domain=logs", "domain.gamma=0.5", "domain.reward_range=[0,1]"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pacrl-train", *arguments])
        main()

    return run


def write_option(folder, name, target, **entries):
    (folder / "mine" / "task").mkdir(parents=True)
    (folder / "mine" / "task" / f"{name}.yaml").write_text(
        json.dumps({"_target_": target} | entries)
    )
    return [f"task={name}", "--config-dir", str(folder / "mine")]


def test_a_users_option_is_checked_against_its_annotations(train, tmp_path, monkeypatch):
    (tmp_path / "own_task.py").write_text(
        "def run(config, directory, *, count: int):\n"
        "    (directory / 'out').write_text('x' * count)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    option = write_option(tmp_path, "own", "own_task.run", count=3)
    with pytest.raises(SystemExit, match=r"^error: task.count must be a whole number, not 'many'$"):
        train("hydra.run.dir=run", "task.count=many", *option)
    train("hydra.run.dir=run", *option)
    assert (tmp_path / "run" / "out").read_text() == "xxx"


def test_odd_paths_on_a_console_that_cannot_print_them(train, tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    duckdb.sql(LOGS).write_csv(str(tmp_path / "R&D é γ.csv"))
    train(*DECLARED, "domain.path=~/R&D é γ.csv", "hydra.run.dir=~/γ~1")
    assert json.loads((tmp_path / "γ~1" / "result.json").read_text("utf-8"))["estimate"] > 0.4
    console.reconfigure(errors="strict")
    gather.main([str(tmp_path / "γ~1")])
    assert console.buffer.getvalue().count("D é \\u03b3.csv".encode("cp1252")) == 2


@pytest.mark.parametrize(("key", "flags"), [("run", []), ("sweep", ["--multirun"])])
def test_a_directory_that_cannot_be_made_is_one_line(train, tmp_path, key, flags):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=rf"^error: cannot write to .*; set hydra.{key}.dir$"):
        train(*flags, f"hydra.{key}.dir=file/run")


@posix
def test_a_disk_that_fills_up_is_one_line(train, tmp_path, monkeypatch):
    import resource

    # Neither Python nor Matplotlib may write a cache under the limit.
    import matplotlib.font_manager  # noqa: F401

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    duckdb.sql(LOGS).write_csv(str(tmp_path / "logs.csv"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]))  # no room for a figure
    try:
        with pytest.raises(SystemExit, match=r"^error: .*File too large.*$"):
            train(*DECLARED, "domain.path=logs.csv", "hydra.run.dir=run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "run" / "result.json").exists()


@posix
def test_sigterm_leaves_no_copy_of_the_data(tmp_path, repository):
    duckdb.sql(LOGS).write_parquet(str(tmp_path / "logs.parquet"))
    (tmp_path / "slow_task.py").write_text(
        "import time, pacrl_torch\n"
        "def run(config, directory):\n"
        "    data = pacrl_torch.stream('logs.parquet')\n"
        "    print(len(data), flush=True)\n"
        "    time.sleep(60)\n"
    )
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, repository / "scripts" / "train.py"]
    command += write_option(tmp_path, "slow", "slow_task.run")
    variables = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"200\n"
        assert list(scratch.rglob("*.safetensors"))
        run.terminate()
    assert run.returncode == 128 + signal.SIGTERM
    assert not list(scratch.glob("pacrl-*"))


def test_a_python_that_hydra_cannot_run_on_is_named(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"3\.11 to 3\.13"):
        patch.setattr(sys, "version_info", (3, 14, 0))
        train()


def test_a_saved_prior_does_not_certify_the_logs_that_made_it(train, capsys):
    duckdb.sql(LOGS.replace("i % 2 AS reward", "hash(i) % 99 / 99 AS reward")).to_csv("a.csv")
    train(*DECLARED, "domain.path=a.csv", "hydra.run.dir=first")
    assert "same data" not in capsys.readouterr().out
    train(*DECLARED, "domain.path=a.csv", "prior=file", "prior.path=first/posterior.safetensors")
    assert "same data" in " ".join(capsys.readouterr().out.split())


def test_a_policy_in_the_current_folder_is_found(train, tmp_path, monkeypatch, capsys):
    (tmp_path / "nearby_policy.py").write_text("def act(observation):\n    return 1\n")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    domain = ["domain=gym", "domain.id=FrozenLake-v1", "domain.gamma=0.9", "domain.episodes=20"]
    train("hydra.run.dir=run", *domain, "domain.policy=nearby_policy:act")
    assert "FrozenLake-v1 under nearby_policy:act" in capsys.readouterr().out
