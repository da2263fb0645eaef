"""Streams give what `load` gives, in whole units, in one process or two."""

import json
import os
import subprocess
import sys

import duckdb
import pandas as pd
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.data.transitions import FIELDS

# 400 groups of 2 episodes of 5 steps. The state named "rare" occurs in one episode only.
ROWS = """
SELECT i // 10 AS group_id, i // 5 AS episode, i % 5 AS step,
       CASE WHEN i = 2 THEN 'rare' WHEN i % 5 = 0 THEN 's' || hash(i // 10) % 4
            ELSE 's' || hash(i) % 4 END AS state,
       (hash(i, 1) % 100) / 100 AS reward, i % 5 = 4 AS terminated, false AS truncated
FROM range(4000) t(i)
"""


def write_shards(folder, query=ROWS):
    """Three shards, with each episode's rows strewn over all of them."""
    folder.mkdir(exist_ok=True)
    rows = duckdb.sql(query).project("*, hash(episode, step) AS mix").order("mix")
    for shard in range(3):
        part = rows.filter(f"mix % 3 = {shard}").project("* EXCLUDE mix")
        part.write_parquet(str(folder / f"{shard}.parquet"))
    return folder


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def test_batches_are_whole_units_and_add_up_to_the_file(shards):
    stream, whole = pacrl.stream(shards, batch_rows=1000), pacrl.load(shards)
    batches = list(stream)
    groups = torch.cat([batch.group_ids.unique() for batch in batches])
    assert len(batches) == 4
    assert sorted(groups.tolist()) == list(range(400))
    joined = find_episodes(pacrl.Transitions.concatenate(batches)).data
    for name in set(FIELDS) - {"actions", "action_probabilities", "cluster_ids"}:
        assert torch.equal(getattr(joined, name), getattr(find_episodes(whole).data, name))
    assert (stream.vocabulary, stream.report) == (whole.vocabulary, whole.report)
    assert [batch.rewards.tolist() for batch in stream] == [b.rewards.tolist() for b in batches]


def test_batches_that_are_dealt_in_several_rounds_hold_the_same_rows(shards, monkeypatch):
    once = [batch.file_rows.tolist() for batch in pacrl.stream(shards, batch_rows=600)]
    monkeypatch.setattr("pacrl_torch.io.batches.MAX_PILES", 2)
    assert [batch.file_rows.tolist() for batch in pacrl.stream(shards, batch_rows=600)] == once
    assert sorted(row for rows in once for row in rows) == list(range(1, 4001))


def test_shards_may_store_one_column_in_different_types(tmp_path):
    first = {"episode": [7, 8], "obs": [1, 2], "reward": [0, 1], "terminal": [False, True]}
    second = {"episode": ["7", "x"], "obs": [2.5, 3.5], "reward": [2, 3], "terminal": [1, 1]}
    for number, columns in enumerate((first, second)):
        pd.DataFrame(columns).to_parquet(tmp_path / f"{number}.parquet")
    for batches in ([pacrl.load(tmp_path)], list(pacrl.stream(tmp_path, batch_rows=2))):
        data = pacrl.Transitions.concatenate(batches)
        assert data.next_observations[data.rewards.argsort()].tolist() == [2.5, 2, 2.5, 3.5]


def test_binned_states_have_one_coding_in_all_batches(tmp_path):
    frame = pd.DataFrame(
        {"ep": range(6), "obs": pd.interval_range(0, 6), "r": range(6), "terminal": 1}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    data = pacrl.Transitions.concatenate(list(pacrl.stream(tmp_path, batch_rows=2)))
    assert sorted(data.observations.tolist()) == list(range(6))


def test_text_ids_get_the_numbers_that_load_gives(tmp_path):
    query = f"SELECT * EXCLUDE group_id REPLACE ('p' || episode AS episode) FROM ({ROWS})"
    folder = write_shards(tmp_path, query)
    ids = torch.cat([batch.episode_ids for batch in pacrl.stream(folder, batch_rows=2000)])
    assert sorted(ids.tolist()) == sorted(pacrl.load(folder).episode_ids.tolist())


def test_faults_are_found_on_opening_and_leave_nothing_behind(tmp_path):
    scratch = tmp_path / "it's [scratch]"
    scratch.mkdir()
    broken = f"SELECT * REPLACE (if(episode = 9, 'nan'::DOUBLE, reward) AS reward) FROM ({ROWS})"
    folder = write_shards(tmp_path / "nan", broken)
    with pytest.raises(ValueError, match=r"Row \d+ of 'reward' holds nan"):
        pacrl.stream(folder, batch_rows=1000, scratch=scratch)
    assert not list(scratch.iterdir())
    with pytest.raises(ValueError, match="episode ids"):
        pacrl.stream(folder, columns={"episode_ids": None})
    with pytest.raises(ValueError, match="two groups"):
        pacrl.stream(folder, columns={"group_ids": "step"}, batch_rows=1000)


def test_an_interrupted_stream_leaves_nothing_behind(shards, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("pacrl_torch.io.streaming.save", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:  # which keeps the stream alive
        pacrl.stream(shards, scratch=tmp_path)
    assert caught.traceback
    assert not list(tmp_path.iterdir())


def figures(result):
    certificate = result.certificate
    values = result.value(["s0", "s1", "s2", "s3"]).tolist()
    return [result.estimate, certificate.value_error, *certificate.policy_value, *values]


WORKER = """
import json, os, sys
import pacrl_torch as pacrl

data = pacrl.stream(sys.argv[1], batch_rows=1000)

def die(terms):
    if data.rank == 1 and terms.get("fold") == 1:
        os._exit(0)  # a clean exit, so that the survivor must notice by itself

for on_step in (None, die):
    result = pacrl.evaluate(data, gamma=0.9, reward_range=(0, 1), on_step=on_step)
    c, values = result.certificate, result.value(["s0", "s1", "s2", "s3"]).tolist()
    line = json.dumps([result.estimate, c.value_error, *c.policy_value, *values])
    os.write(1, f"{line}\\n".encode())
"""


@pytest.fixture(scope="module")
def torchrun(shards, tmp_path_factory):
    """Two processes evaluate twice. The second time, one of them dies halfway."""
    folder = tmp_path_factory.mktemp("torchrun")
    (folder / "worker.py").write_text(WORKER)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": interface, "TMPDIR": str(folder)}
    command = [*launcher, *loopback, folder / "worker.py", shards]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)


def test_memory_one_process_and_two_give_one_result(shards, torchrun):
    options = {"gamma": 0.9, "reward_range": (0, 1)}
    alone = figures(pacrl.evaluate(pacrl.stream(shards, batch_rows=1500), **options))
    assert alone == pytest.approx(figures(pacrl.evaluate(pacrl.load(shards), **options)), rel=1e-6)
    shared = list(map(json.loads, torchrun.stdout.splitlines()[:2]))
    assert shared == [pytest.approx(alone, rel=1e-6)] * 2, torchrun.stderr


def test_a_worker_that_dies_leaves_an_error_and_no_certificate(torchrun):
    assert torchrun.returncode != 0
    assert "peer" in torchrun.stderr
    assert len(torchrun.stdout.splitlines()) == 2  # those of the first evaluation
