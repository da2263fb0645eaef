"""What `evaluate`, `certify` and `compare` say of the value of a target policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..certificates.approximate import Interval, Scores, narrowed, within
from ..certificates.certificate import Certificate
from ..certificates.certifier import withheld
from ..certificates.declarations import Declarations
from ..certificates.result import Result, consulted_results, result_of
from ..certificates.reuse import fingerprints_of
from ..certificates.sample import Sample, check_together
from ..data.fingerprint import Fingerprint
from ..estimators.default import ESTIMATORS, Estimates, SimulatedEstimates, estimate_all
from ..estimators.finite_bound import finite_bounds
from ..estimators.model import Model
from ..estimators.ratios import has_ratios
from ..estimators.simulation.values import fit_values
from ..estimators.table import Table, tabular
from ..estimators.weighted_bound import weighted_bounds
from ..features.base import FeatureMap
from ..models.policy import ContinuousPolicy, Target, TargetPolicy
from .folds import folds
from .ingredients import Function, Ingredients

PILOT_BLOCKS = 16  # a quarter of the units fits what the others are certified with
WEIGHTED_SHARE = 0.7  # of δ, where logged probabilities allow both kinds of bound

LOGGED = (
    "action_probabilities are those with which the logger chose, unrounded, and nothing unlogged "
    "drove both an action and its outcome"
)
DENSITIES = "action_probabilities are densities: no single action had a probability above 0"
NO_STEP_LOST = "whether a step was logged did not depend on its action or outcome"
ATOMS = (
    "the logged actions repeat some values, as numbered, clipped or coarsely rounded ones do, so "
    "their probabilities cannot be compared with a density. Log each action as it was drawn, or "
    "number the actions and let the policy give their probabilities"
)
FINITE = (
    "the states are finite and Markov: given a state and an action, the reward and the next state "
    "owe nothing to the past or to anything unlogged, nor does whether the step was logged"
)
CROSSED = (
    "two bounds on the policy's value cross, which refutes an assumption. Check "
    "action_probabilities, and mark dependent episodes with cluster_ids"
)


def check_estimator(estimator: str, *, off_policy: bool = True) -> None:
    """Refuse an unknown name."""
    if estimator != "auto" and not off_policy:
        raise ValueError("estimator is about a target policy. Pass policy= too.")
    if estimator not in ESTIMATORS:
        raise ValueError(f"estimator is {estimator!r}. Use one of {', '.join(ESTIMATORS)}.")


@dataclass(frozen=True)
class Proved:
    """Bounds, with what they assume beyond the declarations; or why they are the whole range."""

    bounds: Interval
    assumptions: tuple[str, ...]
    reason: str | None = None


@dataclass(frozen=True)
class Logs:
    """A sample and its two folds, ready to judge any policy. None is the one that logged it."""

    sample: Sample
    halves: Sequence[Sample]
    features: FeatureMap | None
    seed: int
    used: tuple[Fingerprint, ...] = ()  # the data that made the features

    @staticmethod
    def of(
        data: Any,
        asked: Declarations,
        features: Function | None,
        *,
        seed: int,
        device: torch.device | str | None = None,
        first_states: Tensor | None = None,
    ) -> "Logs":
        """Check and split a user's data."""
        sample = Sample.of(data, asked, device)
        if first_states is not None:
            sample = replace(sample, first_states=_like_observations(first_states, sample))
        halves = folds(sample, seed=seed)
        check_together(sample, halves)
        with consulted_results() as sources:
            fixed = Ingredients(sample, features, None, None).features
        return Logs(sample, halves, fixed, seed, fingerprints_of(sources, features))

    def target(self, policy: Function | None) -> Target | None:
        """Check a user's policy."""
        target = Ingredients(self.sample, None, None, policy).target
        if target is not None:
            states = self.sample.first.data.observations[:256]
            (target.draws if isinstance(target, ContinuousPolicy) else target)(states)
        return target

    def judge(self, policy: Target | None) -> "Judged":
        """Estimate a policy's value."""
        return self.judge_all([policy])[0]

    def judge_all(self, policies: Sequence[Target | None]) -> list["Judged"]:
        """Estimate several policies' values, sharing the work among them."""
        found = estimate_all(self.sample, self.halves, policies, self.features, self.seed)
        return [Judged(self, *pair) for pair in zip(policies, found, strict=True)]

    @cached_property
    def parts(self) -> list[Sample]:
        """A pilot and the rest."""
        return folds(self.sample, seed=self.seed, pilot=PILOT_BLOCKS)

    def approximate(self, scores: Sequence[Scores], delta: float, *, gain: bool) -> Interval:
        """The shortest interval that holds those of all the scores, within the range."""
        limits, ends = self.sample.declared.limits, [each.interval(delta) for each in scores]
        low, high = min(end[0] for end in ends), max(end[1] for end in ends)
        if self.sample.first.unknown or not low <= high:
            low, high = -math.inf, math.inf
        if limits is None:
            return low, high
        least, most = (-limits.width, limits.width) if gain else (limits.low, limits.high)
        return within(low, (least, most)), within(high, (least, most))

    def assumptions(self, proved: Proved) -> tuple[str, ...]:
        """All that some bounds take on trust."""
        data, declared = self.sample.first.data, self.sample.declared
        listed = replace(declared, concentrability=None).assumptions(
            paired=data.group_ids is not None and data.cluster_ids is None,
            clustered=data.cluster_ids is not None,
            joined=self.sample.first.joined,
            fixed="the features",
            steps=None,
        )
        return (*dict.fromkeys(proved.assumptions), *listed[1:])  # less "Markov states"


