"""The shapes K_k that the prior's covariance is mixed from. The data sets their scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..models.prior import GaussianPrior

STRUCTURES = ("auto", "smooth", "sparse", "independent")
LENGTH_SCALES = (0.25, 1.0)  # as shares of the usual distance between two features


def kernel_shapes(
    priors: Sequence[GaussianPrior],
    *,
    structure: str,
    sizes: Tensor,
    centres: Tensor | None,
    roughness: Tensor | None,
) -> list[Tensor]:
    """(d, d) covariances of the weights' departure from the priors' means.

    Args:
        sizes: (d,) the usual magnitude of each feature where it is not zero.
        centres, roughness: as a `FeatureMap` gives them.
    """
    own = [
        prior.covariance()
        for prior in priors
        if not prior.is_diagonal or prior.variance().max() > 1.01 * prior.variance().min()
    ]
    smooth = smooth_shapes(sizes, centres, roughness) if structure in ("auto", "smooth") else []
    if structure == "smooth" and smooth:
        return smooth + own
    return [torch.diag(sizes**-2), *smooth, *own]


def smooth_shapes(sizes: Tensor, centres: Tensor | None, roughness: Tensor | None) -> list[Tensor]:
    """Covariances that favour smooth values: small rough weights, or alike neighbouring ones."""
    if roughness is not None:
        return [torch.diag((1 + roughness.to(sizes)) ** -power) for power in (3, 6)]
    if centres is None:
        return []
    distances = torch.cdist(centres, centres).to(sizes)
    distances = distances * 3**0.5 / distances.square().mean().sqrt().clamp(min=1e-12)
    scaled = ((distances / length).clamp(max=100) for length in LENGTH_SCALES)
    return [(1 + each) * (-each).exp() / torch.outer(sizes, sizes) for each in scaled]  # Matérn 3/2
