"""Misplaced resets are refused and can be repaired, and valid logs pass."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from studies.audit.cases import all_cases

NAMES = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")


def table(rows):
    return dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))


def finite_log(seed):
    """A valid log of a random process. Many have few states, one start, self-loops or no noise."""
    random = np.random.default_rng(seed)
    size, actions = random.choice([1, 2, 3, 5, 10, 30]), random.choice([1, 2])
    spread, loops = random.choice([1e-3, 0.2, 2]), random.choice([0, 0, 0.5, 0.9])
    moves = random.dirichlet(np.full(size, spread), (size, actions))
    moves = ((1 - loops) * moves + loops * np.eye(size)[:, None]).cumsum(-1)
    starts = random.dirichlet(np.full(size, random.choice([1e-3, 0.5, 5])))
    pay = random.random(size) * (random.random(size) < random.choice([0.2, 1]))
    noisy, limit = random.random() < 0.5, random.choice([1, 2, 3, 8, 20])
    ends, stops = (random.random(size) < random.choice([0, 0, 0.3]) for _ in range(2))
    hazard, filler = random.choice([0, 0, 0.1, 0.6]), random.choice(["final", "zero", "reset"])
    rows, ids = [], []
    firsts = random.choice(size, random.choice([10, 40, 200]) + 1, p=starts)
    for episode, state in enumerate(firsts[:-1]):
        for step in range(limit):
            action, draws = random.integers(actions), random.random(3)
            after = min(moves[state, action].searchsorted(draws[0]), size - 1)
            ended = ends[after] or draws[1] < hazard
            cut = not ended and (stops[after] or step == limit - 1)
            if ended:  # what is stored after a termination is never read
                after = {"final": after, "zero": 0, "reset": firsts[episode + 1]}[filler]
            reward = float(draws[2] < pay[state]) if noisy else pay[state]
            rows.append((state, action, reward, after, ended, cut))
            ids.append(episode)
            state = after
            if ended or cut:
                break
    return table(rows) | ({"episode_ids": np.array(ids)} if seed % 2 else {})


def refusal(build, *args, **options):
    try:
        build(*args, **options)
    except ValueError as error:
        return str(error)
    return None


def test_valid_logs_of_finite_processes_pass():
    assert not any(refusal(pacrl.Transitions, **finite_log(seed)) for seed in range(150))


def test_a_chance_gap_in_a_table_of_few_cells_is_no_reset():
    """Here last steps differ from the others by a χ² of 27 on 4 degrees of freedom."""
    assert refusal(all_cases()["target_one_fold"].sample, 13) is None


def gym_log(name, limit, steps, seed=0):
    """Logs of the same episodes: as they were, and as each kind of autoreset stores them."""
    environment = gym.make(name, max_episode_steps=limit)
    environment.action_space.seed(seed)
    state, clean, next_step, same_step = environment.reset(seed=seed)[0], [], [], []
    while len(clean) < steps or not any(clean[-1][4:]):
        action = environment.action_space.sample()
        final, reward, ended, cut, _ = environment.step(action)
        after = environment.reset()[0] if ended or cut else final
        clean.append((state, action, reward, final, ended, cut))
        same_step.append((state, action, reward, after, ended, cut))
        next_step.append(clean[-1])
        if ended or cut:
            next_step.append((final, environment.action_space.sample(), 0, after, False, False))
        state = after
    return table(clean), table(next_step), table(same_step)


TASKS = {"CartPole-v1": 25, "Pendulum-v1": 20, "FrozenLake-v1": 6, "Blackjack-v1": 9}


@pytest.fixture(scope="module", params=TASKS)
def logs(request):
    return gym_log(request.param, TASKS[request.param], 1200)


def assert_same_rows(data, log, rows=slice(None)):
    for name in set(NAMES) - {"next_observations"}:
        np.testing.assert_array_equal(getattr(data, name), log[name][rows])
    going = ~data.terminations
    np.testing.assert_array_equal(
        data.next_observations[going], log["next_observations"][rows][going]
    )


def numbered(log):
    ends = log["terminations"] | log["truncations"]
    return log | {"episode_ids": np.cumsum(ends) - ends}


@pytest.mark.parametrize("form", [dict, numbered])
def test_rows_that_only_reset(logs, form):
    clean, faulty = form(logs[0]), form(logs[1])
    assert_same_rows(pacrl.Transitions(**clean), clean)
    with pytest.raises(ValueError, match=r"only resets.*resets='next_step'"):
        pacrl.Transitions(**faulty)
    assert_same_rows(pacrl.load(faulty, resets="next_step"), clean)
    assert len(pacrl.Transitions(**faulty, resets="as_logged")) == len(faulty["rewards"])


@pytest.mark.filterwarnings("ignore:.*time limit")
@pytest.mark.parametrize("form", [dict, numbered])
def test_a_reset_stored_as_the_next_observation(logs, form):
    clean, faulty = logs[0], form(logs[2])
    cut = clean["truncations"] & ~clean["terminations"]
    if not cut.any():  # after a termination it is harmless
        assert_same_rows(pacrl.Transitions(**faulty), clean)
        return
    with pytest.raises(ValueError, match=r"not the final one.*resets='same_step'"):
        pacrl.Transitions(**faulty)
    shortened = clean | {"truncations": clean["truncations"] | np.r_[cut[1:], False]}
    assert_same_rows(pacrl.load(faulty, resets="same_step"), shortened, ~cut)


@pytest.mark.filterwarnings("ignore:.*(time limit|one row)")
def test_rows_that_only_reset_in_a_log_of_several_environments_without_next_observations():
    lanes = [gym_log("CartPole-v1", 500, 400, seed)[1] for seed in range(3)]
    log = {name: np.stack([lane[name][:400] for lane in lanes], 1) for name in NAMES}
    log = {name: rows.reshape(1200, *rows.shape[2:]) for name, rows in log.items()}
    log["env"] = np.arange(1200) % 3
    del log["next_observations"]
    with pytest.raises(ValueError, match="only resets"):
        pacrl.load(log)
    assert pacrl.load(log, resets="next_step").rewards.unique().tolist() == [1]
    with pytest.raises(ValueError, match="no mere reset"):
        pacrl.load(log, resets="next_step", columns={"runs": None})


def test_a_stream_finds_and_drops_rows_that_only_reset(tmp_path):
    clean, faulty, _ = map(numbered, gym_log("CartPole-v1", 500, 2000))
    arrow = pytest.importorskip("pyarrow")
    rows = arrow.table({name: column.tolist() for name, column in faulty.items()})
    pytest.importorskip("pyarrow.parquet").write_table(rows, tmp_path / "logs.parquet")
    with pytest.raises(ValueError, match="only resets"):
        pacrl.stream(tmp_path, batch_rows=800)
    data = pacrl.Transitions.concatenate(
        list(pacrl.stream(tmp_path, batch_rows=800, resets="next_step"))
    )
    assert_same_rows(data[data.episode_ids.argsort(stable=True)], clean)


@pytest.mark.filterwarnings("ignore:.*(time limit|one row)")
@pytest.mark.parametrize("timeouts", [True, False])
def test_a_termination_flag_that_stays_on_near_a_goal(timeouts):
    """As in AntMaze: a walk runs for 60 steps, and is flagged for as long as it is beyond 1."""
    walks = np.random.default_rng(0).uniform(0.01, 0.07, (60, 60)).cumsum(1)
    flags = walks > 1
    log = {"obs": walks.ravel(), "reward": flags.ravel() * 1.0, "terminals": flags.ravel()}
    log |= {"timeouts": np.arange(3600) % 60 == 59} if timeouts else {}
    with pytest.raises(ValueError, match="stays on"):
        pacrl.load(log)
    data = pacrl.load(log, resets="at_truncation" if timeouts else "after_last_flag")
    assert data.observations.tolist() == walks[flags.cumsum(1) <= 1].tolist()
    assert data.report.terminated == 60


def test_batches_that_are_checked_apart_are_checked_together():
    log = gym_log("CartPole-v1", 500, 300)[1]
    steps = [
        pacrl.Transitions(**{name: torch.tensor(rows[[row]]) for name, rows in log.items()})
        for row in range(300)
    ]
    with pytest.raises(ValueError, match="only resets"):
        pacrl.Transitions.concatenate(steps)


def test_end_flags_that_stand_on_the_next_episodes_first_row():
    clean = gym_log("CartPole-v1", 500, 800)[0]
    log = {"obs": clean["observations"], "reward": clean["rewards"]}
    log["done"] = np.r_[False, clean["terminations"][:-1]]
    with pytest.raises(ValueError, match="first row of the next episode"):
        pacrl.load(log, ends="terminated")
    data = pacrl.load(log, ends="terminated", columns={"episode_starts": "done"})
    np.testing.assert_array_equal(data.terminations, clean["terminations"])


def test_a_fault_is_found_beyond_the_first_episodes_of_many_environments():
    """Each of 2,000 environments runs 4 episodes of 50 steps, with the rows in time order."""
    random = np.random.default_rng(0)
    walks = random.normal(0, 0.01, (5, 50, 2000)).cumsum(1) + random.normal(size=(5, 1, 2000))
    states = walks.ravel()
    ids = np.arange(8000).reshape(4, 1, 2000).repeat(50, 1).ravel()
    fields = {"observations": states[:400_000], "next_observations": states[2000:402_000]}
    with pytest.raises(ValueError, match="not the final one"):
        pacrl.Transitions(**fields, rewards=np.ones(400_000), episode_ids=ids)
