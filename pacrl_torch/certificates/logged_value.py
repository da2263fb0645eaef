"""The estimate of the logging policy's value, and its approximate interval. Neither is proved."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.hashing import hash_ids
from ..data.splits import FEWEST_STRETCHES
from .approximate import Interval, Scores
from .sample import MOST_KEPT, Sample

UNBOUNDED = (-math.inf, math.inf)


def logged_value(sample: Sample, function: Callable[[Tensor], Tensor]) -> tuple[float, Interval]:
    """The mean of V at first states, and an interval around that mean once returns correct it.

    A unit's score is V at its first state, plus the error of V against the logged return and V at
    the end. Where logs stop early that error recurs, and is divided by 1 - the mean discount.
    """
    declared, data = sample.declared, sample.first.data
    known = not (sample.first.unknown or declared.off_policy)  # a target has its own estimators
    if declared.forgetting_time is not None:  # the value is the mean reward over 1 - γ
        stretches = [part for part in data.rewards.tensor_split(FEWEST_STRETCHES) if len(part)]
        means = np.array([float(part.mean()) for part in stretches]) / (1 - declared.gamma)
        interval = Scores.of_mean(means).interval(declared.delta) if known else UNBOUNDED
        return float(function(data.observations).mean()), interval
    sums, kept = data.rewards.new_zeros(4), data.rewards.new_zeros(0, 3)
    for episodes in sample.batches():
        data, (returns, discounts) = episodes.data, episodes.returns(declared.gamma)
        going = (discounts * known).nonzero()[:, 0]
        ends = data.next_observations.index_select(0, episodes.ends[going])
        values = function(torch.cat([data.observations.index_select(0, episodes.starts), ends]))
        first, last = values.split([len(episodes), len(going)])
        targets = returns.index_add(0, going, discounts[going] * last)
        columns = torch.stack([first, targets, discounts, torch.ones_like(first)])
        columns = episodes.mean_by_unit(columns, lost="skip")
        sums += columns.sum(1)
        rows = torch.stack([hash_ids(episodes.grouping[0], 1).double(), *columns[:2]], 1)
        kept = _least(torch.cat([kept, rows]))
    *totals, units = sample.source.total(sums).tolist()
    estimate, target, discount = (total / units for total in totals)
    if not known:
        return estimate, UNBOUNDED
    firsts, returned = _least(sample.source.gather(kept))[:, 1:].T.numpy(force=True)
    recurring = 1 / max(1 - discount, 1e-12)
    # The units that were not kept are taken to vary as much as these.
    spread = Scores.of_mean(firsts + recurring * (returned - firsts)).influences
    scores = Scores(
        estimate + recurring * (target - estimate), spread * (len(spread) / units) ** 0.5
    )
    if declared.limits is not None and np.ptp(returned) == 0:  # the rule of three
        scores = replace(scores, noise=1.5 * declared.limits.width / len(returned))
    return estimate, scores.interval(declared.delta)


def _least(rows: Tensor) -> Tensor:
    """The `MOST_KEPT` rows with the least hash, which is their first column."""
    if len(rows) <= MOST_KEPT:
        return rows
    return rows[torch.from_numpy(rows[:, 0].numpy(force=True).argpartition(MOST_KEPT)[:MOST_KEPT])]
