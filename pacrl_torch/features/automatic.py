"""Default features, chosen from training observations alone."""

from typing import Any

import torch
from torch import Tensor

from ..data.checks import as_numbers
from .adapted import SmoothMixture, Standardiser, StateTable
from .base import FeatureMap
from .numbers import as_floats, coarse, needs_integers, row_keys, whole_offset

SAMPLE_ENTRIES = 2**22
FITTED_ROWS = 8192
MAX_TABLE = 1000  # states of several coordinates; numbered states have no such limit
MAX_CLUSTERS = 96
MAX_CLUSTER_AXES = 32
MAX_DIRECTIONS = 128
MAX_WAVES = 128
MAX_LEVELS = 64
CLUSTER_WIDTH = 1.4  # in mean distances between neighbouring clusters
ROUNDING = 1e-12  # as a share of a coordinate's range


def choose_features(observations: Any) -> FeatureMap:
    """Features for observations like these, (n, ...). The same sample gives the same features.

    Where states recur, each gets a feature: a `StateTable`. Otherwise the result is a
    `SmoothMixture` of at most 416 features. For a certificate, the sample must not be among the
    data that is certified; `evaluate` sees to that when it is given no features.

    Example:
        >>> choose_features([3, 7, 7, 3])([7, 5]).tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    values = as_numbers(observations, "observations")
    if values.ndim == 0 or values.numel() == 0:
        raise ValueError("observations is empty. Pass a batch of at least one, shape (n, ...).")
    room = max(SAMPLE_ENTRIES // values[0].numel(), 256)
    points = _thin(values.reshape(len(values), -1), room).cpu()
    points = points if needs_integers(points) else points.double()
    table, counts = _distinct(points)
    # Good and Turing's estimate of the chance that a further observation is a new state.
    novelty = float((counts == 1).sum()) / len(points)
    if points.shape[1] == 1 and torch.equal(points, points.round()):
        # Such numbers may be mere labels, which smooth features would blur together.
        tabular = novelty <= 0.05 or (len(counts) <= 64 and novelty <= 0.5)
    else:
        tabular = novelty <= 0.02 and len(counts) <= MAX_TABLE
    if tabular or len(counts) == 1:
        return StateTable(table.unique(dim=0))
    return _mixture(_thin(points, FITTED_ROWS), rows=len(points))


def _distinct(points: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows and their counts. Rows that differ by rounding noise alone are merged."""
    noise = ROUNDING * (points.amax(0) - points.amin(0))
    for rounded in (coarse(points), points):
        _, states, counts = row_keys(rounded).unique(return_inverse=True, return_counts=True)
        table = points.new_empty(len(counts), points.shape[1]).index_copy_(0, states, points)
        if points.is_floating_point() and ((table[states] - points).abs() <= noise).all():
            break
    return table, counts


def _thin(points: Tensor, count: int) -> Tensor:
    """At most `count` rows, at random: a stride could fall in step with the episodes."""
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    return points[order[:count].to(points.device)]


def _mixture(sample: Tensor, *, rows: int) -> SmoothMixture:
    standardise = _standardiser(sample)
    points, standard = standardise.points(sample), standardise(sample)
    _, lengths, axes = torch.linalg.svd(standard, full_matrices=False)
    deviations = lengths / len(points) ** 0.5
    kept = max(min(int((deviations > 0.03).sum()), MAX_DIRECTIONS), 1)
    deviations, axes = deviations[:kept].clamp(min=0.03), axes[:kept].T
    # A little whitening, so that coordinates which move together do not drown the others.
    metric = (axes * deviations**-0.2)[:, :MAX_CLUSTER_AXES]
    centres = _cluster(standard @ metric, min(MAX_CLUSTERS, max(rows // 4, 2)))
    gaps = torch.cdist(centres, centres).fill_diagonal_(torch.inf).amin(1)
    width = (CLUSTER_WIDTH * gaps.mean()).clamp(1e-6, 1e6)
    harmonics = min(3, MAX_WAVES // (2 * points.shape[1]))
    mixture = SmoothMixture(
        standardise, metric / width, centres / width, axes / deviations, harmonics, _levels(points)
    )
    # A fit gives all weights one prior scale, so no kind of feature may be faint beside another.
    variances = mixture(sample[:1024]).var(0, correction=0)
    clusters, others = variances[: len(centres)].sum(), variances[len(centres) :].sum()
    mixture.weight = float((clusters / others.clamp(min=1e-12)).sqrt())
    return mixture


def _levels(points: Tensor) -> Tensor:
    """(m, 2) the coordinate and value of the commonest labels. Two values need no such feature."""
    found = []
    for axis in (points == points.round()).all(0).nonzero()[:MAX_LEVELS, 0].tolist():
        values, counts = points[:, axis].unique(return_counts=True)
        if 2 < len(values) <= MAX_LEVELS:
            found.append(torch.stack([torch.full_like(values, axis), values, counts.double()], 1))
    table = torch.cat(found) if found else points.new_empty(0, 3)
    return table[table[:, 2].argsort(descending=True, stable=True)[:MAX_LEVELS], :2]


def _standardiser(sample: Tensor) -> Standardiser:
    offset = whole_offset(sample)
    points = as_floats(sample, offset)
    levels = points.new_tensor([0, 0.001, 0.25, 0.5, 0.75, 0.999, 1])
    ranks = (levels * (len(points) - 1)).round().long()
    low, bottom, lower, median, upper, top, high = points.sort(0).values[ranks]
    middle = torch.where(upper > lower, upper - lower, torch.where(high > low, high - low, 1))
    # A normal sample spans under five interquartile ranges, and is left almost as it is.
    heavy = top - bottom > 8 * middle
    reach = torch.where(heavy, middle / 2, 8 * middle)
    # A positive coordinate with a heavy tail goes on a logarithmic scale, unless it is far from 0.
    positive = heavy & (low >= 0) & (lower > 0) & (low <= 8 * middle)
    origin, reach = median * ~positive, torch.where(positive, lower / 4, reach)
    pulled = ((points - origin) / reach).asinh()
    spread = torch.where(high > low, pulled.std(0, correction=0), 1)
    return Standardiser(torch.stack([low, high, origin, reach, pulled.mean(0), spread]), offset)


def _cluster(points: Tensor, count: int) -> Tensor:
    """At most `count` centres, by a few rounds of k-means on rows that are in random order."""
    centres = _thin(points[: 4 * count].unique(dim=0), count)
    for _ in range(8):
        nearest = torch.cdist(points, centres).argmin(1)
        sizes = nearest.bincount(minlength=len(centres))[:, None]
        centres = centres.index_add(0, nearest, points) / (sizes + 1)
    return centres
