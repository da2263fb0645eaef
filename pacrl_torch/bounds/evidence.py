"""The plug-in loss at its best posterior, and the descent over what remains: λ and the scales.

The sample gives equations b = Aθ + noise with covariance S, and the prior is θ ~ N(Θλ, K), where
K = Σ α_k K_k. The least value over μ of ½E_μ[gᵀS⁻¹g] + KL(μ ‖ N(Θλ, K)), for g = b - Aθ, is
½rᵀC⁻¹r + ½ln|C| - ½ln|S| with r = b - AΘλ and C = S + AKAᵀ.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .minimise import minimise

T = dict(spread=4.0, centre=-2.0, occam=3.0, tol=0.02, over=1.0)
LARGEST_WEIGHT = 100.0  # λ may pass 1 while fitting, for a prior that is too small by a factor


@dataclass(frozen=True)
class Noise:
    """The covariance S, up to a factor whose logarithm is known to ``precision``."""

    covariance: Tensor
    precision: float


class Evidence:
    """The profiled loss of one set of equations.

    A point is (λ for each prior, ln α for each kernel, ln of the noise's factor).

    Args:
        matrix, vector: A (p, d) and b (p,).
        means: Θ (d, priors).
        kernels: K_k (kernels, d, d).
        levels: (kernels,) the tr(A α_k K_k Aᵀ) that would explain all that is unexplained. The
            scales get a wide log-normal prior a little below, which keeps the unused ones finite.
    """

    def __init__(
        self, matrix: Tensor, vector: Tensor, means: Tensor, kernels: Tensor, levels: Tensor
    ) -> None:
        self.matrix, self.vector, self.means, self.kernels = matrix, vector, means, kernels
        self.predictions = matrix @ means
        self.images = matrix @ kernels @ matrix.T
        # A kernel that the equations cannot see must not be scaled up without limit.
        unseen = 1e-9 * kernels.diagonal(dim1=1, dim2=2) @ matrix.square().sum(0)
        sizes = self.images.diagonal(dim1=1, dim2=2).sum(1) + unseen
        self.units = torch.where(sizes > 0, levels / sizes, 0)
        self.priors = means.shape[1]
        self._curvature = matrix.new_empty(0)

    def start(self, weights: Tensor) -> Tensor:
        """The point with these λ, and all scales at their priors' centres."""
        return torch.cat([weights, weights.new_zeros(len(self.kernels) + 1)])

    def __call__(self, point: Tensor, noise: Noise) -> Tensor:
        """The loss, with its gradient in closed form."""
        at = point.detach()
        scales, root, residual = self._factor(at, noise)
        inverse = torch.cholesky_inverse(root)
        solved = inverse @ residual
        pulls = scales[:, None] * torch.cat(
            [self.images @ solved, (noise.covariance @ solved)[None]]
        )
        traces = torch.cat(
            [self.images.flatten(1) @ inverse.flatten(), (noise.covariance * inverse).sum()[None]]
        )
        slope = torch.cat([-solved @ self.predictions, (scales * traces - pulls @ solved) / 2])
        # The average of the observed and the expected information (Gilmour et al., 1995).
        information = torch.block_diag(
            self.predictions.T @ inverse @ self.predictions, pulls @ inverse @ pulls.T / 2
        )
        stiffness = self._stiffness(at, noise)
        offsets = point - torch.cat([at.new_ones(self.priors), torch.zeros_like(scales)])
        self._curvature = information + torch.diag(stiffness + 1e-6)
        value = residual @ solved / 2 + root.diagonal().log().sum() + slope @ (point - at)
        return value + stiffness @ offsets.square() / 2

    def descend(
        self, start: Tensor, noise: Noise, on_step: Callable[[Tensor, Tensor], None] | None = None
    ) -> Tensor:
        """The point that descent from ``start`` reaches."""
        lower, upper = torch.full_like(start, -30), torch.full_like(start, 30)
        lower[: self.priors], upper[: self.priors] = 0, LARGEST_WEIGHT
        return minimise(
            lambda point: self(point, noise),
            start,
            lower,
            upper,
            steps=25,
            tolerance=T["tol"],
            radius=3.0,
            curvature=lambda: self._curvature,
            on_step=on_step,
        ).point

    def covariance(self, point: Tensor) -> Tensor:
        """(d, d) the prior's K."""
        return torch.tensordot(self._scales(point)[:-1], self.kernels, 1)

    def posterior(self, point: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
        """The best posterior's mean and variances, and how many equations it has fitted."""
        scales, root, residual = self._factor(point, noise)
        prior = self.covariance(point)
        gain = torch.linalg.solve_triangular(root, self.matrix @ prior, upper=False)
        whitened = torch.linalg.solve_triangular(root, residual[:, None], upper=False)[:, 0]
        mean = self.means @ point[: self.priors] + whitened @ gain
        variances = (prior.diagonal() - gain.square().sum(0)).clamp(min=1e-12 * prior.diagonal())
        left = scales[-1] * (torch.cholesky_inverse(root) * noise.covariance).sum()
        return mean, variances, len(root) - left

    def support(self, point: Tensor, noise: Noise, candidates: Tensor) -> Tensor:
        """Probabilities that each of the (d, j) ``candidates`` is exact, and last that none is."""
        root = _cholesky(self._scales(point)[-1] * noise.covariance)
        residuals = self.vector[:, None] - self.matrix @ candidates
        misfits = torch.linalg.solve_triangular(root, residuals, upper=False).square().sum(0) / 2
        _, fitted_root, residual = self._factor(point, noise)
        misfit = residual @ torch.cholesky_solve(residual[:, None], fitted_root)[:, 0] / 2
        volume = (fitted_root.diagonal() / root.diagonal()).log().sum()
        # The fitted point has had its pick of λ and the scales, which costs it some nats.
        return (-torch.cat([misfits, (misfit + volume + T["occam"])[None]])).softmax(0)

    def _scales(self, point: Tensor) -> Tensor:
        return point[self.priors :].exp() * torch.cat(
            [self.units * torch.e ** T["centre"], point.new_ones(1)]
        )

    def _factor(self, point: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
        scales = self._scales(point)
        total = torch.tensordot(scales[:-1], self.images, 1) + scales[-1] * noise.covariance
        return scales, _cholesky(total), self.vector - self.predictions @ point[: self.priors]

    def _stiffness(self, point: Tensor, noise: Noise) -> Tensor:
        """The precision of each coordinate's own prior. λ is free up to 1."""
        beyond = T["over"] * (point[: self.priors] > 1).double()
        scales = point.new_full((len(self.kernels),), T["spread"] ** -2)
        return torch.cat([beyond, scales, point.new_full((1,), noise.precision)])


def _cholesky(matrix: Tensor) -> Tensor:
    jitter = 1e-14 * matrix.diagonal().sum()
    return torch.linalg.cholesky_ex(matrix + torch.diag(jitter.expand(len(matrix))))[0]
