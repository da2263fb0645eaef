"""The four studies, each from its cells to its text, numbers and figure."""

import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from . import figures, paper, report
from .bench import TaskBench
from .scores import mean_ratio, score_cells
from .suite import SUITE, TABLE_1, TABLE_2, TASKS, Cell

CELLS = {"table1": TABLE_1, "table2": TABLE_2, "figure1": TABLE_1, "suite": SUITE}
RUNS = {"table1": 100, "table2": 50, "figure1": 100, "suite": 20}
VALLEY = torch.tensor([[-math.pi / 6, 0.0]], dtype=torch.float64)


@dataclass(frozen=True)
class Findings:
    """A study's Markdown, the numbers behind it, and its figure if it has one."""

    text: str
    numbers: dict[str, Any]
    figure: Figure | None = None


def run_study(
    name: str,
    *,
    first_seed: int,
    runs: int | None = None,
    cells: Sequence[Cell] | None = None,
    cache: Path | None = None,
    recordings: Path | None = None,
) -> Findings:
    """Run one of `CELLS`, on all its cells unless `cells` are given.

    Without `recordings`, the cells that need them are left out, and the text says so.
    """
    runs = RUNS[name] if runs is None else runs
    least = 1 if name == "suite" else 2
    if runs < least or first_seed < 0:
        raise ValueError(f"{name} needs runs of at least {least} and a seed of at least 0.")
    seeds, wanted = range(first_seed, first_seed + runs), CELLS[name] if cells is None else cells
    usable = [cell for cell in wanted if recordings or not TASKS[cell.task].needs_recordings]
    if not usable:
        raise ValueError("No cell is left to run. Give the folder of recordings, or filter less.")
    note = ""
    if len(usable) < len(wanted):
        note = "The recorded epilepsy model is left out: no folder of recordings was given."
        print(note, file=sys.stderr)
    if name == "suite":
        found = _suite(usable, seeds, cache, recordings)
    else:
        benches = {
            cell: TaskBench(cell.task, cache=cache, recordings=recordings) for cell in usable
        }
        found = (_figure if name == "figure1" else _tables)(benches, seeds)
    return Findings(f"{found.text}\n\n{note}".strip(), found.numbers, found.figure)


def _suite(
    cells: Sequence[Cell], seeds: range, cache: Path | None, recordings: Path | None
) -> Findings:
    scores = score_cells(cells, seeds, cache=cache, recordings=recordings)
    numbers = {
        "ratio": mean_ratio(scores),
        "cells_harmed": sum(score.harm > 1 for score in scores),
        "cells": [asdict(score) | {"ratio": score.ratio, "harm": score.harm} for score in scores],
    }
    return Findings(report.suite_report(scores), numbers, figures.error_curves(scores))


def _tables(benches: dict[Cell, TaskBench], seeds: range) -> Findings:
    outcomes = {cell: paper.compare(bench, cell, seeds) for cell, bench in benches.items()}
    text = "\n\n".join(paper.table(cell, found) for cell, found in outcomes.items())
    return Findings(text, {cell.task: paper.statistics(found) for cell, found in outcomes.items()})


def _figure(benches: dict[Cell, TaskBench], seeds: range) -> Findings:
    panels = {
        cell.task: (
            paper.compare(bench, cell, seeds, probe=VALLEY),
            bench.domain.true_values(VALLEY).item(),
        )
        for cell, bench in benches.items()
    }
    numbers = {
        task: {"true value": truth}
        | {name: fields["probe"] for name, fields in paper.statistics(outcomes).items()}
        for task, (outcomes, truth) in panels.items()
    }
    return Findings(paper.probe_table(panels), numbers, figures.value_distributions(panels))
