"""The bound with estimated constants, as a loss over any Gaussian posterior."""

from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from ..bellman.design import Design
from ..bellman.moments import require_dense, td_moments
from ..data.episodes import Episodes
from ..data.transitions import Transitions
from ..models.base import Gaussian
from ..models.prior import GaussianPrior
from ..models.unit_interval import UnitInterval
from .base import BoundLoss, LossOptions
from .equations import Equations
from .evidence import SCALE_SPREAD
from .kernels import smooth_shapes


class Whitened(NamedTuple):
    """gᵀS⁻¹g = ‖vector - matrix · θ‖², and ``curvature`` is matrixᵀ · matrix."""

    matrix: Tensor
    vector: Tensor
    curvature: Tensor


class PlugInLoss(BoundLoss[Whitened]):
    """½E_μ[gᵀS⁻¹g] + KL(μ ‖ N(λθ0, K)), where g(θ) = Σ φ(y - ψᵀθ). It is no certificate.

    S = σ² Σ φφᵀ estimates the covariance of g, with σ² from LSTD's temporal differences. K mixes
    the prior's covariance, a constant offset, and kernels over neighbouring features. λ and the
    logarithms of K's scales are the loss's own parameters, so give an optimiser
    ``[*posterior.parameters(), *loss.parameters()]``, as `descend` does. This λ scales the prior's
    mean, where `LambdaPosterior`'s scales its precision.

    A call works from moments: its cost does not depend on the number of rows, and it ignores
    ``batch``. The arguments are those of `BoundLoss`; no range is needed, and ``horizon`` is 1 by
    default. The terms are ``total``, ``empirical``, ``kl`` and ``scales``, a wide normal prior on
    the logarithms that keeps the unused ones finite.

    >>> import pacrl_torch as pacrl
    >>> data = pacrl.Transitions(observations=[0, 1], next_observations=[1, 0], rewards=[0.0, 1.0])
    >>> prior = pacrl.GaussianPrior([1.0, 1.0], std=0.5)
    >>> loss = PlugInLoss(data, pacrl.OneHot(2), prior, gamma=0.5)
    >>> loss(pacrl.GaussianPosterior(prior)).backward()
    """

    shapes: Tensor

    def __init__(
        self,
        data: Transitions,
        features: Callable[[Tensor], Any],
        prior: GaussianPrior,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(data, features, prior, **options)
        require_dense(self.features)
        with torch.no_grad():
            design = Design(lambda: [self.episodes], self.episodes, self.features, gamma=self.gamma)
            equations = Equations(design, [])
            shapes = [
                self.prior.covariance(),
                torch.outer(equations.constant, equations.constant),
                *smooth_shapes(equations.sizes, equations.centres, self.features.roughness),
            ]
            # Each shape starts by giving the values as much variance as the prior does.
            sizes = torch.stack([equations.amplitude(shape) for shape in shapes]) + 1e-300
            wanted = sizes[0].repeat(len(sizes))
            # The offset must also be able to carry the whole level of the values.
            wanted[1] += equations.simple[1, 1] / equations.simple[0, 0].clamp(min=1e-6)
        self.register_buffer("shapes", torch.stack(shapes) * (wanted / sizes)[:, None, None])
        self.log_scales = nn.Parameter(torch.zeros_like(sizes))
        self.trust = UnitInterval(0.5).to(sizes.device)
        if not self.trainable:
            self.summary(None)

    @property
    def lam(self) -> Tensor:
        """λ in [0, 1]. Assign a number to move it."""
        return self.trust()

    @lam.setter
    def lam(self, value: float) -> None:
        self.trust.assign(float(value))

    def covariance(self) -> Tensor:
        """(d, d) K."""
        return torch.tensordot(self.log_scales.exp(), self.shapes, 1)

    def summarise(self, episodes: Episodes) -> Whitened:
        moments = td_moments(
            episodes.data, self.features, gamma=self.gamma, horizon=self.horizon or 1
        )
        gram, count = moments.phi_phi, moments.count
        unit = torch.diag(gram.diagonal() + 1e-3 * gram.diagonal().mean() + 1e-100)
        ridge = 0.02 * unit / count
        pilot = torch.linalg.solve(moments.phi_psi + ridge, moments.phi_y)
        spare = (count - torch.linalg.solve(gram + ridge, gram).trace()).clamp(min=0)
        fallback = moments.y_y / count + 1e-100  # one more row, for fits that leave no residual
        variance = (count * moments.squared_error(pilot).clamp(min=0) + fallback) / (spare + 1)
        root = torch.linalg.cholesky(variance * (gram + 1e-9 * unit))
        both = torch.cat([moments.phi_psi, moments.phi_y[:, None]], 1)
        both = torch.linalg.solve_triangular(root, both, upper=False)
        return Whitened(both[:, :-1], both[:, -1], both[:, :-1].T @ both[:, :-1])

    def compute(self, posterior: Gaussian, batch: Tensor | None) -> dict[str, Tensor]:
        whitened = self.summary(None)
        misfit = (whitened.vector - whitened.matrix @ posterior.mean).square().sum()
        empirical = (misfit + posterior.trace(whitened.curvature)) / 2
        covariance = self.covariance()
        root = torch.linalg.cholesky(covariance + torch.diag(1e-12 * covariance.diagonal()))
        departure, precision = posterior.mean - self.lam * self.prior.mean, root.cholesky_inverse()
        spread = posterior.trace(precision) + departure @ precision @ departure - len(root)
        kl = spread / 2 + root.diagonal().log().sum() - posterior.log_volume()
        scales = (self.log_scales / SCALE_SPREAD).square().sum() / 2
        return {
            "total": empirical + kl + scales,
            "empirical": empirical,
            "kl": kl,
            "scales": scales,
        }
