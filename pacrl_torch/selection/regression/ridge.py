"""Ridge regression on the observations, on random cosines of them, or on the candidates' values."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...data.checks import check_count
from ...features.scaling import centre_and_spread
from .base import Covariates, Predictor, Regressor
from .columns import mean_squares, principal_components, rows_by_code, thinned

Design = Callable[[Covariates], Tensor]

MOST_INTERCEPTS = 64  # more actions than this share one in a ValueRidge


def ridge_weights(design: Tensor, targets: Tensor, penalty: float | None = None) -> Tensor:
    """The (d, k) weights that minimise ‖Xw - y‖² + penalty·‖w‖², for (n, d) X and (n, k) y.

    Without a penalty, each target takes the one with the least generalised cross-validation
    error, from a grid that follows the scale of the design. One eigendecomposition serves all.
    """
    eigenvalues, basis = principal_components(design.T @ design)
    eigenvalues = eigenvalues.clamp_min(0)[:, None]
    projections = basis.T @ (design.T @ targets)
    if penalty is not None:
        return basis @ (projections / (eigenvalues + penalty))
    largest = float(eigenvalues.max()) or 1.0
    grid = largest * torch.logspace(-11, 2, 40, dtype=torch.float64, device=basis.device)
    inverse = 1 / (eigenvalues + grid)
    explained = ((eigenvalues + 2 * grid) * inverse.square()).T @ projections.square()
    # Counting each degree of freedom 1.4 times keeps the criterion away from interpolation.
    spare = len(design) - 1.4 * (eigenvalues * inverse).sum(0)[:, None]
    errors = (len(design) * mean_squares(targets) - explained).clamp_min(0) / spare.square()
    best = torch.where(spare > 0, errors, torch.inf).argmin(0)
    return basis @ (projections * inverse[:, best])


class Ridge(Regressor):
    """Ridge regression on the standardised observations and a constant, one fit per action.

    Args:
        penalty: The weight on ‖w‖², added to the sum of squares. By default each target's is
            chosen by generalised cross-validation.
    """

    steady = True
    raw = False

    def __init__(self, *, penalty: float | None = None) -> None:
        if penalty is not None and not penalty > 0:
            raise ValueError(f"penalty must be positive, or None to choose it; got {penalty}.")
        self.penalty = penalty

    def design(self, covariates: Covariates, seed: int) -> Design:
        """The map from covariates to the design matrix. It never sees a target."""
        project = covariates.axes(covariates.observations.shape[1])
        return lambda rows: pad(project(rows.observations), (0, 1), value=1.0)

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        design, known = self.design(covariates, seed), replace(covariates, values=None)
        weights, own = {}, targets.new_empty(targets.shape)
        for action, rows in rows_by_code(known.actions).items():
            matrix = design(known[rows])
            weights[action] = ridge_weights(matrix, targets[rows], self.penalty)
            own.index_copy_(0, rows, matrix @ weights[action])

        def predict(new: Covariates) -> Tensor:
            if new is covariates:
                return own
            new, fits = replace(new, values=None), own.new_zeros(len(new), own.shape[1])
            for action, rows in rows_by_code(new.actions).items():
                if action in weights:
                    fits[rows] = design(new[rows]) @ weights[action]
            return fits

        return predict


class RandomFourier(Ridge):
    """Ridge regression on the observations and random cosines of them, one fit per action.

    Frequencies are Gaussian (Rahimi and Recht, 2007), at three scales in turn. The cosines
    see the 16 widest axes of the standardised observations.

    Args:
        size: The number of cosines.
        bandwidth: The middle length scale, in standard deviations of the observations.
        penalty: As for `Ridge`.
    """

    def __init__(
        self, *, size: int = 128, bandwidth: float = 0.5, penalty: float | None = None
    ) -> None:
        super().__init__(penalty=penalty)
        if not 0 < bandwidth < math.inf:
            raise ValueError(f"bandwidth is {bandwidth!r}. Pass a positive number.")
        self.size, self.bandwidth = check_count(size, "size"), bandwidth

    def design(self, covariates: Covariates, seed: int) -> Design:
        project = covariates.axes(16)
        examples = project(thinned(covariates.observations, 512))
        width, spread = examples.shape[1], float(examples.square().mean(0).sum().sqrt()) or 1.0
        generator = torch.Generator().manual_seed(seed)
        scales = 2.0 ** (torch.arange(self.size) % 3 - 1) / (self.bandwidth * spread)
        draws = torch.randn(width, self.size, generator=generator, dtype=torch.float32)
        angles = 2 * math.pi * torch.rand(self.size, generator=generator, dtype=torch.float32)
        device = covariates.observations.device
        frequencies, phases = (draws * scales).to(device, torch.float32), angles.to(device)

        def features(rows: Covariates) -> Tensor:
            points = project(rows.observations)
            waves = torch.addmm(phases, points.float(), frequencies).cos_().double()
            linear = rows.observations if rows.scaled else points
            return torch.cat([waves, linear, torch.ones_like(points[:, :1])], dim=1)

        return features


class ValueRidge(Ridge):
    """One ridge regression on every candidate's Q(s, a) and the action. It needs no features.

    Where a candidate is wrong it differs from the others, so its Bellman residual lies close to
    their span. The design is one central candidate and each other's difference from it, so that
    small disagreements are not drowned by the values that all share.
    """

    def design(self, covariates: Covariates, seed: int) -> Design:
        examples = thinned(_values(covariates), 512)
        central = int((examples - examples.median(1, keepdim=True)[0]).abs().sum(0).argmin())
        actions = covariates.action_count()

        def contrasts(values: Tensor) -> Tensor:
            differences = values - values[:, central, None]
            differences[:, central] = values[:, central]
            return differences

        centre, spread = centre_and_spread(contrasts(thinned(_values(covariates), 8192)))

        def features(rows: Covariates) -> Tensor:
            columns = contrasts(_values(rows)).sub_(centre).div_(spread)
            if actions > MOST_INTERCEPTS:
                return pad(columns, (0, 1), value=1.0)
            return torch.cat([columns.T, rows.indicators(actions).T]).T

        return features

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        design = self.design(covariates, seed)
        known = design(covariates)
        weights = ridge_weights(known, targets, self.penalty).T
        own = (weights @ known.T).T
        return lambda new: own if new is covariates else (weights @ design(new).T).T


def _values(covariates: Covariates) -> Tensor:
    if covariates.values is None:
        raise ValueError("ValueRidge needs the candidates' values. Pass another regressor here.")
    return covariates.values
