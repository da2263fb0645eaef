"""The PAC-Bayes bound on the squared value error, as a loss. docs/losses.md has the proof."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..bellman.windows import windows
from ..bounds.betting import interval_sums, mean_interval
from ..bounds.kl_inverse import kl_upper
from ..certificates.certificate import Certificate
from ..certificates.result import Result
from ..certificates.unit_losses import possible_returns
from ..data.episodes import Episodes
from ..data.hashing import hash_ids
from ..data.transitions import Transitions
from ..features.base import FeatureMap, as_features, frozen, require_fixed
from ..models.base import Gaussian
from ..models.prior import GaussianPrior
from ..models.value import PosteriorValue
from .base import BoundLoss, LossOptions, SteadyMean
from .expected_losses import Targets, encode_targets, expected_losses

_ERROR_SHARE = 0.8  # of δ; the rest is for the interval around the policy's value
_BLOCKS = 64
_NEGLIGIBLE_DISCOUNT = 1e-3
_TYPICAL_LOSS = 0.005  # as a share of B; it only ranks horizons


class PACBayesLoss(BoundLoss[tuple[Targets, Episodes]]):
    """B·kl⁻¹(μZ_n/B, (KL + ln(2√m/δ'))/m), over 1 - γ^h if ``stationary``.

    With probability 1 - δ this bounds the mean squared error of E_μ[clip V] at first states, for
    every posterior μ at once, so it may be descended freely. The prior and the features must have
    been fixed without these data. On a minibatch the value is only an estimate. δ' is 0.8δ;
    `certify` spends the rest on the policy's value.

    Z is the squared gap between a unit's value at its first state and its target. With
    ``stationary=True`` the target bootstraps after ``horizon`` steps; leave the horizon out to have
    it chosen from the episodes' lengths, at a price of ln(h(h + 1)) nats. Otherwise the target is
    the worst return that the unseen tail allows, which draws values toward the middle of that tail.

    The arguments are those of `BoundLoss`. The terms are ``total``, ``empirical`` (the part of the
    total that is due to μZ_n), ``complexity`` (the rest) and ``kl``.

    >>> import pacrl_torch as pacrl
    >>> data = pacrl.Transitions(observations=[[0]] * 900, next_observations=[[0]] * 900,
    ...                          rewards=[0.5] * 900, terminations=[True] * 900)
    >>> prior = pacrl.GaussianPrior([0.5], std=0.01)
    >>> loss = PACBayesLoss(data, pacrl.OneHot(1), prior, gamma=1.0, return_range=(0, 1))
    >>> bound = loss(pacrl.GaussianPosterior(prior))
    >>> round(bound.item(), 3)
    0.009
    >>> bound.backward()
    """

    proved = True

    def __init__(
        self,
        data: Transitions,
        features: Callable[[Tensor], Any],
        prior: GaussianPrior,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(data, features, prior, **options)
        self.required_limits()
        if self.episodes.unknown:
            raise ValueError(f"The bound counts independent units, but {self.episodes.unknown}.")
        self._lost, self._vocabulary = data.lost_episodes, data.vocabulary
        self.confidence = math.log(2 * math.sqrt(self._count) / (self.delta * _ERROR_SHARE))
        if self.stationary and self.horizon is None:
            self.horizon = self._choose_horizon()
            self.confidence += math.log(self.horizon * (self.horizon + 1))
        self.decay = self.gamma**self.horizon if self.stationary and self.horizon else 0.0
        self._steady: SteadyMean | None = None
        if not self.trainable:
            self.summary(None)

    def summarise(self, episodes: Episodes) -> tuple[Targets, Episodes]:
        targets = encode_targets(
            episodes,
            self.features,
            self.required_limits(),
            gamma=self.gamma,
            horizon=self.horizon,
            stationary=self.stationary,
        )
        return targets, episodes

    def compute(self, posterior: Gaussian, batch: Tensor | None) -> dict[str, Tensor]:
        losses, largest = self.unit_losses(posterior, batch), self.required_limits().width ** 2
        if batch is None:
            mean = losses.mean()
        else:
            if self._steady is None:
                with torch.no_grad():
                    self._steady = SteadyMean(self.unit_losses(posterior, None))
            mean = self._steady.update(batch, losses)
        # A joint that may be a restart can hide one unit and misstate another.
        unseen = self._lost + 2 * self.episodes.ambiguous
        mean = (mean * self.units + unseen * largest) / self._count
        kl = self.prior.divergence(posterior)
        share = kl_upper(mean / largest, (kl + self.confidence) / self._count)
        total, empirical = largest * share / (1 - self.decay), mean / (1 - self.decay)
        return {"total": total, "empirical": empirical, "complexity": total - empirical, "kl": kl}

    def unit_losses(self, posterior: Gaussian, batch: Tensor | None = None) -> Tensor:
        """An upper bound on μZ for each unit. A group's loss is the mean over its rollouts."""
        targets, episodes = self.summary(batch)
        return episodes.mean_by_unit(expected_losses(posterior, targets, self.required_limits()))

    @torch.no_grad()
    def certify(self, posterior: Gaussian) -> Result:
        """The function E_μ[clip V], with this loss on all the units as its ``value_error``."""
        features = self._fixed_features()
        self._summary = None  # other weights may have been loaded into the features since
        terms = {name: term.item() for name, term in self.terms(posterior).items()}
        if not math.isfinite(terms["total"]):
            raise ValueError(
                "The posterior has diverged. Descend again with a lower learning rate."
            )
        limits, device = self.required_limits(), self.prior.mean.device
        mean, scale = (
            x.to(device, torch.float64, copy=True) for x in (posterior.mean, posterior.scale())
        )
        function = PosteriorValue(features, mean, scale, limits)
        certificate = Certificate(
            self.delta,
            trivial=limits.width**2 / 4,
            value_error=terms["total"],
            policy_value=self._policy_value(),
            assumptions=self._assumptions(),
            terms=self._causes(terms),
            units=self._count,
            horizon=self.horizon,
        )
        episodes, lam = self.summary(None)[1], getattr(posterior, "lam", None)
        first_states = episodes.data.observations[episodes.starts[episodes.leads]]
        spread = {"std": scale} if scale.ndim == 1 else {"covariance": scale @ scale.T}
        return Result(
            function,
            certificate,
            estimate=function(first_states).mean().item(),
            lam=None if lam is None else lam.item(),
            prior_weights=() if lam is None else (lam.item(),),
            posterior=GaussianPrior(mean, features=features, **spread),
            vocabulary=self._vocabulary,
            probe=episodes.data.observations[:256].clone(),
        )

    @property
    def _count(self) -> int:
        return self.units + self._lost

    def _fixed_features(self) -> FeatureMap:
        if self.trainable or self.was_trainable:
            raise ValueError(
                "The features are or were trainable, so they may have seen these data and the "
                "bound proves nothing. Train them on other data, call requires_grad_(False), and "
                "build a new loss."
            )
        states = self.episodes.data.observations[:8].to(self.prior.mean.device)
        require_fixed(self.features, states, "features")  # as they are, not in evaluation mode
        return as_features(frozen(self.features, states, "features"), states)

    def _causes(self, terms: dict[str, float]) -> dict[str, float]:
        """Share the bound out among its causes, for the advice that a vacuous result gives."""
        targets, episodes = self.summary(None)
        floors = ((targets.highest - targets.lowest) / 2).square() * ~targets.bootstraps
        tails = episodes.mean_by_unit(floors).sum().item() / self._count / (1 - self.decay)
        distance = terms["complexity"] * terms["kl"] / (terms["kl"] + self.confidence)
        return {
            "empirical": terms["empirical"] - tails,
            "unseen_tail": tails,
            "kl": distance,
            "confidence": terms["complexity"] - distance,
        }

    def _policy_value(self) -> tuple[float, float]:
        """An interval from the logged returns alone."""
        limits, episodes = self.required_limits(), self.episodes
        ends = possible_returns(windows(episodes, gamma=self.gamma, horizon=None), limits)
        lowest, highest = (episodes.mean_by_unit(end - limits.low) / limits.width for end in ends)
        unseen = (0, self._lost + episodes.ambiguous)
        lowest, highest = pad(lowest, unseen, value=0.0), pad(highest, unseen, value=1.0)
        # Blocks are dealt at random, in case the rows were sorted by their outcome.
        blocks = hash_ids(torch.arange(len(lowest), device=lowest.device), 0) % _BLOCKS
        sums = interval_sums(lowest, highest, blocks, _BLOCKS)
        low, high = sorted(mean_interval(sums, self.delta * (1 - _ERROR_SHARE)).tolist())
        return limits.low + low * limits.width, limits.low + high * limits.width

    def _assumptions(self) -> tuple[str, ...]:
        limits, joined = self.required_limits(), self.episodes.joined > 0
        lines = {
            "one Markov policy logged all the data, and the observations are Markov states": True,
            f"the return from every reachable state is in [{limits.low:g}, {limits.high:g}]": True,
            "the features and the prior were chosen without these data": True,
            "the trajectories, or their groups, are independent and identically distributed": True,
            "first states are stationary, or the visitation of complete episodes": self.stationary,
            "an episode that starts where a truncated one stopped continues it": joined,
        }
        return tuple(line for line, applies in lines.items() if applies)

    def _choose_horizon(self) -> int:
        """Weigh the contraction that a long horizon buys against the tails of shorter episodes."""
        ample = math.ceil(math.log(_NEGLIGIBLE_DISCOUNT, max(self.gamma, _NEGLIGIBLE_DISCOUNT)))
        cut = self.episodes.lengths[~self.episodes.terminated].sort().values
        horizons = torch.cat([cut, cut.new_tensor([ample])]).clamp_max(ample).unique()
        tails = pad(self.gamma ** (2 * cut.double()) / 4, (1, 0)).cumsum(0) / len(self.episodes)
        kept = 1 - self.gamma ** horizons.double()
        floor = tails[torch.searchsorted(cut, horizons)] + self.confidence / self._count
        return int(horizons[((floor + _TYPICAL_LOSS / kept) / kept).argmin()])
