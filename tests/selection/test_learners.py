import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.domains import worlds
from pacrl_torch.domains.finite import FiniteMDP
from studies.selection.theory import counted_model

ODDS = np.random.default_rng(0).dirichlet([1, 1], 6)


@pytest.fixture(scope="module")
def logs():
    """Logs with terminations, and the process that their counts define."""
    domain = worlds.random_mdp(6, branching=6, gamma=0.8, first="uniform", seed=2)
    data = domain.sample(800, 1, seed=0)
    model = FiniteMDP(*counted_model(domain, data), gamma=0.8, stop=np.arange(6) == 5)
    data.terminations = data.next_observations[:, 0] == 5
    return data, model


@pytest.mark.parametrize("learn", [pacrl.fitted_q_iteration, pacrl.lspi])
@pytest.mark.parametrize("features", [pacrl.OneHot(6), lambda s: torch.eye(6)[s[:, 0]]])
def test_tabular_learners_solve_the_counted_model(logs, learn, features):
    data, model = logs
    options = {"gamma": 0.8, "ridge": 1e-9, "iterations": 100}
    control = learn(data, features, **options)
    np.testing.assert_allclose(control(model.states), model.optimal_q_values(), atol=1e-6)
    fixed = learn(data, features, policy=lambda s: ODDS[s[:, 0]], **options)
    np.testing.assert_allclose(fixed(model.states), model.replace(policy=ODDS).q_values, atol=1e-6)


def test_fitted_q_iteration_with_a_regressor(logs):
    data, model = logs
    q = pacrl.fitted_q_iteration(data, pacrl.NearestNeighbours(most=1), gamma=0.8, iterations=40)
    np.testing.assert_allclose(q(model.states), model.optimal_q_values(), atol=1e-3)


def test_an_action_that_was_never_logged_is_worth_zero(logs):
    for learn in (pacrl.fitted_q_iteration, pacrl.lspi):
        values = learn(logs[0], pacrl.OneHot(6), gamma=0.8, actions=3)(logs[1].states)
        assert values.shape == (6, 3) and not values[:, 2].any()


def test_bad_input_is_named(logs):
    with pytest.raises(ValueError, match="fewer features"):
        pacrl.lspi(logs[0], pacrl.OneHot(10**5), gamma=0.8)
    with pytest.raises(ValueError, match="holds action 1"):
        pacrl.fitted_q_iteration(logs[0], pacrl.OneHot(6), gamma=0.8, actions=1)
