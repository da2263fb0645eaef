"""Closed-form moments of a Gaussian value after it is clipped to a range."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Clipped(NamedTuple):
    """Moments of clip(V), elementwise."""

    mean: Tensor
    variance: Tensor  # rounded up
    below: Tensor  # E (low - V)₊
    above: Tensor  # E (V - high)₊


def clipped_normal(mean: Tensor, variance: Tensor, low: float, high: float) -> Clipped:
    """The moments of clip(V, low, high) for V ~ N(mean, variance), differentiably.

    >>> zero, one = torch.tensor([0.0, 1.0], dtype=torch.float64)
    >>> round(clipped_normal(zero, one, 0.0, 100.0).mean.item(), 4)  # 1/sqrt(2π)
    0.3989
    """
    variance = variance.clamp_min(1e-100)
    std = variance.sqrt()
    # Measuring from the clipped mean avoids differences of large numbers.
    centre = mean.detach().clamp(low, high)
    offset, signs = mean - centre, mean.new_tensor([1, -1]).view(2, *[1] * mean.ndim)
    ends = torch.stack([low - centre, high - centre])
    gaps = signs * (ends - offset)  # by which the mean lies beyond each end
    scores = gaps / (std * math.sqrt(2))
    tails, inside = torch.erfc(-scores) / 2, torch.erf(scores).sum(0) / -2
    densities = std / math.sqrt(2 * math.pi) * (-scores.square()).exp()
    edges = torch.addcmul(ends * tails, signs, densities)
    first = edges.sum(0) + offset * inside
    second = (ends * edges + signs * offset * densities).sum(0) + (offset**2 + variance) * inside
    spread = (second - first.square()).clamp_min(0) + 1e-13 * variance
    return Clipped(centre + first, spread, *torch.addcmul(densities, gaps, tails).clamp_min(0))
