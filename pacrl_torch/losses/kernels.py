"""Covariances of the weights that favour smooth values."""

import torch
from torch import Tensor

LENGTH_SCALES = (0.25, 1.0)  # as shares of the usual distance between two features


def smooth_shapes(sizes: Tensor, centres: Tensor | None, roughness: Tensor | None) -> list[Tensor]:
    """(d, d) shapes, the rougher first: small weights on rough features, or alike neighbours.

    Args:
        sizes: (d,) the usual magnitude of each feature where it is not zero.
        centres, roughness: as a `FeatureMap` gives them.
    """
    if roughness is not None:
        return [torch.diag((1 + roughness.to(sizes)) ** -power) for power in (3, 6)]
    if centres is None:
        return []
    distances = torch.cdist(centres, centres, compute_mode="donot_use_mm_for_euclid_dist")
    distances = distances * 3**0.5 / distances.square().mean().sqrt().clamp(min=1e-12)
    scaled = ((distances / length).clamp(max=100) for length in LENGTH_SCALES)
    return [(1 + each) * (-each).exp() / torch.outer(sizes, sizes) for each in scaled]  # Matérn 3/2
