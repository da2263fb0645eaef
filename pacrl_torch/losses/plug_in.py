"""The bound with estimated constants, as a loss over any Gaussian posterior."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..certificates.sample import Sample
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..features.constant import WithConstant
from ..models.base import Gaussian, PrecisionForm
from ..models.gaussian import GaussianPosterior
from ..models.prior import GaussianPrior, Posterior
from ..models.unit_interval import UnitInterval
from .base import BoundLoss, LossOptions, Phase, Terms
from .dense_equations import DenseEquations
from .equations import Equations, Tested, cholesky, gaussian_cost
from .sparse_equations import SparseEquations
from .statistics import Policy, Statistics, gather_statistics

STRUCTURES = ("auto", "smooth", "sparse", "independent")
# Each scale's logarithm has a prior. Its centre is a share of the variance that values would have
# if every reward lasted for the whole horizon. It is wide below, so that useless shapes can vanish.
USUAL_SCALE, SPREAD_ABOVE, SPREAD_BELOW = 1e-2, 4.0, 20.0
DISTRUST = 3.0  # nats that it costs to drop the priors altogether


class PlugInLoss(BoundLoss):
    """E_μ[-ln p(equations | θ)] + KL(μ ‖ N(c + λ(θ0 - c), K)). It is no certificate.

    The equations are LSTD's, and those of a regression on the returns from first states; see
    `Equations`. c is the best constant function, and K a mixture of shapes. λ and the logarithms of
    K's scales and of the noise are the loss's own parameters, so give an optimiser
    ``[*posterior.parameters(), *loss.parameters()]``, as `descend` does. This λ scales the prior's
    mean, where `LambdaPosterior`'s scales its precision.

    Radial features and callables get an intercept, as a last weight of `posterior`. A posterior
    without that weight is fitted as if the other weights had to stand in for it.

    A call works from moments: its cost does not depend on the number of rows, and it ignores
    ``batch``. The terms are ``total``, ``empirical``, ``kl``, ``scales`` (the cost of the own
    parameters under their wide priors) and ``least`` (the total at the best Gaussian).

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
        super().__init__(data, features, given, **options)
        self._policy, self._steps = policy, options.get("horizon") or 1
        with torch.no_grad():
            self._equations = self._read(structure)
            self._separate = structure == "sparse" and isinstance(self._equations, DenseEquations)
            self._calibrate()
            self._tested = self._equations.tested(self._means, separate=self._separate)
        zeros = self._units.new_zeros
        self.log_scales = nn.Parameter(zeros(len(self._units)))
        self.log_variances = nn.Parameter(zeros(self.features.size * self._separate))
        self.log_noises = nn.Parameter(zeros(len(self._noises)))
        self.share_logits = nn.Parameter(zeros(len(given) * (len(given) > 1)))
        # One unit of each parameter should move the loss by about a nat.
        shift = self._tested.predictions[:, 1:] / self._noises[self._tested.kinds, None].sqrt()
        if given:
            self.trust = UnitInterval(0.5, length=float(shift.norm().clamp(1, 10))).to(self.device)

    @property
    def device(self) -> torch.device:
        return self.sample.device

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
        with torch.no_grad():
            spread = (self._units[0] / self._equations.energy(self._sizes).clamp(min=1e-200)).sqrt()
            start = GaussianPrior(
                self._centre(),
                std=(spread * self._sizes).clamp(1e-100, 1e100),
                features=self.features,
            )
        return GaussianPosterior(start, covariance=covariance)

    def without_constant(self, weights: Tensor) -> Tensor:
        """Weights of the features as they were given: an added intercept becomes its best fit."""
        if not isinstance(self.features, WithConstant):
            return weights
        return weights[:-1] + weights[-1] * self._stand_in

    @cached_property
    def _stand_in(self) -> Tensor:
        steps = self._equations.moments[0]
        gram = steps.phi_phi[:-1, :-1]
        root = cholesky(gram + (1e-9 * gram.diagonal() + 1e-200).diag())
        return torch.cholesky_solve(steps.phi[:-1, None], root)[:, 0]

    def _suited(self, form: PrecisionForm, size: int) -> PrecisionForm:
        """For a posterior of ``size`` weights, which may lack the added intercept."""
        if size == len(form.mean):
            return form
        precision = form.precision[:-1, :-1]
        volume = -cholesky(precision, 1e-15).diagonal().log().sum()
        return PrecisionForm(self.without_constant(form.mean), precision, volume)

    def compute(self, posterior: Gaussian, batch: Tensor | None) -> Terms:
        equations, tested = self._equations, self._tested
        if self.trainable:
            assert isinstance(equations, DenseEquations)
            equations = equations.of_moments(self._statistics().moments)
            tested = equations.tested(self._means, separate=self._separate)
        forms = (self._suited(form, posterior.size) for form in self._condition(equations))
        return self._terms(posterior, self._least(tested), *forms)

    def phases(self, posterior: Posterior) -> Iterator[Phase]:
        """The own parameters first, with the posterior at its best for each; then the posterior."""
        if self.trainable:
            yield from super().phases(posterior)
            return

        @torch.no_grad()
        def settle() -> tuple[Tensor, PrecisionForm, PrecisionForm]:
            prior, best = self._condition(self._equations)
            prior, best = self._suited(prior, posterior.size), self._suited(best, posterior.size)
            posterior.start_at(best)
            return self._least(self._tested), prior, best

        def shown() -> Terms:
            fixed = settle()
            return self._terms(self.snapshot(posterior), *fixed)

        nats: dict[str, Any] = {"tolerance": 1e-7, "slope": 0.05, "batched": False}
        yield Phase([self], lambda _: {"total": self._least(self._tested)}, shown=shown, **nats)
        fixed = settle()
        yield Phase([posterior], lambda _: self._terms(self.snapshot(posterior), *fixed), **nats)

    def _terms(
        self, posterior: Gaussian, least: Tensor, prior: PrecisionForm, best: PrecisionForm
    ) -> Terms:
        """Any posterior costs its divergence from the best one more than that one does."""
        total, kl, scales = (
            least + best.divergence(posterior),
            prior.divergence(posterior),
            self._own(),
        )
        terms = {"total": total, "empirical": total - kl - scales, "kl": kl, "scales": scales}
        return terms | {"least": least}

    def _least(self, tested: Tested) -> Tensor:
        """The loss at its best posterior, up to a constant, on the best-sampled equations."""
        scales, variances, noises = self._scales()
        covariance = torch.tensordot(scales, tested.images, 1) + noises[tested.kinds].diag()
        if tested.matrix is not None:
            covariance = covariance + tested.matrix * variances @ tested.matrix.T
        residual = tested.vector - tested.predictions @ self._mixture()
        unit = self._noises[0]
        return gaussian_cost(residual / unit.sqrt(), covariance / unit) + self._own()

    def _own(self) -> Tensor:
        logs = torch.cat([self.log_scales, self.log_variances, self.share_logits]).to(self.device)
        noises = self._log_noises()
        cost = (
            logs / torch.where(logs > 0, SPREAD_ABOVE, SPREAD_BELOW)
        ).square().sum() / 2 + self._freedom @ (noises + (-noises).expm1())
        return cost + DISTRUST * (1 - self.lam) * bool(self.priors)

    def _log_noises(self) -> Tensor:
        return self.log_noises.to(self.device) * self._freedom.rsqrt().clamp(max=0.3)

    def _scales(self) -> tuple[Tensor, Tensor, Tensor]:
        """The scales of the shapes, those of single weights, and the variances of the noise."""
        scales, own = (
            x.to(self.device).clamp(-40, 40).exp() for x in (self.log_scales, self.log_variances)
        )
        variances = self._units[0] * (own if len(own) else 0 * self._sizes)
        return (
            self._units * scales,
            variances,
            self._noises * self._log_noises().clamp(-15, 40).exp(),
        )

    def _mixture(self) -> Tensor:
        return torch.cat([self._units.new_ones(1), self.prior_weights])

    def _centre(self) -> Tensor:
        return self._means @ self._mixture()

    def _condition(self, equations: Equations) -> tuple[PrecisionForm, PrecisionForm]:
        return equations.condition(self._centre(), *self._scales())

    def _statistics(self) -> Statistics:
        return gather_statistics(
            self.sample, self.features, policy=self._policy, horizon=self._steps
        )

    def _read(self, structure: str) -> Equations:
        found = self._statistics()
        self._sizes = 1 / found.sizes
        if found.moments[0].phi_phi.is_sparse:
            return SparseEquations(found)
        # A prior's spread matters only by its shape, and equal deviations add none.
        own = [
            prior.covariance().to(self.device)
            for prior in self.priors
            if not prior.is_diagonal or prior.variance().max() > 1.01 * prior.variance().min()
        ]
        return DenseEquations(found, self.features, structure, own)

    def _calibrate(self) -> None:
        """Set the best constant, and the units of the scales and of the noise."""
        equations, gamma = self._equations, self.sample.declared.gamma
        steps, one = equations.moments[0], equations.constant
        rate = (one @ (steps.phi_psi @ one) / (one @ steps.phi)).nan_to_num(1, 1, 1)
        horizon = 1 / rate.clamp(min=1 - gamma or 1 / steps.count)
        level = (horizon * (one @ steps.phi_y) / (one @ steps.phi)).nan_to_num(0, 0, 0)
        constant = level * one
        departures = [prior.mean.to(self.device) - constant for prior in self.priors]
        self._means = torch.stack([constant, *departures], 1)
        # The floors lie just above the rounding error of the moments.
        size = steps.y_y / steps.count + sum(map(equations.energy, self._means.T))
        variance = steps.squared_error(constant).clamp(min=0) + 1e-12 * size + 1e-100
        self._units = (USUAL_SCALE * variance * horizon**2).repeat(
            equations.shapes + equations.biases
        )
        kinds = range(len(equations.moments))
        lengths = [
            min(steps.count / each.count, max(float(horizon) / 2, 1)) for each in equations.moments
        ]
        noises = variance * variance.new_tensor(lengths)
        centre = constant + sum(departures) / max(2 * len(departures), 1)
        pilot = equations.condition(centre, self._units, 0 * one, noises)[1].mean
        squares, freedom = zip(*(equations.unexplained(k, pilot) for k in kinds), strict=True)
        levels = [(squares[0] + variance) / (freedom[0] + 1)]  # one more row, in case none is free
        levels += [(squares[k] + levels[0] * lengths[k]) / (freedom[k] + 1) for k in kinds[1:]]
        self._noises = torch.stack(levels) + 1e-12 * size
        self._freedom = variance.new_tensor(freedom) / 2 + 0.5
