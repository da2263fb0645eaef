"""The Gaussian prior, and the KL divergence from it."""

import copy
from typing import Any

import torch
from torch import Tensor

from .base import (
    Gaussian,
    finite_copy,
    scaled,
    standard_deviations,
    weight_vector,
)


class GaussianPrior(Gaussian):
    """N(θ0, K) over linear value weights, fixed before the data are seen.

    Args:
        mean: θ0, of shape (d,); usually the weights of a related task.
        std: σ0, a number or shape (d,), for a diagonal K.
        covariance: K, a positive definite (d, d) matrix, in place of ``std``.
        features: the feature map that the weights belong to, if it should travel with them. It is
            no submodule: ``parameters``, ``state_dict`` and ``to`` leave it alone.

    >>> GaussianPrior([1.0, 2.0], std=0.5).variance().tolist()
    [0.25, 0.25]
    """

    features: Any
    centre: Tensor
    root: Tensor
    precision_diagonal: Tensor

    def __init__(
        self, mean: Any, *, std: Any = None, covariance: Any = None, features: Any = None
    ) -> None:
        super().__init__()
        if (std is None) == (covariance is None):
            raise ValueError("Give the prior's spread as exactly one of std= and covariance=.")
        centre = weight_vector("mean", mean)
        size = len(centre)
        if getattr(features, "size", size) != size:
            raise ValueError(
                f"mean has {size} weights but there are {features.size} features; pass the "
                "features that the weights were fitted on."
            )
        if covariance is None:
            root = standard_deviations("std", std, size).expand(size).clone()
            precision_diagonal = root**-2
        else:
            root = _cholesky(covariance, size)
            precision_diagonal = torch.cholesky_inverse(root).diagonal().clone()
        self.register_buffer("centre", centre)
        self.register_buffer("root", root.to(centre.device))
        self.register_buffer("precision_diagonal", precision_diagonal.to(centre.device))
        object.__setattr__(self, "features", features)

    @property
    def mean(self) -> Tensor:
        return self.centre

    @property
    def is_diagonal(self) -> bool:
        """Whether the prior was given by ``std``."""
        return self.root.ndim == 1

    def scale(self) -> Tensor:
        return self.root

    def require_size(self, features: int) -> None:
        """Refuse a number of features that is not this prior's."""
        if self.size != features:
            raise ValueError(
                f"The prior has {self.size} weights but there are {features} features. Pass the "
                "features that the prior was built for."
            )

    def log_volume(self) -> Tensor:
        return (self.root if self.is_diagonal else self.root.diagonal()).log().sum()

    def whiten(self, columns: Tensor) -> Tensor:
        """L⁻¹·columns, where K = LLᵀ, for (d,) or (d, k) columns."""
        if self.is_diagonal:
            return scaled(1 / self.root, columns)
        matrix = columns.reshape(self.size, -1)
        return torch.linalg.solve_triangular(self.root, matrix, upper=False).reshape(columns.shape)

    def divergence(self, other: Gaussian) -> Tensor:
        """KL(other ‖ this prior)."""
        mean, scale = other.mean.to(self.mean), other.scale().to(self.mean)
        if len(mean) != self.size:
            raise ValueError(
                f"The posterior has {len(mean)} weights and the prior {self.size}; build the "
                "posterior from this prior."
            )
        if scale.ndim == 1:
            spread = scale.square() @ self.precision_diagonal
        else:
            spread = self.whiten(scale).square().sum()
        distance = self.whiten(mean - self.mean).square().sum()
        volumes = self.log_volume() - other.log_volume()
        return ((spread - self.size + distance) / 2 + volumes).clamp_min(0)

    def extra_repr(self) -> str:
        return f"size={self.size}, covariance={'diagonal' if self.is_diagonal else 'full'}"


class Posterior(Gaussian):
    """A trainable Gaussian that knows its prior. Every loss accepts every subclass."""

    def __init__(self, prior: GaussianPrior) -> None:
        super().__init__()
        self.prior = copy_prior(prior)

    def kl(self) -> Tensor:
        """KL(posterior ‖ prior), in nats."""
        return self.prior.divergence(self)


def copy_prior(prior: GaussianPrior) -> GaussianPrior:
    """A copy to hold as a submodule, so that ``to`` and ``load_state_dict`` spare the original."""
    if not isinstance(prior, GaussianPrior):
        raise ValueError(
            f"prior is a {type(prior).__name__}; wrap weights as GaussianPrior(mean, std=...)."
        )
    return copy.deepcopy(prior, {id(prior.features): prior.features})


def _cholesky(covariance: Any, size: int) -> Tensor:
    matrix = finite_copy("covariance", covariance)
    if matrix.shape != (size, size):
        raise ValueError(
            f"covariance has shape {tuple(matrix.shape)}; a mean of {size} weights needs "
            f"({size}, {size}). For a diagonal, pass std= instead."
        )
    if (matrix - matrix.T).abs().max() > 1e-5 * matrix.abs().max():
        raise ValueError("covariance is not symmetric; pass K itself, not a factor of it.")
    root, failed = torch.linalg.cholesky_ex((matrix + matrix.T) / 2)
    if failed:
        raise ValueError(
            "covariance is not positive definite; add a small multiple of the identity."
        )
    return root.contiguous()
