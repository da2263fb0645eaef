"""The first stage: fit a value function on one fold, or on everything."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bellman.design import Design
from ..features.automatic import choose_features
from ..features.base import FeatureMap, as_features, call_on, frozen
from ..features.discrete import StateAction
from ..losses.fit import Fit, fit
from ..losses.kernels import STRUCTURES
from ..losses.sparse_fit import sparse_fit
from ..models.prior import GaussianPrior, copy_prior
from ..models.value import LinearValue, TargetPolicy
from .folds import Folds

Function = Callable[[Tensor], Any]
MAX_KERNEL_FEATURES = 2048  # more sparse features than this are fitted without d × d matrices


class Trained(NamedTuple):
    """A fit with its features and function. ``path`` lists (λ, loss) at each step, if asked for."""

    features: FeatureMap
    fit: Fit
    function: LinearValue
    path: list[list[float]]


class Learner:
    """The user's features, priors and target policy, checked against the data."""

    def __init__(
        self,
        folds: Folds,
        features: Function | None,
        prior: GaussianPrior | Sequence[GaussianPrior] | None,
        policy: Function | None,
        structure: str,
    ) -> None:
        if structure not in STRUCTURES:
            raise ValueError(f"structure is {structure!r}. Use one of {', '.join(STRUCTURES)}.")
        self.folds, self.structure = folds, structure
        given = [] if prior is None else prior if isinstance(prior, Sequence) else [prior]
        self.priors = [copy_prior(each).to(folds.device) for each in given]
        if features is None and self.priors:
            features = self.priors[0].features
            if features is None:
                raise ValueError("The prior's weights need their features. Pass features too.")
        self.features: FeatureMap | None = None
        self.policy: TargetPolicy | None = None
        if isinstance(features, StateAction) and policy is not None:
            self.features = StateAction(self._fixed(features.features), features.actions)
        elif features is not None:
            self.features = self._fixed(features)
        if policy is not None:
            policy = frozen(policy, folds.probe, "policy")
            self.policy = TargetPolicy(policy, self._count_actions(policy))
        if self.features is not None:
            self.features = self._with_actions(self.features)
            for each in self.priors:
                each.require_size(self.features.size)

    def train(self, fold: int | None, *, record: bool = False) -> Trained:
        """Descend the plug-in loss on one fold, or on both."""
        folds, features, limits = self.folds, self.features, self.folds.claims.limits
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
        steps: list[Tensor] = []  # kept on the device until the descent is over
        on_step = (lambda lam, loss: steps.append(torch.stack([lam, loss]))) if record else None
        if features.sparse and features.size > MAX_KERNEL_FEATURES:
            fitted = sparse_fit(design, self.priors, on_step=on_step)
        else:
            width = 0.0 if limits is None else limits.width
            fitted = fit(
                design,
                self.priors,
                structure=self.structure,
                width=width,
                averaged=1 if fold is None else 2,
                on_step=on_step,
            )
        function = LinearValue(features, fitted.mean, limits)
        if self.policy is not None:
            assert isinstance(features, StateAction)
            function = LinearValue(
                features.features, fitted.mean.view(features.actions, -1).T, limits
            )
        return Trained(features, fitted, function, torch.stack(steps).tolist() if steps else [])

    def _fixed(self, features: Function) -> FeatureMap:
        return as_features(frozen(features, self.folds.probe, "features"), self.folds.probe)

    def _with_actions(self, features: FeatureMap) -> FeatureMap:
        if self.policy is None or isinstance(features, StateAction):
            return features
        return StateAction(features, self.policy.actions)

    def _count_actions(self, policy: Function) -> int:
        if isinstance(self.features, StateAction):
            return self.features.actions
        chosen = call_on(policy, self.folds.probe)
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


def mean_weights(fits: Sequence[Trained]) -> list[float]:
    """Each prior's λ, averaged over the fits."""
    return torch.stack([trained.fit.weights for trained in fits]).mean(0).tolist()


def pooled_posterior(fits: Sequence[Trained]) -> GaussianPrior:
    """The Gaussian over the weights, from the fits that share the first one's features."""
    alike = [trained.fit for trained in fits if trained.features is fits[0].features]
    mean = torch.stack([each.mean for each in alike]).mean(0)
    variances = torch.stack([each.variances for each in alike]).mean(0) / len(alike)
    return GaussianPrior(mean, std=variances.sqrt().clamp(1e-100, 1e100), features=fits[0].features)
