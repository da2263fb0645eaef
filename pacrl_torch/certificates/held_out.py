"""How one fold's units test a function, or a posterior, that was made without them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..bellman.windows import windows
from ..bounds.betting import Bet, interval_sums, place_bet, powers, stake_prior
from ..data.episodes import Episodes
from ..data.ranges import ReturnRange
from ..data.splits import BLOCKS
from ..features.discrete import as_indices
from ..models.policy import TargetPolicy
from ..models.value import ValueFunction, state_values
from . import unit_losses
from .horizon import choose_horizon
from .sample import MOST_KEPT, Sample
from .targets import Targets, possible_returns

PER_STEP = ("visited_error", "bellman_residual")


class Predicted(NamedTuple):
    """The clipped value of some states under a posterior, with ε its gap from its mean.

    Attributes:
        mean: the function that is certified. A fixed function has nothing else.
        deviation, fourth: at least the roots of E ε² and of E ε⁴.
    """

    mean: Tensor
    deviation: Tensor | None = None
    fourth: Tensor | None = None


@dataclass(frozen=True)
class Outcome:
    """One fold's bets, which `certificate` turns into statements.

    Attributes:
        function: what the bets are about.
        bets: by claim. Under "anchor" is the error of the function that made ``anchors``.
        anchors: `interval_sums` of bootstrapped targets, or of first values under a policy.
        exposure: the summed share of the cap that the units' steps fill.
        causes: the summed loss, the part of it that unseen tails force, and the KL.
    """

    held_out: "HeldOut"
    function: ValueFunction
    bets: dict[str, Bet] = field(default_factory=dict)
    anchors: Tensor | None = None
    exposure: float = 0.0
    causes: tuple[float, float, float] = (0.0, 0.0, 0.0)


class HeldOut:
    """The units of ``sample``, and the terms on which they are bet on.

    The ``pilot``, other units, fixes the horizon, the kind of loss and the stake's prior. Without
    one, a horizon that is read off the sample is paid for in δ. All sums are of `powers`, with
    losses as shares of B.

    Attributes:
        paired: whether rollouts of a group are multiplied.
        bootstraps: whether first states' values are tested against the function's later values.
        decay: γ^h if they are, else 0.
        leverage: the squared value error is at most this times the mean loss.
        cap: H, the most steps of an episode that count as visited.
    """

    def __init__(self, sample: Sample, pilot: Sample | None) -> None:
        self.sample, self.pilot, self.declared = sample, pilot, sample.declared
        self.limits, self.units = self.declared.bounded, sample.census.units
        declared, guide = self.declared, (pilot or sample).census
        self.horizon, self._price = declared.horizon, 0.0
        if sample.windows:
            self.horizon = sample.census.longest
        elif declared.stationary and self.horizon is None:
            floor = -math.log(declared.delta) / max(self.units, 1)
            costs = guide.tail_costs / max(guide.episodes, 1)
            self.horizon = choose_horizon(costs, declared.gamma, floor)
            if pilot is None:
                rank = (self.horizon or 0) + 1
                self._price = math.log(rank * (rank + 1))
        groups = pilot is not None and sample.first.data.cluster_ids is None
        self.paired = groups and guide.episodes > 1.5 * guide.units
        self.bootstraps = self.horizon is not None and declared.stationary
        self.decay = declared.gamma**self.horizon if self.bootstraps and self.horizon else 0.0
        self.leverage = (1 - self.decay) ** (-2 if self.paired else -1)
        # The cap is read off the data, so each power of two has its own part of δ.
        longest = max(guide.longest, sample.census.longest)
        doublings = (longest + sample.dropped - 1).bit_length()
        self.cap, self._cap_price = 2**doublings, math.log((doublings + 1) * (doublings + 2))
        if sample.windows:  # of one length, fixed beforehand
            self.cap, self._cap_price = longest, 0.0

    def delta(self, claim: str) -> float:
        """The probability that a claim may fail."""
        return self.declared.deltas[claim] * (1 - self.sample.spent / self.declared.delta)

    def confidence(self, claim: str) -> float:
        """The nats that a bet on a claim pays, besides its KL divergences."""
        price = self._cap_price if claim in PER_STEP else self._price
        return price - math.log(self.delta(claim))

    @property
    def residual_range(self) -> float:
        """The largest squared temporal difference, as a multiple of B."""
        gamma = self.declared.gamma
        derived = gamma < 1 and ReturnRange.declare(gamma, self.limits.rewards, None) == self.limits
        return 1.0 if derived else (1 + gamma) ** 2

    def unit_powers(
        self, cut: Targets, first: Predicted, last: Predicted | None, extra: Tensor | float = 0.0
    ) -> Tensor:
        """(units, 4) `powers` of the losses at first states. ``extra`` is added to their means."""
        limits, values, width = self.limits, first.mean, self.limits.width or 1.0
        possible = cut.possible.T
        if last is not None and self.paired:
            possible = torch.stack(unit_losses.possible_targets(cut, last.mean, limits))
        if self.paired:
            losses = unit_losses.paired_loss(values, possible[0], possible[1], cut.units)
            losses = torch.where(cut.lost > 0, width**2, losses)  # its pairs are unknown
        elif last is not None:
            losses = unit_losses.stationary_loss(values, last.mean, cut, limits, self.decay)
        else:
            losses = unit_losses.worst_case_loss(values, *possible)
        means = cut.mean_by_unit(losses / width**2, lost=1)
        if first.deviation is None or first.fourth is None:
            return powers(means)
        reach = torch.maximum(values - possible[0], possible[1] - values)
        rise, swing = first.deviation.square(), 2 * reach * first.deviation + first.fourth
        if last is not None and last.deviation is not None and last.fourth is not None:
            decay = self.decay * (cut.complete & (cut.discounts > 0)).double()
            if self.paired:
                rise = swing = 2 * width * (first.deviation + decay * last.deviation)
            else:
                swing = swing + decay * (2 * width * last.deviation + last.fourth)
        return powers(means, *(cut.mean_by_unit(x / width**2) for x in (rise + extra, swing)))

    def tails(self, cut: Targets) -> Tensor:
        """The summed loss that unseen tails force on any function."""
        floors = (cut.possible.diff()[:, 0] / 2 / (self.limits.width or 1.0)).square()
        return cut.mean_by_unit(floors * ~(cut.complete & self.bootstraps), lost=1).sum()

    def stakes(self, claim: str, pilot_sums: Tensor) -> Tensor:
        """The prior over the stake, from the pilot's sums."""
        return stake_prior(pilot_sums, self.units, self.confidence(claim))

    def error_bound(self, bet: Bet) -> Tensor:
        """The bound on the mean squared value error that one fold's bet gives."""
        return self.limits.width**2 * self.leverage * (bet.bound() + 2 * self.sample.drift)

    def watch(self, function: ValueFunction) -> float:
        """A function's bound on the value error, from the units that the sample keeps in memory."""
        sums = self._kept_sums(self.sample, function)
        bet = place_bet(sums, self._error_stakes(function), self.confidence("value_error"))
        return min(float(self.error_bound(bet)), self.limits.width**2)

    def test(self, function: ValueFunction, policy: TargetPolicy | None = None) -> Outcome:
        """Bet on a fixed function, for every claim. Its KL is 0."""
        sample, wanted, bets = self.sample, self.declared.deltas, {}
        causes, exposure = (0.0, 0.0, 0.0), 0.0
        if "value_error" in wanted:
            sums = self._sum(self._error_sums(cut, function) for cut in self.targets())
            sums = sums + len(sample.lost)
            stakes, nats = self._error_stakes(function), self.confidence("value_error")
            bets["value_error"] = bets["anchor"] = place_bet(sums[:4], stakes, nats)
            causes = (float(sums[1]), float(sums[4]), 0.0)
        for claim in (name for name in PER_STEP if name in wanted):
            assert self.pilot is not None
            sums, guide = (
                self._step_sums(s, claim, function, policy) for s in (sample, self.pilot)
            )
            bets[claim] = place_bet(sums[:4], self.stakes(claim, guide), self.confidence(claim))
            exposure = float(sums[4])
        return Outcome(self, function, bets, self.anchors(function, policy), exposure, causes)

    def anchors(self, function: ValueFunction, policy: TargetPolicy | None = None) -> Tensor | None:
        """`interval_sums` of a quantity whose mean is near the policy's value, if there is one."""
        if "policy_value" not in self.declared.deltas or not (policy or self.bootstraps):
            return None

        def ends(cut: Targets) -> Iterable[Tensor]:
            if policy is not None:
                return [state_values(function, policy, cut.starts)] * 2
            return unit_losses.possible_targets(cut, function(cut.ends), self.limits)

        return self._intervals((cut, ends(cut)) for cut in self.targets())

    def returns(self) -> Tensor:
        """`interval_sums` of the logged returns."""
        return self._intervals((cut, cut.outcomes.T) for cut in self.targets())

    def targets(self) -> Iterable[Targets]:
        """Every unit's first windows: all processes' if they are kept, else this process's."""
        sample = self.sample
        if self.units > MOST_KEPT:
            return sample.targets(self.horizon)
        return [kept] if len(kept := sample.kept(self.horizon)) else []

    def _sum(self, parts: Iterable[Tensor], shape: tuple[int, ...] = (5,)) -> Tensor:
        """The sum of something over `targets`."""
        total = sum(parts, torch.zeros(shape, dtype=torch.float64, device=self.sample.device))
        return self.sample.source.total(total) if self.units > MOST_KEPT else total

    def _intervals(self, parts: Iterable[tuple[Targets, Iterable[Tensor]]]) -> Tensor:
        sample, low, width = self.sample, self.limits.low, self.limits.width or 1.0

        def sums(cut: Targets, ends: Iterable[Tensor]) -> Tensor:
            lowest, highest = (
                cut.mean_by_unit((end - low) / width, lost=worst) for worst, end in enumerate(ends)
            )
            return interval_sums(lowest, highest, sample.blocks(cut.grouping[0]), BLOCKS)

        worst = torch.ones_like(sample.lost, dtype=torch.float64)
        lost = interval_sums(1 - worst, worst, sample.blocks(sample.lost), BLOCKS)
        return self._sum((sums(*part) for part in parts), tuple(lost.shape)) + lost

    def _error_sums(self, cut: Targets, function: ValueFunction) -> Tensor:
        """The sums of the losses at first states, and then `tails`."""
        last = Predicted(function(cut.ends)) if self.bootstraps else None
        sums = self.unit_powers(cut, Predicted(function(cut.starts)), last).sum(0)
        return torch.cat([sums, self.tails(cut)[None]])

    def _kept_sums(self, sample: Sample, function: ValueFunction) -> Tensor:
        kept = sample.kept(self.horizon)
        sums = self._error_sums(kept, function)[:4] if len(kept) else kept.returns.new_zeros(4)
        return sums + sample.is_kept(sample.lost).sum()

    def _error_stakes(self, function: ValueFunction) -> Tensor:
        assert self.pilot is not None
        return self.stakes("value_error", self._kept_sums(self.pilot, function))

    def _step_sums(
        self, sample: Sample, claim: str, function: ValueFunction, policy: TargetPolicy | None
    ) -> Tensor:
        """The sums of each unit's total loss over its steps, and then of their number."""
        step = 1 / self.cap  # a lost episode had one step
        sums = torch.zeros(5, dtype=torch.float64, device=sample.device)
        for episodes in sample.units():
            losses = self.step_losses(episodes, claim, function, policy)
            counted = torch.where(episodes.steps < self.cap, losses, 0)
            totals = counted.new_zeros(len(episodes)).index_add_(0, episodes.owner, counted)
            unseen = sample.dropped & ~episodes.terminated
            steps = (episodes.lengths + unseen).clamp(max=self.cap).double()
            sums[:4] += powers(episodes.mean_by_unit(totals + unseen, lost=1) * step).sum(0)
            sums[4] += episodes.mean_by_unit(steps, lost=1).sum() * step
        lost = len(sample.lost) * sums.new_tensor([1, step, step**2, step**3, step])
        return sample.source.total(sums) + lost

    def step_losses(
        self, episodes: Episodes, claim: str, function: ValueFunction, policy: TargetPolicy | None
    ) -> Tensor:
        """(n,) each step's loss, as a share of its largest."""
        data, gamma, largest = episodes.data, self.declared.gamma, self.limits.width**2 or 1.0
        values = function(data.observations)
        if claim == "visited_error":
            cut = windows(episodes, gamma=gamma, horizon=None, every_step=True)
            possible = possible_returns(episodes, cut, self.declared)
            return unit_losses.worst_case_loss(values, *possible.T) / largest
        if policy is not None:
            assert data.actions is not None
            taken = as_indices(data.actions, policy.actions, "action")
            values = values.gather(1, taken[:, None])[:, 0]
        ahead = state_values(function, policy, data.next_observations)
        errors = data.rewards + gamma * torch.where(data.terminations, 0, ahead) - values
        return (errors.square() / self.residual_range / largest).clamp(max=1)
