"""The loss that trains a neural critic."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Unpack

from torch import Tensor

from ..certificates.sample import Sample
from ..data.clock import Clock
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..features.base import FeatureMap, call_on, frozen
from ..features.constant import with_constant
from ..features.discrete import StateAction
from ..features.rows import Rows
from ..features.timed import with_clock
from ..models.gaussian import GaussianPosterior
from ..models.policy import (
    ContinuousPolicy,
    Target,
    TargetPolicy,
    continuous_policy,
    count_actions,
    joined,
)
from ..models.prior import GaussianPrior
from .base import BoundLoss, LossOptions, built


class CriticLoss(BoundLoss):
    """(Σ E_μ[-ln N(target; V(x), σ²)] + KL)/n over the n visited states. It is no certificate.

    V is the posterior's weights on the features, to which an intercept is added. `Visits` describes
    the targets, and `FirstLayer` the prior that lets the network ignore irrelevant inputs. A
    minibatch is a tensor of row numbers, as `batches` gives them.

    The terms are ``total``, ``empirical`` (the mean squared gap to the targets), ``kl`` (of the
    last layer) and ``scales`` (the cost of the network's weights), the last two in nats.

    Args:
        prior: over the last layer. By default it is wide, around the best constant.
        policy: a target policy, as for `evaluate`. The values are then Q^π. Each discrete action
            has its own weights; continuous actions are appended to the flattened observation.

    The other arguments are those of `BoundLoss`; no range is needed, and ``data`` may be a stream.

    >>> import pacrl_torch as pacrl
    >>> data = pacrl.Transitions(observations=[0, 1], next_observations=[1, 0], rewards=[0.0, 1.0])
    >>> loss = CriticLoss(data, pacrl.NeuralFeatures([8]), gamma=0.5)
    >>> loss(loss.posterior(), next(loss.batches(2))).backward()
    """

    adds_constant = True

    def __init__(
        self,
        data: Transitions | TransitionStream | Sample,
        features: Callable[[Tensor], Any],
        prior: GaussianPrior | None = None,
        *,
        policy: Callable[[Tensor], Any] | Target | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(data, features, [] if prior is None else [prior], policy, **options)

    @property
    def regresses(self) -> bool:
        return True

    def posterior(self, covariance: Any = "diagonal") -> GaussianPosterior:
        """A posterior to descend. Its parameters are on the scale of a network's own weights."""
        prior = self.prior if self.priors else self.regression.wide_prior()
        return GaussianPosterior(prior, covariance=covariance)

    def _adapted(self, features: Callable[[Tensor], Any], policy: Any) -> tuple[FeatureMap, Any]:
        """Each step of a finite horizon, and each discrete action, gets an intercept of its own."""
        sample = self.sample
        target = None if policy is None else self._target(policy)
        if isinstance(target, ContinuousPolicy):
            pairs = logged_pairs(sample)
            clock = sample.clock and Clock.of(sample.clock.horizon, pairs)
            with explaining_pairs(target):
                found = with_constant(built(features, pairs, lambda: pairs))
            return with_clock(found, clock), target
        found = with_constant(built(features, sample.probe, self._observations))
        if target is not None and not isinstance(found, StateAction):
            found = StateAction(found, target.actions)
        return with_clock(found, sample.clock), target

    def _encode_example(self) -> Rows:
        return self.regression.encode(self.regression.probe[:2])

    def _target(self, policy: Callable[[Tensor], Any]) -> Target:
        if isinstance(policy, TargetPolicy | ContinuousPolicy):
            return policy
        sample, actions = self.sample, self.sample.first.data.actions
        if actions is None:
            raise ValueError("A target policy needs the logged actions. Pass actions in the data.")
        policy = frozen(policy, sample.probe, "policy")
        if found := continuous_policy(policy, sample.probe, actions, sample.clock):
            return found
        count = count_actions(actions, call_on(policy, self._observations()))
        return TargetPolicy(policy, count, sample.clock)


@contextmanager
def explaining_pairs(policy: Target | None) -> Iterator[None]:
    """Say why a network that fails was given more than observations."""
    try:
        yield
    except ValueError as error:
        if not isinstance(policy, ContinuousPolicy):
            raise
        raise ValueError(
            "With continuous actions the network's input is the flattened observation followed by "
            f"the action, so it needs {policy.width} more columns. {error}"
        ) from error


def logged_pairs(sample: Sample) -> Tensor:
    """(n, k) some flattened observations, each followed by its continuous action."""
    return joined(sample.untimed(sample.states()), sample.states(of=lambda data: data.actions))
