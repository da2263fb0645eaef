"""Scores of the suite as Markdown tables."""

from collections.abc import Sequence
from statistics import fmean, geometric_mean

from ..tables import markdown_table
from .scores import Score, mean_ratio


def summary(scores: Sequence[Score], by: str) -> str:
    """One row for each value of a field of `Cell`, and one for all the cells."""
    groups: dict[object, list[Score]] = {}
    for score in scores:
        groups.setdefault(getattr(score.cell, by), []).append(score)
    header = [by, "cells", "excess", "baseline's excess", "ratio", "mean λ", "cells harmed"]
    rows = [_summary_row(name, group) for name, group in [*groups.items(), ("all", scores)]]
    return markdown_table(header, rows)


def cell_table(scores: Sequence[Score]) -> str:
    """One row for each cell, with its plain mean squared errors."""
    columns = {
        "cell": "cell",
        "ours": "error",
        "baseline": "baseline",
        "prior alone": "prior_alone",
        "CV LSTD": "cross_validated",
        "best": "best",
        "variance": "variance",
        "λ": "lam",
        "ratio": "ratio",
        "harm": "harm",
    }
    rows = [[getattr(score, name) for name in columns.values()] for score in scores]
    return markdown_table(list(columns), rows)


def suite_report(scores: Sequence[Score]) -> str:
    """The summaries by prior, sample size and task, then the cells that break the no-harm rule."""
    parts = [summary(scores, by) for by in ("prior", "trajectories", "task")]
    harmed = sorted((score for score in scores if score.harm > 1), key=lambda score: -score.harm)
    if harmed:
        parts += ["Cells that break the no-harm rule:", cell_table(harmed)]
    return "\n\n".join(parts)


def _summary_row(name: object, scores: Sequence[Score]) -> list[object]:
    lams = [score.lam for score in scores if score.lam is not None]
    return [
        name,
        len(scores),
        geometric_mean(score.excess(score.error) for score in scores),
        geometric_mean(score.excess(score.baseline) for score in scores),
        mean_ratio(scores),
        fmean(lams) if lams else None,
        sum(score.harm > 1 for score in scores),
    ]
