"""The bound with estimated constants, as a loss over any Gaussian posterior."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..bellman.sums import SMALL
from ..certificates.sample import Sample
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..features.constant import WithConstant
from ..models.base import Gaussian, PrecisionForm, cholesky
from ..models.gaussian import GaussianPosterior
from ..models.prior import GaussianPrior, Posterior
from ..models.unit_interval import UnitInterval
from .base import BoundLoss, LossOptions, Phase, Terms
from .inference import Inference, gaussian_cost
from .statistics import Policy, gather_statistics

STRUCTURES = ("auto", "smooth", "sparse", "independent")
# Each scale's logarithm has a prior. Its centre is a share of the variance that values would have
# if every reward lasted for the whole horizon.
USUAL_SCALE, SPREAD = 5e-3, 5.0
DISTRUST = 4.0  # nats that it costs to drop the priors altogether


class PlugInLoss(BoundLoss):
    """E_μ[-ln p(equations | θ)] + KL(μ ‖ N(c + λ(θ0 - c), K)). It is no certificate.

    The equations are LSTD's, and those of a regression on the returns from first states; see
    `Equations`. c is the best constant function, and K a mixture of shapes. λ and the logarithms of
    K's scales and of the noise are the loss's own parameters, so give an optimiser
    ``[*posterior.parameters(), *loss.parameters()]``, as `descend` does. This λ scales the prior's
    mean, where `LambdaPosterior`'s scales its precision.

    Radial features and callables get an intercept, as a last weight of `posterior`. A posterior
    without that weight is fitted as if the other weights had to stand in for it.

    The data is read once. A call then works from its sums, and ignores ``batch``. The terms are
    ``total``, ``empirical``, ``kl``, ``scales`` (the cost of the own parameters under their wide
    priors) and ``least`` (the total at the best Gaussian).

    Args:
        prior: none, one or several, which then share λ.
        structure: how the weights may depart from the prior's mean: ``auto``, ``smooth``,
            ``sparse`` or ``independent``.
        policy: (n, actions) probabilities of a target policy, with `StateAction` features.

    The other arguments are those of `BoundLoss`; no range is needed, and ``data`` may be a stream.

    >>> import pacrl_torch as pacrl
    >>> data = pacrl.Transitions(observations=[0, 1], next_observations=[1, 0], rewards=[0.0, 1.0])
    >>> prior = pacrl.GaussianPrior([1.0, 1.0], std=0.5)
    >>> loss = PlugInLoss(data, pacrl.OneHot(2), prior, gamma=0.5)
    >>> loss(pacrl.GaussianPosterior(prior)).backward()
    """

    adds_constant = True

    def __init__(
        self,
        data: Transitions | TransitionStream | Sample,
        features: Callable[[Tensor], Any],
        prior: GaussianPrior | Sequence[GaussianPrior] | None = None,
        *,
        structure: str = "auto",
        policy: Policy | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        if structure not in STRUCTURES:
            raise ValueError(f"structure is {structure!r}. Use one of {', '.join(STRUCTURES)}.")
        given = [] if prior is None else prior if isinstance(prior, Sequence) else [prior]
        super().__init__(data, features, given, policy, **options)
        with torch.no_grad():
            self._inference = self._read(structure, options.get("horizon") or 1)
            self._calibrate()
        self.log_scales = nn.Parameter(torch.zeros_like(self._units))  # the noises' come last
        self.share_logits = nn.Parameter(self._units.new_zeros(len(given) * (len(given) > 1)))
        if given:  # one unit of each parameter should move the loss by about a nat
            length = float(self._departures.norm().clamp(1, 10))
            self.trust = UnitInterval(0.5, length=length).to(self.device)

    @property
    def lam(self) -> Tensor:
        """λ in [0, 1]; 0 without a prior. Assign a number to move it."""
        return self._units.new_zeros(()) if self.trust is None else self.trust().to(self.device)

    @lam.setter
    def lam(self, value: float) -> None:
        if self.trust is None:
            raise ValueError("Without a prior there is no lam. Pass one to the loss.")
        self.trust.assign(float(value))

    @property
    def prior_weights(self) -> Tensor:
        """(priors,) each prior's part of λ."""
        several = self.share_logits.to(self.device).softmax(0)
        return self.lam * (several if len(several) else self._units.new_ones(len(self.priors)))

    def posterior(self, covariance: Any = "diagonal") -> GaussianPosterior:
        """A posterior to descend, which starts at the prior's mean on the scale of the values."""
        found = self._inference.found
        with torch.no_grad():
            steps, equal = found.sums[0], (1 / found.sizes[found.used]).repeat(found.actions)
            energy = max(float(steps.energy(equal)) / steps.count, 1e-200)
            std = (self._noise * self._units[0] / energy).sqrt() / found.sizes.repeat(found.actions)
            start = GaussianPrior(
                self._centre(), std=std.clamp_(1e-100, 1e100), features=self.features
            )
        return GaussianPosterior(start, covariance=covariance)

    def without_constant(self, weights: Tensor) -> Tensor:
        """Weights of the features as they were given: an added intercept becomes its best fit."""
        if not isinstance(self.features, WithConstant):
            return weights
        return weights[:-1] + weights[-1] * self._stand_in

    @cached_property
    def _stand_in(self) -> Tensor:
        """The other weights' best fit to the intercept, among the leading test functions."""
        steps, tests = self._inference.found.sums[0], self._inference.equations[0].tests
        # The moments of the test functions without their intercepts follow from those with them.
        sums, last = steps.phi @ tests, tests[-1]
        gram = (
            torch.ones_like(last).diag() - sums.outer(last) - last.outer(sums - steps.count * last)
        )
        root = cholesky(gram + (1e-9 * (1 + gram.diagonal())).diag())
        return tests[:-1] @ torch.cholesky_solve((sums - steps.count * last)[:, None], root)[:, 0]

    def _forms(self, posterior: Gaussian) -> tuple[PrecisionForm, PrecisionForm]:
        """The prior and the best Gaussian, for a posterior that may lack the added intercept."""
        dense = self.features.size <= SMALL or posterior.scale().ndim == 2
        scales = (self._noise * self._scales()[1]).tensor_split([-len(self._freedom)])
        prior, best = self._inference.condition(self._centre(), *scales, dense=dense)
        if posterior.size == self.features.size:
            return prior, best
        return self._without_constant(prior), self._without_constant(best)

    def _without_constant(self, form: PrecisionForm) -> PrecisionForm:
        precision = form.precision[(slice(-1),) * form.precision.ndim]
        return PrecisionForm(self.without_constant(form.mean), precision)

    def compute(self, posterior: Gaussian, batch: Tensor | None) -> Terms:
        """Any posterior costs its divergence from the best one more than that one does."""
        least, scales = self._least(), self._own(self._scales()[0])
        kl, excess = (form.divergence(posterior) for form in self._forms(posterior))
        terms = {"total": least + excess, "empirical": least + excess - kl - scales, "kl": kl}
        return terms | {"scales": scales, "least": least}

    def phases(self, posterior: Posterior) -> Iterator[Phase]:
        """The own parameters first, with the posterior at its best for each; then the posterior."""

        def shown() -> Terms:
            posterior.start_at(self._forms(posterior)[1])
            return self.terms(posterior)

        nats: dict[str, Any] = {"tolerance": 1e-6, "slope": 0.15, "batched": False}
        yield Phase([self], lambda _: {"total": self._least()}, shown=shown, **nats)
        with torch.no_grad():
            least, best = self._least(), self._forms(posterior)[1]
            moving = [] if posterior.start_at(best) else [posterior]

        def total(_: Tensor | None) -> Terms:
            return {"total": least + best.divergence(self.snapshot(posterior))}

        yield Phase(moving, total, shown=lambda: self.terms(posterior), **nats)

    def _least(self) -> Tensor:
        """The loss at its best posterior, up to a constant, on the best-sampled equations."""
        logs, scales = self._scales()
        spread = self._inference.spread(*scales.tensor_split([-len(self._freedom)]))
        residual = self._residual
        if self.trust is not None:
            residual = residual - self._departures @ self.prior_weights
        return gaussian_cost(residual, spread) + self._own(logs)

    def _own(self, logs: Tensor) -> Tensor:
        """The scales have log-normal priors, and the noises inverse gamma ones."""
        shapes, noises = logs.tensor_split([-len(self._freedom)])
        if len(self.share_logits):
            shapes = torch.cat([shapes, self.share_logits.to(self.device)])
        cost = shapes @ shapes / (2 * SPREAD**2) + self._freedom @ (noises + (-noises).expm1())
        return cost if self.trust is None else cost + DISTRUST * (1 - self.lam)

    def _scales(self) -> tuple[Tensor, Tensor]:
        """The logarithms of the scales over their starts, and the scales over the first noise."""
        logs = self.log_scales.to(self.device) * self._paces
        return logs, self._units * logs.clamp(-40, 40).exp()

    def _centre(self) -> Tensor:
        shapes = self._inference.shapes
        centre = shapes.constant.repeat(shapes.actions).mul_(self._level)
        if self.trust is not None:
            centre = (1 - self.lam) * centre
            for prior, weight in zip(self.priors, self.prior_weights, strict=True):
                centre = centre + weight * prior.mean.to(self.device)
        return centre

    def _read(self, structure: str, horizon: int) -> Inference:
        # A prior's spread matters only by its shape, and equal deviations add none.
        shaped = [
            prior
            for prior in self.priors
            if not prior.is_diagonal or prior.variance().max() > 1.01 * prior.variance().min()
        ]
        every = not all(prior.is_diagonal for prior in shaped)
        found = gather_statistics(
            self.sample, self.features, policy=self._policy, horizon=horizon, every=every
        )
        return Inference(found, structure, shaped)

    def _calibrate(self) -> None:
        """Set the best constant, and where the scales and the noises start."""
        inference, gamma = self._inference, self.sample.declared.gamma
        found, steps = inference.found, inference.found.sums[0]
        one = inference.shapes.constant[found.used].repeat(found.actions)
        rate = (one @ (steps.phi_psi @ one) / (one @ steps.phi)).nan_to_num(1, 1, 1)
        horizon = 1 / max(float(rate), 1 - gamma or 1 / steps.count)
        self._level = float((horizon * (one @ steps.phi_y) / (one @ steps.phi)).nan_to_num(0, 0, 0))
        constant = self._level * one
        departures = [prior.mean.to(self.device)[found.weights] - constant for prior in self.priors]
        means = torch.stack([constant, *departures], 1)
        # The floors lie just above the rounding error of the moments.
        floor = 1e-12 * float(steps.y_y + steps.energy(means)) / steps.count + 1e-100
        variance = max(steps.residuals(constant)[0] / steps.count, 0) + floor
        # A reward counts for `horizon` steps, and independent ones add up to that much variance.
        usual, shares = USUAL_SCALE * variance * horizon**2, (1, 1, 1, 1 / horizon, 1, 1)
        counts = zip(shares, inference.shapes.counts, strict=True)
        scales = one.new_tensor([usual * share for share, count in counts for _ in range(count)])
        lengths = [min(steps.count / each.count, max(horizon / 2, 1)) for each in found.sums]
        centre = constant + means[:, 1:].sum(1) / max(2 * len(departures), 1)
        pilot = inference.pilot(centre, scales, variance * one.new_tensor(lengths))
        noises: list[float] = []
        freedoms = []
        for each, length in zip(inference.equations, lengths, strict=True):
            squares, freedom = each.unexplained(pilot)
            guess = length * noises[0] if noises else variance  # one more row, in case none is free
            noises.append((squares + guess) / (freedom + 1) + floor)
            freedoms.append((freedom + 1) / 2)
        self._noise, self._freedom = noises[0], one.new_tensor(freedoms)
        self._units = torch.cat([scales, one.new_tensor(noises)]) / self._noise
        self._paces = torch.cat([torch.ones_like(scales), self._freedom.rsqrt().clamp(max=0.3)])
        predicted = inference.tested @ means / self._noise**0.5
        self._residual = inference.sides / self._noise**0.5 - predicted[:, 0]
        self._departures = predicted[:, 1:]
