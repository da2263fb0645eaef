"""The least and the greatest returns that the logs show."""

import math
from typing import NamedTuple

import numpy as np

from ..bellman.windows import returns_to_go
from ..certificates.approximate import Interval
from ..certificates.sample import Sample
from .equations import gathered, host, total


class Extremes(NamedTuple):
    """What the logs show of returns.

    Attributes:
        seen: the least and the greatest return-to-go.
        possible: the range of returns whose rewards lie between the logged ones.
        worst: the least return of an episode, if it got the least reward after a truncation.
        cut_off: the mean discount at which an episode is truncated; 0 if it terminates.
    """

    seen: Interval
    possible: Interval
    worst: float
    cut_off: float

    @staticmethod
    def of(sample: Sample) -> "Extremes":
        """Read them from the logs."""
        gamma, horizon = sample.declared.gamma, sample.declared.finite_horizon or math.inf
        parts, by_episode = [], []
        for episodes in sample.batches():
            both = host(returns_to_go(episodes, gamma)), host(episodes.data.rewards)
            parts.append([[x.min() for x in both], [x.max() for x in both]])
            discounts = gamma ** host(episodes.lengths) * host(~episodes.terminated)
            by_episode.append((both[0][host(episodes.starts)], discounts))
        ends = gathered(sample, np.array(parts).reshape(-1, 2, 2))
        (low, least), (high, most) = ends[:, 0].min(0), ends[:, 1].max(0)
        steps = min(horizon, 1e100) if gamma == 1 else (1 - gamma**horizon) / (1 - gamma)
        possible = min(least, least * steps), max(most, most * steps)
        worst, cut_off = [low], np.zeros(1)
        for returns, discounts in by_episode:
            worst.append((returns + discounts * possible[0] * (gamma < 1)).min())
            cut_off += discounts.sum() / sample.census.episodes
        least = gathered(sample, np.array(worst)).min()
        return Extremes((low, high), possible, least, total(sample, cut_off)[0])
