"""The one-parameter family of Fard, Pineau and Szepesvári (2011, section 5.1)."""

from typing import Any

import torch
from torch import Tensor, nn

from .base import PrecisionForm, standard_deviations, weight_vector
from .prior import GaussianPrior, Posterior
from .unit_interval import UnitInterval


class LambdaPosterior(Posterior):
    """The product of the prior, raised to the power λ, and a Gaussian around an estimate.

    Its precision is λ/σ0² + 1/σ̂² and its mean (λθ0/σ0² + θ̂/σ̂²) over that precision. λ = 0 is
    the empirical estimate and λ = 1 the Bayesian posterior. Any optimiser can reach both ends
    exactly, and leave them again.

    Args:
        prior: N(θ0, σ0²), or N(θ0, K), whose K⁻¹ then stands for 1/σ0².
        empirical_mean: θ̂, of shape (d,); the paper uses LSTD.
        empirical_std: σ̂, a number; or shape (d,) when the prior is diagonal.
        lam: where λ starts.
        learn_empirical: make θ̂ and σ̂ parameters beside λ.

    >>> prior = GaussianPrior([0.0], std=0.1)
    >>> posterior = LambdaPosterior(prior, empirical_mean=[4.0], lam=1.0)
    >>> round(posterior.mean.item(), 9)
    2.0
    >>> posterior.kl().backward()
    """

    empirical_mean: Tensor
    empirical_log_std: Tensor
    trust: UnitInterval
    axes: Tensor | None
    prior_precision: Tensor

    def __init__(
        self,
        prior: GaussianPrior,
        *,
        empirical_mean: Any,
        empirical_std: Any = 0.1,
        lam: float = 0.5,
        learn_empirical: bool = False,
    ) -> None:
        super().__init__(prior)
        mean = weight_vector("empirical_mean", empirical_mean, prior.size).to(prior.mean)
        std = standard_deviations("empirical_std", empirical_std, prior.size).to(prior.mean)
        if std.ndim and not prior.is_diagonal:
            raise ValueError("Under a prior with covariance=, empirical_std must be one number.")
        self.trust = UnitInterval(lam).to(prior.mean)
        for name, value in (("empirical_mean", mean), ("empirical_log_std", std.log())):
            if learn_empirical:
                self.register_parameter(name, nn.Parameter(value))
            else:
                self.register_buffer(name, value)
        # Along the prior's principal axes every member of the family is diagonal.
        axes, prior_std = None, prior.scale()
        if not prior.is_diagonal:
            vectors, prior_std, _ = torch.linalg.svd(prior.scale())
            axes = vectors.contiguous()
        self.register_buffer("axes", axes)
        self.register_buffer("prior_precision", prior_std**-2)

    @property
    def lam(self) -> Tensor:
        """λ, a scalar tensor in [0, 1]. Assign a number to move it."""
        return self.trust()

    @lam.setter
    def lam(self, value: float) -> None:
        self.trust.assign(value)

    @property
    def mean(self) -> Tensor:
        share = self.lam * self.prior_precision / self._precision()
        gap = self.prior.mean - self.empirical_mean
        pull = share * gap if self.axes is None else self.axes @ (share * (gap @ self.axes))
        return self.empirical_mean + pull

    def scale(self) -> Tensor:
        std = self._precision().rsqrt()
        return std if self.axes is None else self.axes * std

    def log_volume(self) -> Tensor:
        return -self._precision().log().sum() / 2

    @torch.no_grad()
    def start_at(self, target: PrecisionForm) -> bool:
        """If θ̂ and σ̂ are learnt, give them about the target's spread and exactly its mean."""
        if not (self.empirical_mean.requires_grad and self.empirical_log_std.requires_grad):
            return False
        precision = target.precision if target.precision.ndim == 1 else target.precision.diagonal()
        wanted = precision if self.empirical_log_std.ndim else precision.mean()
        self.empirical_log_std.copy_(-wanted.log() / 2)
        odds = self.lam * self.prior_precision / wanted.to(self.prior_precision)
        mean = target.mean.to(self.empirical_mean)
        gap = mean - self.prior.mean
        push = odds * gap if self.axes is None else self.axes @ (odds * (gap @ self.axes))
        self.empirical_mean.copy_(mean + push)
        return False

    def _precision(self) -> Tensor:
        return self.lam * self.prior_precision + (-2 * self.empirical_log_std).exp()
