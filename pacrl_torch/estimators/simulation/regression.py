"""The two regressions of a learnt simulator: of numbers, and of the chance that an episode ends.

Both read standardised (n, d) float32 points, and set their penalty on rows that they did not fit.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

FEW, SOME, MANY = 48, 128, 384  # bumps
PILOT_ROWS = 2048  # of the fits that choose a metric
LENGTHS = (5.0, 2.0, 0.8, 0.3)  # of the kernel, for points of total variance 1
RIDGES = 10.0 ** np.arange(-7, 6)
LINE = 10.0  # scales the linear features up, so that the ridge spares them
MOST_SLOPES, MOST_PRODUCTS = 256, 8  # of all actions; coordinates whose products are features
HINGES, CURVATURE_ROWS = 48, 1024
BLOCK = 512  # rows whose features stay in the processor's cache


class Rows(NamedTuple):
    """(n, d) points and their targets."""

    points: np.ndarray
    targets: np.ndarray

    def take(self, chosen: np.ndarray | slice) -> "Rows":
        """Some of the rows."""
        return Rows(self.points[chosen], self.targets[chosen])


class Basis:
    """Bumps 1/(1 + ‖x·metric - c‖²) at ``count`` of the points, and linear functions.

    Far from the points, only the linear ones are left. If the points end in ``flags`` for numbered
    actions, the first of those also have slopes of their own.
    """

    def __init__(self, points: np.ndarray, metric: np.ndarray, count: int, flags: int) -> None:
        self.metric, self.count = metric.astype(np.float32), min(count, len(points) // 2)
        self.centres = _spread_out(points[: 8 * self.count] @ self.metric, self.count)
        squares = np.square(self.centres).sum(1)
        lifted = np.c_[-2 * self.centres, 1 + squares, np.ones(self.count)]
        self._lifted = np.ascontiguousarray(lifted.T, np.float32)
        self._size = len(metric) - flags
        self._own = min(flags, MOST_SLOPES // self._size)

    def bumps(self, points: np.ndarray) -> np.ndarray:
        """(n, count) their heights."""
        spots = np.ones((len(points), len(self._lifted)), np.float32)
        spots[:, :-2] = mapped = points @ self.metric
        spots[:, -1] = np.einsum("nd,nd->n", mapped, mapped)
        squares = spots @ self._lifted
        return np.divide(1, squares, out=squares)

    def lines(self, points: np.ndarray) -> np.ndarray:
        """(n, ·) the linear functions."""
        size, count = self._size, self._own
        own = points[:, size : size + count, None] * points[:, None, :size]
        return np.concatenate([LINE * points, own.reshape(len(points), count * size)], 1)

    def table(self, rows: Rows) -> np.ndarray:
        """(n, ·) a 1, the bumps, the linear functions and the targets."""
        parts = np.ones((len(rows.points), 1)), self.bumps(rows.points), self.lines(rows.points)
        return np.concatenate([*parts, rows.targets], 1, dtype=float)

    def moments(self, rows: Rows) -> np.ndarray:
        """The sums of the products of `table`'s columns. Those of disjoint rows add up."""
        table = self.table(rows)
        return table.T @ table


