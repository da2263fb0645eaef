"""Tables 1 and 2 of Fard, Pineau and Szepesvári (2011), with `evaluate` beside their method."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, median, stdev
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ...bellman.solver import lstd
from ...data.transitions import Transitions
from ...evaluation.evaluate import evaluate
from ...losses.descent import descend
from ...losses.theorem3 import Theorem3Loss
from ...models.base import Gaussian
from ...models.clipped import clipped_normal
from ...models.interpolated import LambdaPosterior
from ..tables import markdown_table
from .bench import PAPER_STD, PaperTask

GRID = torch.linspace(0, 1, 51, dtype=torch.float64)
HINDSIGHT = "λ and ridge in hindsight"
OURS = "evaluate"
# The paper's (c1, c2), fitted on seeds 0 to 29 to the λs of its Table 1. They prove no bound.
FITTED = (3e-6, 1.0)
CONSTANTS: dict[str, Any] = {"proved": "proved", "estimated": "estimated", "fitted": FITTED}

# The printed errors of the empirical, Bayesian and PAC-Bayes estimates, and the last one's λ.
_TWO_HZ = ("0.0044 ± 0.0007", "0.0013 ± 0.0001", "0.0022 ± 0.0004, λ = 0.62")
_NO_STIMULATION = ("0.54 ± 0.06", "0.86 ± 0.07", "0.69 ± 0.08, λ = 0.30")
PUBLISHED = {
    "car_similar": ("2.35 ± 0.12", "1.03 ± 0.09", "1.03 ± 0.09, λ = 1"),
    "car_different": ("0.03 ± 0.01", "2.38 ± 0.05", "0.07 ± 0.01, λ = 0.06"),
    "surrogate_2hz": _TWO_HZ,
    "surrogate_0hz": _NO_STIMULATION,
    "recorded_2hz": _TWO_HZ,
    "recorded_0hz": _NO_STIMULATION,
}


@dataclass(frozen=True)
class Outcome:
    """One method in one run.

    Attributes:
        error: of the returned function.
        posterior_error: the mean error of a function drawn from the posterior.
        probe: the returned function's value at the probe state, if there is one.
    """

    error: float
    posterior_error: float
    lam: float | None
    probe: float | None = None


Outcomes = dict[str, list[Outcome]]


def paper_posteriors(task: PaperTask, data: Transitions) -> dict[str, LambdaPosterior]:
    """The paper's family at λ = 0, at λ = 1, and where each search of Theorem 3 ends."""
    features, prior, options = task.features, task.prior, task.declarations
    empirical = lstd(data, features, gamma=options["gamma"])

    def member(lam: float) -> LambdaPosterior:
        return LambdaPosterior(prior, empirical_mean=empirical, empirical_std=PAPER_STD, lam=lam)

    chosen = {"empirical": member(0), "Bayesian": member(1)}
    variance = "co_estimated" if task.domain.true_value_rollouts > 1 else None
    for name, constants in CONSTANTS.items():
        loss = Theorem3Loss(
            data, features, prior, constants=constants, variance=variance, **options
        )
        searched, descended, losses = member(0), member(0.5), []
        with torch.no_grad():
            for lam in GRID.tolist():
                searched.lam = lam
                losses.append(loss(searched))
        searched.lam = float(GRID[torch.stack(losses).argmin()])
        descend(loss, descended)
        chosen[f"λ by grid, {name} constants"] = searched
        chosen[f"λ by descent, {name} constants"] = descended
    return chosen


