"""The prior that a domain's source task gives."""

import numpy as np

from ..bellman.solver import lstd
from ..features.base import FeatureMap
from ..models.prior import GaussianPrior
from .base import Domain


def source_prior(
    domain: Domain,
    features: FeatureMap,
    *,
    std: float = 0.1,
    trajectories: int = 20_000,
    length: int = 5,
    seed: int = 0,
) -> GaussianPrior:
    """N(θ0, std²), where θ0 is the LSTD solution on a large sample of `domain.source()`.

    The sample is independent of `domain.sample(..., seed=seed)`, even where the domain is its own
    source, as a certificate requires.
    """
    source = domain.source()
    own_seed = int(np.random.default_rng([seed, 3]).integers(2**62))
    data = source.sample(trajectories, length, seed=own_seed)
    return GaussianPrior(lstd(data, features, gamma=source.gamma), std=std, features=features)