def _like_observations(states: Tensor, sample: Sample) -> Tensor:
    like = sample.probe
    if states.ndim == 0 or not len(states) or states[0].numel() != like[0].numel():
        raise ValueError(
            f"first_states has shape {tuple(states.shape)}. Pass one or more observations, each "
            f"of shape {tuple(like.shape[1:])}."
        )
    states = states.reshape(-1, *like.shape[1:]).to(like)
    return states if sample.clock is None else sample.clock.attach(states, torch.tensor(0))


@dataclass(frozen=True)
class Judged:
    """A policy with its estimates."""

    logs: Logs
    policy: Target | None
    estimates: Estimates

    def value_bounds(self, delta: float) -> Proved:
        """Bounds on the policy's value that fail with probability at most δ."""
        limits, found = self.logs.sample.declared.bounded, self._shares(delta)
        low, high = (limits.low + end * limits.width for end in found.bounds)
        return replace(found, bounds=(low, high))

    def gain_bounds(self, baseline: "Judged", delta: float) -> Proved:
        """The same for its gain over a baseline."""
        sample, found = self.logs.sample, []
        if sample.declared.bounded.width == 0:
            return Proved((0.0, 0.0), ())
        paired = self._weighable and baseline._weighable
        if paired:
            found.append(self._weighted([baseline.policy], delta * WEIGHTED_SHARE))
            delta *= 1 - WEIGHTED_SHARE
        if not paired or self._obstacle is None:
            mine = self._finite(delta * 0.7) if paired else self._shares(delta * 0.7)
            theirs = baseline._shares(delta * 0.3)
            bounds = (mine.bounds[0] - theirs.bounds[1], mine.bounds[1] - theirs.bounds[0])
            needs = (*mine.assumptions, *theirs.assumptions)
            found.append(Proved(bounds, needs, mine.reason or theirs.reason))
        both, width = _intersect(found), sample.declared.bounded.width
        return replace(both, bounds=(both.bounds[0] * width, both.bounds[1] * width))

    @property
    def _weighable(self) -> bool:
        return has_ratios(self.logs.sample, self.policy)

    @property
    def _obstacle(self) -> str | None:
        """Why the bound for finite states is left out. That never makes a certificate false."""
        sample = self.logs.sample
        if not tabular(sample, self.policy):
            return "the states or the actions do not recur"
        if not self.estimates.support.markov:
            return "the observations do not look like Markov states"
        if sample.first.data.cluster_ids is not None:
            return "the episodes of a cluster may depend on one another"
        if sample.lossy:
            return "the logs lack some final observations"
        return None

    def _shares(self, delta: float) -> Proved:
        """The value's bounds as shares of the range. Only the data's form decides δ's parts."""
        if self.logs.sample.declared.bounded.width == 0:
            return Proved((0.0, 1.0), ())
        if self.policy is None:
            return self._weighted([], delta)
        if not self._weighable:
            return self._finite(delta)
        weighted = self._weighted([], delta * WEIGHTED_SHARE)
        return _intersect([weighted, self._finite(delta * (1 - WEIGHTED_SHARE))])

    def _weighted(self, baselines: Sequence[Target | None], delta: float) -> Proved:
        logs, policies = self.logs, [self.policy, *baselines]
        trusted = self._control is not None and logs.sample.cut_evenly
        bounds = weighted_bounds(
            logs.parts, policies, self._control, trusted=trusted, delta=delta, seed=logs.seed
        )
        needs = {
            LOGGED: self.policy is not None,
            DENSITIES: any(isinstance(policy, ContinuousPolicy) for policy in policies),
            NO_STEP_LOST: trusted,
        }
        return Proved(bounds, tuple(line for line, needed in needs.items() if needed))

    @cached_property
    def _control(self) -> Model | None:
        """A model of the pilot, if the logs say how likely every action was."""
        sample, pilot = self.logs.sample, self.logs.parts[0]
        rows = sample.example.data.action_probabilities
        if self.policy is None or rows is None or rows.ndim == 1:
            return None
        return Model.fit(pilot, self.policy, self.logs.features) if pilot.census.rows else None

    def _finite(self, delta: float) -> Proved:
        if self._obstacle is not None:
            reason = (
                f"{self._obstacle}, so a policy's value needs action_probabilities in the data "
                "and, for continuous actions, a policy that returns a distribution"
            )
            dense = isinstance(self.policy, ContinuousPolicy) and self.policy.random
            return Proved((0.0, 1.0), (), ATOMS if dense and self.logs.sample.atoms else reason)
        table = self.estimates.model.equations
        assert isinstance(table, Table) and isinstance(self.policy, TargetPolicy)
        if table.steps is not None:
            table = Table.of(self.logs.sample, self.policy, timed=True)
        return Proved(finite_bounds(self.logs.parts, table, delta=delta), (FINITE,))


