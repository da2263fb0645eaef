"""An episode's loss, averaged over a Gaussian posterior in closed form.

V is the posterior's random value, clipped to the range of returns. Each function gives, for each
episode, an upper bound on the mean of a loss in [0, B].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..bellman.windows import windows
from ..certificates.unit_losses import possible_returns
from ..data.episodes import Episodes
from ..data.ranges import ReturnRange
from ..features.base import FeatureMap
from ..features.rows import Rows
from ..models.base import Gaussian
from ..models.clipped import Clipped, clipped_normal


@dataclass(frozen=True)
class Targets:
    """The target of each episode's first state, which is known to lie in [lowest, highest].

    Where ``bootstraps`` is set it is returns + discounts · V(end state), clipped to that interval.
    """

    starts: Rows
    ends: Rows | None
    returns: Tensor
    discounts: Tensor
    lowest: Tensor
    highest: Tensor
    bootstraps: Tensor


def encode_targets(
    episodes: Episodes,
    features: FeatureMap,
    limits: ReturnRange,
    *,
    gamma: float,
    horizon: int | None,
    stationary: bool,
) -> Targets:
    """Cut one window from the start of every episode, and drop none."""
    data, cut = episodes.data, windows(episodes, gamma=gamma, horizon=horizon)
    lowest, highest = possible_returns(cut, limits)
    ends = features.encode(data.next_observations[cut.last]) if stationary else None
    starts = features.encode(data.observations[cut.first])
    bootstraps = cut.complete & (cut.discounts > 0) & stationary
    return Targets(starts, ends, cut.returns, cut.discounts, lowest, highest, bootstraps)


def expected_losses(posterior: Gaussian, targets: Targets, limits: ReturnRange) -> Tensor:
    """(episodes,) bounds on the mean squared gap between V and the target.

    A target that bootstraps has its square divided by 1 - γ^h; any other is taken at its worst.

    Clipping hides a value that lies far outside the range from the gradient. So each loss also
    has 2·E[overshoot]·(distance from the target to the end overshot), which continues the square
    along its tangent. It is never negative, and vanishes where the end is the right answer.
    """
    mean, variance = targets.starts @ posterior.mean, posterior.row_variance(targets.starts)
    value = clipped_normal(mean, variance, limits.low, limits.high)
    target = (targets.lowest + targets.highest) / 2
    # The worst target is an end of its interval: (|V - middle| + half the width)².
    half = targets.highest - target
    raised = clipped_normal(mean, variance, target, limits.high).mean
    distance = 2 * raised - target - value.mean
    losses = (value.mean - target).square() + value.variance + 2 * half * distance + half.square()
    if targets.ends is not None:
        expected, bootstrapped = _bootstrapped(posterior, targets, targets.ends, value, variance)
        target = torch.where(targets.bootstraps, expected, target)
        losses = torch.where(targets.bootstraps, bootstrapped / (1 - targets.discounts), losses)
    return losses + 2 * (value.above * (limits.high - target) + value.below * (target - limits.low))


def _bootstrapped(
    posterior: Gaussian, targets: Targets, ends: Rows, value: Clipped, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The target's mean, and a bound on E(target - V)² that is exact where nothing is clipped.

    By Stein's lemma a clipped Gaussian is P(inside) times that Gaussian, plus a remainder that is
    uncorrelated with the weights. Only the two remainders' covariance needs bounding.
    """
    ahead = targets.discounts.square() * posterior.row_variance(ends)
    shared = targets.discounts * posterior.row_covariance(targets.starts, ends)
    mean = targets.returns + targets.discounts * (ends @ posterior.mean)
    target = clipped_normal(mean, ahead, targets.lowest, targets.highest)
    own = target.inside.square() * ahead + value.inside.square() * variance
    linear = (own - 2 * target.inside * value.inside * shared).clamp_min(0)
    remainders = (target.variance + value.variance - own).clamp_min(0)
    return target.mean, (target.mean - value.mean).square() + linear + 2 * remainders
