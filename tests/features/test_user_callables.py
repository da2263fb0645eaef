"""A user's code is called once for a batch, on a copy of it."""

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.features.rows import DenseRows

TASK = {"gamma": 0.5, "reward_range": (0, 1)}


def doubles(states):
    return states.mul_(2)


def acts(states):
    return states.zero_()[:, 0]


class Doubles(pacrl.FeatureMap):
    def encode(self, observations):
        return DenseRows(doubles(observations))


class Overwrites:
    def fit(self, table, targets):
        table[:], targets[:] = 0, 0

    def predict(self, table):
        return np.zeros(len(table))


def learn(data, gamma):
    data.observations.zero_()
    return doubles


@pytest.mark.parametrize(
    "use",
    [
        lambda data: pacrl.evaluate(data, doubles, **TASK).value(data.observations),
        lambda data: pacrl.evaluate(data, torch.nn.ReLU(inplace=True), **TASK),
        lambda data: pacrl.lstd(data, Doubles(1), gamma=0.5),
        lambda data: pacrl.certify(doubles, data, **TASK),
        lambda data: pacrl.evaluate(data, policy=acts, **TASK),
        lambda data: pacrl.lspi(data, doubles, policy=acts, gamma=0.5),
        lambda data: pacrl.select([doubles], data, regressor=Overwrites(), gamma=0.5),
        lambda data: pacrl.select([doubles], data, regressor=pacrl.LearnerRegressor(learn), **TASK),
        lambda data: pacrl.select_policy([acts], data, gamma=0.5, method="model"),
    ],
)
def test_code_that_works_in_place_leaves_the_users_arrays_alone(use):
    states = np.linspace(-1, 1, 40)[:, None]
    arrays = {"observations": states, "next_observations": -states, "rewards": states[:, 0] ** 2}
    before = {name: array.copy() for name, array in arrays.items()}
    use(pacrl.Transitions(**arrays, actions=np.zeros(40, int), episode_ids=np.arange(40)))
    np.testing.assert_equal(arrays, before)


def test_a_function_that_needs_another_dtype_is_not_retried():
    network, seen = torch.nn.Linear(1, 2), []

    def features(states):
        seen.append(states.dtype)
        return network(states)

    states = torch.zeros(3, 1, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"x\.float\(\)"):
        pacrl.as_features(features, states)
    assert seen == [torch.float64]
    assert pacrl.as_features(network, states).size == 2
