"""Theorem 3 of Fard, Pineau and Szepesvári (2011), as a loss."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from ..bellman.moments import Moments, td_moments
from ..bellman.solver import solve_lstd
from ..bellman.variance import VarianceTerm, co_estimated_variance, double_sampled_variance
from ..bellman.windows import windows
from ..bounds.concentration import theorem1_bound
from ..data.checks import check_at_least
from ..data.episodes import Episodes
from ..data.transitions import Transitions
from ..models.base import Gaussian
from ..models.prior import GaussianPrior
from .base import BoundLoss, LossOptions, episodes_of

_ESTIMATES = ("double_sampled", "co_estimated")


class Theorem3Loss(BoundLoss):
    """The paper's bound: (μR_n + s·sqrt((ln(c/δ) + KL)/(c - 1)) - μΓ)/(1 - γ^h)².

    The theorem assumes bounded value functions, which a Gaussian does not give, and stationary
    states. So this is the paper's figure and no certificate. With fixed features a call works
    from moments, its cost does not depend on the number of rows, and ``batch`` is not needed.

    Args:
        constants: where s and c come from.
            ``"proved"``: s = B, and c = m/2 for m independent trajectories of one length, or
            n/(2τ) for n steps of a chain.
            ``"estimated"``: the same c, and for s the standard deviation of a unit's loss at the
            LSTD solution.
            ``(c1, c2)``: the printed form, s = 1 and c = n/(V_max²·c1), with ln c2 added to KL.
        forgetting_time: τ, if the rows come from one chain.
        variance: Γ. None leaves it out, which is exact without noise and errs upward otherwise.
            Else ``known_variance(...)``, ``"double_sampled"`` or ``"co_estimated"``. No more than
            μR_n is ever subtracted, or a free mean could drive the loss down without limit.
        horizon: 1 by default, as printed. Longer targets stop short at an episode's end.

    The other arguments are those of `BoundLoss`. The terms are ``total``, ``empirical`` (μR_n),
    ``complexity``, ``variance`` (μΓ) and ``kl``.

    >>> import pacrl_torch as pacrl
    >>> data = pacrl.Transitions(observations=[[0]] * 9, next_observations=[[0]] * 9,
    ...                          rewards=[0.5] * 9, episode_ids=list(range(9)))
    >>> prior = pacrl.GaussianPrior([0.0], std=0.1)
    >>> loss = Theorem3Loss(data, pacrl.OneHot(1), prior, gamma=0.5, reward_range=(0, 1))
    >>> loss(pacrl.LambdaPosterior(prior, empirical_mean=[1.0])).backward()
    """

    trains_on_visits = False

    def __init__(
        self,
        data: Transitions,
        features: Callable[[Tensor], Any],
        prior: GaussianPrior,
        *,
        constants: str | Sequence[float] = "proved",
        forgetting_time: float | None = None,
        variance: str | VarianceTerm | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        if not isinstance(data, Transitions):
            raise ValueError(f"data is a {type(data).__name__}. Pass Transitions.")
        super().__init__(data, features, [prior], **options)
        self.episodes, self.gamma = self.sample.first, self.declared.gamma
        self._summary: tuple[Moments, VarianceTerm | None] | None = None
        if self.gamma == 1:
            raise ValueError("Theorem 3 divides by 1 - gamma. For gamma = 1 use PACBayesLoss.")
        if not (variance is None or isinstance(variance, VarianceTerm) or variance in _ESTIMATES):
            raise ValueError(
                f"variance is {variance!r}. Pass None, known_variance(...), "
                '"double_sampled" or "co_estimated".'
            )
        if isinstance(variance, VarianceTerm) and len(variance.linear) != self.prior.size:
            raise ValueError(
                f"variance is for {len(variance.linear)} features, but there are {self.prior.size}."
            )
        self.variance, self.steps = variance, self.declared.horizon or 1
        self.scale, self.rate, self.log_factor = self._constants(constants, forgetting_time)
        if not self.rate > 1:
            raise ValueError(
                f"Theorem 3 needs c > 1, but these data give c = {self.rate:.3g}. Use more "
                "trajectories; for one long trajectory, pass its forgetting_time."
            )
        if not self.trainable:
            self.summary(None)

    def summary(self, batch: Tensor | None) -> tuple[Moments, VarianceTerm | None]:
        """The moments and the variance term of a minibatch, or of everything."""
        episodes = self.episodes
        if batch is not None:
            leads = torch.cat([episodes.leads, episodes.leads[:1]]).nonzero().squeeze(1)
            return self._summarise(episodes.select(episodes_of(batch, leads)))
        if self.trainable:
            self._summary = None
            return self._summarise(episodes)
        self._summary = self._summary or self._summarise(episodes)
        return self._summary

    def _summarise(self, episodes: Episodes) -> tuple[Moments, VarianceTerm | None]:
        options: dict[str, Any] = {"gamma": self.gamma, "horizon": self.steps}
        moments = td_moments(episodes.data, self.features, **options)
        if self.variance == "co_estimated":
            return moments, co_estimated_variance(moments)
        if self.variance == "double_sampled":
            return moments, double_sampled_variance(episodes, self.features, **options)
        if isinstance(self.variance, VarianceTerm):
            return moments, self.variance.to(episodes.starts.device)
        return moments, None

    def compute(self, posterior: Gaussian, batch: Tensor | None) -> dict[str, Tensor]:
        if not self.trainable or self.variance is not None:
            batch = None  # moments are cheaper, and a minibatch would bias the variance term
        moments, term = self.summary(batch)
        mean = posterior.mean
        empirical = moments.squared_error(mean) + posterior.trace(moments.psi_psi) / moments.count
        if batch is not None:  # divide by the expected number of rows, not by this batch's
            empirical = (
                empirical * moments.count * self.units / len(batch) / len(self.episodes.data)
            )
        variance = torch.zeros_like(empirical)
        if term is not None:
            variance = torch.minimum(term(mean) + posterior.trace(term.quadratic), empirical)
        kl = self.prior.divergence(posterior)
        deviation = theorem1_bound(kl + self.log_factor, rate=self.rate, delta=self.declared.delta)
        complexity = self.scale * deviation
        return {
            "total": (empirical + complexity - variance) / (1 - self.gamma**self.steps) ** 2,
            "empirical": empirical,
            "complexity": complexity,
            "variance": variance,
            "kl": kl,
        }

    def _constants(
        self, constants: str | Sequence[float], forgetting_time: float | None
    ) -> tuple[float, float, float]:
        """s, c and ln c2."""
        rows = len(self.episodes.data)
        if (
            not isinstance(constants, str)
            and isinstance(constants, Sequence)
            and len(constants) == 2
        ):
            limits = self.required_limits()
            first = check_at_least(float(constants[0]), 1e-300, "c1")
            largest = max(abs(limits.low), abs(limits.high))
            return (
                1.0,
                rows / (largest**2 * first),
                math.log(check_at_least(float(constants[1]), 1, "c2")),
            )
        if constants not in ("proved", "estimated"):
            raise ValueError(f'constants is {constants!r}. Pass "proved", "estimated" or (c1, c2).')
        if forgetting_time is not None:
            check_at_least(forgetting_time, 1, "forgetting_time")
            owners, memory = torch.arange(rows, device=self.episodes.starts.device), forgetting_time
        elif self.episodes.unknown:
            raise ValueError(f"Theorem 3 counts independent units, but {self.episodes.unknown}.")
        else:
            owners, memory = self.episodes.leads.cumsum(0)[self.episodes.owner] - 1, 1.0
        sizes = owners.bincount().double()
        # Units of unequal length have unequal weights, and count for fewer.
        rate = rows**2 / float(sizes @ sizes) / (2 * memory)
        if constants == "proved":
            return self.required_limits().width ** 2, rate, 0.0
        losses = self._squared_residuals()
        swings = torch.zeros_like(sizes).index_add_(0, owners, losses - losses.mean())
        return float(swings.norm() / sizes.norm()), rate, 0.0

    @torch.no_grad()
    def _squared_residuals(self) -> Tensor:
        """(n,) each row's loss at the LSTD solution."""
        data, (moments, _) = self.episodes.data, self.summary(None)
        weights = solve_lstd(moments.phi_psi, moments.phi_y, ridge=0.01)
        cut = windows(self.episodes, gamma=self.gamma, horizon=self.steps, every_step=True)
        ahead = self.features.values(data.next_observations, weights)[cut.last]
        values = self.features.values(data.observations, weights)
        return (cut.returns + cut.discounts * ahead - values).square()
