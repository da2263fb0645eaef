"""Gather the runs of a sweep into one table: ``pacrl-gather outputs/DATE/TIME-sweep``."""

import argparse
import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pacrl_torch.experiments.cli import escape_unprintable
from pacrl_torch.experiments.directory import OVERRIDES, RESULT, flatten
from pacrl_torch.experiments.tables import markdown_table
from pacrl_torch.io.columns import natural

Row = dict[str, Any]
HEADLINE = (
    "lam",
    "estimate",
    "name",
    "outcome",
    "gain",
    "interval",
    "certified",
    "certificate.policy_value",
    "true_gain",
    "certificate.value_error",
    "certificate.trivial",
    "true_error.pac_bayes",
    "index",
)
INTERVALS = ("interval", "certified", "certificate.policy_value")


def gather(folders: Iterable[Path]) -> list[Row]:
    """One row for each run under ``folders``: its overrides, and its result with dotted keys.

    A run without a result, because it failed or is still going, has the status "unfinished".
    A comparison has one row for each policy.
    """
    runs = set()
    for folder in folders:
        found = {record.parent.parent for record in folder.rglob(OVERRIDES)}
        if not found:
            raise ValueError(f"{folder} holds no run; give the directory that a sweep printed")
        runs |= found
    return [row for run in sorted(runs, key=lambda run: natural(str(run))) for row in _rows(run)]


def write_csv(rows: Sequence[Row], path: Path) -> None:
    """Write every column. Text that a spreadsheet would run as a formula gets a leading quote."""
    columns = _columns(rows)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, columns))
        writer.writerows([_as_text(row.get(name)) for name in columns] for row in rows)


def main(arguments: Sequence[str] | None = None) -> None:
    """Print the table as Markdown, and write it as CSV if asked."""
    parser = argparse.ArgumentParser(description="Gather the runs of a sweep into one table.")
    parser.add_argument("folders", nargs="+", type=Path, help="sweep or run directories")
    parser.add_argument("--columns", nargs="+", help="dotted keys of result.json to print")
    parser.add_argument("--csv", type=Path, help="also write every column to this file")
    options = parser.parse_args(arguments)
    escape_unprintable()
    try:
        rows = gather(options.folders)
        columns = _columns(rows)
        unknown = set(options.columns or ()) - set(columns)
        if unknown:
            raise ValueError(f"no run has {', '.join(unknown)}; they have {', '.join(columns)}")
        if options.csv:
            write_csv(rows, options.csv)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    shown = [name for name in columns if name in ("run", "status") or name.endswith("=")]
    shown += options.columns or [name for name in HEADLINE if name in columns]
    print(markdown_table(shown, [[_shown(row, name) for name in shown] for row in rows]))


def _shown(row: Row, name: str) -> Any:
    """An interval as "low to high". JSON holds an infinite end as null."""
    if name not in INTERVALS or row.get(name) is None:
        return row.get(name)
    ends = zip(row[name], ("-inf", "inf"), strict=True)
    return " to ".join(endless if end is None else f"{end:.4g}" for end, endless in ends)


def _rows(run: Path) -> list[Row]:
    finished = (run / RESULT).is_file()
    row: Row = {"run": str(run), "status": "done" if finished else "unfinished"}
    for override in json.loads((run / OVERRIDES).read_text(encoding="utf-8")):
        key, _, value = override.partition("=")
        row[f"{key.lstrip('+')}="] = _number_or_text(value)
    result = json.loads((run / RESULT).read_text(encoding="utf-8")) if finished else {}
    verdicts = result.pop("verdicts", {"": {}}).values()
    return [flatten(result | verdict) | row for verdict in verdicts]


def _columns(rows: Sequence[Row]) -> list[str]:
    """The run and its status, then the overrides, then the results."""
    names = dict.fromkeys(["run", "status", *(name for row in rows for name in row)])
    return sorted(names, key=lambda name: (name not in ("run", "status"), not name.endswith("=")))


def _number_or_text(text: str) -> int | float | str:
    if re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", text):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    return text


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
