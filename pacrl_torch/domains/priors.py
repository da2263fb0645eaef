"""The prior that a domain's source task gives."""

import numpy as np
import torch

from ..bellman.moments import td_moments
from ..bellman.solver import feature_scales, solve_lstd
from ..features.base import FeatureMap, as_features
from ..models.prior import GaussianPrior
from .base import Domain


@torch.no_grad()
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
    source, as a certificate requires. The function φᵀθ0 does not depend on the features' units.
    """
    source = domain.source()
    own_seed = int(np.random.default_rng([seed, 3]).integers(2**62))
    data = source.sample(trajectories, length, seed=own_seed)
    basis = as_features(features, data.observations)
    moments = td_moments(data, basis, gamma=source.gamma)
    scales = feature_scales(basis, map(basis.encode, data.observations.split(basis.block)))
    # A ridge shrinks values by more the longer the horizon, so beyond ten steps it gives way.
    fading = 1 - source.gamma * float((~data.terminations).double().mean())
    matrix, vector = moments.phi_psi / scales.outer(scales), moments.phi_y / scales
    mean = solve_lstd(matrix, vector, ridge=min(0.01, fading / 10)) / scales
    return GaussianPrior(mean, std=std, features=features)
