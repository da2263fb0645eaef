"""Nearest-neighbour regression."""

from collections.abc import Callable, Iterator

import torch
from scipy.spatial import KDTree
from torch import Tensor

from ...data.checks import check_count
from ...features.numbers import row_keys
from .base import Covariates, Predictor, Regressor
from .columns import rows_by_code, totals


class NearestNeighbours(Regressor):
    """The mean target of the nearest distinct states at which the same action was taken.

    Repeats of a state count once toward the number of neighbours, and in full toward the mean.
    Distances are taken over the 8 widest axes of the standardised observations.

    Args:
        most: The most neighbours. Each target uses the number up to this that has the least
            leave-one-out error.
    """

    raw = False

    def __init__(self, *, most: int = 32) -> None:
        self.most = check_count(most, "most")

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        project = covariates.axes(8)
        points, keys = project(covariates.observations), row_keys(covariates.observations)
        fits = {
            action: self._fit_action(points[rows], keys[rows], targets[rows])
            for action, rows in rows_by_code(covariates.actions).items()
        }

        def predict(new: Covariates) -> Tensor:
            predictions = targets.new_zeros(len(new), targets.shape[1])
            for action, rows in rows_by_code(new.actions).items():
                if action in fits:
                    predictions[rows] = fits[action](project(new.observations[rows]))
            return predictions

        return predict

    def _fit_action(
        self, points: Tensor, keys: Tensor, targets: Tensor
    ) -> Callable[[Tensor], Tensor]:
        distinct, cells = keys.unique(return_inverse=True)
        sums, counts = totals(targets, cells, len(distinct))
        tree = KDTree((totals(points, cells, len(distinct))[0] / counts[:, None]).cpu().numpy())

        def pooled(queries: Tensor, most: int) -> Iterator[tuple[Tensor, Tensor]]:
            """The sums and counts over the nearest 1, 2, ... cells."""
            nearest = tree.query(queries.cpu().numpy(), k=list(range(1, most + 1)))[1]
            total, count = sums.new_zeros(()), sums.new_zeros(())
            for column in torch.as_tensor(nearest, device=sums.device).T:
                total, count = total + sums[column], count + counts[column, None]
                yield total, count

        step = -(-len(points) // 2048)
        left_out = targets[::step]
        errors = [
            ((total - left_out) / (count - 1).clamp_min(1) - left_out).square().sum(0)
            for total, count in pooled(points[::step], min(self.most, len(distinct)))
        ]
        if counts[cells].median() == 1:  # most rows, once left out, leave their own cell empty
            errors[0].fill_(torch.inf)
        best = torch.stack(errors).argmin(0)

        def predict(queries: Tensor) -> Tensor:
            means = sums.new_zeros(len(queries), sums.shape[1])
            for rank, (total, count) in enumerate(pooled(queries, int(best.max()) + 1)):
                if (best == rank).any():
                    means = torch.where(best == rank, total / count, means)
            return means

        return predict
