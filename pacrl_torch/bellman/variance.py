"""The variance term Γ(θ) = E Var[R + γθᵀφ(X') | X] of Fard, Pineau and Szepesvári (section 4).

It is a quadratic in the weights θ, so each of the paper's three routes gives one matrix. All but
known constants are estimates, and none is ever subtracted from a certificate.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.checks import as_numbers, check_at_least, check_gamma
from ..data.episodes import Episodes
from ..features.base import FeatureMap
from .moments import Moments
from .windows import windows


@dataclass(frozen=True)
class VarianceTerm:
    """Γ(θ) = constant + 2·linearᵀθ + θᵀ·quadratic·θ.

    The linear part is the covariance of the reward with the next features, which the paper takes
    to be zero.
    """

    constant: Tensor
    linear: Tensor
    quadratic: Tensor

    def __call__(self, weights: Tensor) -> Tensor:
        """Γ at (d,) weights. Under N(w, Σ) its mean is Γ(w) + tr(Σ·quadratic)."""
        return self.constant + 2 * self.linear @ weights + weights @ self.quadratic @ weights

    def to(self, device: torch.device) -> "VarianceTerm":
        """The same term on another device."""
        return VarianceTerm(*(x.to(device) for x in (self.constant, self.linear, self.quadratic)))


def known_variance(
    reward_variance: float, feature_covariance: Any, *, gamma: float
) -> VarianceTerm:
    """σ_R² + γ²θᵀΣ_φθ, from σ_R² and the (d, d) matrix Σ_φ = E Cov[φ(X') | X].

    >>> known_variance(0.5, [[4.0]], gamma=0.5)(torch.ones(1).double()).item()
    1.5
    """
    matrix = as_numbers(feature_covariance, "feature_covariance").double()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"feature_covariance has shape {tuple(matrix.shape)}. Pass (d, d).")
    constant = matrix.new_tensor(check_at_least(reward_variance, 0, "reward_variance"))
    return VarianceTerm(constant, matrix.new_zeros(len(matrix)), check_gamma(gamma) ** 2 * matrix)


def double_sampled_variance(
    episodes: Episodes, features: FeatureMap, *, gamma: float, horizon: int = 1
) -> VarianceTerm:
    """Half the mean squared gap between the targets of rollouts that share a first state.

    It is unbiased for Γ at first states. Each group counts once, however many rollouts it has.
    """
    second = (~episodes.leads).nonzero().squeeze(1)
    if len(second) == 0 or episodes.data.cluster_ids is not None:
        raise ValueError(
            "Double sampling needs two rollouts from one first state, marked by group_ids and "
            "without cluster_ids. "
            'Sample them, or use variance="co_estimated".'
        )
    data, cut = episodes.data, windows(episodes, gamma=gamma, horizon=horizon)
    groups = episodes.leads.cumsum(0)[second]
    weights = 1 / (2 * groups.bincount()[groups].double() * len(groups.unique_consecutive()))
    gaps = cut.returns[second] - cut.returns[second - 1]
    one, two = (
        features.encode(data.next_observations[cut.last[side]]).scaled(cut.discounts[side])
        for side in (second, second - 1)
    )
    mixed = one.cross(two, weights)
    return VarianceTerm(
        constant=weights @ gaps.square(),
        linear=one.transposed_times(weights * gaps) - two.transposed_times(weights * gaps),
        quadratic=one.cross(one, weights) + two.cross(two, weights) - mixed - mixed.T,
    )


def co_estimated_variance(moments: Moments) -> VarianceTerm:
    """What a regression of the target on φ(X) leaves unexplained, for all θ at once.

    R_n - Γ is then the squared norm of the temporal difference projected on the features, which
    is never negative and is least at the LSTD solution. The estimate is too low by about d/n of
    itself, and too high by whatever the features cannot express.
    """
    gram = moments.phi_phi
    # A slight ridge, unlike a pseudo-inverse, has a stable gradient when features are collinear.
    ridge = 1e-10 * gram.detach().diagonal().sum().clamp_min(1e-200)
    root = torch.linalg.cholesky(gram + torch.diag(ridge.expand(len(gram))))
    stacked = torch.cat([moments.phi_y[:, None], moments.phi_psi], 1)
    white = torch.linalg.solve_triangular(root, stacked, upper=False)
    target, design = white[:, 0], white[:, 1:]
    return VarianceTerm(
        constant=(moments.y_y - target @ target) / moments.count,
        linear=(design.T @ target - moments.psi_y) / moments.count,
        quadratic=(moments.psi_psi - design.T @ design) / moments.count,
    )
