"""Least-squares temporal-difference learning (Boyan, 2002)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..data.checks import check_at_least
from ..data.transitions import Transitions
from .moments import td_moments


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
