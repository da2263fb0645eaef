"""Choose the policy to deploy."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch

from ..certificates.approximate import within
from ..certificates.declarations import Declarations
from ..certificates.result import consulted_results
from ..certificates.reuse import fingerprints_of
from ..data.checks import as_numbers
from ..data.episodes import find_episodes
from ..data.transitions import Transitions
from ..evaluation.compare import LOGGER, assumptions_of, verdict_of, why_uncertified
from ..evaluation.ingredients import Function
from ..evaluation.off_policy import Judged, Logs
from ..models.policy import count_actions
from .greedy import Greedy
from .policy_choice import PolicyChoice
from .pool import Pool
from .section6 import FeatureChoices, Section6
from .select import check_data


@torch.no_grad()
def select_policy(
    policies: Iterable[Function] | Mapping[Any, Function],
    data: Transitions,
    *,
    gamma: float,
    reward_range: Sequence[float] | None = None,
    return_range: Sequence[float] | None = None,
    finite_horizon: int | None = None,
    method: Literal["compare", "values", "model"] | None = None,
    features: FeatureChoices = None,
    first_states: Any = None,
    concentrability: float | None = None,
    delta: float = 0.05,
    seed: int = 0,
) -> PolicyChoice:
    """Rank policies by their value at first states, as far as the logs can vouch for it.

    Args:
        policies: a list, a dict or an iterator. Each is a policy as for `compare`, such as
            ``greedy(q)``, and was made without these data.
        data: logged transitions.
        gamma, reward_range, return_range, finite_horizon: as for `evaluate`.
        method: "compare" uses the estimates and intervals of `compare`. The other two are from
            section 6 of Farahmand and Szepesvári, and need discrete actions. "values" fits LSTD-Q
            with each feature map, and lets BERMIN choose among the fits. "model" takes the values
            in `compare`'s model as they are. The default is "compare", unless you pass an option
            that only "values" has: a list or dict of features, or a concentrability.
        features: one feature map, as for `compare`; or, for "values", several to choose among.
        first_states: where value is measured. By default, where the logged episodes began.
        concentrability: as for `certify`, for all the policies. With it and a range, "values"
            gives certified intervals.
        delta: about the probability that any interval misses, and that ``tied`` lacks the best.
        seed: fixes the splits and the simulated episodes.
    """
    asked = Declarations.check(
        gamma=gamma,
        reward_range=reward_range,
        return_range=return_range,
        finite_horizon=finite_horizon,
        delta=delta,
        off_policy=True,
        concentrability=concentrability,
    )
    check_data(data)
    chosen = _method(method, features, asked)
    pool = Pool(policies, max_candidates=None, time_budget=None, noun="policy")
    if not all(map(callable, list(pool))) or not pool.drawn:
        raise ValueError(
            "policies must hold one or more functions of the observations. For a Q-function, "
            "pass greedy(q)."
        )
    if first_states is None and (unknown := find_episodes(data).unknown):
        raise ValueError(f"Pass first_states, since {unknown}.")
    first = None if first_states is None else as_numbers(first_states, "first_states")
    if chosen != "compare":
        routes = Section6(pool.names, pool.drawn, data, asked, first)
        return routes.by_model(seed) if chosen == "model" else routes.by_values(features, seed)
    assert features is None or callable(features)
    return _compared(pool, Logs.of(data, asked, features, seed=seed, first_states=first))


def _method(method: str | None, features: FeatureChoices, asked: Declarations) -> str:
    for_values = asked.concentrability is not None or not (features is None or callable(features))
    method = method or ("values" if for_values else "compare")
    if method not in ("compare", "values", "model"):
        raise ValueError(f"method is {method!r}. Use 'compare', 'values' or 'model'.")
    if method == "compare" and for_values:
        raise ValueError("Several feature maps, or a concentrability, need method='values'.")
    if method == "model" and features is not None:
        raise ValueError("method='model' takes no features. Leave them out.")
    if method != "compare" and asked.finite_horizon is not None:
        raise ValueError("finite_horizon needs method='compare', with at most one feature map.")
    return method


def _compared(pool: Pool, logs: Logs) -> PolicyChoice:
    targets, failures = {}, {}
    with consulted_results() as sources:
        for k, (name, policy) in enumerate(zip(pool.names, pool.drawn, strict=True)):
            try:
                targets[k] = logs.target(_counted(policy, logs.sample.first.data))
            except ValueError as error:
                failures[name] = str(error)
    if not targets:
        raise ValueError(f"{pool.names[0]}: {failures[pool.names[0]]}")
    for name, cause in failures.items():
        warnings.warn(f"{name} was left out: {cause}", stacklevel=4)
    logger, *others = logs.judge_all([None, *targets.values()])
    judged, count = dict(zip(targets, others, strict=True)), len(pool.names)
    delta, limits = logs.sample.declared.delta, logs.sample.declared.limits
    reach = (-math.inf, math.inf) if limits is None else (limits.low, limits.high)
    estimates, scores = torch.full((2, count), -math.inf, dtype=torch.float64)
    intervals = [reach] * count
    for k, each in judged.items():
        both = each.estimates.named("auto")
        intervals[k] = logs.approximate(both, delta / count, gain=False)
        estimates[k] = within(both[0].value, intervals[k])
        # Where the model is likely to fail, an episode gets no more than the worst logged one.
        share, assumed = each.estimates.gaps.likely
        scores[k] = estimates[k] - share * max(assumed - each.estimates.extremes.worst, 0.0)
    uncovered = [k for k, each in judged.items() if each.estimates.gaps.likely[0] > 0.5]
    ranking = sorted(range(count), key=lambda k: (k not in judged, k in uncovered, -scores[k]))
    pick, *rest = ranking[: len(judged)]
    reason = why_uncertified(logs, fingerprints_of(sources, *pool.drawn))
    # The pick was chosen on these data, so its verdict pays for every policy that might have been.
    names = (pool.names[pick], LOGGER)
    verdict = verdict_of(
        names, judged[pick], logger, "auto", delta / count, reason, every_estimator=False
    )
    return PolicyChoice(
        names=pool.names,
        estimates=estimates,
        scores=scores,
        intervals=intervals,
        ranking=ranking,
        uncovered=uncovered,
        tied=[pick, *(k for k in rest if not _beaten(judged[k], others, delta))],
        verdict=verdict,
        support=[judged[k].estimates.support if k in judged else None for k in range(count)],
        failures=failures,
        assumptions=assumptions_of([verdict]),
    )


def _counted(policy: Function, data: Transitions) -> Function:
    """A greedy policy knows how many actions it has, which saves trying it on every row."""
    actions, chances = data.actions, data.action_probabilities
    assert actions is not None
    known = chances is not None and chances.ndim == 2
    if not isinstance(policy, Greedy) or known or actions.is_floating_point():
        return policy
    return partial(policy.probabilities, fewest=count_actions(actions))


def _beaten(judged: Judged, everyone: Sequence[Judged], delta: float) -> bool:
    """Whether a paired, one-sided test shows some rival to be better (Gupta's subset selection).

    The best policy is wrongly beaten only if one of its own tests errs, so these share δ.
    """
    mine, level = judged.estimates.named("auto"), min(2 * delta / (len(everyone) - 1), 1)
    for rival in everyone:
        gaps = [a - b for a, b in zip(mine, rival.estimates.named("auto"), strict=True)]
        if gaps[0].value < 0 and judged.logs.approximate(gaps, level, gain=True)[1] < 0:
            return True
    return False
