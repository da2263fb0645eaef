"""Weigh the chance that a prior is right as it stands, or but for an offset or a factor.

A free fit pays for every direction that it could move in. These simple hypotheses pay for none, one
or two, so they win by much where they hold. Each is tested on its own temporal differences, with a
variance for each row, so that a few rare large ones do not overturn a good prior.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..bellman.design import Piece, Sums
from .equations import Equations
from .evidence import Evidence, log_density

COSTS = (0.0, 2.5, 2.5, 3.5, 1.5)  # prior odds in nats against the four fits, and the free one
FACTOR_VARIANCE = 0.5


def row_variances(squares: Tensor, leverage: Tensor, pooled: Tensor) -> Tensor:
    """Each row's squared error, shrunk toward the pooled one, most where few rows are like it."""
    own = 0.7 / (1 + 2 * leverage)
    return own * squares + (1 - own) * pooled


class Hypotheses:
    """The fits θ0, θ0 + offset, factor · θ0 and both, and the test of whether more is needed.

    Args:
        index: which of the equations' priors θ0 is.
        width: of the declared range of returns, or 0.

    Attributes:
        weights: (d, 4) the four fits.
        factors: (4,) their factors on θ0.
    """

    def __init__(self, equations: Equations, index: int, width: float) -> None:
        self.equations, count = equations, equations.count
        mean, constant, gram = equations.means[:, index], equations.constant, equations.gram
        centred = mean - constant * (equations.total @ mean) / count
        spread = (centred @ gram @ centred / count).clamp(min=0)
        # The value under θ0 and a constant are the instruments. Neither holds any sampling noise.
        unit = (spread + 1e-12 * (mean @ gram @ mean) / count + 1e-300).rsqrt()
        self._instruments = torch.stack([constant, centred * unit], 1)
        directions = torch.stack([constant, mean], 1)
        self._slopes = self._instruments.T @ equations.matrix @ directions
        self._residual = (equations.vector - equations.matrix @ mean) @ self._instruments
        simple = equations.simple[[-2, index, -1]][:, [-2, index, -1]] / count
        self._fading = (self._slopes[0, 0] / count).clamp(min=1 / count)
        offset = spread + (self._residual[0] / count / self._fading).square()
        zero, factor = torch.zeros_like(offset), torch.full_like(offset, FACTOR_VARIANCE)
        pairs = ((zero, zero), (offset, zero), (zero, factor), (offset, factor))
        self._priors = torch.stack([torch.diag(torch.stack(pair)) for pair in pairs])
        # A large temporal difference may be too rare to have been seen. Allow for one.
        unseen = torch.minimum(width * self._fading, 3 * spread.sqrt()).square() / count
        self._unseen = unseen + 1e-12 * simple.diagonal()[1:].sum() + 1e-300

        def mean_square(move: Tensor) -> Tensor:
            combination = torch.stack([-move[0], -1 - move[1], torch.ones_like(move[0])])
            return (combination @ simple @ combination).clamp(min=0)

        self._pooled = [mean_square(torch.zeros_like(self._residual))]
        noise = self._instruments.T @ gram @ self._instruments * (self._pooled[0] + self._unseen)
        solved = torch.linalg.solve_ex(self._covariances(noise), self._residual[None, :, None])[0]
        moves = (self._priors @ self._slopes.T @ solved)[..., 0].nan_to_num(0, 0, 0)
        self._pooled.append(mean_square(moves[-1]))
        self.weights, self.factors = mean[:, None] + directions @ moves.T, 1 + moves[:, 1]

    def sums(self, piece: Piece, leverage: Tensor) -> Sums:
        """What `probabilities` needs from a second pass."""
        errors = [piece.returns - piece.change(weights) for weights in self.weights.T[[0, -1]]]
        exact, adjusted = (
            row_variances(each.square(), leverage, pooled) + self._unseen
            for each, pooled in zip(errors, self._pooled, strict=True)
        )
        instruments = piece.rows @ self._instruments
        return {
            "exact": instruments.T @ (exact[:, None] * instruments),
            "adjusted": piece.rows.cross(piece.rows, adjusted),
            "powers": torch.stack([(errors[0] ** power).sum() for power in (1, 2, 3)]),
        }

    def probabilities(self, sums: Sums, shapes: Sequence[Tensor]) -> Tensor:
        """(5,) of the four fits, and last that the Bellman residual has one of these shapes too."""
        equations, tested = self.equations, self.equations.tested
        # A sample that is short of its rare large errors also shows too small a variance. Its mean
        # then points away from its skew, by as much as is missing.
        total, squares, cubes = sums["powers"]
        missing = (-(total / squares) * (cubes / squares)).nan_to_num(0, 0, 0).clamp(min=0)
        covariances = self._covariances(sums["exact"] * (1 + missing))
        simple = torch.stack([log_density(self._residual, each) for each in covariances])
        pooled = self._pooled[1] + self._unseen
        evidence = Evidence(
            tested.T @ equations.gram,
            (equations.vector - equations.matrix @ self.weights[:, -1]) @ tested,
            tested.T @ sums["adjusted"] @ tested,
            shapes,
            pooled * equations.count,
        )
        point = evidence.descend(start=-3.0)
        # Row variances make a test slow to reject, and one pooled variance makes it rash.
        rash = evidence.gain(point, torch.diag(pooled.expand(tested.shape[1])))
        free = simple[-1] + (evidence.gain(point) + rash) / 2
        # A prior that must shrink to next to nothing is simply wrong.
        simple = simple - self.factors.clamp(min=0.01).log().square()
        # The free fit has tuned its scales, which is worth more nats the more rows there are.
        free = free - 0.7 * min(math.log(max(equations.count / 100, 1)), 4)
        return (torch.cat([simple, free[None]]) - simple.new_tensor(COSTS)).softmax(0)

    def _covariances(self, noise: Tensor) -> Tensor:
        """(4, 2, 2) of the two instruments' residuals under each hypothesis."""
        jitter = torch.diag((1e-9 * noise.trace()).expand(2))
        return noise + jitter + self._slopes @ self._priors @ self._slopes.T
