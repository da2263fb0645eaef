"""Choose a policy, by the two routes in section 6 of Farahmand and Szepesvári."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..bellman.action_values import most_unknowns
from ..certificates.certificate import Certificate
from ..data.checks import as_numbers, check_delta, check_gamma
from ..data.episodes import find_episodes
from ..data.splits import FEWEST_STRETCHES, hold_out
from ..data.transitions import Transitions
from ..evaluation.certify import certify
from ..features.base import evaluation_copy
from ..models.policy import TargetPolicy, count_actions
from .bases import feature_ladder
from .candidates import call, logged_actions
from .learners import Features, lstd_q
from .model import LearntModel
from .pool import Pool
from .q_functions import LoggedActions, first_unlogged, unlogged_error
from .sample import state_values
from .select import check_data, select

PolicyFunction = Callable[[Tensor], Any]


@dataclass(frozen=True)
class PolicyChoice:
    """Policies ranked by estimated value. Each list follows the order in which they were given.

    Attributes:
        names: The keys of a dict of policies; otherwise "policy 0" and so on.
        estimates: Each policy's mean value at first states; higher is better. It is -inf for a
            policy that takes an action which the data never does.
        features: The features that BERMIN chose for each policy; empty for a learnt model.
        certificates: One for each policy, all holding together; empty where there are none.
        reason: Why there are no intervals, or None.
    """

    names: list[str]
    estimates: Tensor
    features: list[str]
    certificates: list[Certificate]
    reason: str | None

    @property
    def index(self) -> int:
        """The position of the policy with the highest estimate."""
        return int(self.estimates.argmax())

    @property
    def name(self) -> str:
        """Its name."""
        return self.names[self.index]

    @property
    def intervals(self) -> list[tuple[float, float]] | None:
        """(low, high) for each policy's value, all true together with probability 1 - δ."""
        return [each.policy_value for each in self.certificates if each.policy_value] or None

    def __str__(self) -> str:
        lines = [f"Picked {self.name}, of {len(self.names)}."]
        for k in self.estimates.argsort(descending=True, stable=True).tolist():
            line = f"  {self.names[k]}: estimate {self.estimates[k]:.4g}"
            if self.estimates[k] == -math.inf:
                line = f"  {self.names[k]}: no estimate, since it takes an action never logged"
            elif self.features:
                line += f", with {self.features[k]}"
            if self.intervals:
                line += "; certified between {:.4g} and {:.4g}".format(*self.intervals[k])
            lines.append(line)
        return "\n".join(lines + ([f"No intervals: {self.reason}."] if self.reason else []))


