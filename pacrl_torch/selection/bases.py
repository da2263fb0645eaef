"""A ladder of feature maps, from coarse to fine, for users who bring none."""

import torch
from torch import Tensor

from ..features.automatic import choose_features
from ..features.base import FeatureMap
from ..features.scaling import centre_and_spread
from ..features.smooth import RadialFeatures
from .regression.columns import thinned


def feature_ladder(observations: Tensor, *, seed: int = 0) -> dict[str, FeatureMap]:
    """Radial features around 8, 32 and 128 of these observations, then the automatic features.

    Each width is 1.5 times the mean distance between neighbouring centres.
    """
    points = thinned(observations.reshape(len(observations), -1), 4096).double()
    centre, spread = centre_and_spread(points)
    distinct = points.unique(dim=0)
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
    ladder: dict[str, FeatureMap] = {}
    for size in (8, 32, 128):
        if size <= len(distinct):
            centres = distinct[order[:size].to(points.device)]
            scaled = (centres - centre) / spread  # cdist loses digits far from 0
            gaps = torch.cdist(scaled, scaled).fill_diagonal_(torch.inf)
            ladder[f"radial {size}"] = RadialFeatures(centres, 1.5 * gaps.amin(1).mean() * spread)
    return ladder | {"automatic": choose_features(observations)}
