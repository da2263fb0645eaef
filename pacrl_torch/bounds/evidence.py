"""Bets on counts, from which every check of the data is built.

Each function returns *evidence*: the logarithm of a bettor's wealth, whose mean is at most 1 if the
counts come from independent units. By Markov's inequality it exceeds x with probability e^-x at
most. Counts of different cells are treated as independent, as they are when the number of units is
Poisson. The number is in fact fixed, so the fullest cell, which the others determine, is left out.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

DECISIVE = math.log(1000)  # each of the ten tests may be wrong once in 1,000 times
_SHARPNESS = 4.0 ** np.arange(-2, 6)[:, None]
_TABULATED = 64


def pooled(evidence: ArrayLike) -> Any:
    """The evidence from splitting one's wealth evenly among bets, listed along the first axis."""
    values = np.asarray(evidence, float)
    return np.logaddexp.reduce(values) - math.log(len(values) or 1)


def too_equal(first: np.ndarray, second: np.ndarray, *, cells_per_unit: int = 1) -> float:
    """Evidence that two counts of each cell agree better than chance allows.

    The counts are (cells,), or (partitions, cells), whose bets are pooled. Given their sum, one
    count is binomial, and a fair coin gives the closest agreement. Where a unit adds to several
    cells, Hölder's inequality divides the evidence by their number.
    """
    totals, gaps = np.atleast_2d(first + second, np.abs(first - second))
    if totals.size:
        totals[np.arange(len(totals)), totals.argmax(1)] = 0
    totals, gaps, repeats = _distinct_pairs(totals, gaps, totals > 1)
    beyond = (1 + 2 * _SHARPNESS) ** -0.5 + (1 + totals % 2) * np.sqrt(2 / np.pi / totals)
    fair = np.where(totals > _TABULATED, beyond, _fair_closeness()[:, totals.clip(max=_TABULATED)])
    wealth = 0.1 + 0.9 * _closeness(totals, gaps) / fair
    return pooled((np.log(wealth) @ repeats).ravel() / cells_per_unit)


def too_small(sums: np.ndarray, squares: np.ndarray) -> float:
    """Evidence that independent vectors cancel too well, from their sums and summed outer products.

    It is a ratio of normal densities, each widened by 1 since the sums are whole numbers.
    """
    variances, axes = np.linalg.eigh(squares)
    models = np.array([[1], [0], [0.01], [0.1]]) * variances.clip(min=0) + 1
    densities = -(np.log(models) + (sums @ axes) ** 2 / models).sum(1) / 2
    return pooled(densities[1:] - densities[0])


def more_arrive(arrivals: np.ndarray, departures: np.ndarray) -> float:
    """Evidence that units arrive in some cells more often than they depart from them.

    The counts are (partitions, cells), and the partitions' bets are pooled.
    """
    arrivals, departures, repeats = _distinct_pairs(arrivals, departures, arrivals + departures > 0)
    stakes = np.array([0.05, 0.15, 0.4, 0.9])[:, None]
    won = arrivals * np.log1p(stakes) + departures * np.log1p(-stakes)
    wealth = [np.logaddexp(math.log(1 - share), math.log(share) + won) for share in (0.05, 0.5)]
    return pooled((np.concatenate(wealth) @ repeats).ravel() / 2)


def one_sided(terms: np.ndarray) -> np.ndarray:
    """(k,) evidence that (n, k) terms, clipped to [-1, 1], have a mean other than 0."""
    stakes = np.outer([-1, 1], [0.1, 0.35, 0.99]).reshape(-1, 1, 1)
    return pooled(np.log1p(terms.clip(-1, 1) * stakes).sum(1))


def too_regular(counts: np.ndarray) -> float:
    """Evidence that things occur in fixed multiples, which no mixture of Poisson counts does."""
    counts = np.sort(counts)[:-1]
    if len(counts) == 0 or counts[-1] == 1:
        return -math.inf
    # A positive Poisson count is a multiple of k with probability 1/k at most.
    multiples = [
        np.log(np.where(counts % k == 0, 1.9, 1 - 0.9 / (k - 1))).sum() for k in (2, 3, 5, 7)
    ]
    usual = int(np.bincount(counts[counts > 1]).argmax())
    # No mean gives one count more probability than this, and never count on less than 1/8.
    likeliest = max(1 / math.sqrt(2 * math.pi * usual) / (1 - 2 / (usual**2 + 5)), 1 / 8)
    alike = np.log(0.1 + 0.9 * (counts == usual) / likeliest).sum()
    price = math.log(usual * (usual - 1))  # for reading the count off the data
    return pooled([pooled(multiples), alike - price, spike(counts, usual) - price])


def spike(counts: np.ndarray, at: int) -> float:
    """Evidence that the count ``at`` is commoner than its two neighbours allow.

    Poisson probabilities satisfy 2p(r) ≤ t·p(r - 1)/r + (r + 1)·p(r + 1)/t for every t > 0.
    """
    tilts = math.sqrt(at * (at + 1)) * 2.0 ** np.arange(-6, 1)
    payoffs = np.stack([-tilts / at / 2, np.ones_like(tilts), -(at + 1) / tilts / 2], 1)
    seen = [np.count_nonzero(counts == at + offset) for offset in (-1, 0, 1)]
    return pooled(np.log1p(-0.9 * payoffs / payoffs.min(1, keepdims=True)) @ seen)


def share_above(successes: np.ndarray, trials: np.ndarray, most: np.ndarray | float) -> np.ndarray:
    """Chernoff's exponent for a binomial share above ``most``; 0 where it is not above."""
    most = np.clip(most, 1e-15, 1 - 1e-15)
    share = np.clip(successes / np.maximum(trials, 1e-300), most, 1 - 1e-15)
    return trials * (share * np.log(share / most) + (1 - share) * np.log((1 - share) / (1 - most)))


def _closeness(totals: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    return np.exp(-np.minimum(_SHARPNESS * (gaps - totals % 2) ** 2 / totals, 100))


@cache
def _fair_closeness() -> np.ndarray:
    """(sharpness, total) the mean closeness of the heads and tails of a fair coin."""
    table = np.ones((len(_SHARPNESS), _TABULATED + 1))
    for total in range(1, _TABULATED + 1):
        odds = [math.comb(total, heads) / 2**total for heads in range(total + 1)]
        gaps = np.abs(2 * np.arange(total + 1) - total)
        table[:, total] = _closeness(np.full_like(gaps, total), gaps) @ odds
    return table


def _distinct_pairs(
    first: np.ndarray, second: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of counts in the ``chosen`` cells, and (pairs, partitions) how often each occurs.

    Most cells have the same few small counts, so each pair is worked out once.
    """
    partitions, size = np.arange(len(first)), int(second.max(initial=0)) + 1
    codes = (first * size + second) * len(first) + partitions[:, None]
    codes, repeats = np.unique(codes[chosen], return_counts=True)
    pairs, own = np.divmod(codes, len(first))
    return *np.divmod(pairs, size), (own[:, None] == partitions) * repeats[:, None].astype(float)
