"""The estimators of a policy's value. Each gives a score for each unit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..certificates.approximate import Scores
from ..certificates.sample import Sample
from ..certificates.support import Support
from ..data.episodes import Episodes
from ..data.hashing import mix
from ..features.base import FeatureMap
from ..models.policy import Target
from .coverage import Gaps, gaps_of
from .equations import gathered, host, total, unit_shares
from .linear import Linear
from .model import Model
from .ratios import has_ratios, previous, ratios_of, running_sum, uncovered_share, weights_last
from .table import Table

MODELLED = ("auto", "direct", "marginalised")
WEIGHTED = ("importance_sampling", "weighted_importance_sampling")
ROBUST = ("doubly_robust", "weighted_doubly_robust")
ESTIMATORS = (*MODELLED, *WEIGHTED, *ROBUST)
REFUTED = 3.7  # standard deviations by which the past must predict a residual
ALIKE, CELLS = 4.5, 2**16  # the same for a sum over so many cells, whose tail is heavier
PERIODS = 4  # of a finite horizon, which are tested for one law; the last step is one more


@dataclass(frozen=True)
class Solved:
    """The estimators that rest on a table or on features, by name, before `widened`.

    Attributes:
        fallback: what the interval of "auto" must also hold, since the model may be wrong.
        model: fitted to all the data.
    """

    scores: dict[str, Scores]
    fallback: Scores
    gaps: Gaps
    support: Support
    model: Model


class _Rows(NamedTuple):
    """One batch as the weighted estimators need it, with the residuals of a model."""

    episodes: Episodes
    first: np.ndarray
    targets: np.ndarray  # (2, n) the discounted rewards, and the discounted residuals
    weights: np.ndarray


def estimate(
    sample: Sample, halves: Sequence[Sample], policy: Target | None, features: FeatureMap | None
) -> Solved:
    """Estimate a policy's value in every way. None is the policy that logged the data."""
    weighted, (model, whole) = (
        has_ratios(sample, policy),
        checked_model(sample, halves, policy, features),
    )
    table = model.equations if isinstance(model.equations, Table) else None
    excluded = uncovered_share(sample, policy, table) if weighted and policy else 0.0
    others = [model, model]
    # A table fits rare pairs exactly, so only the other fold's shows its errors. Features are few
    # beside the rows, and suffer more from half the data than from correcting on their own.
    if policy and all(half.census.rows for half in halves) and weighted == bool(table):
        others = [Model.fit(half, policy, features, timed=model.equations.timed) for half in halves]
    direct = Scores(model.value, whole.influences)
    scores = {"direct": direct, "marginalised": replace(direct, value=whole.corrected)}
    gaps = gaps_of(model, excluded, whole.length)
    best = replace(scores["marginalised"], noise=gaps.noise)
    fallback, markov = best, not (table and whole.remembers)
    if weighted:
        scores |= weighted_scores(sample, halves, others[::-1], policy)
        robust, doubted = scores["weighted_doubly_robust"], whole.remembers or not table
        if doubted or policy is None or weights_last(sample, policy):
            best, fallback = blend(best, robust, doubted=doubted)
        markov = not (table and fallback is robust)
    elif not table:  # a smaller model of half the data shows how much the features matter
        doubt = abs(sum(other.value for other in others) / 2 - model.value)
        fallback = replace(best, below=doubt, above=doubt)
    elif whole.remembers:
        fallback = replace(best, below=math.inf, above=math.inf)
    effective, discounted = whole.effective * (1 - gaps.share), sample.declared.gamma < 1
    support = Support(gaps.share, effective, gaps.lacking, markov, discounted)
    return Solved({"auto": best} | scores, fallback, gaps, support, model)


def checked_model(
    sample: Sample, parts: Sequence[Sample], policy: Target | None, features: FeatureMap | None
) -> tuple[Model, "_Reading"]:
    """A model with its reading. A table gets a law for each step if its residuals ask for it."""
    known = policy if has_ratios(sample, policy) else None
    reading = _Reading(model := Model.fit(sample, policy, features), parts, known)
    if isinstance(model.equations, Table) and reading.changes:
        reading = _Reading(model := Model.fit(sample, policy, features, timed=True), parts, known)
    return model, reading


