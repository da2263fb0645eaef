"""What every regressor takes and returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Covariates:
    """What a regressor may know about each row.

    Attributes:
        observations: (n, d) float64 states, or any features of them.
        actions: (n,) int64, or None where there is one action.
        values: (n, candidates) float64, every candidate's Q(s, a), or None.
    """

    observations: Tensor
    actions: Tensor | None = None
    values: Tensor | None = None

    def __len__(self) -> int:
        return len(self.observations)

    def __getitem__(self, rows: Tensor | slice) -> "Covariates":
        return Covariates(
            self.observations[rows],
            None if self.actions is None else self.actions[rows],
            None if self.values is None else self.values[rows],
        )

    def action_codes(self) -> Tensor:
        """The actions, or zeros where there are none."""
        if self.actions is None:
            return self.observations.new_zeros(len(self), dtype=torch.int64)
        return self.actions

    def action_count(self) -> int:
        """One more than the largest action."""
        return int(self.action_codes().max()) + 1

    def indicators(self, count: int) -> Tensor:
        """(n, count) one-hot actions. An action of `count` or more gets a row of zeros."""
        codes = self.action_codes()
        return (codes[:, None] == torch.arange(count, device=codes.device)).double()

    def table(self, count: int) -> Tensor:
        """Observations, `count` action indicators and the candidates' values, side by side."""
        values = [] if self.values is None else [self.values]
        return torch.cat([self.observations, self.indicators(count), *values], dim=1)


Predictor = Callable[[Covariates], Tensor]


class Regressor(ABC):
    """A regression method. It holds settings only, so one instance serves any number of fits."""

    @abstractmethod
    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        """Fit (n, k) float64 targets; the result maps m rows of covariates to (m, k)."""

    def cross_fit(
        self, covariates: Covariates, targets: Tensor, folds: Tensor, *, seed: int = 0
    ) -> Tensor:
        """Predict each row from a fit to the other folds. `folds` is (n,) int64."""
        predictions = torch.empty_like(targets)
        for fold in folds.unique():
            held = folds == fold
            predict = self.fit(covariates[~held], targets[~held], seed=seed)
            predictions[held] = predict(covariates[held])
        return predictions


def standardiser(columns: Tensor) -> Callable[[Tensor], Tensor]:
    """The map that gives these columns mean 0 and variance 1. Constant ones become 0."""
    mean = columns.mean(0)
    spread = (columns - mean).square_().mean(0).sqrt_()
    scale = torch.where(spread > 1e-12 * mean.abs(), 1 / spread, 0.0)
    return lambda other: (other - mean).mul_(scale)


def rows_by_code(codes: Tensor) -> dict[int, Tensor]:
    """The rows that hold each distinct code, in their original order."""
    ordered, order = codes.sort(stable=True)
    distinct, counts = ordered.unique_consecutive(return_counts=True)
    return dict(zip(distinct.tolist(), order.split(counts.tolist()), strict=True))


def totals(targets: Tensor, codes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The (size, k) sums of the rows that hold each code, and the (size,) counts of those rows."""
    sums = targets.new_zeros(size, targets.shape[1]).index_add_(0, codes, targets)
    return sums, codes.bincount(minlength=size).to(targets.dtype)