def _intersect(found: Sequence[Proved]) -> Proved:
    """Only the bounds that give an end have their assumptions listed."""
    low, high = max(found, key=lambda p: p.bounds[0]), min(found, key=lambda p: p.bounds[1])
    needs = tuple(dict.fromkeys((*low.assumptions, *high.assumptions)))
    return Proved((low.bounds[0], high.bounds[1]), needs, low.reason and high.reason)


def with_target(result: Result, judged: Judged, estimator: str, *, certified: bool) -> Result:
    """Give a result the target's estimate, interval, support and, if ``certified``, bounds."""
    logs, stated = judged.logs, result.certificate
    judged.estimates.check_probabilities()
    declared, scores = logs.sample.declared, judged.estimates.named(estimator)
    if certified and declared.target_delta:
        stated = _stated(stated, judged.value_bounds(declared.target_delta), logs)
    interval = logs.approximate(scores, declared.delta, gain=False)
    value, interval = narrowed(scores[0].value, interval, stated.policy_value)
    support = judged.estimates.support
    return replace(result, estimate=value, interval=interval, support=support, certificate=stated)


def _stated(stated: Certificate, proved: Proved, logs: Logs) -> Certificate:
    (low, high), others = proved.bounds, stated.policy_value or proved.bounds
    if (low := max(low, others[0])) > (high := min(high, others[1])):
        return withheld(logs.sample, CROSSED)
    needs = (*stated.assumptions, *proved.assumptions) if stated.assumptions else None
    reasons = (stated.reason, None if stated.policy_value else proved.reason)
    return replace(
        stated,
        policy_value=(low, high),
        assumptions=needs or logs.assumptions(proved),
        reason="; ".join(filter(None, reasons)) or None,
    )


def continuous_result(judged: Judged, refused: Certificate | None, **more: Any) -> Result:
    """The result for continuous actions, to which `with_target` adds the policy's value."""
    sample, estimates, policy = judged.logs.sample, judged.estimates, judged.policy
    assert isinstance(estimates, SimulatedEstimates) and isinstance(policy, ContinuousPolicy)
    function = fit_values(estimates.simulated.simulator, sample, policy, judged.logs.seed)
    stated = refused or withheld(sample, "a value function's errors need discrete actions")
    return result_of(sample, function, stated, **more)