def blend(model: Scores, robust: Scores, *, doubted: bool) -> tuple[Scores, Scores]:
    """Move from the model's estimate toward the unbiased one, as far as a bias is likely.

    A model that is not in doubt is left only for what the logs lack, or for a gap that chance
    explains the more rarely the noisier the other estimate is. Also returns the fallback.
    """
    gap = robust - replace(model, noise=0.0)
    noise = max(gap.variance, 1e-300)
    rarely = 0.2 if doubted else 1e-4 * min(max(model.variance / noise, 1e-6), 1)
    shown = gap.value**2 - (gap if doubted else robust - model).margin(rarely) ** 2
    bias = max(shown, model.variance if doubted else model.noise**2)
    share = bias / (bias + noise)
    influences = model.influences + share * gap.influences
    value, rest = model.value + share * gap.value, 1 - share
    both = Scores(value, influences, rest * model.noise, members=rest * model.members)
    return both, robust if doubted or shown > 0 else both


class _Reading:
    """One pass of a model over its own data.

    Attributes:
        influences, corrected: of the marginalised estimate.
        remembers, changes: whether the past, or what the logger knew, predicts a residual;
            whether the step does.
        length, effective: the discounted steps of an episode; as in `Support`.
    """

    def __init__(self, model: Model, halves: Sequence[Sample], policy: Target | None) -> None:
        sample = model.equations.sample
        self._cells, parts = np.zeros((2, 3, CELLS)), [np.zeros((0, 13 + PERIODS))]
        parts += [self._units(model, e, policy) for half in halves for e in half.batches()]
        units = gathered(sample, np.concatenate(parts))
        first, correction, errors, rows, length, weights, squares = units.T[:7]
        first = first * (sample.first_states is None)
        self.influences = (first - first.mean()) / len(units) + errors - errors.mean()
        self.corrected, self.length = model.value + correction.sum(), float(length.mean())
        spread = weights.sum() ** 2 / max(squares.sum() * rows.sum(), 1e-300)
        self.effective = float(len(units) * spread)
        tests = units[:, 7:]
        refuted = np.abs(tests.sum(0)) > REFUTED * np.sqrt(np.square(tests).sum(0))
        # Rows that share their pair and the one before it must not share their errors too.
        sums, squares, fourths = total(sample, self._cells).swapaxes(0, 1)
        spreads = np.sqrt(2 * (squares**2 - fourths).sum(1).clip(min=1e-300))
        alike = (sums**2 - squares).sum(1) > ALIKE * spreads
        self.remembers, self.changes = (
            bool(refuted[:5].any() or alike.any()),
            bool(refuted[5:].any()),
        )

    def _units(self, model: Model, episodes: Episodes, policy: Target | None) -> np.ndarray:
        equations, steps = model.equations, host(episodes.steps)
        fitted, (units, shares) = model.read(episodes), unit_shares(episodes)
        residuals, surprises = fitted.residuals, fitted.surprises
        errors = (fitted.errors * fitted.weights).sum(1)
        # What the shrinkage leaves in a process without noise is no evidence.
        floor = 1e-3 * max(np.abs(model.values).max(), 1e-300)
        residuals, surprises = (x * (np.abs(x) > floor) for x in (residuals, surprises))
        if isinstance(equations, Table):
            pairs = equations.pair_index(episodes.data.observations, episodes.data.actions)
            cells = mix(previous(pairs, episodes, -1) * len(equations.counts) + pairs) % CELLS
            for sums_of, x in zip(self._cells, (residuals, surprises), strict=True):
                sums_of += [np.bincount(cells, power, CELLS) for power in (x, x * x, (x * x) ** 2)]
        earlier = previous(running_sum(residuals, episodes), episodes, 0)
        tests = [x * previous(x, episodes, 0) for x in (residuals, surprises)]
        tests += [residuals * earlier]
        tests += [residuals * (x.clip(max=3) - 1) for x in ratios_of(episodes, policy)[:2]]
        horizon = equations.steps or math.inf
        period = np.where(steps + 1 == horizon, PERIODS, steps * PERIODS // horizon)
        tests += [residuals * (period == k) * (horizon < math.inf) for k in range(PERIODS + 1)]
        owner, weights = host(episodes.owner), fitted.weights[:, 0]
        decay = equations.sample.declared.gamma**steps * shares[owner]
        sums = [errors, errors * fitted.inflation, steps * 0 + 1, decay, weights, weights**2]
        begins = host(episodes.starts[episodes.leads])
        columns = [np.bincount(units, shares * fitted.first)]
        columns += [np.add.reduceat(each, begins) for each in sums]
        return np.stack(columns + [np.add.reduceat(each, begins) for each in tests], 1)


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
    return dict(zip((*WEIGHTED, *ROBUST), found, strict=True))
