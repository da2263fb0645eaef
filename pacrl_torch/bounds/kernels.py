"""The shapes K_k that the prior's covariance is mixed from. The data sets their scales."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..features.base import FeatureMap
from ..posteriors.prior import GaussianPrior

STRUCTURES = ("auto", "smooth", "sparse", "independent")
T = dict(lengths=(0.25, 1.0), axes=0, matern=True)


def constant_weights(gram: Tensor, sums: Tensor, count: Tensor, whitener: Tensor) -> Tensor:
    """(d,) weights whose value is about 1 everywhere, given Σφφᵀ and Σφ.

    Equal weights are tried first, since for tiles and bumps they also serve unvisited states.
    """
    equal = (sums.sum() / gram.sum()).nan_to_num(0.0, 0.0, 0.0)
    equal = equal * (equal * sums.sum() > 0.8 * count)
    missing = sums - equal * gram.sum(1)
    ridge = torch.diag((1e-4 * gram.diagonal().mean() + 1e-300).expand(len(gram)))
    return equal + torch.linalg.solve_ex(gram + ridge, missing)[0]


def kernel_shapes(
    features: FeatureMap,
    priors: Sequence[GaussianPrior],
    *,
    structure: str,
    sizes: Tensor,
    centres: Tensor | None,
) -> list[Tensor]:
    """(d, d) covariances of the weights' departure from the priors' means.

    Args:
        sizes: (d,) the usual magnitude of each feature where it is not zero.
        centres: (d, k) where each feature lies, if that is known.
    """
    shapes = [torch.diag(sizes**-2)]
    for prior in priors:
        variances = prior.variance()
        if not prior.is_diagonal or variances.max() > 1.01 * variances.min():
            shapes.append(prior.covariance())
    if structure not in ("auto", "smooth"):
        return shapes
    smooth = []
    if (roughness := features.roughness) is not None:
        smooth = [torch.diag((1 + roughness.to(sizes)) ** -power) for power in (3, 6)]
    elif centres is not None:
        distances = torch.cdist(centres, centres)
        reach = distances.square().mean().sqrt().clamp(min=1e-12)
        smooth = [matern(distances / (length * reach)) for length in T["lengths"]]
        if 1 < centres.shape[1] <= T["axes"]:
            for axis in centres.T:
                gaps = (axis[:, None] - axis).abs()
                smooth.append(matern(gaps / (0.5 * gaps.square().mean().sqrt().clamp(min=1e-12))))
        smooth = [shape / torch.outer(sizes, sizes) for shape in smooth]
    return smooth + shapes[1:] if structure == "smooth" and smooth else shapes + smooth


def matern(distances: Tensor) -> Tensor:
    """The Matérn 3/2 correlation at distances measured in length scales."""
    if not T["matern"]:
        return (-distances.square().clamp(max=200) / 2).exp()
    scaled = (3**0.5 * distances).clamp(max=100)
    return (1 + scaled) * (-scaled).exp()
