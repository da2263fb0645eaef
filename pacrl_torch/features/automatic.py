"""Default features, chosen from training observations alone."""

from typing import Any

import torch
from torch import Tensor

from ..data.checks import as_numbers
from .adapted import SoftClusters, StateTable, row_keys
from .base import FeatureMap

SAMPLE_ENTRIES = 2**22
MAX_CLUSTERS = 128
MAX_AXES = 32
WIDTH = 1.0


def choose_features(observations: Any) -> FeatureMap:
    """Features for observations like these, (n, ...). The same sample gives the same features.

    States that recur get a feature each. Others are softly assigned to clusters.
    """
    values = as_numbers(observations, "observations")
    if values.ndim == 0 or values.numel() == 0:
        raise ValueError("observations is empty. Pass a batch of at least one, shape (n, ...).")
    points = _thin(values.reshape(len(values), -1), SAMPLE_ENTRIES // values[0].numel()).double()
    points = points.cpu()
    _, states, counts = row_keys(points).unique(return_inverse=True, return_counts=True)
    unseen = float((counts == 1).sum()) / len(points)
    numbered = points.shape[1] == 1 and bool((points == points.round()).all())
    if (len(counts) <= 1000 and (unseen <= 0.02 or numbered)) or (numbered and unseen <= 0.1):
        table = points.new_empty(len(counts), points.shape[1]).index_copy_(0, states, points)
        return StateTable(table.unique(dim=0))
    return _clusters(_thin(points, 8192), len(points))


def _thin(points: Tensor, count: int) -> Tensor:
    """At most `count` rows, at random: a stride could fall in step with the episodes."""
    if len(points) <= max(count, 256):
        return points
    chosen = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    return points[chosen[: max(count, 256)].to(points.device)]


def _clusters(points: Tensor, rows: int) -> SoftClusters:
    low, high, mean = points.amin(0), points.amax(0), points.mean(0)
    spread = points.std(0, correction=0)
    scale = torch.where(high > low, 1 / spread, 0)
    standard = (points - mean) * scale
    projection = torch.diag(scale)
    if points.shape[1] > MAX_AXES:
        projection = (
            scale[:, None] * torch.linalg.svd(standard, full_matrices=False)[2][:MAX_AXES].T
        )
    located = (points - mean) @ projection
    count = min(MAX_CLUSTERS, max(rows // 4, 1))
    centres = located[torch.linspace(0, len(located) - 1, count).long()].unique(dim=0)
    for _ in range(8):
        nearest = torch.cdist(located, centres).argmin(1)
        centres = centres.index_reduce(0, nearest, located, "mean")
    gaps = torch.cdist(centres, centres).fill_diagonal_(torch.inf).amin(1)
    width = WIDTH * float(gaps.mean()) if len(centres) > 1 else 1.0
    return SoftClusters(low, high, mean, projection / width, centres / width)
