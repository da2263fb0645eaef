"""Complexity regularisation: Theorems 1 and 2 of Farahmand and Szepesvári."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.checks import check_delta

ZETA_2 = math.pi**2 / 6  # Σ 1/k². The paper's proof takes it to be at most 1.05.


@dataclass(frozen=True)
class PenalisedSelector:
    """Theorem 1: pick the least R_k + C_k, where R_k is a noisy overestimate of a loss L_k.

    It assumes, for every ε > 0,

        P(L_k - (1 - a)·R_k > ε) ≤ c1·exp(-c2·ε)  and  P(R_k/(1 + a) - E R_k > ε) ≤ c3·exp(-c4·ε).

    Attributes:
        penalties: (k,) C_k, fixed before the risks are seen.
        slack: a, between 0 and 1.
        under: (c1, c2), the tail of underestimating the loss.
        over: (c3, c4), the tail of overestimating the mean risk.
    """

    penalties: Tensor
    slack: float
    under: tuple[float, float]
    over: tuple[float, float]

    def __post_init__(self) -> None:
        if not 0 < self.slack < 1 or not min(*self.under, *self.over) > 0:
            raise ValueError("slack must lie between 0 and 1, and the tails' constants above 0.")

    def choose(self, risks: Tensor) -> Tensor:
        """The index of the least R_k + C_k, along the last axis."""
        return (risks + self.penalties).argmin(-1)

    def oracle(self, mean_risks: Tensor) -> float:
        """(1 - a²)·min(E R_k + 2C_k), which both guarantees compare the pick's loss with."""
        return (1 - self.slack**2) * float((mean_risks + 2 * self.penalties).min())

    def loss_bound(self, mean_risks: Tensor, *, delta: float = 0.05) -> float:
        """Part A: the pick's loss is below this with probability at least 1 - δ."""
        delta = check_delta(delta)
        # A logarithm below zero would ask for a tail at ε < 0, where nothing is assumed.
        margins = (max(math.log(2 * mass / delta), 0) / rate for mass, rate in self._tails())
        return self.oracle(mean_risks) + sum(margins)

    def bad_pick_probability(self, excess: float) -> float:
        """Part B: a bound on the probability that the pick's loss passes `oracle` by α."""
        return sum(mass * math.exp(-rate * excess) for mass, rate in self._tails())

    def _tails(self) -> list[tuple[float, float]]:
        """(c1·c5, c2/2) and (c3·c6, c4/(2(1 - a²)))."""
        a, (c1, c2), (c3, c4) = self.slack, self.under, self.over
        c5 = float((-c2 * (1 - a) * self.penalties).exp().sum())
        c6 = float((-c4 * (1 + 2 * a) / (1 + a) * self.penalties).exp().sum())
        return [(c1 * c5, c2 / 2), (c3 * c6, c4 / (2 * (1 - a**2)))]


@dataclass(frozen=True)
class PaperConstants:
    """The constants of Algorithm 1 and Theorem 2.

    Attributes:
        largest: B, a bound on |Q_k|, |T Q_k| and the regressions.
        rows: n, the number of held-out transitions.
        slack: a.
        forgetting_time: τ; 1 for independent transitions.
    """

    largest: float
    rows: int
    slack: float = 0.5
    forgetting_time: float = 1.0

    @property
    def scale(self) -> float:
        """Kτ/(an), with K = 4B²(1 + 1/(1 - a)²)."""
        most = 4 * self.largest**2 * (1 + 1 / (1 - self.slack) ** 2)
        return most * self.forgetting_time / (self.slack * self.rows)

    def penalties(self, positions: Tensor) -> Tensor:
        """Line 7: b·ln(k)/((1 - a)²an) with b = 20Kτ/3, for positions k from 1.

        Theorem 2 states it with 1 - a in place of (1 - a)². Line 7's is the larger, so it meets
        the proof's conditions too.
        """
        return 20 / 3 * self.scale * positions.double().log() / (1 - self.slack) ** 2

    def oracle_bound(
        self, errors: Tensor, regression_errors: Tensor, penalties: Tensor, *, delta: float
    ) -> float:
        """Theorem 2's right-hand side, from ‖Q_k - TQ_k‖², b̄_k and C_k.

        The paper's 6.3 is 6 × 1.05; here it is 6 × π²/6.
        """
        a = self.slack
        terms = (2 * errors + 3 * regression_errors) / (1 - a) ** 2 + 2 * penalties
        return 4 * (1 - a**2) * float(terms.min()) + 34 * self.scale * math.log(6 * ZETA_2 / delta)


def delta_schedule(delta: float, positions: Tensor) -> Tensor:
    """Section 5.2: the kth regression's share of δ/3, in proportion to 1/k²."""
    return delta / (3 * ZETA_2 * positions.to(torch.float64).square())
