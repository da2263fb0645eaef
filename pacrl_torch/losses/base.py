"""What the three losses share: their arguments, named terms, minibatches and feature networks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Required, TypedDict, TypeVar

import torch
from torch import Tensor, nn

from ..bellman.windows import check_returns
from ..data.checks import check_count, check_delta, check_gamma
from ..data.episodes import Episodes, find_episodes
from ..data.ranges import ReturnRange
from ..data.transitions import Transitions
from ..features.base import as_features
from ..features.rows import DenseRows
from ..models.base import Gaussian, Snapshot
from ..models.prior import GaussianPrior, copy_prior

Summary = TypeVar("Summary")


class LossOptions(TypedDict, total=False):
    """The keyword arguments that every loss takes; `BoundLoss` describes them."""

    gamma: Required[float]
    reward_range: Sequence[float] | None
    return_range: Sequence[float] | None
    delta: float
    stationary: bool
    horizon: int | None


class BoundLoss(nn.Module, Generic[Summary]):
    """A scalar to minimise over a Gaussian posterior, computed in float64.

    A subclass defines `summarise`, which reduces episodes to what the loss needs, and `compute`.
    With fixed features the summary of all the data is made once. A feature network is a
    submodule, so ``loss.parameters()`` lists its weights, and it is run afresh at every call.

    Args:
        data: the logged transitions.
        features: a feature map, or any callable from (n, ...) observations to (n, d) features.
        prior: the KL is always taken from this prior, whatever the posterior was built on.
        gamma: the discount γ.
        reward_range, return_range: either gives the range of returns, whose squared width is B.
        delta: the probability δ that the bound fails.
        stationary: whether first states follow a ρ with ρP ≤ ρ.
        horizon: the steps h in one target.

    Attributes:
        units: the number of independent units, m. A minibatch is a tensor of numbers below it.
        proved: whether the value is a certificate.
    """

    proved: ClassVar[bool] = False

    def __init__(
        self,
        data: Transitions,
        features: Callable[[Tensor], Any],
        prior: GaussianPrior,
        *,
        gamma: float,
        reward_range: Sequence[float] | None = None,
        return_range: Sequence[float] | None = None,
        delta: float = 0.05,
        stationary: bool = False,
        horizon: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(data, Transitions):
            raise ValueError(f"data is a {type(data).__name__}. Pass Transitions.")
        self.gamma, self.delta, self.stationary = check_gamma(gamma), check_delta(delta), stationary
        if stationary and gamma == 1:
            raise ValueError("stationary=True needs gamma < 1. Leave it out for gamma = 1.")
        self.horizon = None if horizon is None else check_count(horizon, "horizon")
        self.limits = ReturnRange.declare(gamma, reward_range, return_range)
        self.episodes = find_episodes(data)
        if self.limits is not None:
            check_returns(self.episodes, self.limits, self.gamma)
        self.features = as_features(features, data.observations)
        self.prior = copy_prior(prior).to(data.rewards.device)
        self.prior.require_size(self.features.size)
        self._unit_starts = self.episodes.leads.nonzero().squeeze(1)
        self._unit_sizes = self._unit_starts.diff(
            append=self._unit_starts.new_tensor([len(self.episodes)])
        )
        self.units = len(self._unit_starts)
        self._summary: tuple[torch.device, Summary] | None = None
        # A plain function may hide a network, which only its output gives away.
        with torch.enable_grad():
            probe = self.features.encode(data.observations[:2])
        self._hides_network = (
            isinstance(probe, DenseRows) and probe.matrix.requires_grad
        ) and not self.features.trainable
        self.was_trainable = self.trainable

    @property
    def trainable(self) -> bool:
        """Whether gradients reach the features."""
        return self._hides_network or self.features.trainable

    def summarise(self, episodes: Episodes) -> Summary:
        """Reduce the episodes of some whole units, encoding their features."""
        raise NotImplementedError

    def compute(self, posterior: Gaussian, batch: Tensor | None) -> dict[str, Tensor]:
        """The named terms, among them ``total`` and ``kl``, from ``self.summary(batch)``."""
        raise NotImplementedError

    def forward(self, posterior: Gaussian, batch: Any = None) -> Tensor:
        """The loss on all the data, or its estimate from the units numbered in ``batch``."""
        return self.terms(posterior, batch)["total"]

    def terms(self, posterior: Gaussian, batch: Any = None) -> dict[str, Tensor]:
        """The loss, as ``total``, and its named parts, each a scalar."""
        if not isinstance(posterior, Gaussian):
            raise ValueError(f"Pass a posterior, not a {type(posterior).__name__}.")
        snapshot = Snapshot(posterior, self.prior.mean.device)
        if snapshot.size != self.prior.size:
            raise ValueError(
                f"The posterior has {snapshot.size} weights and the loss {self.prior.size}. "
                "Build both from one prior."
            )
        return self.compute(snapshot, None if batch is None else self._checked(batch))

    def batches(self, batch_size: int, *, seed: int = 0) -> Iterator[Tensor]:
        """Endless minibatches of at most ``batch_size`` units; each pass has every unit once."""
        parts = -(-self.units // check_count(batch_size, "batch_size"))
        generator = torch.Generator().manual_seed(seed)
        while True:
            yield from torch.randperm(self.units, generator=generator).tensor_split(parts)

    def summary(self, batch: Tensor | None) -> Summary:
        """`summarise` of a minibatch, or of everything."""
        device = self.prior.mean.device
        if self.trainable:
            self._summary, self.was_trainable = None, True
        if batch is not None:
            return self.summarise(_moved(self._episodes_of(batch), device))
        if self.trainable:
            return self.summarise(_moved(self.episodes, device))
        if self._summary is None or self._summary[0] != device:
            self._summary = device, self.summarise(_moved(self.episodes, device))
        return self._summary[1]

    def required_limits(self) -> ReturnRange:
        """The range of returns, for a loss that cannot do without."""
        if self.limits is None or self.limits.width == 0:
            raise ValueError(
                f"{type(self).__name__} needs the range of returns. Pass reward_range=(low, high) "
                "or return_range=(low, high), with low below high."
            )
        return self.limits

    def _checked(self, batch: Any) -> Tensor:
        numbers = torch.as_tensor(batch, device=self._unit_starts.device)
        whole = not numbers.is_floating_point() and numbers.dtype != torch.bool
        if not (whole and numbers.ndim == 1 and len(numbers)) or not (
            0 <= numbers.min() <= numbers.max() < self.units
        ):
            raise ValueError(
                f"batch must list unit numbers from 0 to {self.units - 1}, as loss.batches() does."
            )
        return numbers.long().unique()

    def _episodes_of(self, batch: Tensor) -> Episodes:
        sizes = self._unit_sizes[batch]
        chosen = torch.repeat_interleave(self._unit_starts[batch] - sizes.cumsum(0) + sizes, sizes)
        return self.episodes.select(chosen + torch.arange(len(chosen), device=chosen.device))


class SteadyMean:
    """The mean over all units of a quantity that each step sees on a minibatch only.

    A nonlinear function of a minibatch's mean has a biased gradient, and descent on it settles in
    the wrong place. This keeps every unit's latest value, and returns their mean with the
    minibatch's gradient. Once the posterior has settled, the gradient is unbiased.
    """

    def __init__(self, values: Tensor) -> None:
        self._values = values.detach().clone()

    def update(self, batch: Tensor, values: Tensor) -> Tensor:
        """Record the (b,) ``values`` of the units in ``batch``, and return the mean."""
        self._values = self._values.to(values.device)
        self._values[batch] = values.detach()
        fresh = values.mean()
        return self._values.mean() + (fresh - fresh.detach())


def _moved(episodes: Episodes, device: torch.device) -> Episodes:
    if episodes.starts.device == device:
        return episodes
    parts = (episodes.order, episodes.starts, episodes.lengths, episodes.units)
    order, starts, lengths, units = (part.to(device) for part in parts)
    return Episodes(episodes.data.to(device), order, starts, lengths, units, episodes.unknown)
