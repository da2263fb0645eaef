"""Pick the Q-function with the least Bellman error from logged data."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ..data.checks import check_at_least, check_count, check_delta, check_gamma, check_seed
from ..data.ranges import ReturnRange
from ..data.transitions import Transitions
from .backups import BellmanOperator, measure
from .bermin import Bermin, Penalty
from .candidates import Candidate, Policy
from .choice import Choice
from .pool import Pool, truncated
from .regression.automatic import as_regressor
from .regressors import OneForEachCandidate
from .rivals import rival_scores
from .sample import BellmanSample, distinct

Selector = Literal["bermin", "td_error", "sbv", "bvft", "lstd_tournament"]

FEWEST_ROWS = 10


def select(
    candidates: Iterable[Candidate] | Mapping[Any, Candidate],
    data: Transitions,
    *,
    gamma: float,
    policy: Policy | None = None,
    training: Transitions | None = None,
    selector: Selector = "bermin",
    regressor: Any = None,
    penalty: Penalty | None = None,
    slack: float | None = None,
    folds: int | None = None,
    truncate: bool = False,
    reward_range: Sequence[float] | None = None,
    return_range: Sequence[float] | None = None,
    forgetting_time: float = 1.0,
    max_candidates: int | None = None,
    time_budget: float | None = None,
    delta: float = 0.05,
    seed: int = 0,
) -> Choice:
    """Rank Q-functions by their estimated Bellman error, by BERMIN (Farahmand and Szepesvári).

    The least Bellman error need not mean the best policy: `select_policy` chooses one to deploy.

    Args:
        candidates: A list, dict or iterator. Each is a callable or module from (n, ...)
            observations to (n, actions) values, a pair of such arrays for the observations and
            the next observations, or a (states, actions) table. For continuous actions each is a
            (critic, policy) pair, where the critic maps observations and actions to (n,) values.
            None may have been trained on `data`: see `hold_out`.
        data: Logged transitions. Without actions, candidates give V(s).
        gamma: The discount.
        policy: Measure the error under this policy's Bellman operator, not the optimal one. It
            maps observations to actions, their probabilities or their distribution, or is such an
            array for the next observations. A list or dict gives each candidate its own.
        training: The rows that the candidates were trained on. They sharpen the ranking where
            `data` is small, and SBV regresses on them.
        selector: BERMIN, or one of its rivals.
        regressor: A `Regressor`, a scikit-learn-style estimator, or a list with one for each
            candidate. By default the best of a few fast ones on held-out error.
        penalty: "uniform", the default, ignores the order. "ordered", the default under a budget,
            adds to the kth score its margin of error at a level that falls as δ/k². "paper" is
            Algorithm 1 as printed: one split, a regression of T̂Q, and its ln(k) penalty.
        slack: The paper's a, in the score e/(1 - a)² + b̄. By default 0, or ½ for "paper".
        folds: Cross-fit the regressor over this many folds of episodes. By default 5, except that
            a ridge regression is fitted once to all rows.
        truncate: Hold every candidate within the declared range, and return the pick so held.
        reward_range, return_range: Either one; for `truncate`, and for the paper's B.
        forgetting_time: The paper's τ, for its penalty and `oracle_bound`.
        max_candidates, time_budget: Stop drawing candidates after this many, or these seconds.
        delta: The level for intervals and ties, for "ordered" and for the paper's bounds.
        seed: Fixes the splits and the regressor's draws.

    Example:
        >>> data = Transitions(observations=[0, 1] * 10, rewards=[1.0, 0.0] * 10,
        ...                    next_observations=[1, 0] * 10)
        >>> select({"flat": [1.0, 1.0], "right": [4 / 3, 2 / 3]}, data, gamma=0.5).name
        'right'
    """
    gamma, data, seed = check_gamma(gamma), check_data(data), check_seed(seed)
    pool = Pool(candidates, max_candidates=max_candidates, time_budget=time_budget)
    drawn, policy = pool.paired(policy)
    penalty = penalty or ("ordered" if pool.budgeted and selector == "bermin" else "uniform")
    slack = (0.5 if penalty == "paper" else 0.0) if slack is None else slack
    _check_method(selector, regressor, penalty, slack, folds)
    forgetting_time, delta = (
        check_at_least(forgetting_time, 1, "forgetting_time"),
        check_delta(delta),
    )
    listed = isinstance(regressor, list | tuple)
    regressors = list(map(as_regressor, regressor if listed else [regressor]))
    if declared := ReturnRange.declare(gamma, reward_range, return_range):
        declared.check(data.rewards, data.file_rows)
    elif truncate:
        raise ValueError("truncate needs a range to hold values in: pass reward_range.")
    limits = (declared.low, declared.high) if declared and truncate else None
    parts = [data]
    if training is not None:
        parts.append(_check_training(training, data, uses_training(selector, penalty), policy))

    operators = [BellmanOperator(part, gamma=gamma, policy=policy, limits=limits) for part in parts]
    columns, failures = measure(drawn, operators)
    for position, why in failures.items():
        warnings.warn(f"select left out {pool.names[position]}: {why}.", stacklevel=2)
    if listed and len(regressors) != len(pool.drawn):
        raise ValueError(f"regressor lists {len(regressors)} for {len(pool.drawn)} candidates.")
    # Each distinct function is scored once, in an order that the user's list cannot change.
    merge = penalty == "uniform" and not listed
    kept, places = distinct({k: each[0] for k, each in columns.items()}, merge=merge)
    samples = [BellmanSample.of(x, [columns[k][i] for k in kept]) for i, x in enumerate(operators)]
    del columns
    method = OneForEachCandidate([regressors[k] for k in kept]) if listed else regressors[0]
    if selector == "bermin":
        bermin = Bermin(method, penalty, slack, folds, declared, forgetting_time, delta, seed)
        scores = bermin.scores(kept, *samples)
    else:
        scores = rival_scores(selector, *samples, regressor=method, folds=folds or 5, seed=seed)

    def by_position(values: Tensor, fill: float = math.nan) -> Tensor:
        every = values.new_full((len(pool.drawn), *values.shape[1:]), fill)
        every[list(places)] = values[list(places.values())]
        return every

    totals = scores.total.tolist()
    best, *others = sorted(places, key=lambda k: (totals[places[k]], places[k], k))
    gap_errors, close = scores.against(places[best], delta)
    return Choice(
        index=best,
        candidate=pool.drawn[best] if limits is None else truncated(pool.drawn[best], *limits),
        names=pool.names,
        scores=by_position(scores.total, math.inf),
        parts={name: by_position(part) for name, part in scores.parts.items()},
        intervals=by_position(scores.intervals),
        standard_errors=by_position(scores.standard_errors),
        gap_errors=by_position(gap_errors),
        tied=[best, *(k for k in others if close[places[k]])],
        failures=failures,
        selector=selector,
        delta=delta,
        **scores.details,
    )


def uses_training(selector: Selector, penalty: Penalty) -> bool:
    """Whether the candidates' training rows can serve this method."""
    return selector == "sbv" or (selector == "bermin" and penalty != "paper")


