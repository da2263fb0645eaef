"""A policy's estimates by every estimator, and the default among them.

The default starts from a model of the task: a table where states recur, and else a learnt
simulator. Its interval allows for the model's errors, and for the steps that the logs lack.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..certificates.approximate import Scores, within
from ..certificates.sample import Sample
from ..certificates.support import Support
from ..features.base import FeatureMap
from ..models.policy import ContinuousPolicy, Target, TargetPolicy
from .coverage import Gaps, gaps_of
from .extremes import Extremes
from .model import Model
from .ratios import has_ratios, uncovered_share, weights_last
from .residuals import Reading, checked_model
from .simulation.rollouts import Simulated, simulate
from .table import Table, tabular
from .weighted import WEIGHTED, weighted_scores

MODELLED = ("auto", "direct", "marginalised")
ESTIMATORS = (*MODELLED, *WEIGHTED)
MOST_FITTED_ROWS = 2**18  # times policies, for each policy's check to get a fit of its own
WHOLE = 0.05  # the mean discount at a truncation, below which logs show whole returns


@dataclass(frozen=True)
class Estimates:
    """For a policy in a table, or for the logger, which is None. Each is computed when needed."""

    sample: Sample
    halves: Sequence[Sample]
    policy: Target | None
    features: FeatureMap | None
    extremes: Extremes

    @property
    def names(self) -> tuple[str, ...]:
        """Of the estimators that the logs allow."""
        return ESTIMATORS if has_ratios(self.sample, self.policy) else MODELLED

    def named(self, estimator: str) -> tuple[Scores, Scores]:
        """An estimator's scores, and others that its interval must also hold."""
        if estimator not in self.names:
            raise ValueError(
                f"estimator={estimator!r} needs action_probabilities in the data and, for "
                "continuous actions, a policy that returns a distribution. Leave estimator out."
            )
        if estimator != "auto":
            found = (self._weighted if estimator in WEIGHTED else self._modelled)[estimator]
            return (self._widened(found, self.gaps),) * 2
        best, fallback, gaps = self._default
        best = replace(best, value=within(best.value, self.extremes.possible))
        return self._widened(best, gaps), self._widened(fallback, gaps)

    @property
    def model(self) -> Model:
        """The table of all the data, or its linear action values."""
        return self._solved[0]

    @cached_property
    def gaps(self) -> Gaps:
        """The steps that the logs lack."""
        if self._table is None:
            return Gaps()
        return gaps_of(self.model, self._table, self._excluded * self._solved[1].length)

    def check_probabilities(self) -> float:
        """Refuse logged probabilities that cannot be right, and return `uncovered_share`."""
        return self._excluded

    @cached_property
    def support(self) -> Support:
        """How far the logs cover the policy."""
        (best, fallback, _), reading = self._default, self._solved[1]
        return self._support(reading.effective, markov=self._table is None or fallback is best)

    @cached_property
    def _excluded(self) -> float:
        if self.policy is None or not has_ratios(self.sample, self.policy):
            return 0.0
        return uncovered_share(self.sample, self.policy, self._table)

    @cached_property
    def _solved(self) -> tuple[Model, Reading]:
        return checked_model(self.sample, self.halves, self.policy, self.features)

    @property
    def _table(self) -> Table | None:
        return self.model.equations if isinstance(self.model.equations, Table) else None

    @property
    def _modelled(self) -> dict[str, Scores]:
        model, reading = self._solved
        values = {"direct": model.value, "marginalised": reading.corrected}
        return {name: Scores(value, reading.influences) for name, value in values.items()}

    @cached_property
    def _weighted(self) -> dict[str, Scores]:
        # A table fits rare pairs exactly, so only the other fold's shows its errors. Features are
        # few beside the rows, and suffer more from half the data than from correcting on their own.
        models, table = [self.model] * 2, self._table
        if self.policy and table and all(half.census.rows for half in self.halves):
            models = [Model.fit(x, self.policy, None, timed=table.timed) for x in self.halves[::-1]]
        return weighted_scores(self.sample, self.halves, models, self.policy)

    @cached_property
    def _default(self) -> tuple[Scores, Scores, Gaps]:
        """The estimate, one that its interval must hold, and what both lack."""
        best = fallback = replace(self._modelled["marginalised"], noise=self.gaps.noise)
        doubted = self._table is None or self._solved[1].remembers
        if has_ratios(self.sample, self.policy):
            if doubted or self.policy is None or weights_last(self.sample, self.policy):
                robust = self._weighted[WEIGHTED[-1]]
                if self.extremes.cut_off >= WHOLE and robust.variance < best.variance:
                    # After a truncation it rests on the model, whose noise it does not show.
                    robust = replace(robust, influences=best.influences)
                best, fallback = blend(best, robust, doubted=doubted)
        elif self._table is None:  # fits to half the data show how much the features matter
            fits = [Model.fit(x, None, self.features).value for x in self.halves if x.census.rows]
            doubt = abs(sum(fits) / len(fits) - self.model.value)
            fallback = replace(best, below=doubt, above=doubt)
        elif doubted:
            fallback = _unbounded(best)
        return best, fallback, self.gaps

    def _support(self, effective: float, *, markov: bool) -> Support:
        share, discounted = self.gaps.share, self.sample.declared.gamma < 1
        return Support(share, effective * (1 - share), self.gaps.lacking, markov, discounted)

    def _widened(self, scores: Scores, gaps: Gaps) -> Scores:
        """Give the worst case to the steps that the logs lack.

        Without a declared range, that is taken from twice the spread of the logged returns.
        """
        limits, lacking = self.sample.declared.limits, gaps.systematic
        low, high = self.extremes.seen
        if low == high:  # no spread shows, so use the rule of three
            lacking += 3 / max(self.support.effective_episodes, 1)
        if lacking > 0.5 and limits is None:
            return _unbounded(scores)
        half = (high - low) / 2
        low, high = min(low - half, self.extremes.worst), high + half
        low, high = (low, high) if limits is None else (limits.low, limits.high)
        # A model credits those steps with its guess, and importance weights with about the mean.
        credits = (low, high) if gaps.assumed is None else (gaps.assumed, scores.value)
        below, above = (lacking * max(x, 0) for x in (max(credits) - low, high - min(credits)))
        return replace(scores, below=scores.below + below, above=scores.above + above)


