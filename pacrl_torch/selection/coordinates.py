"""A few coordinates that stand for observations of any width.

Distances between wide observations are mostly noise. So each column is weighted by how much it
says about the candidates' values and residuals, and the weighted columns are cut to their
principal axes.
"""

from dataclasses import dataclass

import torch
from scipy.special import chdtri
from torch import Tensor
from torch.nn.functional import one_hot

from ..features.scaling import centre_and_spread, standardiser
from .regression.columns import leading_axes, principal_axes

MOST_AXES = 64
UNTURNED = 8  # this few columns are their own axes, which keeps a grid a grid
BIN_EDGES = (-1.2, -0.7, -0.3, 0.0, 0.3, 0.7, 1.2)  # in standard deviations
FULL_WEIGHT = 0.1  # for a column that explains this share of what the best one does


@dataclass(frozen=True)
class Coordinates:
    """A linear map from d columns to m axes, the widest first.

    Attributes:
        centre, spread: (d,) what standardises the columns.
        varying: (d,) whether each is not constant.
        relevance: (d,) from 0, for a column that seems not to matter, to 1.
        axes: (d, m) from the standardised columns to the axes.
    """

    centre: Tensor
    spread: Tensor
    varying: Tensor
    relevance: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, examples: Tensor, targets: list[Tensor]) -> "Coordinates":
        """Fit to (n, d) float64 rows, and to groups of (n, k) quantities that depend on them."""
        centre, spread = centre_and_spread(examples)
        examples = (examples - centre).div_(spread).float()
        varying = examples.amax(0) - examples.amin(0) > 1
        relevance = _relevance(examples, targets, int(varying.sum()))
        # The test misses some columns that matter, so those that fail it share one full weight.
        floor = 1 / (varying.sum() - relevance.sum()).clamp_min(1)
        weights = relevance.sqrt().maximum(floor * varying)
        weights /= weights.max().clamp_min(1e-30)
        if varying.sum() <= UNTURNED:
            order = weights.argsort(descending=True, stable=True)[: max(int(varying.sum()), 1)]
            axes = one_hot(order, len(weights)).T * weights[:, None]
        else:
            axes = leading_axes(examples * weights, MOST_AXES) * weights[:, None]
        return cls(centre, spread, varying, relevance, axes.double())

    def __call__(self, rows: Tensor) -> Tensor:
        """(n, m) the coordinates of (n, d) rows."""
        return self.standardise(rows) @ self.axes

    def standardise(self, rows: Tensor) -> Tensor:
        """(n, d) the columns, with mean 0 and variance 1."""
        return (rows - self.centre).div_(self.spread)

    @property
    def complete(self) -> bool:
        """Whether the axes leave nothing out."""
        return self.axes.shape[1] < MOST_AXES or int(self.varying.sum()) == MOST_AXES


def _relevance(columns: Tensor, targets: list[Tensor], tested: int) -> Tensor:
    """(d,) how much more of some target each column's bins explain than chance would.

    A target's size is a target too, which reveals columns that matter only in combination.
    """
    signals = torch.cat([principal_axes(group, 6)(group) for group in targets], dim=1)
    signals = standardiser(signals)(signals).clamp(-3, 3)
    signals = torch.cat([signals, signals.abs()], dim=1)
    signals = standardiser(signals)(signals).float()
    bins = torch.bucketize(columns, columns.new_tensor(BIN_EDGES), out_int32=True)
    explained = signals.new_zeros(columns.shape[1], signals.shape[1])
    for number in range(len(BIN_EDGES) + 1):
        members = (bins == number).float()
        explained += (members.T @ signals).square_() / members.sum(0).clamp_min(1)[:, None]
    chance = chdtri(len(BIN_EDGES), 0.05 / (max(tested, 1) * signals.shape[1]))
    excess = (explained.amax(1) - chance).clamp_min(0)
    return (excess / (FULL_WEIGHT * excess.max()).clamp_min(chance)).clamp_max(1)