def check_data(data: object, name: str = "data") -> Transitions:
    """Refuse a stream, or too few rows to split."""
    if not isinstance(data, Transitions):
        raise ValueError(f"{name} must be Transitions, as from load(), not {type(data).__name__}.")
    if len(data) < FEWEST_ROWS:
        raise ValueError(f"Selection needs at least {FEWEST_ROWS} transitions; got {len(data)}.")
    return data


def _check_method(
    selector: Selector, regressor: Any, penalty: Penalty, slack: float, folds: int | None
) -> None:
    for name, value, kind in (("selector", selector, Selector), ("penalty", penalty, Penalty)):
        if value not in get_args(kind):
            raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(get_args(kind))}.")
    if not 0 <= slack < 1 or (penalty == "paper" and slack == 0):
        raise ValueError(f"slack is {slack!r}. Pass 0 ≤ a < 1, and a > 0 for 'paper'.")
    if folds is not None and (check_count(folds, "folds") < 2 or penalty == "paper"):
        raise ValueError("folds must be at least 2. Leave it out with penalty='paper'.")
    if selector != "bermin" and (penalty != "uniform" or slack):
        raise ValueError("penalty and slack belong to BERMIN. Leave them out for a rival.")
    if selector not in ("bermin", "sbv") and regressor is not None:
        raise ValueError(f"{selector} uses no regressor. Leave regressor out.")


def _check_training(
    training: Transitions, data: Transitions, used: bool, policy: Policy | None
) -> Transitions:
    def shapes(part: Transitions) -> tuple[torch.Size, int]:
        return part.observations.shape[1:], 0 if part.actions is None else part.actions[0].numel()

    if shapes(check_data(training, "training")) != shapes(data):
        raise ValueError("training has other observations or actions than data. Load them alike.")
    if not used:
        raise ValueError("Only SBV, and BERMIN without penalty='paper', use training. Drop it.")
    if policy is not None and not callable(policy):
        raise ValueError("With training, policy must be a function of the observations.")
    return training.to(data.rewards.device)
