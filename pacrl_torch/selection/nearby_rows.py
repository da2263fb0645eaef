"""Pair each row with rows of other episodes that have the same action and a nearby state.

The noise in two such rows is independent, so the product of their regression residuals measures
what the regression missed. Sorting along a space-filling curve finds them without a search.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .regression.base import Covariates, principal_axes

REACH = 4  # rows considered on each side, in the order of the curve
AXES = 8
KEY_BITS = 44


@dataclass(frozen=True)
class NearbyRows:
    """(n, 2·REACH) row numbers, with weights that sum to 1, or to 0 for a row that has none."""

    rows: Tensor
    weights: Tensor

    def mean(self, columns: Tensor) -> Tensor:
        """The mean of (n, k) columns over each row's neighbours."""
        return torch.nn.functional.embedding_bag(
            self.rows, columns, per_sample_weights=self.weights.to(columns.dtype), mode="sum"
        )


def find_nearby_rows(covariates: Covariates, blocks: Tensor, *, seed: int = 0) -> NearbyRows:
    """Neighbours outside a row's own block. Where its very state recurs, only those rows count."""
    count, device = len(blocks), blocks.device
    keys = _curve(covariates.observations) + (covariates.action_codes() << KEY_BITS)
    shuffle = torch.randperm(count, generator=torch.Generator().manual_seed(seed)).to(device)
    keys, order = keys[shuffle].sort(stable=True)
    order = shuffle[order]

    def around(column: Tensor, fill: int) -> Tensor:
        padded = torch.nn.functional.pad(column, (REACH, REACH), value=fill)
        return torch.stack([padded[i : i + count] for i in range(2 * REACH + 1) if i != REACH])

    nearby, blocks = around(keys, -1), blocks[order]
    allowed = ((nearby ^ keys) >> KEY_BITS == 0) & (around(blocks, -1) != blocks)
    twins = allowed & (nearby == keys)
    weights = (twins | (allowed & ~twins.any(0))).float()
    weights /= weights.sum(0).clamp_min(1)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(count, device=device))
    return NearbyRows(around(order, 0).T[places].contiguous(), weights.T[places].contiguous())


def _curve(observations: Tensor) -> Tensor:
    """(n,) positions on a Z-order curve: the coordinates' bits, interleaved."""
    points = principal_axes(observations, AXES)(observations)
    axes = points.shape[1]
    squashed = (points / (2 + points.abs()) + 1) / 2
    if axes == 1:
        return (squashed[:, 0] * (2**KEY_BITS - 1)).long()
    bits = min(KEY_BITS // axes, 14)
    levels = torch.arange(2**bits, device=points.device)
    spread = sum((((levels >> bit) & 1) << (bit * axes) for bit in range(bits)), 0 * levels)
    cells = (squashed * (2**bits - 1)).long()
    return (spread[cells] << torch.arange(axes, device=points.device)).sum(1)
