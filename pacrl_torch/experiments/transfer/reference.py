"""What only a benchmark may know: true values, the best weights, and priors of a set quality."""

import torch
from torch import Tensor

from ...domains.base import Domain
from ...domains.priors import source_prior
from ...domains.truth import Truth
from ...features.base import FeatureMap

TEST_STATES = 10_000
FITTING_STATES = 40_000
# No run has these seeds.
TEST_SEED, FITTING_SEED = 2**40, 2**40 + 1


def true_values(domain: Domain) -> Truth:
    """The states and values on which every error is measured."""
    return domain.truth(TEST_STATES, seed=TEST_SEED)


def prior_means(
    domain: Domain, features: FeatureMap, *, shift: float, scale: float
) -> dict[str, Tensor]:
    """The weights of each kind of prior. "exact" is the best that the features allow.

    Each is the least-squares fit to a function of V^π, on other states than `true_values` has.
    The wrong function has random weights, and the mean and variance of V^π. The half-right one is
    V^π up to the median of the first coordinate, and the wrong function beyond.
    """
    truth = domain.truth(
        FITTING_STATES, seed=FITTING_SEED, rollouts=min(domain.true_value_rollouts, 4)
    )
    rows, spread = features(truth.states), truth.variance**0.5
    generator = torch.Generator().manual_seed(0)
    noise = rows @ torch.randn(features.size, generator=generator, dtype=torch.float64)
    noise = noise - truth.weights @ noise
    wrong = truth.mean + spread * noise / (truth.weights @ noise.square()).sqrt()
    place, order = truth.states[:, 0].sort()
    median = place[torch.searchsorted(truth.weights[order].cumsum(0), 0.5 - 1e-9)]
    targets = {
        "exact": truth.values,
        "shifted": truth.values + shift * spread,
        "rescaled": scale * truth.values,
        "half_right": torch.where(truth.states[:, 0] <= median, truth.values, wrong),
        "wrong": wrong,
    }
    weighted = rows.T * truth.weights
    gram = weighted @ rows
    # The ridge only settles the directions that these states leave open.
    gram += 1e-7 * gram.diagonal().mean() * torch.eye(features.size, dtype=torch.float64)
    return {kind: torch.linalg.solve(gram, weighted @ target) for kind, target in targets.items()}


def source_mean(domain: Domain, features: FeatureMap) -> Tensor:
    """The paper's θ0: LSTD on a very large sample of the source task."""
    return source_prior(domain, features, trajectories=50_000, seed=TEST_SEED).mean
