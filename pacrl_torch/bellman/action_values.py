"""The equations of linear action values, Q(s, a) = c + φ(s)ᵀw_a, on one batch of transitions."""

from collections.abc import Callable
from functools import cached_property
from itertools import product

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..data.transitions import Transitions
from ..features.base import FeatureMap
from ..features.rows import DenseRows, Rows, SparseRows
from .moments import Moments
from .solver import Matrix, Solve, block_solver, feature_scales, solver

MAX_DENSE_UNKNOWNS = 8192
MAX_SPARSE_UNKNOWNS = 2**15  # for features that overlap; a table has no limit
# Default ridges, times the horizon. A table's equations are stable, and need next to none.
TABLE_RIDGE, OVERLAP_RIDGE = 1e-3, 1.0


def most_unknowns(features: FeatureMap) -> float:
    """The side of the largest system that is solved for these features."""
    if not features.sparse:
        return MAX_DENSE_UNKNOWNS
    return MAX_SPARSE_UNKNOWNS if features.entries > 1 else np.inf


class ActionEquations:
    """Least-squares fits that neither shrink toward 0 nor depend on the features' units.

    Each feature is measured in its `feature_scales`. The ridge acts on the w_a alone, so it pulls
    toward the constant c, which is free. A feature that was never active under an action takes
    its mean weight under the others. Weights are (d + 1, actions), and the last row is c.

    Args:
        taken: (n,) the actions, numbered from 0 without gaps.
        ridge: None is in proportion to `fading`, which gives it the same effect at any horizon.

    Attributes:
        discounts: (n,) γ, or 0 at a termination.
        fading: the mean of 1 - discount, about the inverse of the horizon.
        table: whether no two features are ever active together.
        seen: (d, actions) whether a feature was ever active under an action.
    """

    def __init__(
        self,
        data: Transitions,
        features: FeatureMap,
        taken: Tensor,
        *,
        discounts: Tensor,
        ridge: float | None,
    ) -> None:
        self.features, self.rewards, self.discounts = features, data.rewards, discounts
        self.fading = float((1 - discounts).mean())
        rows, following = map(features.encode, (data.observations, data.next_observations))
        self.table = rows.disjoint and following.disjoint
        if ridge is None:
            ridge = self.fading * (TABLE_RIDGE if self.table else OVERLAP_RIDGE)
        self.ridge = max(ridge, 1e-12 * len(data))  # less would be lost to rounding
        self._scales = feature_scales(features, [rows, following])
        self._following = following.in_units(self._scales)
        self._groups = taken.argsort(stable=True).split(taken.bincount().tolist())
        self._blocks = [rows[group].in_units(self._scales) for group in self._groups]
        ones = [self.rewards.new_ones(len(block)) for block in self._blocks]
        pairs = zip(self._blocks, ones, strict=True)
        self.seen = torch.stack([b.squared().transposed_times(one) > 0 for b, one in pairs], 1)
        self._seen = self.seen.T.cpu().numpy()
        self._totals = self._sums(torch.ones_like(self.rewards))
        self._shares = self.rewards.new_zeros(len(data), len(self._groups))

    @property
    def solvable(self) -> bool:
        """Whether `fixed_point` is within the limit on unknowns."""
        unknowns = self._seen.sum() if self.features.sparse else self._seen.size
        return unknowns <= most_unknowns(self.features)

    def next_values(self, weights: Tensor) -> Tensor:
        """(n, actions) Q at the next observations."""
        return self._following @ (weights[:-1] * self._scales[:, None]) + weights[-1]

    def lower_unseen(self, weights: Tensor, margin: float) -> Tensor:
        """Put an action a little below the others wherever only they were logged."""
        signs = self.rewards.new_tensor(self._ties @ self._totals).view(-1, len(self.seen)).sign()
        steps = margin * ~self.seen * signs.T / self._scales[:, None]
        return weights - torch.nn.functional.pad(steps, (0, 0, 0, 1))

    @cached_property
    def regression(self) -> Callable[[Tensor], Tensor]:
        """The map from (n,) targets to the weights that fit them."""
        return self._with_constant(self._solve_blocks, self._totals, torch.ones_like(self.rewards))

    def fixed_point(self, odds: Tensor) -> Tensor:
        """LSTD-Q's weights, for a policy's (n, actions) probabilities at the next observations."""
        if not self.solvable:
            raise _too_many(self.features)
        shares = odds * self.discounts[:, None]
        ahead = self._ahead(shares)[self._seen.ravel()] @ self._ties
        if self.features.sparse:
            solve = solver(sparse.block_diag(self._grams) - ahead, near=self._solve_blocks)
        else:
            system, start = np.negative(ahead, out=ahead), 0
            for gram in self._grams:
                system[start : start + len(gram), start : start + len(gram)] += gram
                start += len(gram)
            solve = solver(system)
        onward = self._following.transposed_times(shares).T.flatten().cpu().numpy()
        slopes = self._totals - onward @ self._ties
        return self._with_constant(solve, slopes, 1 - self.discounts)(self.rewards)

    def _with_constant(
        self, solve: Solve, slopes: np.ndarray, unit: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """Add the free constant, by the equation that the residuals sum to 0.

        ``unit`` holds the targets that the function 1 fits, and ``slopes`` says how fast each
        weight lowers that sum.
        """
        constant = solve(self._sums(unit))
        unexplained = float(unit.sum()) - slopes @ constant

        def fit(targets: Tensor) -> Tensor:
            level = float(targets.sum() / unit.sum())  # taken out first, for accuracy
            weights = solve(self._sums(targets - level * unit))
            shift = -(slopes @ weights) / unexplained
            every = targets.new_tensor(self._ties @ (weights - shift * constant))
            every = (every.view(len(self._groups), -1) / self._scales).T
            return torch.nn.functional.pad(every, (0, 0, 0, 1), value=level + shift)

        return fit

    def _sums(self, targets: Tensor) -> np.ndarray:
        """Σ φ(s, a) · target, for each weight that was seen."""
        pairs = zip(self._blocks, self._groups, strict=True)
        sums = torch.stack([block.transposed_times(targets[group]) for block, group in pairs])
        return sums.cpu().numpy()[self._seen]

    @cached_property
    def _ties(self) -> sparse.csr_array:
        """The map from the weights that were seen to all of them, one action after another."""
        seen, size = self._seen.ravel(), self.features.size
        known, others = np.flatnonzero(seen), np.flatnonzero(~seen)
        order, shares = np.arange(len(known)), 1 / self._seen.sum(0)[known % size]
        means = sparse.csr_array((shares, (known % size, order)), shape=(size, len(known)))
        own = sparse.csr_array((np.ones(len(known)), (known, order)), shape=(len(seen), len(known)))
        copies = sparse.csr_array(
            (np.ones(len(others)), (others, others % size)), (len(seen), size)
        )
        return own + copies @ means

    @cached_property
    def _grams(self) -> list[Matrix]:
        """Σ φφᵀ + ridge · I for each action, over the weights that were seen."""
        if self._seen.sum(1).max() > most_unknowns(self.features):
            raise _too_many(self.features)
        grams = []
        for block, seen in zip(self._blocks, self._seen, strict=True):
            if isinstance(block, DenseRows):
                gram = block.cross(block).cpu().numpy()[np.ix_(seen, seen)]
                grams.append(gram + self.ridge * np.eye(len(gram)))
            else:
                matrix = _on_host(block)[:, seen]
                grams.append(matrix.T @ matrix + self.ridge * sparse.eye_array(int(seen.sum())))
        return grams

    @cached_property
    def _solve_blocks(self) -> Solve:
        return block_solver(self._grams)

    def _ahead(self, shares: Tensor) -> Matrix:
        """Σ φ(s, a) · share(b) · φ(s′, b)ᵀ, in a block for each two actions a and b."""
        if self.features.sparse:
            following, weights = _on_host(self._following), shares.T.cpu().numpy()
            onward = sparse.hstack([sparse.diags_array(w) @ following for w in weights], "csr")
            pairs = zip(self._blocks, self._groups, strict=True)
            return sparse.vstack([_on_host(b).T @ onward[g.cpu().numpy()] for b, g in pairs], "csr")
        # Moments add up, so only the rows whose policy has changed are summed again.
        changes, self._shares, total = shares - self._shares, shares, self._dense_ahead
        for action, successor in product(range(len(self._groups)), repeat=2):
            group = self._groups[action]
            if len(used := changes[group, successor].nonzero()[:, 0]):
                rows = group[used]
                block, ends = self._blocks[action][used], self._following[rows]
                moments = Moments.of(block, ends, self.rewards[rows], changes[rows, successor])
                total[action, :, successor] += (moments.phi_phi - moments.phi_psi).cpu().numpy()
        return total.reshape(self._seen.size, -1)

    @cached_property
    def _dense_ahead(self) -> np.ndarray:
        return np.zeros(2 * self._seen.shape)


def _on_host(rows: Rows) -> sparse.csr_array:
    assert isinstance(rows, SparseRows)
    entries, columns = (part.flatten().cpu().numpy() for part in (rows.filled, rows.indices))
    starts = np.arange(len(rows) + 1) * rows.entries
    return sparse.csr_array((entries, columns, starts), shape=(len(rows), rows.size), copy=True)


def _too_many(features: FeatureMap) -> ValueError:
    return ValueError(
        f"These {features.size:,} features, copied for each action, need a system of more than "
        f"{most_unknowns(features):,} unknowns. Use fewer features."
    )
