"""Run a method on cells of the suite, and score it against the baselines."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import torch
from tqdm import tqdm

from . import baselines
from .bench import Problem, TaskBench
from .suite import Cell

# Shares of the variance of V^π.
FLOOR = 0.001
HARM_SLACK = 0.01
HARM_FACTOR = 1.25

# Returns anything with `.value(observations)` and `.lam`.
Method = Callable[[Problem], Any]


def default_method(problem: Problem) -> Any:
    """`evaluate` with nothing tuned."""
    from ... import evaluate

    return evaluate(problem.data, problem.features, prior=problem.prior, **problem.options)


@dataclass(frozen=True)
class Score:
    """Mean squared errors of one cell, each a mean over the same runs.

    Attributes:
        errors: the method's error in each run.
        lam: its mean λ; None without a prior.
        baseline: the paper's family, at the λ and ridge with the least mean true error.
        prior_alone: the prior's mean; None without a prior.
        best: the best that the features allow.
        variance: of V^π.
    """

    cell: Cell
    errors: list[float]
    lam: float | None
    baseline: float
    baseline_lam: float
    baseline_ridge: float
    cross_validated: float
    prior_alone: float | None
    best: float
    variance: float

    @property
    def error(self) -> float:
        """The method's mean error."""
        return fmean(self.errors)

    def excess(self, error: float) -> float:
        """An error above the best, as a share of the variance of V^π, and at least `FLOOR`."""
        return max((error - self.best) / self.variance, FLOOR)

    @property
    def ratio(self) -> float:
        """The method's excess error over the baseline's."""
        return self.excess(self.error) / self.excess(self.baseline)

    @property
    def safe(self) -> float:
        """The error of the better of the prior alone and cross-validated LSTD."""
        return min(self.cross_validated, math.inf if self.prior_alone is None else self.prior_alone)

    @property
    def harm(self) -> float:
        """The method's excess error over what the no-harm rule allows; above 1 breaks it."""
        allowed = HARM_FACTOR * max(self.safe - self.best, 0) + HARM_SLACK * self.variance
        return (self.error - self.best) / allowed


def mean_ratio(scores: Iterable[Score]) -> float:
    """The geometric mean of the cells' ratios to the baseline."""
    return geometric_mean(score.ratio for score in scores)


def hindsight(bench: TaskBench, cell: Cell, seeds: Sequence[int]) -> tuple[float, float, float]:
    """The ridge and λ of the paper's family with the least mean true error, and that error."""
    grid = torch.stack([bench.baseline_errors(cell, seed)[0] for seed in seeds]).mean(dim=0)
    ridge, lam = divmod(int(grid.argmin()), grid.shape[1])
    return float(baselines.RIDGES[ridge]), float(baselines.LAMBDAS[lam]), float(grid.min())


def score_cell(
    bench: TaskBench, cell: Cell, seeds: Sequence[int], method: Method = default_method
) -> Score:
    """Run `method` once for each seed. A value that is not finite is an error."""
    errors, lams = [], []
    for seed in seeds:
        result = method(bench.problem(cell, seed))
        values = result.value(bench.truth.states)
        if not values.isfinite().all():
            raise ArithmeticError(f"{cell}, seed {seed}: the value function is not finite.")
        errors.append(bench.truth.error(values))
        lams.append(result.lam)
    ridge, lam, baseline = hindsight(bench, cell, seeds)
    prior = bench.prior_mean(cell.prior)
    return Score(
        cell=cell,
        errors=errors,
        lam=None if None in lams else fmean(lams),
        baseline=baseline,
        baseline_lam=lam,
        baseline_ridge=ridge,
        cross_validated=fmean(bench.baseline_errors(cell, seed)[1] for seed in seeds),
        prior_alone=None if prior is None else bench.weight_error(prior),
        best=bench.weight_error(bench.prior_means["exact"]),
        variance=bench.truth.variance,
    )


def score_cells(
    cells: Sequence[Cell],
    seeds: Sequence[int],
    method: Method = default_method,
    *,
    cache: Path | None = None,
    recordings: Path | None = None,
) -> list[Score]:
    """Score every cell on the same seeds, showing progress on a terminal."""
    benches = {
        name: TaskBench(name, cache=cache, recordings=recordings)
        for name in dict.fromkeys(cell.task for cell in cells)
    }
    progress = tqdm(cells, desc="cells", disable=None, leave=False)
    return [score_cell(benches[cell.task], cell, seeds, method) for cell in progress]
