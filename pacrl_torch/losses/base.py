"""What the losses share: their arguments, named terms, minibatches and feature networks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn

from ..certificates.declarations import Declarations
from ..certificates.result import consulted_results
from ..certificates.reuse import note_training
from ..certificates.sample import Sample, check_together
from ..data.checks import check_count
from ..data.ranges import ReturnRange
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..features.base import FeatureMap, as_features
from ..features.constant import WithConstant, with_constant
from ..features.discrete import StateAction
from ..features.network import evaluating, untrained
from ..features.rows import DenseRows, Rows
from ..features.timed import with_clock
from ..models.base import Gaussian, Snapshot
from ..models.prior import GaussianPrior, Posterior, by_name, prior_for
from ..models.unit_interval import UnitInterval
from .regression import Regression

Terms = dict[str, Tensor]
OptimizerFactory = Callable[[list[nn.Parameter]], "torch.optim.Optimizer"]


class LossOptions(TypedDict, total=False):
    """The keyword arguments that every loss takes; `BoundLoss` describes them."""

    gamma: float
    reward_range: Sequence[float] | None
    return_range: Sequence[float] | None
    delta: float
    stationary: bool
    horizon: int | None
    finite_horizon: int | None


@dataclass(frozen=True)
class Phase:
    """One part of a descent.

    Attributes:
        modules: whose parameters move.
        terms: the loss on a minibatch, or on everything if given None.
        shown: the terms to report, if ``terms`` leaves some out.
        tolerance, slope: stop once the loss falls by less than this share, or is this flat.
        batched: whether minibatches save any work.
    """

    modules: Sequence[nn.Module]
    terms: Callable[[Tensor | None], Terms]
    shown: Callable[[], Terms] | None = None
    tolerance: float = 1e-11
    slope: float = 0.0
    batched: bool = True


class BoundLoss(nn.Module):
    """A scalar to minimise over a Gaussian posterior, computed in float64.

    A subclass defines `compute`. With fixed features the data is encoded once. A feature network
    is a submodule, so ``loss.parameters()`` lists its weights, and it is run afresh at every call.
    No bound holds while the network trains, so the loss is then that of `CriticLoss`, which learns
    from every visited state.

    Args:
        data: the logged transitions, or a `Sample`, which carries the options below.
        features: a feature map, or any callable from (n, ...) observations to (n, d) features.
        priors: with fixed features the KL is from these, whatever the posterior was built on.
        target: the policy whose action values are fitted, if any.
        gamma: the discount γ.
        reward_range, return_range: either gives the range of returns, whose squared width is B.
        delta: the probability δ that the bound fails.
        stationary: whether first states follow a ρ with ρP ≤ ρ.
        horizon: the steps h in one target.
        finite_horizon: the steps after which the task ends. The weights are then those of
            ``loss.features``, which read the step too.

    Attributes:
        proved: whether the value is a certificate.
        adds_constant: whether features that lack an intercept get one. A prior that has one brings
            it along anyway.
        trains_on_visits: whether a trainable network makes it that of `CriticLoss`.
        trust: the loss's own λ, if it has one.
    """

    proved: ClassVar[bool] = False
    adds_constant: ClassVar[bool] = False
    trains_on_visits: ClassVar[bool] = True
    trust: UnitInterval | None

    def __init__(
        self,
        data: Transitions | TransitionStream | Sample,
        features: Callable[[Tensor], Any],
        priors: Sequence[GaussianPrior],
        target: Any = None,
        /,
        **options: Any,
    ) -> None:
        super().__init__()
        own = isinstance(data, Sample)
        if "policy" in options:
            raise ValueError(
                f"{type(self).__name__} is about the policy that logged the data. For another "
                "policy, use evaluate(data, network, policy=..., train_features=True)."
            )
        if not own and "gamma" not in options:
            raise TypeError(f"{type(self).__name__} needs the discount, as gamma=.")
        self.sample = (
            data if isinstance(data, Sample) else Sample.of(data, Declarations.check(**options))
        )
        sample, self.declared = self.sample, self.sample.declared
        if not own:
            check_together(sample, [sample])
            features = by_name(features, priors, sample.source.vocabulary)
        unscaled = untrained(features)
        self.features, self._policy = self._adapted(features, target)
        if self.adds_constant or any(
            isinstance(p, GaussianPrior) and isinstance(p.features, WithConstant) for p in priors
        ):
            self.features = with_constant(self.features)
        self.priors: Any = nn.ModuleList(
            prior_for(self.features, p).to(sample.device) for p in priors
        )
        self.register_module("trust", None)
        self._hides_network = False
        self._networks: list[nn.Module] = [self.features]
        if not own and not self.features.trainable:
            # A plain function may hide a network, which only a call gives away.
            with torch.enable_grad(), consulted_results() as called:
                rows = self._encode_example()
            self._hides_network = isinstance(rows, DenseRows) and rows.matrix.requires_grad
            self._networks += called.modules
        self.was_trainable, self._direct = self.trainable, not own
        if unscaled and not own:  # these data have set the scales of its inputs
            note_training([], self._networks, sample.survey.fingerprint)

    @property
    def prior(self) -> GaussianPrior:
        """The first prior."""
        return self.priors[0]

    @property
    def device(self) -> torch.device:
        """Where the loss is computed."""
        return self.sample.device

    @property
    def units(self) -> int:
        """A minibatch is a tensor of numbers below this: of units, or of rows if `regresses`."""
        if self.regresses:
            return len(self.regression.visits)
        return self.sample.census.units - len(self.sample.lost)

    @property
    def trainable(self) -> bool:
        """Whether gradients reach the features."""
        return self._hides_network or self.features.trainable

    @property
    def regresses(self) -> bool:
        """Whether the loss is, for now, the regression on every visited state."""
        return self.trains_on_visits and self.trainable

    @cached_property
    def regression(self) -> Regression:
        """That regression."""
        return Regression(self.sample, self.features, self._policy)

    def compute(self, posterior: Gaussian, batch: Tensor | None) -> Terms:
        """The named terms, among them ``total`` and ``kl``."""
        raise NotImplementedError

    def phases(self, posterior: Posterior) -> Iterator[Phase]:
        """How `descend` should go about this loss: by default, over all parameters at once."""
        yield Phase([posterior, self], lambda batch: self.terms(posterior, batch))

    def forward(self, posterior: Gaussian, batch: Any = None) -> Tensor:
        """The loss on all the data, or its estimate from the units numbered in ``batch``."""
        return self.terms(posterior, batch)["total"]

    def terms(self, posterior: Gaussian, batch: Any = None) -> Terms:
        """The loss, as ``total``, and its named parts, each a scalar."""
        self.was_trainable |= self.trainable
        snapshot, batch = self.snapshot(posterior), None if batch is None else self._checked(batch)
        if not self.regresses:
            return self.compute(snapshot, batch)
        terms = self.regression.terms(snapshot.mean, batch)
        prior = posterior.prior if isinstance(posterior, Posterior) else self.prior
        kl = prior.divergence(snapshot)
        total = terms["total"] + self.regression.spread_cost(snapshot, batch) + kl / self.units
        return terms | {"total": total, "kl": kl}

    def snapshot(self, posterior: Gaussian) -> Snapshot:
        """A checked posterior as it stands, in float64 on the loss's device."""
        if not isinstance(posterior, Gaussian):
            raise ValueError(f"Pass a posterior, not a {type(posterior).__name__}.")
        if self._direct and torch.is_grad_enabled():
            note_training([posterior], self._networks, self.sample.survey.fingerprint)
        snapshot = Snapshot(posterior, self.device)
        spare = self.adds_constant and isinstance(self.features, WithConstant)
        if snapshot.size not in (self.features.size, self.features.size - spare):
            raise ValueError(
                f"The posterior has {snapshot.size} weights and the loss {self.features.size}. "
                "Build both from one prior, or take loss.posterior()."
            )
        return snapshot

    def batches(self, batch_size: int, *, seed: int = 0) -> Iterator[Tensor]:
        """Endless minibatches of at most ``batch_size`` of the `units`; each pass has all once."""
        return shuffled(self.units, check_count(batch_size, "batch_size"), seed)

    def required_limits(self) -> ReturnRange:
        """The range of returns, for a loss that cannot do without."""
        limits = self.declared.limits
        if limits is None or limits.width == 0:
            raise ValueError(
                f"{type(self).__name__} needs the range of returns. Pass reward_range=(low, high) "
                "or return_range=(low, high), with low below high."
            )
        return limits

    def _adapted(self, features: Callable[[Tensor], Any], policy: Any) -> tuple[FeatureMap, Any]:
        """The features and the policy, as functions of the sample's states."""
        return with_clock(
            built(features, self.sample.probe, self._observations), self.sample.clock
        ), policy

    def _observations(self) -> Tensor:
        return self.sample.untimed(self.sample.states())

    def _encode_example(self) -> Rows:
        features = self.features
        if self._policy is not None and isinstance(features, StateAction):
            features = features.features
        return features.encode(self.sample.example.data.observations)

    def _checked(self, batch: Any) -> Tensor:
        numbers = torch.as_tensor(batch, device=self.sample.device)
        whole = not numbers.is_floating_point() and numbers.dtype != torch.bool
        if not (whole and numbers.ndim == 1 and len(numbers)) or not (
            0 <= numbers.min() <= numbers.max() < self.units
        ):
            raise ValueError(
                f"batch must list unit numbers from 0 to {self.units - 1}, as loss.batches() does."
            )
        return numbers.long().unique()


