"""The whole job: fit on each fold, certify on the other, and return the average."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bellman.design import Design
from ..bounds.certificate import Certificate
from ..bounds.fit import Fit, fit
from ..bounds.kernels import STRUCTURES
from ..bounds.result import Result
from ..bounds.value import (
    AverageValue,
    LinearValue,
    TargetPolicy,
    TetheredValue,
    ValueFunction,
    state_values,
)
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..features.automatic import choose_features
from ..features.base import FeatureMap, as_features, call_on, frozen
from ..features.discrete import StateAction
from ..posteriors.prior import GaussianPrior, copy_prior
from .claims import Claims
from .folds import Folds, split
from .held_out import HeldOut, refusal, too_few_units

Function = Callable[[Tensor], Any]
Report = Callable[[dict[str, float]], None]
T = dict(refit=5000, eta=1.5, cap=0.15)


@torch.no_grad()
def evaluate(
    data: Transitions | TransitionStream,
    features: Function | None = None,
    *,
    gamma: float,
    reward_range: Sequence[float] | None = None,
    return_range: Sequence[float] | None = None,
    prior: GaussianPrior | Sequence[GaussianPrior] | None = None,
    delta: float = 0.05,
    seed: int = 0,
    stationary: bool = False,
    horizon: int | None = None,
    forgetting_time: float | None = None,
    policy: Function | None = None,
    concentrability: float | None = None,
    claims: Sequence[str] | None = None,
    structure: str = "auto",
    assumptions: Sequence[str] = (),
    device: torch.device | str | None = None,
    on_step: Report | None = None,
) -> Result:
    """Fit the value function of the policy that logged the data, and certify it.

    Args:
        data: transitions in memory, or a stream of them.
        features: a feature map, or any callable from (n, ...) observations to (n, d) features,
            chosen without these data. By default the prior's, or else chosen on each fold.
        gamma: the discount.
        reward_range: holds every possible reward.
        return_range: holds the return-to-go from every reachable state; needed for gamma = 1.
            Without either range there is a fit, but no certificate.
        prior: one or several beliefs about the weights, used as far as the data supports them.
        delta: the probability that any statement of the certificate is false.
        seed: fixes the split into folds. Choose it before you see the result.
        stationary: declares that first states follow a ρ with ρP ≤ ρ, which lets short windows
            bootstrap from the value function.
        horizon: the steps in a certified window; by default the other fold's lengths decide.
        forgetting_time: declares τ for long trajectories, and certifies under their stationary
            distribution.
        policy: a target policy, from observations to (n, actions) probabilities or (n,) actions.
            Q^π is fitted, and its Bellman residual is certified.
        concentrability: declares C, which turns that residual into a value error.
        claims: which of ``value_error``, ``policy_value``, ``visited_error`` and
            ``bellman_residual`` share δ. By default the first two.
        structure: how the weights may depart from the prior: ``auto``, ``smooth``, ``sparse`` or
            ``independent``.
        assumptions: your own, to be listed in the certificate.
        device: where to compute; by default where the data is.
        on_step: called with the scalars of each step of the two descents.
    """
    asked = Claims.check(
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
    folds = split(data, asked, seed=seed, device=device, pilot=False)
    learner = Learner(folds, features, prior, policy, structure, on_step)
    certificate, fixed = refusal(folds), "the features, the prior"
    if certificate is not None or too_few_units(folds):
        if certificate is not None:
            _ = folds.census
        fits = whole = [learner.train(None)]
        function: ValueFunction = whole[0].function
        if certificate is None:
            held_out = HeldOut(folds, {0: function, 1: function}, learner.policy, valid=False)
            certificate = held_out.certificate(fixed=fixed, on_step=learner.reporter(fits))
    else:
        fits = [learner.train(fold) for fold in (0, 1)]
        held_out = HeldOut(folds, {1: fits[0].function, 0: fits[1].function}, learner.policy)
        function = AverageValue([fits[1].function, fits[0].function], held_out.shares.tolist())
        slack = tether_slack(float(held_out.units))
        tethered = slack > 0 and policy is None and "value_error" in asked.deltas
        report = learner.reporter(fits, (1 + slack) ** 2 if tethered else 1.0)
        certificate, whole = held_out.certificate(fixed=fixed, on_step=report), fits
        if tethered:
            whole = [learner.train(None, quiet=True)]
            radius = slack * math.sqrt(certificate.value_error)
            function = TetheredValue(whole[0].function, function, radius)
            certificate = _widen(certificate, radius, asked.gamma)
    weights = _mean_weights(fits)
    return Result(
        function,
        certificate,
        estimate=folds.mean_at_first_states(partial(state_values, function, learner.policy)),
        lam=min(sum(weights), 1.0) if weights else None,
        prior_weights=tuple(weights),
        posterior=_posterior(whole),
        policy=learner.policy,
        vocabulary=folds.source.vocabulary,
        lambda_curve=fits[0].fit.curve,
    )


def tether_slack(units: float) -> float:
    return min(T["cap"], T["eta"] / math.sqrt(units)) if units < T["refit"] else 0.0


def _widen(certificate: Certificate, radius: float, gamma: float) -> Certificate:
    """The certificate of any clipped function within ``radius`` of the certified one."""
    assert certificate.trivial is not None and certificate.value_error is not None
    largest = 4 * certificate.trivial

    def widened(bound: float | None, reach: float = radius, cap: float = largest) -> Any:
        return None if bound is None else min((math.sqrt(bound) + reach) ** 2, cap)

    error = widened(certificate.value_error)
    return replace(
        certificate,
        value_error=error,
        visited_error=widened(certificate.visited_error),
        bellman_residual=widened(certificate.bellman_residual, (1 + gamma) * radius, math.inf),
        terms={**certificate.terms, "refit": error - certificate.value_error},
    )


class Trained(NamedTuple):
    features: FeatureMap
    fit: Fit
    function: ValueFunction


def _mean_weights(fits: list[Trained]) -> list[float]:
    return torch.stack([trained.fit.weights for trained in fits]).mean(0).tolist()


def _posterior(fits: list[Trained]) -> GaussianPrior:
    alike = [trained.fit for trained in fits if trained.features is fits[0].features]
    mean = torch.stack([each.mean for each in alike]).mean(0)
    variances = torch.stack([each.variances for each in alike]).mean(0) / len(alike)
    return GaussianPrior(mean, std=variances.sqrt().clamp(min=1e-100), features=fits[0].features)


class Learner:
    """Fits the value function on a fold, with the user's features, priors and target policy."""

    def __init__(
        self,
        folds: Folds,
        features: Function | None,
        prior: GaussianPrior | Sequence[GaussianPrior] | None,
        policy: Function | None,
        structure: str,
        on_step: Report | None,
    ) -> None:
        if structure not in STRUCTURES:
            raise ValueError(f"structure is {structure!r}. Use one of {', '.join(STRUCTURES)}.")
        self.folds, self.structure, self.on_step = folds, structure, on_step
        given = [] if prior is None else prior if isinstance(prior, Sequence) else [prior]
        self.priors = [copy_prior(each).to(folds.device) for each in given]
        if features is None and self.priors:
            features = self.priors[0].features
            if features is None:
                raise ValueError("The prior's weights need their features. Pass features too.")
        states = folds.probe
        self.features = (
            None if features is None else as_features(frozen(features, states, "features"), states)
        )
        policy = None if policy is None else frozen(policy, states, "policy")
        self.policy = None if policy is None else TargetPolicy(policy, self._actions(policy))
        if self.features is not None:
            self.features = self._with_actions(self.features)
            for each in self.priors:
                if each.size != self.features.size:
                    raise ValueError(
                        f"The prior has {each.size} weights but there are {self.features.size} "
                        "features. Pass the features that the prior was built for."
                    )

    def train(self, fold: int | None, *, quiet: bool = False) -> Trained:
        """Descend the plug-in loss on one fold, or on everything."""
        folds, features = self.folds, self.features
        if features is None:
            features = self._with_actions(choose_features(folds.sample(fold)).to(folds.device))
        design = Design(
            partial(folds.training, fold),
            folds.example,
            features,
            gamma=folds.claims.gamma,
            policy=self.policy,
            total=folds.total,
        )
        steps: list[Tensor] = []
        record = (
            None if quiet or self.on_step is None else lambda *step: steps.append(torch.stack(step))
        )
        fitted = fit(design, self.priors, structure=self.structure, on_step=record)
        for lam, loss in torch.stack(steps).tolist() if steps else ():
            self._emit({"fold": fold or 0, "objective/total": loss}, lam)
        weights, encoder = fitted.mean, features
        if self.policy is not None:
            assert isinstance(features, StateAction)
            weights, encoder = weights.view(features.actions, -1).T, features.features
        return Trained(features, fitted, LinearValue(encoder, weights, folds.claims.limits))

    def reporter(self, fits: list[Trained], factor: float = 1.0) -> Any:
        if self.on_step is None:
            return None
        lam = min(sum(_mean_weights(fits)), 1.0)
        largest = self.folds.claims.limits.width**2
        return lambda bound, kl: self._emit(
            {"bound/total": min(float(bound) * factor, largest), "bound/kl": float(kl)}, lam
        )

    def _emit(self, scalars: dict[str, float], lam: float) -> None:
        assert self.on_step is not None
        self.on_step({**scalars, **({"posterior/lambda": lam} if self.priors else {})})

    def _with_actions(self, features: FeatureMap) -> FeatureMap:
        if self.policy is None or isinstance(features, StateAction):
            return features
        return StateAction(features, self.policy.actions)

    def _actions(self, policy: Function) -> int:
        if isinstance(self.features, StateAction):
            return self.features.actions
        chosen = call_on(policy, self.folds.example.data.observations)
        if chosen.ndim == 2 and chosen.shape[1] > 1:
            return chosen.shape[1]
        largest = chosen.new_zeros(1)
        for episodes in self.folds.batches():
            data = episodes.data
            assert data.actions is not None
            for states in (data.observations[episodes.starts], data.next_observations):
                largest = largest.maximum(call_on(policy, states).max())
            largest = largest.maximum(data.actions.max())
        return int(self.folds.source.gather(largest).max()) + 1
