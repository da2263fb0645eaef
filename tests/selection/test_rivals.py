import numpy as np
import pytest

import pacrl_torch as pacrl
from pacrl_torch.selection import rivals
from pacrl_torch.selection.backups import BellmanOperator
from pacrl_torch.selection.sample import BellmanSample


@pytest.fixture(scope="module")
def sample(world):
    tables = [world.tables[0], world.tables[2], world.tables[3], 1e5 * world.tables[0]]
    data = world.data[:300]
    operator = BellmanOperator(data, gamma=0.9)
    return BellmanSample.of(operator, list(map(operator, tables)))


def test_td_error(world, sample):
    data, table = sample.data, world.tables[0]
    values = table[data.observations[:, 0], data.actions]
    backups = data.rewards.numpy() + 0.9 * table[data.next_observations[:, 0]].max(1)
    assert rivals.td_error(sample)[0] == pytest.approx(np.mean((values - backups) ** 2))


def test_bvft_against_a_loop_over_bins(sample):
    q, y, widths = sample.values.numpy(), sample.backups.numpy(), (0.3, 0.05)
    scale, expected = np.sort(np.ptp(q, axis=0))[1], np.zeros((2, 4, 4))
    for w, i, j in np.ndindex(expected.shape):
        bins = np.floor((q - q.min(0)) / (widths[w] * scale))[:, [i, j]]
        means = np.array([y[(bins == row).all(1), i].mean() for row in bins])
        expected[w, i, j] = np.sqrt(np.mean((q[:, i] - means) ** 2))
    np.testing.assert_allclose(rivals.bvft(sample, widths), expected.max(2).min(0), rtol=1e-8)


def test_lstd_tournament_against_its_formula(sample):
    q, d, expected = sample.values.numpy(), sample.residuals.numpy(), np.zeros((4, 4))
    for i, j in np.ndindex(4, 4):
        test = q[:, i] if i == j else q[:, i] - q[:, j]
        expected[i, j] = abs(np.mean(test * d[:, i])) / test.std()
    np.testing.assert_allclose(rivals.lstd_tournament(sample), expected.max(1))


def test_sbv_regresses_on_the_training_rows_and_scores_on_all_the_others(world):
    training, held, table = world.data[:3000], world.data[3000:], world.tables[0]

    def cells_and_backups(data):
        cells = 3 * data.observations[:, 0].numpy() + data.actions.numpy()
        return cells, data.rewards.numpy() + 0.9 * table[data.next_observations[:, 0]].max(1)

    cells, backups = cells_and_backups(training)
    means = np.bincount(cells, backups) / np.bincount(cells)
    pool = pacrl.Automatic([pacrl.Ridge(penalty=1e9), pacrl.NearestNeighbours(most=1)])
    choice = pacrl.select(
        [table], held, gamma=0.9, selector="sbv", training=training, regressor=pool
    )
    expected = np.mean((table.flatten() - means)[cells_and_backups(held)[0]] ** 2)
    assert choice.scores[0] == pytest.approx(expected)


@pytest.mark.parametrize("selector", ["td_error", "sbv", "bvft", "lstd_tournament"])
def test_each_rival_solves_an_easy_problem(world, selector):
    tables = [world.tables[k] for k in (0, 1, 2, 2)]
    choice = pacrl.select(tables, world.data, gamma=0.9, selector=selector)
    assert choice.tied == [2, 3] and choice.scores.isfinite().all()
