"""A cluster's size may follow a trait or the first states, but not its episodes' outcomes."""

import numpy as np
import pandas as pd
import pytest

import pacrl_torch as pacrl
from pacrl_torch.certificates.independence import sized_by_outcome
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.data.survey import take_survey

pytestmark = pytest.mark.filterwarnings("error")
VISITS = np.arange(12)


def visits(rewards, stops, states=0, ids="cluster_ids"):
    """One-step episodes from (patients, visits) arrays, up to each patient's first stop."""
    rewards, stops, states = np.broadcast_arrays(rewards, stops, states)
    kept = stops.cumsum(1) - stops == 0
    return pacrl.Transitions(
        observations=states[kept],
        next_observations=states[kept],
        rewards=rewards[kept],
        terminations=np.ones(kept.sum(), bool),
        episode_ids=np.arange(kept.sum()),
        **{ids: kept.nonzero()[0]},
    )


def coins(rng, chance, patients=1000):
    return rng.random((patients, len(VISITS))) < chance


def walk(rng):
    return rng.normal(0.3, 1, (1000, len(VISITS))).cumsum(1)


def trait(rng):
    return rng.random((1000, 1))


VALID = {
    "sizes by chance": lambda r: visits(coins(r, 0.5), coins(r, 0.3)),
    "a trait": lambda r: visits(coins(r, t := trait(r)), coins(r, t)),
    "a trait and a counter": lambda r: visits(coins(r, t := trait(r)), coins(r, t), VISITS),
    "a hidden trend": lambda r: visits(coins(r, VISITS / 12), coins(r, 0.3)),
    "a stop at a first state": lambda r: visits(coins(r, 0.1 + 0.8 * (s := coins(r, 0.3))), s, s),
    "a stop at a level": lambda r: visits(np.tanh(s := walk(r)), s > 1, s),
    "a trait and a visible trend": lambda r: visits(
        coins(r, (t := trait(r)) * (VISITS + 3) / 15), coins(r, t / 2), VISITS
    ),
}
BIASED = {
    "until a success": lambda r: visits(won := coins(r, 0.5, 60), won),
    "groups": lambda r: visits(won := coins(r, 0.5), won, ids="group_ids"),
    "a rare death": lambda r: visits(died := coins(r, 0.02), died),
    "one more try": lambda r: visits(won := coins(r, 0.5), won | (VISITS == 1)),
    "counted tries": lambda r: visits(won := coins(r, 0.5), won, VISITS),
    "a second line": lambda r: visits(won := coins(r, 0.5), won | (VISITS == 1), VISITS),
    "two in a row": lambda r: visits(w := coins(r, 0.5), w & np.roll(w, 1, 1) & (VISITS > 0)),
    "a tendency": lambda r: visits(won := coins(r, 0.5), coins(r, 0.2 + 0.3 * won), walk(r)),
    "a trait too": lambda r: visits(won := coins(r, trait(r)), won),
}


def reasons(make, trials):
    logs = (make(np.random.default_rng(seed)) for seed in range(trials))
    return [sized_by_outcome(take_survey([find_episodes(data)])) for data in logs]


@pytest.mark.parametrize("name", VALID)
def test_sizes_that_ignore_outcomes_pass(name):
    assert not any(reasons(VALID[name], 5))


@pytest.mark.parametrize("name", BIASED)
def test_sizes_that_follow_outcomes_are_caught(name):
    assert all(reasons(BIASED[name], 3))


@pytest.mark.parametrize("read", [pacrl.load, lambda path: pacrl.stream(path, batch_rows=200)])
def test_patients_who_leave_when_cured_get_no_certificate(read, tmp_path):
    """The ids are text, and the patients take turns."""
    cured = coins(np.random.default_rng(0), 0.5, 400).T
    kept = cured.cumsum(0) - cured == 0
    rows = {"patient": kept.nonzero()[1], "episode": np.arange(kept.sum())}
    frame = "id" + pd.DataFrame(rows).astype(str)
    frame = frame.assign(state=0, next_state=0, reward=1.0 * cured[kept], terminated=True)
    path, found = tmp_path / "visits.parquet", []
    for part in (frame, frame.drop_duplicates("patient")):
        part.to_parquet(path)
        found.append(pacrl.evaluate(read(path), gamma=1, return_range=(0, 1)).certificate)
    assert found[0].policy_value is None
    assert "only the first episode" in found[0].reason
    assert found[1].policy_value[0] < 0.5 < found[1].policy_value[1]