class KernelRidge:
    """Ridge regression on a basis, from the `Basis.moments` of the rows to fit.

    Attributes:
        errors: (k,) the mean squared errors on the ``held`` rows, which choose the ridges.
    """

    def __init__(self, basis: Basis, moments: np.ndarray, held: Rows) -> None:
        self.basis, size = basis, len(moments) - 1 - held.targets.shape[1]
        count, means = moments[0, 0], moments[0, 1:] / moments[0, 0]
        scatter = moments[1:, 1:] - count * np.outer(means, means)
        sizes, axes = np.linalg.eigh(scatter[:size, :size])
        shrunk = 1 / (sizes.clip(min=0) + RIDGES[:, None])
        fits = axes @ (shrunk[:, :, None] * (axes.T @ scatter[:size, size:]))
        design, targets = np.split(basis.table(held)[:, 1:] - means, [size], 1)
        errors = np.square(np.tensordot(design, fits, (1, 1)) - targets[:, None]).mean(0)
        best, outputs = errors.argmin(0), np.arange(errors.shape[1])
        weights = fits[best, :, outputs].T
        self.errors, self._level = errors[best, outputs], means[size:] - means[:size] @ weights
        self._heights, self._slopes = np.split(weights, [basis.count])
        self._heights = self._heights.astype(np.float32)
        self._used = ((shrunk @ sizes)[best] / count).clip(max=0.9)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        found = self.basis.lines(points) @ self._slopes + self._level
        for start in range(0, len(points), BLOCK):
            rows = slice(start, start + BLOCK)
            found[rows] += self.basis.bumps(points[rows]) @ self._heights
        return found

    def residuals(self, fitted: Rows) -> np.ndarray:
        """(n, k) of the fitted rows, enlarged by as much as fitting shrinks them."""
        return (fitted.targets - self(fitted.points)) / np.sqrt(1 - self._used)

    def bends(self, points: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """(d, d) how the gradient varies over the points, summed over outputs of these scales."""
        basis = self.basis
        rates, spots = np.square(basis.bumps(points)), points @ basis.metric
        found = np.zeros((len(basis.metric),) * 2)
        for heights in (self._heights / scales).T:
            pulls = rates * heights
            slopes = (pulls.sum(1, keepdims=True) * spots - pulls @ basis.centres) @ basis.metric.T
            slopes -= slopes.mean(0)
            found += slopes.T @ slopes
        return found


def _spread_out(points: np.ndarray, count: int) -> np.ndarray:
    """Some of the points, each the farthest from those before it."""
    gaps, chosen = np.full(len(points), np.inf, np.float32), np.zeros(count, int)
    squares, doubled = np.square(points).sum(1), np.ascontiguousarray(2 * points.T)
    for place in range(count):
        chosen[place] = far = gaps.argmax()
        np.minimum(gaps, squares + squares[far] - points[far] @ doubled, out=gaps)
    return points[chosen]


def learn_metric(rows: Rows, held: Rows, flags: int) -> tuple[np.ndarray, int]:
    """(d, d) a map that stretches the directions in which the targets bend, and how many bumps.

    It alternates fits and the outer products of their gradients, as recursive feature machines do.
    """
    shape = np.eye(rows.points.shape[1])
    if not np.ptp(rows.targets, axis=0).any():
        return shape, 0
    rows = rows.take(slice(PILOT_ROWS))
    floor = 1e-7 * rows.targets.var(0) + 1e-100

    def fit(metric: np.ndarray, count: int) -> KernelRidge:
        basis = Basis(rows.points, metric, count, flags)
        return KernelRidge(basis, basis.moments(rows), held)

    scales = np.sqrt(fit(shape, 0).errors + floor)
    found, lengths = [], list(LENGTHS)
    for _ in range(3):
        shape = shape / max((rows.points @ shape).var(0).sum(), 1e-2) ** 0.5
        fits = [fit(shape / length, SOME) for length in lengths]
        losses = [np.log(each.errors + floor).mean() for each in fits]
        best = int(np.argmin(losses))
        found.append((losses[best], shape / lengths[best]))
        lengths = [lengths[best] * 1.6, lengths[best] / 1.6]
        sizes, axes = np.linalg.eigh(fits[best].bends(rows.points[:512], scales))
        shape = axes * np.sqrt(sizes.clip(min=0) / max(sizes.mean(), 1e-100) + 0.02)
    loss, metric = min(found, key=lambda each: each[0])
    gain = np.log(fit(metric, FEW).errors + floor).mean() - loss
    return metric, MANY if gain > 0.05 else SOME


class Logistic:
    """Logistic regression for (n,) flags, on products and on hinges along axes and at random.

    The penalty is close to the lasso's, so that a threshold on one coordinate is found as such.
    """

    def __init__(self, rows: Rows, held: Rows, random: np.random.Generator) -> None:
        points, flags = rows.points, rows.targets.astype(np.float32)
        size, rate = points.shape[1], (float(flags.sum()) + 0.5) / (len(flags) + 1)
        self._pairs = np.triu_indices(min(size, MOST_PRODUCTS))
        slanted = random.normal(size=(size, HINGES)) / size**0.5
        self._normals = np.hstack([np.eye(size), -np.eye(size)] * 2 + [slanted]).astype(np.float32)
        balanced = np.where(rows.targets, 1 / rate, 1 / (1 - rate))
        knots = random.choice(len(flags), self._normals.shape[1], p=balanced / balanced.sum())
        self._knots = (points[knots] * self._normals.T).sum(1)
        self._knots[: 2 * size] = 0
        design, checks = (
            np.pad(self._features(x), ((0, 0), (0, 1)), constant_values=1)
            for x in (points, held.points)
        )
        self._weights = weights = np.zeros(design.shape[1], np.float32)
        weights[-1] = np.log(rate / (1 - rate))
        least = _log_loss(checks @ weights, held.targets)
        failures = 0
        for strength in 10.0 ** np.arange(1, -3.1, -0.5):
            for _ in range(3):
                penalty = np.append(strength / (np.abs(weights[:-1]) + 0.3), 1e-9)
                weights = _newton_step(design, flags, weights, penalty)
            if (loss := _log_loss(checks @ weights, held.targets)) < least:
                least, self._weights, failures = loss, weights, 0
            elif (failures := failures + 1) == 3:
                break

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return expit(self._features(points) @ self._weights[:-1] + self._weights[-1])

    def _features(self, points: np.ndarray) -> np.ndarray:
        heights = points @ self._normals
        heights -= self._knots
        products = points[:, self._pairs[0]] * points[:, self._pairs[1]]
        return np.concatenate([np.maximum(heights, 0, out=heights), products], 1)


def _log_loss(logits: np.ndarray, flags: np.ndarray) -> float:
    wrong = np.where(flags, -logits, logits)
    rest = np.log1p(np.exp(-np.abs(wrong).clip(max=40)))
    return float((wrong.clip(min=0) + rest).sum(dtype=float))


def _newton_step(
    design: np.ndarray, flags: np.ndarray, weights: np.ndarray, penalty: np.ndarray
) -> np.ndarray:
    """A damped step, whose curvature is taken from rows drawn by how much of it they have."""
    logits = design @ weights
    chances = expit(logits.clip(-40, 40))
    mass = np.cumsum(chances * (1 - chances) + 1e-12, dtype=float)
    each = mass[-1] / CURVATURE_ROWS
    drawn = design[mass.searchsorted((np.arange(CURVATURE_ROWS) + 0.5) * each)].astype(float)
    gradient = (chances - flags) @ design + penalty * weights
    step = np.linalg.solve(each * (drawn.T @ drawn) + np.diag(penalty), gradient).astype(np.float32)
    moves = design @ step

    def cost(size: float) -> float:
        return _log_loss(logits - size * moves, flags) + penalty @ (weights - size * step) ** 2 / 2

    before = cost(0.0)
    return weights - step * next((size for size in (1.0, 0.3, 0.1, 0.02) if cost(size) < before), 0)
