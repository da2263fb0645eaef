"""The command behind ``scripts/transfer.py``."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from pacrl_torch.experiments.board import new_figure
from pacrl_torch.experiments.tables import markdown_table

from . import ablations, reported, tuning, tuning_applied, tuning_varied
from .bench import Bench
from .family import PRIORS
from .scores import Cell, first_stage, measure, ratios, whole, without_prior

RUNS = {30: 20, 200: 10, 1500: 5, 10_000: 3}
TUNING = tuning.FAMILIES | tuning_applied.FAMILIES | tuning_varied.FAMILIES
SETS = {"reported": reported.FAMILIES, "tuning": TUNING}
RATIOS = ["error / variance", "over the paper's family", "over the stronger baseline"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Print the suite's tables, or the ablations'."""
    parser = argparse.ArgumentParser(description="Measure evaluate's error against two baselines.")
    parser.add_argument("study", nargs="?", choices=["suite", "ablations"], default="suite")
    parser.add_argument("--set", choices=SETS, default="reported", help="tune on tuning alone")
    parser.add_argument("--families", nargs="+", help="only these")
    parser.add_argument("--sizes", nargs="+", type=int, choices=RUNS, default=list(RUNS))
    parser.add_argument("--runs", type=int, help="in each cell; by default 20, 10, 5 and 3")
    parser.add_argument("--output", type=Path, default=Path("outputs/transfer"), help="a folder")
    options = parser.parse_args(arguments)
    families = SETS[options.set]
    if not set(names := options.families or list(families)) <= families.keys():
        parser.error(f"Choose families from {', '.join(families)}.")
    benches = {name: Bench(name, families[name](), options.output / "cache") for name in names}
    runs = {size: options.runs or RUNS[size] for size in options.sizes}
    if options.study == "ablations":
        _ablate(benches, runs)
        return
    cells = measure(whole, benches, runs, PRIORS)
    print(_targets(cells, measure(first_stage, benches, runs, PRIORS)))
    views: dict[str, Callable[[Cell], Any]] = {
        "prior": lambda cell: cell.prior,
        "trajectories": lambda cell: cell.size,
        "family": lambda cell: cell.family,
    }
    for name, key in views.items():
        groups = {key(cell): [c for c in cells if key(c) == key(cell)] for cell in cells}
        rows = [[label, *ratios(group), _worst(group)] for label, group in groups.items()]
        print("\n" + markdown_table([name, *RATIOS, "worst run / variance"], rows))
    _draw(cells, options.output / "transfer_suite.png")


def _worst(cells: Sequence[Cell]) -> float:
    return max(max(cell.runs) for cell in cells)


def _targets(cells: Sequence[Cell], alone: Sequence[Cell]) -> str:
    pairs, (error, paper, stronger) = without_prior(cells), ratios(cells)
    runs = [run for cell in cells for run in cell.runs]
    harms = [cell.error / (1.25 * plain + 0.005) for cell, plain in pairs]
    near = [cell.error / plain for cell, plain in pairs if (cell.prior, cell.size) == ("near", 30)]
    rows = [
        ["error over the paper's family", 0.5, paper, ""],
        ["error over the stronger baseline", 0.8, stronger, ""],
        [
            "worst run over the variance",
            1.5,
            max(runs),
            f"{sum(r > 1.5 for r in runs)} of {len(runs)} runs above",
        ],
        [
            "worst cell over its allowance without the prior",
            1.0,
            max(harms),
            f"{sum(h > 1 for h in harms)} of {len(harms)} cells above",
        ],
        ["error over the first stage alone", 1.05, error / ratios(alone)[0], ""],
    ]
    if near:
        note = f"{sum(ratio <= 0.5 for ratio in near)} of {len(near)} families halved"
        rows.append(["a near prior over none, at 30 trajectories", 0.5, geometric_mean(near), note])
    return markdown_table(["measure", "aim", "measured", ""], rows)


def _ablate(benches: dict[str, Bench], runs: dict[int, int]) -> None:
    priors, rows = ("near", "partial", "none"), []

    def compare(name: str, changed: Sequence[Cell], usual: Sequence[Cell]) -> None:
        factors = [new.error / old.error for new, old in zip(changed, usual, strict=True)]
        rows.append([name, geometric_mean(factors), min(factors), max(factors)])

    usual = measure(first_stage, benches, runs, priors)
    for name, ablation in ablations.OF_THE_FIT.items():
        with ablation():
            compare(name, measure(first_stage, benches, runs, priors), usual)
    small = {size: count for size, count in runs.items() if size == 200} or runs
    with ablations.NO_REFIT():
        halves = measure(whole, benches, small, priors)
    compare("the refit on all the data", halves, measure(whole, benches, small, priors))
    print(markdown_table(["without", "error over the default's", "best cell", "worst cell"], rows))


def _draw(cells: Sequence[Cell], path: Path) -> None:
    figure, sizes = new_figure(11, 2.9), sorted({cell.size for cell in cells})
    labels = ("evaluate", "the paper's family, in hindsight", "stronger baseline, in hindsight")
    for axes, prior in zip(figure.subplots(1, len(PRIORS), sharey=True), PRIORS, strict=True):
        found = [ratios(c for c in cells if (c.prior, c.size) == (prior, size)) for size in sizes]
        curves = zip(
            *((ours, ours / paper, ours / other) for ours, paper, other in found), strict=True
        )
        for curve, label, style in zip(curves, labels, ("o-", "s--", "^:"), strict=True):
            axes.loglog(sizes, curve, style, label=label if prior == "none" else None)
        axes.set(title=f"prior: {prior}", xlabel="trajectories")
    figure.axes[0].set_ylabel("error / variance of the values")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path)
