"""The shapes that the covariance of the first stage's prior is a mixture of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..bellman.sums import Sums
from ..features.base import BLOCK_ENTRIES
from ..models.base import Gaussian, cholesky
from .statistics import Statistics

LENGTH_SCALES = (0.25, 1.0)  # as shares of the usual distance between two features
LANDMARKS = 64
REACH = 12  # length scales, beyond which the kernel is below 1e-7


@dataclass(frozen=True)
class Shape:
    """A covariance diag(``diagonal``) + ``factor``·``factor``ᵀ of the u features in use.

    Its methods work along the last axis of (..., u) weights.

    Attributes:
        everywhere: from (..., rank) amounts of the factor's columns to weights for all features, in
            use or not. Without it, those that are not in use are unrelated to the others.
    """

    diagonal: Tensor
    factor: Tensor
    everywhere: Callable[[Tensor], Tensor] | None = None

    @staticmethod
    def independent(variances: Tensor) -> "Shape":
        """Weights that are unrelated."""
        return Shape(variances, variances.new_empty(len(variances), 0))

    @staticmethod
    def mixture(shapes: Sequence["Shape"], scales: Tensor) -> "Shape":
        """Σ scale · shape, for positive scales."""
        roots, ranks = scales.sqrt(), [shape.factor.shape[1] for shape in shapes]

        def everywhere(amounts: Tensor) -> Tensor:
            parts = zip(shapes, roots, amounts.split(ranks, -1), strict=True)
            found = (shape.everywhere(root * x) for shape, root, x in parts if shape.everywhere)
            return sum(found, amounts.new_zeros(()))

        return Shape(
            scales @ torch.stack([shape.diagonal for shape in shapes]),
            torch.cat([shape.factor * root for shape, root in zip(shapes, roots, strict=True)], 1),
            everywhere,
        )

    @property
    def variances(self) -> Tensor:
        """(u,) the diagonal of the whole covariance."""
        return self.diagonal + self.factor.square().sum(1)

    def times(self, weights: Tensor) -> Tensor:
        """The product with the covariance."""
        return (weights @ self.factor @ self.factor.T).addcmul_(weights, self.diagonal)

    def solve(self, weights: Tensor) -> Tensor:
        """The product with its inverse, by Woodbury's identity."""
        return (weights - self._amounts(weights) @ self.factor.T) / self._regression[0]

    def extend(self, weights: Tensor) -> Tensor:
        """What the unused features' weights are expected to be, given those in use."""
        assert self.everywhere is not None
        return self.everywhere(self._amounts(weights))

    def draw(self, noise: Tensor) -> Tensor:
        """Weights with this covariance, from (..., u + rank) white noise."""
        own, common = noise.tensor_split([len(self.diagonal)], -1)
        return (common @ self.factor.T).addcmul_(own, self.diagonal.sqrt())

    def between(self, weights: Tensor) -> Tensor:
        """(j, j) the covariance of (j, ..., u) sums of weights, with a draw for each ``...``."""
        common = (weights @ self.factor).flatten(1)
        if not self.diagonal.any():
            return common @ common.T
        own = (weights * self.diagonal).flatten(1) @ weights.flatten(1).T
        return own.addmm_(common, common.T)

    def normalised(self, steps: Sums) -> "Shape":
        """The multiple that gives the values of the logged states a variance of 1."""
        copies = len(steps.phi) // len(self.diagonal)
        energy = steps.squares @ self.diagonal.repeat(copies)
        if self.factor.numel():
            energy = energy + steps.energy(self.factor.repeat(copies, 1))
        return Shape.mixture([self], steps.count / energy[None]) if energy > 0 else self

    def _amounts(self, weights: Tensor) -> Tensor:
        diagonal, root = self._regression
        sums = (weights / diagonal) @ self.factor
        return torch.cholesky_solve(sums.reshape(-1, len(root)).T, root).T.reshape(sums.shape)

    @cached_property
    def _regression(self) -> tuple[Tensor, Tensor]:
        """The diagonal, kept above 0, and the factor of the precision of the amounts."""
        diagonal = self.diagonal + 1e-9 * self.variances + 1e-280
        scaled = self.factor / diagonal[:, None]
        gram = self.factor.T @ scaled + self.factor.new_ones(scaled.shape[1]).diag()
        return diagonal, cholesky(gram, 1e-16)


