"""The plug-in loss at its best posterior, and the descent over what remains: λ and the scales.

The sample gives equations b = Aθ + noise with covariance S, and the prior is θ ~ N(Θλ, K), where
K = Σ α_k K_k. The least value over μ of ½E_μ[gᵀS⁻¹g] + KL(μ ‖ N(Θλ, K)), for g = b - Aθ, is
½rᵀC⁻¹r + ½ln|C| - ½ln|S| with r = b - AΘλ and C = S + AKAᵀ.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .minimise import minimise

SCALE_SPREAD = 4.0  # the standard deviation of the prior on each ln α
LARGEST_WEIGHT = 100.0  # λ may pass 1 while fitting, for a prior that is too small by a factor


class Evidence:
    """The profiled loss of one set of equations.

    A point is (λ for each prior, ln α for each kernel, the logarithm of a factor on S).

    Args:
        matrix, vector: A (p, d) and b (p,).
        noise: S (p, p).
        kernels: the K_k, each (d, d).
        levels: the tr(A α_k K_k Aᵀ) that would explain all that is unexplained. Each scale gets a
            wide log-normal prior a little below that, which keeps the unused ones finite.
        means: Θ (d, priors).
        precision: of the prior on the logarithm of S's factor.
    """

    def __init__(
        self,
        matrix: Tensor,
        vector: Tensor,
        noise: Tensor,
        kernels: Sequence[Tensor],
        levels: Tensor,
        *,
        means: Tensor | None = None,
        precision: float = 1e6,
    ) -> None:
        self.vector, self.kernels, self.precision = vector, kernels, precision
        self.predictions = matrix[:, :0] if means is None else matrix @ means
        self.priors = self.predictions.shape[1]
        self.images = torch.stack([*(matrix @ kernel @ matrix.T for kernel in kernels), noise])
        # A kernel that the equations cannot see must not be scaled up without limit.
        unseen = torch.stack([kernel.diagonal() for kernel in kernels]) @ matrix.square().sum(0)
        sizes = self.images[:-1].diagonal(dim1=1, dim2=2).sum(1) + 1e-9 * unseen
        units = torch.where(sizes > 0, math.exp(-2) * levels / sizes, 0)
        self.units = torch.cat([units, units.new_ones(1)])
        self._curvature = matrix.new_empty(0)

    def __call__(self, point: Tensor) -> Tensor:
        """The loss, up to a constant, with its gradient in closed form."""
        at = point.detach()
        scales, root = self.scales(at), _cholesky(self.covariance(at))
        residual = self.vector - self.predictions @ at[: self.priors]
        # cholesky_inverse would wait for an accelerator, to check for errors.
        half = torch.linalg.solve_triangular(root, torch.ones_like(residual).diag(), upper=False)
        inverse = half.T @ half
        solved = inverse @ residual
        pulls = scales[:, None] * (self.images @ solved)
        traces = scales * (self.images.flatten(1) @ inverse.flatten())
        slope = torch.cat([-solved @ self.predictions, (traces - pulls @ solved) / 2])
        # The mean of the observed and the expected information needs no product of two matrices.
        information = torch.block_diag(
            self.predictions.T @ inverse @ self.predictions, pulls @ inverse @ pulls.T / 2
        )
        stiffness, rest = torch.full_like(at, SCALE_SPREAD**-2), torch.zeros_like(at)
        stiffness[: self.priors], rest[: self.priors] = at[: self.priors] > 1, 1  # λ ≤ 1 is free
        stiffness[-1:].fill_(self.precision)
        self._curvature = information + torch.diag(stiffness + 1e-6)
        value = residual @ solved / 2 + root.diagonal().log().sum() + slope @ (point - at)
        return value + stiffness @ (point - rest).square() / 2

    def descend(
        self, *, start: float = 0.0, on_step: Callable[[Tensor, Tensor], None] | None = None
    ) -> Tensor:
        """The point that descent reaches from λ = ½ in all, and each ln α at ``start``."""
        first = self.vector.new_full((self.priors + len(self.units),), start)
        lower, upper = torch.full_like(first, -30), torch.full_like(first, 30)
        first[: self.priors], first[-1] = 0.5 / max(self.priors, 1), 0
        lower[: self.priors], upper[: self.priors] = 0, LARGEST_WEIGHT
        return minimise(
            self,
            first,
            lower,
            upper,
            steps=20,
            tolerance=0.05,
            radius=3.0,
            curvature=lambda: self._curvature,
            on_step=on_step,
        ).point

    def scales(self, point: Tensor) -> Tensor:
        """Each α_k, and last the factor on S."""
        return point[self.priors :].exp() * self.units

    def covariance(self, point: Tensor) -> Tensor:
        """(p, p) C."""
        return torch.tensordot(self.scales(point), self.images, 1)

    def kernel(self, point: Tensor, *, first: int = 0) -> Tensor:
        """(d, d) Σ α_k K_k over the kernels from ``first`` on."""
        parts = zip(self.scales(point)[first:-1], self.kernels[first:], strict=True)
        return torch.as_tensor(sum(scale * kernel for scale, kernel in parts))

    def gain(self, point: Tensor, noise: Tensor | None = None) -> Tensor:
        """The nats by which the kernels explain b better than ``noise`` (by default S) alone."""
        noise = self.images[-1] if noise is None else noise
        signal = torch.tensordot(self.scales(point)[:-1], self.images[:-1], 1)
        return log_density(self.vector, noise + signal) - log_density(self.vector, noise)


def log_density(vector: Tensor, covariance: Tensor) -> Tensor:
    """ln N(vector; 0, covariance), up to a constant."""
    root = _cholesky(covariance)
    whitened = torch.linalg.solve_triangular(root, vector[:, None], upper=False)
    return -whitened.square().sum() / 2 - root.diagonal().log().sum()


def _cholesky(matrix: Tensor) -> Tensor:
    jitter = 1e-14 * matrix.diagonal().sum() + 1e-300
    return torch.linalg.cholesky_ex(matrix + torch.diag(jitter.expand(len(matrix))))[0]
