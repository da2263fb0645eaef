"""What every regressor takes and returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...features.scaling import standardiser
from .columns import principal_axes


@dataclass(frozen=True)
class Covariates:
    """What a regressor may know about each row.

    Attributes:
        observations: (n, d) float64 states, or any features of them.
        actions: (n,) int64; zeros where there is one action.
        values: (n, candidates) float64, every candidate's Q(s, a), or None.
        scaled: Whether the observations are already principal axes, the widest first.
    """

    observations: Tensor
    actions: Tensor
    values: Tensor | None = None
    scaled: bool = False

    def __len__(self) -> int:
        return len(self.observations)

    def __getitem__(self, rows: Tensor | slice) -> "Covariates":
        values = None if self.values is None else self.values[rows]
        return Covariates(self.observations[rows], self.actions[rows], values, self.scaled)

    def axes(self, most: int) -> Callable[[Tensor], Tensor]:
        """The map from observations like these to at most `most` axes of about unit size."""
        if self.scaled:
            return lambda observations: observations[:, :most]
        return principal_axes(self.observations, most)

    def action_count(self) -> int:
        """One more than the largest action."""
        return int(self.actions.max()) + 1

    def indicators(self, count: int) -> Tensor:
        """(n, count) one-hot actions. An action of `count` or more gets a row of zeros."""
        return (self.actions[:, None] == torch.arange(count, device=self.actions.device)).double()

    def table(self, count: int) -> Tensor:
        """Observations, `count` action indicators and the candidates' values, side by side."""
        values = [] if self.values is None else [self.values]
        return torch.cat([self.observations, self.indicators(count), *values], dim=1)


Predictor = Callable[[Covariates], Tensor]


class Regressor(ABC):
    """A regression method. It holds settings only, so one instance serves any number of fits.

    Attributes:
        steady: Whether it spends so few degrees of freedom that its fit can be read at the rows
            it was fitted to. BERMIN cross-fits every other regressor.
        raw: Whether `select` gives it the observations as they are. If not, it gets their
            `Coordinates`, which are few however wide the observations.
        learns_values: Whether BERMIN gives it the backups T̂Q, and not the residuals T̂Q - Q.
    """

    steady = False
    raw = True
    learns_values = False

    def __str__(self) -> str:
        return type(self).__name__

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


class BoundedRegressor(Regressor):
    """The REGRESS of Algorithm 1: a regressor that also bounds its own error."""

    @abstractmethod
    def fit_with_bounds(
        self, covariates: Covariates, targets: Tensor, deltas: Tensor, *, seed: int = 0
    ) -> tuple[Predictor, Tensor]:
        """As `fit`, with (k,) bounds on the mean squared distance from the regression functions.

        Each bound may fail with its probability in the (k,) `deltas`.
        """

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        deltas = targets.new_full(targets.shape[1:], 0.05)
        return self.fit_with_bounds(covariates, targets, deltas, seed=seed)[0]


class TableRegressor(Regressor):
    """A method that learns standardised targets from the standardised `Covariates.table`."""

    raw = False

    @abstractmethod
    def train(self, inputs: Tensor, targets: Tensor, seed: int) -> Callable[[Tensor], Tensor]:
        """The map from float32 inputs to their targets."""

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        actions = covariates.action_count()
        table = covariates.table(actions)
        standardise, mean, spread = standardiser(table), targets.mean(0), targets.std(0, False)
        model = self.train(standardise(table).float(), standardiser(targets)(targets).float(), seed)
        return lambda new: mean + spread * model(standardise(new.table(actions)).float())
