"""Where observations lie on the number line must not matter, nor how they are stored."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pacrl_torch as pacrl
from pacrl_torch.features.adapted import StateTable

LABELS = np.arange(400) % 4
SMOOTH = np.random.default_rng(0).random(400)
STORED = {
    "seconds": lambda: LABELS / 4 + 1.7e9 + 0.125,
    "far apart and close together": lambda: np.array([0.5, 1.7e9 + 0.25, 1.7e9 + 0.5, 3])[LABELS],
    "int64": lambda: LABELS + 2**60,
    "negative": lambda: -LABELS - 2**62,
    "uint64": lambda: LABELS.astype("u8") + np.uint64(2**63 - 2),
    "torch uint64": lambda: torch.from_numpy(LABELS.astype("u8") + np.uint64(2**64 - 9)),
    "list": lambda: [(1, 2**63 + 1, 2**63 + 2, 2)[label] for label in LABELS],
    "objects": lambda: (LABELS + 2**60).astype(object),
    "two columns": lambda: np.stack([LABELS % 2, LABELS // 2 + 2**60], 1),
}


def bandit(states, rewards):
    return pacrl.Transitions(
        observations=states,
        next_observations=states,
        rewards=rewards,
        actions=0 * LABELS,
        terminations=np.ones(400),
    )


@pytest.mark.parametrize("kind", STORED)
def test_labels_stay_apart(kind, tmp_path):
    states = STORED[kind]()
    pacrl.save(pacrl.choose_features(states), tmp_path / "features")
    q = pacrl.lspi(bandit(states, LABELS), pacrl.load_features(tmp_path / "features"), gamma=0.9)
    np.testing.assert_allclose(q(states)[:, 0], LABELS, atol=1e-3)


@pytest.mark.parametrize(
    "states", [SMOOTH + 1.7e9, SMOOTH / 100 + 1.7e9, (100 * 10**SMOOTH).astype("i8") + 2**60]
)
def test_magnitudes_keep_their_detail(states, tmp_path):
    data = bandit(states, SMOOTH)
    result = pacrl.evaluate(data, gamma=0.9)
    result.save(tmp_path / "result")
    values = pacrl.load_result(tmp_path / "result").value(states)
    assert np.mean((values.numpy() - SMOOTH) ** 2) < 0.01 * SMOOTH.var()
    q = pacrl.fitted_q_iteration(data, pacrl.RandomFourier(), gamma=0.9)
    assert np.mean((q(states)[:, 0].numpy() - SMOOTH) ** 2) < 0.01 * SMOOTH.var()


@pytest.mark.parametrize("method", ["values", "model"])
@pytest.mark.parametrize("kind", ["seconds", "int64"])
def test_a_policy_is_valued_at_the_right_state(kind, method):
    states = STORED[kind]()
    options = {"gamma": 0.9, "method": method, "first_states": states[[3, 3]]}
    choice = pacrl.select_policy([lambda s: torch.zeros(len(s))], bandit(states, LABELS), **options)
    assert choice.estimates.item() == pytest.approx(3, abs=1e-3)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(-(2**63), 2**63 - 9), st.sets(st.integers(0, 8), min_size=1))
def test_a_table_finds_exactly_its_own_whole_numbers(start, steps):
    known = sorted(steps)
    table = StateTable(start + torch.tensor(known)[:, None])
    expected = [known.index(step) if step in steps else len(known) for step in range(9)]
    assert table(start + torch.arange(9)).argmax(1).tolist() == expected


def test_rounding_noise_makes_no_new_state():
    assert pacrl.choose_features([0.1 + 0.2, 0.3, 0.7] * 9).size == 3


def test_a_table_of_rounded_states_still_finds_what_rounds_to_them():
    table = StateTable(torch.tensor([[1.7e9 + 0.25], [2.0**60]], dtype=torch.float64))
    assert table([1.7e9 + 0.75, 0.5]).argmax(1).tolist() == [0, 2]
    assert table([2**60 + 1]).argmax(1).tolist() == [1]


def test_a_pair_keeps_large_ids():
    ids = torch.arange(2) + 2**60
    features = pacrl.StateAction(pacrl.choose_features(ids.repeat(2)), 2)
    assert features(features.pair(ids, torch.tensor([0, 1]))).argmax(1).tolist() == [0, 4]
