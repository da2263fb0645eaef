"""The fit for very many sparse features. No dense d × d matrix is formed.

The plug-in loss keeps only the diagonal of its covariance and sets one scale, for K = αI. λ comes
from LSTD on the priors' values, and the equations are solved iteratively, on the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..bellman.design import Design, Piece, Sums
from ..features.rows import Rows, SparseRows
from ..models.prior import GaussianPrior
from .equations import STEADY, stack_means
from .evidence import SCALE_SPREAD
from .fit import NOISE_SHARE, Fit, Listener
from .minimise import minimise

PROBES = 8


def sparse_fit(
    design: Design, priors: Sequence[GaussianPrior], *, on_step: Listener | None = None
) -> Fit:
    """Fit the weights as `fit` does, without kernels, simple hypotheses or long targets."""
    equations = _SparseEquations(design)
    means, count = stack_means(priors, equations.vector), equations.count
    pilot = equations.solve(equations.vector, STEADY * equations.row_size)
    squares = design.sum(lambda piece: {"": (piece.returns - piece.change(pilot)).square().sum()})
    spare = (count - (equations.diagonal > 0).sum()).clamp(min=0)
    noise = (squares[""] + equations.energy / count + 1e-100) / (spare + 1)

    seen = equations.diagonal > 0
    probes = torch.randn(PROBES, len(seen), generator=torch.Generator().manual_seed(0)).to(pilot)
    reach = torch.stack([equations.times(probe) for probe in probes]).square().mean(0)[seen]
    level = noise * equations.diagonal[seen]
    weights, centre = _centre(equations, means)
    residual = equations.vector - equations.times(centre)
    unit = equations.energy / count / equations.row_size + 1e-100

    def loss(log_scale: Tensor) -> Tensor:
        variances = level + unit * log_scale.exp() * reach
        total = (residual[seen].square() / variances + variances.log()).sum()
        return (total + (log_scale / SCALE_SPREAD).square().sum()) / 2

    start, lam = pilot.new_zeros(1), weights.sum().clamp(max=1)
    report = None if on_step is None else lambda _, value: on_step(lam, value)
    found = minimise(loss, start, start - 30, start + 30, tolerance=0.05, on_step=report)
    variance = unit * found.point[0].exp()
    ridge = float(NOISE_SHARE * noise / variance) + STEADY * equations.row_size
    mean = centre + equations.solve(residual, ridge)
    variances = 1 / (1 / variance + equations.diagonal / noise)
    return Fit(mean, variances, weights / weights.sum().clamp(min=1))


def _centre(equations: "_SparseEquations", means: Tensor) -> tuple[Tensor, Tensor]:
    """Each prior's λ, and Θλ plus an offset: LSTD with the priors' values as the features."""
    shares = equations.diagonal / equations.diagonal.sum()
    basis = torch.cat([torch.ones_like(shares)[:, None], means - shares @ means], 1)
    norms = (shares @ basis.square()).sqrt()
    norms[1:] += 1e-3 * (shares @ means).abs() + 1e-150  # a flat prior's rounding is no feature
    basis = basis / norms
    slopes = basis.T @ torch.stack([equations.times(part) for part in basis.T], 1)
    wanted = equations.vector @ basis
    scaled = (torch.linalg.pinv(slopes, rtol=1e-10) @ wanted)[1:].clamp(min=0)
    offset = ((wanted[0] - slopes[0, 1:] @ scaled) / slopes[0, 0]).nan_to_num(0, 0, 0)
    return scaled / norms[1:], basis @ torch.cat([offset[None], scaled])


class _SparseEquations:
    """A = Σ φψᵀ, held as each process's own sparse part, and b = Σ φr."""

    def __init__(self, design: Design) -> None:
        from scipy import sparse  # slow to import, and needed only here

        size = design.features.size
        self._matrix, self._total = sparse.csr_array((size, size)), design.total

        def compressed(rows: Rows) -> Any:
            assert isinstance(rows, SparseRows)
            pointers = torch.arange(len(rows) + 1) * rows.entries
            parts = (rows.filled.reshape(-1), rows.indices.reshape(-1), pointers)
            return sparse.csr_array(tuple(part.cpu().numpy() for part in parts), (len(rows), size))

        for piece in design.pieces():
            rows, ends = compressed(piece.rows), compressed(piece.ends.scaled(piece.discounts))
            self._matrix = self._matrix + rows.T.tocsr() @ (rows - ends)
        sums = design.sum(_vectors)
        self.vector, self.diagonal, self.energy = sums["vector"], sums["diagonal"], sums["energy"]
        self.count = float(sums["count"])
        self.row_size = float(self.diagonal.sum()) / self.count
        self._pivots = self._total(torch.from_numpy(self._matrix.diagonal()).to(self.vector))

    def times(self, weights: Tensor) -> Tensor:
        """Aθ."""
        product = torch.from_numpy(self._matrix @ weights.cpu().numpy())
        return self._total(product).to(weights)

    def solve(self, vector: Tensor, ridge: float) -> Tensor:
        """Solve Aθ + ridge · (θ - its mean) = vector; a feature never seen gets the mean."""
        from scipy.sparse.linalg import LinearOperator, lgmres

        seen = (self.diagonal > 0).cpu()
        scale = (self._pivots.cpu()[seen].abs() + ridge).rsqrt()

        def spread(scaled: Any) -> Tensor:
            part = scale * torch.from_numpy(scaled)
            return part.mean().repeat(len(seen)).masked_scatter_(seen, part)

        def apply(scaled: Any) -> Any:
            weights = spread(scaled)
            return (
                scale * (self.times(weights) + ridge * (weights - weights.mean()))[seen]
            ).numpy()

        operator = LinearOperator((len(scale), len(scale)), apply, dtype=float)
        solution = lgmres(operator, (scale * vector.cpu()[seen]).numpy(), rtol=1e-6, maxiter=25)[0]
        return spread(solution).to(vector)


def _vectors(piece: Piece) -> Sums:
    ones = torch.ones_like(piece.returns)
    return {
        "vector": piece.rows.transposed_times(piece.returns),
        "diagonal": piece.rows.squared().transposed_times(ones),
        "energy": piece.returns @ piece.returns,
        "count": ones.sum(),
    }
