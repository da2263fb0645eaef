"""Remove the bias that one-step targets have when the features cannot represent V^π.

Targets that run to the end of the episode have less of that bias, and more noise. They move the fit
only as far as they show that there is a bias.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..bellman.design import Piece, Sums
from .equations import Equations
from .evidence import Evidence

BUCKETS = 512  # episodes are summed into this many, with random signs, to estimate a covariance
COST = 3.0  # prior odds in nats against a bias


def long_sums(piece: Piece, pilot: Tensor) -> Sums:
    """The equations of a piece's long targets, and their noise by episode, at a pilot fit."""
    errors = piece.returns - piece.change(pilot)
    clusters = piece.episodes.units[piece.episodes.owner]
    signs = 1 - 2 * (clusters // BUCKETS % 2)
    return {
        "long ahead": piece.rows.cross(piece.ends, piece.discounts),
        "long vector": piece.rows.transposed_times(piece.returns),
        "long squares": errors @ errors,
        "long clusters": piece.rows.scaled(signs * errors).sum_by(clusters % BUCKETS, BUCKETS),
    }


def long_correction(
    equations: Equations, sums: Sums, kernels: Sequence[Tensor], mean: Tensor, noise: Tensor
) -> Tensor:
    """(d,) what to add to the one-step fit ``mean``, whose rows had the variance ``noise``."""
    tested, matrix = equations.tested, equations.gram - sums["long ahead"]
    residual, clusters = sums["long vector"] - matrix @ mean, sums["long clusters"] @ tested
    scatter, size = clusters.T @ clusters, tested.shape[1]
    level = (scatter.trace() / size).maximum(sums["long squares"] / equations.count).maximum(noise)
    pooled = 0.3 + 0.7 * size / (size + min(equations.episodes, BUCKETS))
    covariance = (1 - pooled) * scatter + torch.diag((pooled * level).expand(size))
    evidence = Evidence(tested.T @ matrix, residual @ tested, covariance, kernels, level * size)
    point = evidence.descend()
    correction = equations.solve(evidence.kernel(point), level, matrix=matrix, vector=residual)
    return (evidence.gain(point) - COST).sigmoid() * correction
