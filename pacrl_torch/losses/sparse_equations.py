"""The equations of very many sparse features. No dense d × d matrix is formed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..bellman.solver import conjugate_gradients
from ..models.base import PrecisionForm
from .equations import TESTED, THIN, Equations, Tested, cholesky, equal_weights
from .statistics import Statistics

SCATTER = 0.25  # stands for the randomness of next states, which needs dense matrices to measure


class SparseEquations(Equations):
    """Each feature that the data shows is one test function. The work is done on the host.

    The shapes are an offset and independent weights. The Gaussians that `condition` gives have
    the exact mean, and each weight's variance given the others.
    """

    def __init__(self, found: Statistics) -> None:
        from scipy import sparse  # slow to import

        self.moments, steps = found.moments, found.moments[0]
        self.constant = equal_weights(steps, found.sizes)
        self.shapes, self.biases = 2, 2 * (len(self.moments) - 1)
        grams = [_on_host(each.phi_phi) for each in self.moments]
        self._row_size = grams[0].trace() / steps.count
        self._matrices, self._vectors, self._noises = [], [], []
        for moments, gram in zip(self.moments, grams, strict=True):
            rows = np.argsort(-gram.diagonal(), kind="stable")[: np.count_nonzero(gram.diagonal())]
            self._matrices.append(_on_host(moments.phi_psi)[rows])
            self._vectors.append(moments.phi_y.cpu().numpy()[rows])
            doubt = THIN * SCATTER * self._row_size * sparse.eye_array(len(rows))
            self._noises.append((gram[rows][:, rows] + doubt).tocsr())

    def tested(self, weights: Tensor, *, separate: bool) -> Tested:
        from scipy import linalg, sparse

        counts = [min(len(part), most) for part, most in zip(self._vectors, TESTED, strict=False)]
        matrix = sparse.vstack([m[:k] for m, k in zip(self._matrices, counts, strict=True)])
        targets = np.concatenate([v[:k] for v, k in zip(self._vectors, counts, strict=True)])
        blocks = (noise[:k, :k].toarray() for noise, k in zip(self._noises, counts, strict=True))
        whitener = cholesky(torch.from_numpy(linalg.block_diag(*blocks))).inverse().to(weights)
        kinds = torch.repeat_interleave(torch.tensor(counts)).to(weights.device)
        offset = matrix @ self.constant.cpu().numpy()
        images = [np.outer(offset, offset), (matrix @ matrix.T).toarray() / self._row_size]
        white = whitener @ torch.from_numpy(np.stack(images)).to(weights) @ whitener.T
        if self.biases:
            white = torch.cat([white, white * (kinds == 0).outer(kinds == 0)])
        sides = (targets, matrix @ weights.cpu().numpy())
        vector, predictions = (whitener @ torch.from_numpy(x).to(weights) for x in sides)
        return Tested(kinds, vector, predictions, white)

    def unexplained(self, kind: int, weights: Tensor) -> tuple[Tensor, int]:
        moments = self.moments[kind]
        total = moments.count * moments.squared_error(weights)
        return total.clamp(min=0), max(moments.count - len(self._vectors[kind]), 0)

    def condition(
        self, centre: Tensor, scales: Tensor, variances: Tensor, noises: Tensor
    ) -> tuple[PrecisionForm, PrecisionForm]:
        from scipy import sparse

        constant, steps = self.constant.cpu().numpy(), len(self._vectors[0])
        offset, each, *bias = scales.detach().cpu().numpy() / ([1, self._row_size] * len(noises))
        matrix = sparse.vstack(self._matrices, format="csr")
        parts = zip(noises.tolist(), self._noises, strict=True)
        noise = sparse.block_diag([level * part for level, part in parts], format="csr")
        transposed, shift = matrix.T.tocsr(), matrix @ constant

        def departure(solved: np.ndarray) -> np.ndarray:
            return each * (transposed @ solved) + offset * (shift @ solved) * constant

        def covariance(solved: np.ndarray) -> np.ndarray:
            product = matrix @ departure(solved) + noise @ solved
            if bias:
                own, part = self._matrices[0], solved[:steps]
                product[:steps] += bias[0] * (shift[:steps] @ part) * shift[:steps]
                product[:steps] += bias[1] * (own @ (part @ own))
            return product

        squares = matrix.multiply(matrix)
        diagonal = each * squares.sum(1) + noise.diagonal()
        diagonal[:steps] += bias[1] * squares.sum(1)[:steps] if bias else 0
        residual = np.concatenate(self._vectors) - matrix @ centre.detach().cpu().numpy()
        step = departure(conjugate_gradients(covariance, residual, diagonal))
        before = centre.new_full(centre.shape, 1 / each)
        after = before + torch.from_numpy((1 / noise.diagonal()) @ squares).to(centre)
        mean = centre + torch.from_numpy(step).to(centre)
        return (
            PrecisionForm(centre, before, -before.log().sum() / 2),
            PrecisionForm(mean, after, -after.log().sum() / 2),
        )


def _on_host(matrix: Tensor) -> Any:
    from scipy import sparse

    matrix = matrix.coalesce().cpu()
    return sparse.csr_array((matrix.values().numpy(), matrix.indices().numpy()), matrix.shape)
