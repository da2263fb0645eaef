"""The user's features, priors and target policy, checked and made ready for each fold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..certificates.sample import Sample
from ..data.checks import check_actions
from ..estimators.residuals import checked_model
from ..estimators.table import tabular
from ..features.base import FeatureMap, as_features, call_on, frozen
from ..features.discrete import OneHot, StateAction
from ..features.renamed import SAME_NAMES, choose_by_name
from ..features.timed import with_clock
from ..models.policy import Target, TargetPolicy, continuous_policy, count_actions
from ..models.prior import GaussianPrior, by_name, copy_prior
from ..models.value import LinearValue
from .networks import wanted_network

Function = Callable[[Tensor], Any]


class Ingredients:
    """What `evaluate` fits with. Whatever the user left open is chosen from the training fold.

    Attributes:
        network: of which a copy is to be trained on each fold, in place of fixed features.
        may_learn: whether a network may replace the features that are chosen.
    """

    def __init__(
        self,
        sample: Sample,
        features: Function | None,
        prior: GaussianPrior | Sequence[GaussianPrior] | None,
        policy: Function | None,
        train_features: bool | None = False,
    ) -> None:
        self._sample = sample
        given = [] if prior is None else prior if isinstance(prior, Sequence) else [prior]
        self.priors = [copy_prior(each).to(sample.device) for each in given]
        if features is None and self.priors:
            features = self.priors[0].features
            if features is None:
                raise ValueError("The prior's weights need their features. Pass features too.")
        self._features: FeatureMap | None = None
        self._actions: int | None = None
        if isinstance(features, StateAction) and policy is not None:
            self._actions, features = features.actions, features.features
        if features is not None:
            features = by_name(features, self.priors, sample.source.vocabulary)
        self.network = wanted_network(features, train_features)
        self.may_learn = features is None and train_features is None
        if features is not None and self.network is None:
            self._features = self._fixed(features)
            if policy is not None and self.priors and self._actions is None:
                self._actions = max(self.priors[0].size // self._features.size, 1)
        self.policy: TargetPolicy | None = None
        self.target: Target | None = None  # the same, or one of continuous actions
        if policy is not None:
            self._policy, data = frozen(policy, sample.probe, "policy"), sample.first.data
            assert data.actions is not None
            if data.action_probabilities is not None and data.action_probabilities.ndim == 2:
                self._actions = self._actions or data.action_probabilities.shape[1]
            self.target = continuous_policy(self._policy, sample.probe, data.actions, sample.clock)
            codings = {each.action_vocabulary for each in self.priors} | {data.action_vocabulary}
            if len(codings - {None}) > 1:
                raise ValueError(f"A prior and the data name different actions. {SAME_NAMES}")
            if self.target is None:
                check_actions(data.actions)
                self.policy = self.target = self.policy_on(sample)

    @property
    def features(self) -> FeatureMap | None:
        """The fixed features of states that the user gave, if any."""
        return self._features

    def policy_on(self, training: Sample) -> TargetPolicy:
        """The target policy, over the actions that this fold shows or that the user declared."""
        actions, chosen = self._actions, call_on(self._policy, training.probe)
        if actions is None and chosen.ndim == 2 and chosen.shape[1] > 1:
            actions = chosen.shape[1]
        if actions is None:
            seen = [training.lost.new_zeros(1)]
            for episodes in training.batches():
                data = episodes.data
                assert data.actions is not None
                states = torch.cat([data.observations[episodes.starts], data.next_observations])
                outputs = call_on(self._policy, training.untimed(states))
                seen.append(seen[0] + count_actions(data.actions, outputs))
            actions = max(int(training.source.gather(torch.cat(seen)).max()), 1)
        return TargetPolicy(self._policy, actions, training.clock)

    def for_fold(self, training: Sample) -> tuple[FeatureMap, TargetPolicy | None]:
        """The features and the policy of a fit, which owe nothing to any other fold."""
        features = self._features
        if features is None:
            states = training.untimed(training.states())
            features = choose_by_name(states, training.source.vocabulary).to(training.device)
        if self.policy is None:
            return with_clock(features, training.clock), None
        policy = self.policy_on(training)
        return with_clock(StateAction(features, policy.actions), training.clock), policy

    def function(self, features: FeatureMap, mean: Tensor) -> LinearValue:
        """The clipped linear function. An action that its fold never met gets the others' mean."""
        limits, mean = self._sample.declared.limits, mean.detach().clone()
        if self.policy is None:
            return LinearValue(features, mean, limits)
        assert isinstance(features, StateAction)
        known = mean.view(features.actions, -1).T
        unmet = known.mean(1, keepdim=True).expand(-1, self.policy.actions - features.actions)
        return LinearValue(features.features, torch.cat([known, unmet], 1), limits)

    def tabulated(self, training: Sample) -> LinearValue | None:
        """A target policy's action values as a table, unless a prior or features say more.

        A fit that shrinks all weights alike gives a rare action the average value of all states.
        """
        features, limits = self._features, training.declared.limits
        if self.policy is None or self.priors or not isinstance(features, OneHot | None):
            return None
        if not training.census.rows or not tabular(training, self.policy):
            return None
        found = checked_model(training, [training], self.policy, None)[0].tabulated()
        return None if found is None else LinearValue(*found, limits)

    def _fixed(self, features: Function) -> FeatureMap:
        sample = self._sample
        timed = isinstance(features, FeatureMap) and with_clock(features, sample.clock) is features
        probe = sample.first.data.observations[:256] if timed else sample.probe
        return as_features(frozen(features, probe, "features"), probe)
