"""The paper's three experiments, as a task of the Hydra command."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from omegaconf import DictConfig

from ...certificates.certificate import paragraphs
from ...domains.epilepsy import EpilepsySurrogate
from ...domains.epilepsy_recorded import RecordedEpilepsy
from ...domains.mountain_car import MountainCar
from ..board import Board
from ..report import finish
from .paper import HINDSIGHT, OURS, PaperTask, compare
from .tables import probe_figure, probe_table, statistics, table

RUNS = {"table1": 100, "table2": 50, "figure1": 100}
FIRST_SEED = 2000  # lower seeds are left for tuning
VALLEY = torch.tensor([[-math.pi / 6, 0.0]], dtype=torch.float64)
LEFT_OUT = "The recorded epilepsy model is left out: no folder of recordings was given."


def run(
    config: DictConfig,
    directory: Path,
    *,
    study: Literal["table1", "table2", "figure1"],
    runs: int | None = None,
    recordings: str | None = None,
) -> None:
    """Print a study, and write its table, figure and numbers. Each `seed` has runs of its own."""
    if (runs := RUNS[study] if runs is None else runs) < 2:
        raise ValueError(f"task.runs must be at least 2, not {runs}")
    seeds = range(FIRST_SEED + config.seed * runs, FIRST_SEED + (config.seed + 1) * runs)
    tasks = _epilepsy_tasks(recordings) if study == "table2" else _car_tasks()
    probe = VALLEY if study == "figure1" else None
    outcomes = {task: compare(task, seeds, probe=probe) for task in tasks}
    numbers: dict[str, Any] = {task.name: statistics(found) for task, found in outcomes.items()}
    errors = {
        f"{task}/{method}/{field}/mean": fields[field]["mean"]
        for task, methods in numbers.items()
        for method, fields in methods.items()
        for field in ("error", "posterior_error")
    }
    with Board(directory) as board:
        if probe is None:
            lines = [
                f"{task}: evaluate has a true error of {found[OURS]['error']['mean']:.3g}, and the "
                f"paper's method, tuned in hindsight, {found[HINDSIGHT]['error']['mean']:.3g}."
                for task, found in numbers.items()
            ]
            note = LEFT_OUT if study == "table2" and not recordings else ""
            text = paragraphs(*(table(task, found) for task, found in outcomes.items()), note)
        else:
            panels = {t.name: (f, t.domain.true_values(probe).item()) for t, f in outcomes.items()}
            numbers = {
                task: {"true value": truth} | {k: v["probe"] for k, v in numbers[task].items()}
                for task, (_, truth) in panels.items()
            }
            lines = [
                f"{task}: at the bottom of the hill, evaluate estimates {found[OURS]['mean']:.3g} "
                f"for a true value of {found['true value']:.3g}."
                for task, found in numbers.items()
            ]
            text = probe_table(panels)
            board.figure(study, probe_figure(panels))
        board.text(study, text)
        board.hparams(config, errors)
    (directory / f"{study}.md").write_text(text + "\n", encoding="utf-8")
    finish(directory, paragraphs("\n".join(lines), text), numbers)


def _car_tasks() -> Iterator[PaperTask]:
    yield PaperTask("car_similar", MountainCar(task="doubled_force"), 100, 5)
    yield PaperTask("car_different", MountainCar(task="altitude"), 100, 5)


def _epilepsy_tasks(recordings: str | None) -> Iterator[PaperTask]:
    recorded = {rate: RecordedEpilepsy(recordings, rate=rate) for rate in (2, 0) if recordings}
    for rate in (2, 0):
        yield PaperTask(f"surrogate_{rate}hz", EpilepsySurrogate(rate=rate), 10_000, 1)
    for rate, domain in recorded.items():
        yield PaperTask(f"recorded_{rate}hz", domain, 10_000, 1)
