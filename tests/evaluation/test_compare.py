"""`compare`, and `evaluate` of a target policy, against exact values."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal, Uniform

import pacrl_torch as pacrl
from pacrl_torch.domains.worlds import random_mdp
from studies.audit.policy_values import confounded
from studies.compare.tasks import epsilon_greedy, toy_text

WORLD = random_mdp(6, first="uniform").replace(stop=np.full(6, 0.3))
BEST, WORST = (epsilon_greedy(sign * WORLD.optimal_q_values(), 0.2) for sign in (1, -1))
TASK = {"gamma": 0.9, "reward_range": (0, 1)}


def table(chances):
    return lambda states: torch.tensor(chances)[states[:, 0].long()]


def value(chances, world=WORLD):
    return float(world.first @ world.replace(policy=chances, first=world.first).values)


def logs(episodes, seed=0, *, probabilities=True, world=WORLD, length=None):
    data = world.sample(episodes, length, seed=seed)
    data.action_probabilities = data.action_probabilities if probabilities else None
    return data


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


def one_step(states, actions, rewards, **more):
    ends = np.ones(len(rewards), bool)
    rows = {"observations": states, "next_observations": states, "terminations": ends}
    return pacrl.Transitions(**rows, actions=actions, rewards=rewards, **more)


def test_each_policy_gets_its_gain_and_a_sentence():
    policies = {"best": BEST, "worst": WORST, "same": WORLD.policy}
    verdicts = pacrl.compare(logs(6000), {k: table(v) for k, v in policies.items()}, **TASK)
    for name, chances in policies.items():
        gain = value(chances) - value(WORLD.policy)
        assert holds(verdicts[name].interval, gain) and holds(verdicts[name].certified, gain)
    assert [each.outcome for each in verdicts.values()] == ["better", "worse", "cannot tell"]
    assert str(verdicts["best"]).startswith("best is certainly better than the logging policy")
    assert np.ptp(verdicts["same"].interval) < 0.03  # the pairing cancels the returns' noise
    json.dumps(verdicts.to_dict(), allow_nan=False)


def test_a_baseline_is_paired_and_several_policies_share_delta():
    data, both = logs(1500), {"best": table(BEST), "worst": table(WORST)}
    alone = pacrl.compare(data, both, baseline="worst", **TASK)
    assert list(alone) == ["best"] and holds(alone["best"].certified, value(BEST) - value(WORST))
    shared = pacrl.compare(data, both, baseline=table(WORST), delta=0.1, **TASK)["best"]
    assert (shared.interval, shared.certified) == (alone["best"].interval, alone["best"].certified)


def test_the_data_that_is_asked_for_does_tell():
    generator = np.random.default_rng(0)
    actions = np.arange(200) % 2
    rewards = generator.normal(size=100).repeat(2) + 0.2 * actions

    def verdict(times):
        data = one_step(np.zeros(200 * times), np.tile(actions, times), np.tile(rewards, times))
        return pacrl.compare(data, lambda s: s + 1, gamma=1)["policy"]

    first = verdict(1)
    assert first.outcome == "cannot tell" and "times as much data" in str(first)
    later = verdict(round(first.more_data))  # a power of 80% puts 0 at 2.8 standard errors
    assert later.gain / np.ptp(later.interval) * 3.92 == pytest.approx(2.8, rel=0.15)
    assert later.outcome == "better" and later.more_data is None


def test_the_named_estimators_are_the_textbook_ones():
    data = logs(300, length=4)
    found = {
        name: pacrl.evaluate(data, policy=table(BEST), gamma=0.9, estimator=name, steps=1).estimate
        for name in ("importance_sampling", "weighted_importance_sampling")
    }
    ids, states = data.episode_ids.numpy(), data.observations[:, 0]
    steps = np.arange(len(ids)) - np.searchsorted(ids, ids)
    ratios, rewards = np.ones((300, 4)), np.zeros((300, 4))
    ratios[ids, steps] = (BEST / WORLD.policy)[states, data.actions]
    rewards[ids, steps] = 0.9**steps * data.rewards.numpy()
    weights = ratios.cumprod(1)
    assert found["importance_sampling"] == pytest.approx((weights * rewards).sum(1).mean())
    normalised = (weights * rewards / weights.sum(0)).sum()
    assert found["weighted_importance_sampling"] == pytest.approx(normalised)


def test_the_approximate_intervals_cover_and_are_as_wide_as_the_spread():
    gain = value(BEST) - value(WORLD.policy)
    runs = [pacrl.compare(logs(300, seed), table(BEST), gamma=0.9)["policy"] for seed in range(30)]
    for name in runs[0].estimates:
        gains, low, high = np.transpose([run.estimates[name] for run in runs])
        assert ((low <= gain) & (gain <= high)).sum() >= 25, name
        assert np.median(high - low) < 1.6 * 3.92 * gains.std(), name


def test_the_loggers_interval_needs_no_range_and_is_students_for_whole_episodes():
    from scipy import stats

    data = logs(200)
    ids, result = data.episode_ids.numpy(), pacrl.evaluate(data, gamma=1)
    exact = stats.ttest_1samp(np.bincount(ids, data.rewards), 0).confidence_interval()
    assert result.interval == pytest.approx(tuple(exact), abs=0.02)
    assert "Approximate interval" in str(result) and result.certificate.policy_value is None


def test_finite_states_are_certified_without_probabilities():
    verdict = pacrl.compare(logs(20_000, probabilities=False), table(BEST), **TASK)["policy"]
    assert holds(verdict.certified, value(BEST) - value(WORLD.policy))
    assert np.ptp(verdict.certified) < 1
    assert any("finite and Markov" in line for line in verdict.assumptions)


@pytest.mark.parametrize("prize", [0, 5])
def test_a_finite_horizon_may_pay_by_the_step(prize):
    world = WORLD.replace(stop=None, first="uniform")
    data = logs(1500, world=world, length=3, probabilities=False)
    last = (torch.arange(len(data)) % 3 == 2) & (data.actions == 1)
    data.rewards = data.rewards + prize * last
    chain, values = world.replace(policy=BEST).chain, prize * BEST[:, 1]
    for step in range(3):
        values = (BEST * world.mean_rewards).sum(1) + (chain @ values if step else values)
    options = {"gamma": 1, "reward_range": (0, 6), "finite_horizon": 3, "steps": 1}
    result = pacrl.evaluate(data, policy=table(BEST), **options)
    assert result.estimate == pytest.approx(values.mean(), abs=0.15)
    assert holds(result.certificate.policy_value, values.mean())
    np.testing.assert_allclose(result.value(world.states), values, atol=0.2)


def test_what_the_logs_lack_is_named_and_widens_the_interval():
    logger = np.full((6, 2), 0.5)
    logger[4] = [1, 0]
    data, target = logs(3000, world=WORLD.replace(policy=logger)), np.tile([0.8, 0.2], (6, 1))
    for probabilities in (data.action_probabilities, data.logged_probabilities(), None):
        data.action_probabilities = probabilities
        verdict = pacrl.compare(data, table(target), **TASK)["policy"]
        assert verdict.support.lacking[0][:2] == (4, 1) and "action 1 in state 4" in str(verdict)
        assert np.ptp(verdict.interval) > 9 * verdict.support.unseen > 0.3


def test_taxi_gives_the_logger_its_own_value_and_no_number_for_an_uncovered_policy():
    taxi = toy_text(next(n for n in gymnasium.registry if n.startswith("Taxi")))
    logger, greedy = (epsilon_greedy(taxi.optimal_q_values(), each) for each in (0.4, 0))
    data = logs(1000, world=taxi.replace(policy=logger), probabilities=False)
    same = pacrl.compare(data, table(logger), gamma=0.99)["policy"]
    assert same.value == pytest.approx(value(logger, taxi), abs=0.7) and holds(same.interval, 0)
    result = pacrl.evaluate(data, policy=table(logger), gamma=0.99, steps=1)
    assert taxi.first @ result.value(taxi.states).numpy() == pytest.approx(same.value, abs=1)
    data, uniform = logs(300, world=taxi.replace(policy=greedy)), np.full((500, 6), 1 / 6)
    lost = pacrl.compare(data, table(uniform), gamma=0.99)["policy"]
    assert lost.interval == (-np.inf, np.inf) and "cannot tell" in str(lost)


def test_the_gain_of_half_optimal_care_is_found():
    pytest.importorskip("icu_sepsis")
    from pacrl_torch.domains.icu_sepsis import ICUSepsis

    ward = ICUSepsis()
    best = ward.optimal_q_values()
    usual = np.where(best > best.max(1, keepdims=True) - 1e-9, ward.policy, -1).argmax(1)
    policy = table((ward.policy + np.eye(25)[usual]) / 2)
    verdict = pacrl.compare(logs(10_000, world=ward), policy, gamma=1)["policy"]
    assert holds(verdict.interval, 0.0413) and verdict.outcome == "better"


def test_a_hidden_state_is_noticed_and_the_probabilities_correct_for_it():
    data = logs(4000, world=confounded())
    data.observations = data.next_observations = 0 * data.observations
    verdict = pacrl.compare(data, lambda s: s[:, 0] + 1, gamma=1, return_range=(0, 1))["policy"]
    assert not verdict.support.markov and verdict.estimates["direct"][0] > -0.05
    assert holds(verdict.interval, -0.4) and holds(verdict.certified, -0.4)


def test_a_table_that_the_past_refutes_tells_nothing_without_probabilities():
    data = logs(3000, probabilities=False)
    data.observations, data.next_observations = data.observations // 3, data.next_observations // 3
    verdict = pacrl.compare(data, table(BEST), gamma=0.9)["policy"]
    assert verdict.interval == (-np.inf, np.inf) and "log action_probabilities" in str(verdict)


def test_an_action_that_the_policy_has_no_column_for_is_refused():
    data = logs(100, probabilities=False, world=random_mdp(6, actions=3), length=3)
    with pytest.raises(ValueError, match="Found the action 2"):
        pacrl.compare(data, table(BEST), **TASK)


def test_rewards_that_never_vary_leave_room_for_a_rare_one():
    data = one_step(np.zeros(100), np.arange(100) % 2, np.zeros(100))
    for policy in (None, lambda s: s + 1):
        result = pacrl.evaluate(data, policy=policy, gamma=1, return_range=(0, 1), steps=1)
        assert 0.02 < result.interval[1] < 0.1


@pytest.mark.parametrize("factor", [0.5, 1.9])
def test_probabilities_whose_ratios_do_not_average_one_are_refused(factor):
    data = logs(1000)
    data.action_probabilities = data.logged_probabilities() * factor
    with pytest.raises(ValueError, match="should average 1"):
        pacrl.compare(data, table(BEST), **TASK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "magic"}, "Use one of"),
        ({"estimator": "doubly_robust"}, "needs action_probabilities"),
        ({"baseline": "old"}, "one of"),
        ({"baseline": "policy"}, "no policy to compare"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pacrl.compare(logs(50, probabilities=False), table(BEST), **TASK, **options)


def doses(rows=1500):
    generator = np.random.default_rng(0)
    states, actions = generator.uniform(-1, 1, (rows, 1)), generator.normal(size=(rows, 1))
    density = np.exp(-(actions[:, 0] ** 2) / 2) / np.sqrt(2 * np.pi)
    rewards = np.exp(-((actions - states)[:, 0] ** 2) / 2)
    return one_step(states, actions, rewards, action_probabilities=density)


@pytest.mark.parametrize(
    ("policy", "truth", "widest"),
    [
        (lambda s: Normal(s, 0.5), 1.25**-0.5, 0.25),
        (lambda s: Uniform(s - 0.5, s + 0.5), 0.95985, 0.25),
        (lambda s: s + 0.5, np.exp(-1 / 8), 1),
    ],
)
def test_continuous_actions(policy, truth, widest, tmp_path):
    state = torch.get_rng_state()
    result = pacrl.evaluate(doses(), policy=policy, gamma=1, return_range=(0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert result.estimate == pytest.approx(truth, abs=0.01)
    assert holds(result.certificate.policy_value, truth)
    assert np.ptp(result.certificate.policy_value) <= widest
    states = torch.linspace(-0.9, 0.9, 200)[:, None]
    assert float(result.value(states).mean()) == pytest.approx(truth, abs=0.02)
    result.save(tmp_path / "result")
    loaded = pacrl.load_result(tmp_path / "result", policy=policy)
    assert loaded.to_dict() == result.to_dict()
    assert torch.equal(loaded.value(states), result.value(states))


def test_features_show_an_action_that_one_region_lacks():
    generator = np.random.default_rng(0)
    states = generator.uniform(-1, 1, (3000, 2))
    actions = (states[:, 0] < 0) * generator.integers(2, size=3000)
    data = one_step(states, actions, 1.0 - actions * (states[:, 0] > 0))
    for features in (None, pacrl.TileCoding([-1, -1], [1, 1])):
        options = {"gamma": 1, "return_range": (0, 1), "features": features}
        verdict = pacrl.compare(data, lambda s: s[:, 0] * 0 + 1, **options)["policy"]
        assert 0.3 < verdict.support.unseen < 0.55 and verdict.interval[0] < -0.3
        assert "action_probabilities" in verdict.reason and "action 1 in some" in str(verdict)


def test_a_distribution_is_read_as_its_probabilities_and_the_result_is_saved(tmp_path):
    def policy(states):
        return Categorical(table(BEST)(states))

    data = logs(400)
    result = pacrl.evaluate(data, policy=policy, steps=1, **TASK)
    assert result.estimate == pytest.approx(
        pacrl.compare(data, table(BEST), **TASK)["policy"].value
    )
    result.save(tmp_path / "result")
    loaded = pacrl.load_result(tmp_path / "result", policy=policy)
    assert (loaded.interval, loaded.support) == (result.interval, result.support)


def test_a_cluster_counts_once():
    data = logs(300)
    data.cluster_ids = data.episode_ids
    copies = [data[:] for _ in range(5)]
    for number, copy in enumerate(copies):
        copy.episode_ids = data.episode_ids + 1000 * number
    once, often = (
        pacrl.compare(each, table(BEST), estimator="doubly_robust", **TASK)["policy"]
        for each in (data, pacrl.Transitions.concatenate(copies))
    )
    assert often.interval == pytest.approx(once.interval, abs=1e-3)
    assert often.certified == pytest.approx(once.certified, abs=1e-3)


class Batches(pacrl.TransitionStream):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[self.data.episode_ids % 3 == part] for part in range(3))


@pytest.mark.parametrize("jitter", [False, True])
def test_a_stream_gives_what_memory_gives(jitter):
    data = logs(400)
    if jitter:  # states that never recur
        noise = torch.rand(400, generator=torch.Generator().manual_seed(0))[data.episode_ids, None]
        data.observations = data.observations + noise / 2
        data.next_observations = data.next_observations + noise / 2
    whole, parts = (pacrl.compare(x, table(BEST), **TASK)["policy"] for x in (data, Batches(data)))
    assert holds(whole.interval, value(BEST) - value(WORLD.policy))
    figures = [(each.gain, *each.interval, *each.certified) for each in (whole, parts)]
    assert figures[0] == pytest.approx(figures[1], abs=1e-6)
