"""The concentration inequalities behind the two papers.

FPS is Fard, Pineau and Szepesvári (2011); FS is Farahmand and Szepesvári, "Model Selection in
Reinforcement Learning". Throughout, Z is the mean of n values in [0, B] along a Markov chain whose
forgetting time is τ (1 for independent draws; see `pacrl_torch.bounds.mixing`).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.checks import check_at_least, check_delta


class Tails(NamedTuple):
    """Upper bounds on the probability that Z is too high, and that it is too low."""

    above: float
    below: float


def theorem1_bound(
    kl: Tensor | float, *, rate: float, factor: float = 1.0, delta: float = 0.05
) -> Tensor:
    """Theorem 1 of FPS: from a tail bound for each function to one for all posteriors.

    If P(R(f) > ε) ≤ C·exp(-cε²) for each f, then with probability 1 - δ every posterior ρ has
    ρR ≤ sqrt((ln((1 + C(c - 1))/δ) + KL(ρ ‖ ρ0))/(c - 1)).

    Args:
        kl: KL(ρ ‖ ρ0), of any shape. The result is differentiable in it.
        rate: c, above 1.
        factor: C, positive.
        delta: δ.

    >>> round(theorem1_bound(2.0, rate=101.0).item(), 4)
    0.31
    """
    check_delta(delta)
    if not 1 < rate < math.inf:
        raise ValueError(f"Theorem 1 needs a finite rate above 1, not {rate:g}: use more data.")
    _check_positive(factor=factor)
    if not isinstance(kl, Tensor):
        kl = torch.tensor(kl, dtype=torch.float64)
    return ((math.log((1 + factor * (rate - 1)) / delta) + kl) / (rate - 1)).sqrt()


def samson_tails(
    deviation: float, *, mean: float, largest: float, count: int, forgetting_time: float = 1.0
) -> Tails:
    """Samson's inequality (FPS, Theorem 6): bounds on P(Z - EZ ≥ ε) and P(EZ - Z ≥ ε).

    They are exp(-ε²n/(2Bτ(EZ + ε))) and exp(-ε²n/(2Bτ·EZ)).

    Args:
        deviation: ε, positive.
        mean: EZ.
        largest: B.
        count: n.
        forgetting_time: τ, or ‖Γ_n‖².

    >>> round(samson_tails(0.1, mean=0.5, largest=1.0, count=300).below, 4)
    0.0498
    """
    exponent = _rate(deviation, largest, count, forgetting_time) * deviation**2
    if not 0 <= mean <= largest:
        raise ValueError(f"mean must lie in [0, {largest:g}], not {mean}.")
    return Tails(
        above=math.exp(-exponent / (mean + deviation)),
        below=math.exp(-exponent / mean) if mean else 0.0,
    )


def noncentral_tails(
    deviation: float, *, slack: float, largest: float, count: int, forgetting_time: float = 1.0
) -> Tails:
    """The noncentral form (FS, Lemma 3), which is free of EZ and falls as exp(-nε).

    Bounds P(Z/(1 + a) - EZ ≥ ε) by exp(-anε/(2Bτ)), and P(EZ - Z/(1 - a) ≥ ε) by
    exp(-(1 - a)anε/(2Bτ(1 + a))). ``slack`` is a, in (0, 1); the rest is as in `samson_tails`.
    """
    if not 0 < slack < 1:
        raise ValueError(f"slack must lie strictly between 0 and 1, not {slack}.")
    exponent = _rate(deviation, largest, count, forgetting_time) * slack * deviation
    return Tails(above=math.exp(-exponent), below=math.exp(-exponent * (1 - slack) / (1 + slack)))


def _rate(deviation: float, largest: float, count: int, forgetting_time: float) -> float:
    _check_positive(deviation=deviation, largest=largest, count=count)
    return count / (2 * largest * check_at_least(forgetting_time, 1, "forgetting_time"))


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}.")
