"""The losses of held-out units, whose means bound a value function's errors.

Each is at most B = (high - low)², and docs/theory.md proves what its mean bounds. All values
passed in are already clipped to the range.
"""

import torch
from torch import Tensor

from ..data.hashing import hash_ids
from ..data.ranges import ReturnRange
from .targets import Targets

PAIRINGS = 4  # each rollout of a group is multiplied with this many others


def possible_targets(cut: Targets, ends: Tensor, limits: ReturnRange) -> tuple[Tensor, Tensor]:
    """The clipped h-step target, twice; or the whole range, where the log stopped before it."""
    targets = limits.clip(cut.returns + cut.discounts * ends)
    return (
        torch.where(cut.complete, targets, limits.low),
        torch.where(cut.complete, targets, limits.high),
    )


def worst_case_loss(values: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    """The largest (V - G)² over the returns G in [lowest, highest]."""
    return torch.maximum(values - lowest, highest - values).square()


def stationary_loss(
    values: Tensor, ends: Tensor, cut: Targets, limits: ReturnRange, decay: float
) -> Tensor:
    """The largest (V - R - gu)² - g(V' - u)² over the possible true values u of the end state.

    ``ends`` is V', and ``decay`` is g = γ^h. The mean is at least (1 - g) times the squared value
    error. Without the range this would be (V - R - gV')²/(1 - g), as the contraction gives; with
    it, a rare bad unit costs B instead of B/(1 - g).
    """
    lowest, highest = cut.possible.T
    worst = worst_case_loss(values, lowest, highest)
    if decay < 1e-12:
        return worst
    target = cut.returns + decay * ends
    # The loss is concave in the return G = R + gu, with its peak here.
    peak = ((target - decay * values) / (1 - decay)).clamp(lowest, highest)
    credit = ((target - peak).square() / decay).clamp(max=decay * limits.width**2)
    loss = (values - peak).square() - credit
    return torch.where(cut.complete & (cut.discounts > 0), loss, worst)


def paired_loss(values: Tensor, lowest: Tensor, highest: Tensor, units: Tensor) -> Tensor:
    """For each rollout, the largest product of its residual with those of others in its group.

    Independent rollouts share no noise, so the product's mean holds no variance of the return.
    A rollout that is alone pairs with itself. ``units`` names the groups, which are adjacent.
    """
    _, group, sizes = units.unique_consecutive(return_inverse=True, return_counts=True)
    first, size = (sizes.cumsum(0) - sizes)[group], sizes[group]
    rank = torch.arange(len(group), device=group.device) - first
    # Logs may list a group's rollouts by outcome, so neighbours are taken in a random order.
    order = hash_ids(units, rank).argsort()
    order = order[group[order].argsort(stable=True)]
    residuals = torch.stack([values - lowest, values - highest])[:, order]
    total = torch.zeros_like(values)
    for offset in range(PAIRINGS):
        partner = first + (rank + 1 + offset % (size - 1).clamp(min=1)) % size
        total.index_add_(0, order, (residuals[:, None] * residuals[None, :, partner]).amax((0, 1)))
    return total / PAIRINGS
