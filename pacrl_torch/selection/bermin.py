"""BERMIN's score for each candidate's Bellman error ‖Q - TQ‖².

A regression Q̃ of the backup T̂Q gives e = ‖Q - Q̃‖². A regression that shrinks would hide error,
so b̄, an estimate of the error that it missed, is added (Remark 5).
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..data.ranges import ReturnRange
from ..data.splits import assign_folds, row_blocks
from .choice import Scores
from .complexity import PaperConstants, delta_schedule
from .noise import Estimate, deviations, remove_noise
from .regression.automatic import Automatic
from .regression.base import BoundedRegressor, Regressor
from .regression.columns import mean_squares
from .sample import BellmanSample

Penalty = Literal["uniform", "ordered", "paper"]

MOST_TRAINING_WEIGHT = 0.75


@dataclass(frozen=True)
class Bermin:
    """The method, with the options of `select` that shape a score."""

    regressor: Regressor
    penalty: Penalty
    slack: float
    folds: int | None
    declared: ReturnRange | None
    forgetting_time: float
    delta: float
    seed: int

    def scores(
        self, places: list[int], sample: BellmanSample, training: BellmanSample | None = None
    ) -> Scores:
        """Score the candidates that stood at these places in the user's list."""
        positions, paper = sample.codes.new_tensor(places) + 1, self.penalty == "paper"
        deltas = delta_schedule(self.delta, positions)
        found, regressor, rows = self._as_printed(sample, deltas) if paper else self._fit(sample)
        total, intervals = self._total(found), found.intervals
        ends = total + (found.ends - found.errors)
        parts = {"distance": found.distances, "regression_error": found.errors - found.distances}
        if training is not None:
            # Training rows are many, and show rare states, but they flatter a candidate that fitted
            # their noise. So they may lower a score by at most a standard error.
            again, share = self._fit(training)[0], len(training.data) / (len(training.data) + rows)
            shift = min(share, MOST_TRAINING_WEIGHT) * (self._total(again) - total)
            shift = shift.maximum(-torch.cat([found.deviations, again.deviations]).norm(dim=0))
            total, parts["training_shift"] = total + shift, shift
            widened = intervals + torch.stack([shift.clamp_max(0), shift.clamp_min(0)], dim=1)
            intervals = widened.clamp_min(0)
        spread = found.deviations / (1 - self.slack) ** 2

        declared = self.declared
        limits = (declared.low, declared.high) if declared else sample.values.T.aminmax()
        largest = max(abs(float(end)) for end in limits)
        constants = PaperConstants(largest, rows, self.slack or 0.5, self.forgetting_time)
        uniform = self.penalty == "uniform"
        printed = constants.penalties(positions * 0 + len(places) if uniform else positions)
        margins = -torch.special.ndtri(deltas) * spread.norm(dim=0)
        parts["penalty"] = printed if paper else 0 * margins if uniform else margins
        bound = constants.oracle_bound(
            found.errors, parts["regression_error"], printed, delta=self.delta
        )
        details = {"regressor": str(regressor), "oracle_bound": bound}
        details |= {"deterministic": found.deterministic, "unresolved": found.unresolved}
        parts["td_error"] = sample.td_errors
        return Scores(
            total + parts["penalty"], parts, spread, ends + parts["penalty"], intervals, details
        )

    def _total(self, found: Estimate) -> Tensor:
        """e/(1 - a)² + b̄."""
        return found.errors + (1 / (1 - self.slack) ** 2 - 1) * found.distances

    def _fit(self, sample: BellmanSample) -> tuple[Estimate, Regressor, int]:
        """The estimate from all the rows, the regressor that served, and the number of rows."""
        regressor, seed, backups = self.regressor, self.seed, self.regressor.learns_values
        covariates, blocks = sample.covariates(raw=regressor.raw), row_blocks(sample.data)
        targets = sample.backups if backups else sample.residuals
        folds = assign_folds(blocks, self.folds or 5, seed=seed)
        if isinstance(regressor, Automatic):
            regressor = regressor.choose(covariates, targets, folds, seed=seed)

        def regress(rows: Tensor | slice) -> Tensor:
            known, wanted = covariates[rows], targets[rows]
            if regressor.steady and self.folds is None:
                fits = regressor.fit(known, wanted, seed=seed)(known)
            else:
                fits = regressor.cross_fit(known, wanted, folds[rows], seed=seed)
                fits = fits.clamp(*wanted.aminmax(dim=0))  # no wild extrapolation to held-out rows
            fits = _checked(fits, wanted, regressor)
            return fits - sample.values[rows] if backups else fits

        found = remove_noise(sample, regress, blocks, delta=self.delta, seed=seed)
        return found, regressor, len(blocks)

    def _as_printed(self, sample: BellmanSample, deltas: Tensor) -> tuple[Estimate, Regressor, int]:
        """Lines 1 to 4 of Algorithm 1: regress on half of the episodes, and measure on the rest.

        A `BoundedRegressor` gives its own b̄_k, at level `deltas[k]`. For any other, b̄ is Remark 5's
        difference of two held-out errors, the second from the default regressor on T̂Q - Q.
        """
        regressor, seed, blocks = self.regressor, self.seed, row_blocks(sample.data)
        held = assign_folds(blocks, 2, seed=seed) == 1
        covariates, residuals = sample.covariates(raw=regressor.raw), sample.residuals[held]
        first = covariates[~held], sample.backups[~held]
        if isinstance(regressor, BoundedRegressor):
            predict, bounds = regressor.fit_with_bounds(*first, deltas, seed=seed)
        else:
            predict, bounds = regressor.fit(*first, seed=seed), None
        fits = _checked(predict(covariates[held]), residuals, regressor) - sample.values[held]
        terms, distances = fits.square(), mean_squares(fits)
        if bounds is None:
            usual = sample.covariates()
            reference = Automatic().fit(usual[~held], sample.residuals[~held], seed=seed)
            excess = (residuals - fits).square() - (residuals - reference(usual[held])).square()
            bounds = excess.mean(0).clamp_min(0)
            terms += (1 - self.slack) ** 2 * excess * (bounds > 0)
        spread, unknown = (
            deviations(terms, blocks[held]),
            terms.new_full((len(bounds), 2), torch.nan),
        )
        errors = distances + bounds
        found = Estimate(distances, errors, spread, errors.expand(2, -1), unknown)
        return found, regressor, len(fits)


def _checked(fits: Tensor, like: Tensor, regressor: Regressor) -> Tensor:
    if fits.shape != like.shape or not fits.sum().isfinite():
        raise ValueError(f"The regressor {regressor} predicted NaN, infinity or the wrong shape.")
    return fits
