"""The covariance of the first stage's prior: a mixture of shapes, each with a scale to learn."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..bellman.operators import Matrix, Operator
from .equations import Equations
from .shapes import Kernel, Shape, offset_shape
from .statistics import Statistics

SUMMED = 2  # shapes, the roughest ones, that also describe the rewards


class Shapes:
    """The shapes of K over the weights in use, by their role. Each gives values a variance of 1.

    *Direct* shapes describe the values; with several actions, the same ones are also *shared* by
    all. *Summed* shapes describe the rewards, and are summed along the dynamics: two tasks' values
    differ by such a sum, so states that lead to one another have alike errors, wherever their
    features lie. With a sparse structure, each *single* weight has a scale too.

    Temporal differences also err by a *bias*, where the features cannot express V^π or the states
    are not Markov. Returns from first states do not. So given both kinds, the first sees θ + β,
    and β has shapes of its own.

    Args:
        steps: the equations of temporal differences.
        independent, smooth: the shapes of the features.
        structure: which of them to take; see `PlugInLoss`.
        priors: the shapes of the priors' own covariances.

    Attributes:
        constant: weights for all features of a state, whose value is about 1 everywhere.
        summing: from the weights of a reward to those of its sum, less the mean of that.
        counts: the scales of the direct, shared, prior, summed and bias shapes, and single weights.
    """

    def __init__(
        self,
        found: Statistics,
        steps: Equations,
        independent: Shape,
        smooth: list[Shape],
        structure: str,
        priors: Sequence[Shape],
    ) -> None:
        self.actions, self.constant = found.actions, _fitted_constant(found, steps)
        offset = offset_shape(self.constant, found.used)
        plain = [] if structure == "smooth" and smooth else [independent]
        self.direct = [offset, *plain, *(smooth if structure in ("auto", "smooth") else [])]
        self.priors, self.bias = priors, [offset, independent] * (len(found.sums) - 1)
        self.summed = [independent, *smooth][: SUMMED * (structure == "auto")]
        self.single = independent.diagonal.repeat(found.actions * (structure == "sparse"))
        if self.summed:
            one, mean = self.constant[found.used].repeat(found.actions), steps.sums.phi
            summing = steps.summing(tabular=found.tabular)
            self.summing = _centred(summing, one, mean / steps.sums.count)
        shared = self.direct * (found.actions > 1)
        roles = (self.direct, shared, priors, self.summed, self.bias, self.single)
        self.counts = [len(role) for role in roles]

    def images(self, rows: Tensor, biased: Tensor) -> Tensor:
        """(shapes, p, p) what each adds to the covariance of (p, d) ``rows``·θ + ``biased``·β."""

        def each(weights: Tensor) -> Tensor:
            return weights.contiguous().unflatten(1, (self.actions, -1))

        found = [shape.between(each(rows)) for shape in self.direct]
        found += [shape.between(each(rows).sum(1)) for shape in self.direct[: self.counts[1]]]
        found += [shape.between(rows) for shape in self.priors]
        if self.summed:
            rewards = each((self.summing.T @ rows.T).T)
            found += [shape.between(rewards) for shape in self.summed]
        return torch.stack(found + [shape.between(each(biased)) for shape in self.bias])


class Covariance:
    """K, and the covariance ``bias`` of β if there is one, at some scales of the `Shapes`."""

    def __init__(self, shapes: Shapes, scales: Tensor) -> None:
        direct, shared, priors, summed, bias, single = scales.split(shapes.counts)
        self.direct = Kernel(shapes.direct, direct, shapes.actions, shared)
        self.bias = Kernel(shapes.bias, bias, shapes.actions) if len(bias) else None
        self._summed = Kernel(shapes.summed, summed, shapes.actions) if len(summed) else None
        self._shapes, self._parts = shapes, [self.direct]
        if len(priors):
            self._parts.append(Kernel(shapes.priors, priors, 1))
        if len(single):
            variances = Shape.independent(shapes.single * single)
            self._parts.append(Kernel([variances], single.new_ones(1), 1))

    def __matmul__(self, columns: Tensor) -> Tensor:
        first, *others = (part @ columns for part in self._parts)
        if self._summed is not None:
            summing = self._shapes.summing
            others.append(summing @ (self._summed @ (summing.T @ columns)))
        return sum(others, first)

    def variances(self, *, own: bool) -> Tensor:
        """About each weight's variance, or only the part that it shares with no other."""
        parts = [part.variances(own=own) for part in (*self._parts, self._summed) if part]
        return torch.stack(parts).sum(0) + 1e-280


def _centred(matrix: Matrix, one: Tensor, mean: Tensor) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix - one.outer(mean @ matrix)
    means = matrix.T @ mean
    return Operator(
        lambda x: (matrix @ x).addr_(one, means @ x, alpha=-1),
        lambda x: (matrix.T @ x).addr_(means, one @ x, alpha=-1),
    )


def _fitted_constant(found: Statistics, steps: Equations) -> Tensor:
    """The features' constant, corrected by a regression of 1 on the leading functions."""
    sums, tests = steps.sums, steps.tests
    missed = sums.phi - sums.phi_phi @ found.constant[found.used].repeat(found.actions)
    if missed.norm() <= 1e-9 * sums.phi.norm():
        return found.constant
    shares = sums.squares.view(found.actions, -1).sum(1) + 1e-300
    correction = shares @ (tests @ (missed @ tests)).view(found.actions, -1) / shares.sum()
    return found.constant.index_add(0, found.used, correction)
