"""The sample's Bellman equations, as noisy linear observations of the weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..bellman.moments import Moments
from ..models.base import PrecisionForm

TESTED = (96, 48)  # the loss's own parameters are fitted to this many equations of each kind
THIN = 60.0  # an equation on this many rows counts half, if next states are wholly random


class Tested(NamedTuple):
    """The best-sampled equations y = Hθ + noise, whitened.

    Attributes:
        kinds: (p,) 0 for an equation of temporal differences, 1 for one of returns.
        vector: (p,) y.
        predictions: (p, j) H times some given weights.
        images: (scales, p, p) the covariance that each scale adds to y.
        matrix: (p, d) H, if each weight also has a scale of its own.
    """

    kinds: Tensor
    vector: Tensor
    predictions: Tensor
    images: Tensor
    matrix: Tensor | None = None


class Equations(ABC):
    """Σφ(y - ψᵀθ) = noise, for each kind of target, with the shapes of the prior's covariance.

    Temporal differences also err by a bias, where the features cannot express V^π or the states
    are not Markov. Returns from first states do not. So given both kinds, the first sees θ + β.

    A vector of scales has one for each shape of θ's covariance, then one for each of β's. Every
    shape gives the values of the logged states a variance of 1.

    Attributes:
        constant: (d,) weights whose value is about 1 everywhere.
        shapes, biases: the numbers of shapes for θ and for β.
    """

    moments: Sequence[Moments]
    constant: Tensor
    shapes: int
    biases: int

    def energy(self, weights: Tensor) -> Tensor:
        """The mean squared value of the logged states."""
        return weights @ (self.moments[0].phi_phi @ weights) / self.moments[0].count

    @abstractmethod
    def tested(self, weights: Tensor, *, separate: bool) -> Tested:
        """``weights`` is (d, j). ``separate`` asks for all the equations, and their matrix."""

    @abstractmethod
    def unexplained(self, kind: int, weights: Tensor) -> tuple[Tensor, int]:
        """The summed squared residual that no other weights could explain, and its freedom."""

    @abstractmethod
    def condition(
        self, centre: Tensor, scales: Tensor, variances: Tensor, noises: Tensor
    ) -> tuple[PrecisionForm, PrecisionForm]:
        """The prior, with ``variances`` added to its diagonal, and the posterior given the rows."""


def equal_weights(moments: Moments, sizes: Tensor) -> Tensor:
    """(d,) equal weights that give values near 1, as with tiles and bumps; zeros if none do.

    Unlike a fit, they serve unvisited states too.
    """
    equal = 1 / sizes
    share = (moments.phi @ equal / (equal @ (moments.phi_phi @ equal))).nan_to_num(0, 0, 0)
    return equal * share * (share * (moments.phi @ equal) > 0.8 * moments.count)


def gaussian_cost(residual: Tensor, covariance: Tensor) -> Tensor:
    """½rᵀC⁻¹r + ½ ln det C. Its gradient reuses C⁻¹, at a third of the cost of autograd's."""
    root, failed = torch.linalg.cholesky_ex(covariance.detach() + _jitter(covariance.detach()))
    if failed:  # at scales so far apart that rounding shows; a line search then retreats
        return covariance.trace() * math.inf
    with torch.no_grad():
        inverse = torch.cholesky_inverse(root)
        solved = inverse @ residual
        value = residual @ solved / 2 + root.diagonal().log().sum()
    tangent = solved @ residual + ((inverse - solved.outer(solved)) * covariance).sum() / 2
    return value + (tangent - tangent.detach())


def cholesky(matrix: Tensor, jitter: float = 1e-13) -> Tensor:
    """The factor of a positive definite matrix, which rounding may have made slightly singular."""
    return torch.linalg.cholesky(matrix + _jitter(matrix, jitter))


def _jitter(matrix: Tensor, share: float = 1e-13) -> Tensor:
    return (share * len(matrix) * matrix.diagonal()).diag()
