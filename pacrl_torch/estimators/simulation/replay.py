"""An ensemble that predicts a step as a smooth regression plus the residual of a logged row nearby.

The residual brings back the noise, and what the regression missed, such as a rare action's effect.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from .regression import Basis, KernelRidge, Rows, learn_metric

HELD_ROWS = 1024
NEIGHBOUR_AXES = 8
NEARBY = 16  # rows that a shake usually reaches. More average the noise out, and blur a bias
ROUGHLY = 3  # a row that is found may be so many times farther again than the nearest
APART = 1e4  # the distance between the rows of different members or numbered actions
USUAL = 0.999  # the share of held-out rows that are within a remoteness of 1


class Replayed(NamedTuple):
    """(n, ·) the mean and a draw of the change of state, and the mean reward.

    Attributes:
        donors: the logged rows whose residuals were drawn.
        remoteness: their distance, over the most that is usual between nearest logged rows.
    """

    means: np.ndarray
    moves: np.ndarray
    rewards: np.ndarray
    donors: np.ndarray
    remoteness: np.ndarray


class Replay:
    """Each member is fitted to the rows in the first of its ``splits``, and tuned on the second.

    The last target is the reward, and the points end in ``flags`` for numbered actions. A row is
    only near the rows of its own ``codes``, which are those actions' numbers.
    """

    def __init__(
        self,
        rows: Rows,
        codes: np.ndarray,
        splits: Sequence[tuple[np.ndarray, np.ndarray]],
        flags: int,
    ) -> None:
        fitted, held = [inside for inside, _ in splits], [out[:HELD_ROWS] for _, out in splits]
        metric, count = learn_metric(rows.take(fitted[0]), rows.take(held[0]), flags)
        basis = Basis(rows.points[fitted[0]], metric, count, flags)
        self._axes, self._unlogged = _axes(rows.points[fitted[0]], metric, flags), codes.max() + 1
        self._donors, members = _stacked(fitted)
        # The members share a basis, so rows that the same members fit are summed once for them.
        sets = np.bincount(self._donors, 2**members, len(codes)).astype(int)
        sums = {bits: basis.moments(rows.take(sets == bits)) for bits in np.unique(sets[sets > 0])}
        self.smooth = [
            KernelRidge(
                basis, reduce(np.add, (sums[x] for x in sums if x >> k & 1)), rows.take(outside)
            )
            for k, outside in enumerate(held)
        ]
        own = zip(self.smooth, map(rows.take, fitted), strict=True)
        self._residuals = np.concatenate([fit.residuals(part) for fit, part in own])
        self._rewards_range = np.quantile(rows.targets[self._donors, -1], [0, 1])
        spots = self._spots(rows.points[self._donors], codes[self._donors], members)
        self._tree = cKDTree(spots, leafsize=12, compact_nodes=False, balanced_tree=False)
        # Rows differ in sort where a coordinate with two values differs, such as a name's flag.
        low, high = rows.points.min(0), rows.points.max(0)
        self._binary = ((rows.points == low) | (rows.points == high)).all(0)
        self._sorts = rows.points[:, self._binary]
        others, members = _stacked(held)
        spots = self._spots(rows.points[others], codes[others], members)
        reach = self._tree.query(spots[::16], [NEARBY])[0]
        reach = np.median(np.where(reach < APART / 2, reach, 0)) + 1e-6
        axes, random = self._axes.shape[1], np.random.default_rng(0)
        self._shakes = np.pad(random.normal(0, reach / axes**0.5, (256, axes)), ((0, 0), (0, 1)))
        distances = self._tree.query(spots, eps=ROUGHLY)[0]
        self._radius = np.quantile(distances * (distances < APART / 2), USUAL) + 1e-3

    def __call__(
        self, points: np.ndarray, codes: np.ndarray, members: np.ndarray, uniforms: np.ndarray
    ) -> Replayed:
        """``members`` rises. ``uniforms`` shake the points a little, so that the rows vary."""
        means = by_member(self.smooth, points, members)
        spots = self._spots(points, codes, members)
        distances, nearest = self._nearby(spots, points[:, self._binary], uniforms)
        residuals, remoteness = self._residuals[nearest], distances / self._radius
        moves = means[:, :-1] + residuals[:, :-1]
        rewards = means[:, -1].clip(*self._rewards_range) + residuals[:, -1]
        return Replayed(means[:, :-1], moves, rewards, self._donors[nearest], remoteness)

    def _spots(self, points: np.ndarray, codes: np.ndarray, members: np.ndarray) -> np.ndarray:
        groups = members * (self._unlogged + 1) + codes.clip(max=self._unlogged)
        return np.c_[points[:, : len(self._axes)] @ self._axes, APART * groups]

    def _nearby(
        self, spots: np.ndarray, sorts: np.ndarray, uniforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Distances to some rows, and those rows. The nearest replaces a remote or unlike one."""
        shakes = self._shakes[(uniforms * len(self._shakes)).astype(int)]
        found = self._tree.query(spots + shakes, eps=ROUGHLY)[1]
        distances = np.linalg.norm(self._tree.data[found] - spots, axis=1)
        far = (distances > self._radius) | (self._sorts[self._donors[found]] != sorts).any(1)
        distances[far], found[far] = self._tree.query(spots[far], eps=ROUGHLY)
        return distances, found


def by_member(
    functions: Sequence[Callable[[np.ndarray], np.ndarray]], points: np.ndarray, members: np.ndarray
) -> np.ndarray:
    """Each point under its own member's function. ``members`` rises."""
    cuts = pairwise(members.searchsorted(np.arange(len(functions) + 1)).tolist())
    return np.concatenate([f(points[a:b]) for f, (a, b) in zip(functions, cuts, strict=True)])


def _stacked(parts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(parts), np.arange(len(parts)).repeat([len(part) for part in parts])


def _axes(points: np.ndarray, metric: np.ndarray, flags: int) -> np.ndarray:
    """The map to where neighbours are sought.

    It is between ``metric`` and none, since a coordinate that the logs never show to matter may
    yet matter beyond them.
    """
    size = points.shape[1] - flags
    shape = metric[:size] @ metric[:size].T
    sizes, axes = np.linalg.eigh(shape * size / np.trace(shape) + 0.5 * np.eye(size))
    stretch = axes * np.sqrt(sizes / sizes.mean())
    spots = (points[:, :size] - points[:, :size].mean(0)) @ stretch
    return stretch @ np.linalg.eigh(spots.T @ spots)[1][:, -NEIGHBOUR_AXES:]