@dataclass(frozen=True)
class SimulatedEstimates(Estimates):
    """For a policy where states do not recur.

    Attributes:
        control: the logger's, if its values stand in for the policy's in the doubly robust check.
            That check stays unbiased, and needs no fit of its own.
    """

    policy: Target
    simulated: Simulated
    control: Estimates | None

    @cached_property
    def gaps(self) -> Gaps:
        return self.simulated.gaps

    @cached_property
    def support(self) -> Support:
        # Episodes of the policy itself would have the noise of the influences, and no other.
        scores = self.simulated.scores
        own = float(scores.influences @ scores.influences)
        effective = self.sample.census.units * (own / scores.variance if own else 1.0)
        return self._support(effective, markov=self.simulated.simulator.markov)

    @property
    def _table(self) -> None:
        return None

    @property
    def _modelled(self) -> dict[str, Scores]:
        direct, bias = self.simulated.scores, self.simulated.bias
        # The bias is found with rough weights and values, so it may be as large again.
        noise = math.hypot(bias.noise, bias.value / 2)
        corrected = Scores(direct.value + bias.value, direct.influences + bias.influences, noise)
        return {"direct": direct, "marginalised": corrected}

    @cached_property
    def _default(self) -> tuple[Scores, Scores, Gaps]:
        best, bias, gaps, steps, simulator = self.simulated
        whole, markov = self.extremes.cut_off < WHOLE, simulator.markov
        weighable = has_ratios(self.sample, self.policy) and (whole or not markov)
        if weighable and weights_last(self.sample, self.policy):
            # The doubly robust estimate has no bias, so the simulator serves only to cut its noise.
            gaps = Gaps(systematic=self._excluded * steps)
            if (robust := self._robust()).variance <= best.variance and whole:
                return robust, robust, gaps
            return *blend(best, robust, doubted=True), gaps
        if not markov:
            return best, _unbounded(best), gaps
        share = max(1 - bias.margin(0.01) ** 2 / max(bias.value**2, 1e-300), 0)
        influences = best.influences + share * bias.influences
        best = replace(best, value=best.value + share * bias.value, influences=influences)
        corrected = self._modelled["marginalised"]
        if self.features is not None and isinstance(self.policy, TargetPolicy):
            # The user's features may know more than the simulator.
            linear = super()._modelled["marginalised"]
            wider = max(best, corrected, key=lambda scores: scores.variance)
            if max((linear.value - best.value) ** 2 / 4, linear.variance) < wider.variance:
                return linear, wider, gaps
        return best, corrected, gaps

    def _robust(self) -> Scores:
        if self.control is None:
            return self._weighted[WEIGHTED[-1]]
        models = [self.control.model] * 2
        return weighted_scores(self.sample, self.halves, models, self.policy)[WEIGHTED[-1]]


def estimate_all(
    sample: Sample,
    halves: Sequence[Sample],
    policies: Sequence[Target | None],
    features: FeatureMap | None,
    seed: int,
) -> list[Estimates]:
    """The estimates of each policy. None is the one that logged the data."""
    extremes = Extremes.of(sample)
    found = [Estimates(sample, halves, policy, features, extremes) for policy in policies]
    large = len(policies) > 3 and len(policies) * sample.census.rows > MOST_FITTED_ROWS
    control = Estimates(sample, halves, None, features, extremes) if large else None
    for kind in (TargetPolicy, ContinuousPolicy):
        chosen = {
            k: policy
            for k, policy in enumerate(policies)
            if isinstance(policy, kind) and not tabular(sample, policy)
        }
        runs = simulate(sample, halves, [*chosen.values()], seed) if chosen else []
        for (k, policy), run in zip(chosen.items(), runs, strict=True):
            found[k] = SimulatedEstimates(sample, halves, policy, features, extremes, run, control)
    return found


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


def _unbounded(scores: Scores) -> Scores:
    return replace(scores, below=math.inf, above=math.inf)
