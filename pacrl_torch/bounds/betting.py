"""Upper bounds on a mean by betting against it, from sums that add over batches.

For losses z ≤ 1 with mean L and a stake b in (0, 1), Π(1 - bz)/(1 - bL) has mean 1, so it is rarely
large. Several kinds of loss may bound one claim. The kind and the stake have a posterior, which
pays its KL divergence from a prior: see docs/theory.md.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

STAKES = 1 / (1 + np.exp(np.linspace(9, -9, 96)))  # that a posterior may weigh, even in log-odds
ROUNDING = 1e-9  # every bound is raised by this share, far above float64's error
_MOST_ROUNDS = 8
# -ln(1 - bz) is at most these multiples of z, z² and max(z, 0)³.
_SERIES = np.stack([STAKES, STAKES**2 / 2, -np.log1p(-STAKES) - STAKES - STAKES**2 / 2])


def powers(losses: Tensor, rise: Tensor | None = None, swing: Tensor | None = None) -> Tensor:
    """(units, 1 + 3·kinds) 1, then z, z² and max(z, 0)³ for each kind of (kinds, units) losses.

    Their sums are all that a bet needs to know. For a random loss of at most min(z + D, 1), with
    z ≥ -1, pass ``rise`` ≥ E D and ``swing``² ≥ E D². The sums then bound its mean `wealth_lost`.
    """
    above = losses.clamp(min=0)
    if rise is None or swing is None:
        columns = [losses, losses.square(), above**3]
    else:
        mean, second = losses + rise, swing.square()
        third = above.square() * (above + 3 * rise) + (2 * above + 1) * second
        columns = [mean, losses * (mean + rise) + second, third]
    rows = torch.stack(columns, -2).flatten(0, -2)
    return torch.cat([torch.ones_like(rows[:1]), rows]).T


def wealth_lost(sums: Tensor) -> np.ndarray:
    """(kinds, stakes) an upper bound on Σ -ln(1 - bz), from the sums of `powers`."""
    return sums.numpy(force=True)[1:].reshape(-1, 3) @ _SERIES


def best_bound(sums: Tensor, confidence: float, leverages: Sequence[float] = (1.0,)) -> float:
    """The bound that the best single stake would give. It serves to plan, and proves nothing."""
    cost = (wealth_lost(sums) + confidence) / float(sums[0])
    return float((-np.expm1(-cost) / _rates(leverages)).min())


def stake_prior(
    sums: Tensor, units: float, confidence: float, leverages: Sequence[float] = (1.0,)
) -> Tensor:
    """(kinds, stakes) log-probabilities, from the losses of units that are not being bet on.

    A choice is the less likely the more nats it would have wasted on ``units`` such losses.
    """
    rates = _rates(leverages)
    cost = wealth_lost(sums) * units / max(float(sums[0]), 1) + confidence
    wasted = np.maximum(cost - rates * (cost / rates).min(), 0)
    kinds, stakes = (1 + wasted.min(1, keepdims=True)) ** -4, (1 + wasted / 1.5) ** -3
    return torch.from_numpy(np.log(kinds / kinds.sum() * stakes / stakes.sum(1, keepdims=True)))


class Bet(NamedTuple):
    """One fold's bet on ``units`` losses, which cost X nats.

    ``stake``, ``rate`` and ``loss`` are the posterior's means of b, of b/κ and of b·Σz.
    """

    units: float
    cost: Tensor
    stake: float
    rate: float
    loss: Tensor

    def bound(self, drift: float = 0.0) -> Tensor:
        """On the claim, if the mean of each loss may fall short by ``drift``.

        Where that is hopeless it follows a tangent, to keep a gradient.
        """
        cost = self.cost / self.units
        share = 1 + (cost - 2) / math.e if cost > 1 else -(-cost).expm1()
        raised = 1 + math.copysign(ROUNDING, share.item())
        return (raised * share + drift * self.stake) / self.rate

    @staticmethod
    def pooled(bets: Sequence["Bet"]) -> "Bet":
        """The bet on the folds' average, in which each weighs as its ``units`` times ``rate``."""
        units, cost, stake, rate, loss = zip(*bets, strict=True)
        stake, rate = np.average([stake, rate], 1, units).tolist()
        return Bet(sum(units), torch.stack(cost).sum(), stake, rate, torch.stack(loss).sum())


@np.errstate(invalid="ignore")  # weights that have diverged are reported by a cost of NaN
def place_bet(
    sums: Tensor, prior: Tensor | None, nats: Tensor | float, leverages: Sequence[float] = (1.0,)
) -> Bet:
    """Bet with the best posterior over the kind of loss and the stake.

    The bound holds for any posterior, and at the best one its gradient may treat it as constant.

    Args:
        sums: of `powers`.
        prior: (kinds, stakes) log-probabilities; uniform if None.
        nats: ln(1/δ) plus the KL over the weights.
        leverages: for each kind, κ: the claim is at most κ times its mean loss.
    """
    lost, rates, units = wealth_lost(sums), _rates(leverages), sums[0].item()
    before = -math.log(lost.size) if prior is None else prior.numpy(force=True)
    costs = lost - before + (nats.item() if isinstance(nats, Tensor) else nats)
    logs = _best_posterior(costs.ravel(), rates.ravel(), units).reshape(lost.shape)
    weights = np.exp(logs)
    slopes = weights @ _SERIES.T  # of the cost in the sums; the first are the stakes
    terms = sums[1:] * torch.from_numpy(slopes.ravel()).to(sums)
    cost = terms.sum() + (nats + float(np.vdot(weights, logs - before)))
    rate = float(np.vdot(weights, rates))
    return Bet(units, cost, float(slopes[:, 0].sum()), rate, terms[::3].sum())


def _best_posterior(costs: np.ndarray, rates: np.ndarray, units: float) -> np.ndarray:
    """Log-probabilities: minus each choice's cost, plus what its rate is worth at the bound.

    That worth depends on the posterior, so this is a fixed point, which a few rounds reach.
    """
    each = costs / units
    shares = -np.expm1(-np.minimum(each, 1)) + np.maximum(each - 1, 0) / math.e
    best = (shares / rates).argmin()
    cost, rate, worth = float(each[best]), float(rates[best]), math.inf
    for _ in range(_MOST_ROUNDS):
        earlier, worth = worth, units / rate * (math.expm1(cost) if cost < 1 else cost + math.e - 2)
        logs = worth * rates - costs
        logs -= logs.max()
        logs -= math.log(np.exp(logs).sum())
        if math.isclose(worth, earlier, rel_tol=1e-6):
            break
        weights = np.exp(logs)
        cost, rate = float(weights @ (costs + logs)) / units, float(weights @ rates)
    return logs


def _rates(leverages: Sequence[float]) -> np.ndarray:
    return STAKES / np.array(leverages)[:, None]
