"""How one fold's units test a function, or a posterior, that was made without them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..bounds.betting import STAKES, Bet, place_bet, stake_prior
from ..models.policy import TargetPolicy
from ..models.value import ValueFunction, state_values
from .horizon import choose_horizon
from .sample import MOST_KEPT, Sample
from .targets import Targets
from .unit_losses import Predicted, Residuals

Scorer = Callable[[Targets], Residuals]
Measure = Callable[[Targets], Tensor]
CREDITS = (1.0, 1.3, 1.6)  # the powers of γ^h that `Residuals.squares` is offered as its credit
UNGUIDED_PAIRS = 1 / 33  # the prior probability of pairing, where no pilot says whether it pays


@dataclass(frozen=True)
class Outcome:
    """One fold's test of a function, which `certificate` turns into statements.

    Attributes:
        bets: on the error at first states: under "value_error" of ``function``, and under
            "anchor" of ``anchor``.
        anchor: ``function`` itself if it owes nothing to the fold, or else the prior's function.
            None if ``function`` was fitted to the fold, so that nothing may be bet on it.
        predict, kl: the values of a posterior, and its KL divergence from the prior.
        policy: the target policy, if ``function`` gives action values.
    """

    held_out: "HeldOut"
    function: ValueFunction
    bets: dict[str, Bet] = field(default_factory=dict)
    anchor: ValueFunction | None = None
    predict: Callable[[Tensor], Predicted] | None = None
    kl: float = 0.0
    policy: TargetPolicy | None = None

    @cached_property
    def anchored(self) -> Scorer:
        """The anchor's values on first windows."""
        anchor, policy = self.anchor, self.policy
        assert anchor is not None
        return self.held_out.scorer(lambda states: Predicted(state_values(anchor, policy, states)))

    @cached_property
    def tested(self) -> Scorer:
        """The same of the function that is tested."""
        return self.anchored if self.predict is None else self.held_out.scorer(self.predict)


