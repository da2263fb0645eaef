"""How much lower a function's squared error at first states is than a rival's.

Both are scored on the same returns, so the variance of the return cancels.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..bounds.betting import place_bet, stake_prior
from .held_out import Outcome, Scorer
from .targets import Targets

LOWER_SHARE = 0.9  # of a baseline's δ, for showing that the function is the better one
CREDIT_POWERS = range(-4, 4)  # the credit is γ^h times 3 to one of these powers
Rival = Callable[[Tensor], Tensor]


def gain_over_constant(
    outcomes: Sequence[Outcome], shares: Sequence[float], error: float, value: tuple[float, float]
) -> float:
    """A lower bound for the folds' average, given bounds on its ``error`` and the policy's value.

    The best constant is the policy's value. Any other is worse by their squared distance.
    """
    if any(outcome.anchor is None or not outcome.held_out.units for outcome in outcomes):
        return -error
    gain, credits = 0.0, []
    for outcome, share in zip(outcomes, shares, strict=True):
        constant, price = _constant(outcome, value)
        nats = outcome.held_out.confidence("gain_over_constant") + math.log(len(outcomes)) + price
        excess, credit = excess_bound(outcome, _everywhere(constant), 1, error, nats)
        gain -= share * (excess + max((constant - end) ** 2 for end in value))
        credits.append(credit)
    return max(gain - max(credits) * error, -error)


def gain_over_baseline(outcome: Outcome, baseline: Rival, error: float) -> tuple[float, float]:
    """An interval for one fixed function, whose squared error is at most ``error``."""
    held, largest = outcome.held_out, outcome.held_out.limits.width**2
    if outcome.anchor is None:
        return -error, largest

    def most(sign: int, share: float) -> float:
        nats = held.confidence("gain_over_baseline") - math.log(share)
        excess, credit = excess_bound(outcome, baseline, sign, error, nats)
        return excess + credit * error

    return max(-most(1, LOWER_SHARE), -error), min(most(-1, 1 - LOWER_SHARE), largest)


def excess_bound(
    outcome: Outcome, rival: Rival, sign: int, error: float, nats: float
) -> tuple[float, float]:
    """An upper bound on ``sign`` times the function's squared error less the rival's, and a credit.

    Where windows bootstrap, the bound is too low by at most the credit times the function's own
    squared error. The best credit is about γ^h times the two functions' distance over the error.
    """
    held = outcome.held_out
    sample, credit, stakes = held.sample, held.decay, None
    if held.bootstraps and len(cut := sample.kept(held.horizon)):
        gap = float((outcome.tested(cut).first.mean - rival(cut.starts)).square().mean())
        best = (math.log(gap + 1e-300) - math.log(error + 1e-300)) / math.log(9)
        credit = held.decay * 3.0 ** min(CREDIT_POWERS, key=lambda power: abs(power - best))
        nats += math.log(len(CREDIT_POWERS))  # it was chosen on these units

    def losses(scorer: Scorer) -> Callable[[Targets], Tensor]:
        return lambda cut: scorer(cut).excess(rival(cut.starts), sign, credit)

    if held.pilot is not None and len(held.pilot.kept(held.horizon)):
        stakes = stake_prior(held.kept_sums(held.pilot, losses(outcome.anchored)), held.units, nats)
    bet = place_bet(held.sums(losses(outcome.tested)), stakes, nats + outcome.kl)
    return held.limits.width**2 * float(bet.bound((2 + credit) * sample.drift)), credit


def _constant(outcome: Outcome, value: tuple[float, float]) -> tuple[float, float]:
    """A constant near the policy's value, and the nats that its choice costs."""
    held, limits = outcome.held_out, outcome.held_out.limits
    if held.pilot is None:
        points = 2 + math.isqrt(held.units)
        step = limits.width / (points - 1)
        return limits.low + step * round((sum(value) / 2 - limits.low) / step), math.log(points)
    if not len(cut := held.pilot.kept(held.horizon)):
        return (limits.low + limits.high) / 2, 0.0
    guesses = outcome.anchored(cut).first.mean if held.bootstraps else cut.outcomes.mean(1)
    return float(limits.clip(cut.mean_by_unit(guesses, lost="skip").mean())), 0.0


def _everywhere(constant: float) -> Rival:
    return lambda states: states.new_full((len(states),), constant, dtype=torch.float64)
