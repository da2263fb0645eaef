"""`collect` against an environment whose every transition can be checked."""

from contextlib import closing
from copy import deepcopy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import pacrl_torch as pacrl
from pacrl_torch.data.episodes import find_episodes

MODES = list(getattr(gymnasium.vector, "AutoresetMode", [None]))


class Countdown(gymnasium.Env):
    """Counts down from 1..6 and terminates at 0. It keeps one array for good."""

    observation_space = spaces.Dict(left=spaces.Box(0, 9, (1,)), time=spaces.Discrete(9))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.left = np.zeros(1, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left[:], self.time = self.np_random.integers(1, 7), 0
        return {"left": self.left, "time": 0}, {}

    def step(self, action):
        self.left -= 1
        self.time += 1
        ended = self.left[0] == 0
        return {"left": self.left, "time": self.time}, 10.0 + action, ended, self.time == 4, {}


def vector(mode):
    options = {} if mode is None else {"autoreset_mode": mode}
    return gymnasium.vector.SyncVectorEnv([Countdown] * 3, **options)


@pytest.mark.parametrize("max_steps", [None, 2])
@pytest.mark.parametrize("mode", ["single", *MODES])
def test_rows_are_true_transitions_of_whole_episodes(mode, max_steps):
    env = Countdown() if mode == "single" else vector(mode)
    if mode in MODES:  # In Gymnasium 1.1 and 1.2 a later environment overwrites this.
        env.metadata = {"autoreset_mode": MODES[MODES.index(mode) - 1] or "NextStep"}
    data = pacrl.collect(env, episodes=40, max_steps=max_steps)
    episodes = find_episodes(data)
    first = data.observations[episodes.starts]
    assert len(episodes) == 40
    assert (first[:, 1] == 0).all()
    assert torch.equal(episodes.lengths, first[:, 0].long().clamp(max=max_steps or 4))
    assert (data.next_observations - data.observations == torch.tensor([-1, 1])).all()
    assert torch.equal(data.rewards, 10.0 + data.actions.double())
    assert torch.equal(data.terminations, data.next_observations[:, 0] == 0)
    assert (data.terminations | data.truncations).nonzero()[:, 0].equal(episodes.ends)


@pytest.mark.skipif(MODES == [None], reason="Gymnasium 1.0 has one autoreset mode")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_final_observation_that_another_process_overwrites_is_refused():
    def copying():
        return gymnasium.wrappers.TransformObservation(Countdown(), deepcopy, None)

    def collect(make):
        with closing(gymnasium.vector.AsyncVectorEnv([make], autoreset_mode="SameStep")) as env:
            return pacrl.collect(env, episodes=9)

    with pytest.raises(ValueError, match="autoreset_mode='NextStep'"):
        collect(Countdown)
    data = collect(copying)
    assert (data.next_observations - data.observations == torch.tensor([-1, 1])).all()


class Either(gymnasium.Env):
    observation_space = spaces.OneOf([spaces.Discrete(9), spaces.Box(0, 9, (2,))])
    action_space = spaces.OneOf([spaces.Discrete(1, start=3)])

    def reset(self, *, seed=None, options=None):
        return (0, 7), {}

    def step(self, action):
        return (1, np.array([0.5, 2], dtype=np.float32)), 0.0, False, True, {}


@pytest.mark.parametrize("env", [Either(), gymnasium.vector.SyncVectorEnv([Either] * 2)])
def test_one_of_several_spaces_gives_its_index_and_padded_numbers(env):
    data = pacrl.collect(env, episodes=2)
    assert data.observations.tolist() == [[0, 7, 0]] * 2
    assert data.next_observations.tolist() == [[1, 0.5, 2]] * 2
    assert data.actions.tolist() == [[0, 3]] * 2


def test_many_copies_do_not_favour_short_episodes():
    data = pacrl.collect(gymnasium.vector.SyncVectorEnv([Countdown] * 300), episodes=300)
    assert data.observations[find_episodes(data).starts, 0].mean() == pytest.approx(3.5, abs=0.3)


def test_a_natively_batched_environment_with_a_torch_policy():
    env = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    data = pacrl.collect(env, lambda batch: torch.as_tensor(batch[:, 2] > 0).long(), episodes=9)
    here, there = data.observations, data.next_observations
    assert torch.equal(data.actions, (here[:, 2] > 0).long())
    np.testing.assert_allclose(there[:, 0], here[:, 0] + 0.02 * here[:, 1], atol=1e-6)


def test_one_seed_gives_one_sample_and_discrete_states_stay_integers():
    first, again, other = (pacrl.collect("FrozenLake-v1", episodes=20, seed=s) for s in (1, 1, 2))
    assert first.observations.dtype == torch.int64
    assert first.observations.tolist() == again.observations.tolist() != other.observations.tolist()


def test_bad_arguments():
    with pytest.raises(ValueError, match="cannot make 'Nothing-v0'"):
        pacrl.collect("Nothing-v0", episodes=1)
    with pytest.raises(ValueError, match="episodes"):
        pacrl.collect("CartPole-v1", episodes=0)
