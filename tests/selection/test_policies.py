import numpy as np
import pytest
import torch

import pacrl_torch as pacrl
from pacrl_torch.domains import worlds
from pacrl_torch.domains.finite import FiniteMDP
from pacrl_torch.experiments.selection.exploring import Exploring
from pacrl_torch.selection.model import model_error_bound
from studies.selection.returns import greedy_return
from studies.selection.theory import counted_model, policy_trial
from studies.selection.worlds import GustyCar


def as_policy(table):
    return lambda states: table[states[:, 0]]


def test_the_learnt_model_of_a_finite_process_is_the_counted_one(world):
    model = FiniteMDP(*counted_model(world.domain, world.data), gamma=0.9)
    tables = [np.full((12, 3), 1 / 3), model.optimal_q_values().argmax(1)]
    choice = pacrl.select_policy(
        [as_policy(t) for t in tables],
        world.data,
        gamma=0.9,
        method="model",
        first_states=model.states,
    )
    expected = [model.replace(policy=table).values.mean() for table in tables]
    assert choice.estimates.tolist() == pytest.approx(expected)
    assert choice.index == 1 and choice.intervals is None


def test_bermin_chooses_the_features_that_give_the_right_value(world):
    q_values = world.domain.optimal_q_values()
    tables = {"worst": q_values.argmin(1), "best": q_values.argmax(1)}
    features = {"constant": lambda s: torch.ones(len(s), 1), "one-hot": pacrl.OneHot(12)}
    policies = {name: as_policy(table) for name, table in tables.items()}
    choice = pacrl.select_policy(policies, world.data, gamma=0.9, features=features)
    truth = [world.domain.first @ world.domain.replace(policy=t).values for t in tables.values()]
    assert choice.name == "best" and choice.features == ["one-hot"] * 2
    assert choice.estimates.tolist() == pytest.approx(truth, abs=0.3)
    assert choice.intervals is None and "concentrability" in str(choice)


@pytest.mark.parametrize("method", ["values", "model"])
def test_continuous_states(method):
    car = GustyCar(wind=0.001)
    policies = [lambda s: torch.zeros(len(s)), lambda s: torch.full((len(s),), 2)]
    data = Exploring(car, epsilon=1).sample(1500, 3, seed=0)
    choice = pacrl.select_policy(policies, data, gamma=0.9, method=method)
    right = greedy_return(lambda s: torch.eye(3)[2].expand(len(s), 3), car, episodes=2000)
    assert choice.index == 1 and choice.estimates[1] == pytest.approx(right, rel=0.25)


def test_intervals_hold_and_say_something():
    trial = policy_trial(8000, seed=0, policies=2)
    assert trial["all intervals held"] and trial["interval width"] < 0.9 / 0.3
    assert trial["loss by model"] <= 2 * trial["largest model error"] <= 2 * trial["ε"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("wrong", ["moves", "rewards"])
def test_theorem_3s_bound(seed, wrong):
    domain = worlds.random_mdp(4, branching=4, gamma=0.6, first="uniform", seed=seed)
    other = worlds.random_mdp(4, branching=4, seed=seed + 10)
    moves = 0.9 * domain.transitions + 0.1 * other.transitions
    truth = domain.transitions, domain.mean_rewards
    model = (moves, truth[1]) if wrong == "moves" else (truth[0], truth[1] + 0.1)
    error = domain.first @ np.abs(FiniteMDP(*model, gamma=0.6).values - domain.values)
    bound = model_error_bound(truth, model, domain.policy, domain.first, gamma=0.6)
    assert 0 < error <= bound
    assert wrong == "moves" or bound < 1.6 * error  # a shift of the rewards nearly attains it


def test_bad_input_is_named(world):
    policy = as_policy(np.zeros(12))
    with pytest.raises(ValueError, match="method"):
        pacrl.select_policy([policy], world.data, gamma=0.9, method="guess")
    with pytest.raises(ValueError, match="functions"):
        pacrl.select_policy([np.zeros(12)], world.data, gamma=0.9)
    logged = world.data[world.data.actions > 0]
    logged.episode_ids = None
    with pytest.raises(ValueError, match="first_states"):
        pacrl.select_policy([policy], logged, gamma=0.9)
    with pytest.raises(ValueError, match="never does"):
        pacrl.select_policy([policy], logged, gamma=0.9, method="model", first_states=[[0], [1]])