def select_policy(
    policies: Sequence[PolicyFunction] | Mapping[Any, PolicyFunction],
    data: Transitions,
    *,
    gamma: float,
    method: Literal["values", "model"] = "values",
    features: Sequence[Features] | Mapping[str, Features] | None = None,
    first_states: Any = None,
    reward_range: Sequence[float] | None = None,
    return_range: Sequence[float] | None = None,
    concentrability: float | None = None,
    delta: float = 0.05,
    seed: int = 0,
) -> PolicyChoice:
    """Rank policies by their estimated mean value at first states.

    Args:
        policies: Each maps (n, ...) observations to (n,) actions or (n, actions) probabilities.
            None may have been trained on `data`.
        data: Logged transitions that try the policies' actions.
        gamma: The discount.
        method: "values" fits LSTD-Q with each feature map on half of the episodes, and lets
            BERMIN choose among the fits on the rest; the winner is refitted to all of them.
            "model" solves a learnt model.
        features: The feature maps to choose among. By default, a ladder from coarse to fine.
        first_states: Where value is measured. By default, where the logged episodes began.
        reward_range, return_range, concentrability: As for `certify`. With a range and a
            concentrability that covers every policy, "values" gives intervals.
        delta: The probability that any interval is wrong.
        seed: Fixes the split.
    """
    gamma, delta = check_gamma(gamma), check_delta(delta)
    check_data(data)
    if method not in ("values", "model") or (method == "model" and features is not None):
        raise ValueError("method must be 'values', or 'model' without features.")
    pool = Pool(policies, max_candidates=None, time_budget=None, noun="policy")
    if not all(map(callable, list(pool))) or not pool.drawn:
        raise ValueError("policies must hold one or more functions of the observations.")
    episodes = find_episodes(data)
    if first_states is None and episodes.unknown:
        raise ValueError(f"Pass first_states, since {episodes.unknown}.")
    given = None if first_states is None else as_numbers(first_states, "first_states")
    first = episodes.data.observations[episodes.starts] if given is None else given
    codes, visited = logged_actions(data).unique(), (first, data.next_observations)
    outputs = (call(policy, states) for policy in pool.drawn for states in visited)
    actions = max(count_actions(codes, output) for output in outputs)
    targets = [TargetPolicy(evaluation_copy(policy), actions) for policy in pool.drawn]
    odds = (torch.cat([t(first), t(data.next_observations)[~data.terminations]]) for t in targets)
    lacking = [first_unlogged(each, codes) for each in odds]
    if lacking[0] is not None and None not in lacking:
        raise unlogged_error(lacking[0])

    if method == "model":
        model = LearntModel(data)
        values = [
            model.value(first, target, gamma=gamma) if action is None else -math.inf
            for target, action in zip(targets, lacking, strict=True)
        ]
        estimates = torch.tensor(values, dtype=torch.float64)
        return PolicyChoice(pool.names, estimates, [], [], "a learnt model proves nothing")

    reason = None
    if concentrability is None or (reward_range is None and return_range is None):
        reason = "they need reward_range= and concentrability=, which you declare"
    elif given is not None or len(episodes.units.unique()) < FEWEST_STRETCHES:
        reason = f"they need {FEWEST_STRETCHES} or more episodes, and the logged first states"
    elif set(lacking) != {None}:
        reason = "no concentrability covers a policy that takes an action never logged"
    training, held = hold_out(data, seed=seed)
    bases = _named_features(features, training, len(codes), seed)
    means, chosen, certificates = [], [], []
    for target, action in zip(targets, lacking, strict=True):
        if action is not None:
            means.append(data.rewards.new_tensor(-math.inf))
            chosen.append("")
            continue
        options: dict[str, Any] = {"gamma": gamma, "policy": target}
        logged = LoggedActions(training, target, actions)
        fits = {name: lstd_q(training, basis, logged, gamma) for name, basis in bases.items()}
        choice = select(fits, held, seed=seed, **options)
        q = lstd_q(data, bases[choice.name], LoggedActions(data, target, actions), gamma)
        means.append(state_values(q(first), target(first)).mean())
        chosen.append(choice.name)
        if reason is None:
            options |= {"reward_range": reward_range, "return_range": return_range, "seed": seed}
            # The held-out rows chose this fit, so every fit that they might have chosen pays.
            options["delta"] = delta / (len(pool.drawn) * len(bases))
            result = certify(choice.candidate, held, concentrability=concentrability, **options)
            certificates.append(result.certificate)
            means[-1] = means[-1].clamp(*result.certificate.policy_value or (-math.inf, math.inf))
    reason = reason or certificates[0].reason
    return PolicyChoice(pool.names, torch.stack(means), chosen, certificates, reason)


def _named_features(
    features: Sequence[Features] | Mapping[str, Features] | None,
    training: Transitions,
    actions: int,
    seed: int,
) -> Mapping[str, Features]:
    if features is None:
        ladder = feature_ladder(training.observations, seed=seed)
        return {name: f for name, f in ladder.items() if f.size * actions <= most_unknowns(f)}
    if isinstance(features, Mapping):
        return {str(name): each for name, each in features.items()}
    listed: Any = [features] if callable(features) else features
    return {f"features {k}": each for k, each in enumerate(listed)}
