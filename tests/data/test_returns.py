"""Returns from first states, and the check of their range, against sums taken step by step."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl
from pacrl_torch.bellman.windows import check_returns
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.data.ranges import ReturnRange

quick = settings(derandomize=True, max_examples=100, deadline=None)
REWARDS = st.lists(st.sampled_from([-0.5, 0.0, 0.25, 0.5, 1.0]), min_size=1, max_size=4)
LOGS = st.lists(st.tuples(REWARDS, st.booleans()), min_size=1, max_size=3)
GAMMAS = st.sampled_from([0.0, 0.5, 1.0])


def episodes_of(log):
    rows = [
        (number, reward, ended and step == len(rewards) - 1)
        for number, (rewards, ended) in enumerate(log)
        for step, reward in enumerate(rewards)
    ]
    ids, rewards, ends = map(np.array, zip(*rows, strict=True))
    fields = {"rewards": rewards, "terminations": ends, "episode_ids": ids}
    return find_episodes(pacrl.Transitions(observations=ids, next_observations=ids, **fields))


def summed(rewards, ended, gamma):
    return sum(gamma**t * r for t, r in enumerate(rewards)), gamma ** len(rewards) * (not ended)


@quick
@given(LOGS, GAMMAS, st.sampled_from([None, 1, 2, 9]))
def test_returns_and_discounts_of_first_windows(log, gamma, horizon):
    wanted = [summed(r[:horizon], ended and r[:horizon] == r, gamma) for r, ended in log]
    np.testing.assert_allclose(np.stack(episodes_of(log).returns(gamma, horizon), 1), wanted)


@quick
@given(LOGS, GAMMAS, st.sampled_from([(0, 1), (-1, 2), (0.5, 1), (-1, 0)]))
def test_a_range_is_refused_only_if_some_return_must_leave_it(log, gamma, ends):
    low, high = ends
    tails = [summed(r[step:], ended, gamma) for r, ended in log for step in range(len(r))]
    if any(seen + rest * low > high or seen + rest * high < low for seen, rest in tails):
        with pytest.raises(ValueError, match="outside return_range"):
            check_returns(episodes_of(log), ReturnRange(low, high), gamma)
    else:
        assert check_returns(episodes_of(log), ReturnRange(low, high), gamma) is None
