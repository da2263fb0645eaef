"""The tasks and rivals of the off-policy study, against values known by other means."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from pacrl_torch.domains.worlds import random_mdp
from studies.compare import bounds, peers, tasks, tuning
from studies.compare.bridge import weighted_rewards
from studies.compare.tabular import Model, tabular_estimates, weighted_doubly_robust
from studies.compare.trial import Trial


def finite(states=4, **options):
    tables = {"logger": [0.5, 0.5], "near": [0.4, 0.6], "far": [0.0, 1.0]}
    return tasks.finite_task(
        "finite",
        random_mdp(4, first="uniform", stop=[0.0, 0.0, 0.3, 0.6]),
        **{name: np.tile(row, (states, 1)) for name, row in tables.items()},
        sizes=(10, 100),
        reward_range=(0, 1),
        **options,
    )


def continuous():
    """One step that pays 1 for a positive action, so that a value is a normal probability."""
    return tasks.simulated_task(
        "continuous",
        tasks.Simulator(
            lambda count, generator: generator.normal(size=(count, 1)),
            lambda states, actions, _: (states, 1.0 * (actions[:, 0] > 0), states[:, 0] < np.inf),
        ),
        logger=lambda states: torch.distributions.Normal(0 * states, 1.0),
        near=lambda states: torch.distributions.Normal(0 * states + 0.5, 1.0),
        far=lambda states: 0 * states + 1,
        sizes=(10, 100),
        gamma=1.0,
        return_range=(0, 1),
    )


@pytest.mark.parametrize(
    "task",
    [
        finite(gamma=1.0, finite_horizon=3),
        finite(gamma=0.7),
        finite(gamma=0.5, length=8),
        finite(2, gamma=0.7, shown=[0, 1, 0, 1]),
        continuous(),
    ],
    ids=["horizon", "episodes", "truncated", "hidden", "continuous"],
)
def test_the_rivals_close_in_on_the_truth(task):
    trial, truth = Trial(task, task.logs(6000, 0), "near"), task.truth("near")[0]
    model = Model(trial)
    assert tabular_estimates(model)["WDR, cross-fitted"] == pytest.approx(truth, rel=0.03)
    intervals = [bounds.hcope(trial, 0.05)]
    if task.states and not task.hidden:
        assert tabular_estimates(model)["tabular model"] == pytest.approx(truth, rel=0.03)
        intervals.append(bounds.robust_dp(model, 0.05))
    for low, high in intervals:
        assert low < truth < high < low + 0.25 * np.ptp(task.return_range())


def test_rollouts_give_the_value_of_continuous_targets():
    task = continuous()
    assert task.truth("near")[0] == pytest.approx((1 + math.erf(0.5 / 2**0.5)) / 2, abs=0.005)
    assert task.truth("far") == (1, 0)


def test_taxi_has_its_known_value_and_cart_pole_gymnasiums_steps():
    assert tuning.taxi().truth("far")[0] == pytest.approx(6.3275, abs=1e-4)
    data, env = tuning.cart_pole().logs(1, 0), gymnasium.make("CartPole-v1").unwrapped
    env.state = data.observations[0].numpy()
    steps = [env.step(int(action)) for action in data.actions]
    assert np.array([step[0] for step in steps]) == pytest.approx(data.next_observations, abs=1e-5)
    assert [step[2] for step in steps] == data.terminations.tolist()


def test_without_values_wdr_is_weighted_importance_sampling():
    task = finite(gamma=0.5, finite_horizon=1)
    trial = Trial(task, task.logs(50, 0), "near")
    weights = np.where(trial.actions == 1, 1.2, 0.8)
    found = weighted_doubly_robust(Model(trial), np.zeros((50, 2)))
    assert found == pytest.approx(np.average(trial.data.rewards, weights=weights))


def test_the_worst_mean_in_a_ball_solves_its_linear_program():
    generator = np.random.default_rng(0)
    row, values, eye = generator.dirichlet(np.ones(5)), generator.normal(size=5), np.eye(5)
    limits = np.block([[eye, -eye], [-eye, -eye], [np.zeros(5), np.ones(5)]])
    total = [np.r_[np.ones(5), np.zeros(5)]]
    best = linprog(np.r_[values, np.zeros(5)], limits, np.r_[row, -row, 0.6], total, [1])
    assert bounds._worst_mean(row[None], values, np.array([0.3])) == pytest.approx([best.fun])


def test_two_actions_keep_each_ratio_and_value():
    task = finite(gamma=1.0, finite_horizon=1)
    logs = weighted_rewards(Trial(task, task.logs(20, 0), "far"))
    q_values, values = np.random.default_rng(0).normal(size=(2, 20))
    inputs = peers._two_actions(logs, q_values, values)
    target = inputs["evaluation_policy_action_dist"][::3]  # each step is followed by two spare ones
    table = inputs["state_action_value_prediction"][::3]
    assert target[:, 0] / inputs["pscore"][::3] == pytest.approx(logs["ratios"])
    assert table[:, 0] == pytest.approx(q_values)
    assert (target * table).sum(1) == pytest.approx(values)
