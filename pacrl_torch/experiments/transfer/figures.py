"""The paper's Figure 1."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from ..board import new_figure
from .paper import OURS, Outcomes

PAPER_METHODS = {
    "empirical": "tab:gray",
    "Bayesian": "tab:orange",
    "λ by descent, fitted constants": "tab:green",
    OURS: "tab:blue",
}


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
