"""The two stages of `evaluate`, each a descent of a public loss over a posterior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..certificates.held_out import HeldOut, Outcome
from ..certificates.sample import MOST_KEPT, Sample
from ..certificates.visited import PER_STEP
from ..features.base import FeatureMap, evaluation_copy
from ..features.discrete import StateAction
from ..features.network import NeuralFeatures
from ..losses.descent import Listener, along_lambda, descend
from ..losses.pac_bayes import PACBayesLoss
from ..losses.plug_in import PlugInLoss
from ..models.policy import Target, TargetPolicy
from ..models.prior import GaussianPrior, Posterior
from ..models.value import LinearValue
from .ingredients import Ingredients
from .networks import Critic, worth_trying

PosteriorFamily = str | Callable[[PlugInLoss], Posterior]


class Belief(NamedTuple):
    """A posterior's mean and variances, as weights of the features that were given or trained."""

    features: FeatureMap
    mean: Tensor
    variance: Tensor


class Fit(NamedTuple):
    """What the first stage leaves.

    Attributes:
        posterior: with its features, for the second stage; None if that is to test ``function``.
        curve: `along_lambda`, if steps were reported.
        learned: whether the features were trained.
    """

    function: LinearValue
    belief: Belief
    prior_weights: Tensor
    posterior: tuple[FeatureMap, Posterior] | None = None
    curve: Tensor | None = None
    learned: bool = False


@dataclass(frozen=True)
class Stages:
    """The options of `evaluate` that steer the descents. ``schedule`` is passed to `descend`."""

    ingredients: Ingredients
    structure: str
    family: PosteriorFamily
    schedule: dict[str, Any]
    tries_network: bool  # beside the features that are chosen, where that may pay

    def fit(self, training: Sample, on_step: Listener | None, watched: HeldOut | None) -> Fit:
        """The first stage. ``watched`` only adds its bound to the reports of fixed features."""
        parts = self.ingredients
        if parts.network is not None:
            policy = parts.policy and parts.policy_on(training)
            return self._critic_fit(self.critic(training, policy, on_step))
        table = parts.tabulated(training)
        if table is not None and on_step is None and not self._asks_for_weights(training):
            return _table_fit(table)
        given, policy = parts.for_fold(training)
        if self.tries_network and table is None and worth_trying(training, given):
            options = {"covariance": self.family, "seed": self.schedule["seed"]}
            shown = on_step and (lambda scalars: on_step(_about_network(scalars)))
            critic = Critic.train(
                NeuralFeatures(), training, policy=policy, on_step=shown, **options
            )
            if critic.beats(lambda rows: self._plug_in(rows, given, policy).function):
                return self._critic_fit(critic)
        fit = self._plug_in(training, given, policy, on_step, watched)
        return fit if table is None else fit._replace(function=table)

    def critic(self, training: Sample, policy: Target | None, on_step: Listener | None) -> Critic:
        """Train a copy of the user's network."""
        network, priors = self.ingredients.network, self.ingredients.priors
        assert network is not None
        if len(priors) > 1 or self.structure != "auto" or not isinstance(self.family, str):
            raise ValueError(
                "Several priors, a structure and a posterior of your own need fixed features. "
                "Leave them out to train a network."
            )
        options = {"prior": next(iter(priors), None), "covariance": self.family, **self.schedule}
        return Critic.train(network, training, policy=policy, on_step=on_step, **options)

    def _critic_fit(self, critic: Critic) -> Fit:
        features, posterior = critic.loss.features, critic.posterior
        function = self.ingredients.function(features, posterior.mean)
        belief = Belief(features, posterior.mean, posterior.variance())
        return Fit(function, belief, belief.mean[:0], (features, posterior), learned=True)

    def _plug_in(
        self,
        training: Sample,
        given: FeatureMap,
        policy: TargetPolicy | None,
        on_step: Listener | None = None,
        watched: HeldOut | None = None,
    ) -> Fit:
        parts = self.ingredients
        loss = PlugInLoss(training, given, parts.priors, structure=self.structure, policy=policy)
        family = self.family
        posterior = loss.posterior(family) if isinstance(family, str) else family(loss)
        features = given if posterior.size == given.size else loss.features

        def report(scalars: dict[str, float]) -> None:
            if watched is not None and "value_error" in watched.declared.deltas:
                bound = watched.watch(parts.function(features, posterior.mean))
                scalars |= {"bound/total": bound, "bound/kl": scalars["objective/kl"]}
            assert on_step is not None
            on_step(scalars)

        descend(loss, posterior, on_step=on_step and report, **self.schedule)
        curve = along_lambda(loss, posterior) if on_step and parts.priors else None
        weights = posterior.mean
        mean = weights if features is given else loss.without_constant(weights)
        belief = Belief(given, mean, posterior.variance()[: given.size])
        kept = (features, posterior) if features.size <= MOST_KEPT else None
        return Fit(parts.function(features, weights), belief, loss.prior_weights, kept, curve)

    def _asks_for_weights(self, training: Sample) -> bool:
        """Whether the posterior is to have a form that a table's own entries cannot give."""
        options = (self.ingredients.features, training.clock, self.structure, self.family)
        return options != (None, None, "auto", "diagonal")

    def test(self, fit: Fit, held: HeldOut, on_step: Listener | None) -> Outcome:
        """Descend the proved bound on held-out units, with the fit as the prior.

        The fit is tested as it stands, with a KL of 0, where the bound is no loss over the weights:
        for a target policy or claims about visited states, and on more units or weights than are
        kept in memory.
        """
        claims = held.declared.deltas.keys()
        fixed = (
            self.ingredients.policy
            or claims & PER_STEP
            or "value_error" not in claims
            or held.limits.width == 0
        )
        if fixed or fit.posterior is None or held.units > MOST_KEPT:
            return held.test(fit.function, self.ingredients.policy)
        loss = PACBayesLoss(held.sample, *fit.posterior, pilot=held.pilot)
        posterior = loss.posterior("full" if self.family == "full" else "diagonal")
        schedule = self.schedule if self.ingredients.network is None else {}
        descend(loss, posterior, on_step=on_step, **schedule)
        return loss.outcome(posterior)


def _about_network(scalars: dict[str, float]) -> dict[str, float]:
    return {name.replace("objective/", "network/"): value for name, value in scalars.items()}


def _table_fit(table: LinearValue) -> Fit:
    """A table of action values needs no descent. As a prior it has the spread of its entries."""
    features = StateAction(table.features, table.weights.shape[1])
    mean = table.weights.T.flatten()
    variance = torch.full_like(mean, float(mean.var(correction=0)) or 1.0)
    return Fit(table, Belief(features, mean, variance), mean[:0])


def pooled_posterior(fits: Sequence[Fit]) -> GaussianPrior:
    """One diagonal Gaussian over the weights, from the fits that share the first one's features."""
    features = fits[0].belief.features
    alike = [fit.belief for fit in fits if _same(fit.belief.features, features)]
    mean = torch.stack([each.mean for each in alike]).mean(0)
    std = torch.stack([each.variance for each in alike]).sum(0).sqrt_() / len(alike)
    # A copy, so that training the prior's features further cannot change a certified function.
    return GaussianPrior(mean, std=std.clamp_(1e-100, 1e100), features=evaluation_copy(features))


def _same(first: FeatureMap, second: FeatureMap) -> bool:
    """Whether two maps wrap the very same features, for equally many actions."""
    inner = [
        [m for m in each.modules() if isinstance(m, FeatureMap)][-1] for each in (first, second)
    ]
    return inner[0] is inner[1] and first.size == second.size