class HeldOut:
    """The units of ``sample``, and the terms on which their errors at first states are bet on.

    The ``pilot``, other units, fixes the horizon, the kinds of loss and the stake's prior. Without
    one, a horizon that is read off the sample is paid for in δ. All sums are of `powers`, with
    losses as shares of B. The bets get a ``share`` of δ, if others may be made on these units.

    Attributes:
        bootstraps: whether first states' values are tested against the function's later values.
        decay: γ^h if they are, else 0.
        grouped: whether the only kind of loss multiplies the rollouts of a group.
        matches: whether the last kind of loss multiplies episodes with equal first states.
        leverages: for each kind, the squared value error is at most this times the mean loss.
    """

    def __init__(self, sample: Sample, pilot: Sample | None, *, share: float = 1.0) -> None:
        self._share = share * (1 - sample.spent / sample.declared.delta)
        self.sample, self.pilot, self.declared = sample, pilot, sample.declared
        self.limits, self.units = self.declared.bounded, sample.census.units
        declared, guide, data = self.declared, (pilot or sample).census, sample.first.data
        self.horizon, self._price = self._window()
        decay = declared.gamma**self.horizon if declared.stationary and self.horizon else 0.0
        self.bootstraps = decay > 1e-6  # a smaller tail costs nothing at its worst
        self.decay = decay * self.bootstraps
        groups = pilot is not None and data.group_ids is not None and data.cluster_ids is None
        self.grouped = groups and guide.episodes > 1.5 * guide.units
        several = pilot is not None and self.decay > 0.1 and len(pilot.kept(self.horizon)) > 0
        self._credits = [self.decay**power for power in CREDITS[: None if several else 1]]
        squared = (1 - self.decay) ** -2
        self.leverages = [squared] if self.grouped else [1 / (1 - w) for w in self._credits]
        logs = (each.first.data for each in (sample, pilot or sample))
        named = any(log.group_ids is not None or log.cluster_ids is not None for log in logs)
        self._may_match = not named and declared.forgetting_time is None
        self.matches, self._matched_share = False, 1.0
        if self._may_match and "value_error" in declared.deltas:
            self.matches = not (pilot or sample).kept(self.horizon).alone.all()
        # Where a stream's batches end depends on outcomes, so only kept units are paired.
        self._pairs_kept = self.matches and self.units > MOST_KEPT and sample.whole is None
        if self._pairs_kept:
            kept = len(sample.kept(self.horizon)) + sample.kept_lost
            self._matched_share = kept / self.units
        if self.matches:
            self.leverages.append(2 * squared / self._matched_share)

    def delta(self, claim: str) -> float:
        """The probability that a claim may fail."""
        return self.declared.deltas[claim] * self._share

    def confidence(self, claim: str) -> float:
        """The nats that a bet on first windows pays, besides its KL divergences."""
        return self._price - math.log(self.delta(claim))

    def scorer(self, predict: Callable[[Tensor], Predicted]) -> Scorer:
        """Gives a function's values on first windows, calling it once for each batch of them."""
        known: WeakKeyDictionary[Targets, Predicted] = WeakKeyDictionary()

        def score(cut: Targets) -> Residuals:
            if cut not in known:
                known[cut] = predict(torch.cat([cut.starts, cut.ends][: 1 + self.bootstraps]))
            first, last = (
                Predicted(*(part[rows] for part in known[cut] if part is not None))
                for rows in (slice(len(cut)), slice(len(cut), None))
            )
            return Residuals(cut, self.limits, self.decay, first, last if self.bootstraps else None)

        return score

    def sums(self, measure: Measure, kinds: int = 1) -> Tensor:
        """The sums of all units' `powers`. A lost episode has the loss 1."""
        empty = torch.zeros(1 + 3 * kinds, dtype=torch.float64, device=self.sample.device)
        found = self.sample.reduce(self.horizon, lambda cut: measure(cut).sum(0), empty)
        return found + len(self.sample.lost)

    def kept_sums(self, sample: Sample, measure: Measure, kinds: int = 1) -> Tensor:
        """The same over the units that a sample, this one or the pilot, keeps in memory."""
        cut = sample.kept(self.horizon)
        found = measure(cut) if len(cut) else cut.returns.new_zeros(0, 1 + 3 * kinds)
        return found.sum(0) + sample.kept_lost

    def unit_powers(
        self, cut: Targets, first: Predicted, last: Predicted | None, extra: Tensor | float = 0.0
    ) -> Tensor:
        """The `powers` of each kind of loss. ``extra`` is added to the losses' means."""
        return self._powers(Residuals(cut, self.limits, self.decay, first, last, extra))

    def tails(self) -> float:
        """About the mean loss that unseen tails and lost episodes force on any function."""
        cut, lost = self.sample.kept(self.horizon), self.sample.kept_lost
        floors = (cut.possible.diff()[:, 0] / 2 / (self.limits.width or 1.0)).square()
        means = cut.mean_by_unit(floors * ~(cut.complete & self.bootstraps), lost=1)
        return (float(means.sum()) + lost) / max(len(means) + lost, 1)

    def stakes(self, pilot_sums: Tensor) -> Tensor:
        """The prior over the kind of loss and the stake, from the pilot's sums."""
        sums = torch.cat([pilot_sums[:-3], pilot_sums[-3:] * self._matched_share])
        return stake_prior(sums, self.units, self.confidence("value_error"), self.leverages)

    def bet(self, sums: Tensor, stakes: Tensor | None, kl: Tensor | float = 0.0) -> Bet:
        """The bet on the value error. Without a prior over the ``stakes``, all are alike."""
        if stakes is None:
            pairs = UNGUIDED_PAIRS * self._may_match  # set aside even if these units have none
            kinds = sums.new_tensor([1 - pairs, pairs][: len(self.leverages)])
            stakes = (kinds / len(STAKES)).log()[:, None]
        return place_bet(sums, stakes, kl + self.confidence("value_error"), self.leverages)

    def error_bound(self, bet: Bet) -> Tensor:
        """The bound on the mean squared value error that a bet gives."""
        return self.limits.width**2 * bet.bound(2 * self.sample.drift).clamp(min=1e-15)

    def watch(self, function: ValueFunction) -> float:
        """A function's bound on the value error, from the units that the sample keeps in memory."""
        measure, stakes = self._prepared(Outcome(self, function, anchor=function))
        sums = self.kept_sums(self.sample, measure, len(self.leverages))
        leverages = [*self.leverages[:-1], self.leverages[-1] * self._matched_share]
        bet = place_bet(sums, stakes, self.confidence("value_error"), leverages)
        return min(float(self.error_bound(bet)), self.limits.width**2)

    def test(self, function: ValueFunction, policy: TargetPolicy | None = None) -> Outcome:
        """Bet on a fixed function. Its KL is 0."""
        outcome = Outcome(self, function, anchor=function, policy=policy)
        if "value_error" not in self.declared.deltas:
            return outcome
        (measure, stakes), kinds = self._prepared(outcome), len(self.leverages)
        if self._pairs_kept:
            sums = self.sums(lambda cut: outcome.anchored(cut).squares(self._credits), kinds - 1)
            sums = torch.cat([sums, self.kept_sums(self.sample, measure, kinds)[-3:]])
        else:
            sums = self.sums(measure, kinds)
        outcome.bets["value_error"] = outcome.bets["anchor"] = self.bet(sums, stakes)
        return outcome

    def _window(self) -> tuple[int | None, float]:
        """The horizon, and the nats that it costs if these very units choose it."""
        declared, guide = self.declared, self.pilot or self.sample
        if self.sample.windows:
            return self.sample.census.longest, 0.0
        if declared.horizon is not None or not declared.stationary:
            return declared.horizon, 0.0
        floor = -math.log(declared.delta) / max(self.units, 1)
        horizon = choose_horizon(guide.census.lengths, declared.gamma, floor)
        rank = (horizon or 0) + 1
        return horizon, 0.0 if self.pilot else math.log(rank * (rank + 1))

    def _prepared(self, outcome: Outcome) -> tuple[Measure, Tensor]:
        """A fixed function's `unit_powers`, and the prior over the stakes that the pilot gives."""
        assert self.pilot is not None

        def measure(cut: Targets) -> Tensor:
            return self._powers(outcome.anchored(cut))

        return measure, self.stakes(self.kept_sums(self.pilot, measure, len(self.leverages)))

    def _powers(self, residuals: Residuals) -> Tensor:
        if self.grouped:
            return residuals.products(grouped=True)
        found = residuals.squares(self._credits)
        if self.matches:
            found = torch.cat([found.T, residuals.products(grouped=False).T[1:]]).T
        return found
