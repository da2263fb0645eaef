"""What every Gaussian over value weights can compute from its mean and scale."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.checks import as_numbers
from ..features.rows import DenseRows, Rows, SparseRows


class Gaussian(nn.Module):
    """N(w, Σ) over d weights.

    A subclass supplies ``mean``, ``scale`` and ``log_volume``. The scale is a (d,) vector of
    standard deviations when Σ is diagonal, so that no d×d matrix is ever formed, and otherwise a
    (d, d) matrix L with Σ = LLᵀ.
    """

    @property
    def mean(self) -> Tensor:
        """w, of shape (d,)."""
        raise NotImplementedError

    def scale(self) -> Tensor:
        """(d,) standard deviations, or a (d, d) square root of Σ."""
        raise NotImplementedError

    def log_volume(self) -> Tensor:
        """½ ln det Σ."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """The number of weights, d."""
        return len(self.mean)

    def variance(self) -> Tensor:
        """The diagonal of Σ, of shape (d,)."""
        scale = self.scale()
        return scale.square() if scale.ndim == 1 else scale.square().sum(1)

    def covariance(self) -> Tensor:
        """Σ as a dense (d, d) matrix."""
        scale = self.scale()
        return torch.diag(scale.square()) if scale.ndim == 1 else scale @ scale.T

    def trace(self, matrix: Tensor) -> Tensor:
        """tr(Σ·M) for a (d, d) matrix M."""
        scale = self.scale()
        if scale.ndim == 1:
            return scale.square() @ matrix.diagonal()
        return (matrix @ scale * scale).sum()

    def row_variance(self, rows: Rows | Tensor) -> Tensor:
        """φᵀΣφ, the variance of the value, for each of n feature rows φ."""
        scale = self.scale()
        if isinstance(rows, Tensor):
            rows = DenseRows(rows)
        if scale.ndim == 1:
            return rows.squared() @ scale.square()
        if isinstance(rows, SparseRows):
            return rows.quadratic(scale @ scale.T).clamp_min(0)
        return (rows @ scale).square().sum(1)

    def sample(self, count: int, *, seed: int = 0) -> Tensor:
        """Draw (count, d) weights, differentiably, from a generator of their own."""
        mean, generator = self.mean, torch.Generator().manual_seed(seed)
        noise = torch.randn(len(mean), count, generator=generator, dtype=mean.dtype)
        return mean + scaled(self.scale(), noise.to(mean.device)).T


class Snapshot(Gaussian):
    """A Gaussian's present mean and scale, computed once, in float64. Gradients pass through."""

    def __init__(self, source: Gaussian, device: torch.device) -> None:
        super().__init__()
        self._mean, self._scale, self._log_volume = (
            part.to(device, torch.float64)
            for part in (source.mean, source.scale(), source.log_volume())
        )

    @property
    def mean(self) -> Tensor:
        return self._mean

    def scale(self) -> Tensor:
        return self._scale

    def log_volume(self) -> Tensor:
        return self._log_volume


class PrecisionForm(NamedTuple):
    """N(mean, precision⁻¹), with a (d,) diagonal or (d, d) precision."""

    mean: Tensor
    precision: Tensor

    def divergence(self, other: Gaussian) -> Tensor:
        """KL(other ‖ this Gaussian)."""
        gap = other.mean - self.mean
        if self.precision.ndim == 1:
            spread = torch.addcmul(other.variance(), gap, gap) @ self.precision
            sharpness = self.precision.log().sum() / 2
        else:
            sharpness = cholesky(self.precision, 1e-15).diagonal().log().sum()
            spread = other.trace(self.precision) + gap @ self.precision @ gap
        return (spread - len(gap)) / 2 - sharpness - other.log_volume()


def scaled(scale: Tensor, columns: Tensor) -> Tensor:
    """L·columns for a scale L of either form, and (d,) or (d, k) columns."""
    if scale.ndim == 2:
        return scale @ columns
    return scale * columns if columns.ndim == 1 else scale[:, None] * columns


def cholesky(matrix: Tensor, jitter: float = 1e-13) -> Tensor:
    """The factor of a positive definite matrix, which rounding may have made slightly singular."""
    return torch.linalg.cholesky(matrix + (jitter * len(matrix) * matrix.diagonal()).diag())


def finite_copy(name: str, values: Any) -> Tensor:
    """A detached float64 copy of an array that holds only finite numbers."""
    return as_numbers(values, name).to(torch.float64, copy=True)


def weight_vector(name: str, values: Any, size: int | None = None) -> Tensor:
    """A checked (d,) vector of weights."""
    vector = finite_copy(name, values)
    if vector.ndim != 1 or len(vector) == 0 or size not in (None, len(vector)):
        raise ValueError(
            f"{name} has shape {tuple(vector.shape)}; pass one weight for each feature, "
            f"of shape ({'d' if size is None else size},)."
        )
    return vector


def standard_deviations(name: str, values: Any, size: int) -> Tensor:
    """A checked positive scalar, or a (d,) vector of them."""
    std = finite_copy(name, values)
    if std.shape not in ((), (size,)):
        raise ValueError(f"{name} has shape {tuple(std.shape)}; pass a number or shape ({size},).")
    if not (std > 0).all():
        raise ValueError(f"{name} must be positive, but its least entry is {float(std.min()):g}.")
    return std