class Kernel:
    """The covariance of the weights of all actions, which works on (d, j) columns.

    Each action has a draw of its own from a mixture of the shapes. With ``shared`` scales, all
    actions have one more draw in common. Their mean and their departures from it are independent.
    """

    def __init__(
        self, shapes: Sequence[Shape], scales: Tensor, actions: int, shared: Tensor | None = None
    ) -> None:
        self.own, self._actions, self._mean = Shape.mixture(shapes, scales), actions, None
        if shared is not None and actions > 1:
            self._mean = Shape.mixture(shapes, scales + actions * shared)

    def __matmul__(self, columns: Tensor) -> Tensor:
        return self._apply(Shape.times, columns)

    def solve(self, columns: Tensor) -> Tensor:
        """`Shape.solve`."""
        return self._apply(Shape.solve, columns)

    @cached_property
    def precision(self) -> Tensor:
        """(d, d) the inverse, written out."""
        return self.solve(torch.ones_like(self.variances(own=True)).diag())

    def extend(self, columns: Tensor) -> Tensor:
        """`Shape.extend`."""
        return self._apply(Shape.extend, columns)

    def draw(self, count: int) -> Tensor:
        """(d, count) random weights, the same each time."""
        size = self._actions * sum(self.own.factor.shape)
        return self._apply(Shape.draw, white_noise(self.own.diagonal, size, count))

    def variances(self, *, own: bool) -> Tensor:
        """(d,) about each weight's variance, or only the part that it shares with no other."""
        return (self.own.diagonal if own else self.own.variances).repeat(self._actions)

    def _apply(self, method: Callable[[Shape, Tensor], Tensor], columns: Tensor) -> Tensor:
        if self._actions == 1:
            return method(self.own, columns.T).T
        weights = columns.T.contiguous().unflatten(1, (self._actions, -1))
        if self._mean is None:
            return method(self.own, weights).flatten(1).T
        mean = weights.mean(1, keepdim=True)
        return (method(self.own, weights - mean) + method(self._mean, mean)).flatten(1).T


def white_noise(like: Tensor, size: int, count: int, seed: int = 0) -> Tensor:
    """(size, count) numbers of mean 0 and variance 1, the same each time."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(count, size, generator=generator, dtype=torch.float32)
    return draws.sub_(0.5).mul_(12**0.5).to(like).T


def offset_shape(constant: Tensor, used: Tensor) -> Shape:
    """One number added to all values, where the weights ``constant`` give the value 1."""
    return Shape(0 * constant[used], constant[used, None], lambda amounts: amounts * constant)


def prior_shape(prior: Gaussian, weights: Tensor) -> Shape:
    """A prior's own covariance of some ``weights``."""
    scale = prior.scale().to(weights.device)[weights]
    return Shape.independent(scale.square()) if scale.ndim == 1 else Shape(0 * scale[:, 0], scale)


def smooth_shapes(found: Statistics) -> list[Shape]:
    """Shapes that favour smooth values, the rougher first.

    They give rough features small weights, or neighbouring features alike ones.
    """
    if found.roughness is not None:
        return [Shape.independent((1 + found.roughness[found.used]) ** -power) for power in (3, 6)]
    if found.centres is None:
        return []
    shown = found.centres[found.used]
    middle = shown.mean(0)
    usual = max(float((shown - middle).norm()) * (2 / len(shown)) ** 0.5, 1e-12)
    return [_matern(found, middle, length * usual) for length in LENGTH_SCALES]


def _matern(found: Statistics, middle: Tensor, length: float) -> Shape:
    """The Matérn 3/2 kernel, through landmarks. The variance that they miss is on the diagonal."""
    centres, used, sizes = found.centres, found.used, found.sizes
    assert centres is not None
    # Multiples of the golden ratio spread evenly, and fall in step with no grid.
    order = (torch.arange(len(used), device=used.device).double() * (5**0.5 - 1) / 2).frac()
    chosen = order.argsort()[:LANDMARKS]
    landmarks = centres[used[chosen]] - middle

    def kernel(features: Tensor) -> Tensor:
        distances = torch.cdist(centres[features] - middle, landmarks)
        distances = distances.mul_(3**0.5 / length).clamp_(max=100)
        return distances.neg().exp_().mul_(distances.add_(1))

    shown = kernel(used)
    root = cholesky(shown[chosen], 1e-11)

    def everywhere(amounts: Tensor) -> Tensor:
        reach = landmarks.norm(dim=1).max() + REACH * length
        near = ((centres - middle).norm(dim=1) < reach).index_fill_(0, used, False).nonzero()[:, 0]
        amounts = torch.linalg.solve_triangular(root, amounts, upper=False, left=False)
        whole = amounts.new_zeros(*amounts.shape[:-1], len(centres))
        for part in near.split(BLOCK_ENTRIES // 8 // LANDMARKS):
            whole[..., part] = amounts @ kernel(part).T / sizes[part]
        return whole

    factor = torch.linalg.solve_triangular(root, shown.T, upper=False).T / sizes[used, None]
    return Shape((sizes[used] ** -2 - factor.square().sum(1)).clamp(min=0), factor, everywhere)
