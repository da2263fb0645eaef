"""Certify a function that was made without these data, such as a critic trained elsewhere."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..certificates.declarations import Declarations
from ..certificates.result import Result
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..features.base import call_on, frozen
from ..models.value import GivenValue, TargetPolicy, state_values
from .folds import split
from .held_out import HeldOut, refusal


@torch.inference_mode(False)  # the descents need gradients, whatever the caller's mode
@torch.no_grad()
def certify(
    value_function: Callable[[Tensor], Any],
    data: Transitions | TransitionStream,
    *,
    gamma: float,
    reward_range: Sequence[float] | None = None,
    return_range: Sequence[float] | None = None,
    delta: float = 0.05,
    seed: int = 0,
    stationary: bool = False,
    horizon: int | None = None,
    forgetting_time: float | None = None,
    policy: Callable[[Tensor], Any] | None = None,
    concentrability: float | None = None,
    claims: Sequence[str] | None = None,
    assumptions: Sequence[str] = (),
    device: torch.device | str | None = None,
) -> Result:
    """Bound the error of a fixed function, clipped to the range. The options are `evaluate`'s.

    ``value_function`` maps (n, ...) observations to (n,) values or, with ``policy``, to
    (n, actions) action values. A module is copied, and run in evaluation mode.
    """
    asked = Declarations.check(
        gamma=gamma,
        reward_range=reward_range,
        return_range=return_range,
        delta=delta,
        stationary=stationary,
        horizon=horizon,
        forgetting_time=forgetting_time,
        off_policy=policy is not None,
        concentrability=concentrability,
        claims=claims,
        assumptions=assumptions,
    )
    if isinstance(value_function, Transitions | TransitionStream):
        raise ValueError("certify takes the value function first, and then the data.")
    folds = split(data, asked, seed=seed, device=device, pilot=True)
    source = getattr(value_function, "__self__", None)
    if isinstance(source, Result) and source.vocabulary not in (None, folds.source.vocabulary):
        raise ValueError(
            "The result and the data code their text states differently. Load both files with "
            "the same text={column: [names]}."
        )
    value_function = frozen(value_function, folds.probe, "value_function")
    target = None
    if policy is not None:
        actions = call_on(value_function, folds.example.data.observations).shape[1:].numel()
        target = TargetPolicy(frozen(policy, folds.probe, "policy"), actions)
    function = GivenValue(value_function, asked.limits, None if target is None else target.actions)
    certificate = refusal(folds)
    if certificate is None:
        held_out = HeldOut(folds, {1: function}, target, valid=bool(folds.census.units[1] > 0))
        certificate = held_out.certificate(fixed="the function")
    estimate = folds.mean_at_first_states(partial(state_values, function, target))
    return Result(
        function,
        certificate,
        estimate,
        policy=target,
        vocabulary=folds.source.vocabulary,
        probe=folds.probe.clone(),
    )
