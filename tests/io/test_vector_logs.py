"""Logs of environments that take turns: blocks, joined episodes, and ids that start again."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

import pacrl_torch as pacrl
from pacrl_torch.data.episodes import find_episodes

COLUMNS = ["env", "episode", "obs", "reward", "next_obs", "terminated", "truncated"]
LIMIT = 6


def vector_log(seed, *, steps=150, envs=4, resets=False, shared_ids=True):
    """Episodes start in state 0, jump among four states, and end by chance or at `LIMIT`."""
    random, rows = np.random.default_rng(seed), []
    for env in range(envs):
        episode = state = age = ended = 0
        for step in range(steps):
            name = episode * envs + env if shared_ids else episode
            if ended and resets:
                rows.append((step, env, name, state, 0.0, 0, False, False))
                state = ended = 0
                continue
            state, after, age = 0 if ended else state, int(random.integers(4)), age + 1
            flags = (random.random() < 0.1, age == LIMIT)
            rows.append((step, env, name, state, float(state == 1), after, *flags))
            state, ended = after, any(flags)
            episode, age = episode + ended, 0 if ended else age
    return pd.DataFrame([row[1:] for row in sorted(rows)], columns=COLUMNS)


def write_shards(folder, **options):
    shards = [vector_log(seed, **options) for seed in range(3)]
    for number, shard in enumerate(shards):
        shard.to_parquet(folder / f"{number}.parquet")
    return shards


def streamed(path, **options):
    return pacrl.Transitions.concatenate(list(pacrl.stream(path, batch_rows=700, **options)))


def lengths(data):
    return sorted(find_episodes(data).lengths.tolist())


def true_lengths(shards, *, resets=False):
    sizes = pd.concat([shard.groupby(["env", "episode"]).size() for shard in shards])
    if resets:
        sizes -= sizes.index.get_level_values("episode") >= 4
    return sorted(sizes[sizes > 0])


both = pytest.mark.parametrize("read", [pacrl.load, streamed])


@both
@pytest.mark.parametrize("resets", [None, "next_step"])
def test_blocks_are_taken_within_each_run(tmp_path, read, resets):
    shards = write_shards(tmp_path, resets=bool(resets))
    data = read(tmp_path, episodes="blocks", resets=resets)
    assert lengths(data) == true_lengths(shards, resets=bool(resets))


@both
@pytest.mark.parametrize(
    ("rule", "columns"), [("blocks", {"runs": None}), ("rows", {"episode_ids": None})]
)
def test_a_rule_that_the_chain_refutes_is_refused(tmp_path, read, rule, columns):
    write_shards(tmp_path)
    with pytest.raises(ValueError, match="starts at its next observation") as refusal:
        read(tmp_path, episodes=rule, columns=columns)
    assert f"pass episodes={rule!r}" not in str(refusal.value)


def test_rows_that_chain_only_by_chance_are_not_refused():
    states = np.random.default_rng(0).random((2, 2000)) < 0.01
    log = {"obs": states[0], "next_obs": states[1], "reward": [0] * 2000, "terminal": [0] * 2000}
    assert pacrl.load(log, episodes="rows").report.episodes == 2000


@both
@pytest.mark.parametrize(
    ("shared_ids", "wanted"),
    [(True, ["source_file", "episode"]), (False, ["source_file", "env", "episode"])],
)
@pytest.mark.parametrize(
    "options", [{}, {"columns": {"episode_ids": ["env", "episode"]}}, {"episodes": "ids"}]
)
def test_the_advice_for_repeated_ids_works(tmp_path, read, shared_ids, wanted, options):
    shards = write_shards(tmp_path, shared_ids=shared_ids, steps=40)
    with pytest.raises(ValueError, match="source_file") as refusal:
        read(tmp_path, **options)
    (advice,) = map(ast.literal_eval, re.findall(r"columns=(\{.*?\})", str(refusal.value)))
    assert "columns" in options or advice == {"episode_ids": wanted}
    assert lengths(read(tmp_path, columns=advice)) == true_lengths(shards)


def test_shards_of_one_run_are_not_told_apart(tmp_path):
    log = vector_log(0, shared_ids=False)
    log[:301].to_parquet(tmp_path / "0.parquet")
    log[301:].to_parquet(tmp_path / "1.parquet")
    with pytest.raises(ValueError, match=r"'episode_ids': \['env', 'episode'\]"):
        pacrl.load(tmp_path)


def test_an_option_that_was_passed_is_not_advised(tmp_path):
    write_shards(tmp_path, resets=True, steps=40)
    with pytest.raises(ValueError, match=r"yet more rows.*'source_file'") as refusal:
        pacrl.load(tmp_path, resets="next_step", columns={"episode_ids": "episode"})
    assert "next_step" not in str(refusal.value).replace(str(tmp_path), "")


def test_nothing_is_joined_across_runs():
    log = {"env": [0, 1, 2] * 2, "obs": [0] * 3 + [1] * 3, "next_obs": [1] * 3 + [0] * 3}
    data = pacrl.load(log | {"reward": [0] * 6, "terminal": [0] * 6})
    assert (data.report.episodes, lengths(data), lengths(data[2:])) == (3, [2] * 3, [2] * 2)
    assert lengths(data.to("cpu")) == [2] * 3


def test_a_limit_ends_an_episode_and_the_report_tells_of_joins():
    log = vector_log(0, steps=500)
    bare, truth = log.drop(columns="episode"), true_lengths([log])
    assert lengths(pacrl.load(bare, time_limit=LIMIT)) == truth
    data = pacrl.load(bare)
    joined = len(truth) - data.report.episodes
    assert joined > 10
    assert f"{joined} truncated episodes are joined" in str(data.report)
    declared = {"gamma": 1, "reward_range": (0, 1), "finite_horizon": LIMIT}
    certificate = pacrl.evaluate(data, **declared).certificate
    low, high = certificate.policy_value
    assert certificate.units == len(truth)
    assert low < sum(0.9**step / 4 for step in range(1, LIMIT)) < high


def chunks(size, count):
    states = np.arange(size * count + 1.0)
    ends, zeros = states[1:] % size == 0, 0 * states[1:]
    return pacrl.Transitions(
        observations=states[:-1], next_observations=states[1:], rewards=zeros + 1, truncations=ends
    )


@pytest.mark.parametrize(
    "declared", [{"gamma": 1, "finite_horizon": 4}, {"gamma": 1, "return_range": (0, 4)}]
)
def test_a_refusal_that_stems_from_a_join_says_so(declared):
    with pytest.raises(ValueError, match=r"were joined.*episode_ids.*time_limit"):
        pacrl.evaluate(chunks(3, 2), **declared)


def test_chunks_as_long_as_the_horizon_get_no_certificate():
    result = pacrl.evaluate(chunks(4, 60), gamma=1, reward_range=(0, 1), finite_horizon=4)
    assert "chunks" in result.certificate.reason


@both
@pytest.mark.parametrize(("state", "steps"), [([0, 0], 3), ([0, 7], 2)])
def test_a_shard_begins_with_a_reset_only_if_it_goes_on_from_the_end(tmp_path, read, state, steps):
    rows = [(0, [0, 0], [0, 7], True), (1, state, [0, 0], False), (1, [0, 0], [0, 7], True)]
    log = pd.DataFrame(rows, columns=["episode", "obs", "next_obs", "terminated"]).assign(r=0)
    log[:1].to_parquet(tmp_path / "0.parquet")
    log[1:].to_parquet(tmp_path / "1.parquet")
    assert len(read(tmp_path, resets="next_step")) == steps
