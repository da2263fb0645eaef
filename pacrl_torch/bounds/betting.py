"""Upper bounds on a mean by betting against it, from sums that add over batches.

For losses z ≤ 1 with mean L and a stake b in (0, 1), Π(1 - bz)/(1 - bL) has mean 1, so it is rarely
large. The stake has a posterior, which pays its KL divergence from a prior: see docs/theory.md.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

STAKES = 96
ROUNDS = 8
ROUNDING = 1e-9  # every bound is raised by this share, far above float64's error


def powers(losses: Tensor, rise: Tensor | None = None, swing: Tensor | None = None) -> Tensor:
    """(units, 4) 1, z, z² and max(z, 0)³: their sums are all that a bet needs to know.

    For a random loss of at most min(z + D, 1), pass ``rise`` ≥ E D and ``swing``² ≥ E D². The
    columns then bound the mean of `wealth_lost`.
    """
    above = losses.clamp(min=0)
    columns = [losses, losses.square(), above.square() * above]
    if rise is not None and swing is not None:
        second = swing.square()
        columns[0] = losses + rise
        columns[1] = columns[1] + 2 * losses * rise + second
        columns[2] = columns[2] + 3 * above.square() * rise + (2 * above + 1) * second
    return torch.stack([torch.ones_like(losses), *columns]).T


def stake_ladder(device: torch.device) -> Tensor:
    """The stakes that a posterior may weigh, evenly spaced in log-odds."""
    return torch.linspace(-9, 9, STAKES, dtype=torch.float64, device=device).sigmoid()


def wealth_lost(sums: Tensor, stakes: Tensor) -> Tensor:
    """An upper bound on Σ -ln(1 - bz) for each stake b, from the sums of `powers`."""
    second = stakes.square() / 2
    return stakes * sums[1] + second * sums[2] + (-(-stakes).log1p() - stakes - second) * sums[3]


def best_bound(sums: Tensor, confidence: float) -> float:
    """The bound that the best single stake would give. It serves to plan, and proves nothing."""
    stakes = stake_ladder(sums.device)
    rate = (wealth_lost(sums, stakes) + confidence) / sums[0]
    return float((-(-rate).expm1() / stakes).min())


def stake_prior(sums: Tensor, units: float, confidence: float) -> Tensor:
    """Log-probabilities of the stakes, from the losses of units that are not being bet on.

    A stake is the less likely the more nats it would have wasted on ``units`` such losses.
    """
    stakes = stake_ladder(sums.device)
    cost = wealth_lost(sums * units / sums[0].clamp(min=1), stakes) + confidence
    wasted = (cost - stakes * (cost / stakes).min()).clamp(min=0)
    return (-3 * (wasted / 1.5).log1p()).log_softmax(0)


class Bet(NamedTuple):
    """One fold's bet on ``units`` losses: its ``cost`` X in nats, and its mean ``stake``."""

    units: Tensor
    cost: Tensor
    stake: Tensor

    def bound(self) -> Tensor:
        """On the mean loss. Where that is hopeless it follows a tangent, to keep a gradient."""
        rate = self.cost.clamp(min=1e-12) / self.units
        share = -(-rate.clamp(max=1)).expm1() + (rate - 1).clamp(min=0) / math.e
        return share / self.stake * (1 + ROUNDING)


def place_bet(sums: Tensor, prior: Tensor | None, nats: Tensor | float) -> Bet:
    """Bet with the best posterior over the stake; ``prior`` is uniform if None.

    ``nats`` is ln(1/δ) plus the KL over the weights. The best posterior is the prior tilted by
    each stake's wealth and by the worth of a larger stake, a fixed point that a few rounds reach.
    The bound holds for any posterior, and at the best one its gradient may treat it as constant.
    """
    stakes = stake_ladder(sums.device)
    prior = torch.full_like(stakes, -math.log(STAKES)) if prior is None else prior
    lost, units = wealth_lost(sums, stakes), sums[0]

    def bet(worth: Tensor) -> Bet:
        logs = (prior - lost + worth * stakes).detach().log_softmax(0)
        return Bet(units, logs.exp() @ (lost + logs - prior) + nats, logs.exp() @ stakes)

    def worth_of(found: Bet) -> Tensor:
        return units * found.bound() * (found.cost / units).clamp(0, 1).exp()

    with torch.no_grad():
        singles = Bet(units, lost - prior + nats, stakes)
        worth = worth_of(singles).gather(0, singles.bound().argmin()[None])[0]
        for _ in range(ROUNDS):
            worth = worth_of(bet(worth))
    return bet(worth)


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
