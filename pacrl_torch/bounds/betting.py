"""Upper bounds on a mean by betting against it, from sums that add over batches.

For losses z ≤ 1 with mean L and a stake b in (0, 1), Π(1 - bz)/(1 - bL) has mean 1, so it is rarely
large. The stake has a posterior, which pays its KL divergence from a prior: see docs/theory.md.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

STAKES = 96
STEPS = 12
ROUNDING = 1e-9  # every bound is raised by this share, far above float64's error


def power_sums(losses: Tensor) -> Tensor:
    """The number of losses, Σz, Σz² and Σmax(z, 0)³: all that a bet needs to know."""
    squares = losses.square()
    count = losses.new_full((), len(losses))
    return torch.stack([count, losses.sum(), squares.sum(), squares @ losses.clamp(min=0)])


def stake_ladder(device: torch.device) -> Tensor:
    """The stakes that a posterior may weigh, evenly spaced in log-odds."""
    return torch.linspace(-9, 9, STAKES, dtype=torch.float64, device=device).sigmoid()


def wealth_lost(sums: Tensor, stakes: Tensor) -> Tensor:
    """An upper bound on Σ -ln(1 - bz) for each stake b, from `power_sums`."""
    second = stakes.square() / 2
    return stakes * sums[1] + second * sums[2] + (-(-stakes).log1p() - stakes - second) * sums[3]


def best_bound(sums: Tensor, confidence: float) -> float:
    """The bound that the best single stake would give. It serves to plan, and proves nothing."""
    stakes = stake_ladder(sums.device)
    rate = (wealth_lost(sums, stakes) + confidence) / sums[0]
    return float((-(-rate).expm1() / stakes).min())


def stake_prior(sums: Tensor, units: Tensor, confidence: float) -> Tensor:
    """Log-probabilities of the stakes, from the losses of units that are not being bet on.

    A stake is the less likely the more nats it would have wasted on ``units`` such losses.
    """
    stakes = stake_ladder(sums.device)
    cost = wealth_lost(sums * units / sums[0].clamp(min=1), stakes) + confidence
    wasted = (cost - stakes * (cost / stakes).min()).clamp(min=0)
    return (-3 * (wasted / 1.5).log1p()).log_softmax(0)


@dataclass(frozen=True)
class Bet:
    """A PAC-Bayes bound on the mean loss of cross-fitted folds, for any posterior over the stake.

    Attributes:
        sums: `power_sums` of all held-out losses.
        priors: (folds, STAKES) each fold's `stake_prior`.
        confidence: folds · ln(1/δ).
        exposures: for a ratio of means, each fold's summed denominators, all in [0, 1].
        shares: with ``exposures``, each fold's weight in the average that is bounded.
    """

    sums: Tensor
    priors: Tensor
    confidence: float
    exposures: Tensor | None = None
    shares: Tensor | None = None

    def kl(self, logits: Tensor) -> Tensor:
        """The posterior's divergence from the priors, summed over folds."""
        posterior = logits.log_softmax(0)
        return (posterior.exp() * (posterior - self.priors)).sum()

    def __call__(self, logits: Tensor) -> Tensor:
        """The bound under the posterior softmax(logits)."""
        return self._invert(*self._cost_and_stake(logits)).clamp(min=0) * (1 + ROUNDING)

    def descend(self, on_step: Callable[[Tensor, Tensor], None] | None = None) -> Tensor:
        """Descend the bound from a uniform posterior, and return the logits reached.

        Each step follows the natural gradient: it minimises the linearised bound plus its KL term.
        """
        stakes = stake_ladder(self.sums.device)
        lost, logits = wealth_lost(self.sums, stakes), torch.zeros_like(stakes)
        path = [logits]
        for _ in range(STEPS):
            with torch.enable_grad():
                point = torch.stack(self._cost_and_stake(logits)).requires_grad_()
                (slope,) = torch.autograd.grad(self._invert(*point), point)
            worth = (-slope[1] / slope[0]).nan_to_num(0.0, 0.0, 0.0)  # nats for a unit of stake
            trial = (self.priors.sum(0) - lost + worth * stakes) / len(self.priors)
            logits = torch.where(self(trial) < self(logits), trial, logits)
            path.append(logits)
        if on_step is not None:
            for step in path:
                on_step(self(step), self.kl(step))
        return logits

    def _cost_and_stake(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        posterior, stakes = logits.softmax(0), stake_ladder(logits.device)
        cost = posterior @ wealth_lost(self.sums, stakes) + self.kl(logits) + self.confidence
        return cost.clamp(min=1e-12), posterior @ stakes

    def _invert(self, cost: Tensor, stake: Tensor) -> Tensor:
        if self.exposures is None or self.shares is None:
            return -(-cost / self.sums[0]).expm1() / stake
        rates = cost / (stake * self.exposures)
        # Past 50 the bound is hopeless; this form keeps it finite, and its gradient useful.
        return (self.shares * (rates.clamp(max=50).expm1() * (rates / 50).clamp(min=1))).max()


def interval_sums(lowest: Tensor, highest: Tensor, blocks: Tensor, count: int) -> Tensor:
    """(2, count, 3) the number, sum and sum of squares in each block, for `mean_interval`.

    Each unit is known to lie between ``lowest`` and ``highest``, both within [0, 1].
    """
    powers = [part for end in (1 - lowest, highest) for part in (end**0, end, end**2)]
    sums = [part.new_zeros(count).scatter_add_(0, blocks, part) for part in powers]
    return torch.stack(sums).view(2, 3, count).mT


def mean_interval(sums: Tensor, delta: float) -> Tensor:
    """(2,) an interval for the units' mean that fails with probability at most δ.

    This is the predictable plug-in empirical Bernstein bound (Waudby-Smith and Ramdas, 2024):
    each block is centred and staked with what the blocks before it showed.
    """
    confidence = math.log(2 / delta)
    count, total, squares = sums.unbind(2)
    before, total_before, squares_before = (sums.cumsum(1) - sums).unbind(2)
    centre = (total_before + 0.5) / (before + 1)
    spread = squares_before - 2 * centre * total_before + centre.square() * before
    variance = (spread.clamp(min=0) + 0.25) / (before + 1)
    # Near the b that minimises (ψ(b) · variance · m + confidence)/b, for ψ(b) = -ln(1 - b) - b.
    bold = (2 * confidence / (variance * count.sum(1, keepdim=True))).sqrt()
    stakes = (bold / (1 + 0.75 * bold)).clamp(max=0.95)
    scatter = (squares - 2 * centre * total + centre.square() * count).clamp(min=0)
    cost = stakes * total + (-(-stakes).log1p() - stakes) * scatter
    upper = ((cost.sum(1) + confidence) / (stakes * count).sum(1) + ROUNDING).clamp(max=1)
    return torch.stack([1 - upper[0], upper[1]])
