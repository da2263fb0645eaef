"""Matrices that are known only by their products, because they are too large to write out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..features.base import BLOCK_ENTRIES
from ..features.rows import DenseRows, Rows, SparseRows

Product = Callable[[Tensor], Tensor]

DENSE_GAIN = 16  # about how many times faster a dense product is than a sparse one, for each entry
DRAWS = 8


@dataclass(frozen=True)
class Operator:
    """A matrix M, given by the maps from a block of columns X to MX and to MᵀX."""

    times: Product
    transposed_times: Product

    @property
    def T(self) -> "Operator":
        """The transpose."""
        return Operator(self.transposed_times, self.times)

    def __matmul__(self, columns: Tensor) -> Tensor:
        return self.times(columns) if columns.ndim == 2 else self.times(columns[:, None])[:, 0]


Matrix = Tensor | Operator


def product(left: Matrix, right: Matrix) -> Operator:
    """The product of two matrices, never formed."""
    return Operator(lambda x: left @ (right @ x), lambda x: right.T @ (left.T @ x))


def difference(left: Matrix, right: Matrix) -> Matrix:
    """One matrix less another."""
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return left - right
    return Operator(lambda x: left @ x - right @ x, lambda x: left.T @ x - right.T @ x)


def written_out(matrix: Matrix, like: Tensor, at_once: int = 512) -> Tensor:
    """The entries of a (d, d) matrix, found for so many columns at once. ``like`` is (d,)."""
    if isinstance(matrix, Tensor):
        return matrix
    return torch.cat([matrix @ part for part in torch.ones_like(like).diag().split(at_once, 1)], 1)


def of_sparse(matrix: Any) -> Operator:
    """A sparse array of SciPy, whose products are computed on the host."""

    def by(factor: Any) -> Product:
        return lambda columns: torch.from_numpy(factor @ columns.cpu().numpy()).to(columns)

    return Operator(by(matrix), by(matrix.T))


def of_rows(rows: Rows) -> Matrix:
    """The (n, d) matrix of some features."""
    if isinstance(rows, SparseRows):
        return of_sparse(rows.compressed())
    # BLAS is up to three times as quick with a few columns when they come first, as rows.
    return Operator(lambda x: (x.T @ rows.matrix.T).T, lambda x: (x.T @ rows.matrix).T)


def of_actions(rows: Rows, chosen: Tensor, shares: Tensor, actions: int) -> Matrix:
    """Each row in the columns of its (n, k) chosen actions, times their (n, k) shares."""
    if isinstance(rows, DenseRows):
        return _in_groups(rows.matrix, chosen, shares, actions)
    indices = rows.indices[:, None] + chosen[:, :, None] * rows.size
    values = shares[:, :, None] * rows.filled[:, None]
    return of_rows(SparseRows(indices.flatten(1), values.flatten(1), rows.size * actions))


def _in_groups(matrix: Tensor, chosen: Tensor, shares: Tensor, actions: int) -> Operator:
    """`of_actions` for dense rows. They are sorted into equal groups that each have one action."""
    count, order = len(matrix), chosen.flatten().argsort()
    taken, rows = chosen.flatten()[order], order // chosen.shape[1]
    sizes, length = taken.bincount(minlength=actions), max(len(order) // (4 * actions), 4)
    groups = -(-sizes // length)
    skipped = (groups * length - sizes).cumsum(0) - (groups * length - sizes)
    slots, owners = (
        torch.arange(len(order)).to(order) + skipped[taken],
        torch.repeat_interleave(groups),
    )
    places = rows.new_zeros(len(owners) * length).index_copy_(0, slots, rows)
    factors = shares.new_zeros(len(places)).index_copy_(0, slots, shares.flatten()[order])
    blocks = matrix[places].mul_(factors[:, None]).unflatten(0, (-1, length))

    def times(columns: Tensor) -> Tensor:
        values = (blocks @ columns.unflatten(0, (actions, -1))[owners]).flatten(0, 1)
        return values.new_zeros(count, values.shape[1]).index_add_(0, places, values)

    def transposed_times(columns: Tensor) -> Tensor:
        sums = blocks.mT @ columns[places].unflatten(0, (-1, length))
        return sums.new_zeros(actions, *sums.shape[1:]).index_add_(0, owners, sums).flatten(0, 1)

    return Operator(times, transposed_times)


def of_policy(rows: Rows, shares: Tensor) -> Matrix:
    """The same for (n, actions) shares of all the actions.

    Where very many actions have a share, evenly spaced draws stand in for them, without bias.
    """
    actions, taken = shares.shape[1], max(int(shares.count_nonzero(1).max()), 1)
    if taken == 1 or DENSE_GAIN * taken <= actions:
        largest = shares.topk(taken)
        return of_actions(rows, largest.indices, largest.values, actions)
    if actions > DENSE_GAIN * DRAWS:
        offsets = torch.rand(len(shares), 1, generator=torch.Generator().manual_seed(0)).to(shares)
        sums = shares.cumsum(1)
        part = sums[:, -1:] / DRAWS
        drawn = torch.searchsorted(
            sums, (offsets + torch.arange(DRAWS).to(part)) * part, right=True
        )
        return of_actions(rows, drawn.clamp(max=actions - 1), part.expand(-1, DRAWS), actions)
    states, at_once = of_rows(rows), max(4 * BLOCK_ENTRIES // shares.numel(), 1)

    def times(columns: Tensor) -> Tensor:
        weights = columns.reshape(actions, rows.size, -1).permute(1, 2, 0)
        values = (states @ part.flatten(1) for part in weights.split(at_once, 1))
        return torch.cat(
            [(v.view(len(v), -1, actions) * shares[:, None]).sum(2) for v in values], 1
        )

    def transposed_times(columns: Tensor) -> Tensor:
        spread = (part[:, :, None] * shares[:, None] for part in columns.split(at_once, 1))
        sums = torch.cat([states.T @ part.flatten(1) for part in spread], 1)
        return sums.view(rows.size, -1, actions).permute(2, 0, 1).flatten(0, 1)

    return Operator(times, transposed_times)
