"""The feature maps that `choose_features` fits to a sample. Both accept any observation."""

from typing import Any

import torch
from torch import Tensor

from ..data.hashing import hash_ids
from .base import FeatureMap, as_points
from .rows import DenseRows, SparseRows


class StateTable(FeatureMap, name="state_table"):
    """One feature for each of the given states, (m, k), and a last one for every other state."""

    states: Tensor
    keys: Tensor
    order: Tensor

    def __init__(self, states: Tensor) -> None:
        super().__init__(len(states) + 1, entries=1)
        self.register_buffer("states", states.double())
        keys, order = row_keys(self.states).sort()
        self.register_buffer("keys", keys, persistent=False)
        self.register_buffer("order", order, persistent=False)

    def arguments(self) -> dict[str, Any]:
        return {"states": self.states}

    def encode(self, observations: Tensor) -> SparseRows:
        keys, order = self.keys.to(observations.device), self.order.to(observations.device)
        wanted = row_keys(as_points(observations, self.states.shape[1]))
        found = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        indices = torch.where(keys[found] == wanted, order[found], len(keys))
        return SparseRows(indices[:, None], None, self.size)

    @property
    def centres(self) -> Tensor:
        # Ranks, not values: the codes of named states depend on which other names a file holds.
        ranks = torch.stack([axis.unique(return_inverse=True)[1] for axis in self.states.T], 1)
        scaled = ranks.double() / ranks.amax(0).clamp(min=1)
        return torch.cat([scaled, scaled.mean(0, keepdim=True)])


class SoftClusters(FeatureMap, name="soft_clusters"):
    """How much an observation belongs to each of d clusters; the shares add up to 1.

    An observation x is held in the box from `low` to `high` and mapped to z = (x - mean) @
    projection. Its share in the cluster at c is proportional to exp(-‖z - c‖²/2).
    """

    low: Tensor
    high: Tensor
    mean: Tensor
    projection: Tensor
    points: Tensor

    def __init__(
        self, low: Tensor, high: Tensor, mean: Tensor, projection: Tensor, points: Tensor
    ) -> None:
        super().__init__(len(points))
        parts = {"low": low, "high": high, "mean": mean, "projection": projection, "points": points}
        for name, part in parts.items():
            self.register_buffer(name, part.double())

    def arguments(self) -> dict[str, Any]:
        return dict(self.named_buffers())

    def encode(self, observations: Tensor) -> DenseRows:
        low, high, mean, projection, points = (p.to(observations.device) for p in self.buffers())
        located = (as_points(observations, len(low)).clamp(low, high) - mean) @ projection
        closeness = torch.addmm(-0.5 * points.square().sum(1), located, points.T)
        return DenseRows(closeness.softmax(1))

    @property
    def centres(self) -> Tensor:
        shifted = self.points - self.points.amin(0)
        return shifted / shifted.max().clamp(min=1)


def row_keys(points: Tensor) -> Tensor:
    """(n,) a 63-bit hash of each row of float64 numbers."""
    bits = (points + 0.0).view(torch.int64)  # adding 0 turns -0 into 0
    axes = torch.arange(points.shape[1], device=points.device)
    return hash_ids(bits, axes).sum(1)