def compare(task: PaperTask, seeds: Sequence[int], *, probe: Tensor | None = None) -> Outcomes:
    """Every row of a table, in every run. `probe` is a (1, k) state whose value is kept."""
    outcomes: Outcomes = {}
    samples = {seed: task.sample(seed) for seed in seeds}
    ridge, lam = task.tune_in_hindsight(list(samples.values()))
    for seed, data in tqdm(samples.items(), desc=task.name, disable=None, leave=False):
        family = paper_posteriors(task, data)
        tuned = lstd(data, task.features, gamma=task.domain.gamma, ridge=ridge)
        family[HINDSIGHT] = LambdaPosterior(
            task.prior, empirical_mean=tuned, empirical_std=PAPER_STD, lam=lam
        )
        run = {"prior alone": _outcome(task, task.prior, None, probe)}
        for name, posterior in family.items():
            run[name] = _outcome(task, posterior, posterior.lam.item(), probe)
        result = evaluate(data, task.features, prior=task.prior, seed=seed, **task.declarations)
        run[OURS] = Outcome(
            error=task.truth.error(result.value(task.truth.states)),
            posterior_error=_posterior_error(task, result.as_prior()),
            lam=result.lam,
            probe=None if probe is None else result.value(probe).item(),
        )
        for name, outcome in run.items():
            outcomes.setdefault(name, []).append(outcome)
    return outcomes


def statistics(outcomes: Outcomes) -> dict[str, dict[str, Any]]:
    """For each method and each field of `Outcome`: the mean, its standard error and the median."""
    return {
        name: {
            field: _describe([getattr(run, field) for run in runs])
            for field, value in asdict(runs[0]).items()
            if value is not None
        }
        for name, runs in outcomes.items()
    }


def table(task: PaperTask, outcomes: Outcomes) -> str:
    """One task's half of a table, with the published figures alongside."""
    printed = ("empirical", "Bayesian", "λ by grid, fitted constants")
    published = dict(zip(printed, PUBLISHED[task.name], strict=True))
    figures, rows = statistics(outcomes), []
    for name, fields in figures.items():
        error, drawn = fields["error"], fields["posterior_error"]
        lam = f"{fields['lam']['mean']:.2f}" if "lam" in fields else None
        columns = [_with_margin(error), f"{error['median']:.3g}"]
        columns += [_with_margin(drawn), f"{drawn['median']:.3g}"]
        rows.append([name, *columns, lam, published.get(name)])
    header = ["method", "error", "median", "over the posterior", "median", "λ", "published"]
    ratio = figures[OURS]["error"]["mean"] / figures[HINDSIGHT]["error"]["mean"]
    title = (
        f"`{task.name}`, {task.trajectories:,} trajectories of length {task.length}, "
        f"{len(outcomes[OURS])} runs. `evaluate` has {ratio:.2f} of the error of {HINDSIGHT}."
    )
    return f"{title}\n\n{markdown_table(header, rows)}"


def probe_table(panels: Mapping[str, tuple[Outcomes, float]]) -> str:
    """For each task's outcomes and true value: the mean ± deviation of the value at the probe."""
    rows = {"true value": [f"{truth:.3g}" for _, truth in panels.values()]}
    for outcomes, _ in panels.values():
        for name, runs in outcomes.items():
            values = [run.probe for run in runs if run.probe is not None]
            rows.setdefault(name, []).append(f"{fmean(values):.3g} ± {stdev(values):.2g}")
    return markdown_table(["method", *panels], [[name, *row] for name, row in rows.items()])


@torch.no_grad()
def _outcome(
    task: PaperTask, gaussian: Gaussian, lam: float | None, probe: Tensor | None
) -> Outcome:
    value = None
    if probe is not None:
        value = task.domain.value_range.clip(task.features(probe) @ gaussian.mean).item()
    return Outcome(task.weight_error(gaussian.mean), _posterior_error(task, gaussian), lam, value)


@torch.no_grad()
def _posterior_error(task: PaperTask, gaussian: Gaussian) -> float:
    limits, rows = task.domain.value_range, task.rows
    drawn = clipped_normal(
        rows @ gaussian.mean, gaussian.row_variance(rows), limits.low, limits.high
    )
    return task.truth.error(drawn.mean) + float(task.truth.weights @ drawn.variance)


def _describe(values: list[float]) -> dict[str, float]:
    margin = stdev(values) / len(values) ** 0.5
    return {"mean": fmean(values), "standard_error": margin, "median": median(values)}


def _with_margin(figures: dict[str, float]) -> str:
    margin = f" ± {figures['standard_error']:.2g}" if figures["standard_error"] else ""
    return f"{figures['mean']:.3g}{margin}"
