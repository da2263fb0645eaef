"""The certified interval for the value of the policy that logged the data."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..bounds.means import block_table, mean_interval, merge_tables, narrowest_interval
from ..data.splits import BLOCKS
from .approximate import Interval, within
from .declarations import reach
from .held_out import HeldOut, Outcome
from .horizon import Lengths, choose_value_horizon, length_table
from .sample import Sample
from .targets import Targets

ANCHOR_SHARE = 0.1  # of the policy value's δ, for the interval around the bootstrapped targets
NO_SCORES = torch.tensor([0, 0, 0, 1], dtype=torch.float64).expand(2, BLOCKS, 4)


def policy_interval(
    outcomes: Sequence[Outcome], others: Sequence[Sample], shares: Sequence[float], error: float
) -> Interval:
    """Intersect the interval of the logged rewards with one around the anchors' targets.

    The anchors' squared errors, weighted by ``shares``, add up to at most ``error``.
    """
    held = outcomes[0].held_out
    declared, limits, delta = held.declared, held.limits, held.delta("policy_value")
    share = 1.0 if declared.off_policy else ANCHOR_SHARE * declared.stationary
    low, high = whole = limits.low, limits.high
    if share < 1:
        folds = [*(outcome.held_out.sample for outcome in outcomes), *others]
        low, high = _from_rewards(folds, held, delta * (1 - share))
    pull = 1.0 if declared.off_policy else max(each.held_out.decay for each in outcomes)
    if pull and all(each.policy or "anchor" in each.bets for each in outcomes):
        tables, bias = list(map(_anchor_table, outcomes)), pull * math.sqrt(error)

        def around(interval: Callable[[Tensor, float], Interval]) -> Interval:
            ends = np.dot(shares, [interval(each, delta * share / len(tables)) for each in tables])
            least, most = _unscaled(ends, whole, held.sample.drift)
            return max(low, least - bias), min(high, most + bias)

        if around(narrowest_interval) != (low, high):  # or else betting is wasted time
            low, high = around(mean_interval)
    return within(low, whole), within(high, whole)


def _from_rewards(folds: Sequence[Sample], held: HeldOut, delta: float) -> Interval:
    """Bet on whole returns or, from stationary states, on the rewards of h steps over 1 - γ^h."""
    declared, limits = held.declared, held.limits
    horizon, guides = None, 0.0
    if declared.forgetting_time is not None:
        horizon = held.horizon
    elif declared.stationary:  # a few units choose h, and are not bet on
        guides = math.sqrt(sum(fold.census.units for fold in folds)) / 2
        cut = folds[0].kept(held.horizon)
        chosen = folds[0].is_kept(cut.units, guides)
        lengths = Lengths.of(length_table(cut.lengths[chosen], cut.terminated[chosen]))
        horizon = choose_value_horizon(lengths, declared.gamma, 0.5 / max(guides, 1))
    decay = 0.0 if horizon is None else declared.gamma**horizon

    def scores(cut: Targets) -> Tensor:
        if horizon is None:
            return cut.outcomes.T
        ends = cut.returns.new_tensor([[limits.high], [limits.low]])
        return torch.where(cut.continues, cut.returns, cut.possible.T - decay * ends)

    bounds = (limits.low - decay * limits.high, limits.high - decay * limits.low)
    if horizon is not None and limits.rewards is not None:
        least, most = map(float, reach(limits, declared.gamma, torch.tensor(horizon)))
        least, most = least - decay * max(limits.high, 0), most - decay * min(limits.low, 0)
        bounds = (max(bounds[0], least), min(bounds[1], most))
    tables = [
        _table(fold, horizon or held.horizon, scores, bounds, guides * (fold is folds[0]))
        for fold in folds
    ]
    ends = mean_interval(merge_tables(torch.stack(tables)), delta)
    low, high = _unscaled(ends, bounds, held.sample.drift)
    return low / (1 - decay), high / (1 - decay)


def _anchor_table(outcome: Outcome) -> Tensor:
    """Of the anchor's h-step targets, or of its values under a target policy."""
    held = outcome.held_out

    def scores(cut: Targets) -> Tensor:
        if outcome.policy is not None:
            return outcome.anchored(cut).first.mean.expand(2, -1)
        return outcome.anchored(cut).targets() if held.bootstraps else cut.outcomes.T

    return _table(held.sample, held.horizon, scores, (held.limits.low, held.limits.high))


def _table(
    sample: Sample,
    horizon: int | None,
    scores: Callable[[Targets], Tensor],
    bounds: Interval,
    left_out: float = 0.0,
) -> Tensor:
    """The `block_table` of ``scores``, (2, episodes) extremes. Lost episodes span the bounds."""

    def table(units: Tensor, ends: Tensor) -> Tensor:
        blocks = sample.blocks(units)
        if left_out:  # they go into one more block, which is dropped
            blocks = blocks.masked_fill(sample.is_kept(units, left_out), BLOCKS)
        return block_table(ends, blocks, BLOCKS + 1)[:, :BLOCKS]

    def measure(cut: Targets) -> Tensor:
        lowest, highest = (scores(cut) - bounds[0]) / (bounds[1] - bounds[0] or 1.0)
        ends = cut.mean_by_unit(torch.stack([lowest, 1 - highest]), lost=0)
        return table(cut.grouping[0], ends)

    found = sample.reduce(horizon, measure, NO_SCORES.to(sample.device), merge_tables)
    if len(sample.lost):
        lost = table(sample.lost, found.new_zeros(2, len(sample.lost)))
        found = merge_tables(torch.stack([found, lost]))
    return found


def _unscaled(ends: Interval, bounds: Interval, drift: float) -> Interval:
    width = bounds[1] - bounds[0]
    return bounds[0] + (ends[0] - drift) * width, bounds[0] + (ends[1] + drift) * width
