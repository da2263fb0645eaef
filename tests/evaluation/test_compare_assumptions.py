"""Logs that once gave a false gain, and the assumptions that a certificate must list."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import pacrl_torch as pacrl
from pacrl_torch.data.probabilities import has_atoms
from pacrl_torch.domains.worlds import random_mdp
from pacrl_torch.evaluation import stages
from pacrl_torch.evaluation.off_policy import ATOMS, DENSITIES, NO_STEP_LOST

TASK = {"gamma": 1, "return_range": (0, 1)}


def episodes(actions, rewards, probabilities, *, lengths=None, ended=True, noise=0):
    """Logs from (episodes, steps) arrays. A state is its step, beside any noise."""
    count, steps = actions.shape
    lengths = np.full(count, steps) if lengths is None else lengths
    clock = np.tile(np.arange(steps + 1.0), (count, 1))
    states = np.stack([clock, noise * np.random.default_rng(1).random(clock.shape)], 2)
    kept, last = np.arange(steps) < lengths[:, None], np.arange(steps) == lengths[:, None] - 1
    ended = np.broadcast_to(ended, count)[:, None]
    return pacrl.Transitions(
        observations=states[:, :-1][kept],
        next_observations=states[:, 1:][kept],
        actions=actions[kept],
        rewards=rewards[kept],
        terminations=(last & ended)[kept],
        truncations=(last & ~ended)[kept],
        episode_ids=np.repeat(np.arange(count), lengths),
        action_probabilities=None if probabilities is None else probabilities[kept],
    )


def always(*chances):
    return lambda states: torch.tensor(chances).expand(len(states), -1)


@pytest.mark.parametrize("loses_failures", [False, True])
def test_a_failed_last_step_that_was_never_written_gives_no_false_gain(loses_failures):
    generator = np.random.default_rng(0)
    actions, rewards = generator.integers(2, size=(6000, 2)), np.zeros((6000, 2))
    rewards[:, 1] = (generator.random(6000) < 0.7) * (actions[:, 1] == 0)
    lost = (actions[:, 1] == 0) & (rewards[:, 1] == 0) & loses_failures
    chances = np.full((6000, 2, 2), 0.5)
    data = episodes(actions, rewards, chances, lengths=2 - lost, ended=~lost, noise=1)

    def finishing(*chances):
        return lambda s: torch.where(s[:, :1] > 0.5, torch.tensor(chances), 0.5)

    verdict = pacrl.compare(data, finishing(1.0, 0), baseline=finishing(0.0, 1), **TASK)["policy"]
    assert 0.55 < verdict.certified[0] <= 0.7 <= verdict.certified[1]
    assert (NO_STEP_LOST in verdict.assumptions) != loses_failures


@pytest.mark.parametrize("kind", ["numbered", "clipped", "drawn"])
def test_a_density_is_divided_only_by_a_density(kind):
    drawn = np.random.default_rng(0).uniform(-0.5, 2.5, (2000, 1))
    actions = {"numbered": drawn.round(), "clipped": drawn.clip(0, 2), "drawn": drawn}[kind]
    data = episodes(actions, 1.0 * (actions == 1), np.full((2000, 1), 1 / 3), noise=1)
    verdict = pacrl.compare(data, lambda s: Normal(s[:, 0] + 1.3, 0.3), **TASK)["policy"]
    if kind == "drawn":
        assert DENSITIES in verdict.assumptions and np.ptp(verdict.certified) < 0.2
    else:
        assert verdict.reason == ATOMS and "importance_sampling" not in verdict.estimates
        assert verdict.certified[0] <= -np.mean(actions == 1) and not verdict.proved


@pytest.mark.parametrize("rows", [50, 5000, 200_000])
def test_fine_rounding_is_no_atom_but_a_rare_zero_dose_is(rows):
    actions = torch.randn(rows, 2, generator=torch.Generator().manual_seed(0))
    assert not has_atoms(actions) and not has_atoms(actions.round(decimals=2))
    actions[:20, 1] = 0
    assert has_atoms(actions)


def uniform_walk(probabilities):
    generator = np.random.default_rng(0)
    actions, rewards = generator.integers(3, size=(1000, 20)), np.zeros((1000, 20))
    rewards[:, -1] = generator.random(1000) < 0.5
    return episodes(actions, rewards, probabilities(actions), ended=False)


@pytest.mark.parametrize("shape", [(3,), ()])
def test_thirds_that_were_rounded_give_the_bound_of_exact_ones(shape):
    rounded, exact = (
        pacrl.evaluate(
            uniform_walk(lambda a, third=third: np.full(a.shape + shape, third)),
            policy=always(1 / 3, 1 / 3, 1 / 3),
            **TASK,
        ).certificate.policy_value
        for third in (0.33, 1 / 3)
    )
    assert rounded == pytest.approx(exact) and 0.4 < rounded[0] <= 0.5


def test_ratios_that_are_slightly_but_surely_too_high_are_refused():
    data = uniform_walk(lambda actions: np.where(actions == 0, 0.33, 0.333))
    with pytest.raises(ValueError, match="unrounded"):
        pacrl.compare(data, always(1 / 3, 1 / 3, 1 / 3), **TASK)


def test_a_gain_lists_what_it_assumes_of_the_baseline():
    data, task = random_mdp(4).sample(300, 5, seed=0), {"gamma": 0.5, "reward_range": (0, 1)}
    logger, other = (
        pacrl.compare(data, always(0.4, 0.6), baseline=baseline, **task)["policy"].assumptions
        for baseline in (None, always(0.6, 0.4))
    )
    bounded = "return after any action is in [0, 2]"
    assert f"the logging policy's {bounded}" in logger
    assert f"the baseline was fixed without these data, and its {bounded}" in other


def test_a_baseline_made_from_the_same_data_is_not_certified():
    data = random_mdp(4, first="uniform").sample(300, 20, seed=0)
    task = {"gamma": 0.5, "reward_range": (0, 1)}
    fitted = pacrl.evaluate(data, policy=always(0.5, 0.5), **task)
    verdict = pacrl.compare(
        data, always(0.4, 0.6), baseline=lambda s: fitted.action_value(s).argmax(1), **task
    )["policy"]
    assert verdict.certified is None and "these same data" in verdict.reason


@pytest.mark.parametrize(
    ("policy", "steps", "listed"),
    [(None, 1, False), (None, 3, True), (always(0.4, 0.6), 1, True), (always(0.4, 0.6), 3, True)],
)
def test_a_reward_range_that_bounds_a_tail_or_a_residual_is_listed(policy, steps, listed):
    data = random_mdp(4, first="uniform").sample(200, steps, seed=0)
    options = {"gamma": 1, "reward_range": (0, 1), "finite_horizon": steps, "steps": 1}
    stated = pacrl.evaluate(data, policy=policy, **options).certificate
    assert stated.assumptions and ("every reward is in [0, 1]" in stated.assumptions) == listed


def test_unseen_is_a_share_of_episodes_and_lowers_what_the_logs_are_worth():
    rewards = np.random.default_rng(0).random((400, 4)) / 4
    data = episodes(np.zeros((400, 4), int), rewards, None)
    support = pacrl.compare(data, always(0.7, 0.3), **TASK)["policy"].support
    assert support.unseen == pytest.approx(1 - 0.7**4, abs=1e-3)
    assert support.effective_episodes == pytest.approx(400 * 0.7**4, rel=0.01)


def test_a_table_needs_no_descent_and_still_serves_as_a_prior(monkeypatch, tmp_path):
    world, policy = random_mdp(4, first="uniform"), always(0.2, 0.8)
    task = {"gamma": 0.5, "reward_range": (0, 1), "policy": policy}
    with monkeypatch.context() as patch:
        patch.delattr(stages, "PlugInLoss")
        pacrl.evaluate(world.sample(2000, 5, seed=0), **task).save(tmp_path / "result")
    prior = pacrl.load_prior(tmp_path / "result")
    later = pacrl.evaluate(world.sample(20, 5, seed=1), prior=prior, steps=50, **task)
    exact = world.replace(policy=np.tile([0.2, 0.8], (4, 1)), gamma=0.5).q_values
    assert later.lam > 0.5
    np.testing.assert_allclose(later.action_value(world.states), exact, atol=0.15)


@pytest.mark.parametrize("logged", [False, True])
def test_an_unlogged_action_in_a_rich_state_is_not_credited_with_that_states_value(logged):
    # A fifth of the episodes start in a state that pays 1, unless the unlogged action is taken.
    random = np.random.default_rng(0)
    rich = random.random(4000) < 0.2
    actions = np.where(rich, 0, random.integers(2, size=4000))
    data = pacrl.Transitions(
        observations=rich.astype(int),
        next_observations=rich.astype(int),
        actions=actions,
        rewards=np.where(rich, 1.0, 0.3 * actions),
        terminations=np.ones(4000),
        action_probabilities=np.where(rich, 1.0, 0.5) if logged else None,
    )
    target = {"new": lambda states: torch.ones(len(states))}
    verdict = pacrl.compare(data, target, gamma=1, return_range=(0, 1))["new"]
    assert verdict.interval[0] <= 0.8 * 0.15 - 0.2  # the gain if that action pays nothing
    assert verdict.outcome == "cannot tell"
