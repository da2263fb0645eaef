"""The posterior whose mean and covariance are both free."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from .base import PrecisionForm, scaled, weight_vector
from .prior import GaussianPrior, Posterior


class GaussianPosterior(Posterior):
    """N(w, Σ) with a free mean and a diagonal or full covariance. It starts at the prior.

    The parameters are measured in the prior's standard deviations, so one learning rate suits
    rewards of any size: w = θ0 + L·shift, where K = LLᵀ.

    Args:
        prior: N(θ0, K).
        covariance: ``"diagonal"`` has 2d parameters and ``"full"`` d + d(d + 1)/2. Under a
            correlated prior the diagonal form starts at its least KL, which is above zero.
        mean: where the mean starts, if not at θ0.

    >>> posterior = GaussianPosterior(GaussianPrior([0.0, 0.0], std=1.0), mean=[3.0, 4.0])
    >>> posterior.kl().item()
    12.5
    >>> posterior.kl().backward()
    """

    def __init__(
        self,
        prior: GaussianPrior,
        *,
        covariance: Literal["diagonal", "full"] = "diagonal",
        mean: Any = None,
    ) -> None:
        super().__init__(prior)
        if covariance not in ("diagonal", "full"):
            raise ValueError(f'covariance must be "diagonal" or "full", not {covariance!r}.')
        size, centre = prior.size, prior.mean
        self.shift = nn.Parameter(centre.new_zeros(size))
        if mean is not None:
            self.shift.data = prior.whiten(weight_vector("mean", mean, size).to(centre) - centre)
        self.log_scale = nn.Parameter(centre.new_zeros(size))
        self.correlation = (
            nn.Parameter(centre.new_zeros(size * (size - 1) // 2)) if covariance == "full" else None
        )

    @property
    def mean(self) -> Tensor:
        return self.prior.mean + scaled(self.prior.scale(), self.shift)

    @property
    def size(self) -> int:
        return len(self.shift)

    def scale(self) -> Tensor:
        stretch = self.log_scale.exp()
        if self.correlation is None:
            return stretch * self.prior.precision_diagonal.rsqrt()
        size = len(stretch)
        below = torch.tril_indices(size, size, -1, device=stretch.device)
        unit = torch.diag(torch.ones_like(stretch)).index_put(tuple(below), self.correlation)
        # Shrinking a direction shrinks its correlations with it, which keeps descent well scaled.
        return scaled(self.prior.scale(), unit * stretch)

    def log_volume(self) -> Tensor:
        if self.correlation is None:
            return (self.log_scale - self.prior.precision_diagonal.log() / 2).sum()
        return self.log_scale.sum() + self.prior.log_volume()

    @torch.no_grad()
    def start_at(self, target: PrecisionForm) -> bool:
        mean, precision = target.mean.to(self.shift), target.precision.to(self.shift)
        values = {"shift": self.prior.whiten(mean - self.prior.mean)}
        if self.correlation is None:
            diagonal = precision if precision.ndim == 1 else precision.diagonal()
            values["log_scale"] = (self.prior.precision_diagonal / diagonal).log() / 2
        else:
            # The Cholesky factor of the reversed precision inverts to that of the covariance.
            dense = precision.diag() if precision.ndim == 1 else precision
            upper = torch.linalg.cholesky(dense.flip(0, 1)).flip(0, 1)
            identity = torch.ones_like(mean).diag()
            root = self.prior.whiten(torch.linalg.solve_triangular(upper.T, identity, upper=False))
            below = tuple(torch.tril_indices(len(mean), len(mean), -1, device=mean.device))
            values["log_scale"] = root.diagonal().log()
            values["correlation"] = (root / root.diagonal())[below]
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                parameter.copy_(values[name])
        return all(parameter.requires_grad for parameter in self.parameters())

    def extra_repr(self) -> str:
        return f"covariance={'diagonal' if self.correlation is None else 'full'}"
