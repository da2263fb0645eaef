"""`Moments` of the features that the data shows, held as matrices or as the rows themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..features.base import BLOCK_ENTRIES
from ..features.rows import Rows, SparseRows
from .moments import Moments
from .operators import (
    Matrix,
    difference,
    of_actions,
    of_policy,
    of_rows,
    of_sparse,
    product,
    written_out,
)

SMALL = 512  # weights, up to which d × d matrices are the quickest way to anything


class KeptRows(NamedTuple):
    """n targets. Most end where the next begins, so each state's features are held once.

    Attributes:
        states: the features of the n first states, and then of any other end states.
        ends: (n,) the end states' places among those.
        taken, shares: under a target policy, the (n,) actions taken, and its (n, actions)
            probabilities at the end states.
    """

    states: Rows
    ends: Tensor
    returns: Tensor
    discounts: Tensor
    taken: Tensor | None = None
    shares: Tensor | None = None


@dataclass(frozen=True)
class Sums:
    """The fields of `Moments`; ``squares``, the diagonal of ``phi_phi``; and Φ and Ψ, if kept."""

    count: int
    phi_phi: Matrix
    phi_psi: Matrix
    psi_psi: Matrix
    phi_y: Tensor
    psi_y: Tensor
    y_y: Tensor
    phi: Tensor
    squares: Tensor
    rows: tuple[Matrix, Matrix] | None = None

    @property
    def small(self) -> bool:
        """Whether the weights are few. The matrices are then tensors."""
        return len(self.phi) <= SMALL

    def written_out(self) -> "Sums":
        """These sums, with their matrices as tensors if they are `small`."""
        if not self.small:
            return self
        at_once = max(8 * BLOCK_ENTRIES // self.count, 1) if self.rows is not None else SMALL
        gram, cross, steps = (
            written_out(each, self.phi, at_once)
            for each in (self.phi_phi, self.phi_psi, self.psi_psi)
        )
        return replace(self, phi_phi=gram, phi_psi=cross, psi_psi=steps, rows=None)

    def energy(self, weights: Tensor) -> Tensor:
        """The sum of the rows' squared values, over (d,) or (d, j) weights."""
        if self.rows is not None:
            return (self.rows[0] @ weights).square().sum()
        return (self.phi_phi @ weights * weights).sum()

    def tested_by(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """ΦᵀΦ and ΨᵀΦ times (d, j) weights."""
        if self.rows is None:
            return self.phi_phi @ weights, self.phi_psi.T @ weights
        values = self.rows[0] @ weights
        return self.rows[0].T @ values, self.rows[1].T @ values

    def differences(self, weights: Tensor) -> tuple[float, Tensor]:
        """The sum of the squares of Ψ times (d, j) weights, and ΦᵀΨ times them."""
        if self.rows is None:
            return float((self.psi_psi @ weights * weights).sum()), self.phi_psi @ weights
        values = self.rows[1] @ weights
        return float(values.square().sum()), self.rows[0].T @ values

    def residuals(self, weights: Tensor) -> tuple[float, Tensor]:
        """The sum of the squares of y - Ψw for (d,) weights, and (d, 1) Φᵀ(y - Ψw)."""
        energy, steps = self.differences(weights[:, None])
        return float(self.y_y - 2 * self.psi_y @ weights) + energy, self.phi_y[:, None] - steps


def for_each_action(used: Tensor, size: int, actions: int) -> Tensor:
    """The numbers of the weights of some features, where each action has ``size`` weights."""
    return (used + size * torch.arange(actions, device=used.device)[:, None]).flatten()


def sums_of_moments(
    kinds: Sequence[Moments], actions: int, *, every: bool
) -> tuple[Tensor, list[Sums]]:
    """The features of a state that are used, or ``every`` one, and the sums over their weights."""
    squares = [_diagonal(each.phi_phi) for each in kinds]
    mass = sum((_diagonal(each.psi_psi) for each in kinds), squares[0]).view(actions, -1).sum(0)
    used = _used(mass, every)
    weights = for_each_action(used, len(mass), actions)

    def cut(part: Tensor) -> Matrix:
        if part.is_sparse:
            from scipy import sparse  # slow to import

            index, values = weights.cpu().numpy(), part.values().cpu().numpy()
            whole = sparse.csr_array((values, part.indices().cpu().numpy()), part.shape)
            return of_sparse(whole[index][:, index])
        return part if len(weights) == len(part) else part[weights].index_select(1, weights)

    return used, [
        Sums(
            each.count,
            cut(each.phi_phi),
            cut(each.phi_psi),
            cut(each.psi_psi),
            each.phi_y[weights],
            each.psi_y[weights],
            each.y_y,
            each.phi[weights],
            own[weights],
        ).written_out()
        for each, own in zip(kinds, squares, strict=True)
    ]


def sums_of_rows(kinds: Sequence[KeptRows], *, every: bool) -> tuple[Tensor, list[Sums]]:
    """The same from the rows, whose sums are then formed afresh in each product."""
    mass = kinds[0].returns.new_zeros(kinds[0].states.size)
    for states, ends, _, discounts, *_ in () if every else kinds:
        firsts = torch.arange(len(states), device=ends.device) < len(ends)
        mass += _squares(states, firsts.to(mass).index_add_(0, ends, discounts))
    used = _used(mass, every)

    def cut(rows: Rows) -> Rows:  # a feature that is not used has only zeros, wherever they go
        if not isinstance(rows, SparseRows):
            return rows
        places = torch.searchsorted(used, rows.indices.contiguous()).clamp_(max=len(used) - 1)
        return SparseRows(places, rows.values, len(used))

    return used, [_of_rows(each._replace(states=cut(each.states))).written_out() for each in kinds]


def _of_rows(targets: KeptRows) -> Sums:
    states, ends, returns, discounts, taken, shares = targets
    ones, rows = torch.ones_like(returns), states[: len(ends)]
    psi: Matrix
    if taken is None or shares is None:
        places = torch.stack([torch.arange(len(ends), device=ends.device), ends], 1)
        steps = SparseRows(places, torch.stack([ones, -discounts], 1), len(states))
        phi, psi = of_rows(rows), product(of_rows(steps), of_rows(states))
        squares = _squares(rows, ones)
    else:
        logged = taken[:, None], ones[:, None], shares.shape[1]
        phi, squares = of_actions(rows, *logged), of_actions(rows.squared(), *logged).T @ ones
        psi = difference(phi, of_policy(states[ends], shares * discounts[:, None]))
    matrices = product(phi.T, phi), product(phi.T, psi), product(psi.T, psi)
    vectors = phi.T @ returns, psi.T @ returns, returns @ returns, phi.T @ ones
    return Sums(len(rows), *matrices, *vectors, squares, (phi, psi))


def _squares(rows: Rows, weights: Tensor) -> Tensor:
    """(d,) Σ weight · φ², without a second copy of dense rows."""
    block = len(rows) + 1 if isinstance(rows, SparseRows) else max(BLOCK_ENTRIES // rows.size, 1)
    parts = (slice(start, start + block) for start in range(0, len(rows), block))
    found = (rows[part].squared().transposed_times(weights[part]) for part in parts)
    return sum(found, weights.new_zeros(rows.size))


def _used(mass: Tensor, every: bool) -> Tensor:
    seen = (mass > 0).nonzero()[:, 0]
    return seen if len(seen) and not every else torch.arange(len(mass), device=mass.device)


def _diagonal(matrix: Tensor) -> Tensor:
    if not matrix.is_sparse:
        return matrix.diagonal()
    (rows, columns), values = matrix.indices(), matrix.values()
    return values.new_zeros(len(matrix)).index_add_(0, rows, values * (rows == columns))
