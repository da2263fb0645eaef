"""The one certifier: from the bets of one or two folds to a function and its certificate."""

from collections.abc import Sequence
from dataclasses import replace

from ..bounds.betting import Bet
from ..data.fingerprint import Fingerprint
from ..models.policy import TargetPolicy
from ..models.value import AverageValue, ValueFunction
from .certificate import Certificate
from .checks import objection
from .gains import Rival, gain_over_baseline, gain_over_constant
from .held_out import Outcome
from .policy_value import policy_interval
from .sample import Sample
from .visited import PER_STEP, with_visited

_DISJOINT = (
    "the lower and the upper bound on the policy's value cross, which refutes an assumption. Leave "
    "out stationary, a forgetting or mixing time or a concentrability, or mark dependent episodes "
    "with cluster_ids"
)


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
    outcomes: Sequence[Outcome],
    *,
    fixed: str,
    others: Sequence[Sample] = (),
    baseline: Rival | None = None,
) -> tuple[ValueFunction, Certificate]:
    """The average of the folds' functions, and what their bets prove about it.

    An outcome without an anchor gets the bounds that clipping alone gives.

    Args:
        fixed: names what must not have seen the data, for the list of assumptions.
        others: folds that test no function. Their returns still narrow the policy's value.
        baseline: a clipped function, with which the one outcome's function is compared.
    """
    held = outcomes[0].held_out
    sample, declared, data = held.sample, held.declared, held.sample.first.data
    shares, error = _combine(outcomes, "value_error")
    functions = [outcome.function for outcome in outcomes]
    function = functions[0] if len(functions) == 1 else AverageValue(functions, shares)
    stated = Certificate(
        declared.delta,
        trivial=held.limits.width**2 / 4,
        units=sum(outcome.held_out.units for outcome in outcomes),
        horizon=held.horizon,
    )
    if "value_error" in declared.deltas:
        stated = replace(stated, value_error=error, terms=_causes(outcomes, error))
    if declared.deltas.keys() & PER_STEP:
        stated = with_visited(stated, outcomes, others, shares)
    if "policy_value" in declared.deltas:
        anchors = _combine(outcomes, "anchor")
        if declared.off_policy:  # the value error follows from the residual
            assert stated.value_error is not None
            anchors = (shares, stated.value_error)
        value = policy_interval(outcomes, others, *anchors)
        if value[0] > value[1]:
            return function, withheld(sample, _DISJOINT)
        stated = replace(stated, policy_value=value)
        if "gain_over_constant" in declared.deltas:
            gain = gain_over_constant(outcomes, shares, error, value)
            stated = replace(stated, gain_over_constant=gain)
    if baseline is not None:
        (outcome,) = outcomes
        stated = replace(stated, gain_over_baseline=gain_over_baseline(outcome, baseline, error))
    assumptions = declared.assumptions(
        paired=data.group_ids is not None and data.cluster_ids is None,
        clustered=data.cluster_ids is not None,
        joined=sample.first.joined,
        fixed=fixed,
        steps=stated.visited_steps,
    )
    return function, replace(stated, assumptions=assumptions)


def _combine(outcomes: Sequence[Outcome], claim: str) -> tuple[list[float], float]:
    """Each fold's share in the average, and the bound on the average's squared value error."""
    held, units = outcomes[0].held_out, [outcome.held_out.units for outcome in outcomes]
    largest = held.limits.width**2
    if any(claim not in outcome.bets for outcome in outcomes):
        return [count / sum(units) if sum(units) else 1.0 for count in units], largest
    bets = [outcome.bets[claim] for outcome in outcomes]
    weights = [bet.units * bet.rate for bet in bets]
    bound = float(held.error_bound(Bet.pooled(bets)))
    return [weight / sum(weights) for weight in weights], min(bound, largest)


def _causes(outcomes: Sequence[Outcome], bound: float) -> dict[str, float]:
    """Share the bound out among its causes, for the advice that a vacuous result gives."""
    held = outcomes[0].held_out
    if "value_error" not in outcomes[0].bets:
        return {"confidence": bound}
    bet = Bet.pooled([outcome.bets["value_error"] for outcome in outcomes])
    leverage, kl = held.leverages[0], sum(outcome.kl for outcome in outcomes)
    mean = max(float(bet.loss / (bet.units * bet.rate)) / leverage, 0.0)
    margin = max(float(bet.bound()) / leverage - mean, 1e-300)
    tails = min(sum(outcome.held_out.tails() for outcome in outcomes) / len(outcomes), mean)
    distance = margin * kl / (kl + len(outcomes) * held.confidence("value_error"))
    parts = {"empirical": mean - tails, "unseen_tail": tails, "confidence": margin - distance}
    parts |= {"kl": distance, "mixing": 2 * held.sample.drift}
    parts["contraction"] = (leverage - 1) * sum(parts.values())
    return {name: bound * part / sum(parts.values()) for name, part in parts.items()}