def built(features: Any, probe: Tensor, inputs: Callable[[], Tensor]) -> FeatureMap:
    """`as_features`, with any `NeuralFeatures` in them built for the ``inputs``."""
    holder = features if isinstance(features, nn.Module) else nn.Module()
    for part in list(holder.modules()):
        if untrained(part):
            part.build(inputs())
    with evaluating(holder):
        return as_features(features, probe)


def shuffled(count: int, batch_size: int, seed: int) -> Iterator[Tensor]:
    """Endless minibatches of the numbers below ``count``, in passes of nearly equal ones."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator).tensor_split(-(-count // batch_size))


def require_finite(total: Tensor, least: float = math.inf) -> float:
    """The value of a loss that has not diverged from the ``least`` that it has been."""
    if not abs(value := total.item()) < 1e6 * (abs(least) + 1):
        raise ValueError("The descent diverged. Lower the optimiser's learning rate.")
    return value


def episodes_of(batch: Tensor, starts: Tensor) -> Tensor:
    """The episodes of some units, given each unit's first episode and then their total."""
    sizes = starts[batch + 1] - starts[batch]
    chosen = torch.repeat_interleave(starts[batch] - sizes.cumsum(0) + sizes, sizes)
    return chosen + torch.arange(len(chosen), device=chosen.device)
