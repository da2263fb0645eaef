"""The certified interval for the value of the policy that logged the data."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..bounds.means import block_table, mean_interval, merge_tables
from ..data.splits import BLOCKS
from .declarations import reach
from .held_out import HeldOut, Outcome
from .horizon import Lengths, choose_value_horizon, length_table
from .sample import Sample
from .targets import Targets

ANCHOR_SHARE = 0.1  # of the policy value's δ, for the interval around the bootstrapped targets
NO_SCORES = torch.tensor([0, 0, 0, 1], dtype=torch.float64).expand(2, BLOCKS, 4)
Interval = tuple[float, float]


def policy_interval(
    outcomes: Sequence[Outcome], others: Sequence[Sample], shares: Sequence[float], error: float
) -> Interval:
    """Intersect the interval of the logged rewards with one around the anchors' targets.

    The anchors' squared errors, weighted by ``shares``, add up to at most ``error``.
    """
    held = outcomes[0].held_out
    declared, limits, delta = held.declared, held.limits, held.delta("policy_value")
    share = 1.0 if declared.off_policy else ANCHOR_SHARE * declared.stationary
    found = [(limits.low, limits.high)]
    if share < 1:
        folds = [*(outcome.held_out.sample for outcome in outcomes), *others]
        found.append(_from_rewards(folds, held, delta * (1 - share)))
    pull = 1.0 if declared.off_policy else max(each.held_out.decay for each in outcomes)
    if pull and all(each.policy or "anchor" in each.bets for each in outcomes):
        bias = pull * math.sqrt(error)
        ends = [_around_anchor(each, delta * share / len(outcomes)) for each in outcomes]
        low, high = (np.array(shares) @ np.array(ends)).tolist()
        found.append((low - bias, high + bias))
    lows, highs = zip(*found, strict=True)
    return min(max(lows), limits.high), max(min(highs), limits.low)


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
    low, high = _interval(merge_tables(torch.stack(tables)), bounds, delta, held.sample.drift)
    return low / (1 - decay), high / (1 - decay)


def _around_anchor(outcome: Outcome, delta: float) -> Interval:
    """An interval for the mean of the anchor's h-step targets, or of its values under a policy."""
    held, bounds = outcome.held_out, (outcome.held_out.limits.low, outcome.held_out.limits.high)

    def scores(cut: Targets) -> Tensor:
        if outcome.policy is not None:
            return outcome.anchored(cut).first.mean.expand(2, -1)
        return outcome.anchored(cut).targets() if held.bootstraps else cut.outcomes.T

    table = _table(held.sample, held.horizon, scores, bounds)
    return _interval(table, bounds, delta, held.sample.drift)


def _table(
    sample: Sample,
    horizon: int | None,
    scores: Callable[[Targets], Tensor],
    bounds: Interval,
    left_out: float = 0.0,
) -> Tensor:
    """The `block_table` of ``scores``, (2, episodes) extremes. Lost episodes span the bounds."""
    low, width = bounds[0], bounds[1] - bounds[0] or 1.0

    def table(units: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
        if left_out:
            chosen = ~sample.is_kept(units, left_out)
            units, lowest, highest = units[chosen], lowest[chosen], highest[chosen]
        return block_table(lowest, highest, sample.blocks(units), BLOCKS)

    def measure(cut: Targets) -> Tensor:
        lowest, highest = (scores(cut) - low) / width
        return table(
            cut.grouping[0], cut.mean_by_unit(lowest, lost=0), cut.mean_by_unit(highest, lost=1)
        )

    ones = torch.ones_like(sample.lost, dtype=torch.float64)
    found = sample.reduce(horizon, measure, NO_SCORES.to(sample.device), merge_tables)
    if len(sample.lost):
        found = merge_tables(torch.stack([found, table(sample.lost, 1 - ones, ones)]))
    return found


def _interval(table: Tensor, bounds: Interval, delta: float, drift: float) -> Interval:
    (low, high), width = mean_interval(table, delta), bounds[1] - bounds[0]
    return bounds[0] + (low - drift) * width, bounds[0] + (high + drift) * width
