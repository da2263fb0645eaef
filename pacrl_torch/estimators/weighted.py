"""The estimators that weight logged episodes by the ratios of the two policies' probabilities."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..certificates.approximate import Scores
from ..certificates.sample import Sample
from ..data.episodes import Episodes
from ..models.policy import Target
from .equations import gathered, host, total, unit_shares
from .linear import Linear
from .model import Model
from .ratios import ratios_of

WEIGHTED = (
    "importance_sampling",
    "weighted_importance_sampling",
    "doubly_robust",
    "weighted_doubly_robust",
)


class _Rows(NamedTuple):
    """One batch as the weighted estimators need it, with the residuals of a model."""

    episodes: Episodes
    first: np.ndarray
    targets: np.ndarray  # (2, n) the discounted rewards, and the discounted residuals
    weights: np.ndarray


def weighted_scores(
    sample: Sample, halves: Sequence[Sample], models: Sequence[Model], policy: Target | None
) -> dict[str, Scores]:
    """Per-decision importance sampling and the doubly robust estimate, plain and normalised.

    Each step's weights are normalised by their mean, in which an ended episode keeps its last.
    """

    def read() -> Iterable[_Rows]:
        for half, model in zip(halves, models, strict=True):
            for episodes in half.batches():
                fitted, decay = model.read(episodes), sample.declared.gamma ** host(episodes.steps)
                own = isinstance(model.equations, Linear) and policy is not None
                residuals = fitted.residuals * fitted.inflation**own
                targets = decay * np.stack([host(episodes.data.rewards), residuals])
                shares = unit_shares(episodes)[1]
                weights = ratios_of(episodes, policy).weights * shares[host(episodes.owner)]
                yield _Rows(episodes, fitted.first * shares, targets, weights)

    kept, longest = None if sample.whole is None else list(read()), sample.census.longest
    sums = np.zeros((3, longest + 1))
    for episodes, _, targets, weights in kept or read():
        steps, size = host(episodes.steps), longest + 1
        sums += [np.bincount(steps, weights * each, size) for each in (1, *targets)]
        sums[0] += np.bincount(host(episodes.lengths), weights[host(episodes.ends)], size).cumsum()
    sums = total(sample, sums)
    norms = np.where(sums[0] > 1e-280, sums[0], math.inf)
    means = sums[1:] / norms
    after = np.cumsum((means / norms)[:, ::-1], 1)[:, ::-1]  # what an ended episode's weight moves
    parts = [np.zeros((0, 5))]
    for episodes, first, targets, weights in kept or read():
        steps, starts = host(episodes.steps), host(episodes.starts)
        odds = weights / (norms[steps] - weights).clip(min=1e-9 * norms[steps])  # if left out
        centred = np.add.reduceat(odds * (targets - means[:, steps]), starts, 1)
        centred -= weights[host(episodes.ends)] * after[:, host(episodes.lengths)]
        columns = np.stack([first, *np.add.reduceat(weights * targets, starts, 1), *centred], 1)
        parts.append(np.add.reduceat(columns, np.flatnonzero(host(episodes.leads))))
    first, returns, residuals, *influences = gathered(sample, np.concatenate(parts)).T
    start = Scores.of_mean(first)
    found = (
        Scores.of_mean(returns),
        Scores(float(means[0].sum()), influences[0]),
        Scores.of_mean(first + residuals),
        Scores(start.value + float(means[1].sum()), start.influences + influences[1]),
    )
    return dict(zip(WEIGHTED, found, strict=True))
