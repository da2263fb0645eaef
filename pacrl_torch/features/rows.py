"""The feature matrix Φ of a batch, dense or sparse, behind one set of operations."""

from dataclasses import dataclass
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

    def transposed_times(self, values: Tensor) -> Tensor:
        """Φᵀv, for values of shape (n,) or (n, j)."""
        return self.matrix.T @ values

    def cross(self, other: "Rows", weights: Tensor | None = None) -> Tensor:
        """Σ_i weight_i φ_i ψ_iᵀ, where ``other`` holds the ψ_i."""
        return (self if weights is None else self.scaled(weights)).matrix.T @ other.dense()

    def quadratic(self, matrix: Tensor) -> Tensor:
        """(n,) φ_iᵀMφ_i."""
        return ((self.matrix @ matrix) * self.matrix).sum(1)

    def sum_by(self, groups: Tensor, count: int) -> Tensor:
        """(count, d) the sum of the rows in each group."""
        return self.matrix.new_zeros(count, self.size).index_add_(0, groups, self.matrix)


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
    def filled(self) -> Tensor:
        """(n, k) the entries."""
        if self.values is not None:
            return self.values
        return self.indices.new_ones((), dtype=torch.float64).expand(self.indices.shape)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> "SparseRows":
        values = None if self.values is None else self.values[index]
        return SparseRows(self.indices[index], values, self.size)

    def __matmul__(self, weights: Tensor) -> Tensor:
        if weights.ndim == 2:
            return torch.stack([self @ column for column in weights.T], 1)
        return (
            weights.take(self.indices) if self.values is None
            else weights.take(self.indices) * self.values
        ) @ weights.new_ones(self.entries)  # fmt: skip

    def dense(self) -> Tensor:
        return self.filled.new_zeros(len(self), self.size).scatter_add(1, self.indices, self.filled)

    def scaled(self, factors: Tensor) -> "SparseRows":
        column = factors[:, None]
        values = column.expand(self.indices.shape) if self.values is None else self.values * column
        return SparseRows(self.indices, values, self.size)

    def squared(self) -> "SparseRows":
        return self if self.values is None else SparseRows(self.indices, self.values**2, self.size)

    def transposed_times(self, values: Tensor) -> Tensor:
        if values.ndim == 2:
            return torch.stack([self.transposed_times(column) for column in values.T], 1)
        return _accumulate(self.indices, self.scaled(values).filled, self.size)

    def cross(self, other: "Rows", weights: Tensor | None = None) -> Tensor:
        if isinstance(other, DenseRows):
            return other.cross(self, weights).T
        left = self if weights is None else self.scaled(weights)
        total = left.filled.new_zeros(self.size * other.size)
        for columns, values in zip(left.indices.T, left.filled.T, strict=True):
            cells = other.indices.add(columns[:, None], alpha=other.size)
            total.scatter_add_(0, cells.reshape(-1), other.scaled(values).filled.reshape(-1))
        return total.view(self.size, other.size)

    def quadratic(self, matrix: Tensor) -> Tensor:
        flat, total = matrix.reshape(-1), matrix.new_zeros(len(self))
        for columns, values in zip(self.indices.T, self.filled.T, strict=True):
            cells = self.indices.add(columns[:, None], alpha=self.size)
            total = total + values * (SparseRows(cells, self.values, len(flat)) @ flat)
        return total

    def sum_by(self, groups: Tensor, count: int) -> Tensor:
        cells = self.indices.add(groups[:, None], alpha=self.size)
        return _accumulate(cells, self.filled, count * self.size).view(count, self.size)


Rows = DenseRows | SparseRows


def _accumulate(cells: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).scatter_add_(0, cells.reshape(-1), values.reshape(-1))
