"""The sample's Bellman equations, as noisy linear observations of the weights."""

import math

import torch
from torch import Tensor

from ..bellman.operators import Matrix, Operator, written_out
from ..bellman.sums import Sums
from ..models.base import cholesky
from .shapes import Kernel, white_noise

THIN = 200.0  # τ in rows, where next states are wholly random and the rows are few
PLENTY = 3.0  # τ halves when the rows reach the squared number of equations, over this
MANY = 75  # equations; among more, all are thin, and doubting them all would only shrink the fit
LEAST_RIDGE = 1e-10  # in rows
# The ridge on the dynamics, in rows: if next states are wholly random, and if each row is alone.
RANDOM_RIDGE, SPARSE_RIDGE = 3.0, 0.5
PROBES = 8  # random vectors that estimate a trace
REGRESSION_STEPS = 4
MOST_LEADING, LEADING_ENTRIES = 512, 2**21  # test functions, and the numbers in them
MOST_SWEEPS, SWEPT_ENTRIES, UNSWEPT = 100, 2**20, 1e-3


class Equations:
    """Φᵀy = ΦᵀΨθ + noise for one kind of target, where the noise has the covariance σ²(G + τU⁻¹).

    G = ΦᵀΦ would be its covariance at the true weights. But the noise of the next states is in the
    matrix too, and a fit could cancel that by making the values flat. So an equation is trusted
    less if it pools fewer than about τ rows, counting those of states that U makes alike.

    Regressions on the features are exact if the sums are `Sums.small`. Otherwise they are exact on
    some smooth *leading* functions, and approach the rest by a few steps of iteration.

    Args:
        usual: U, a covariance of the weights that says which functions are smooth.
        tested: how many smooth functions to take for `sample`, beside half as many random ones.

    Attributes:
        tests, images: (d, p) the leading functions T, with TᵀGT = I, and GT. For small sums they
            span all the features.
        ahead: ΨᵀΦT, for sums that are not small.
        rank: about the number of independent equations.
        thin: τ.
        rest: (d,) about the diagonal of G beyond the leading functions.
    """

    def __init__(self, sums: Sums, usual: Kernel, tested: int) -> None:
        self.sums, self.usual, size = sums, usual, len(sums.phi)
        wanted = min(math.isqrt(sums.count), MOST_LEADING, LEADING_ENTRIES // size)
        smooth = tested if sums.small else max(wanted, tested)
        draws = usual.draw(max(min(smooth, size), PROBES))
        self._smooth = min(smooth, size)
        leading = self._orthogonal(self._leading_functions(draws, tested // 2))
        self.tests, self.images, self.ahead = leading
        if sums.small:
            identity = torch.ones_like(sums.phi).diag()
            root = cholesky(self._with_ridge(sums.phi_phi, LEAST_RIDGE), 1e-14)
            self.tests = torch.linalg.solve_triangular(root, identity, upper=False).T
            self.images = sums.phi_phi @ self.tests
        self.rank, self.rest = self._measure_the_rest()
        if sums.rows is not None and self.rest.any():  # with so few rows, count what noise explains
            noise = sums.rows[0].T @ white_noise(draws, sums.count, PROBES, seed=3).sign()
            self.rank = self._explained(noise) / PROBES
        fading = 1 + PLENTY * sums.count / max(self.rank, 1) ** 2 + (self.rank / MANY) ** 2
        self._randomness = self._scatter(draws[:, :PROBES]) ** 2
        self.thin = THIN * self._randomness / fading + LEAST_RIDGE
        independent = range(min(self.ahead.shape[1], math.ceil(self.rank - 0.01)))
        chosen = [*independent[:tested], *independent[self._smooth :]]
        self._sampled = [part[:, chosen] for part in leading]

    def sample(self) -> tuple[Tensor, Tensor]:
        """H and y of a few combinations y = Hθ + noise, whose noises are independent and equal."""
        tests, images, ahead = self._sampled
        root = cholesky(tests.T @ self.noise(tests, images))
        both = torch.cat([ahead, (self.sums.phi_y @ tests)[None]])
        both = torch.linalg.solve_triangular(root, both.T, upper=False)
        return both[:, :-1], both[:, -1]

    def noise(self, columns: Tensor, images: Tensor | None = None) -> Tensor:
        """(G + τU⁻¹) times (d, j) columns. Their ``images`` under G may be known already."""
        images = self.sums.phi_phi @ columns if images is None else images
        return images + self.thin * self.usual.solve(columns)

    def dense_noise(self) -> Tensor:
        """That matrix itself."""
        return self._with_ridge(self.sums.phi_phi, self.thin)

    def unexplained(self, weights: Tensor) -> tuple[float, float]:
        """The summed squared residual that no other weights could explain, and its freedom."""
        total, sums = self.sums.residuals(weights)
        return max(total - self._explained(sums), 0), max(self.sums.count - self.rank, 0)

    def summing(self, *, tabular: bool) -> Matrix:
        """From the weights of a reward to those of its discounted sum along the dynamics.

        The dynamics are a ridge regression of the next features on the leading functions. For a
        large table, the first steps are instead taken from state to state, until little is left
        that those functions would miss.
        """
        sums = self.sums
        ridge = RANDOM_RIDGE * self._randomness**2 + SPARSE_RIDGE * max(self.rank, 1) / sums.count
        if sums.small:
            return _solved(*(self._with_ridge(x, ridge) for x in (sums.phi_psi, sums.phi_phi)))
        # The random functions stay out, so that `sample` shows what this regression misses.
        tests, images, ahead = (x[:, : self._smooth] for x in (self.tests, self.images, self.ahead))
        system = (ahead + ridge * self.usual.solve(tests)).T @ tests
        later, counts = _solved(system, (images - ahead).T), sums.squares[:, None]
        shrunk = 1 / (counts + ridge)

        def onward(values: Tensor) -> Tensor:
            return (sums.phi_psi @ values).addcmul_(counts, values, value=-1).mul_(-shrunk)

        sweeps, left = 0, white_noise(counts, len(counts), 1) + 1
        while tabular and sweeps < min(MOST_SWEEPS, max(SWEPT_ENTRIES // len(counts), 4)):
            if sums.energy(left) - (images.T @ left).square().sum() < UNSWEPT * counts.sum():
                break
            sweeps, left = sweeps + 1, onward(left)

        def times(rewards: Tensor) -> Tensor:
            rewards = rewards.contiguous()
            total = torch.zeros_like(rewards)
            for _ in range(sweeps):
                total, rewards = total.add_(rewards), onward(rewards)
            return total.add_(rewards).addmm_(tests, later @ rewards)

        def transposed_times(columns: Tensor) -> Tensor:
            columns = columns.contiguous()
            total = columns.addmm(later.T, tests.T @ columns)
            for _ in range(sweeps):
                total *= -shrunk
                total = (sums.phi_psi.T @ total).addcmul_(counts, total, value=-1).add_(columns)
            return total

        return Operator(times, transposed_times)

    def _with_ridge(self, matrix: Matrix, ridge: float) -> Tensor:
        return written_out(matrix, self.sums.phi).add(self.usual.precision, alpha=ridge)

    def _leading_functions(self, draws: Tensor, more: int) -> Tensor:
        """Functions that are smooth and well sampled, and then up to ``more`` random ones.

        Without those, a prior that suits only the smooth functions would pass unchallenged.
        """
        size, deviations = len(draws), self.usual.variances(own=True).sqrt()[:, None]
        sampled = deviations * (self.sums.phi_phi @ draws[:, :size])
        smooth = self.usual @ (torch.linalg.qr(sampled).Q / deviations)
        random = white_noise(draws, size, min(more, size - self._smooth), seed=1)
        random = random / (self.sums.squares[:, None] + deviations**-2).sqrt()
        return torch.cat([smooth, random], 1)

    def _orthogonal(self, functions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images, ahead = self.sums.tested_by(functions)
        root = cholesky(functions.T @ (images + LEAST_RIDGE * self.usual.solve(functions)))
        rotation = torch.linalg.inv(root).T
        return functions @ rotation, images @ rotation, ahead @ rotation

    def _measure_the_rest(self) -> tuple[float, Tensor]:
        """Features that overlap repeat one another's equations, so each counts as much less."""
        squares, images = self.sums.squares, self.images
        rank, units = float((self.tests * images).sum()), squares.rsqrt().nan_to_num(0, 0, 0)
        left = 0 if self.sums.small else float((squares - images.square().sum(1)) @ units.square())
        if left <= 1e-9 * len(squares):
            return rank, 0 * squares
        probes = units[:, None] * white_noise(squares, len(squares), PROBES, seed=2).sign()
        beyond = self._beyond(probes)
        overlap = float((units[:, None] * beyond).square().sum() / (probes * beyond).sum().abs())
        return rank + left / overlap, overlap * squares

    def _explained(self, sums: Tensor) -> float:
        """The sum of squares of the regression on the features, of residuals with these sums.

        Beyond the leading functions, a few steps of conjugate gradients approach it from below.
        """
        leading = self.tests.T @ sums
        found = float(leading.square().sum())
        if not self.rest.any():
            return found
        left, units = sums - self.images @ leading, (1 / self.rest).nan_to_num(0, 0, 0)[:, None]
        direction, size = torch.zeros_like(sums), math.inf
        for _ in range(REGRESSION_STEPS):
            size, earlier = float((units * left.square()).sum()), size
            if size <= 1e-9 * found:
                break
            direction = units * left + size / earlier * direction
            image = self._beyond(direction)
            length = size / max(float((direction * image).sum()), 1e-9 * size)
            found, left = found + length * size, left - length * image
        return found

    def _beyond(self, columns: Tensor) -> Tensor:
        """G, less its part along the leading functions, times (d, j) columns."""
        return self.sums.phi_phi @ columns - self.images @ (self.images.T @ columns)

    def _scatter(self, draws: Tensor) -> float:
        """The share of ψᵀθ's energy that the state does not predict, for random weights θ.

        That is the noise in the equations' matrix: near 0 for smooth features of a deterministic
        task.
        """
        sums = self.sums
        total, steps = sums.differences(draws)
        share = max(1 - self._explained(steps) / (total + 1e-300), 0)
        return min((sums.count * share + 1) / (max(sums.count - self.rank, 0) + 1), 1)


def _solved(matrix: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_ex(matrix, columns)[0].nan_to_num(0, 0, 0)
