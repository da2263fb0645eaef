"""A certified value without logged probabilities, where Markov states recur.

Robust dynamic programming bounds every action value, and weights that balance the logged flow
then bound the policy's value more tightly. docs/theory.md has the proofs. A state or an
action that the logs lack gets the worst case, so the bounds hold whatever the states are.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from ..bellman.solver import solver
from ..bounds.betting import ROUNDING
from ..certificates.sample import Sample
from .equations import gathered, host
from .table import Table

ROBUST_SHARE = 0.3  # of δ; the weights get the rest
STAKES = 4.0 ** np.arange(-4, 4)
MOST_WORK = 4e7  # cells times sweeps. Every sweep is valid, and later ones are only tighter
FEWEST_PILOT_ROWS = 2


class Cells(NamedTuple):
    """The logged rows, summed by part, pair and next state, in the order of the pairs.

    The last pair is a step from nowhere to each unit's first state, without reward or discount.
    """

    pair: np.ndarray
    state: np.ndarray
    discount: np.ndarray
    later: np.ndarray
    rows: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray
    least: np.ndarray
    most: np.ndarray


def finite_bounds(parts: Sequence[Sample], table: Table, *, delta: float) -> tuple[float, float]:
    """Bounds on the value of the table's policy, as shares of the range.

    ``parts`` are a pilot and the rest. ``table`` lists the states of both, with their steps.
    """
    declared, cells, chances = parts[0].declared, _cells(parts, table), table.chances
    limits, ranges = declared.bounded, np.zeros((2, chances.size + 1))
    ranges += [[limits.low], [limits.high]]
    if declared.finite_horizon is not None:
        steps = table.listed[:, -1].long().repeat_interleave(table.actions)
        for ends, end in zip(ranges, declared.tail(steps), strict=True):
            ends[: len(steps)] = host(torch.as_tensor(end))
    low, high = ranges / limits.width
    mirrored, each = cells._replace(mean=-cells.mean, least=-cells.most), delta * ROBUST_SHARE / 2
    least = robust_values(cells, low, high, chances, each)
    most = -robust_values(mirrored, -high, -low, chances, each)
    lower, upper = least[-1], most[-1]
    if all(part.census.units for part in parts):
        growth = parts[1].census.units / parts[0].census.units
        weights, margin = balanced(cells, high - low, chances, growth, delta / 2 - each)
        lower = max(lower, weighted_value(cells, chances, weights, least, most) - margin)
        upper = min(upper, weighted_value(cells, chances, weights, most, least) + margin)
    return float(lower - low[-1]) - ROUNDING, float(upper - low[-1]) + ROUNDING


def robust_values(
    cells: Cells, low: np.ndarray, high: np.ndarray, chances: np.ndarray, delta: float
) -> np.ndarray:
    """(pairs + 1,) lower bounds on Q, and last on the value, that all hold but for δ.

    Each pair bets on its targets r + γV(s′). Its wealth rises with V, so a lower bound on V may
    stand in for the truth, and each sweep's bounds feed the next.
    """
    pairs, begins, owner = np.unique(cells.pair, return_index=True, return_inverse=True)
    confidence = math.log(2 * len(pairs) * (1 + math.log(len(pairs))) ** 2 * len(STAKES) / delta)
    rows, bounds, floor = np.add.reduceat(cells.rows, begins), low.copy(), low[pairs]
    stakes = STAKES[:, None] / (high - low)[pairs].clip(min=1e-9)
    for _ in range(max(int(MOST_WORK / (len(owner) + 4 * len(pairs) * len(STAKES) + 1e4)), 20)):
        values = (chances * bounds[:-1].reshape(chances.shape)).sum(1)
        ahead = cells.discount * values[cells.state] - floor[owner]
        mean = np.add.reduceat(cells.rows * (cells.mean + ahead), begins) / rows
        gaps = cells.mean + ahead - mean[owner]
        scatter = np.add.reduceat(cells.scatter + cells.rows * gaps**2, begins)
        least = np.minimum.reduceat(cells.least + ahead, begins)
        usable = 1 + stakes * least > 1e-9
        level = np.where(usable, 1 + stakes * mean, 1)
        drop = np.where(usable, stakes * (mean - least) / level, 0.5).clip(1e-4, 1 - 1e-15)
        cost = (-np.log1p(-drop) - drop) / drop**2 * (stakes / level) ** 2 * scatter
        found = usable * (level * np.exp(-(confidence + cost) / rows) - 1) / stakes
        rise = (np.minimum(floor + found.max(0), high[pairs]) - bounds[pairs]).clip(min=0)
        bounds[pairs] += rise
        if rise.max() < 1e-6:
            break
    return bounds


def balanced(
    cells: Cells, spans: np.ndarray, chances: np.ndarray, growth: float, delta: float
) -> tuple[np.ndarray, float]:
    """(pairs + 1,) a weight for the later rows, and a bound on their weighted Bellman errors.

    The weights depend on those rows. So they are the mean of a Gaussian posterior, which pays its
    divergence from a prior around the pilot's weights. ``spans`` are the widths of each pair's
    range, and ``growth`` is how many more units follow the pilot.
    """
    pilot, rows = (np.bincount(cells.pair, cells.rows * (cells.later == k)) for k in (0, 1))
    kept = pilot >= FEWEST_PILOT_ROWS
    kept[-1] = True
    guess = _flow_weights(cells, chances, 0, pilot * kept) / growth
    kept &= guess > 0
    weights = _flow_weights(cells, chances, 1, rows * kept)
    squares = spans[kept].clip(min=1e-9) ** 2
    guess, expected = guess[kept], pilot[kept] * growth * squares
    doubt = guess * np.sqrt(2 / pilot[kept])
    doubt[-1] = 1e-9 * guess[-1]  # the number of units is known

    def margin(scale: float, rows: np.ndarray, weights: np.ndarray, gaps: np.ndarray) -> float:
        variance = (scale * doubt) ** 2 + 2 * scale * doubt / np.sqrt(expected)
        divergence = (scale * gaps) ** 2 / (2 * variance) + np.log1p(rows * variance / 4) / 2
        return float(scale * rows @ weights**2 / 8 + (divergence.sum() - math.log(delta)) / scale)

    scales = math.sqrt(-8 * math.log(delta) / (expected @ guess**2)) * 1.3 ** np.arange(12)
    scale = min(scales, key=lambda each: margin(each, expected, guess, doubt))
    return weights, margin(scale, rows[kept] * squares, weights[kept], weights[kept] - guess)


def weighted_value(
    cells: Cells, chances: np.ndarray, weights: np.ndarray, short: np.ndarray, over: np.ndarray
) -> float:
    """Σ wr, and the flow that the weights fall ``short`` of or go ``over``, valued at those Q."""
    carried = weights[cells.pair] * cells.rows * cells.later
    arrivals = np.bincount(cells.state, carried * cells.discount, len(chances))
    left = (chances * arrivals[:, None]).flatten() - np.bincount(cells.pair, carried)[:-1]
    return float(carried @ cells.mean + left @ np.where(left > 0, short[:-1], over[:-1]))


def _flow_weights(cells: Cells, chances: np.ndarray, later: int, rows: np.ndarray) -> np.ndarray:
    """Weights under which the ``rows`` of each pair carry the policy's share of what arrives."""
    size, actions = chances.shape
    shares = np.append(chances, 1) * (rows > 0) / rows.clip(min=1)
    flows = shares[cells.pair] * cells.rows * cells.discount * (cells.later == later)
    moves = sparse.csr_array((flows, (cells.state, cells.pair // actions)), (size, size + 1))
    system = sparse.eye_array(size) - (1 - 1e-7) * moves[:, :size]
    visits = solver(system.tocsr(), near=np.copy)(moves[:, [size]].toarray()[:, 0])
    return shares * np.append(visits.clip(min=0).repeat(actions), 1)


def _cells(parts: Sequence[Sample], table: Table) -> Cells:
    size, declared = len(table.chances) + 1, parts[0].declared
    keys, sums = np.zeros(0, np.int64), np.zeros((0, 5))
    for later, part in enumerate(parts):
        for episodes in part.batches():
            data = episodes.data
            first = table.index(data.observations[episodes.starts[episodes.leads]])
            ahead = np.where(host(data.terminations), size - 1, table.index(data.next_observations))
            steps = table.pair_index(data.observations, data.actions) * size + ahead
            fresh = np.append(steps, table.chances.size * size + first) * 2 + later
            paid = np.append(host(data.rewards), 0.0 * first) / declared.bounded.width
            rows = np.stack([paid**0, paid, paid**2, paid, paid], 1)
            keys, sums = _merged(np.append(keys, fresh), np.concatenate([sums, rows]))
    keys, sums = _merged(gathered(parts[0], keys), gathered(parts[0], sums))
    (pair, state), (count, paid, squares, least, most) = np.divmod(keys // 2, size), sums.T
    discount = np.where(pair == table.chances.size, 1, declared.gamma * (state < size - 1))
    scatter = (squares - paid**2 / count).clip(min=0)
    state = state.clip(max=size - 2)
    return Cells(pair, state, discount, keys % 2, count, paid / count, scatter, least, most)


def _merged(keys: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Add up the first three columns of equal keys, and keep the least and most of the others."""
    order = keys.argsort()
    keys, begins = np.unique(keys[order], return_index=True)
    ways = (np.add, np.add, np.add, np.minimum, np.maximum)
    columns = [way.reduceat(each[order], begins) for way, each in zip(ways, sums.T, strict=True)]
    return keys, np.stack(columns, 1)
