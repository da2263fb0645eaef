"""Ways in which real callers differ from tidy ones: float widths, modules, and untidy files."""

import duckdb
import numpy as np
import pytest
import torch

import pacrl_torch as pacrl

OPTIONS = {"gamma": 0.9, "return_range": (0, 1)}


def bandit(dtype):
    states = np.tile([[0.1], [0.2]], (200, 1)).astype(dtype)
    return pacrl.Transitions(
        observations=states,
        next_observations=states,
        rewards=states > 0.15,
        terminations=np.ones(400),
    )


def table(tmp_path, header, rows, name="logs.csv"):
    (tmp_path / name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return tmp_path / name


@pytest.mark.parametrize("fitted", ["f4", "f8"])
@pytest.mark.parametrize("asked", ["f4", "f8"])
@pytest.mark.parametrize(
    "features", [None, lambda states: torch.cos(states.float() @ torch.tensor([[0.0, 9.0]]))]
)
def test_values_do_not_depend_on_the_float_width(fitted, asked, features):
    result = pacrl.evaluate(bandit(fitted), features, **OPTIONS)
    assert result.value(np.array([[0.1], [0.2]], asked)).tolist() == pytest.approx([0, 1], abs=0.01)


def test_a_function_that_cannot_take_the_observations_is_told_their_shape():
    with pytest.raises(ValueError, match=r"observations of shape \(256, 1\)"):
        pacrl.evaluate(bandit("f4"), lambda states: states[:, 3], **OPTIONS)


def test_a_reloaded_network_runs_in_evaluation_mode(tmp_path):
    network = torch.nn.Sequential(
        torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
    )
    data = bandit("f4")
    result = pacrl.evaluate(data, network, **OPTIONS)
    result.save(tmp_path / "result")
    loaded = pacrl.load_result(tmp_path / "result", network)
    assert torch.equal(loaded.value(data.observations), result.value(data.observations))
    assert not network[1].running_mean.any()


def test_undefined_requests_are_refused():
    with pytest.raises(ValueError, match="seed is None"):
        pacrl.evaluate(bandit("f4"), seed=None, **OPTIONS)
    with pytest.raises(ValueError, match="seed is None"):
        pacrl.hold_out(bandit("f4"), seed=None)
    endless = pacrl.Transitions(observations=[0, 0], next_observations=[0, 0], rewards=[1, 1])
    with pytest.raises(ValueError, match="undefined"):
        pacrl.evaluate(endless, gamma=1)


def test_episode_numbers_that_restart_in_each_run_are_not_merged(tmp_path):
    rows = [(run, episode, s, s) for run in range(3) for episode in range(4) for s in (0, 1)]
    path = table(tmp_path, "run,episode,state,reward", rows)
    with pytest.raises(ValueError, match=r"\['run', 'episode'\]"):
        pacrl.load(path, ends="terminated")
    data = pacrl.load(path, ends="terminated", columns={"episode_ids": ["run", "episode"]})
    assert data.report.episodes == 12


def test_rows_listed_newest_first_are_not_read_backwards(tmp_path):
    rows = [(episode, f"2024-01-0{day}", day, day // 3) for episode in (0, 1) for day in (3, 2, 1)]
    path = table(tmp_path, "episode,date,state,reward", rows)
    with pytest.raises(ValueError, match="not in the order of 'date'"):
        pacrl.load(path, ends="terminated")
    data = pacrl.load(path, ends="terminated", columns={"times": "date"})
    assert data.rewards.tolist() == [0, 0, 1] * 2


def test_a_second_state_after_the_reward_is_not_taken_for_a_coordinate(tmp_path):
    path = table(tmp_path, "s1,a,r,s2,terminated", [(3, 0, 1, 4, 1), (7, 1, 0, 8, 1)])
    with pytest.raises(ValueError, match="If it is the next state"):
        pacrl.load(path)


def test_printed_scalars_are_numbers(tmp_path):
    rows = [("tensor(0.5000)", "np.float32(1.0)", 1), ("tensor(0.2500)", "np.float32(0.0)", 1)]
    data = pacrl.load(table(tmp_path, "state,reward,terminated", rows))
    assert data.observations.flatten().tolist() == [0.5, 0.25]
    assert data.rewards.tolist() == [1, 0]


def test_a_reward_out_of_range_is_named_by_its_row_in_the_file(tmp_path):
    rows = [(0, 0, 0, 0), (1, 0, 7, 0), (0, 1, 0, 1), (1, 1, 0, 1)]
    data = pacrl.load(table(tmp_path, "episode,state,reward,terminated", rows))
    with pytest.raises(ValueError, match="reward 7 in row 2 "):
        pacrl.evaluate(data, gamma=0.9, reward_range=(0, 1))


def test_a_result_is_not_certified_on_other_codes(tmp_path):
    header, good, poor = "state,reward,terminated", ("good", 1, 1), ("poor", 0, 1)
    result = pacrl.evaluate(pacrl.load(table(tmp_path, header, [good, poor])), **OPTIONS)
    with pytest.raises(ValueError, match="code their text states differently"):
        pacrl.certify(result.value, pacrl.load(table(tmp_path, header, [poor], "b.csv")), **OPTIONS)


def test_the_pick_from_a_generator_of_checkpoints_is_the_picked_checkpoint():
    def checkpoints(network):
        for slope in (10.0, 0.0):
            torch.nn.init.constant_(network.weight, slope)
            torch.nn.init.constant_(network.bias, -1)
            yield network

    choice = pacrl.select(checkpoints(torch.nn.Linear(1, 1)), bandit("f4"), gamma=0.9)
    assert (choice.index, choice.candidate.weight.item()) == (0, 10)


def test_fitted_q_iteration_converges_at_a_high_discount():
    zeros = np.zeros(1000, int)
    data = pacrl.Transitions(
        observations=zeros, next_observations=zeros, actions=zeros, rewards=zeros + 1
    )
    values = pacrl.fitted_q_iteration(data, pacrl.OneHot(1), gamma=0.99)(torch.zeros(1))
    assert values.item() == pytest.approx(100, rel=0.01)


def test_a_stream_checks_runs_and_names_rows_as_load_does(tmp_path):
    rows = [(run, episode, s, s) for run in range(3) for episode in range(4) for s in (0, 1)]
    path = str(tmp_path / "logs.parquet")
    duckdb.read_csv(str(table(tmp_path, "run,episode,state,reward", rows))).write_parquet(path)
    with pytest.raises(ValueError, match="numbers start again"):
        pacrl.stream(path, ends="terminated")
    data = pacrl.stream(path, ends="terminated", columns={"episode_ids": ["run", "episode"]})
    with pytest.raises(ValueError, match=r"reward 1 in row \d*[02468] "):
        pacrl.evaluate(data, gamma=0.9, reward_range=(0, 0.5))
