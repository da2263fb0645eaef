"""The second stage: descend the proved bound on held-out units, and state the certificate."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..bounds.betting import Bet, mean_interval, stake_prior
from ..certificates.certificate import Certificate
from ..models.value import TargetPolicy, ValueFunction
from .folds import Folds
from .tally import Wager, tally

ANCHOR_SHARE = 0.1  # of the policy value's δ, for the interval around the bootstrapped targets


def refusal(folds: Folds) -> Certificate | None:
    """The empty certificate, with its reason, if the data or the options allow no other."""
    limits, delta = folds.claims.limits, folds.claims.delta
    if limits is None:
        reason = "no range was declared. Pass reward_range=(low, high) or return_range=(low, high)"
        return Certificate(delta, reason=reason)
    if folds.unknown is not None:
        return Certificate(delta, trivial=limits.width**2 / 4, reason=folds.unknown)
    return None


def too_few_units(folds: Folds) -> bool:
    """Whether a fold is empty, or the counts alone make every bound on an error vacuous."""
    units = folds.census.units - folds.fold_of(folds.lost).bincount(minlength=2)
    confidence = len(folds.tested) * math.log(1 / max(folds.claims.deltas.values()))
    return bool(units.min() == 0) or -math.expm1(-confidence / float(units.sum())) > 0.25


class HeldOut:
    """Bets on the average of ``functions``, each of which is fixed without its own fold.

    ``valid`` is False if they are not: then only what needs no function is bet on, and the
    errors get the bound that clipping alone gives.
    """

    def __init__(
        self,
        folds: Folds,
        functions: Mapping[int, ValueFunction],
        policy: TargetPolicy | None,
        *,
        valid: bool = True,
    ) -> None:
        self.folds, self.claims, self.valid = folds, folds.claims, valid
        assert self.claims.limits is not None
        self.limits, census = self.claims.limits, folds.census
        self.largest = self.limits.width**2
        counts = census.units[list(folds.tested)]
        self.units = counts.sum()
        # The cap is read off the data, so each power of two has its own part of δ.
        doublings = (census.longest + folds.dropped - 1).bit_length()
        self.cap_share, cap = 1 / ((doublings + 1) * (doublings + 2)), 2**doublings
        if folds.drift:  # windows of one length, fixed beforehand
            self.cap_share, cap = 1.0, census.longest
        floor = self._confidence(self.claims.delta) / max(float(self.units), 1)
        self.wagers = {
            fold: Wager(
                function,
                policy,
                self.claims,
                self.limits,
                horizon=folds.horizon(fold, floor),
                paired=bool(census.episodes[1 - fold] > 1.5 * census.units[1 - fold]),
                cap=cap,
                dropped=folds.dropped,
            )
            for fold, function in functions.items()
        }
        # A fold's weight in the average is its weight in the sum of errors that is bounded.
        weights = counts / counts.new_tensor([self.wagers[fold].leverage for fold in folds.tested])
        self.shares, self.leverage = weights / weights.sum(), float(self.units / weights.sum())
        self.sums = tally(folds, self.wagers)

    def certificate(
        self, *, fixed: str, on_step: Callable[[Tensor, Tensor], None] | None = None
    ) -> Certificate:
        """Descend each claim's bound. ``on_step`` gets the main one, and its KL."""
        claims, census = self.claims, self.folds.census
        wager = self.wagers[self.folds.tested[0]]
        paired = bool((census.episodes > census.units).any())
        per_step = claims.deltas.keys() & {"visited_error", "bellman_residual"}
        steps = wager.cap if per_step and not self.folds.drift else None
        stated = Certificate(
            claims.delta,
            trivial=self.largest / 4,
            assumptions=claims.assumptions(
                paired=paired, joined=self.folds.joined, fixed=fixed, steps=steps
            ),
            visited_steps=steps,
            units=int(self.units),
            horizon=wager.horizon,
        )
        if "value_error" in claims.deltas:
            terms = self._value_error(on_step)
            stated = replace(stated, value_error=sum(terms.values()), terms=terms)
        if "visited_error" in claims.deltas:
            visited = self._per_step("visited_error", self.largest, None)
            if self.folds.drift and stated.value_error is not None:  # the same distribution
                visited = min(visited, stated.value_error)
            stated = replace(stated, visited_error=visited)
        if "bellman_residual" in claims.deltas:
            largest = self.largest * wager.residual_range
            residual = self._per_step(
                "bellman_residual", largest, on_step if wager.policy else None
            )
            stated = replace(stated, bellman_residual=residual)
            if claims.concentrability is not None:
                error = min(
                    residual * claims.concentrability / (1 - claims.gamma) ** 2, self.largest
                )
                terms = {"residual": residual, "concentrability": error - residual}
                stated = replace(stated, value_error=error, terms=terms)
            elif claims.off_policy:
                reason = "the value of a target policy needs concentrability=, which you declare"
                stated = replace(stated, reason=reason)
        if "policy_value" in claims.deltas:
            stated = replace(stated, policy_value=self._policy_value(stated.value_error))
        return stated

    def _confidence(self, delta: float) -> float:
        return len(self.folds.tested) * math.log(1 / self._usable(delta))

    def _usable(self, delta: float) -> float:
        return delta * (1 - self.folds.spent / self.claims.delta)

    def _held(self, name: str) -> Tensor:
        """(tested folds, ...) a sum over each fold's own held-out units."""
        return torch.stack([self.sums[fold, fold][name] for fold in self.folds.tested])

    def _bet(self, name: str, delta: float) -> Bet:
        confidence = self._confidence(delta)
        priors = [
            stake_prior(self.sums[fold, 1 - fold][name], self.units, confidence)
            for fold in self.folds.tested
        ]
        return Bet(self._held(name).sum(0), torch.stack(priors), confidence)

    def _descend(
        self,
        bet: Bet,
        convert: Callable[[Tensor], Tensor],
        on_step: Callable[[Tensor, Tensor], None] | None,
    ) -> Tensor:
        """The bound on the mean loss. ``convert`` turns it into the claim, for ``on_step``."""
        report = None if on_step is None else lambda mean, kl: on_step(convert(mean), kl)
        return bet(bet.descend(report))

    def _value_error(self, on_step: Callable[[Tensor, Tensor], None] | None) -> dict[str, float]:
        if not self.valid:
            if on_step is not None:
                on_step(self.units.new_tensor(self.largest), self.units.new_zeros(()))
            return {"confidence": self.largest}
        bet = self._bet("value_error", self.claims.deltas["value_error"])
        leverage, mixing = self.leverage, 2 * self.folds.drift

        def convert(mean: Tensor) -> Tensor:
            return self.largest * (leverage * (mean + mixing)).clamp(max=1)

        upper = self._descend(bet, convert, on_step)
        bound = float(convert(upper))
        # Share the bound out among its causes, for the advice that a vacuous result gives.
        mean = max(float(bet.sums[1] / self.units), 0.0)
        tails = min(float(self._held("tails").sum() / self.units), mean)
        margin = max(float(upper) - mean, 1e-300)
        parts = {"empirical": mean - tails, "unseen_tail": tails, "confidence": margin}
        parts["mixing"] = mixing
        parts["contraction"] = (leverage - 1) * sum(parts.values())
        return {name: bound * part / sum(parts.values()) for name, part in parts.items()}

    def _per_step(
        self, name: str, largest: float, on_step: Callable[[Tensor, Tensor], None] | None
    ) -> float:
        exposures = self._held("exposure")
        if not self.valid or exposures.min() == 0:
            return largest
        bet = self._bet(name, self.claims.deltas[name] * self.cap_share)
        bet = replace(bet, exposures=exposures, shares=self.shares)

        def convert(mean: Tensor) -> Tensor:
            return largest * (mean + self.folds.drift).clamp(max=1)

        return float(convert(self._descend(bet, convert, on_step)))

    def _policy_value(self, value_error: float | None) -> tuple[float, float]:
        claims, limits = self.claims, self.limits
        delta = self._usable(claims.deltas["policy_value"])
        share = 1.0 if claims.off_policy else ANCHOR_SHARE * claims.stationary
        found = [self.units.new_tensor([0.0, 1.0])]
        widen = self.units.new_tensor([-1.0, 1.0])
        if share < 1 and self.units > 0:  # logged returns need no function, so all folds count
            returns = sum(self.sums[self.folds.tested[0], fold]["returns"] for fold in (0, 1))
            found.append(mean_interval(torch.as_tensor(returns), delta * (1 - share)))
        wagers = self.wagers.values()
        anchored = claims.off_policy or all(wager.bootstraps for wager in wagers)
        if anchored and self.valid and value_error is not None:
            each = delta * share / len(wagers)
            anchors = torch.stack([mean_interval(sums, each) for sums in self._held("anchors")])
            pull = 1.0 if claims.off_policy else max(wager.decay for wager in wagers)
            bias = pull * math.sqrt(value_error) / (limits.width or 1.0)
            found.append(self.shares @ anchors + widen * bias)
        ends = torch.stack(found) + widen * self.folds.drift
        low, high = sorted(
            min(max(float(end), 0), 1) for end in (ends[:, 0].max(), ends[:, 1].min())
        )
        return limits.low + low * limits.width, limits.low + high * limits.width
