"""Choose the window length h from counts alone, never from the losses that will be bet on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..bellman.windows import powers
from ..data.episodes import Episodes

_NOISE = 0.005  # the loss, as a share of B, that a typical unit is presumed to have
HORIZONS = sorted({*range(1, 65), *(round(64 * 2 ** (step / 8)) for step in range(100))})


def tail_costs(episodes: Episodes, gamma: float) -> Tensor:
    """(horizons + 1,) the loss that unseen tails add, by the first horizon that they miss."""
    lengths = episodes.lengths
    reach = powers(gamma, lengths) / 2
    costs = torch.where(episodes.terminated, 0, reach * (reach + 2 * math.sqrt(_NOISE)))
    first = torch.bucketize(lengths, lengths.new_tensor(HORIZONS), right=True)
    return costs.new_zeros(len(HORIZONS) + 1).index_add_(0, first, costs)


def choose_horizon(mean_tail_costs: Tensor, gamma: float, floor: float) -> int | None:
    """The h with the least expected bound; None means whole episodes, with worst-case tails.

    ``floor`` is the confidence term, as a share of B.
    """
    kept = 1 - gamma ** mean_tail_costs.new_tensor([*HORIZONS, math.inf])
    bounds = (floor + mean_tail_costs.cumsum(0) + _NOISE / kept) / kept
    best = int(bounds.argmin())
    return None if bounds[-1] <= bounds[best] * (1 + 1e-9) else HORIZONS[best]


class Spacing(NamedTuple):
    """Windows of ``horizon`` steps, each after a ``gap`` that leaves total variation ``drift``."""

    horizon: int
    gap: int
    drift: float


def forgetting_gap(forgetting_time: float, quarterings: int) -> int:
    """Steps after which the total variation from stationarity is at most 4^-quarterings."""
    return quarterings * math.ceil(2 * math.sqrt(forgetting_time))


def choose_spacing(
    steps: int, gamma: float, forgetting_time: float, confidence: float, horizon: int | None
) -> Spacing:
    """The spacing with the least expected bound from ``steps`` steps of a long trajectory."""

    def expected(spacing: Spacing) -> float:
        kept = 1 - gamma**spacing.horizon
        floor = confidence * (spacing.gap + spacing.horizon) / steps + 2 * spacing.drift
        return (floor + _NOISE / kept) / kept

    options = (
        Spacing(length, forgetting_gap(forgetting_time, quarterings), 4.0**-quarterings)
        for length in ([horizon] if horizon else HORIZONS)
        for quarterings in range(1, 16)
    )
    return min(options, key=expected)
