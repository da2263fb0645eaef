"""A rollout that leaves no transition stays in its group, whose survivors are a biased sample."""

import numpy as np
import pytest

import pacrl_torch as pacrl
from pacrl_torch.data.episodes import find_episodes

pytestmark = pytest.mark.filterwarnings("ignore:.*(one row|time limit)")
VALUES = np.array([0.5, 1.0])


def rollouts(seed, groups, size=2, unit="group_id"):
    """From state 1 the return is 1. From state 0 it is 0 at once, or 1 after the log stops."""
    random = np.random.default_rng(seed)
    states = random.integers(2, size=groups).repeat(size)
    cut = (states == 0) & (random.random(len(states)) < 0.5)
    log = {"obs": states, "reward": states, "terminal": ~cut, "timeout": cut}
    return pacrl.load(log | {unit: np.arange(groups).repeat(size)}), states | cut


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("unit", ["group_id", "patient"])
def test_each_units_worst_cases_enclose_its_mean_with_nothing_lost(size, unit):
    for seed in range(10):
        data, returns = rollouts(seed, 300, size, unit)
        episodes, truth = find_episodes(data), returns.reshape(-1, size).mean(1)
        units = episodes.units[episodes.leads].numpy()
        low, high = (episodes.mean_by_unit(episodes.data.rewards, lost=end) for end in (0, 1))
        assert len(units) + data.lost_episodes == 300
        assert (low.numpy() <= truth[units]).all()
        np.testing.assert_allclose(high, truth[units])  # every lost return was 1


def test_certificates_cover_the_exact_values():
    for seed in range(3):
        data = rollouts(seed, 20_000)[0]
        result = pacrl.evaluate(data, gamma=1, return_range=(0, 1))
        low, high = result.certificate.policy_value
        assert low <= VALUES.mean() <= high < 0.77
        assert (
            (result.value([0, 1]).numpy() - VALUES) ** 2
        ).mean() <= result.certificate.value_error
