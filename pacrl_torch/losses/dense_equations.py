"""The equations of few enough features for d × d matrices."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from ..bellman.moments import Moments
from ..features.base import FeatureMap
from ..features.constant import WithConstant
from ..models.base import PrecisionForm
from .equations import TESTED, THIN, Equations, Tested, cholesky, equal_weights
from .kernels import smooth_shapes
from .statistics import Statistics

DYNAMICS_RIDGE = 0.3  # in rows, for the regression of next features on features


class DenseEquations(Equations):
    """Each equation weighs the rows' residuals by one test function.

    The test functions are orthogonal on the sample, and in order of how many rows a smooth
    function of their shape pools. An equation that pools few is trusted less: its own noise is in
    its matrix too, and a fit could cancel that noise by making the values flat.

    Args:
        structure: which shapes the prior's covariance has; see `PlugInLoss`.
        own: further (d, d) shapes.
    """

    def __init__(
        self, found: Statistics, features: FeatureMap, structure: str, own: Sequence[Tensor]
    ) -> None:
        self.moments, steps = found.moments, found.moments[0]
        independent = self._unit(found.sizes.pow(-2).diag())
        smooth = [
            self._unit(s) for s in smooth_shapes(found.sizes, found.centres, features.roughness)
        ]
        equal = equal_weights(steps, found.sizes)
        if isinstance(features, WithConstant):
            equal = torch.nn.functional.pad(0 * equal[:-1], (0, 1), value=1.0)
        root = cholesky(sum(smooth[:1], independent + equal.outer(equal)))
        self._tests = [_orthogonal(root, each.phi_phi.detach()) for each in self.moments]
        pairs = zip(self.moments, self._tests, strict=True)
        self._thin = [THIN * _scatter(each, root, *tests) for each, tests in pairs]
        tests, pooled = self._tests[0]
        self.constant = equal + tests @ (
            (steps.phi - steps.phi_phi @ equal) @ tests / (pooled + 1e-9 * pooled[:1])
        )
        offset = self.constant.outer(self.constant)
        shapes = [offset, independent, *smooth, *map(self._unit, own)]
        if structure == "smooth" and smooth:
            del shapes[1]
        elif structure in ("independent", "sparse"):
            del shapes[2 : 2 + len(smooth)]
        elif structure == "auto":
            shapes += self._along_dynamics([independent, *smooth[:1]]) + self._faint()
        self._independent, self._shapes = independent.diagonal(), torch.stack(shapes)
        self.shapes, self.biases = len(shapes), 2 * (len(self.moments) - 1)
        self._whiten()

    def of_moments(self, moments: Sequence[Moments]) -> Self:
        """The same test functions and shapes on other moments, through which gradients pass."""
        other = copy.copy(self)
        other.moments = moments
        other._whiten()
        return other

    def tested(self, weights: Tensor, *, separate: bool) -> Tested:
        parts = [
            part if separate else part[:count]
            for part, count in zip(self._white, TESTED, strict=False)
        ]
        kinds = torch.cat([part.new_full((len(part),), k) for k, part in enumerate(parts)]).long()
        matrix, vector = torch.cat(parts).tensor_split([-1], 1)
        images = [matrix @ self._shapes @ matrix.T]
        if self.biases:
            images.append(self._bias_images(matrix * (kinds == 0)[:, None]))
        own = matrix * self._independent.sqrt() if separate else None
        return Tested(kinds, vector[:, 0], matrix @ weights, torch.cat(images), own)

    def unexplained(self, kind: int, weights: Tensor) -> tuple[Tensor, int]:
        moments, (tests, pooled) = self.moments[kind], self._tests[kind]
        explained = (((moments.phi_y - moments.phi_psi @ weights) @ tests).square() / pooled).sum()
        total = moments.count * moments.squared_error(weights)
        return (total - explained).clamp(min=0), max(moments.count - len(pooled), 0)

    def condition(
        self, centre: Tensor, scales: Tensor, variances: Tensor, noises: Tensor
    ) -> tuple[PrecisionForm, PrecisionForm]:
        covariance = torch.tensordot(scales[: self.shapes], self._shapes, 1)
        root = cholesky(covariance + (variances * self._independent + 1e-280).diag(), 1e-11)
        prior = PrecisionForm(centre, root.cholesky_inverse(), root.diagonal().log().sum())
        parts = [part / noise.sqrt() for part, noise in zip(self._white, noises, strict=True)]
        if self.biases:
            bias = torch.tensordot(scales[self.shapes :], self._bias_images(parts[0][:, :-1]), 1)
            noise = cholesky(bias + torch.ones_like(bias.diagonal()).diag())
            parts[0] = torch.linalg.solve_triangular(noise, parts[0], upper=False)
        matrix, vector = torch.cat(parts).tensor_split([-1], 1)
        root = cholesky(prior.precision + matrix.T @ matrix, 1e-15)
        step = torch.cholesky_solve(matrix.T @ (vector - matrix @ centre[:, None]), root)[:, 0]
        return prior, PrecisionForm(centre + step, root @ root.T, -root.diagonal().log().sum())

    def _whiten(self) -> None:
        """(H, y) of each kind, with noise of unit variance. Leading rows stand alone."""
        self._white = []
        for moments, (tests, pooled), thin in zip(
            self.moments, self._tests, self._thin, strict=True
        ):
            # The flattening fades as the rows outgrow the squared number of equations.
            doubt = thin * pooled / (pooled + moments.count / max(len(pooled), 1) ** 2)
            root = cholesky(tests.T @ moments.phi_phi @ tests + doubt.diag())
            sides = tests.T @ torch.cat([moments.phi_psi, moments.phi_y[:, None]], 1)
            self._white.append(torch.linalg.solve_triangular(root, sides, upper=False))

    def _bias_images(self, matrix: Tensor) -> Tensor:
        offset = matrix @ self.constant
        return torch.stack([offset.outer(offset), matrix * self._independent @ matrix.T])

    def _unit(self, shape: Tensor) -> Tensor:
        steps = self.moments[0]
        variance = (shape * steps.phi_phi).sum() / steps.count
        return shape / variance.where(variance > 0, 1)

    def _faint(self) -> list[Tensor]:
        """Features that nearly repeat one another hide directions, which more rows reveal."""
        tests, pooled = self._tests[0]
        faintest = pooled[:1] * max(len(pooled) / self.moments[0].count, 1e-4) ** 3
        return [self._unit(tests / (pooled + faintest) @ tests.T)]

    def _along_dynamics(self, shapes: Sequence[Tensor]) -> list[Tensor]:
        """The shapes of the values' error if the rewards were off by the given shapes.

        Two tasks' values differ by a Bellman residual summed along the dynamics. So states that
        lead to one another have alike errors, wherever their features lie.
        """
        steps, (tests, pooled) = self.moments[0], self._tests[0]
        ahead = tests / (pooled + DYNAMICS_RIDGE) @ (tests.T @ (steps.phi_phi - steps.phi_psi))
        summed = torch.linalg.inv_ex(torch.ones_like(steps.phi).diag() - ahead)[0].nan_to_num(
            0, 0, 0
        )
        summed = summed - self.constant.outer(steps.phi @ summed / steps.count)
        return [self._unit(summed @ shape @ summed.T) for shape in shapes]


def _scatter(moments: Moments, root: Tensor, tests: Tensor, pooled: Tensor) -> Tensor:
    """The share of ψᵀθ's energy that the state does not predict, for θ of covariance root·rootᵀ.

    That is the noise in the equations' matrix: near 0 for smooth features of a deterministic task.
    """
    total = (moments.psi_psi @ root * root).sum() + 1e-300
    predicted = ((tests.T @ moments.phi_psi @ root).square().sum(1) / pooled).sum()
    share, free = (1 - predicted / total).clamp(min=0), max(moments.count - len(pooled), 0)
    return ((moments.count * share + 1) / (free + 1)).clamp(max=1)


def _orthogonal(root: Tensor, gram: Tensor) -> tuple[Tensor, Tensor]:
    """(d, p) test functions T = root · U with a diagonal TᵀGT, and that diagonal, falling."""
    pooled, vectors = torch.linalg.eigh(root.T @ gram @ root)
    kept = pooled > 1e-12 * pooled[-1]
    return (root @ vectors[:, kept]).flip(1), pooled[kept].flip(0)
