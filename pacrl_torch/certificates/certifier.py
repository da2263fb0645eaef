"""The one certifier: from the bets of one or two folds to a function and its certificate."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..bounds.betting import ROUNDING, Bet, mean_interval
from ..data.fingerprint import Fingerprint
from ..models.policy import TargetPolicy
from ..models.value import AverageValue, ValueFunction
from .certificate import Certificate
from .checks import objection
from .held_out import PER_STEP, HeldOut, Outcome
from .sample import Sample

ANCHOR_SHARE = 0.1  # of the policy value's δ, for the interval around the bootstrapped targets


def refusal(
    sample: Sample,
    folds: Sequence[Sample],
    used: Sequence[Fingerprint],
    policy: TargetPolicy | None,
) -> Certificate | None:
    """The empty certificate, if the data or the options allow no other. See `objection`."""
    if sample.declared.limits is None:
        reason = "no range was declared. Pass reward_range=(low, high) or return_range=(low, high)"
        return withheld(sample, reason)
    found = sample.first.unknown or objection(sample, folds, used, policy)
    return None if found is None else withheld(sample, found)


def withheld(sample: Sample, reason: str) -> Certificate:
    """A certificate that states nothing, and says why."""
    limits = sample.declared.limits
    trivial = None if limits is None else limits.width**2 / 4
    return Certificate(sample.declared.delta, trivial=trivial, reason=reason)


def certificate(
    outcomes: Sequence[Outcome], *, fixed: str, others: Sequence[HeldOut] = ()
) -> tuple[ValueFunction, Certificate]:
    """The average of the folds' functions, and what their bets prove about it.

    An outcome without bets gets the bounds that clipping alone gives.

    Args:
        fixed: names what must not have seen the data, for the list of assumptions.
        others: folds that test no function. Their returns still narrow the policy's value.
    """
    held = outcomes[0].held_out
    sample, declared, largest = held.sample, held.declared, held.limits.width**2
    folds = [*(outcome.held_out for outcome in outcomes), *others]
    steps = held.cap if declared.deltas.keys() & PER_STEP and not sample.drift else None
    data = sample.first.data
    stated = Certificate(
        declared.delta,
        trivial=largest / 4,
        assumptions=declared.assumptions(
            paired=data.group_ids is not None and data.cluster_ids is None,
            clustered=data.cluster_ids is not None,
            joined=sample.first.joined,
            fixed=fixed,
            steps=steps,
        ),
        visited_steps=steps and min(steps, declared.finite_horizon or steps),
        units=sum(outcome.held_out.units for outcome in outcomes),
        horizon=held.horizon,
    )
    shares, error = _combine(outcomes, "value_error")
    if "value_error" in declared.deltas:
        stated = replace(stated, value_error=error, terms=_causes(outcomes, error))
    if "visited_error" in declared.deltas:
        visited = largest * _per_step(outcomes, "visited_error", shares)
        # Long trajectories visit the very distribution that the value error is about.
        stated = replace(stated, visited_error=min(visited, error) if sample.drift else visited)
    if "bellman_residual" in declared.deltas:
        residual = largest * held.residual_range * _per_step(outcomes, "bellman_residual", shares)
        stated = replace(stated, bellman_residual=residual)
        if declared.concentrability is not None:
            error = min(residual * declared.concentrability / (1 - declared.gamma) ** 2, largest)
            terms = {"residual": residual, "concentrability": error - residual}
            stated = replace(stated, value_error=error, terms=terms)
        elif declared.off_policy:
            reason = (
                "the value error under a target policy needs concentrability=, which you declare"
            )
            stated = replace(stated, reason=reason)
    if "policy_value" in declared.deltas:
        anchor = (shares, error) if declared.off_policy else _combine(outcomes, "anchor")
        low, high = _policy_value(outcomes, folds, *anchor)
        stated = replace(stated, policy_value=(low, high))
        if low > high:
            stated = withheld(sample, _DISJOINT)
    functions = [outcome.function for outcome in outcomes]
    return functions[0] if len(functions) == 1 else AverageValue(functions, shares), stated


_DISJOINT = (
    "the lower and the upper bound on the policy's value cross, which refutes an assumption. Leave "
    "out stationary, a forgetting or mixing time or a concentrability, or mark dependent episodes "
    "with cluster_ids"
)


def _combine(outcomes: Sequence[Outcome], claim: str) -> tuple[list[float], float]:
    """Each fold's share in the average, and the bound on the average's squared value error."""
    held, units = outcomes[0].held_out, [outcome.held_out.units for outcome in outcomes]
    largest = held.limits.width**2
    if any(claim not in outcome.bets for outcome in outcomes):
        return [count / sum(units) if sum(units) else 1.0 for count in units], largest
    counts, costs, stakes = torch.stack([torch.stack(o.bets[claim]) for o in outcomes]).T
    weights = counts * stakes / counts.new_tensor([o.held_out.leverage for o in outcomes])
    pooled = Bet(counts.sum(), costs.sum(), counts @ stakes / counts.sum())
    bound = (pooled.bound() + 2 * held.sample.drift) * (counts @ stakes) / weights.sum()
    return (weights / weights.sum()).tolist(), largest * min(float(bound), 1.0)


def _causes(outcomes: Sequence[Outcome], bound: float) -> dict[str, float]:
    """Share the bound out among its causes, for the advice that a vacuous result gives."""
    held = outcomes[0].held_out
    if "value_error" not in outcomes[0].bets:
        return {"confidence": bound}
    units = sum(outcome.held_out.units for outcome in outcomes)
    loss, tails, kl = (sum(part) for part in zip(*(o.causes for o in outcomes), strict=True))
    mean = max(loss / units, 0.0)
    upper = sum(float(o.bets["value_error"].bound()) * o.held_out.units for o in outcomes) / units
    margin, tails = max(upper - mean, 1e-300), min(tails / units, mean)
    distance = margin * kl / (kl + len(outcomes) * held.confidence("value_error"))
    parts = {"empirical": mean - tails, "unseen_tail": tails, "confidence": margin - distance}
    parts |= {"kl": distance, "mixing": 2 * held.sample.drift}
    parts["contraction"] = (held.leverage - 1) * sum(parts.values())
    return {name: bound * part / sum(parts.values()) for name, part in parts.items()}


def _per_step(outcomes: Sequence[Outcome], claim: str, shares: Sequence[float]) -> float:
    """The bound on a mean over visited states, as a share of its largest value."""
    if not all(outcome.exposure for outcome in outcomes):
        return 1.0
    cost = max(sum(float(outcome.bets[claim].cost) for outcome in outcomes), 0.0)
    rates = (cost / (float(each.bets[claim].stake) * each.exposure) for each in outcomes)
    bound = max(w * math.expm1(min(rate, 700)) for w, rate in zip(shares, rates, strict=True))
    return min(bound * (1 + ROUNDING) + outcomes[0].held_out.sample.drift, 1.0)


def _policy_value(
    outcomes: Sequence[Outcome], folds: Sequence[HeldOut], shares: Sequence[float], error: float
) -> tuple[float, float]:
    """Intersect the interval of the logged returns with one around the anchors."""
    held = folds[0]
    declared, limits, delta = held.declared, held.limits, held.delta("policy_value")
    share = 1.0 if declared.off_policy else ANCHOR_SHARE * declared.stationary
    widen = torch.tensor([-1.0, 1.0], dtype=torch.float64, device=held.sample.device)
    found: list[Tensor] = [widen.clamp(min=0)]
    if share < 1 and any(fold.units for fold in folds):
        returns = torch.stack([fold.returns() for fold in folds]).sum(0)
        found.append(mean_interval(returns, delta * (1 - share)))
    anchors = [outcome.anchors for outcome in outcomes if outcome.anchors is not None]
    if len(anchors) == len(outcomes):
        around = torch.stack([mean_interval(s, delta * share / len(anchors)) for s in anchors])
        pull = 1.0 if declared.off_policy else max(o.held_out.decay for o in outcomes)
        bias = pull * math.sqrt(error) / (limits.width or 1.0)
        found.append(widen.new_tensor(shares) @ around + widen * bias)
    ends = torch.stack(found) + widen * held.sample.drift
    low, high = (min(max(float(end), 0), 1) for end in (ends[:, 0].max(), ends[:, 1].min()))
    return limits.low + low * limits.width, min(limits.low + high * limits.width, limits.high)
