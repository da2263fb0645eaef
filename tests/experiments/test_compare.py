"""``task=compare``, its three ways to name a policy, and its table of runs."""

import csv
import json
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pacrl_torch as pacrl
from pacrl_torch.domains.logs import LogFiles
from pacrl_torch.domains.worlds import random_mdp
from pacrl_torch.experiments import gather
from pacrl_torch.experiments.cli import main
from pacrl_torch.experiments.comparison.policies import read_policy

FILES = LogFiles(path="logs.csv", gamma=1.0, episodes="rows")
# Treating pays the sick and waiting the well, so the rule earns 1 where the logger earns a half.
RULE = "def act(states):\n    return states.long()\n"  # sick and treat are 0, well and wait 1


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    rows = [["state", "action", "reward", "pscore", "shadow", "new_wait", "new_treat", "coin"]]
    for state, action in np.random.default_rng(0).integers(2, size=(400, 2)):
        names = [("sick", "well")[state], ("treat", "wait")[action]]
        best = ("treat", "wait")[state]
        rows.append([*names, int(state == action), 0.5, best, state, 1 - state, names[1]])
    with (tmp_path / "logs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def train(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["train", "task=compare", "hydra.run.dir=run", *arguments])
    main()


def test_every_form_of_a_policy_gives_the_gain_of_compare(tmp_path, monkeypatch, capsys):
    (tmp_path / "our_rule.py").write_text(RULE)
    (tmp_path / "table.csv").write_text("state,action\nwell,wait\nhome,wait\nsick,treat\n")
    domain = ["domain=logs", "domain.path=logs.csv", "domain.episodes=rows", "domain.gamma=1"]
    policies = "task.policy={rule: our_rule:act, table: table.csv, columns: new_*}"
    train(monkeypatch, *domain, "domain.return_range=[0,1]", policies)
    assert "rule is certainly better than the logging policy" in capsys.readouterr().out

    verdicts = json.loads((tmp_path / "run/result.json").read_text(encoding="utf-8"))["verdicts"]
    same = dict.fromkeys(verdicts, lambda states: states.long())
    expected = pacrl.compare(FILES.load(), same, gamma=1, return_range=(0, 1))["rule"]
    for verdict in verdicts.values():
        assert verdict["gain"] == pytest.approx(expected.gain)
        assert verdict["certified"] == pytest.approx(expected.certified)
    assert expected.certified[0] < 0.5 < expected.certified[1]

    events = EventAccumulator("run").Reload()
    assert set(events.Tags()["images"]) == {"gains", "estimators", "coverage"}
    assert events.Scalars("table/certified_low")[0].value == pytest.approx(expected.certified[0])
    gather.main(["run"])
    table = capsys.readouterr().out
    assert table.count("{:.4g} to {:.4g}".format(*expected.interval)) == 3
    assert table.count("{:.4g} to {:.4g}".format(*expected.certified)) == 3


def test_a_finite_simulator_gives_the_true_gain_over_a_named_baseline(tmp_path, monkeypatch):
    domain = ["domain=random_mdp", "domain.size=5", "domain.sample.trajectories=200"]
    train(monkeypatch, *domain, "task.policy=[optimal,uniform]", "task.baseline=uniform")
    (row,) = gather.gather([tmp_path / "run"])
    process = random_mdp(5)
    best = process.optimal_q_values().max(1)
    assert row["true_gain"] == pytest.approx(process.first @ (best - process.values))
    assert row["certified"][0] < row["true_gain"] < row["certified"][1]


@pytest.mark.parametrize(
    ("spec", "table", "choices"),
    [
        ("shadow", "", [0, 1]),
        (["new_wait", "new_treat"], "", [[1, 0], [0, 1]]),
        ("t.csv", "p_wait,p_treat,state\n0.25,0.75,sick\n1,0,well\n", [[0.75, 0.25], [0, 1]]),
    ],
)
def test_names_decide_which_column_is_which(tmp_path, spec, table, choices):
    (tmp_path / "t.csv").write_text(table)
    assert read_policy(spec, FILES, FILES.load())(torch.tensor([0, 1])).tolist() == choices


def test_columns_follow_their_rows_when_steps_are_sorted(tmp_path):
    rows = "0,1,0.7,0.2,1,-0.5,1\n0,0,0.3,0.1,0,0.5,0\n"
    (tmp_path / "dose.csv").write_text(f"episode,step,state,action,reward,new,terminated\n{rows}")
    files = LogFiles(path="dose.csv", gamma=1.0)
    data = files.load()
    assert read_policy("new", files, data)(data.observations).tolist() == [[0.5], [-0.5]]


@pytest.mark.parametrize(
    ("spec", "table", "message"),
    [
        ("no_such_module:act", "", "importable"),
        ("missing", "", "no column 'missing'"),
        ("pscore", "", "logging policy's probability"),
        ("coin", "", "one state different choices"),
        ("t.csv", "state,action\nsick,treat\n", "reach the state 'well'"),
        ("t.csv", "state,action\nsick,cut\nwell,wait\n", "'cut' is not a known name"),
        ("t.csv", "state,treat,wait\nsick,1,0\nwell,1,1\n", "In row 2"),
        ("t.csv", "state,x,y\nsick,1,0\nwell,0,1\n", "each of the actions treat, wait"),
    ],
)
def test_a_faulty_policy_is_refused_with_its_cause(tmp_path, spec, table, message):
    (tmp_path / "t.csv").write_text(table)
    with pytest.raises(ValueError, match=message):
        read_policy(spec, FILES, FILES.load())
