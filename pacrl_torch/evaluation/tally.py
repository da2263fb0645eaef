"""One pass over the units, summing the losses that a certificate bets on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..bellman.design import Sums
from ..bellman.windows import Windows, returns_to_go, windows
from ..bounds.betting import interval_sums, power_sums
from ..certificates import unit_losses
from ..certificates.declarations import Declarations
from ..data.episodes import Episodes
from ..data.ranges import ReturnRange
from ..features.discrete import as_indices
from ..models.value import TargetPolicy, ValueFunction, state_values
from .folds import BLOCKS, Folds


@dataclass(frozen=True)
class Wager:
    """How one fold's function is tested. All of it but ``cap`` is fixed without that fold.

    Attributes:
        paired: whether rollouts of a group are multiplied.
        cap: H, the most steps of an episode that count as visited.
        dropped: whether truncated episodes had one more step, which then counts at its worst.
    """

    function: ValueFunction
    policy: TargetPolicy | None
    claims: Declarations
    limits: ReturnRange
    horizon: int | None
    paired: bool
    cap: int
    dropped: bool

    @property
    def decay(self) -> float:
        """γ^h if the target bootstraps from the function; 0 if tails are taken at their worst."""
        if self.horizon is None or not self.claims.stationary:
            return 0.0
        return self.claims.gamma**self.horizon

    @property
    def bootstraps(self) -> bool:
        """Whether first states' values are tested against the function's own later values."""
        return self.horizon is not None and self.claims.stationary

    @property
    def leverage(self) -> float:
        """The squared value error is at most this times the mean loss."""
        return (1 - self.decay) ** (-2 if self.paired else -1)

    @property
    def residual_range(self) -> float:
        """The largest squared temporal difference, as a multiple of B."""
        gamma = self.claims.gamma
        derived = gamma < 1 and ReturnRange.declare(gamma, self.limits.rewards, None) == self.limits
        return 1.0 if derived else (1 + gamma) ** 2

    def sums(self, episodes: Episodes, blocks: Tensor) -> Sums:
        """The sums of some units, with losses as shares of B and values as shares of the range."""
        wanted, limits, data = self.claims.deltas, self.limits, episodes.data
        width, gamma = limits.width or 1.0, self.claims.gamma
        to_go = returns_to_go(episodes, gamma)
        sums: Sums = {}

        def interval(lowest: Tensor, highest: Tensor) -> Tensor:
            low, high = (episodes.mean_by_unit(end - limits.low) for end in (lowest, highest))
            return interval_sums(low / width, high / width, blocks, BLOCKS)

        if self.policy is not None:
            first = state_values(self.function, self.policy, data.observations[episodes.starts])
            sums["anchors"] = interval(first, first)
        else:
            whole = windows(episodes, gamma=gamma, horizon=None, to_go=to_go)
            sums["returns"] = interval(*unit_losses.possible_returns(whole, limits))
        if "value_error" in wanted:
            cut = windows(episodes, gamma=gamma, horizon=self.horizon, to_go=to_go)
            losses, tails, targets = self._first_state_losses(episodes, cut)
            sums["value_error"] = power_sums(episodes.mean_by_unit(losses) / width**2)
            sums["tails"] = episodes.mean_by_unit(tails).sum() / width**2
            sums["anchors"] = interval(*targets)
        for name, losses in self._step_losses(episodes, to_go).items():
            counted = torch.where(episodes.steps < self.cap, losses / width**2, 0)
            totals = counted.new_zeros(len(episodes)).index_add_(0, episodes.owner, counted)
            unseen = self.dropped & ~episodes.terminated
            sums[name] = power_sums(episodes.mean_by_unit(totals + unseen) / self.cap)
            steps = (episodes.lengths + unseen).clamp(max=self.cap).double()
            sums["exposure"] = episodes.mean_by_unit(steps).sum() / self.cap
        return sums

    def _first_state_losses(
        self, episodes: Episodes, cut: Windows
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """Each episode's loss, the least that its unseen tail forces, and its possible targets."""
        data, limits = episodes.data, self.limits
        values = self.function(data.observations[cut.first])
        targets = possible = unit_losses.possible_returns(cut, limits)
        if self.bootstraps:
            ends = self.function(data.next_observations[cut.last])
            targets = unit_losses.possible_targets(cut, ends, limits)
        if self.paired:
            possible, losses = targets, unit_losses.paired_loss(values, *targets, episodes.units)
        elif self.bootstraps:
            losses = unit_losses.stationary_loss(values, ends, cut, limits, self.decay)
        else:
            losses = unit_losses.worst_case_loss(values, *possible)
        tails = ((possible[1] - possible[0]) / 2).square()
        return losses, torch.where(cut.complete & self.bootstraps, 0, tails), targets

    def _step_losses(self, episodes: Episodes, to_go: Tensor) -> Sums:
        wanted, data, gamma = self.claims.deltas, episodes.data, self.claims.gamma
        losses: Sums = {}
        if not wanted.keys() & {"visited_error", "bellman_residual"}:
            return losses
        values = self.function(data.observations)
        if self.policy is not None:
            assert data.actions is not None
            taken = as_indices(data.actions, self.policy.actions, "action")
            values = values.gather(1, taken[:, None])[:, 0]
        if "visited_error" in wanted:
            cut = windows(episodes, gamma=gamma, horizon=None, every_step=True, to_go=to_go)
            possible = unit_losses.possible_returns(cut, self.limits)
            losses["visited_error"] = unit_losses.worst_case_loss(values, *possible)
        if "bellman_residual" in wanted:
            ahead = state_values(self.function, self.policy, data.next_observations)
            errors = data.rewards + gamma * torch.where(data.terminations, 0, ahead) - values
            scaled = errors.square() / self.residual_range
            losses["bellman_residual"] = scaled.clamp(max=self.limits.width**2)
        return losses


def tally(folds: Folds, wagers: dict[int, Wager]) -> dict[tuple[int, int], Sums]:
    """The sums of each tested fold's wager on the units of each fold, over all processes."""
    example = folds.example
    found = {
        (tested, fold): {
            name: torch.zeros_like(part)
            for name, part in wager.sums(example, torch.zeros_like(example.units)).items()
        }
        for tested, wager in wagers.items()
        for fold in (0, 1)
    }
    for fold, episodes in folds.units():
        blocks = folds.blocks(episodes.units[episodes.leads])
        for tested, wager in wagers.items():
            for name, part in wager.sums(episodes, blocks).items():
                found[tested, fold][name] += part
    for (tested, fold), sums in found.items():
        lost = folds.lost[folds.fold_of(folds.lost) == fold]
        worst = torch.ones_like(lost, dtype=torch.float64)
        extra = {"value_error": power_sums(worst), "tails": worst.sum()}
        extra["returns"] = extra["anchors"] = interval_sums(1 - worst, worst, lost, BLOCKS)
        step = worst / wagers[tested].cap  # a lost episode had one step
        extra["visited_error"] = extra["bellman_residual"] = power_sums(step)
        extra["exposure"] = step.sum()
        for name, part in sums.items():
            sums[name] = folds.total(part) + extra.get(name, 0)
    return found
