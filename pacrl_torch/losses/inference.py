"""What the Bellman equations say of weights that have a Gaussian prior."""

import math
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from ..bellman.operators import written_out
from ..bellman.solver import conjugate_residuals
from ..models.base import PrecisionForm, cholesky
from ..models.prior import GaussianPrior
from .covariance import Covariance, Shapes
from .equations import LEADING_ENTRIES, Equations
from .shapes import Kernel, Shape, offset_shape, prior_shape, smooth_shapes
from .statistics import Statistics

# So many smooth temporal differences fit the loss's own parameters: 2√d, within these limits.
TESTED, TESTED_IF_SPARSE = (32, 96), 340  # a sparse structure has a scale for each weight
# The iteration is checked at these steps. It stops when the values' squared change since the last
# check is a small share of the error that the noise must leave, or of the way that they have come.
CHECKS = [round(4 * 1.5**power) for power in range(17)]
NOISE, WAY = 0.1, 1e-4
FEW_STEPS = 20  # where weights far outnumber the rows, more steps would only interpolate them


class Inference:
    """Gaussian regression of the weights θ on one or two kinds of `Equations`.

    The work is done on the weights that the data uses. The others follow them through the direct
    `Shapes`, whose arguments these are.

    Attributes:
        tested, sides: (p, d) H and (p,) y of the equations y = Hθ + noise to which the loss's own
            parameters are fitted.
        kinds: (p,) 0 for an equation of temporal differences, 1 for one of returns.
    """

    def __init__(self, found: Statistics, structure: str, priors: Sequence[GaussianPrior]) -> None:
        self.found, steps = found, found.sums[0]
        independent = Shape.independent(found.sizes[found.used] ** -2).normalised(steps)
        smooth = [shape.normalised(steps) for shape in smooth_shapes(found)]
        shapes = [independent, offset_shape(found.constant, found.used), *smooth[:1]]
        ones = steps.phi.new_ones(len(shapes))
        self._usual = Kernel(shapes, ones, found.actions, ones)
        size = len(steps.phi)
        tested = max(min(2 * math.isqrt(size), LEADING_ENTRIES // size, TESTED[1]), TESTED[0])
        counts = (TESTED_IF_SPARSE,) * 2 if structure == "sparse" else (tested, TESTED[0])
        self.equations = [
            Equations(sums, self._usual, count)
            for sums, count in zip(found.sums, counts, strict=False)
        ]
        own = [prior_shape(prior, found.weights).normalised(steps) for prior in priors]
        self.shapes = Shapes(found, self.equations[0], independent, smooth, structure, own)
        rows, sides = zip(*(each.sample() for each in self.equations), strict=True)
        self.tested, self.sides = torch.cat(rows), torch.cat(sides)
        self.kinds = (torch.arange(len(self.tested)) >= len(rows[0])).long().to(steps.phi.device)
        self._images = self.shapes.images(self.tested, self.tested * (1 - self.kinds)[:, None])

    def spread(self, scales: Tensor, noises: Tensor) -> Tensor:
        """(p, p) the covariance of the tested equations' left sides."""
        images, count = self._images.flatten(1), len(self._images)
        spread = (scales[:count] @ images).view(self._images.shape[1:]) + noises[self.kinds].diag()
        if len(scales) > count:
            spread = spread + self.tested * (self.shapes.single * scales[count:]) @ self.tested.T
        return spread

    def pilot(self, centre: Tensor, scales: Tensor, noises: Tensor) -> Tensor:
        """The posterior mean of the weights in use, given only the tested equations."""
        residual = (self.sides - self.tested @ centre)[:, None]
        pull = self.tested.T @ torch.cholesky_solve(residual, cholesky(self.spread(scales, noises)))
        return centre + (Covariance(self.shapes, scales) @ pull)[:, 0]

    def condition(
        self, centre: Tensor, scales: Tensor, noises: Tensor, *, dense: bool
    ) -> tuple[PrecisionForm, PrecisionForm]:
        """The prior whose mean for all weights is ``centre``, and the posterior given all rows.

        If ``dense``, their precisions are matrices, and gradients reach the arguments. Otherwise
        they are diagonals, and may be estimates. The posterior's mean is the same either way. The
        weights that are not in use count as independent, with the mean variance of the others.
        """
        weights, covariance = self.found.weights, Covariance(self.shapes, scales)
        solve = self._directly if dense or self.found.sums[0].small else self._iteratively
        step, *precisions = solve(centre[weights], covariance, noises)
        unused, whole = covariance.variances(own=False).mean(), step
        if len(weights) < len(centre):
            whole = covariance.direct.extend(step[:, None])[:, 0].index_put((weights,), step)

        def form(mean: Tensor, precision: Tensor) -> PrecisionForm:
            whole = (1 / unused).expand(len(mean))
            if dense:
                index = weights[:, None], weights
                return PrecisionForm(mean, whole.diag().index_put_(index, precision))
            diagonal = precision if precision.ndim == 1 else precision.diagonal()
            return PrecisionForm(mean, whole.index_put((weights,), diagonal))

        return form(centre, precisions[0]), form(centre + whole, precisions[1])

    def _directly(
        self, centre: Tensor, covariance: Covariance, noises: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The step from the prior's mean to the posterior's, and the two precisions."""
        identity = torch.ones_like(centre).diag()
        before = cholesky(covariance @ identity + 1e-280 * identity, 1e-11).cholesky_inverse()
        after, pull = before, torch.zeros_like(centre)
        for kind, each in enumerate(self.equations):
            matrix = written_out(each.sums.phi_psi, centre)
            noise = noises[kind] * each.dense_noise()
            if kind == 0 and covariance.bias is not None:
                noise = noise + matrix @ (covariance.bias @ matrix.T)
            both = torch.cat([matrix, (each.sums.phi_y - matrix @ centre)[:, None]], 1)
            both = torch.linalg.solve_triangular(cholesky(noise, 1e-14), both, upper=False)
            product = both[:, :-1].T @ both
            after, pull = after + product[:, :-1], pull + product[:, -1]
        return torch.cholesky_solve(pull[:, None], cholesky(after, 1e-15))[:, 0], before, after

    @torch.no_grad()
    def _iteratively(
        self, centre: Tensor, covariance: Covariance, noises: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The same with diagonal precisions. The step is KAᵀ(AKAᵀ + noise)⁻¹(Φᵀy - A·centre).

        The rough solver is exact along the leading functions, and diagonal beyond them.
        """
        equations, steps, size = self.equations, self.equations[0], len(centre)
        own, usual = covariance.variances(own=True), self._usual.variances(own=True)

        def pulls(columns: Tensor) -> list[Tensor]:
            parts = zip(equations, columns.split(size), strict=True)
            return [each.sums.phi_psi.T @ part for each, part in parts]

        def signal(first: Tensor, *others: Tensor) -> Tensor:
            step = covariance @ sum(others, first)
            seen = step if covariance.bias is None else step + covariance.bias @ first, step
            return torch.cat([e.sums.phi_psi @ x for e, x in zip(equations, seen, strict=False)])

        def times(columns: Tensor) -> Tensor:
            parts = zip(equations, noises, columns.split(size), strict=True)
            return signal(*pulls(columns)) + torch.cat([s * e.noise(x) for e, s, x in parts])

        before = 1 / (own + 1e-9 * covariance.variances(own=False))
        after, noise_images, diagonals = before, [], []
        # A table's G is diagonal, so only the smoothest functions are hard for the iteration.
        lead = slice(TESTED[0] if self.found.tabular else None)
        for each, noise in zip(equations, noises, strict=True):
            trust = each.sums.squares / (each.sums.squares + each.thin / usual)
            after = after + trust * (each.ahead.square().sum(1) + each.rest) / noise
            noise_images.append(noise * each.noise(each.tests[:, lead], each.images[:, lead]))
            diagonals.append(own * each.rest**2 + noise * (each.rest + each.thin / usual))
        tests = torch.block_diag(*(each.tests[:, lead] for each in equations))
        diagonal = torch.cat(diagonals)
        images = signal(*torch.block_diag(*(e.ahead[:, lead] for e in equations)).split(size))
        images += torch.block_diag(*noise_images)
        root = cholesky(tests.T @ images)

        def roughly(columns: Tensor) -> Tensor:
            amounts = torch.cholesky_solve(tests.T @ columns, root)
            rest = (columns - images @ amounts) / diagonal[:, None]
            return rest + tests @ (amounts - torch.cholesky_solve(images.T @ rest, root))

        residual = torch.cat([e.sums.phi_y - e.sums.phi_psi @ centre for e in equations])[:, None]
        most = FEW_STEPS if size > 4 * steps.sums.count else CHECKS[-1]
        step, count = 0 * centre[:, None], 0
        solutions = enumerate(islice(conjugate_residuals(times, residual, roughly), most), start=1)
        for count, solved in solutions:
            if count in CHECKS:
                step, earlier = covariance @ torch.stack(pulls(solved)).sum(0), step
                enough = max(NOISE * steps.rank * noises[0], WAY * steps.sums.energy(step))
                if steps.sums.energy(step - earlier) <= enough:
                    break
        if count not in CHECKS:
            step = covariance @ torch.stack(pulls(solved)).sum(0)
        return step[:, 0], before, after


def gaussian_cost(residual: Tensor, covariance: Tensor) -> Tensor:
    """½rᵀC⁻¹r + ½ ln det C. Its gradient reuses C⁻¹, at a third of the cost of autograd's."""
    fixed = covariance.detach().clone()
    fixed.diagonal().mul_(1 + 1e-13 * len(fixed))
    root, failed = torch.linalg.cholesky_ex(fixed)
    if failed:  # at scales so far apart that rounding shows; a line search then retreats
        return covariance.trace() * math.inf
    inverse = torch.cholesky_inverse(root)
    solved = inverse @ residual.detach()
    misfit, slope = solved @ residual, inverse.addr_(solved, solved, beta=0.5, alpha=-0.5)
    tangent = misfit + slope.T.flatten() @ covariance.flatten()
    return tangent + (misfit.item() / 2 + root.diagonal().log().sum().item() - tangent.item())
