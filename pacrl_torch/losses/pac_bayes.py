"""The PAC-Bayes bound on the squared value error, as a loss. docs/theory.md has the proof."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..bounds.betting import Bet, best_bound
from ..certificates.certifier import certificate
from ..certificates.checks import objection
from ..certificates.held_out import HeldOut, Outcome
from ..certificates.result import Result, consulted_results, result_of
from ..certificates.reuse import fingerprints_of
from ..certificates.sample import Sample
from ..certificates.targets import Targets
from ..certificates.unit_losses import Predicted
from ..data.transitions import Transitions
from ..features.base import FeatureMap, evaluation_copy, frozen
from ..features.rows import Rows
from ..models.base import Gaussian
from ..models.clipped import Clipped, clipped_normal
from ..models.gaussian import GaussianPosterior
from ..models.prior import Posterior, as_prior
from ..models.value import PosteriorValue
from .base import BoundLoss, LossOptions, Phase, Terms, episodes_of

SPREAD_COST = 0.02  # the share of the pilot's bound that the prior's spread may add
UNBIASED = 1e-4  # the loss, as a share of B, that unseen tails may force on a mean that moves


class Encoded(NamedTuple):
    """First windows, with the features of their first and then, if they bootstrap, last states."""

    cut: Targets
    rows: Rows


class PACBayesLoss(BoundLoss):
    """B·κ·(1 - exp(-X/m))/E b, where X = E Σ -ln(1 - bℓ) + KL + ln(1/δ').

    With probability 1 - δ this bounds the mean squared error of E_μ[clip V] at first states, for
    every posterior μ at once, so it may be descended freely. The prior and the features must have
    been fixed without these data. On a minibatch the value is only an estimate. δ' is 0.6δ;
    `certify` spends the rest on its other claims. The stake b has a posterior too, which is
    always the best one for μ.

    ℓ is the squared gap between a unit's value at its first state and its target. With
    ``stationary=True`` the target bootstraps after ``horizon`` steps, and κ = 1/(1 - γ^h).
    Otherwise κ = 1, and the target is the worst return that the unseen tail allows. Episodes
    with equal first states may bet on the product of their gaps, which holds no noise.

    Args:
        prior: a prior, or the posterior of a first stage on other data.
        pilot: those other data. They choose the horizon, the pairing of rollouts and the stake's
            prior, and narrow the prior's spread until it costs little.

    The other arguments are those of `BoundLoss`. The terms are ``total``, ``empirical`` (the part
    of it that is due to the mean loss), ``complexity`` (the rest) and ``kl``, over the weights.

    >>> import pacrl_torch as pacrl
    >>> data = pacrl.Transitions(observations=[[0]] * 900, next_observations=[[0]] * 900,
    ...                          rewards=[0.5] * 900, terminations=[True] * 900)
    >>> prior = pacrl.GaussianPrior([0.5], std=0.01)
    >>> loss = PACBayesLoss(data, pacrl.OneHot(1), prior, gamma=1.0, return_range=(0, 1))
    >>> bound = loss(pacrl.GaussianPosterior(prior))
    >>> round(bound.item(), 3)
    0.005
    >>> bound.backward()
    """

    proved = True

    def __init__(
        self,
        data: Transitions | Sample,
        features: Callable[[Tensor], Any],
        prior: Gaussian,
        *,
        pilot: Transitions | Sample | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        if not isinstance(data, Transitions | Sample):
            raise ValueError(f"data is a {type(data).__name__}. Pass Transitions.")
        with consulted_results() as sources:
            super().__init__(data, features, [as_prior(prior)], **options)
        sample = self.sample
        self.required_limits()
        if sample.first.unknown:
            raise ValueError(f"The bound counts independent units, but {sample.first.unknown}.")
        if not isinstance(pilot, Sample | None):
            pilot = Sample.of(pilot, self.declared, sample.device)
        self._used = fingerprints_of(sources, prior, features)
        if self._direct:  # `evaluate` has checked the folds that it passes
            self._used += () if pilot is None else (pilot.survey.fingerprint,)
            if reason := objection(sample, [sample], self._used):
                raise ValueError(f"The bound proves nothing here: {reason}.")
        if self._direct and not self.trainable:
            self._outputs = self._feature_outputs()
        self.held_out = HeldOut(sample, pilot)
        self.horizon = self.held_out.horizon
        self._cut = (
            sample.kept(self.horizon)
            if sample.whole is None
            else next(iter(sample.targets(self.horizon)))
        )
        self._unit_starts = pad(self._cut.grouping[2].cumsum(0), (1, 0))
        self._encoded: Encoded | None = None
        self._latest: Tensor | None = None
        self._stakes = None if pilot is None else self._consult(pilot)

    @property
    def device(self) -> torch.device:
        """This loss follows ``to``, and takes its windows along."""
        return self.prior.mean.device

    def posterior(self, covariance: Any = "diagonal") -> GaussianPosterior:
        """A posterior to descend, which starts at the prior.

        Its mean is frozen if the loss would mislead it: toward the middle of unseen tails, or
        toward flat values where windows bootstrap.
        """
        posterior, held = GaussianPosterior(self.prior, covariance=covariance), self.held_out
        cut = (held.pilot or held.sample).kept(self.horizon)
        unseen = (cut.possible.diff() / 2 / held.limits.width).square().mean()
        posterior.shift.requires_grad_(self.trainable or bool(unseen <= UNBIASED))
        return posterior

    def phases(self, posterior: Posterior) -> Iterator[Phase]:
        (phase,) = super().phases(posterior)
        # After a first stage there is little left to gain.
        yield phase if self._stakes is None else replace(phase, tolerance=1e-4)

    def compute(self, posterior: Gaussian, batch: Tensor | None) -> Terms:
        kl, held = self.prior.divergence(posterior), self.held_out
        bet = self._bet(self._sums(posterior, batch), kl)
        total = held.error_bound(bet)
        empirical = held.limits.width**2 * bet.loss / (bet.units * bet.rate)
        return {"total": total, "empirical": empirical, "complexity": total - empirical, "kl": kl}

    def unit_powers(self, posterior: Gaussian, batch: Tensor | None = None) -> Tensor:
        """Bounds on the `HeldOut.unit_powers` of each unit under the posterior."""
        if batch is not None:
            needed = batch
            if self.held_out.matches:
                needed = torch.cat([batch, self._cut.partners[batch]]).unique()
            encoded = self._encode(self._cut[episodes_of(needed, self._unit_starts)])
            return self._powers(encoded, posterior)[torch.isin(needed, batch)]
        if self._encoded is None or self._encoded.cut.units.device != self.device:
            self._encoded = self._encode(self._cut)
        return self._powers(self._encoded, posterior)

    @torch.no_grad()
    def outcome(self, posterior: Gaussian) -> Outcome:
        """The bets on a posterior, for `certificate`, with the very features that it returns."""
        features, held = self._fixed_features(), self.held_out
        snapshot = self.snapshot(posterior)
        encoded, kl = self._encode(self._cut, features), self.prior.divergence(snapshot)

        def bet(gaussian: Gaussian, kl: Tensor | float) -> Bet:
            return self._bet(self._powers(encoded, gaussian).sum(0) + len(self.sample.lost), kl)

        bets = {"value_error": bet(snapshot, kl)}
        if not bets["value_error"].cost.isfinite():
            raise ValueError(
                "The posterior has diverged. Descend again with a lower learning rate."
            )
        function, fixed = (
            PosteriorValue(features, each.mean.clone(), each.scale().clone(), held.limits)
            for each in (snapshot, self.prior)
        )
        # An anchor must not depend on the units, so it comes from the prior's function.
        if held.pilot is not None and held.bootstraps:
            bets["anchor"] = bet(self.prior, 0.0)

        def predict(states: Tensor) -> Predicted:
            found = self._predict(features.encode(states.to(self.device)), snapshot)[1]
            return Predicted(*(part.to(states.device) for part in found if part is not None))

        return Outcome(held, function, bets, fixed, predict, float(kl))

    @torch.no_grad()
    def certify(self, posterior: Gaussian) -> Result:
        """The function E_μ[clip V], with this loss on all the units as its ``value_error``.

        Both are of the features in evaluation mode, which turns dropout off.
        """
        outcome = self.outcome(posterior)
        function, stated = certificate([outcome], fixed="the features, the prior, any pilot")
        assert isinstance(function, PosteriorValue)
        trust = posterior.trust if isinstance(posterior, Posterior) else None
        return result_of(
            self.sample,
            function,
            stated,
            fitted=False,
            prior_weights=() if trust is None else (trust().item(),),
            posterior=as_prior(
                self.snapshot(posterior), features=evaluation_copy(function.features)
            ),
            fingerprints=(
                *self._used,
                *fingerprints_of((), posterior),
                self.sample.survey.fingerprint,
            ),
        )

    def _bet(self, sums: Tensor, kl: Tensor | float) -> Bet:
        return self.held_out.bet(sums, None if self._stakes is None else self._stakes.to(sums), kl)

    def _sums(self, posterior: Gaussian, batch: Tensor | None) -> Tensor:
        """Over all units, the lost ones too.

        A nonlinear function of a minibatch's sums has a biased gradient, and descent on it settles
        in the wrong place. So each unit's latest powers are kept, and their sums are given the
        minibatch's gradient. Once the posterior has settled, that is unbiased.
        """
        found, lost = self.unit_powers(posterior, batch), len(self.sample.lost)
        if batch is None:
            return found.sum(0) + lost
        if self._latest is None:
            with torch.no_grad():
                self._latest = self.unit_powers(posterior)
        self._latest = self._latest.to(found.device).index_put_(
            (batch.to(found.device),), found.detach()
        )
        fresh = found.mean(0) * self.units
        return self._latest.sum(0) + lost + (fresh - fresh.detach())

    def _encode(self, cut: Targets, features: FeatureMap | None = None) -> Encoded:
        if cut.units.device != self.device:
            cut = Targets.join([cut], lambda column: column.to(self.device))
        states = torch.cat([cut.starts, cut.ends]) if self.held_out.bootstraps else cut.starts
        return Encoded(cut, (features or self.features).encode(states))

    def _predict(
        self, rows: Rows, posterior: Gaussian, narrowing: float = 1.0
    ) -> tuple[Clipped, Predicted]:
        limits, variance = self.held_out.limits, narrowing * posterior.row_variance(rows)
        value = clipped_normal(rows @ posterior.mean, variance, limits.low, limits.high)
        deviation = value.variance.clamp(min=1e-200).sqrt()
        fourth = torch.minimum(math.sqrt(12) * variance, limits.width * deviation)
        return value, Predicted(limits.clip(value.mean), deviation, fourth)

    def _powers(self, encoded: Encoded, posterior: Gaussian, narrowing: float = 1.0) -> Tensor:
        """Clipping hides a value that lies far outside the range from the gradient.

        So each loss gains 2·E[overshoot]·(distance from the end overshot to the possible returns),
        which continues the square along its tangent.
        """
        limits, cut = self.held_out.limits, encoded.cut
        value, both = self._predict(encoded.rows, posterior, narrowing)
        first, *last = map(Predicted, *(part.split(len(cut)) for part in both if part is not None))
        (lowest, highest), above, below = cut.possible.T, value.above, value.below
        extra = above[: len(cut)] * (limits.high - highest) + below[: len(cut)] * (
            lowest - limits.low
        )
        return self.held_out.unit_powers(cut, first, last[0] if last else None, 2 * extra)

    @torch.no_grad()
    def _consult(self, pilot: Sample) -> Tensor | None:
        """Narrow the prior, and return the stake's prior, both from the pilot's losses."""
        held, cut = self.held_out, pilot.kept(self.horizon)
        if not len(cut):
            return None
        encoded, lost = self._encode(cut), pilot.kept_lost
        if self.features.sparse and self.prior.is_diagonal:
            # Weights that the pilot hardly uses are the widest, and other units will use them.
            usual = self.prior.row_variance(encoded.rows)[: len(cut)].mean() / self.features.entries
            self.priors[0] = self.prior.narrowed(
                (usual / self.prior.variance()).clamp(1e-60, 1).sqrt()
            )

        def sums(narrowing: float) -> Tensor:
            return self._powers(encoded, self.prior, narrowing).sum(0) + lost

        def bound(found: Tensor) -> float:
            nats = held.confidence("value_error")
            return best_bound(found * held.units / found[0], nats, held.leverages)

        narrowing, least, found = 1.0, max(bound(sums(0.0)), 1e-12), sums(1.0)
        while (excess := bound(found) / least - 1) > SPREAD_COST and narrowing > 1e-30:
            narrowing *= 0.7 * SPREAD_COST / excess
            found = sums(narrowing)
        self.priors[0] = self.prior.narrowed(math.sqrt(narrowing))
        return held.stakes(found)

    def _fixed_features(self) -> FeatureMap:
        if self.trainable or self.was_trainable:
            raise ValueError(
                "The features are or were trainable, so they may have seen these data and the "
                "bound proves nothing. Train them on other data, call requires_grad_(False), and "
                "build a new loss."
            )
        if not self._direct:  # `evaluate` passes features that it has checked
            return evaluation_copy(self.features)
        if (self._feature_outputs() - self._outputs).abs().max() > 1e-5 * self._outputs.abs().max():
            raise ValueError(
                "The features have changed since this loss was built, so they may have been "
                "trained on these data. Train them on other data, and then build a new loss."
            )
        states = self.sample.first.data.observations[:8].to(self.device)
        return frozen(self.features, states, "features")

    @torch.no_grad()
    def _feature_outputs(self) -> Tensor:
        """A mixture of all the features, at some of the logged states."""
        states = self.sample.first.data.observations
        mixture = torch.arange(self.features.size, device=self.device).double().cos()
        spread = states[:: max(len(states) // 256, 1)].to(self.device)
        return evaluation_copy(self.features).values(spread, mixture).cpu()
