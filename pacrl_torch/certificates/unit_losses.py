"""The losses of held-out units, whose means bound a value function's errors.

Each is a share of B = (high - low)², and docs/theory.md proves what its mean bounds. All values
passed in are already clipped to the range. Each function returns the units' `powers`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..bounds.betting import powers
from ..data.hashing import hash_ids
from ..data.ranges import ReturnRange
from .targets import Targets

PAIRINGS = 4  # each rollout of a group is multiplied with this many others


class Predicted(NamedTuple):
    """The clipped value of some states under a posterior, with ε its gap from its mean.

    Attributes:
        mean: the function that is certified.
        deviation, fourth: at least the roots of E ε² and of E ε⁴. A fixed function has none.
    """

    mean: Tensor
    deviation: Tensor | None = None
    fourth: Tensor | None = None

    def swing(self, reach: Tensor | float) -> Tensor:
        """At least the root mean square of the change in (V - G)², for |V - G| ≤ ``reach``."""
        assert self.deviation is not None and self.fourth is not None
        return self.fourth + self.deviation * (2 * reach)


class Residuals(NamedTuple):
    """A function's values on some first windows, from which each kind of loss follows.

    Attributes:
        first, last: at the first states V, and at the end states V′ if the windows bootstrap.
        decay: c = γ^h, by which V′ is discounted.
        extra: is added to the mean of each loss under a posterior.
    """

    cut: Targets
    limits: ReturnRange
    decay: float
    first: Predicted
    last: Predicted | None
    extra: Tensor | float = 0.0

    def squares(self, credits: Sequence[float]) -> Tensor:
        """The largest (V - G)² - w(V′ - u)² for each credit w between c² and 1.

        Its mean is at least (1 - w) times the squared value error. Where the fit is good a small w
        is best, since a rare bad unit then costs only B/(1 - w); for noisy targets, w = c is.
        """
        return self._worst(self.cut.possible, credits, None, 1)

    def excess(self, rivals: Tensor, sign: int, credit: float) -> Tensor:
        """The largest ±((V - G)² - (U - G)²) - w(V′ - u)², whose mean holds no variance of G."""
        possible = self.cut.outcomes if self.last is None else self.cut.possible
        return self._worst(possible, [credit], self.first.mean - rivals, sign)

    def products(self, *, grouped: bool) -> Tensor:
        """The largest product of two rollouts' residuals, whose mean holds no variance of G.

        The two are of one group, or else episodes with equal first states.
        """
        cut, first, last, largest = self.cut, self.first, self.last, self.limits.width**2 or 1.0
        gaps, spread = first.mean - self.targets(), []
        if first.deviation is not None and last is not None and last.deviation is not None:
            ahead = last.deviation * cut.continues * self.decay
            swing = 2 * self.limits.width * (first.deviation + ahead)
            spread = [swing + self.extra, swing]
        elif first.deviation is not None:
            spread = [first.deviation**2 + self.extra, first.swing(gaps.abs().amax(0))]
        if grouped:  # the pairs of a group that lost a rollout are unknown
            losses = torch.where(cut.lost_siblings > 0, largest, group_loss(gaps, cut))
            return self._by_unit(losses, spread)
        # A pair bets once, and each member holds half of that. A lone episode bets half as much.
        parts = [product_loss(gaps, cut.partners), *((x + x[cut.partners]) / 2 for x in spread)]
        divisors = cut.alone.double() + 1
        return powers(*torch.stack(parts) / (largest * divisors)) * (divisors / 2)[:, None]

    def targets(self) -> Tensor:
        """(2, n) the least and the greatest target: a return, or the clipped h-step target."""
        cut, limits = self.cut, self.limits
        if self.last is None:
            return cut.possible.T
        targets = limits.clip(cut.returns + cut.discounts * self.last.mean)
        return torch.where(cut.complete, targets, targets.new_tensor([[limits.low], [limits.high]]))

    def _worst(
        self, possible: Tensor, credits: Sequence[float], apart: Tensor | None, sign: int
    ) -> Tensor:
        """Maximise over the return G = R + cu, where u is the end state's unknown true value."""
        cut, first, last, width = self.cut, self.first, self.last, self.limits.width

        def score(gap: Tensor) -> Tensor:
            """Of V - G; ``apart`` is V - U."""
            return gap.square() if apart is None else sign * apart * (2 * gap - apart)

        gaps = first.mean - possible.T
        losses, credit = score(gaps).amax(0), gaps.new_tensor(credits)[:, None]
        if last is not None:
            usual, steepness = (
                first.mean - cut.returns - self.decay * last.mean,
                credit / self.decay**2,
            )
            # The loss is concave in G, with its peak this far from the bootstrapped target.
            shift = usual / (steepness - 1) if apart is None else sign * apart / steepness
            peak = (usual + shift).clamp(gaps[1], gaps[0])
            # Rounding over a tiny c must not take (V′ - u)² past B.
            missed = ((peak - usual) / self.decay).square().clamp(max=width**2)
            credited = (score(peak) - credit * missed).clamp(min=-(width**2))
            losses = torch.where(cut.continues, credited, losses)
        if first.deviation is None:
            return self._by_unit(losses, [])
        swing = first.swing(gaps.abs().amax(0))
        if last is not None:
            swing = swing + credit * (cut.continues * last.swing(width))
        return self._by_unit(losses, [first.deviation**2 + self.extra, swing])

    def _by_unit(self, losses: Tensor, spread: Sequence[Tensor]) -> Tensor:
        mean, largest = self.cut.mean_by_unit, self.limits.width**2 or 1.0
        return powers(mean(losses / largest, lost=1), *(mean(x / largest, lost=0) for x in spread))


def product_loss(gaps: Tensor, partners: Tensor) -> Tensor:
    """The largest product of each residual with its partner's. ``gaps`` has its two extremes."""
    return (gaps[:, None] * gaps.index_select(1, partners)).amax((0, 1))


def group_loss(gaps: Tensor, cut: Targets) -> Tensor:
    """For each rollout, the mean `product_loss` with some others of its group, or with itself."""
    _, group, sizes = cut.grouping
    first, size = (sizes.cumsum(0) - sizes)[group], sizes[group]
    rank = torch.arange(len(group), device=group.device) - first
    # Logs may list a group's rollouts by outcome, so neighbours are taken in a random order.
    order = hash_ids(cut.units, rank).argsort()
    order = order[group[order].argsort(stable=True)]
    partners = (first + (rank + 1 + k % (size - 1).clamp(min=1)) % size for k in range(PAIRINGS))
    products = torch.stack([product_loss(gaps[:, order], each) for each in partners])
    return products.mean(0)[order.argsort()]
