"""Pick the Q-function with the least Bellman error from logged data."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ..data.checks import check_at_least, check_count, check_delta, check_gamma
from ..data.ranges import ReturnRange
from ..data.transitions import Transitions
from ..regression.automatic import as_regressor
from ..regression.base import totals
from . import rivals
from .bermin import Estimate, estimate, estimate_as_printed
from .candidates import Candidate, Policy
from .choice import Choice
from .complexity import PaperConstants, delta_schedule
from .pool import Pool, truncated
from .regressors import EachItsOwn, LearnerRegressor
from .sample import BellmanSample, measure
from .splits import assign_folds, row_blocks

Selector = Literal["bermin", "td_error", "sbv", "bvft", "lstd_tournament"]
Penalty = Literal["uniform", "ordered", "paper"]

FEWEST_ROWS = 10


def select(
    candidates: Iterable[Candidate] | Mapping[Any, Candidate],
    data: Transitions,
    *,
    gamma: float,
    policy: Policy | None = None,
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

    Args:
        candidates: A list, dict or iterator. Each is a callable or module from (n, ...)
            observations to (n, actions) values, a pair of such arrays for the observations and
            the next observations, or a (states, actions) table. None may have been trained on
            `data`: see `hold_out`.
        data: Logged transitions with discrete actions. Without actions, candidates give V(s).
        gamma: The discount.
        policy: Measure the error under this policy's Bellman operator, not the optimal one. It
            maps observations to (n,) actions or (n, actions) probabilities, or is such an array
            for the next observations.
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
        delta: The level for ties, for "ordered" and for the paper's bounds.
        seed: Fixes the splits and the regressor's draws.

    Example:
        >>> data = Transitions(observations=[0, 1] * 10, rewards=[1.0, 0.0] * 10,
        ...                    next_observations=[1, 0] * 10)
        >>> select({"flat": [1.0, 1.0], "right": [4 / 3, 2 / 3]}, data, gamma=0.5).name
        'right'
    """
    gamma, delta = check_gamma(gamma), check_delta(delta)
    pool = Pool(candidates, max_candidates=max_candidates, time_budget=time_budget)
    penalty = penalty or ("ordered" if pool.budgeted and selector == "bermin" else "uniform")
    slack = (0.5 if penalty == "paper" else 0.0) if slack is None else slack
    check_data(data)
    _check_options(selector, regressor, penalty, slack, folds)
    check_at_least(forgetting_time, 1, "forgetting_time")
    declared = ReturnRange.declare(gamma, reward_range, return_range)
    if declared is not None:
        declared.check(data.rewards)
    elif truncate:
        raise ValueError("truncate needs a range to hold values in: pass reward_range.")
    limits = (declared.low, declared.high) if declared and truncate else None
    listed = isinstance(regressor, list | tuple)
    methods = [as_regressor(each) for each in (regressor if listed else [regressor])]
    blocks = row_blocks(data)

    with torch.no_grad():
        sample, usable, failures = measure(pool, data, gamma=gamma, policy=policy, limits=limits)
    for position, why in failures.items():
        warnings.warn(f"select left out {pool.names[position]}: {why}.", stacklevel=2)
    if listed and len(methods) != len(pool.drawn):
        raise ValueError(f"regressor lists {len(methods)} for {len(pool.drawn)} candidates.")
    # Scores are computed once for each distinct function, in an order that the list cannot change.
    kept, copies = sample.distinct(merge=not listed and penalty != "paper")
    sample, positions = sample.columns(kept), torch.tensor(usable, device=blocks.device) + 1
    method = EachItsOwn([methods[usable[k]] for k in kept]) if listed else methods[0]
    parts = {"td_error": rivals.td_error(sample)[copies]}
    details: dict[str, Any] = {}

    if selector == "bermin":
        backups = penalty == "paper" or any(isinstance(m, LearnerRegressor) for m in methods)
        options: dict[str, Any] = {"slack": slack, "backups": backups, "seed": seed}
        if penalty == "paper":
            deltas = delta_schedule(delta, positions[kept])
            found = estimate_as_printed(sample, blocks, method, deltas, **options)
        else:
            found = estimate(sample, blocks, method, folds=folds, **options)
        distances, missed = found.distances[copies], found.regression_errors[copies]
        deviations = _block_deviations(found)[:, copies]
        constants = PaperConstants(
            _largest_value(sample, declared), len(found.blocks), slack or 0.5, forgetting_time
        )
        penalties = _penalties(penalty, positions, deviations, constants, delta)
        scores = distances / (1 - slack) ** 2 + missed + penalties
        parts = {"distance": distances, "regression_error": missed, "penalty": penalties} | parts
        printed = constants.penalties(positions.max() if penalty == "uniform" else positions)
        details = {
            "regressor": str(found.regressor),
            "deterministic": found.deterministic,
            "oracle_bound": constants.oracle_bound(
                distances + missed, missed, printed, delta=delta
            ),
        }
    else:
        if selector == "sbv":
            held = assign_folds(blocks, folds or 5, seed=seed) == 0
            scores = rivals.sbv(sample, held, None if regressor is None else [method], seed=seed)
        else:
            scores = getattr(rivals, selector)(sample)
        scores = scores[copies]
        deviations = scores.new_full((1, len(scores)), torch.nan)

    def spread(values: Tensor, fill: float = math.nan) -> Tensor:
        return values.new_full((len(pool.drawn),), fill).index_copy_(0, positions - 1, values)

    order = copies.argsort(stable=True) if penalty == "uniform" else positions.argsort()
    order = order[scores[order].argsort(stable=True)]
    best = int(order[0])
    gap_errors = (deviations - deviations[:, best, None]).norm(dim=0)
    close = (
        scores - scores[best] <= _quantile(scores.new_tensor(delta / 2)) * gap_errors.nan_to_num()
    )
    winner = pool.drawn[usable[best]]
    return Choice(
        index=usable[best],
        candidate=winner if limits is None else truncated(winner, *limits),
        names=pool.names,
        scores=spread(scores, math.inf),
        parts={name: spread(part) for name, part in parts.items()},
        standard_errors=spread(deviations.norm(dim=0)),
        gap_errors=spread(gap_errors),
        tied=[usable[k] for k in order[close[order]].tolist()],
        failures=failures,
        selector=selector,
        **details,
    )


