"""Train a feature network on one fold, and judge it against fixed features on that fold alone."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..certificates.sample import Sample
from ..features.adapted import SmoothMixture
from ..features.base import FeatureMap, require_fixed
from ..features.network import NeuralFeatures, TrainedCopy, evaluating, untrained
from ..losses.critic import CriticLoss, explaining_pairs, logged_pairs
from ..losses.descent import Listener, descend
from ..losses.training import checked_from
from ..models.gaussian import GaussianPosterior
from ..models.policy import ContinuousPolicy, Target
from ..models.prior import GaussianPrior
from ..models.value import ValueFunction

FEWEST_ROWS = 2000  # in a fold, for the default to try a network
MOST_INPUTS = 4096  # beyond this a perceptron is slow, and the user's own network is better
RIVAL_ROWS = 2**17  # fixed features gain little from more, and training draws few more
CHECKED_ROWS = 64
CHECKED_INPUTS = 8  # on which a saved file records the outputs of a user's trained network


@dataclass(frozen=True)
class Critic:
    """A trained network, now frozen, with its loss and the posterior on its last layer."""

    loss: CriticLoss
    posterior: GaussianPosterior

    @staticmethod
    def train(
        network: nn.Module,
        training: Sample,
        *,
        prior: GaussianPrior | None = None,
        policy: Target | None = None,
        covariance: str = "diagonal",
        on_step: Listener | None = None,
        **schedule: Any,
    ) -> "Critic":
        """Descend `CriticLoss` over a copy of the network. ``schedule`` is passed to `descend`."""
        # Not the fold's probe, which has rows of the other fold too: a layer may learn from a call.
        inputs = training.untimed(training.states())
        inputs = logged_pairs(training) if isinstance(policy, ContinuousPolicy) else inputs
        with explaining_pairs(policy):
            features = _trainable_copy(network, inputs, schedule["seed"])
        loss = CriticLoss(training, features, prior, policy=policy)
        with evaluating(features):  # to fail early; what counts is the check after training
            _require_fixed(loss)
        posterior = loss.posterior(covariance)
        descend(loss, posterior, on_step=on_step, **schedule)
        loss.features.eval().requires_grad_(False)
        _require_fixed(loss)
        return Critic(loss, posterior)

    def beats(self, fit: Callable[[Sample], ValueFunction]) -> bool:
        """Whether the rows that took no steps favour it over a fit to the other rows."""
        regression = self.loss.regression
        first = checked_from(len(regression.visits))
        rows = regression.visits.before(min(first, RIVAL_ROWS))
        rival = regression.predictions_of(fit(rows), first)
        return regression.prefers(regression.predict(self.posterior.mean, first), rival)


def wanted_network(features: Any, train_features: bool | None) -> nn.Module | None:
    """The network that `evaluate` is asked to train, if any."""
    if train_features not in (None, True, False):
        raise ValueError(f"train_features is {train_features!r}. Pass True, False or None.")
    if not (untrained(features) if train_features is None else train_features):
        return None
    if features is None or untrained(features):
        return features or NeuralFeatures()
    if not isinstance(features, nn.Module) or not list(features.parameters()):
        raise ValueError(
            f"train_features needs a torch.nn.Module with parameters, but features is a "
            f"{type(features).__name__} without any. Pass the network itself, or NeuralFeatures()."
        )
    return features


def worth_trying(training: Sample, fixed: FeatureMap) -> bool:
    """Whether a network might do better than the fixed features that were chosen for a fold."""
    smooth = any(isinstance(part, SmoothMixture) for part in fixed.modules())
    numeric = training.source.vocabulary is None and training.probe[0].numel() <= MOST_INPUTS
    return smooth and numeric and training.census.rows >= FEWEST_ROWS


def _require_fixed(loss: CriticLoss) -> None:
    """A certificate is about a function of one state, which is neither random nor batch-wide."""
    regression = loss.regression

    def features(rows: Tensor) -> Tensor:
        return regression.encode(rows).dense().detach()

    require_fixed(features, regression.probe[:CHECKED_ROWS], "features")


def _trainable_copy(network: nn.Module, inputs: Tensor, seed: int) -> FeatureMap:
    """Layers that the user froze stay so, unless all are frozen."""
    if untrained(network):
        return NeuralFeatures(network.widths, seed=network.seed + seed)
    ours = any(isinstance(part, NeuralFeatures | TrainedCopy) for part in network.modules())
    if ours and isinstance(network, FeatureMap):
        features = copy.deepcopy(network)
    else:
        features = TrainedCopy(network, inputs[:CHECKED_INPUTS])
    return (features if features.trainable else features.requires_grad_()).train()
