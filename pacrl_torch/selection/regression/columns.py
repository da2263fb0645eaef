"""Principal axes of columns, and groups of rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...features.scaling import standardiser


def thinned(rows: Tensor, most: int) -> Tensor:
    """At most `most` of the rows, evenly spaced."""
    return rows[:: -(-len(rows) // most)]


def mean_squares(columns: Tensor) -> Tensor:
    """Each column's mean square, without a copy of the matrix."""
    return torch.linalg.vector_norm(columns, dim=0).square_() / len(columns)


def principal_components(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues, rising, and eigenvectors of a Gram matrix.

    LAPACK can fail on many equal eigenvalues, so they are first parted at the level of rounding.
    """
    steps = torch.linspace(0, 1e-14, len(gram), dtype=gram.dtype, device=gram.device)
    return torch.linalg.eigh(gram + torch.diag(steps * gram.diagonal().max()))


def leading_axes(rows: Tensor, most: int) -> Tensor:
    """(d, m) at most `most` principal axes of centred rows, in time linear in d.

    They come widest first, scaled so that the widest has variance 1. Empty ones are left out.
    """
    generator = torch.Generator().manual_seed(0)
    size = min(most + 8, *rows.shape)
    basis = torch.randn(rows.shape[1], size, generator=generator, dtype=torch.float64).to(rows)
    for _ in range(2):  # subspace iteration
        basis = torch.linalg.qr(rows.T @ torch.linalg.qr(rows @ basis).Q).Q
    points = (rows @ basis).double()
    variances, turn = (part.flip(-1) for part in principal_components(points.T @ points))
    count = int((variances > 1e-9 * variances[0]).sum().clamp(1, most))
    widest = float(variances[0] / len(rows)) or 1.0
    return basis @ turn[:, :count].to(rows) / widest**0.5


def principal_axes(observations: Tensor, most: int) -> Callable[[Tensor], Tensor]:
    """The map that standardises, and then keeps at most `most` of the `leading_axes`."""
    standardise = standardiser(observations)
    if observations.shape[1] <= most:
        return standardise
    axes = leading_axes(standardise(thinned(observations, 2048)), most)
    return lambda other: standardise(other) @ axes


def rows_by_code(codes: Tensor) -> dict[int, Tensor]:
    """The rows that hold each distinct code, in their original order."""
    ordered, order = codes.sort(stable=True)
    distinct, counts = ordered.unique_consecutive(return_counts=True)
    return dict(zip(distinct.tolist(), order.split(counts.tolist()), strict=True))


def totals(targets: Tensor, codes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The (size, k) sums of the rows that hold each code, and the (size,) counts of those rows."""
    sums = targets.new_zeros(size, targets.shape[1])
    sums.scatter_add_(0, codes[:, None].expand_as(targets), targets)
    return sums, codes.bincount(minlength=size).to(targets.dtype)
