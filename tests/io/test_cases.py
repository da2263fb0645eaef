"""Small logs in other tools' conventions: each gives its right value, or a remedy that does."""

from pathlib import Path

import numpy as np
import pytest

import pacrl_torch as pacrl
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.domains.logs import LogFiles

FIXTURES = Path(__file__).parent / "fixtures"
BANDIT = {"obs": "segment", "actions": "item", "rewards": "click"}
TERMINATED, SORTED = {"ends": "terminated"}, {"columns": {"times": "timestamp"}}


def value(data):
    """The mean value of the first states at γ = 0.9, in the process that the rows spell out."""
    states = np.r_[data.observations, data.next_observations].reshape(2 * len(data), -1)
    here, there = np.unique(states, axis=0, return_inverse=True)[1].reshape(2, -1)
    size = max(here.max(), there.max()) + 1
    system = np.diag(np.bincount(here, minlength=size).clip(1)).astype(float)
    np.add.at(system, (here, there), -0.9 * ~data.terminations.numpy())
    values = np.linalg.solve(system, np.bincount(here, data.rewards, size))
    episodes = find_episodes(data)
    return values[here[episodes.order[episodes.starts]]].mean()


# The file, the options that it needs anyway, the refusal, its remedy, episodes and value.
CASES = [
    ("reset_rows.csv", {}, "Row 3 only resets", {"resets": "next_step"}, 41, 0.9),
    ("reset_as_next_observation.csv", {}, "of row 3", {"resets": "same_step"}, 40, 9),
    ("repeated_terminals.csv", {}, "stays on in row 3", {"resets": "at_truncation"}, 40, 0.9),
    ("repeated_terminals.csv", {}, "stays on", {"resets": "after_last_flag"}, 40, 0.9),
    ("padded_buffer.hdf5", {}, "Rows 401 to 800", {"drop": ["padding"]}, 200, 0.9),
    ("bandit_rows.csv", {"columns": BANDIT}, "whole episode", {"episodes": "rows"}, 40, 0.25),
    ("shuffled_steps.json", TERMINATED, None, {}, 20, 0.9),
    ("reward_one_row_late.csv", {"late_rewards": True}, None, {}, 40, 0.9),
    ("next_dot_columns.csv", {}, None, {}, 2, 0.95),
]


@pytest.mark.parametrize(("name", "needed", "refusal", "remedy", "episodes", "truth"), CASES)
def test_each_refusal_names_the_option_that_gives_the_right_value(
    name, needed, refusal, remedy, episodes, truth
):
    if refusal:
        with pytest.raises(ValueError, match=refusal) as caught:
            pacrl.load(FIXTURES / name, **needed)
        assert all(f"{key}={given!r}" in str(caught.value) for key, given in remedy.items())
    data = LogFiles(path=str(FIXTURES / name), gamma=0.9, **needed, **remedy).load()
    assert (data.report.episodes, value(data)) == (episodes, pytest.approx(truth))
    assert data.report.rows == len(data) + sum(data.report.left_out.values())


@pytest.mark.parametrize("name", ["newest_first.csv", "day_first_dates.csv"])
def test_rows_that_come_newest_first(name):
    with pytest.raises(ValueError, match=r"not in the order of 'timestamp'.*'times': 'timestamp'"):
        pacrl.load(FIXTURES / name, **TERMINATED)
    data = pacrl.load(FIXTURES / name, **TERMINATED, **SORTED)
    assert data.vocabulary.decode(data.observations) == ["sick", "mild", "well", "sick", "mild"]
    returns = np.bincount([0, 0, 0, 1, 1], data.rewards * 0.9 ** find_episodes(data).steps)
    assert returns.mean() == pytest.approx(0.855)


def test_load_and_evaluate_name_the_same_rows_and_a_remedy_that_works():
    data = pacrl.load(FIXTURES / "no_flags.csv")
    reason = pacrl.evaluate(data, gamma=0.9, reward_range=(0, 1)).certificate.reason
    for text in (str(data.report), reason):
        assert "row 3 does not continue row 2" in text
        assert "episodes='chains'" in text
    path = str(FIXTURES / "no_flags.csv")
    data = LogFiles(path=path, gamma=0.9, episodes="chains", **TERMINATED).load()
    assert (data.report.episodes, value(data)) == (2, pytest.approx(0.9))


@pytest.mark.filterwarnings("ignore:.*(one row|count as truncated)")
def test_missing_rewards_can_be_filled_in_or_end_the_log():
    path = FIXTURES / "missing_reward.csv"
    with pytest.raises(ValueError, match=r"Row 2 of 'reward'.*missing_rewards=0.*='truncate'"):
        pacrl.load(path)
    filled = pacrl.load(path, missing_rewards=0, **TERMINATED)
    assert filled.rewards.tolist() == [5, 0, 3, 1, 0, 4, 2, 2]
    cut = pacrl.load(path, missing_rewards="truncate", **TERMINATED)
    assert (cut.rewards.tolist(), cut.truncations.tolist()) == ([5], [True])
    assert (cut.lost_episodes, cut.last_steps_dropped) == (1, True)


def test_packed_observations_are_never_names():
    with pytest.raises(ValueError, match="unpacked"):
        pacrl.load(FIXTURES / "packed_observations.json")
    packed = {"obs": [f"mpmZmZmZuT8AAAAAAAAAADMzMzMzM9M{row}" for row in range(6)]}
    rest = {"reward": [1] * 6, "terminal": [1] * 6}
    with pytest.raises(ValueError, match=r"packed.*text=\['obs'\]"):
        pacrl.load(packed | rest)
    assert pacrl.load(packed | rest, text=["obs"]).observations.tolist() == list(range(6))


def test_a_log_that_lacks_an_action_keeps_its_codes():
    assert pacrl.load(FIXTURES / "unlogged_action.csv").actions.unique().tolist() == [1, 2]
