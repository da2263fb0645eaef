"""Regressors made of others: one after another, or the best on held-out error."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Covariates, Predictor, Regressor
from .estimator import Estimator
from .ridge import RandomFourier, Ridge, ValueRidge

# The share of the error that a second stage must remove to be worth its time. Along few axes,
# BERMIN's nearby rows find what it would have found.
GAIN, GAIN_ON_FEW_AXES, FEW_AXES = 0.01, 0.1, 8


def as_regressor(regressor: Any) -> Regressor:
    """A `Regressor` as it is, None as `Automatic`, and anything else as an `Estimator`."""
    if regressor is None:
        return Automatic()
    return regressor if isinstance(regressor, Regressor) else Estimator(regressor)


class Staged(Regressor):
    """Fit `first`, then fit `second` to what it leaves."""

    def __init__(self, first: Regressor, second: Regressor) -> None:
        self.first, self.second = first, second
        self.steady = first.steady and second.steady
        self.raw = first.raw or second.raw

    def __str__(self) -> str:
        return f"{self.first} + {self.second}"

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        coarse = self.first.fit(covariates, targets, seed=seed)
        fine = self.second.fit(covariates, targets - coarse(covariates), seed=seed)
        return lambda new: coarse(new) + fine(new)


class Automatic(Regressor):
    """The member of a pool with the least held-out error.

    A later member must win by two standard errors. One member serves all targets: their errors
    of estimation then move together, and cancel when candidates are compared.

    Args:
        pool: Regressors or scikit-learn-style estimators, simplest first. By default: ridge on
            the candidates' values, alone or followed by ridge on the observations or by random
            Fourier features.
        rows: The most rows on which the pool is compared.
    """

    def __init__(self, pool: Sequence[Any] | None = None, *, rows: int = 4000) -> None:
        if (pool is not None and not pool) or rows < 2:
            raise ValueError("Automatic needs at least one regressor in pool, and 2 rows.")
        self.pool = None if pool is None else [as_regressor(member) for member in pool]
        self.rows, self.raw = rows, any(member.raw for member in self.pool or ())

    def choose(
        self, covariates: Covariates, targets: Tensor, folds: Tensor, *, seed: int = 0
    ) -> Regressor:
        """Compare the members on the first of the `folds`, after fitting them to the others."""
        pool = self.pool or _fast_pool(covariates)
        rows = torch.randperm(len(targets), generator=torch.Generator().manual_seed(seed))
        rows = rows[: self.rows].to(folds.device)
        first = folds[rows] == folds[rows].min()
        held, kept = rows[first], rows[~first]
        if len(kept) == 0 or len(pool) == 1:
            return pool[0]
        training, test, truth = (covariates[kept], targets[kept]), covariates[held], targets[held]
        low, high = targets[rows].aminmax(dim=0)
        fits = (member.fit(*training, seed=seed)(test) for member in pool)
        errors = [(fit.clamp(low, high) - truth).square_() for fit in fits]
        # No target counts for more because of its scale.
        weights = 1 / errors[0].mean(0).clamp_min(1e-300)
        best, worth = 0, GAIN if covariates.observations.shape[1] > FEW_AXES else GAIN_ON_FEW_AXES
        for index, error in enumerate(errors):
            gains = (errors[best] - error) @ weights / len(weights)
            least = worth * isinstance(pool[index], Staged)
            if gains.mean() > (2 * gains.std(correction=0) / len(gains) ** 0.5).clamp_min(least):
                best = index
        return pool[best]

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        """Choose on the first quarter of the rows, which keeps most episodes whole; fit on all."""
        folds = torch.arange(len(targets), device=targets.device) * 4 // len(targets)
        chosen = self.choose(covariates, targets, folds, seed=seed)
        return chosen.fit(covariates, targets, seed=seed)


def _fast_pool(covariates: Covariates) -> list[Regressor]:
    waves = RandomFourier(size=48)
    if covariates.values is None:
        return [Ridge(), waves, RandomFourier()]
    values = ValueRidge()
    return [values, Staged(values, Ridge()), Staged(values, waves)]
