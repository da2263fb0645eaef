"""The feature matrix Φ of a batch, dense or sparse, behind one set of operations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class DenseRows:
    """An (n, d) float64 matrix. Gradients pass through it."""

    matrix: Tensor

    @property
    def size(self) -> int:
        """The number of features d."""
        return self.matrix.shape[1]

    @property
    def entries(self) -> int:
        """The numbers stored for each row."""
        return self.size

    @property
    def disjoint(self) -> bool:
        """Whether each row has at most one feature that is not 0."""
        return bool(self.matrix.count_nonzero(1).max() <= 1)

    def __len__(self) -> int:
        return len(self.matrix)

    def __getitem__(self, index: Any) -> "DenseRows":
        return DenseRows(self.matrix[index])

    def __matmul__(self, weights: Tensor) -> Tensor:
        """Φw, for weights of shape (d,) or (d, j)."""
        return self.matrix @ weights

    def dense(self) -> Tensor:
        """Φ as an (n, d) tensor."""
        return self.matrix

    def scaled(self, factors: Tensor) -> "DenseRows":
        """Each row times its factor."""
        return DenseRows(self.matrix * factors[:, None])

    def squared(self) -> "DenseRows":
        """Each entry squared."""
        return DenseRows(self.matrix.square())

    def largest(self) -> Tensor:
        """(d,) the largest size of each feature."""
        return self.matrix.amax(0).maximum(-self.matrix.amin(0))

    def in_units(self, scales: Tensor) -> "DenseRows":
        """Each feature divided by its scale."""
        return DenseRows(self.matrix / scales)

    def transposed_times(self, values: Tensor) -> Tensor:
        """Φᵀv, for values of shape (n,) or (n, j)."""
        return self.matrix.T @ values

    def cross(self, other: "Rows", weights: Tensor | None = None) -> Tensor:
        """Σ_i weight_i φ_i ψ_iᵀ, where ``other`` holds the ψ_i."""
        return (self if weights is None else self.scaled(weights)).matrix.T @ other.dense()

    def quadratic(self, matrix: Tensor) -> Tensor:
        """(n,) φ_iᵀMφ_i."""
        return ((self.matrix @ matrix) * self.matrix).sum(1)


@dataclass(frozen=True)
class SparseRows:
    """Rows with k entries each, at distinct columns ``indices`` (n, k).

    ``values`` is (n, k), or None where all entries are 1. The methods are those of `DenseRows`.
    """

    indices: Tensor
    values: Tensor | None
    size: int

    @property
    def entries(self) -> int:
        return self.indices.shape[1]

    @property
    def disjoint(self) -> bool:
        return DenseRows(self.filled).disjoint

    @property
    def filled(self) -> Tensor:
        """(n, k) the entries."""
        if self.values is not None:
            return self.values
        return self.indices.new_ones((), dtype=torch.float64).expand(self.indices.shape)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> "SparseRows":
        values = None if self.values is None else self.values[index]
        return SparseRows(torch.stack([part[index] for part in self._columns]).T, values, self.size)

    def __matmul__(self, weights: Tensor) -> Tensor:
        total = weights.new_zeros(len(self), *weights.shape[1:])
        for columns, values in self._slots():
            part = weights.index_select(0, columns)
            total += part if values is None else part * values.reshape(-1, *[1] * (part.ndim - 1))
        return total

    def dense(self) -> Tensor:
        return self.filled.new_zeros(len(self), self.size).scatter_add(1, self.indices, self.filled)

    def compressed(self) -> Any:
        """A sparse array of SciPy, on the host."""
        from scipy import sparse  # slow to import

        pointers = torch.arange(len(self) + 1) * self.entries
        parts = (self.filled.reshape(-1), self.indices.reshape(-1), pointers)
        return sparse.csr_array(tuple(part.cpu().numpy() for part in parts), (len(self), self.size))

    def scaled(self, factors: Tensor) -> "SparseRows":
        column = factors[:, None]
        values = column.expand(self.indices.shape) if self.values is None else self.values * column
        return SparseRows(self.indices, values, self.size)

    def squared(self) -> "SparseRows":
        return self if self.values is None else SparseRows(self.indices, self.values**2, self.size)

    def largest(self) -> Tensor:
        sizes, columns = self.filled.abs().flatten(), self.indices.flatten()
        return sizes.new_zeros(self.size).scatter_reduce_(0, columns, sizes, "amax")

    def in_units(self, scales: Tensor) -> "SparseRows":
        if (scales == 1).all():
            return self
        return SparseRows(self.indices, self.filled / scales[self.indices], self.size)

    def transposed_times(self, values: Tensor) -> Tensor:
        if values.ndim == 2:
            return torch.stack([self.transposed_times(column) for column in values.T], 1)
        total = values.new_zeros(self.size)
        for columns, factors in self._slots():
            total.scatter_add_(0, columns, values if factors is None else values * factors)
        return total

    def cross(self, other: "Rows", weights: Tensor | None = None) -> Tensor:
        if isinstance(other, DenseRows):
            return other.cross(self, weights).T
        left, right = (self if weights is None else self.scaled(weights))._slots(), other._slots()
        ones = self.indices.new_ones(len(self), dtype=torch.float64)
        total, squares = ones.new_zeros(self.size * other.size), ones.new_zeros(self.size)
        symmetric, cells = other is self, torch.empty_like(self._columns[0])
        for slot, (rows, factors) in enumerate(left):
            factors = ones if factors is None else factors
            # A symmetric product needs only half of the pairs, and its squares are on the diagonal.
            for pair, (columns, values) in enumerate(right[slot * symmetric :]):
                products = factors if values is None else factors * values
                if symmetric and pair == 0:
                    squares.scatter_add_(0, rows, products)
                else:
                    total.scatter_add_(
                        0, torch.add(columns, rows, alpha=other.size, out=cells), products
                    )
        total = total.view(self.size, other.size)
        if symmetric:
            total = total + total.T
            total.diagonal().add_(squares)
        return total

    def quadratic(self, matrix: Tensor) -> Tensor:
        flat, total = matrix.reshape(-1), matrix.new_zeros(len(self))
        for rows, factors in self._slots():
            cells = (self._columns + rows * self.size).T
            part = SparseRows(cells, self.values, len(flat)) @ flat
            total = total + (part if factors is None else part * factors)
        return total

    @cached_property
    def _columns(self) -> Tensor:
        """(k, n) the indices. Long contiguous vectors are much quicker than n short rows."""
        return self.indices.T.contiguous()

    def _slots(self) -> list[tuple[Tensor, Tensor | None]]:
        """The indices and values of each row's first entry, of its second, and so on."""
        values = [None] * self.entries if self.values is None else self.values.T
        return list(zip(self._columns, values, strict=True))


Rows = DenseRows | SparseRows
