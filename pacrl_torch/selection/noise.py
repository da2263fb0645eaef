"""A lower and an upper estimate of each Bellman error: the TD error less two estimates of noise.

A regression of the TD residuals leaves misses. Those of two nearby rows differ by chance, and
also because the error differs between their states. The lower estimate puts the whole difference
down to chance. The upper one puts down only a share: it compares what was unpredictable in the
two steps with the distance that lay between the states from the start. Where a state recurs that
distance is 0, and the two estimates agree.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from .dynamics import Surprises
from .nearby_rows import NearbyRows
from .regression.columns import mean_squares, totals
from .sample import EXAMPLE_ROWS, BellmanSample

DISTANCE_WEIGHT = 3.0  # of the squared distance between two states, beside that of their surprises
MOST_HIDDEN = 8.0  # a score's allowance for hidden error, in units of what neighbours show
MOST_GROUPS = 1024  # of blocks, whose spread gives the standard errors


@dataclass(frozen=True)
class Estimate:
    """Estimates of k Bellman errors.

    Attributes:
        distances: (k,) e, the mean square of the regression.
        errors: (k,) e + b̄.
        deviations: (groups, k) their sampling errors, as from `deviations`.
        ends: (2, k) a lower and an upper estimate.
        intervals: (k, 2) the ends, widened by their sampling errors.
        deterministic, unresolved: As in a `Choice`.
    """

    distances: Tensor
    errors: Tensor
    deviations: Tensor
    ends: Tensor
    intervals: Tensor
    deterministic: bool = False
    unresolved: float = 0.0


def remove_noise(
    sample: BellmanSample,
    regress: Callable[[Tensor | slice], Tensor],
    blocks: Tensor,
    *,
    delta: float,
    seed: int,
) -> Estimate:
    """Estimate the errors. `regress` fits the residuals of some rows; `blocks` are the rows'."""
    nearby, surprises = NearbyRows(sample, blocks), Surprises.of(sample, seed=seed)
    deterministic, unresolved = surprises.deterministic, nearby.unresolved()
    chance, recurs = nearby.gaps(surprises.steps), nearby.distances == 0
    chance /= chance + DISTANCE_WEIGHT * nearby.distances
    chance = chance.mul_(1 if deterministic else 1 - unresolved).masked_fill_(recurs, 1)
    # Under deterministic dynamics the estimate needs no regression, which only gives the part e.
    fits = regress(sample.examples(EXAMPLE_ROWS) if deterministic else slice(None))
    distances, misses = mean_squares(fits), _Misses(sample, None if deterministic else fits, nearby)
    upper, upper_spread = misses.errors(chance)
    lower, lower_spread = (0 * upper, upper_spread) if deterministic else misses.errors(None)

    # Rewards and a policy's draws are noisy too, however predictable the step was.
    rest, rewards = nearby.weights * (1 - chance) / len(blocks), surprises.rewards
    upper -= float(rest.sum()) * sample.draw_noise
    gaps = nearby.differences(rewards).square_().mul_(rest).sum() / 2
    reward_noise = gaps.minimum((upper - lower).min()).clamp_min(0)
    upper -= reward_noise

    if deterministic:
        # Where neighbours share what the model missed of the rewards, they also hide some of it.
        shown = (rest.sum() * rewards.var() - gaps).clamp_min(0)
        lower = least = upper = upper.clamp_min(0)
        errors, spread = upper + reward_noise.minimum(shown), upper_spread
    else:
        # The scores go up to halfway from one end to the other, and less far if states recur. If
        # neighbours show no error that the regression missed, there is no sign of finer error.
        least = lower.maximum(distances)
        upper, shown = upper.maximum(least), least - distances - lower_spread.norm(dim=0)
        way = (MOST_HIDDEN * shown.clamp_min(0) / (upper - least).clamp_min(1e-300)).median()
        way = way.minimum((nearby.weights * ~recurs).sum() / (2 * len(blocks)))
        errors, spread = least.lerp(upper, way), lower_spread.lerp(upper_spread, way)
    # Fine detail of the rewards may have passed for their noise.
    upper = upper + reward_noise.minimum(unresolved**0.5 * sample.data.rewards.var())
    upper = upper.maximum(errors)
    intervals = _intervals(lower, lower_spread, upper, upper_spread, delta)
    ends = torch.stack([least, upper])
    return Estimate(distances, errors, spread, ends, intervals, deterministic, unresolved)


class _Misses:
    """What any fits leave of the residuals, in units that let float32 hold their products."""

    def __init__(self, sample: BellmanSample, fits: Tensor | None, nearby: NearbyRows) -> None:
        self.td_errors, self.nearby = sample.td_errors, nearby
        self.units = sample.td_errors.sqrt().clamp_min(1e-30)
        self.residuals = self._in_units(sample.residuals)
        self.misses = self.residuals if fits is None else self.residuals - self._in_units(fits)
        self.faint = None if sample.coordinates.complete else nearby.faint_error(self.misses)

    def _in_units(self, columns: Tensor) -> Tensor:
        return columns.to(torch.float32, copy=True).contiguous().div_(self.units.float())

    def errors(self, chance: Tensor | None) -> tuple[Tensor, Tensor]:
        """(k,) errors and their `deviations`, if this share of each pair's gap is noise, or all.

        With misses m, a row's noise is Σ weight · share · m · (m - the neighbour's m).
        """
        nearby, misses = self.nearby, self.misses
        weights = nearby.weights if chance is None else nearby.weights * chance
        own = misses.new_ones(()) if chance is None else weights.sum(1, keepdim=True)
        common = nearby.sums(misses, weights)
        if self.faint is not None:
            common.addcmul_(self.faint, own)
        noise = (misses * own).sub_(common).mul_(misses)
        # A product of two rows varies with each of them, so it counts twice in the variance.
        terms = common.mul_(misses).addcmul_(self.residuals, self.residuals).sub_(noise)
        scale = self.units.square()
        return self.td_errors - scale * noise.mean(0), scale * deviations(terms, nearby.blocks)


def _intervals(low: Tensor, below: Tensor, high: Tensor, above: Tensor, delta: float) -> Tensor:
    """(k, 2) the two ends, each widened by its `deviations`.

    Squared errors have a long upper tail, which a sample may lack. As in Bernstein's inequality,
    the upper end allows for ln(2/δ) more groups of rows that are as lopsided as the worst.
    """
    quantile = -NormalDist().inv_cdf(delta / 2)
    unseen = math.log(2 / delta) * (above.amax(0) + above.amin(0)).clamp_min(0)
    low, high = low - quantile * below.norm(dim=0), high + quantile * above.norm(dim=0) + unseen
    return torch.stack([low.clamp_min(0), high], dim=1)


def deviations(terms: Tensor, blocks: Tensor) -> Tensor:
    """(groups, k) each group of blocks' centred share of the means of (n, k) terms.

    The norm of a column is a standard error, and so is the norm of the difference of two.
    """
    sums, counts = (part.double() for part in totals(terms, blocks % MOST_GROUPS, MOST_GROUPS))
    sums, counts = sums[counts > 0], counts[counts > 0]
    centred = sums - counts[:, None] * (sums.sum(0) / len(terms))
    return centred * (math.sqrt(len(counts) / max(len(counts) - 1, 1)) / len(terms))
