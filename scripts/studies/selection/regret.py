"""BERMIN against its rivals: how much worse is each pick than the best candidate?"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from pacrl_torch.data.transitions import Transitions
from pacrl_torch.experiments.selection.truth import true_bellman_errors
from pacrl_torch.experiments.tables import markdown_table
from pacrl_torch.selection.choice import Choice
from pacrl_torch.selection.regression.automatic import Automatic
from pacrl_torch.selection.regression.trees import Trees
from pacrl_torch.selection.rivals import sbv_regressors
from pacrl_torch.selection.select import select

from .families import FAMILIES, TUNING, Contest, log
from .returns import greedy_return

SIZES = (1_000, 7_000, 50_000)
METHODS: dict[str, dict[str, Any]] = {
    "BERMIN": {"training": True},
    "held-out only": {},
    "TD error": {"selector": "td_error"},
    "SBV": {"selector": "sbv", "training": True},
    "BVFT": {"selector": "bvft"},
    "LSTD-Tournament": {"selector": "lstd_tournament"},
    "as printed": {"penalty": "paper"},
}
OURS = ("BERMIN", "held-out only")

Record = dict[str, Any]


def trial(family: str, seed: int, *, sizes: Sequence[int] = SIZES) -> Record:
    """One problem's true errors and returns, and every method's scores at each size."""
    problem = FAMILIES[family](seed)
    domain, candidates = problem.domain, list(problem.candidates.values())
    probe = log(problem.behaviour, 100_000, seed=3 * seed + 2)
    errors = true_bellman_errors(
        candidates, domain, probe, policy=problem.policy, draws=4, seed=seed
    )
    record: Record = {"errors": errors.tolist(), "runs": []}
    if problem.policy is None:
        record["returns"] = [greedy_return(q, domain, seed=seed) for q in candidates]
    data = log(problem.behaviour, max(sizes), seed=3 * seed + 1)
    for size in sizes:
        choices = {name: choose(problem, data[:size], name, seed) for name in METHODS}
        record["runs"].append(
            {
                "size": size,
                "picks": {name: choice.index for name, choice in choices.items()},
                "scores": {name: choice.scores.tolist() for name, choice in choices.items()},
                "tied": {name: choices[name].tied for name in OURS},
                "intervals": {name: choices[name].intervals.tolist() for name in OURS},
            }
        )
    return record


def choose(problem: Contest, data: Transitions, method: str, seed: int) -> Choice:
    """One method's ranking. SBV gets a forest too, as its authors' has."""
    options = METHODS[method].copy()
    options.update(gamma=problem.domain.gamma, policy=problem.policy)
    if "training" in options:
        options["training"] = problem.training
    if method == "SBV":
        options["regressor"] = Automatic([*sbv_regressors(), Trees(depth=16, leaf_size=3)])
    return select(problem.candidates, data, seed=seed, **options)


def cached_trial(family: str, seed: int, cache: Path | None) -> Record:
    """`trial`, kept in a file so that an interrupted study resumes."""
    if cache is None:
        return trial(family, seed)
    path = cache / f"{family}-{seed}.json"
    if not path.exists():
        text = json.dumps(trial(family, seed))
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def report(records: dict[str, list[Record]]) -> str:
    """Markdown tables of regret, rank correlation, return and ties, from each family's trials."""
    regrets = {family: _regrets(trials) for family, trials in records.items()}
    every = np.stack(list(regrets.values()))  # family, seed, size, method
    sizes = [f"{run['size']:,} rows" for run in next(iter(records.values()))[0]["runs"]]
    by_seed = {family: values.mean(1) for family, values in regrets.items()}
    by_seed |= dict(zip(sizes, every.mean(0).swapaxes(0, 1), strict=True))
    for name, families in (("tuning families", TUNING), ("other families", set(records) - TUNING)):
        if group := [by_seed[family] for family in records if family in families]:
            by_seed[name] = np.mean(group, axis=0)
    by_seed["all"] = every.mean((0, 2))
    rows = [[name, *map(_mean_and_error, 100 * values.T)] for name, values in by_seed.items()]
    controls = {family: trials for family, trials in records.items() if "returns" in trials[0]}
    tables = {
        "Regret in Bellman error, % of the median candidate's": markdown_table(
            ["", *METHODS], rows
        ),
        "Spearman correlation with the true error": _by_family(records, _correlation),
        "Regret in the greedy policy's return, % of the candidates' range": _return_table(controls),
        **{f"Intervals and ties: {name}": _intervals(records, name) for name in OURS},
    }
    return "\n\n".join(f"### {title}\n\n{table}" for title, table in tables.items())


