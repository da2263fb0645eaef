import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl
from pacrl_torch.bellman.windows import check_returns, windows
from pacrl_torch.data.episodes import find_episodes
from pacrl_torch.data.ranges import ReturnRange
from pacrl_torch.domains import worlds

EPISODES = st.lists(
    st.tuples(st.lists(st.floats(-1, 1), min_size=1, max_size=9), st.booleans()),
    min_size=1,
    max_size=4,
)


def logged(episodes):
    steps = [step for rewards, _ in episodes for step in range(len(rewards))]
    return pacrl.Transitions(
        observations=steps,
        next_observations=np.add(steps, 1),
        rewards=[reward for rewards, _ in episodes for reward in rewards],
        terminations=[end and t == len(r) - 1 for r, end in episodes for t in range(len(r))],
        episode_ids=[name for name, (rewards, _) in enumerate(episodes) for _ in rewards],
    )


@settings(derandomize=True, max_examples=60, deadline=None)
@given(EPISODES, st.sampled_from([0, 0.5, 1]), st.sampled_from([1, 2, 5, None]))
def test_windows_match_a_plain_loop(episodes, gamma, horizon):
    cut = windows(find_episodes(logged(episodes)), gamma=gamma, horizon=horizon, every_step=True)
    wanted = []
    for rewards, terminated in episodes:
        for start in range(len(rewards)):
            seen = rewards[start:][:horizon]
            stops = terminated and start + len(seen) == len(rewards)
            total = sum(gamma**t * reward for t, reward in enumerate(seen))
            wanted.append(
                [total, 0 if stops else gamma ** len(seen), stops or len(seen) == horizon]
            )
    found = torch.stack([cut.returns, cut.discounts, cut.complete], 1)
    np.testing.assert_allclose(found, wanted, atol=1e-12)


@pytest.mark.parametrize("horizon", [1, 4])
def test_lstd_finds_the_exact_values_of_a_finite_world(horizon):
    world = worlds.chain(6, episodic=True, first="uniform")
    data = world.sample(20_000, 6, seed=0)
    weights = pacrl.lstd(data, pacrl.OneHot(6), gamma=world.gamma, horizon=horizon)
    visited = data.observations.unique()
    np.testing.assert_allclose(weights[visited], world.values[visited], atol=0.03)


def test_moments_add_up_and_give_the_mean_squared_temporal_difference():
    data, features = worlds.ring(5).sample(40, 3, seed=0), pacrl.OneHot(5)
    first, second = (pacrl.td_moments(part, features, gamma=0.9) for part in (data[:7], data[7:]))
    weights = torch.arange(5.0).double()
    errors = (
        data.rewards
        + (0.9 * features(data.next_observations) - features(data.observations)) @ weights
    )
    torch.testing.assert_close((first + second).squared_error(weights), errors.square().mean())


@pytest.mark.parametrize("terminated", [False, True])
def test_returns_outside_the_declared_range_are_refused(terminated):
    episodes = find_episodes(logged([([0.5], True), ([0.0, 1.0, 1.0], terminated)]))
    check_returns(episodes, ReturnRange(0, 2), 1.0)
    with pytest.raises(ValueError, match="from row 1 is at least 2"):
        check_returns(episodes, ReturnRange(0, 1.5), 1.0)
