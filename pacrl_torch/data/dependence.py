"""Tests of dependence that almost never reject by chance."""

import numpy as np

SHUFFLES, DEVIATIONS = 200, 7  # a dependence must beat every shuffle, and their mean by this much


def numbered(keys: np.ndarray) -> np.ndarray:
    """Equal numbers for equal keys, from 0 up."""
    return np.unique(keys, return_inverse=True)[1]


def exceeds(first: np.ndarray, second: np.ndarray, *, gap: float = 0.5) -> bool:
    """Whether one rate is far above another; by Hoeffding's inequality, wrongly with odds e⁻¹⁰."""
    if not len(second):
        return False
    excess = first.mean() - second.mean()
    return bool(excess >= gap and excess**2 >= 5 * (1 / len(first) + 1 / len(second)))


def depends(first: np.ndarray, second: np.ndarray, *, given: np.ndarray) -> bool:
    """Whether two codes depend on each other among rows that agree in ``given``.

    This is a permutation test of Pearson's statistic. It stops at the first shuffle to match it,
    or when a dozen show that it is far short of the margin.
    """
    if len(first) < 2:
        return False
    order = given.argsort(kind="stable")
    first, second, given = (numbered(codes[order]) for codes in (first, second, given))
    rows, columns = (numbered(given * (part.max() + 1) + part) for part in (first, second))
    row_sizes, column_sizes = np.bincount(rows)[rows], np.bincount(columns)[columns]
    generator = np.random.default_rng(0)

    def statistic(shuffle: np.ndarray) -> float:
        _, cell, sizes = np.unique(rows * len(rows) + second[shuffle], False, True, True)
        return float((sizes[cell] / row_sizes / column_sizes[shuffle]).sum())

    observed, shuffled = statistic(np.arange(len(rows))), []
    for _ in range(SHUFFLES):
        shuffled.append(statistic((given + generator.random(len(given))).argsort()))
        near = len(shuffled) == 12 and observed < np.mean(shuffled) + 3 * np.std(shuffled)
        if near or shuffled[-1] >= observed - 1e-9:
            return False
    # With few cells the statistic is a skewed χ², so the margin gains ten of its units.
    mean, variance = np.mean(shuffled), np.var(shuffled)
    unit = variance / max(2 * (mean - given.max() - 1), 1e-12)  # each value of `given` adds 1
    return bool(observed > mean + DEVIATIONS * np.sqrt(variance) + 10 * unit)
