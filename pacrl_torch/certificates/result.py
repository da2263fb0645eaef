"""A value function with its certificate, and the functions that read saved ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..data.checks import as_numbers
from ..data.clock import Clock
from ..data.fingerprint import Fingerprint, distinct
from ..data.vocabulary import Vocabulary
from ..features.base import FeatureMap
from ..features.discrete import StateAction
from ..features.saveable import Saveable
from ..io.saving import FilePath, load, save, unused
from ..models.policy import TargetPolicy
from ..models.prior import GaussianPrior
from ..models.value import ActionAverage, DrawnValue, ValueFunction, state_values
from .approximate import narrowed, within
from .certificate import Certificate
from .logged_value import logged_value
from .sample import Sample
from .support import Support

Function = Callable[[Tensor], Any]
_CONSULTED: ContextVar[list["Result"] | None] = ContextVar("consulted", default=None)


@dataclass(repr=False, eq=False)
class Result(Saveable, name="result"):
    """What `evaluate`, `certify` and ``PACBayesLoss.certify`` return. Print it for a summary.

    Attributes:
        function: the certified function; call it through `value`.
        certificate: the proved bounds. Every other number here is an estimate.
        estimate: of the policy's value, moved into ``certificate.policy_value`` if it lay outside.
            For the logging policy, `evaluate` takes the mean of `value` over the logged first
            states, and the others correct that mean by the logged returns.
        interval: (low, high) for the policy's value at about 1 - δ. It is approximate, and needs
            no range. Files of the first release have none.
        support: how far the logs cover a target policy.
        lam: λ in [0, 1], how much of the priors' means the fit kept; None without a prior.
        prior_weights: each prior's part of λ.
        posterior: the Gaussian over the weights, with their features; see `as_prior`.
        lambda_curve: (2, points) λ and the first fold's plug-in loss, if steps were reported.
        probe: a few logged observations, on which a saved file records your callables' outputs.
        clock: of a task with a finite horizon.
        fingerprints: of all the data that the function was fitted to, through its priors too.
    """

    function: ValueFunction
    certificate: Certificate
    estimate: float
    lam: float | None = None
    prior_weights: tuple[float, ...] = ()
    posterior: GaussianPrior | None = None
    policy: TargetPolicy | None = None
    vocabulary: Vocabulary | None = None
    lambda_curve: Tensor | None = None
    probe: Tensor | None = None
    clock: Clock | None = None
    fingerprints: tuple[Fingerprint, ...] = ()
    action_vocabulary: Vocabulary | None = None
    interval: tuple[float, float] | None = None
    support: Support | None = None

    def __post_init__(self) -> None:
        carried = () if self.posterior is None else self.posterior.fingerprints
        self.fingerprints = distinct((*carried, *self.fingerprints))
        if self.posterior is not None:  # it travels alone, as a prior
            self.posterior.vocabulary = self.vocabulary
            self.posterior.action_vocabulary = self.action_vocabulary
            self.posterior.fingerprints = self.fingerprints
            if self.probe is not None:  # without a policy, such observations end in their action
                paired = self.policy is None and isinstance(self.posterior.features, StateAction)
                self.posterior.probe = self.probe[:, :-1] if paired else self.probe

    def arguments(self) -> dict[str, Any]:
        return dict(vars(self)) | ({} if self.posterior is None else {"fingerprints": ()})

    @torch.no_grad()
    def value(self, observations: Any, *, step: Any = 0) -> Tensor:
        """(n,) the value of each observation, or of each named state of a loaded file.

        Under a finite horizon, ``step`` is how many steps came before: a number, or one for each.
        """
        return state_values(self.function, self.policy, self._timed(observations, step))

    @torch.no_grad()
    def action_value(self, observations: Any, actions: Any = None, *, step: Any = 0) -> Tensor:
        """(n, actions) Q^π of the target policy; or (n,) at continuous ``actions``."""
        if isinstance(self.function, ActionAverage | DrawnValue):
            states = self._timed(observations, step)
            if actions is None or len(actions := as_numbers(actions, "actions")) != len(states):
                raise ValueError("The actions are continuous. Pass one for each observation.")
            return self.function.at(states, actions)
        if actions is not None:
            raise ValueError("Only a policy of continuous actions takes actions. Leave them out.")
        if self.policy is None:
            raise ValueError("This result holds state values. Pass policy= to get action values.")
        return self.function(self._timed(observations, step))

    def as_prior(self, *, std: Any = None) -> GaussianPrior:
        """The fitted weights as the prior of another task, with ``std`` if it is given."""
        if self.posterior is None:
            raise ValueError("A given function has no weights to carry over. Use evaluate.")
        if std is None:
            return self.posterior
        spread: dict[str, Any] = {"std": std, "covariance": None}
        return GaussianPrior(**self.posterior.arguments() | spread)

    def save(self, path: FilePath) -> None:
        """Write one file atomically; `load_result` reads it."""
        save(self, path)

    def to_dict(self) -> dict[str, Any]:
        """The figures, as values that JSON can hold."""
        return {
            "estimate": self.estimate,
            **({} if self.interval is None else {"interval": finite_or_none(self.interval)}),
            **({} if self.support is None else {"support": self.support.to_dict()}),
            "lam": self.lam,
            "prior_weights": list(self.prior_weights),
            "certificate": self.certificate.to_dict(),
        }

    def __repr__(self) -> str:
        logger = self.policy is None and self.support is None
        whose = "the policy that logged the data" if logger else "the target policy"
        stated, lines = self.certificate, []
        value = f"Value of {whose}: {self.estimate:.4g} (estimate)"
        if stated.policy_value is not None and stated.narrows_value:
            value += ", certified between {:.4g} and {:.4g}".format(*stated.policy_value)
        if self.interval is not None:
            lines.append(
                "Approximate interval: {:.4g} to {:.4g} (not certified)".format(*self.interval)
            )
        if self.support is not None:
            lines.append(str(self.support))
        if self.lam is not None:
            shares = ", ".join(f"{weight:.2f}" for weight in self.prior_weights)
            several = f" (by prior: {shares})" if len(self.prior_weights) > 1 else ""
            lines.append(f"Weight on the prior: lambda = {self.lam:.2f}{several}")
        return stated.summary(value=f"{value}.", details=lines)

    def _timed(self, observations: Any, step: Any) -> Tensor:
        states, steps = self._states(observations), as_numbers(step, "step").double()
        if self.clock is None:
            if steps.any():
                raise ValueError("These values do not depend on step. Fit with finite_horizon=.")
            return states
        inside = (steps >= 0) & (steps < self.clock.horizon) & (steps == steps.round())
        if steps.shape not in ((), (len(states),)) or not inside.all():
            raise ValueError(
                f"step must be a whole number from 0 to {self.clock.horizon - 1}, or one for each "
                "observation."
            )
        return self.clock.attach(states, steps)

    def _states(self, observations: Any) -> Tensor:
        if (consulted := _CONSULTED.get()) is not None:
            consulted.append(self)
        coded = isinstance(observations, Tensor) or (
            isinstance(observations, np.ndarray) and observations.dtype.kind in "iuf"
        )
        if self.vocabulary is not None and not coded:
            return self.vocabulary.encode(observations)
        return torch.atleast_1d(as_numbers(observations, "observations"))


def finite_or_none(numbers: Sequence[float]) -> list[float | None]:
    """Numbers as JSON can hold them."""
    return [float(number) if math.isfinite(number) else None for number in numbers]


def result_of(
    sample: Sample,
    function: ValueFunction,
    certificate: Certificate,
    *,
    prior_weights: Sequence[float] = (),
    policy: TargetPolicy | None = None,
    fitted: bool = True,
    **more: Any,
) -> Result:
    """The result on a sample, with its estimate. ``more`` holds other fields of `Result`.

    A function that was not ``fitted`` to these data may be far off, so the returns correct it.
    """
    estimate, (low, high) = logged_value(sample, partial(state_values, function, policy))
    limits = sample.declared.limits
    if not fitted and high - low < (limits.width if limits else math.inf):
        estimate = (low + high) / 2
    bounds = certificate.policy_value or ((limits.low, limits.high) if limits else None)
    estimate = within(estimate, bounds)  # this can only bring it closer to a value inside
    more["interval"] = narrowed(estimate, (min(low, estimate), max(high, estimate)), bounds)[1]
    return Result(
        function,
        certificate,
        estimate,
        lam=min(sum(prior_weights), 1.0) if prior_weights else None,
        prior_weights=tuple(prior_weights),
        policy=policy,
        vocabulary=sample.source.vocabulary,
        action_vocabulary=None if policy is None else sample.first.data.action_vocabulary,
        probe=sample.probe.clone(),
        clock=sample.clock,
        **more,
    )


class Consulted(list[Result]):
    """The results whose values were asked for, and the ``modules`` that were called."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []


