"""Batch learners that produce candidates: fitted Q-iteration and LSPI."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..bellman.action_values import ActionEquations
from ..data.checks import check_at_least, check_count
from ..data.transitions import Transitions
from ..features.base import as_features
from .candidates import Policy, state_values
from .q_functions import LinearQ, LoggedActions, RegressedQ
from .regression.base import Covariates, Regressor
from .sample import as_vectors, state_offset

Features = Callable[[Tensor], Any]

MOST_REGRESSIONS = 1000
REGRESSIONS_BEFORE_SOLVING = 200
MOST_POLICIES = 100
PATIENCE = 8
TOLERANCE = 1e-6  # the estimated distance from the fixed point, as a share of the largest value
NEAR_ENOUGH = 1e-3  # the same, for iterations that may never come to rest


@torch.no_grad()
def fitted_q_iteration(
    data: Transitions,
    features: Features | Regressor,
    *,
    gamma: float,
    iterations: int | None = None,
    ridge: float | None = None,
    policy: Policy | None = None,
    actions: int | None = None,
    seed: int = 0,
) -> LinearQ | RegressedQ:
    """Regress r + γV(s') on (s, a), again and again (Ernst et al., 2005).

    Args:
        data: Training transitions. Keep them apart from those given to `select`.
        features: State features, for ridge regression on each action; or a `Regressor`.
        gamma: The discount.
        iterations: Make this many regressions, from Q = 0, for the value of that many steps. By
            default the result is the fixed point. Where regressions on features are slow to reach
            it, or diverge, it is solved for as in `lspi`.
        ridge: The penalty on the squared weights, with each feature scaled to a largest size of
            1. It pulls toward a fitted constant. By default 1 - γ, and a thousandth of that for
            features that never overlap.
        policy: Evaluate this policy. By default V is the largest value of a logged action.
        actions: The number of actions, if the data does not hold the last of them.
        seed: Passed to a `Regressor`.
    """
    steps = None if iterations is None else check_count(iterations, "iterations")
    logged = LoggedActions(data, gamma, policy, actions, finite=steps is not None)
    if isinstance(features, Regressor):
        return _iterate_regressor(data, features, logged, steps, seed)
    equations, discounts = _equations(data, features, logged, ridge), logged.discounts
    most = REGRESSIONS_BEFORE_SOLVING if equations.solvable else MOST_REGRESSIONS
    targets, distance = data.rewards, math.inf
    for _ in range(steps or most):
        weights = equations.regression(targets)
        if logged.odds is None:
            values = equations.best_next(weights)[0]
        else:
            values = equations.next_values(weights, logged.odds)
        before, targets = targets, data.rewards + discounts * values
        if steps is None:
            targets = _extrapolate(before, targets, discounts)
            distance = _distance(before, targets, equations.fading)
            if distance <= TOLERANCE or targets.abs().max() > 1e3 * logged.gap / equations.fading:
                break
    if steps is None and not distance <= TOLERANCE:
        weights = _iterate_policies(equations, logged, MOST_POLICIES)
    return _linear_q(equations, logged, weights)


def lspi(
    data: Transitions,
    features: Features,
    *,
    gamma: float,
    iterations: int = MOST_POLICIES,
    ridge: float | None = None,
    policy: Policy | None = None,
    actions: int | None = None,
) -> LinearQ:
    """Least-squares policy iteration (Lagoudakis and Parr, 2003), from the uniform policy.

    It stops once no action can be improved. If the policies cycle, or `iterations` of them do not
    suffice, it warns and returns the fit that came nearest. Given a `policy` it solves once, for
    that policy's values, which is LSTD-Q. The other arguments are those of `fitted_q_iteration`.
    """
    logged = LoggedActions(data, gamma, policy, actions)
    return solve(data, features, logged, ridge, check_count(iterations, "iterations"))


@torch.no_grad()
def solve(
    data: Transitions, features: Features, logged: LoggedActions, ridge: float | None, most: int
) -> LinearQ:
    """The values of the policy in ``logged``, or else of the best of at most ``most`` policies."""
    equations = _equations(data, features, logged, ridge)
    return _linear_q(equations, logged, _iterate_policies(equations, logged, most))


def _equations(
    data: Transitions, features: Features, logged: LoggedActions, ridge: float | None
) -> ActionEquations:
    basis = as_features(features, data.observations)
    ridge = None if ridge is None else check_at_least(ridge, 0, "ridge")
    return ActionEquations(data, basis, logged.taken, discounts=logged.discounts, ridge=ridge)


def _linear_q(equations: ActionEquations, logged: LoggedActions, weights: Tensor) -> LinearQ:
    weights = equations.for_features(weights, 1e-4 * logged.gap * (logged.odds is None))
    constant = torch.arange(len(weights), device=weights.device) == len(weights) - 1
    return LinearQ(equations.features, logged.widen(weights, constant.double()))


def _extrapolate(before: Tensor, after: Tensor, discounts: Tensor) -> Tensor:
    """Without terminations a shift of all values fades by γ a step, so it can be ended at once."""
    gamma = discounts.min()
    return after + (after - before).mean() * gamma / (1 - gamma)


def _distance(before: Tensor, after: Tensor, fading: float) -> float:
    """About how far an iteration is from its limit, as a share of the largest value."""
    return float((after - before).abs().max() / fading / after.abs().max().clamp(min=1e-300))


def _iterate_policies(equations: ActionEquations, logged: LoggedActions, most: int) -> Tensor:
    """The weights of the given policy, or else of the best that policy iteration finds."""
    going, policy = equations.discounts > 0, logged.odds
    if policy is None:
        policy = torch.full_like(logged.taken, equations.actions)  # the uniform one
    tried, nearest, settled = set(), math.inf, False
    roughly = policy.ndim == 1  # a policy that is about to be replaced needs no exact values
    for step in range(most):
        weights, lag = equations.fixed_point(policy, roughly=roughly)
        values = equations.next_values(weights, policy)
        highest, greedy = (
            equations.best_next(weights) if policy.ndim == 1 else (values, going.long())
        )
        largest = float(values.abs().maximum(highest.abs()).max()) or 1.0
        gains = (highest - values) * going / largest
        better = gains > 1e-10
        distance = (float(gains[better].sum()) / len(gains) + lag / largest) / equations.fading
        if not distance > nearest:
            nearest, best, size, found = distance, weights, largest, step
        change = hash(greedy.where(better, -1).cpu().numpy().tobytes()), f"{distance:.6e}"
        # Each policy of a table is better than the last. Others may wander for ever.
        wandering = not equations.table and step - found >= PATIENCE
        if not (better.any() or lag) or change in tried or wandering:
            settled = nearest <= NEAR_ENOUGH
            break
        tried.add(change)
        policy, roughly = greedy.where(better, policy), bool(better.any())
    # Only the ridge keeps such a value finite.
    if equations.discounts.max() == 1 and size > 10 * len(going) * logged.gap:
        raise ValueError(
            "With gamma = 1, the policy never terminates from some logged states, so its value is "
            "unbounded. Pass a gamma below 1."
        )
    if not settled:
        warnings.warn(
            f"Policy iteration did not converge in {len(tried)} steps; the result is the fit that "
            "came nearest. Allow more iterations or, if the policies cycle, use other features.",
            RuntimeWarning,
            stacklevel=4,
        )
    return best


def _iterate_regressor(
    data: Transitions, regressor: Regressor, logged: LoggedActions, steps: int | None, seed: int
) -> RegressedQ:
    offset, discounts = state_offset(data), logged.discounts
    covariates = Covariates(as_vectors(data.observations, offset), logged.taken)
    fading, gamma, targets = float((1 - discounts).mean()), float(discounts.max()), data.rewards
    if steps is None:  # start from the constant that fits best
        targets = targets + discounts * targets.mean() / fading
    for step in range(1, (steps or MOST_REGRESSIONS) + 1):
        level = float(targets.mean())  # a regressor may shrink toward 0
        predict = regressor.fit(covariates, targets[:, None] - level, seed=seed)
        q = RegressedQ(predict, level, logged, offset)
        values = state_values(q(data.next_observations)[:, logged.codes], logged.odds)
        before, targets = targets, data.rewards + discounts * values
        if steps is not None:
            continue
        targets = _extrapolate(before, targets, discounts)
        # A regressor with noise of its own never comes to rest, but it does forget its start.
        forgotten = gamma**step <= NEAR_ENOUGH
        distance = _distance(before, targets, fading)
        if distance <= (NEAR_ENOUGH if step == MOST_REGRESSIONS else TOLERANCE):
            return q
        if forgotten and targets.abs().max() <= 10 * logged.gap / (1 - gamma):
            return q
        if forgotten or not math.isfinite(distance):
            break
    if steps is None:
        raise ValueError(
            f"Fitted Q-iteration with {regressor} did not converge in {step:,} regressions. Pass "
            "features or another regressor, or iterations= for the value of that many steps."
        )
    return q
