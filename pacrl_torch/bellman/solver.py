"""Linear systems, dense, sparse or in blocks, and plain LSTD (Boyan, 2002)."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.checks import check_at_least
from ..data.transitions import Transitions
from ..features.base import FeatureMap
from ..features.rows import Rows
from .moments import td_moments

Matrix = Any  # a NumPy array, or a sparse array of SciPy
Solve = Callable[[np.ndarray], np.ndarray]

FACTORISED_AT_ONCE = 2000  # the side of a sparse system whose factors are cheap however they fill


def lstd(
    data: Transitions,
    features: Callable[[Tensor], Any],
    *,
    gamma: float,
    horizon: int = 1,
    ridge: float = 0.01,
) -> Tensor:
    """(d,) the weights that solve (Σ φψᵀ + ridge · I) w = Σ φy, for ``horizon``-step targets."""
    with torch.no_grad():
        moments = td_moments(data, features, gamma=gamma, horizon=horizon)
    return solve_lstd(moments.phi_psi, moments.phi_y, ridge=ridge)


def solve_lstd(matrix: Tensor, vector: Tensor, *, ridge: float) -> Tensor:
    """Solve (A + ridge · I) w = b; where that is singular, give the least-norm solution."""
    ridge = check_at_least(ridge, 0, "ridge")
    system = matrix + torch.diag(matrix.new_full((len(matrix),), ridge))
    if ridge > 1e-12 * matrix.abs().max():
        weights, singular = torch.linalg.solve_ex(system, vector)
        if not singular:
            return weights
    return torch.linalg.pinv(system, rtol=1e-12) @ vector


def feature_scales(features: FeatureMap, batches: Iterable[Rows]) -> Tensor:
    """(d,) each feature's largest size in these batches: the unit in which a ridge measures it."""
    largest = reduce(torch.maximum, (rows.largest() for rows in batches))
    return largest.clamp(min=features.least_scale).where(largest > 0, 1.0)


def solver(matrix: Matrix, *, near: Solve | None = None) -> Solve:
    """The map from b to the w that solves matrix · w = b. It factorises at most once.

    Given ``near``, the solver of a similar system, a large sparse one is first tried by GMRES.
    That is quick where the process mixes fast, which is where the factors would be dense.
    """
    from scipy import linalg, sparse  # slow to import, and not needed by lstd
    from scipy.sparse.linalg import LinearOperator, gmres, splu

    if not sparse.issparse(matrix):
        factors = linalg.lu_factor(matrix)
        return lambda vector: linalg.lu_solve(factors, vector, check_finite=False)
    factorised = cache(lambda: splu(matrix.tocsc()))

    def solve(vector: np.ndarray) -> np.ndarray:
        if near is not None and len(vector) > FACTORISED_AT_ONCE:
            steps = LinearOperator(matrix.shape, lambda w: matrix @ near(w))
            found, failed = gmres(steps, vector, rtol=1e-12, restart=100, maxiter=3)
            if not failed:
                return near(found)
        return factorised().solve(vector)

    return solve


def block_solver(blocks: Sequence[Matrix]) -> Solve:
    """The `solver` of the matrix that has these blocks on its diagonal."""
    solvers = [solver(block) if block.shape[0] else np.copy for block in blocks]
    ends = np.cumsum([block.shape[0] for block in blocks[:-1]], dtype=int)
    return lambda vector: np.concatenate(
        [solve(part) for solve, part in zip(solvers, np.split(vector, ends), strict=True)]
    )


def roughly_solve(matrix: Matrix, vector: np.ndarray) -> np.ndarray:
    """A start for another solver, from a fixed amount of work on a large sparse system."""
    from scipy import sparse
    from scipy.sparse.linalg import lgmres

    scale = sparse.diags_array((np.abs(matrix.diagonal()) + 1e-300) ** -0.5)
    return scale @ lgmres(scale @ matrix @ scale, scale @ vector, rtol=1e-6, maxiter=30)[0]


def ridge_regression(design: Matrix, targets: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Minimise ‖targets - design · w‖² + ‖w‖² by conjugate gradients, from 0 or from ``guess``."""
    from scipy.sparse.linalg import LinearOperator, cg

    scale = (1 + design.power(2).sum(0)) ** -0.5

    def product(weights: np.ndarray) -> np.ndarray:
        return scale * (scale * weights + design @ (scale * weights) @ design)

    helps = np.square(targets - design @ guess).sum() + guess @ guess < targets @ targets
    system = LinearOperator((len(scale),) * 2, product, dtype=float)
    start = guess / scale if helps else None
    found, failed = cg(system, scale * (targets @ design), start, rtol=1e-4, maxiter=10_000)
    if failed:
        raise ValueError("The fit did not converge. Use fewer features, or a smaller gamma.")
    return scale * found
