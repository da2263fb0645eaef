"""Tile coding (Sutton and Barto, 2018, section 9.5.4), kept sparse."""

from typing import Any

import torch
from torch import Tensor

from ..data.checks import check_count
from .base import FeatureMap, as_box, as_points, lattice
from .rows import SparseRows


class TileCoding(FeatureMap, name="tiles"):
    """``tilings`` shifted grids over a box, each with ``tiles`` cells along every axis.

    There are tilings · tiles^k features, of which one in each grid is 1. Every grid covers the
    whole box; a point outside it counts as the nearest point inside.
    """

    low: Tensor
    high: Tensor

    def __init__(self, low: Any, high: Any, tilings: int = 4, tiles: int = 8) -> None:
        low, high = as_box(low, high)
        tilings, tiles = check_count(tilings, "tilings"), check_count(tiles, "tiles")
        super().__init__(tilings * tiles ** len(low), entries=tilings)
        self.tilings, self.tiles = tilings, tiles
        self.register_buffer("low", low)
        self.register_buffer("high", high)

    def arguments(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "tilings": self.tilings, "tiles": self.tiles}

    def encode(self, observations: Tensor) -> SparseRows:
        points, device = as_points(observations, len(self.low)), observations.device
        low, high = self.low.to(device), self.high.to(device)
        # Grids are shifted by whole slices, each 1/tilings of a tile. So a point's slice along an
        # axis fixes its cell in every grid, and a table lookup replaces the arithmetic.
        scaled = (points.T.contiguous() - low[:, None]).mul_((self._slices / (high - low))[:, None])
        slices = scaled.clamp_(0, self._slices - 1).long()
        every, shifts = torch.arange(self._slices, device=device), self._shifts(device)
        tables = (every + shifts[:, :, None]) // self.tilings
        tables *= (self.tiles ** torch.arange(len(low), device=device))[:, None]
        tables[:, 0] += torch.arange(0, self.size, self.size // self.tilings, device=device)[
            :, None
        ]
        indices = slices.new_empty(self.tilings, len(points))
        for row, table in zip(indices, tables, strict=True):
            torch.index_select(table[0], 0, slices[0], out=row)
            for cells, where in zip(table[1:], slices[1:], strict=True):
                row += cells.index_select(0, where)
        return SparseRows(indices.T, None, self.size)

    @property
    def centres(self) -> Tensor:
        middles = (lattice(self.tiles, len(self.low)) + 0.5) * self.tilings
        return (middles - self._shifts(middles.device)[:, None]).flatten(0, 1) / self._slices

    @property
    def _slices(self) -> int:
        return (self.tiles - 1) * self.tilings + 1

    def _shifts(self, device: torch.device) -> Tensor:
        """(tilings, k) in slices. Odd steps keep the grids off the diagonal."""
        steps = 2 * torch.arange(len(self.low), device=device) + 1
        return torch.arange(self.tilings, device=device)[:, None] * steps % self.tilings
