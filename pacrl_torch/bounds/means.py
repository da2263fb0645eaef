"""An interval for the mean of bounded scores, from bets that aim at the known sample size.

Each candidate mean has its own bettor, who needs to multiply a stake by 1/δ before the scores run
out, and who stakes by how much is still missing. docs/theory.md has the proof.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .betting import ROUNDING

SCREENING = 0.01  # of δ: it rules out the distant candidates, which then need no bettor
BOLDEST = 0.98  # the largest share of the wealth that one score may lose


def block_table(scores: Tensor, blocks: Tensor, count: int) -> Tensor:
    """(2, count, 4) for each end and block: the number, sum, sum of squares and least of scores.

    ``scores`` is (2, units): how far each unit is known to lie above 0, and how far below 1.
    Both ends are thus lower bounds.
    """
    scores, blocks, empty = scores.clamp(0, 1), blocks.expand(2, -1), scores.new_zeros(2, count)
    sums = [empty.scatter_add(1, blocks, scores**power) for power in range(3)]
    return torch.stack([*sums, (empty + 1).scatter_reduce(1, blocks, scores, "amin")], 2)


def merge_tables(tables: Tensor) -> Tensor:
    """One `block_table` for the units of several, which are stacked along the first axis."""
    return torch.cat([tables[..., :3].sum(0), tables[..., 3:].amin(0)], -1)


def mean_interval(table: Tensor, delta: float) -> tuple[float, float]:
    """An interval for the units' mean that fails with probability at most δ."""
    low, high = (_lower_end(end[end[:, 0] > 0], delta / 2) for end in table.numpy(force=True))
    return low, 1 - high


def narrowest_interval(table: Tensor, delta: float) -> tuple[float, float]:
    """The least that `mean_interval` spans for equal scores with this mean. It is no bound."""
    units, totals = table.numpy(force=True)[..., :2].sum(1).T
    low, high = totals / units.clip(min=1) * (delta / 2) ** (1 / units.clip(min=1))
    return low, 1 - high


def _lower_end(blocks: np.ndarray, delta: float) -> float:
    """The last candidate before the first one that its bettor fails to refute."""
    units, total = blocks[:, :2].sum(0)
    if units == 0:
        return 0.0
    screened = total / units - math.sqrt(-math.log(SCREENING * delta) / (2 * units))  # Hoeffding
    step = 1 / (64 * units**0.75)
    means = step * np.arange(max(math.ceil(screened / step), 1), total / units / step)
    refuted = _refuted(blocks, means, -math.log((1 - SCREENING) * delta))
    passed = means[np.logical_and.accumulate(refuted)]
    return max(float(passed.max(initial=screened)) - ROUNDING, 0.0)


def _refuted(blocks: np.ndarray, means: np.ndarray, nats: float) -> np.ndarray:
    """Whether betting that the scores exceed each of ``means`` ever wins ``nats``.

    The stakes follow STaR bets (sequential target-recalculating bets). They read only earlier
    blocks, and two imagined scores at the ends of the range keep the first ones modest. They are
    a tenth below that rule's, since they cannot adapt within a block.
    """
    before, total, squares = (blocks.cumsum(0) - blocks)[:, :3, None].transpose(1, 0, 2)
    widest = means * (1 - means)
    variances = (squares - 2 * total * means + before * means**2 + 2 * widest) / (before + 2)
    still_to_come = np.minimum(variances, widest) * (blocks[:, 0].sum() - before)
    eagerness, boldest = 2 * 0.9**2 / still_to_come, BOLDEST / means
    missing = np.full_like(means, nats)
    for eager, scores, counts in zip(eagerness, *_worst_scores(blocks), strict=True):
        stakes = np.minimum(np.sqrt(np.maximum(missing, 0) * eager), boldest)
        missing -= counts @ np.log(stakes * (scores[:, None] - means) + 1)
    return missing <= 0


def _worst_scores(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(blocks, 2) two scores and their counts, which win no more than any with these statistics."""
    count, total, squares, least = blocks.T
    mean = total / count
    above, variance = np.maximum(mean - least, 1e-12), np.maximum(squares / count - mean**2, 0)
    reach = np.minimum(variance / above, 1 - mean)
    share = np.where(above > 1e-12, above / (above + reach), 0)
    return np.stack([least, mean + reach], 1), count[:, None] * np.stack([1 - share, share], 1)
