"""The interval for a mean, against exact coverage and a published rival."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pacrl_torch.bounds import means
from studies.audit.hedged import hedged_interval


def table(scores, count=64):
    scores = torch.as_tensor(scores, dtype=torch.float64)
    blocks = torch.arange(len(scores)) * count // len(scores)
    return means.block_table(torch.stack([scores, 1 - scores]), blocks, count)


def test_coverage_is_exact_over_every_sequence_of_nine_coins():
    flips = np.array(list(product((0.0, 1.0), repeat=9)))
    low, high = np.array([means.mean_interval(table(row, 5), 0.3) for row in flips]).T
    chances, wins = np.linspace(0.01, 0.99, 197)[:, None], flips.sum(1)
    odds = chances**wins * (1 - chances) ** (9 - wins)
    assert 0.1 < (odds * (chances < low)).sum(1).max() <= 0.15
    assert 0.1 < (odds * (chances > high)).sum(1).max() <= 0.15


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=9), st.floats(0.01, 1), st.floats(0, 0.98))
def test_a_blocks_statistics_never_win_more_than_its_scores(scores, mean, share):
    (points,), (counts,) = means._worst_scores(table(scores, 1)[0].numpy())
    exact = np.log1p(share / mean * (np.array(scores) - mean)).sum()
    assert counts @ np.log1p(share / mean * (points - mean)) <= exact + 1e-9


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(0, 1), st.integers(1, 300), st.floats(1e-4, 0.9))
def test_the_interval_of_equal_scores_holds_the_narrowest_one(score, count, delta):
    found = table([score] * count, 8)
    (low, high), inner = means.mean_interval(found, delta), means.narrowest_interval(found, delta)
    assert low <= inner[0] <= inner[1] <= high


def test_tables_of_batches_merge_into_that_of_the_whole():
    scores, blocks = torch.linspace(0, 1, 100).double().view(2, 50), torch.arange(50) % 7
    parts = [means.block_table(scores[:, s], blocks[s], 8) for s in np.s_[:4, 4:]]
    whole = means.block_table(scores, blocks, 8)
    torch.testing.assert_close(means.merge_tables(torch.stack(parts)), whole)


@pytest.mark.parametrize("count", [100, 2000])
def test_it_is_on_average_narrower_than_the_hedged_interval(count):
    ratios = []
    for shape in [(0.1, 0.1), (1, 1), (30, 70), (0.5, 5)]:
        samples = np.random.default_rng(0).beta(*shape, (15, count))
        ours = sum(np.diff(means.mean_interval(table(each), 0.05)) for each in samples)
        ratios.append(ours / sum(np.diff(hedged_interval(each, 0.05)) for each in samples))
    assert np.mean(ratios) < 0.97 and max(ratios) < 1.05
