"""The logging policy's probabilities, from arrays, files, streams and simulators."""

import math

import duckdb
import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.domains.finite import FiniteMDP

ACTIONS = [0, 1, 1, 0]
TABLE = np.array([[0.25, 0.75], [0.5, 0.5], [0.1, 0.9], [1.0, 0.0]])
CHOSEN = [0.25, 0.5, 0.9, 1.0]


def arrays(**changes):
    states = {"observations": [0, 1, 2, 3], "next_observations": [1, 2, 3, 4]}
    rest = {"rewards": [0.0, 1, 0, 1], "terminations": [1] * 4, "episode_ids": [0, 1, 2, 3]}
    return states | rest | {"actions": ACTIONS} | changes


@pytest.mark.parametrize("given", [CHOSEN, TABLE, np.array(CHOSEN)[:, None]])
def test_they_follow_their_rows(given):
    data = pacrl.Transitions(**arrays(action_probabilities=given))
    other = pacrl.Transitions(**arrays(action_probabilities=CHOSEN))
    joined = pacrl.Transitions.concatenate([data[2:], other[:2].to("cpu")])
    assert joined.logged_probabilities().tolist() == [0.9, 1.0, 0.25, 0.5]


def test_parts_without_them_join_but_serve_no_other_policy():
    data = pacrl.Transitions(**arrays(action_probabilities=CHOSEN))
    joined = pacrl.Transitions.concatenate([data[:2], pacrl.Transitions(**arrays())[2:]])
    with pytest.raises(ValueError, match="all of the parts"):
        joined[:3].logged_probabilities()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([0.5, 0.0, 0.5, 0.5], "is 0 in row 1"),
        ([0.5, 0.5, -0.7, 0.5], "is -0.7 in row 2"),
        ([0.5, 0.5, 0.5, 50], "is 50 in row 3"),
        ([0.5, math.nan, 0.5, 0.5], "NaN or infinite in row 1"),
        (TABLE[:, ::-1], "is 0 in row 3"),
        (TABLE * [[1], [1], [0.5], [1]], "add up to 0.5 in row 2"),
        ([[1.5, -0.5]] * 4, "holds -0.5 in row 0"),
        ([0.5] * 3, "one row for each"),
    ],
)
def test_impossible_ones_are_refused_by_row(given, message):
    with pytest.raises(ValueError, match=message):
        pacrl.Transitions(**arrays(action_probabilities=given))


def test_a_density_may_exceed_one():
    continuous = arrays(actions=[[0.1], [0.2], [0.3], [0.4]])
    data = pacrl.Transitions(**continuous, action_probabilities=[3.0] * 4)
    assert data.logged_probabilities().tolist() == [3.0] * 4
    with pytest.raises(ValueError, match="density"):
        pacrl.Transitions(**continuous, action_probabilities=TABLE)


@pytest.mark.parametrize(
    "columns",
    [
        {"action_prob": CHOSEN},
        {"Propensity": CHOSEN, "prob": [0.3] * 4},
        {"pscore": CHOSEN, "action_logp": np.log(CHOSEN)},
        {"action_logp": np.log(CHOSEN)},
        {"action_probs": TABLE},
        {"prob_1": TABLE[:, 1], "prob_0": TABLE[:, 0]},
        {"actions": [1, 2, 2, 1], "action_prob_1": TABLE[:, 0], "action_prob_2": TABLE[:, 1]},
        {
            "actions": ["wait", "stop", "stop", "wait"],
            "prob_wait": TABLE[:, 0],
            "prob_stop": TABLE[:, 1],
        },
    ],
)
def test_load_knows_the_usual_names(columns):
    assert pacrl.load(arrays(**columns)).logged_probabilities().tolist() == pytest.approx(CHOSEN)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"propensity": [0.5, 0.5, 7, 0.5]}, "is 7 in row 3"),
        ({"propensity": [0.5, math.nan, 0.5, 0.5]}, "Row 2 of 'propensity'"),
        ({"propensity": ["low", "high", "low", "low"]}, "Row 1 of 'propensity'"),
        ({"pscore": [0.5] * 4, "prob_0": TABLE[:, 0], "prob_1": TABLE[:, 1]}, "Say which"),
        ({"actions": ["wait", "stop", "stop", "wait"], "propensity": TABLE}, "actions' names"),
    ],
)
def test_a_column_found_by_name_alone_fails_only_where_it_is_needed(columns, message):
    data = pacrl.load(arrays(**columns))
    assert data.rewards.tolist() == [0, 1, 0, 1]
    assert message in str(data.report)
    with pytest.raises(ValueError, match=message):
        data[:2].logged_probabilities()
    ignored = pacrl.load(arrays(**columns), columns={"action_probabilities": None})
    assert ignored.logged_probabilities() is None


def test_a_mapped_column_fails_at_once():
    with pytest.raises(ValueError, match="is 0 in row 2"):
        pacrl.load(arrays(mu=[1, 0, 1, 1]), columns={"action_probabilities": "mu"})


def test_they_are_sorted_with_their_steps_and_a_final_row_needs_none(tmp_path):
    rows = "0,1,5,1,1,0.75\n0,2,6,,,\n0,0,4,0,0,0.25\n"
    (tmp_path / "logs.csv").write_text(f"episode,step,state,action,reward,action_prob\n{rows}")
    data = pacrl.load(tmp_path / "logs.csv", ends="truncated")
    assert data.action_probabilities.tolist() == [0.25, 0.75]


@pytest.mark.parametrize("first", [0, 1])
def test_a_stream_has_them_in_every_batch_or_in_none(tmp_path, first):
    duckdb.sql(
        "SELECT i AS episode, i AS state, i % 2 AS action, 1 AS reward, true AS terminated,"
        f" i / 40 AS pscore FROM range({first}, 40) rows(i)"
    ).write_parquet(str(tmp_path / "logs.parquet"))
    batches = list(pacrl.stream(tmp_path / "logs.parquet", batch_rows=20))
    assert len(batches) == 2
    for batch in batches:
        if first:
            assert torch.equal(batch.logged_probabilities(), batch.episode_ids.double() / 40)
        else:
            with pytest.raises(ValueError, match="is 0 in row 1"):
                batch.logged_probabilities()


def test_a_simulator_logs_its_own_policy_and_no_other():
    class Stubborn(FiniteMDP):
        def act(self, states, generator):
            return np.ones(len(states), dtype=np.int64)

    task = {"transitions": np.full((4, 2, 4), 0.25), "rewards": [0, 1, 0, 1], "gamma": 0.5}
    data = FiniteMDP(**task, policy=TABLE).sample(20, 3, seed=0)
    assert data.action_probabilities.tolist() == TABLE[data.observations[:, 0]].tolist()
    assert Stubborn(**task, policy=TABLE).sample(20, 3, seed=0).action_probabilities is None
