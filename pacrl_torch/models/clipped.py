"""Closed-form moments of a Gaussian value after it is clipped to a range."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Clipped(NamedTuple):
    """Moments of clip(V), elementwise."""

    mean: Tensor
    variance: Tensor  # rounded up
    inside: Tensor  # P(low < V < high)
    below: Tensor  # E (low - V)₊
    above: Tensor  # E (V - high)₊


def clipped_normal(
    mean: Tensor, variance: Tensor, low: Tensor | float, high: Tensor | float
) -> Clipped:
    """The moments of clip(V, low, high) for V ~ N(mean, variance), differentiably.

    >>> zero, one = torch.tensor([0.0, 1.0], dtype=torch.float64)
    >>> round(clipped_normal(zero, one, 0.0, 100.0).mean.item(), 4)  # 1/sqrt(2π)
    0.3989
    """
    std = variance.clamp_min(1e-100).sqrt()
    # Measuring from the clipped mean avoids differences of large numbers.
    centre = mean.detach().clamp(min=low).clamp(max=high)
    offset, floor, ceiling = mean - centre, low - centre, high - centre
    start, end = (floor - offset) / std, (ceiling - offset) / std
    under, over = torch.special.ndtr(start), torch.special.ndtr(-end)
    inside = (torch.erf(end / math.sqrt(2)) - torch.erf(start / math.sqrt(2))) / 2
    at_start, at_end = (
        std * (-z.square() / 2).exp() / math.sqrt(2 * math.pi) for z in (start, end)
    )
    first = floor * under + ceiling * over + offset * inside + at_start - at_end
    second = (
        floor.square() * under
        + ceiling.square() * over
        + (offset.square() + variance) * inside
        + (floor + offset) * at_start
        - (ceiling + offset) * at_end
    )
    return Clipped(
        mean=centre + first,
        variance=(second - first.square()).clamp_min(0) + 1e-13 * variance,
        inside=inside,
        below=((floor - offset) * under + at_start).clamp_min(0),
        above=((offset - ceiling) * over + at_end).clamp_min(0),
    )
