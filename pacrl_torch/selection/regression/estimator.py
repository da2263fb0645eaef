"""The adapter for scikit-learn-style estimators."""

from copy import deepcopy
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from .base import Covariates, Predictor, Regressor


@runtime_checkable
class FitsAndPredicts(Protocol):
    """The part of scikit-learn's interface that is used."""

    def fit(self, table: np.ndarray, targets: np.ndarray, /) -> Any: ...

    def predict(self, table: np.ndarray, /) -> Any: ...


class Estimator(Regressor):
    """Wrap any object that has `fit(X, y)` and `predict(X)`.

    X is a NumPy array of the observations, one-hot actions and the candidates' values. The
    estimator is copied before each fit, and its randomness is its own affair.

    Args:
        estimator: The unfitted estimator.
        multi_output: Fit all targets in one call, for an estimator that takes a 2-D y.
    """

    def __init__(self, estimator: Any, *, multi_output: bool = False) -> None:
        if isinstance(estimator, type) or not isinstance(estimator, FitsAndPredicts):
            raise ValueError(
                f"A regressor must be a Regressor, or an instance with fit(X, y) and predict(X); "
                f"got {estimator!r}."
            )
        self.estimator, self.multi_output = estimator, multi_output

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        actions = covariates.action_count()
        table, outputs = covariates.table(actions).cpu().numpy(), targets.cpu().numpy()
        models = []
        for output in [outputs] if self.multi_output else outputs.T:
            models.append(deepcopy(self.estimator))
            models[-1].fit(table.copy(), output.copy())  # it may work in place

        def predict(new: Covariates) -> Tensor:
            table = new.table(actions).cpu().numpy()
            columns = [model.predict(table.copy()) for model in models]
            return torch.as_tensor(np.column_stack(columns)).to(targets)

        return predict