def _scale(trials: list[Record]) -> float:
    return float(np.mean([np.median(each["errors"]) for each in trials]))


def _regrets(trials: list[Record]) -> np.ndarray:
    """(seeds, sizes, methods) excess errors, over the family's mean median error."""
    excess = [
        [[each["errors"][run["picks"][m]] - min(each["errors"]) for m in METHODS] for run in runs]
        for each, runs in ((each, each["runs"]) for each in trials)
    ]
    return np.array(excess) / _scale(trials)


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else np.nan


def _mean_and_error(values: np.ndarray) -> str:
    digits = 2 if values.mean() < 10 else 0
    return f"{values.mean():.{digits}f} ± {_standard_error(values):.{digits}f}"


def _correlation(each: Record, run: Record, method: str) -> float:
    return float(spearmanr(run["scores"][method], each["errors"]).statistic)


def _means(trials: list[Record], measure: Any) -> list[float]:
    runs = [(each, run) for each in trials for run in each["runs"]]
    return [float(np.mean([measure(*pair, method) for pair in runs])) for method in METHODS]


def _by_family(records: dict[str, list[Record]], measure: Any) -> str:
    rows = [[f, *(f"{v:.2f}" for v in _means(trials, measure))] for f, trials in records.items()]
    return markdown_table(["", *METHODS], rows)


def _return_table(records: dict[str, list[Record]]) -> str:
    def lost(each: Record, pick: int) -> float:
        return 100 * (max(each["returns"]) - each["returns"][pick]) / (np.ptp(each["returns"]) or 1)

    rows = []
    for family, trials in records.items():
        means = _means(trials, lambda each, run, method: lost(each, run["picks"][method]))
        ideal = np.mean([lost(each, int(np.argmin(each["errors"]))) for each in trials])
        rows.append([family, *(f"{value:.1f}" for value in (*means, ideal))])
    return markdown_table(["", *METHODS, "least true error"], rows)


def _intervals(records: dict[str, list[Record]], method: str) -> str:
    rows = []
    for family, trials in records.items():
        held, widths, ratios, found, tied = [], [], [], [], []
        for errors, run in ((np.array(x["errors"]), run) for x in trials for run in x["runs"]):
            (low, high), ties = np.transpose(run["intervals"][method]), run["tied"][method]
            held.append(np.mean((low <= errors) & (errors <= high)))
            widths.append((high - low) / errors)
            ratios.append(run["scores"][method] / errors)
            found.append(errors[ties].min() == errors.min())
            tied.append(len(ties))
        by_size = (len(trials), len(trials[0]["runs"]), -1)
        rows.append(
            [
                family,
                f"{np.median(ratios):.2f}",
                " / ".join(f"{x:.0%}" for x in np.reshape(held, by_size).mean((0, 2))),
                " / ".join(f"{x:.2f}" for x in np.median(np.reshape(widths, by_size), (0, 2))),
                f"{np.mean(found):.0%}",
                " / ".join(f"{x:.0f}" for x in np.reshape(tied, by_size).mean((0, 2))),
            ]
        )
    header = ["", "score / truth", "interval holds", "width / truth", "best is tied", "tied"]
    return markdown_table(header, rows)
