"""Rows that share a state and an action, and the regressor that averages over them."""

import torch
from torch import Tensor

from ..data.hashing import hash_ids
from .base import Covariates, Predictor, Regressor, totals


def cell_keys(covariates: Covariates) -> Tensor:
    """(n,) int64 hashes that are equal where the observation and the action are."""
    words = (covariates.observations + 0.0).contiguous().view(torch.int64)  # -0.0 becomes 0.0
    columns = torch.arange(words.shape[1], device=words.device)
    return hash_ids(words, columns).sum(1) + covariates.action_codes()


class Tabular(Regressor):
    """The mean target of each distinct state and action, shrunk toward zero.

    The shrinkage is that of a random-effects model: a cell with m rows keeps the share
    m / (m + noise / signal), with both variances estimated for each target. Unseen cells get 0.
    """

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        keys, cells = cell_keys(covariates).unique(return_inverse=True)
        sums, counts = totals(targets, cells, len(keys))
        means = shrunk_means(sums, counts, targets.square().sum(0))

        def predict(new: Covariates) -> Tensor:
            wanted = cell_keys(new)
            places = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
            return means[places] * (keys[places] == wanted)[:, None]

        return predict


def shrunk_means(sums: Tensor, counts: Tensor, squares: Tensor) -> Tensor:
    """(cells, k) posterior means, from each cell's sums and count and each target's Σy²."""
    rows, spare = counts.sum(), (counts - 1).clamp_min(0).sum()
    if spare == 0:
        return torch.zeros_like(sums)
    noise = (squares - (sums.square() / counts.clamp_min(1)[:, None]).sum(0)).clamp_min(0) / spare
    signal = (squares / rows - noise).clamp_min(0)
    return (sums * signal / (counts[:, None] * signal + noise)).nan_to_num_(0.0)
