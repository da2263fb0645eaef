"""Measure off-policy estimates and intervals against their rivals, and print Markdown tables.

The peers need an environment of their own:

    python3 -m venv /path/to/peers
    /path/to/peers/bin/pip install torch==2.13.0 d3rlpy scope-rl

Their networks take minutes of CPU for each run, so by default they get one run in one cell of each
task, FQE one rate, and DICE a fifth of its authors' steps. Their whole protocol is

    --neural-cells 4 --neural-runs 5 --rates 1e-4 1e-3 3e-3 --dice-steps 10000

which takes hours. Answers are cached, so a later, larger study repeats nothing.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from . import showcases, tables, unusual
from .agreement import agreement
from .bridge import Peers
from .cells import Cell, cells_of, run_ours, run_peers, run_plain_rivals

PARTS = ("cells", "sepsis", "million", "unusual", "agreement", "peers")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("set", help="the module of tasks in studies/compare, such as tuning")
    add(
        "--parts",
        nargs="+",
        choices=PARTS,
        help="by default cells, and sepsis and million unless the set is tuning. agreement checks "
        "our named estimators against SCOPE-RL's; peers only fills the cache; unusual measures "
        "coverage where a model is likely to be wrong",
    )
    add("--tasks", nargs="+", help="only the tasks whose functions have these names")
    add("--peers", type=Path, help="the environment with SCOPE-RL and d3rlpy")
    add("--cache", type=Path, default=Path("outputs/compare-cache"), help="of the peers' answers")
    for name, default, meaning in (
        ("runs", 25, "a cell, of ours and of the tabular rivals"),
        ("peer-runs", 10, "of those, for SCOPE-RL's importance sampling"),
        ("bound-runs", 3, "of those, for HCOPE and robust dynamic programming"),
        ("neural-runs", 1, "of those, for the networks"),
        ("neural-cells", 1, "of each task's four, for the networks"),
        ("steps", 10_000, "of each FQE"),
        ("dice-steps", 2000, "of each DICE; 0 leaves out the marginal estimators"),
        ("unusual-runs", 12, "of each unusual task"),
        ("gain-runs", 20, "on ICU-Sepsis"),
    ):
        add(f"--{name}", type=int, default=default, help=f"{meaning} ({default:,})")
    add("--rates", nargs="+", type=float, default=[1e-3], help="of d3rlpy's FQE (0.001)")
    options = parser.parse_args(arguments)
    options.parts = options.parts or PARTS[: 1 if options.set == "tuning" else 3]
    if options.peers is None and {"agreement", "peers"} & set(options.parts):
        parser.error("agreement and peers need --peers")
    if options.runs < 2 or options.bound_runs < 1:
        parser.error("a spread needs two runs, and a rival's width one")
    return options


def measure(cell: Cell, peers: Peers | None, options: argparse.Namespace) -> None:
    """Fill in one cell."""
    print(cell, file=sys.stderr)
    for seed in range(options.runs):
        trial = cell.trial(seed)
        if "cells" in options.parts:
            run_ours(cell, trial, timed=cell.neural and seed == 0)
            run_plain_rivals(cell, trial, bounds=seed < options.bound_runs)
        if peers is not None and seed < max(options.peer_runs, options.neural_runs):
            neural = cell.neural and seed < options.neural_runs
            run_peers(cell, trial, peers, options, neural=neural)


def report(options: argparse.Namespace, peers: Peers | None) -> Iterator[str]:
    """The paragraphs of the chosen parts."""
    makers = import_module(f".{options.set}", __package__).TASKS
    chosen = [
        (position, make)
        for position, make in enumerate(makers)
        if options.tasks is None or make.__name__ in options.tasks
    ]
    if not chosen:
        raise SystemExit(f"error: the tasks are {', '.join(make.__name__ for make in makers)}")
    cells: list[Cell] = []
    if {"cells", "peers"} & set(options.parts):
        for position, make in chosen:
            cells += cells_of(make(), position, options.neural_cells)
    for cell in cells:
        measure(cell, peers, options)
    if "cells" in options.parts:
        for table in (tables.accuracy, tables.approximate, tables.certified, tables.peers):
            yield from table(cells)
    if "cells" in options.parts and peers is not None:
        yield (
            f"Each FQE took {options.steps:,} steps and each DICE {options.dice_steps:,}. "
            "SCOPE-RL's default is 10,000 for both."
        )
    if "agreement" in options.parts and peers is not None:
        yield from agreement([make() for _, make in chosen], peers)
    if "sepsis" in options.parts:
        for familiar in (False, True):
            yield from showcases.gain(showcases.sepsis(familiar=familiar), options.gain_runs)
    if "unusual" in options.parts:
        yield from unusual.coverage(options.unusual_runs, world=int(options.set != "tuning"))
    if "million" in options.parts:
        yield from showcases.million_rows()


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    with Peers(options.peers, options.cache) if options.peers else nullcontext() as peers:
        for paragraph in report(options, peers):
            print(paragraph, end="\n\n", flush=True)
