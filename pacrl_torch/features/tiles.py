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
    shifts: Tensor  # (tilings, k) in slices

    def __init__(self, low: Any, high: Any, tilings: int = 4, tiles: int = 8) -> None:
        low, high = as_box(low, high)
        tilings, tiles = check_count(tilings, "tilings"), check_count(tiles, "tiles")
        super().__init__(tilings * tiles ** len(low), entries=tilings)
        self.tilings, self.tiles = tilings, tiles
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        steps = 2 * torch.arange(len(low)) + 1  # odd steps keep the grids off the diagonal
        shifts = torch.arange(tilings)[:, None] * steps % tilings
        self.register_buffer("shifts", shifts, persistent=False)

    def arguments(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "tilings": self.tilings, "tiles": self.tiles}

    def encode(self, observations: Tensor) -> SparseRows:
        points, device = as_points(observations, len(self.low)), observations.device
        low, high, shifts = self.low.to(device), self.high.to(device), self.shifts.to(device)
        # Grids are shifted by whole slices, each 1/tilings of a tile. So a point's slice along an
        # axis fixes its cell in every grid, and float32 finds that exactly from the slice's middle.
        scaled = (points.T.contiguous() - low[:, None]).mul_((self._slices / (high - low))[:, None])
        slices = scaled.clamp_(0, self._slices - 1).floor_().float().add_(0.5).div_(self.tilings)
        firsts = torch.arange(0, self.size, self.size // self.tilings).to(slices)
        indices = firsts[:, None].repeat(1, len(points))
        for axis, (places, moves) in enumerate(zip(slices, shifts.T / self.tilings, strict=True)):
            indices.add_((places + moves[:, None].float()).floor_(), alpha=self.tiles**axis)
        return SparseRows(indices.long().T, None, self.size)

    @property
    def centres(self) -> Tensor:
        middles = (lattice(self.tiles, len(self.low)) + 0.5) * self.tilings
        return (middles - self.shifts.cpu()[:, None]).flatten(0, 1) / self._slices

    @property
    def _slices(self) -> int:
        return (self.tiles - 1) * self.tilings + 1
