"""Pair each row with rows of other episodes that have the same action and a nearby state.

The noise in two such rows is independent, so what their residuals have in common is error.
Sorting along a space-filling curve finds them without a search.
"""

from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from ..features.scaling import standardiser
from .regression.columns import rows_by_code
from .sample import EXAMPLE_ROWS, BellmanSample

REACH = 4  # rows considered on each side, in the order of the curve
AXES, KEY_BITS = 8, 48  # of the curve
PROBE_ROWS = 1024
FOLDS = 5


class NearbyRows:
    """Each row's neighbours outside its own block.

    Attributes:
        rows: (n, 2·REACH) row numbers.
        distances: The same shape: squared, and 0 only where the very state recurs.
        weights: The same shape, falling as one over the distance. They sum to 1, or to 0 for a
            row that has no neighbour.
    """

    def __init__(self, sample: BellmanSample, blocks: Tensor) -> None:
        self.sample, self.blocks, order = sample, blocks, sample.shuffled
        cells, codes = sample.cells[0], sample.codes
        for keys in (cells, _curve(sample.points[:, :AXES]) + (codes << KEY_BITS)):
            order = order[keys[order].argsort(stable=True)]
        around = torch.stack([order.roll(k) for k in range(-REACH, REACH + 1) if k], dim=1)
        self.rows = torch.empty_like(around).index_copy_(0, order, around)
        self.distances = (self.gaps(sample.points) + 1e-10) * self.differences(cells).bool()
        allowed = self.differences(blocks).bool() & ~self.differences(codes).bool()
        weights = allowed * (self.distances + 1e-20).rsqrt_()
        self.weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-30)

    def differences(self, column: Tensor) -> Tensor:
        """Each neighbour's entry in an (n,) column, less the row's own."""
        return column.index_select(0, self.rows.flatten()).view_as(self.rows).sub_(column[:, None])

    def gaps(self, points: Tensor) -> Tensor:
        """The float32 squared distances between these (n, m) points of neighbours."""
        columns = points.T.float().contiguous()
        return reduce(Tensor.add_, (self.differences(column).square_() for column in columns))

    def sums(self, columns: Tensor, weights: Tensor) -> Tensor:
        """Weighted sums of (n, k) float32 columns over each row's neighbours."""
        return embedding_bag(self.rows, columns, per_sample_weights=weights, mode="sum")

    def unresolved(self) -> float:
        """How unlike its neighbours a row is: 0 for equal states, and 1 for unrelated ones.

        It is the larger of that share of the relevant columns' variance, and of a typical
        candidate's. The second shows when states that look close are not, as with mere labels.
        """
        sample, (rows, others) = self.sample, self._pairs()
        coordinates, values = sample.coordinates, sample.values
        gaps = ((sample.inputs(rows) - sample.inputs(others)) / coordinates.spread).square_().sum(0)
        # Where no column clearly matters, any may.
        weights = coordinates.relevance.maximum(1 - coordinates.relevance.max())
        by_state = (gaps * weights).sum() / weights[coordinates.varying].sum().clamp_min(1e-30)
        standardise = standardiser(values[rows])
        by_value = (standardise(values[rows]) - standardise(values[others])).square_().sum(0)
        alone = (rows == others).sum()
        return min(float(by_state.maximum(by_value.median()) / 2 + alone) / len(rows), 1.0)

    def faint_error(self, columns: Tensor) -> Tensor:
        """(n, k) what neighbours lack of any linear dependence on what the coordinates leave out.

        Thousands of faint columns can together hold much error. Two rows' product then grows
        with the inner product K of their remainders, and its slope on K is estimated from all
        pairs in different folds (Haseman and Elston's regression). The slope is carried from the
        K of a row with its neighbour to that of a row with itself.
        """
        sample, folds, (rows, others) = self.sample, self.blocks % FOLDS, self._pairs()
        points, examples = sample.points.float(), sample.examples(EXAMPLE_ROWS)

        def standard(some: Tensor) -> Tensor:
            return sample.coordinates.standardise(sample.inputs(some)).float()

        known, axes = standard(examples), points[examples]  # the axes are orthogonal on these
        loadings = (axes / axes.square().sum(0)).T @ known
        damping = (8 / (known.amax(0) - known.amin(0))).clamp_max(1)  # of rare indicators

        def remainder(some: Tensor) -> Tensor:
            return standard(some).addmm_(points[some], loadings, alpha=-1).mul_(damping)

        probe, codes = remainder(rows), sample.codes[rows]
        inner = probe @ probe.T
        pairs = (folds[rows, None] != folds[rows]) & (codes[:, None] == codes)
        least = inner.diagonal().mean().square() / probe.shape[1]  # that of independent columns
        spread = inner[pairs].square().mean().nan_to_num().maximum(least).clamp_min(1e-30)
        gain = (probe - remainder(others)).square().sum(1).mean() / 2 / spread

        found = torch.zeros_like(columns)
        for action in rows_by_code(sample.codes).values():
            parts = [action[part] for part in rows_by_code(folds[action]).values()]
            chunks = [part.split(sample.chunk_rows) for part in parts]
            sums = [sum(remainder(some).T @ columns[some] for some in part) for part in chunks]
            for part, own, pieces in zip(parts, sums, chunks, strict=True):
                slopes = gain * (sum(sums) - own) / max(len(action) - len(part), 1)
                found[part] = torch.cat([remainder(some) @ slopes for some in pieces])
        return found

    def _pairs(self) -> tuple[Tensor, Tensor]:
        """Some rows, and for each a neighbour drawn by its weight, or else the row itself."""
        rows = self.sample.examples(PROBE_ROWS)
        odds = pad(self.weights[rows].cpu(), (0, 1), value=1e-20)
        slots = odds.multinomial(1, generator=torch.Generator().manual_seed(0)).to(rows)
        return rows, torch.cat([self.rows[rows], rows[:, None]], dim=1).gather(1, slots)[:, 0]


def _curve(points: Tensor) -> Tensor:
    """(n,) positions on a Z-order curve: the coordinates' bits, interleaved.

    The origin goes to 1/3 = 0.0101…, far from every cut, so that narrow axes make no early cuts.
    """
    axes, squashed = points.shape[1], (points / (2 + points.abs()) + 1) / 3
    if axes == 1:
        return (squashed[:, 0] * 2**KEY_BITS).long()
    bits = min(KEY_BITS // axes, 14)
    levels = torch.arange(2**bits, device=points.device)
    spread = sum((((levels >> bit) & 1) << (bit * axes) for bit in range(bits)), 0 * levels)
    cells = (squashed * (2**bits - 1)).long()
    return (spread[cells] << torch.arange(axes - 1, -1, -1, device=points.device)).sum(1)
