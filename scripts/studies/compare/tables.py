"""The study's tables. Each verdict says how many runs it rests on."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.stats import gmean

from pacrl_torch.experiments.tables import markdown_table

from .cells import DELTA, OURS, Cell

TABULAR = ("tabular model", "WDR", "WDR, cross-fitted")
GOOD_OVERLAP = 0.1  # the least share of effective episodes
NORMAL_WIDTH = 2 * 1.96


def verdict(text: str, met: Any) -> str:
    """One line about one target."""
    return f"- {text}: {'met' if met else 'MISSED'}."


def accuracy(cells: Sequence[Cell]) -> Iterator[str]:
    """RMSE against the tabular model and weighted doubly robust."""
    best = [min(map(cell.rmse, TABULAR)) for cell in cells]
    ratios = [cell.rmse(OURS) / least for cell, least in zip(cells, best, strict=True)]
    yield "## RMSE"
    yield markdown_table(
        ["task, target, episodes", "truth", "its error", "runs", OURS, *TABULAR, "over the best"],
        [
            [
                cell,
                *cell.task.truth(cell.target),
                len(cell.estimates[OURS]),
                *map(cell.rmse, (OURS, *TABULAR)),
                ratio,
            ]
            for cell, ratio in zip(cells, ratios, strict=True)
        ],
    )
    names = np.array([cell.task.name for cell in cells])
    by_task = {name: gmean(np.array(ratios)[names == name]) for name in dict.fromkeys(names)}
    listed = "; ".join(f"{name} {ratio:.2f}" for name, ratio in by_task.items())
    yield verdict(
        f"Over each cell's best of these, in geometric mean: {listed}. The worst cell has "
        f"{max(ratios):.2f}. At most 1.25 on every task",
        max(by_task.values()) <= 1.25,
    )


def peers(cells: Sequence[Cell]) -> Iterator[str]:
    """RMSE and time against SCOPE-RL and d3rlpy."""
    methods = dict.fromkeys(name for cell in cells for name in cell.estimates)
    rates = [name for name in methods if name.startswith("d3rlpy")]
    errors = {
        name: [(cell, cell.rmse(name)) for cell in cells if name in cell.estimates]
        for name in methods
        if name != OURS and name not in TABULAR
    }
    if len(rates) > 1:
        errors["d3rlpy FQE, each cell's best rate"] = [
            (cell, min(map(cell.rmse, rates))) for cell, _ in errors[rates[0]]
        ]
    rows = []
    for name, found in errors.items():
        runs = len(found[0][0].estimates[name if name in methods else rates[0]])
        ratios = [[cell.rmse(OURS, count) / e for cell, e in found] for count in (runs, None)]
        rows.append([name, len(found), runs, *map(gmean, ratios)])
    if not rows:
        yield "SCOPE-RL and d3rlpy were not run: give --peers."
        return
    yield "## Our RMSE over each peer's, in geometric mean"
    header = ["peer", "cells", "its runs a cell", "ours on the same runs", "ours on all runs"]
    yield markdown_table(header, rows)
    yield (
        "One run gives only a rough RMSE: if errors are normal and independent, a ratio over k "
        "such cells is uncertain by a factor of exp(1.6 / √k)."
    )
    largest = np.max([row[3] for row in rows])
    yield verdict(f"On the same runs, the largest is {largest:.2f}. At most 0.5", largest <= 0.5)
    if timed := [cell for cell in cells if "SCOPE-RL" in cell.seconds]:
        names = ("compare", "evaluate", "SCOPE-RL")
        seconds = np.array([[cell.seconds[name][0] for name in names] for cell in timed])
        gains = seconds[:, 2] / seconds[:, 0]
        yield "## CPU seconds from logs to intervals, in one run"
        yield markdown_table(
            ["task, target, episodes", *names[:2], "SCOPE-RL, without DICE", "over compare"],
            [[cell, *pair, gain] for cell, pair, gain in zip(timed, seconds, gains, strict=True)],
        )
        yield verdict(f"The least ratio is {gains.min():.1f}. At least 10", gains.min() >= 10)


def approximate(cells: Sequence[Cell]) -> Iterator[str]:
    """Coverage, and width against 3.92 standard deviations of the estimate."""
    runs = len(cells[0].estimates[OURS])
    covered = np.array([cell.covered("approximate") for cell in cells])
    shares = np.array([np.median(cell.shares) for cell in cells])
    widths = np.array([cell.width("approximate") for cell in cells])
    excess = widths / [NORMAL_WIDTH * np.std(cell.estimates[OURS], ddof=1) for cell in cells]
    yield "## The approximate interval"
    yield markdown_table(
        ["task, target, episodes", "effective share", f"covers, of {runs}", "width", "over needed"],
        list(zip(cells, shares, covered, widths, excess, strict=True)),
    )
    yield verdict(
        f"It covers {covered.mean() / runs:.1%} in all, and {covered.min()} of {runs} in the worst "
        "cell. At least 90% in every cell",
        covered.min() >= 0.9 * runs,
    )
    if (good := excess[shares >= GOOD_OVERLAP]).size:
        yield verdict(
            f"In the {good.size} cells with an effective share of {GOOD_OVERLAP} or more, its "
            f"width over the needed one is {gmean(good):.2f} in geometric mean and at most "
            f"{good.max():.2f}; {runs} runs give each to ±{(2 * runs - 2) ** -0.5:.0%}. "
            "At most 1.25",
            good.max() <= 1.25,
        )


def certified(cells: Sequence[Cell]) -> Iterator[str]:
    """Misses, and mean width against HCOPE and robust dynamic programming."""
    runs, rows = len(cells[0].estimates[OURS]), []
    for cell in cells:
        theirs = [cell.width(n) if n in cell.intervals else None for n in ("HCOPE", "robust DP")]
        ours, whole = cell.width("certified"), float(np.ptp(cell.task.return_range()))
        ratio = ours / min(filter(None, theirs))
        rows.append([cell, runs - cell.covered("certified"), ours, *theirs, whole, ratio])
    yield "## The certified interval"
    header = [f"misses, of {runs}", "width", "HCOPE", "robust DP", "range", "over the better"]
    yield markdown_table(["task, target, episodes", *header], rows)
    misses, ratio = np.max([row[1] for row in rows]), gmean([row[-1] for row in rows])
    yield verdict(f"The most misses are {misses} of {runs}. At most δ", misses <= DELTA * runs)
    yield verdict(
        f"Over the better rival, which has {len(cells[0].intervals['HCOPE'])} runs a cell, the "
        f"width is {ratio:.2f} in geometric mean. At most 0.5",
        ratio <= 0.5,
    )
