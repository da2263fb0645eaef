"""What the three losses share: their arguments, named terms, minibatches and feature networks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn

from ..certificates.declarations import Declarations
from ..certificates.reuse import note_training
from ..certificates.sample import Sample, check_together
from ..data.checks import check_count
from ..data.ranges import ReturnRange
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..features.base import as_features
from ..features.constant import WithConstant, with_constant
from ..features.rows import DenseRows
from ..features.timed import with_clock
from ..models.base import Gaussian, Snapshot
from ..models.prior import GaussianPrior, Posterior, by_name, prior_for
from ..models.unit_interval import UnitInterval

Terms = dict[str, Tensor]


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

    Args:
        data: the logged transitions, or a `Sample`, which carries the options below.
        features: a feature map, or any callable from (n, ...) observations to (n, d) features.
        priors: the KL is always taken from the loss's prior, whatever the posterior was built on.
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
        trust: the loss's own λ, if it has one.
    """

    proved: ClassVar[bool] = False
    adds_constant: ClassVar[bool] = False
    trust: UnitInterval | None

    def __init__(
        self,
        data: Transitions | TransitionStream | Sample,
        features: Callable[[Tensor], Any],
        priors: Sequence[GaussianPrior],
        **options: Any,
    ) -> None:
        super().__init__()
        own = isinstance(data, Sample)
        if not own and "gamma" not in options:
            raise TypeError(f"{type(self).__name__} needs the discount, as gamma=.")
        self.sample = (
            data if isinstance(data, Sample) else Sample.of(data, Declarations.check(**options))
        )
        sample, self.declared = self.sample, self.sample.declared
        if not own:
            check_together(sample, [sample])
            features = by_name(features, priors, sample.source.vocabulary)
        self.features = with_clock(as_features(features, sample.probe), sample.clock)
        if self.adds_constant or any(
            isinstance(p, GaussianPrior) and isinstance(p.features, WithConstant) for p in priors
        ):
            self.features = with_constant(self.features)
        self.priors: Any = nn.ModuleList(
            prior_for(self.features, p).to(sample.device) for p in priors
        )
        self.register_module("trust", None)
        # A plain function may hide a network, which only its output gives away.
        with torch.enable_grad():
            probe = None if own else self.features.encode(sample.example.data.observations)
        self._hides_network = (
            isinstance(probe, DenseRows) and probe.matrix.requires_grad
        ) and not self.features.trainable
        self.was_trainable, self._direct = self.trainable, not own

    @property
    def prior(self) -> GaussianPrior:
        """The first prior."""
        return self.priors[0]

    @property
    def device(self) -> torch.device:
        """Where the loss is computed."""
        return self.prior.mean.device

    @property
    def units(self) -> int:
        """The number of logged units, m. A minibatch is a tensor of numbers below it."""
        return self.sample.census.units - len(self.sample.lost)

    @property
    def trainable(self) -> bool:
        """Whether gradients reach the features."""
        return self._hides_network or self.features.trainable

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
        return self.compute(
            self.snapshot(posterior), None if batch is None else self._checked(batch)
        )

    def snapshot(self, posterior: Gaussian) -> Snapshot:
        """A checked posterior as it stands, in float64 on the loss's device."""
        if not isinstance(posterior, Gaussian):
            raise ValueError(f"Pass a posterior, not a {type(posterior).__name__}.")
        if self._direct and torch.is_grad_enabled():
            modules = [*posterior.modules(), *self.features.modules()]
            note_training(modules, self.sample.survey.fingerprint)
        snapshot = Snapshot(posterior, self.device)
        spare = self.adds_constant and isinstance(self.features, WithConstant)
        if snapshot.size not in (self.features.size, self.features.size - spare):
            raise ValueError(
                f"The posterior has {snapshot.size} weights and the loss {self.features.size}. "
                "Build both from one prior, or take loss.posterior()."
            )
        return snapshot

    def batches(self, batch_size: int, *, seed: int = 0) -> Iterator[Tensor]:
        """Endless minibatches of at most ``batch_size`` units; each pass has every unit once."""
        parts = -(-self.units // check_count(batch_size, "batch_size"))
        generator = torch.Generator().manual_seed(seed)
        while True:
            yield from torch.randperm(self.units, generator=generator).tensor_split(parts)

    def required_limits(self) -> ReturnRange:
        """The range of returns, for a loss that cannot do without."""
        limits = self.declared.limits
        if limits is None or limits.width == 0:
            raise ValueError(
                f"{type(self).__name__} needs the range of returns. Pass reward_range=(low, high) "
                "or return_range=(low, high), with low below high."
            )
        return limits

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


def episodes_of(batch: Tensor, starts: Tensor) -> Tensor:
    """The episodes of some units, given each unit's first episode and then their total."""
    sizes = starts[batch + 1] - starts[batch]
    chosen = torch.repeat_interleave(starts[batch] - sizes.cumsum(0) + sizes, sizes)
    return chosen + torch.arange(len(chosen), device=chosen.device)