@contextmanager
def consulted_results() -> Iterator[Consulted]:
    """Collect the results and the networks that a user's function wraps, while it is called."""
    results = Consulted()
    token = _CONSULTED.set(results)

    def note(module: nn.Module, _: Any) -> None:
        if _CONSULTED.get() is results and module not in results.modules:  # not another thread's
            results.modules.append(module)

    try:
        with register_module_forward_pre_hook(note):
            yield results
    finally:
        _CONSULTED.reset(token)


def load_result(
    path: FilePath,
    features: Function | None = None,
    *,
    policy: Function | None = None,
    value_function: Function | None = None,
) -> Result:
    """Read a saved result. Pass again whichever callables of your own it was made with."""
    found = load(path, {"features": features, "policy": policy, "value_function": value_function})
    return _expect(found, Result, path)


def load_prior(path: FilePath, features: Function | None = None) -> GaussianPrior:
    """Read a saved prior, or the prior that a saved result gives."""
    found = load(path, {"features": features, "policy": unused, "value_function": unused})
    return _expect(found.as_prior() if isinstance(found, Result) else found, GaussianPrior, path)


def load_features(path: FilePath) -> FeatureMap:
    """Read saved features."""
    return _expect(load(path, {}), FeatureMap, path)


def _expect(found: Any, kind: type, path: FilePath) -> Any:
    if not isinstance(found, kind):
        raise ValueError(
            f"{path} holds a {type(found).__name__}, not a {kind.__name__}. Use load_result, "
            "load_prior or load_features to match."
        )
    return found