def check_data(data: object) -> Transitions:
    """Refuse a stream, or too few rows to split."""
    if not isinstance(data, Transitions):
        raise ValueError(f"data must be Transitions, as from load(), not {type(data).__name__}.")
    if len(data) < FEWEST_ROWS:
        raise ValueError(f"Selection needs at least {FEWEST_ROWS} transitions; got {len(data)}.")
    return data


def _check_options(
    selector: str, regressor: Any, penalty: str, slack: float, folds: int | None
) -> None:
    for name, value, kind in (("selector", selector, Selector), ("penalty", penalty, Penalty)):
        if value not in get_args(kind):
            raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(get_args(kind))}.")
    if not 0 <= slack < 1 or (penalty == "paper" and slack == 0):
        raise ValueError(f"slack is {slack!r}. Pass 0 ≤ a < 1, and a > 0 with penalty='paper'.")
    if folds is not None and (check_count(folds, "folds") < 2 or penalty == "paper"):
        raise ValueError("folds must be at least 2. Leave it out with penalty='paper'.")
    if selector != "bermin" and (penalty != "uniform" or slack):
        raise ValueError(f"penalty and slack belong to BERMIN. Leave them out for {selector}.")
    if selector not in ("bermin", "sbv") and regressor is not None:
        raise ValueError(f"{selector} uses no regressor. Leave regressor out.")


def _block_deviations(found: Estimate) -> Tensor:
    """(blocks, k) terms whose norm, or that of a difference, is a cluster-robust standard error."""
    sums, counts = totals(found.influence, found.blocks, int(found.blocks.max()) + 1)
    blocks = int((counts > 0).sum())
    centred = sums - counts[:, None] * (sums.sum(0) / counts.sum())
    return centred * (math.sqrt(blocks / max(blocks - 1, 1)) / counts.sum())


def _penalties(
    penalty: str, positions: Tensor, deviations: Tensor, constants: PaperConstants, delta: float
) -> Tensor:
    if penalty == "paper":
        return constants.penalties(positions)
    if penalty == "ordered":
        return _quantile(delta_schedule(delta, positions)) * deviations.norm(dim=0)
    return torch.zeros_like(deviations[0])


def _largest_value(sample: BellmanSample, declared: ReturnRange | None) -> float:
    """The paper's B: from the declared range, or else the largest |Q| in the data."""
    ends = sample.values.aminmax() if declared is None else (declared.low, declared.high)
    return max(abs(float(end)) for end in ends)


def _quantile(tail: Tensor) -> Tensor:
    """The point that a standard normal exceeds with this probability."""
    return -torch.special.ndtri(tail)
