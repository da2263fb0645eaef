"""The paper's tables and its Figure 1, from the outcomes of the runs."""

from collections.abc import Mapping
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..board import new_figure
from ..tables import markdown_table
from .paper import HINDSIGHT, OURS, Outcomes, PaperTask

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
PAPER_METHODS = {
    "empirical": "tab:gray",
    "Bayesian": "tab:orange",
    "λ by descent, fitted constants": "tab:green",
    OURS: "tab:blue",
}


def statistics(outcomes: Outcomes) -> dict[str, dict[str, Any]]:
    """For each method and each field of `Outcome`: the mean, its standard error and the median."""
    return {
        name: {
            field: _describe([getattr(run, field) for run in runs])
            for field, value in runs[0]._asdict().items()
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


def probe_figure(panels: Mapping[str, tuple[Outcomes, float]]) -> Figure:
    """For each task's outcomes and true value: every run's estimate, under a normal fit."""
    figure = new_figure(5 * len(panels), 4.2)
    for axes, (task, (outcomes, truth)) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        # One strip for each method: their spreads differ too much to share a density axis.
        for level, (name, colour) in enumerate(reversed(PAPER_METHODS.items())):
            values = np.array([outcome.probe for outcome in outcomes[name]])
            steps = np.linspace(-3, 3, 121)
            curve = level + 0.75 * np.exp(-(steps**2) / 2)
            places = values.mean() + values.std() * steps
            axes.fill_between(places, level, curve, color=colour, alpha=0.5, label=name)
            axes.plot(values, np.full(len(values), level - 0.07), "|", color=colour, alpha=0.6)
        axes.axvline(truth, color="black", linestyle="--", linewidth=1, label="true value")
        axes.set(title=task, xlabel="estimated value at rest at the bottom of the hill", yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def _describe(values: list[float]) -> dict[str, float]:
    margin = stdev(values) / len(values) ** 0.5
    return {"mean": fmean(values), "standard_error": margin, "median": median(values)}


def _with_margin(figures: dict[str, float]) -> str:
    margin = f" ± {figures['standard_error']:.2g}" if figures["standard_error"] else ""
    return f"{figures['mean']:.3g}{margin}"
