"""The equations of very many sparse features. No dense d × d matrix is formed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..bellman.solver import ridge_regression, roughly_solve
from ..models.base import PrecisionForm
from .equations import TESTED, Equations, Tested, cholesky, equal_weights
from .statistics import Statistics

LEAST_RIDGE = 0.01  # in rows, for the solution that the fit starts from
THIN = 0.1  # as for dense equations, where the randomness of next states can be measured


class SparseEquations(Equations):
    """Each feature that the data shows is one test function. The work is done on the host.

    The shapes are an offset and independent weights. `condition` takes the equations' noises as
    independent, which is exact for one-hot features, and gives each weight's variance given the
    others.
    """

    def __init__(self, found: Statistics) -> None:
        from scipy import sparse  # slow to import

        self.moments, steps = found.moments, found.moments[0]
        self.constant = equal_weights(steps, found.sizes)
        self.shapes, self.biases = 2, 2 * (len(self.moments) - 1)
        grams = [_on_host(each.phi_phi) for each in self.moments]
        self._row_size = grams[0].trace() / steps.count
        self._rows, self._matrices, self._vectors, self._noises = [], [], [], []
        for moments, gram in zip(self.moments, grams, strict=True):
            rows = gram.diagonal().nonzero()[0]
            self._rows.append(rows)
            self._matrices.append(_on_host(moments.phi_psi)[rows])
            self._vectors.append(moments.phi_y.cpu().numpy()[rows])
            doubt = THIN * self._row_size * sparse.eye_array(len(rows))
            self._noises.append((gram[rows][:, rows] + doubt).tocsr())

    def tested(self, weights: Tensor, *, separate: bool) -> Tested:
        from scipy import sparse

        pools = [
            _pools(each.diagonal(), most) for each, most in zip(self._noises, TESTED, strict=False)
        ]
        counts, pool = [each.shape[0] for each in pools], sparse.block_diag(pools, format="csr")
        matrix, targets = pool @ sparse.vstack(self._matrices), pool @ np.concatenate(self._vectors)
        noise = (pool @ sparse.block_diag(self._noises) @ pool.T).toarray()
        whitener = cholesky(torch.from_numpy(noise)).inverse().to(weights)
        kinds = torch.repeat_interleave(torch.tensor(counts)).to(weights.device)
        offset = matrix @ self.constant.cpu().numpy()
        images = [np.outer(offset, offset), (matrix @ matrix.T).toarray() / self._row_size]
        white = whitener @ torch.from_numpy(np.stack(images)).to(weights) @ whitener.T
        if self.biases:
            white = torch.cat([white, white * (kinds == 0).outer(kinds == 0)])
        sides = (targets, matrix @ weights.cpu().numpy())
        vector, predictions = (whitener @ torch.from_numpy(x).to(weights) for x in sides)
        return Tested(kinds, vector, predictions, white)

    def pilot(self, centre: Tensor, scales: Tensor, noises: Tensor) -> Tensor:
        weights = centre.cpu().numpy().copy()
        weights[self._rows[0]] += self._lstd(weights, 0.0)
        return torch.from_numpy(weights).to(centre)

    def unexplained(self, kind: int, weights: Tensor) -> tuple[Tensor, int]:
        moments, fitted = self.moments[kind], 0 if kind else len(self._rows[0])
        total = moments.count * moments.squared_error(weights)
        return total.clamp(min=0), max(moments.count - fitted, 0)

    def _lstd(self, centre: np.ndarray, ridge: float) -> np.ndarray:
        """Roughly the step from ``centre`` to the ridge LSTD solution, on the features in use."""
        from scipy import sparse

        matrix, own = self._matrices[0], self._rows[0]
        penalty = (ridge + LEAST_RIDGE * self._row_size) * sparse.eye_array(len(own))
        return roughly_solve(matrix[:, own] + penalty, self._vectors[0] - matrix @ centre)

    def condition(
        self, centre: Tensor, scales: Tensor, variances: Tensor, noises: Tensor
    ) -> tuple[PrecisionForm, PrecisionForm]:
        from scipy import sparse

        levels = zip(noises.tolist(), self._noises, strict=True)
        weights = np.concatenate([level * part.diagonal() for level, part in levels]) ** -0.5
        matrix = sparse.diags_array(weights) @ sparse.vstack(self._matrices, format="csr")
        start = centre.detach().cpu().numpy()
        residual = weights * np.concatenate(self._vectors) - matrix @ start
        # The unknowns are θ's offset and its weights in use, then β's, each in its prior's units.
        constant, used = self.constant.cpu().numpy(), np.union1d(matrix.indices, self._rows[0])
        stds = (scales.detach().cpu().numpy() / ([1, self._row_size] * len(noises))) ** 0.5
        columns = [sparse.csr_array((matrix @ constant)[:, None]), matrix[:, used]]
        if self.biases:
            steps = sparse.diags_array(np.arange(len(weights)) < len(self._vectors[0]), dtype=float)
            columns += [steps @ part for part in columns]
        design = sparse.hstack(
            [std * part for std, part in zip(stds, columns, strict=True)]
        ).tocsr()
        # Squaring the equations slows their solution, so it starts from ridge LSTD's.
        guess, found = np.zeros(design.shape[1]), self._lstd(start, float(noises[0]) / stds[1] ** 2)
        shared = constant[self._rows[0]]  # what the weights have in common serves unseen ones too
        offset = found @ shared / max(shared @ shared, 1e-300)
        guess[0] = offset / stds[0]
        guess[1 + np.searchsorted(used, self._rows[0])] = (found - offset * shared) / stds[1]
        solved = ridge_regression(design, residual, guess)
        step = stds[0] * solved[0] * constant
        step[used] += stds[1] * solved[1 : 1 + len(used)]
        before = centre.new_full(centre.shape, stds[1] ** -2)
        after = before + torch.from_numpy(matrix.power(2).sum(0)).to(centre)
        mean = centre + torch.from_numpy(step).to(centre)
        return (
            PrecisionForm(centre, before, -before.log().sum() / 2),
            PrecisionForm(mean, after, -after.log().sum() / 2),
        )


def _pools(masses: np.ndarray, count: int) -> Any:
    """(pools, equations) sums of neighbouring equations, with about equally many rows in each.

    Single equations would hide how far the values vary over long distances.
    """
    from scipy import sparse

    pool = np.unique((masses.cumsum() - masses) * count // masses.sum(), return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(pool)), (pool, np.arange(len(pool)))))


def _on_host(matrix: Tensor) -> Any:
    from scipy import sparse

    matrix = matrix.coalesce().cpu()
    return sparse.csr_array((matrix.values().numpy(), matrix.indices().numpy()), matrix.shape)
