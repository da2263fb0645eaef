"""Whatever the task, the features and the prior, `evaluate` ends with a finite, true result."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl
from pacrl_torch.domains import worlds

SCALES = st.sampled_from([1e-8, 1.0, 1e8])


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    gamma=st.sampled_from([0.0, 0.5, 0.9999]),
    shape=st.tuples(st.sampled_from([1, 3, 40, 300]), st.sampled_from([1, 2, 30])),
    noise=st.sampled_from([(1, 0.0), (3, 0.3)]),
    width=st.sampled_from([1, 5, 30]),
    scales=st.tuples(SCALES, st.none() | SCALES),
    structure=st.sampled_from(["auto", "smooth", "sparse", "independent"]),
)
def test_any_problem_gets_a_true_result(seed, gamma, shape, noise, width, scales, structure):
    options = {"branching": noise[0], "reward_noise": noise[1], "actions": 1, "first": "uniform"}
    world, random = (
        worlds.random_mdp(9, gamma=gamma, seed=seed, **options),
        np.random.default_rng(seed),
    )
    table = torch.tensor(random.normal(size=(9, width)) * (random.random(width) < 0.8) * scales[0])
    prior = scales[1] and pacrl.GaussianPrior(random.normal(size=width) * scales[1], std=1.0)
    result = pacrl.evaluate(
        world.sample(*shape, seed=seed),
        lambda states: table[states[:, 0]],
        gamma=gamma,
        reward_range=(0, 1),
        prior=prior,
        structure=structure,
    )
    assert world.truth().error(result.value(world.states)) <= result.certificate.value_error
    assert (
        result.certificate.policy_value[0] <= result.estimate <= result.certificate.policy_value[1]
    )


def test_the_fit_does_not_depend_on_any_features_units():
    world = worlds.ring(12)
    data, table = (
        world.sample(200, 5, seed=0),
        torch.tensor(np.random.default_rng(0).random((12, 6))),
    )
    plain, scaled = (
        pacrl.evaluate(data, lambda s, t=table * units: t[s[:, 0]], gamma=0.9).value(world.states)
        for units in (1, torch.logspace(-6, 6, 6).double())
    )
    assert scaled == pytest.approx(plain, rel=1e-4)
