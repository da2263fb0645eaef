"""Whatever needs numbered actions says why it cannot take others."""

import numpy as np
import pytest
import torch

import pacrl_torch as pacrl

CALLS = {
    "select": lambda data: pacrl.select([np.zeros((3, 4))] * 2, data, gamma=0.5),
    "learner": lambda data: pacrl.lspi(data, pacrl.OneHot(3), gamma=0.5),
    "evaluate": lambda data: pacrl.evaluate(data, gamma=0.5, policy=lambda s: torch.zeros(len(s))),
}


def logged(actions):
    states = np.arange(len(actions)) % 3
    rows = {"observations": states, "next_observations": states, "rewards": states}
    return pacrl.Transitions(**rows, actions=actions, terminations=states >= 0)


@pytest.mark.parametrize("name", CALLS)
def test_actions_of_several_parts_are_refused_with_a_remedy_that_works(name):
    actions = np.random.default_rng(0).integers(2, size=(60, 2))
    with pytest.raises(ValueError, match=r"Each action has 2 parts.*axis=0, return_inverse"):
        CALLS[name](logged(actions))
    assert CALLS[name](logged(np.unique(actions, axis=0, return_inverse=True)[1])) is not None


def test_action_codes_that_lie_far_apart_are_refused():
    with pytest.raises(ValueError, match="numbered up to 1,000,000, but only 2"):
        CALLS["evaluate"](logged(np.arange(60) % 2 * 10**6))
