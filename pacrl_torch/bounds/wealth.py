"""A lower bound on the mean of scores that have a floor but no ceiling, from the exact wealth.

For scores x ≥ f with mean at most m and a stake s > 0, Π(1 + s(x - f))/(1 + s(m - f)) is rarely
large. The logarithm tames a rare huge score, so no cap has to be chosen: see
docs/theory.md.
"""

import math
from collections.abc import Sequence

import numpy as np

from .betting import ROUNDING

# Scores are counted on this grid, which is finest near 0. The stakes are evenly spaced in log.
GRID = 0.02 * np.sinh(np.arange(-1200, 2001) * 0.01)
STAKES = np.geomspace(1e-5, 1e3, 65)


def histogram(scores: np.ndarray, blocks: np.ndarray, count: int) -> np.ndarray:
    """(count, grid) each block's scores, each shared between its two neighbours on the grid.

    That keeps its mean, and so can only lower its logarithmic wealth, which is concave.
    """
    scores = scores.clip(GRID[0], GRID[-1])
    below = (np.searchsorted(GRID, scores, "right") - 1).clip(max=len(GRID) - 2)
    upper = (scores - GRID[below]) / np.diff(GRID)[below]
    cells, size = blocks * len(GRID) + below, count * len(GRID)
    counts = np.bincount(cells, 1 - upper, size) + np.bincount(cells + 1, upper, size)
    return counts.reshape(count, len(GRID))


def lower_mean(counts: np.ndarray, floors: Sequence[float], delta: float, least: float) -> float:
    """A bound between ``least`` and 1 that exceeds the mean with probability at most δ.

    ``counts`` is (kinds, blocks, grid), a `histogram` for each kind of score of the same units.
    Each kind has a floor, of at most ``least``, and a mean that is at most the one in question.
    A block's kind and stake are those that would have done best on the blocks before it. The
    first kind is in all blocks; another is used once some blocks have shown it.
    """
    confidence, sizes = -math.log(delta), counts.sum(2)
    units = sizes[0].sum()
    if units == 0:
        return least
    bases = GRID[np.searchsorted(GRID, floors, "right") - 1]
    logs, forecasts = [], []
    for kind, size, base in zip(counts, sizes, bases, strict=True):
        used = kind.any(0)
        logs.append(kind[:, used] @ np.log1p(np.outer((GRID[used] - base).clip(min=0), STAKES)))
        # One imagined unit, half at each end, keeps the first stakes modest.
        imagined = (np.log1p(STAKES * (least - base)) + np.log1p(STAKES * (1 - base))) / 2
        before = (size.cumsum() - size)[:, None]
        rate = (logs[-1].cumsum(0) - logs[-1] + imagined) / (before + 1) - confidence / units
        forecast = base + np.expm1(rate) / STAKES
        forecasts.append(forecast if len(logs) == 1 else np.where(before > 0, forecast, -np.inf))
    kinds, stakes = np.divmod(np.concatenate(forecasts, 1).argmax(1), len(STAKES))
    blocks = np.arange(len(kinds))
    won, bet = np.stack(logs)[kinds, blocks, stakes].sum(), sizes[kinds, blocks]
    low, high = least, 1.0
    for _ in range(50):
        mean = (low + high) / 2
        refuted = won - bet @ np.log1p(STAKES[stakes] * (mean - bases[kinds])) > confidence
        low, high = (mean, high) if refuted else (low, mean)
    return max(low - ROUNDING, least)
