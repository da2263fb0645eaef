"""The command behind ``scripts/transfer.py``."""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path

from .studies import CELLS, run_study
from .suite import REPORTING_SEED, choose


def main(arguments: Sequence[str] | None = None) -> None:
    """Regenerate the transfer tables and figures."""
    parser = argparse.ArgumentParser(description=main.__doc__)
    add = parser.add_argument
    add("studies", nargs="*", help=f"any of {', '.join(CELLS)}; all by default")
    add("--recordings", type=Path, help="the folder that the recorded epilepsy model reads")
    add("--out", type=Path, default=Path("outputs/transfer"), help="default: %(default)s")
    add("--cache", type=Path, help="keep samples, true values and baselines in this folder")
    add("--runs", type=int, help="runs of each cell, in place of the study's own number")
    add("--first-seed", type=int, default=REPORTING_SEED, help="tune only below %(default)s")
    add("--tasks", nargs="+", default=(), help="only these tasks")
    add("--sizes", nargs="+", default=(), type=int, help="only these numbers of trajectories")
    add("--priors", nargs="+", default=(), help="only these kinds of prior")
    options = parser.parse_args(arguments)
    if unknown := set(options.studies) - set(CELLS):
        parser.error(f"{', '.join(sorted(unknown))}: the studies are {', '.join(CELLS)}")
    try:
        filters = {"tasks": options.tasks, "sizes": options.sizes, "priors": options.priors}
        plan = {name: choose(CELLS[name], **filters) for name in options.studies or CELLS}
        options.out.mkdir(parents=True, exist_ok=True)
        for name, cells in plan.items():
            started = time.process_time()
            found = run_study(
                name,
                first_seed=options.first_seed,
                runs=options.runs,
                cells=cells,
                cache=options.cache,
                recordings=options.recordings,
            )
            path = options.out / name
            path.with_suffix(".md").write_text(found.text + "\n", encoding="utf-8")
            path.with_suffix(".json").write_text(json.dumps(found.numbers, indent=1) + "\n")
            if found.figure is not None:
                found.figure.savefig(path.with_suffix(".png"))
            spent = time.process_time() - started
            print(f"## {name}\n\n{found.text}\n\n{spent:.0f} s of CPU; see {path}.*\n", flush=True)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
