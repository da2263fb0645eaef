"""The paper's Figure 1, and error against sample size and the quality of the prior."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

from ..board import new_figure
from .paper import OURS, Outcomes
from .scores import Score

PAPER_METHODS = {
    "empirical": "tab:gray",
    "Bayesian": "tab:orange",
    "λ by descent, estimated constants": "tab:green",
    OURS: "tab:blue",
}
# The field of `Score`, its label and its style.
SUITE_METHODS = (
    ("prior_alone", "prior alone", {"color": "tab:orange", "linestyle": ":"}),
    ("cross_validated", "cross-validated LSTD", {"color": "tab:gray", "linestyle": "--"}),
    ("baseline", "paper's family, tuned in hindsight", {"color": "tab:green", "marker": "s"}),
    ("error", OURS, {"color": "tab:blue", "marker": "o"}),
)


def value_distributions(panels: Mapping[str, tuple[Outcomes, float]]) -> Figure:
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


def error_curves(scores: Sequence[Score]) -> Figure:
    """One panel for each kind of prior: excess error against trajectories, over all tasks."""
    priors = list(dict.fromkeys(score.cell.prior for score in scores))
    sizes = sorted({score.cell.trajectories for score in scores})
    columns = min(len(priors), 3)
    rows = -(-len(priors) // columns)
    figure = new_figure(max(3.3 * columns, 8), 2.8 * rows + 0.8)
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    lines = {}
    for axes, prior in zip(panels, priors, strict=False):
        cells = [score for score in scores if score.cell.prior == prior]
        for field, label, style in SUITE_METHODS:
            if getattr(cells[0], field) is not None:
                curve = [_mean_excess(cells, field, size) for size in sizes]
                (lines[label],) = axes.loglog(sizes, curve, markersize=4, **style)
        axes.set(title=f"prior: {prior.replace('_', ' ')}")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.grid(alpha=0.3)
    figure.supylabel("excess error / variance of the value", fontsize="medium")
    for axes in panels[-columns:]:
        axes.set_xlabel("trajectories")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4)
    return figure


def _mean_excess(scores: Sequence[Score], field: str, size: int) -> float:
    chosen = (score for score in scores if score.cell.trajectories == size)
    return geometric_mean(score.excess(getattr(score, field)) for score in chosen)
