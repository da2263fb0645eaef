import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pacrl_torch.selection.regression.automatic import Automatic, Staged, as_regressor
from pacrl_torch.selection.regression.base import Covariates
from pacrl_torch.selection.regression.estimator import Estimator
from pacrl_torch.selection.regression.mlp import MLP
from pacrl_torch.selection.regression.neighbours import NearestNeighbours
from pacrl_torch.selection.regression.ridge import RandomFourier, Ridge, ValueRidge, ridge_weights
from pacrl_torch.selection.regression.trees import Trees
from pacrl_torch.selection.regressors import PosteriorRegressor


class LeastSquares:
    def fit(self, x, y):
        self.weights = np.linalg.lstsq(x, y, rcond=None)[0]

    def predict(self, x):
        return x @ self.weights


EVERY = [
    Ridge(),
    ValueRidge(),
    RandomFourier(size=32),
    NearestNeighbours(),
    Trees(trees=4),
    MLP(steps=150, width=32, learning_rate=0.01),
    PosteriorRegressor(),
    Staged(ValueRidge(), Ridge()),
    Automatic(),
    Estimator(LeastSquares()),
    Estimator(LeastSquares(), multi_output=True),
]


def planted(rows, seed=0):
    """Covariates, noisy targets on two scales, and their means."""
    generator = np.random.default_rng(seed)
    states = torch.from_numpy(generator.uniform(-1, 1, (rows, 2)))
    actions = torch.from_numpy(generator.integers(2, size=rows))
    scales = torch.tensor([1.0, 1000.0])
    means = torch.stack([states[:, 0] + actions, states[:, 1] - 2], dim=1) * scales
    noise = torch.from_numpy(generator.normal(0, 0.3, (rows, 2))) * scales
    return (
        Covariates(states, actions, states @ torch.tensor([[1, 1], [1, -1.0]]).double()),
        (means + noise),
        means,
    )


@pytest.mark.parametrize("regressor", EVERY, ids=str)
def test_recovers_a_planted_function_repeatably(regressor):
    covariates, targets, _ = planted(800)
    fresh, _, means = planted(200, seed=1)
    state, before = torch.get_rng_state(), targets.clone()
    predictions = regressor.fit(covariates, targets, seed=3)(fresh)
    assert ((predictions - means).square().mean(0) < 0.08 * means.var(0)).all()
    assert torch.equal(predictions, regressor.fit(covariates, targets, seed=3)(fresh))
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(before, targets)


@pytest.mark.parametrize("regressor", EVERY, ids=str)
def test_constant_data_and_an_unseen_action(regressor):
    ones = torch.ones(30, 2, dtype=torch.float64)
    covariates = Covariates(ones, torch.zeros(30, dtype=torch.int64), ones)
    predict = regressor.fit(covariates, 5 * ones)
    assert torch.allclose(predict(covariates), 5 * ones, atol=0.05)
    assert predict(Covariates(ones, covariates.actions + 3, ones)).isfinite().all()


@pytest.mark.parametrize("regressor", [Ridge(), Trees(trees=2), NearestNeighbours()], ids=str)
def test_cross_fit_never_sees_a_folds_own_targets(regressor):
    covariates, targets, _ = planted(200)
    folds = torch.arange(200) % 4
    first = regressor.cross_fit(covariates, targets, folds)
    second = regressor.cross_fit(covariates, targets + 50 * (folds == 0)[:, None], folds)
    assert torch.equal(first[folds == 0], second[folds == 0])
    assert (first - second)[folds == 1, 0].abs().mean() > 5


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 30), st.integers(1, 8), st.floats(1e-3, 1e3))
def test_ridge_solves_the_normal_equations(rows, columns, penalty):
    generator = np.random.default_rng(rows)
    x, y = generator.normal(size=(rows, columns)), generator.normal(size=(rows, 2))
    expected = np.linalg.solve(x.T @ x + penalty * np.eye(columns), x.T @ y)
    found = ridge_weights(torch.from_numpy(x), torch.from_numpy(y), penalty)
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_each_target_gets_its_own_penalty():
    generator = np.random.default_rng(0)
    x = torch.from_numpy(generator.normal(size=(200, 40)))
    targets = torch.stack([x.sum(1), torch.from_numpy(generator.normal(size=200))], dim=1)
    weights = ridge_weights(x, targets)
    assert (weights[:, 0] - 1).abs().max() < 1e-4
    assert weights[:, 1].norm() < 0.3 * torch.linalg.lstsq(x, targets).solution[:, 1].norm()


def test_neighbours_give_cell_means_where_states_recur():
    generator = np.random.default_rng(0)
    states, table = generator.integers(30, size=900), generator.normal(size=30)
    targets = table[states] + generator.normal(0, 0.1, 900)
    covariates = Covariates(torch.from_numpy(states[:, None]).double(), torch.zeros(900).long())
    fits = NearestNeighbours().fit(covariates, torch.from_numpy(targets[:, None]))(covariates)
    np.testing.assert_allclose(
        fits[:, 0], (np.bincount(states, targets) / np.bincount(states))[states]
    )


def test_neighbours_average_pure_noise_away():
    (covariates, targets, means), (fresh, *_) = planted(800), planted(200, seed=1)
    noise = targets - means
    fits = NearestNeighbours().fit(covariates, noise)(fresh)
    assert (fits.square().mean(0) < 0.15 * noise.var(0)).all()


def test_automatic_leaves_the_simplest_only_for_a_clear_gain():
    covariates, targets, _ = planted(1500)
    pool, folds = [Ridge(), RandomFourier()], torch.arange(1500) % 5
    assert Automatic(pool).choose(covariates, targets, folds) is pool[0]
    wavy = (5 * covariates.observations).sin()
    assert Automatic(pool).choose(covariates, wavy, folds) is pool[1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ridge(penalty=0), "penalty"),
        (lambda: RandomFourier(bandwidth=-1), "bandwidth"),
        (lambda: NearestNeighbours(most=0), "most"),
        (lambda: Trees(leaf_size=0), "leaf_size"),
        (lambda: MLP(steps=0), "steps"),
        (lambda: Automatic([]), "pool"),
        (lambda: as_regressor(LeastSquares), "instance"),
        (
            lambda: ValueRidge().fit(
                Covariates(torch.ones(3, 1), torch.zeros(3).long()), torch.ones(3, 1)
            ),
            "values",
        ),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
