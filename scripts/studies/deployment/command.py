"""Measure how much return `select_policy` and its rivals lose, and print Markdown tables.

The peers train the checkpoints, and need an environment of their own:

    python3 -m venv /path/to/peers
    /path/to/peers/bin/pip install torch==2.13.0 d3rlpy stable-baselines3

FQE takes minutes of CPU for each log, so by default it gets one run of each cell and fewer steps
than is usual. A fuller protocol is ``--fqe-runs 5 --steps 10000``, which takes hours. Checkpoints,
true returns and the rivals' scores are cached; delete the cache after changing a rival.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path

from pacrl_torch import Transitions

from . import ablations, checks, tables
from .candidates import Store
from .cells import OURS, VARIANTS, WITH_PROBABILITIES, Cell, as_users_give, choose
from .fqe import Protocol
from .pool import COVERAGES, Pool
from .rivals import rival_scores

PARTS = ("ours", "rivals", "renumbered", "large", "d3rlpy", "ablations", "truths")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, tuned = parser.add_argument, Protocol()
    add("set", help="the module of pools in studies/deployment, such as tuning")
    add(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=PARTS[:6],
        help="by default the first six. large and d3rlpy measure time, and truths lists the "
        "candidates",
    )
    add("--pools", nargs="+", help="only the pools whose functions have these names")
    add("--coverages", nargs="+", choices=COVERAGES, default=COVERAGES)
    add(
        "--variants",
        nargs="+",
        default=[OURS],
        help=f"of ours: {', '.join(VARIANTS)}, or module:function for a stand-in for "
        f"select_policy. Only {WITH_PROBABILITIES} sees the logger's probabilities",
    )
    add("--peers", type=Path, help="the environment with Stable-Baselines3 and d3rlpy")
    add("--cache", type=Path, default=Path("outputs/deployment-cache"))
    add("--runs", type=int, default=5, help="a cell (5)")
    add("--ablation-runs", type=int, default=1, help="of those, without a part of the model (1)")
    add("--fqe-runs", type=int, default=1, help="of those, for FQE's networks (1)")
    add("--steps", type=int, default=tuned.steps, help=f"of each FQE ({tuned.steps:,})")
    add("--rate", type=float, default=tuned.rate, help=f"of each FQE ({tuned.rate:g})")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.variants if name not in VARIANTS and ":" not in name]:
        parser.error(f"there is no variant {unknown[0]}")
    if options.runs < 1 or options.steps < 1 or options.steps % tuned.backups:
        parser.error(f"give one run or more, and steps in multiples of {tuned.backups}")
    options.protocol = Protocol(steps=options.steps, rate=options.rate)
    return options


def measure(pool: Pool, coverage: str, store: Store, options: argparse.Namespace) -> Cell:
    """Fill in one cell."""
    print(cell := Cell(pool, coverage), file=sys.stderr)
    for seed in range(options.runs):
        for variant in options.variants if "ours" in options.parts else ():
            data = pool.logs(coverage, seed, probabilities=variant == WITH_PROBABILITIES)
            choice, seconds = choose(variant, as_users_give(pool), data, pool)
            cell.record_choice(variant, choice, seconds)
            if variant == OURS and "ablations" in options.parts:
                cell.record_ablated(OURS, choice.index, choice.estimates)
                highest = int(choice.estimates.argmax())
                cell.record_ablated(ablations.CAUTION, highest, choice.estimates)
                if seed < options.ablation_runs:
                    ablate(cell, data)
        if "rivals" in options.parts:
            protocol = options.protocol if seed < options.fqe_runs else None
            found, spent = rival_scores(pool, coverage, pool.logs(coverage, seed), store, protocol)
            for method, each in found.items():
                cell.record_scores(method, each)
            cell.fqe_seconds += [] if spent is None else [spent]
    return cell


def ablate(cell: Cell, data: Transitions) -> None:
    """Run without each part of the model."""
    tabular = bool(cell.pool.tasks[cell.coverage].states)
    for part, (finite, removed) in ablations.PARTS.items():
        if finite == tabular:
            with removed():
                choice = choose(OURS, as_users_give(cell.pool), data, cell.pool)[0]
            cell.record_ablated(part, choice.index, choice.estimates)


def report(options: argparse.Namespace) -> Iterator[str]:
    """The paragraphs of the chosen parts."""
    makers = {make.__name__: make for make in import_module(f".{options.set}", __package__).POOLS}
    if not set(names := options.pools or makers) <= set(makers):
        raise SystemExit(f"error: the pools are {', '.join(makers)}")
    store = Store(options.peers, options.cache)
    pools = [makers[name](store) for name in names]
    for pool in pools if "truths" in options.parts else ():
        yield from tables.truths(pool)
    if {"ours", "rivals"} & set(options.parts):
        cells = [measure(p, each, store, options) for p in pools for each in options.coverages]
        yield from tables.regret(cells)
        yield from tables.fqe_protocol(cells, options.protocol)
        for variant in cells[0].runs:
            yield from tables.tied_sets(cells, variant)
        if cells[0].ablated:
            yield from tables.ablations(cells)
    if "renumbered" in options.parts:
        yield from checks.renumbered(pools)
    if "large" in options.parts:
        yield from checks.large(pools)
    if "d3rlpy" in options.parts:
        yield from checks.against_d3rlpy(pools, store)


def main(arguments: Sequence[str] | None = None) -> None:
    for paragraph in report(parse(arguments)):
        print(paragraph, end="\n\n", flush=True)
