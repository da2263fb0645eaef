"""The figures of ``task=select``."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ...selection.choice import Choice
from ...selection.policy_choice import PolicyChoice
from ..board import new_figure, short_label

SHOWN = 15  # policies


def error_figure(choice: Choice, truth: Tensor | None) -> Figure:
    """Scores against true errors, or against rank where those are unknown."""
    figure = new_figure()
    axes = figure.subplots()
    ceiling = 1000 * choice.scores[choice.scores.isfinite()].median().abs()  # hides the diverged
    order = [k for k in choice.ranking if choice.scores[k] <= ceiling]
    scores, (lows, highs) = choice.scores.cpu()[order], choice.intervals.cpu()[order].T
    across = torch.arange(1, len(order) + 1) if truth is None else truth[order]
    axes.vlines(across, lows, highs, alpha=0.5)
    axes.plot(across, scores, "o", markersize=4, label="score, with any interval")
    axes.plot(across, choice.parts["td_error"].cpu()[order], "x", color="grey", label="TD error")
    axes.plot(across[0], scores[0], "o", fillstyle="none", markersize=12, color="C3", label="pick")
    if scores.min() > 0:
        axes.set_yscale("log")
    if truth is not None:
        axes.plot(across.sort()[0], across.sort()[0], color="black", linewidth=0.5, label="equal")
        axes.set_xscale("log" if across.min() > 0 else "linear")
    for axis in (axes.xaxis, axes.yaxis):  # powers of ten would load a slow typesetter
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.set(xlabel="rank" if truth is None else "true Bellman error", ylabel="estimate")
    axes.legend()
    return figure


def deployment_figure(choice: PolicyChoice) -> Figure:
    """The best-ranked policies' values with their intervals, against the logger's value."""
    shown = [k for k in choice.ranking[:SHOWN] if choice.estimates[k].isfinite()]
    figure = new_figure(7.0, 1.5 + 0.25 * len(shown))
    axes = figure.subplots()
    for row, k in enumerate(shown):
        color = "C2" if k in choice.tied else "0.6"
        if choice.intervals is not None and np.isfinite(choice.intervals[k]).all():
            axes.plot(choice.intervals[k], [row, row], color=color, linewidth=3)
        axes.plot(choice.estimates[k], row, "o", color="black", markersize=4)
    if choice.verdict is not None:
        axes.axvline(choice.verdict.baseline_value, color="C1")
    axes.set_yticks(range(len(shown)), [short_label(choice.names[k]) for k in shown])
    axes.invert_yaxis()
    axes.set_title("best first; green may be the best; the logger is orange", fontsize="medium")
    axes.set_xlabel("estimated value, with its approximate interval")
    return figure
