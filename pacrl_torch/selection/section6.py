"""Choose a policy, by the two routes in section 6 of Farahmand and Szepesvári."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..bellman.action_values import most_unknowns
from ..certificates.approximate import within
from ..certificates.declarations import Declarations
from ..data.episodes import find_episodes
from ..data.splits import FEWEST_STRETCHES, hold_out
from ..data.transitions import Transitions
from ..estimators.table import recurs
from ..evaluation.certify import certify
from ..evaluation.off_policy import Logs
from ..features.adapted import StateTable
from ..features.base import evaluation_copy
from ..models.policy import TargetPolicy, count_actions
from .bases import feature_ladder
from .candidates import call, logged_actions, state_values
from .learners import Features, solve
from .policy_choice import PolicyChoice
from .q_functions import LoggedActions, unlogged
from .select import select

FeatureChoices = Features | Sequence[Features] | Mapping[str, Features] | None


class Section6:
    """Policies of discrete actions, to be valued at ``first`` states or at the logged ones.

    Attributes:
        targets: by position, those that take only logged actions. The others get no estimate.
    """

    def __init__(
        self,
        names: list[str],
        policies: Sequence[Callable[[Tensor], Any]],
        data: Transitions,
        asked: Declarations,
        first: Tensor | None,
    ) -> None:
        self.names, self.data, self.asked, self.given = names, data, asked, first is not None
        self.episodes, self.codes = find_episodes(data), logged_actions(data).unique()
        starts = self.episodes.data.observations[self.episodes.starts]
        self.first = starts if first is None else first
        visited = (self.first, data.next_observations[~data.terminations])
        outputs = (call(policy, x) for policy in policies for x in visited if len(x))
        self.actions = max(count_actions(self.codes, output) for output in outputs)
        targets = [TargetPolicy(evaluation_copy(policy), self.actions) for policy in policies]
        odds = (torch.cat([target(x) for x in visited if len(x)]) for target in targets)
        lacking = [unlogged(each, self.codes) for each in odds]
        if lacking[0] is not None and None not in lacking:
            raise ValueError(lacking[0])
        self.targets = {k: target for k, target in enumerate(targets) if lacking[k] is None}

    def by_model(self, seed: int) -> PolicyChoice:
        """Solve a learnt model for each policy: `compare`'s table, or its simulator."""
        first = self.first if self.given else None
        logs = Logs.of(self.data, self.asked, None, seed=seed, first_states=first)
        judged = zip(self.targets, logs.judge_all([*self.targets.values()]), strict=True)
        values = {k: each.estimates.named("direct")[0].value for k, each in judged}
        return self._choice(values, "a learnt model proves nothing")

    def by_values(self, features: FeatureChoices, seed: int) -> PolicyChoice:
        """Fit LSTD-Q with each feature map on half of the episodes; BERMIN picks on the rest."""
        data, gamma, reason = self.data, self.asked.gamma, self._why_no_intervals()
        training, held = hold_out(data, seed=seed)
        bases = _named_features(features, training, len(self.codes), seed)
        # The held-out rows choose a fit, so every fit that they might have chosen pays.
        delta = self.asked.delta / (len(self.names) * len(bases))
        values, chosen, certificates = {}, [""] * len(self.names), []
        for k, target in self.targets.items():
            options: dict[str, Any] = {"gamma": gamma, "policy": target, "seed": seed}
            half, whole = (
                LoggedActions(x, gamma, target, self.actions, part=True) for x in (training, data)
            )
            fits = {name: solve(training, basis, half, None, 1) for name, basis in bases.items()}
            choice = select(fits, held, **options)
            q = solve(data, bases[choice.name], whole, None, 1)
            values[k] = float(state_values(q(self.first), target(self.first)).mean())
            chosen[k] = choice.name
            if reason is None:
                limits = self.asked.bounded
                options |= {"reward_range": limits.rewards, "delta": delta}
                options |= {"return_range": (limits.low, limits.high)}
                options |= {"concentrability": self.asked.concentrability}
                certificates.append(certify(choice.candidate, held, **options).certificate)
                values[k] = within(values[k], certificates[-1].policy_value)
        bounds = [each.policy_value for each in certificates if each.policy_value]
        proved = len(bounds) == len(self.names)
        found = self._choice(values, None if proved else reason or certificates[0].reason)
        found = replace(found, features=chosen, certificates=certificates)
        if not proved:
            return found
        tied = [k for k in found.ranking if bounds[k][1] >= max(low for low, _ in bounds)]
        return replace(found, intervals=bounds, tied=tied, assumptions=certificates[0].assumptions)

    def _why_no_intervals(self) -> str | None:
        if self.asked.concentrability is None or self.asked.limits is None:
            return "they need reward_range= and concentrability=, which you declare"
        if self.given or len(self.episodes.units.unique()) < FEWEST_STRETCHES:
            return f"they need {FEWEST_STRETCHES} or more episodes, and the logged first states"
        if len(self.targets) < len(self.names):
            return "no concentrability covers a policy that takes an action never logged"
        return None

    def _choice(self, values: Mapping[int, float], reason: str | None) -> PolicyChoice:
        """Without intervals no policy is ruled out, so all are tied."""
        limits = self.asked.limits
        estimates = torch.full((len(self.names),), -math.inf, dtype=torch.float64)
        for k, value in values.items():
            estimates[k] = within(value, None if limits is None else (limits.low, limits.high))
        left_out = [name for k, name in enumerate(self.names) if k not in values]
        ranking = estimates.argsort(descending=True, stable=True).tolist()
        return PolicyChoice(
            names=self.names,
            estimates=estimates,
            scores=estimates,
            ranking=ranking,
            tied=ranking,
            failures=dict.fromkeys(left_out, "it takes an action never logged"),
            reason=reason,
        )


def _named_features(
    features: FeatureChoices, training: Transitions, actions: int, seed: int
) -> Mapping[str, Features]:
    if features is None:
        ladder = feature_ladder(training.observations, seed=seed)
        if recurs(training.observations):  # their numbers may be labels, which have no order
            flat = training.observations.reshape(len(training), -1)
            ladder = {"automatic": StateTable(flat.unique(dim=0))}
        fitting = {name: f for name, f in ladder.items() if f.size * actions <= most_unknowns(f)}
        if left := [name for name in ladder if name not in fitting]:
            message = f"With {actions} actions these features are too many: {', '.join(left)}."
            if not fitting:
                raise ValueError(f"{message} Pass features, or leave method out.")
            warnings.warn(f"{message} They were left out.", stacklevel=4)
        return fitting
    if isinstance(features, Mapping):
        return {str(name): each for name, each in features.items()}
    listed: Any = [features] if callable(features) else features
    return {f"features {k}": each for k, each in enumerate(listed)}
