"""Regroup the rows of Parquet shards, on disk, into batches of whole units.

A unit's rows may lie anywhere in any shard. Each row goes to the batch that a hash of its unit
picks, which takes bounded memory whatever their order.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from ..data.hashing import hash_ids
from .cells import Cells
from .columns import DATES, NAMES, called, natural
from .conversion import as_column, is_text, simplified
from .layout import positions
from .options import Options
from .probabilities import candidates
from .raw import RawLog, find_fields
from .readers.base import Sheet, sheet_of
from .readers.parquet import Shards
from .repairs import reset_rows
from .spelling import MISSING, are_names

MAX_BATCH_ROWS, MAX_BATCH_NUMBERS = 250_000, 2**22
MAX_NAMES = 2**20
MAX_PILES = 64  # files that are written at a time
NESTED = ("episode_ids", "group_ids", "cluster_ids")  # each lies within the next
ROW, BATCH = "file row", "batch number"  # added columns


class Dealer:
    """Deals out the rows of shards. ``folder`` holds them meanwhile.

    Attributes:
        options: the user's. From the first batch on, they list the names in all the batches.
    """

    def __init__(self, shards: Shards, options: Options, rows: int | None, folder: Path) -> None:
        self.shards, self.options, self.folder = shards, options, folder
        self.fields = fields = find_fields(list(shards.types), options)
        if "episode_ids" not in fields and options.episodes != "rows":
            raise ValueError(
                "A stream needs a column of episode ids, to keep each episode in one piece. Add "
                "one, map it with columns={'episode_ids': 'its name'}, or use `load`."
            )
        if shards.rows == 0:
            raise ValueError("The files are empty: they need at least one row.")
        self.rows = rows or self._batch_rows()

    def batches(self, rank: int, processes: int) -> Iterator[Sheet]:
        """The batches of one process, each in the files' order."""
        if (count := math.ceil(self.shards.rows / self.rows / processes) * processes) == 1:
            yield self.shards.sheet()
            return
        nested = [field for field in NESTED if field in self.fields]
        for inner, outer in pairwise(nested):
            if self.options.episodes != "blocks" or inner != "episode_ids":
                self._check_nested(inner, outer, count)
        used = [name for names in self.fields.values() for name in names]
        others = sorted(self.shards.types.keys() - used)
        used += called(others, NAMES["runs"] + DATES) + candidates(others)  # checks read them
        units = self.fields[nested[-1]] if nested else [ROW]

        def own(table: pa.Table) -> pa.Table:
            batch = _hashed(self._ids(table, units), count)
            table = table.append_column(BATCH, pa.array(batch // processes))
            return table.filter(batch % processes == rank) if processes > 1 else table

        tables = map(own, self._along_runs(self._noting_names(self._pieces(used))))
        yield from map(self._sheet, self._deal(tables, range(count // processes)))

    def _deal(self, tables: Iterable[pa.Table], batches: range) -> Iterator[pa.Table]:
        """The rows of each of these batches. Many are dealt into piles first, and those again."""
        size = math.ceil(len(batches) / MAX_PILES)
        shares = [batches[start : start + size] for start in range(0, len(batches), size)]
        paths = [self.folder / f"{share.start}-{share.stop}.arrow" for share in shares]
        writers: list[pa.RecordBatchStreamWriter] = []
        with ExitStack() as stack:
            for table in tables:
                for path in paths[len(writers) :]:
                    file = stack.enter_context(pa.OSFile(str(path), "wb"))
                    writers.append(stack.enter_context(pa.ipc.new_stream(file, table.schema)))
                piles = ((np.asarray(table[BATCH]) - batches.start) // size).astype(np.uint8)
                table, counts = table.take(piles.argsort(kind="stable")), np.bincount(piles)
                for writer, stop, count in zip(writers, counts.cumsum(), counts, strict=False):
                    writer.write_table(table.slice(stop - count, count))
        for share, path in zip(shares, paths[: len(writers)], strict=False):
            with pa.OSFile(str(path)) as file, pa.ipc.open_stream(file) as pile:
                if len(share) > 1:
                    pieces = (pa.Table.from_batches([piece]) for piece in pile)
                    yield from self._deal(_regrouped(pieces, self.rows), share)
                elif len(table := pile.read_all()):
                    yield table
            path.unlink()

    def _pieces(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """These columns and the rows' numbers, about a batch's worth at a time."""
        start, pieces = 1, self.shards.pieces(list(dict.fromkeys(names)), self.rows)
        for table in _regrouped(map(pa.table, pieces), self.rows):
            yield table.append_column(ROW, pa.array(np.arange(start, start := start + len(table))))

    def _sheet(self, table: pa.Table) -> Sheet:
        added = [name for name in ("reset_rows", "run_rows") if name in table.schema.names]
        names = dict.fromkeys([*self.shards.types, *added])
        return sheet_of("Parquet", names, table.column, rows=np.asarray(table[ROW]))

    def _ids(self, table: pa.Table, names: list[str]) -> np.ndarray:
        return Cells(self._sheet(table), names, names, None).ids(names)

    def _batch_rows(self) -> int:
        states, types = self.fields["observations"], self.shards.types
        width = len(states)
        if lists := [name for name in states if types[name].num_fields]:
            first = next(self.shards.pieces(lists, 1))
            width += sum(as_column(n, simplified(n, first[n])).values.size - 1 for n in lists)
        return int(np.clip(MAX_BATCH_NUMBERS // max(width, 1), 1, MAX_BATCH_ROWS))

    def _noting_names(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Pass the tables on. Then list the names of states and actions, for one coding of them."""
        text = self.options.text_columns(list(self.shards.types))
        states, successors = self.fields["observations"], self.fields.get("next_observations", [])
        sides = {name: [name, *successors[index : index + 1]] for index, name in enumerate(states)}
        sides |= {name: [name] for name in self.fields.get("actions", ())}
        found: dict[str, set[str]] = {}
        for name in sides:
            spelled = is_text(simplified(name, pa.nulls(0, self.shards.types[name])))
            if (spelled or name in text) and not text.get(name):
                found[name] = set()
        for table in tables:
            for first, cells in found.items():
                for name in sides[first] if len(cells) <= MAX_NAMES else ():
                    values, blank = as_column(name, simplified(name, table[name]))
                    cells.update(map(str, set(values[~blank])))
            yield table
        for first, cells in found.items():
            if first in text or are_names(first, cells, self.shards.rows):
                if len(cells) > MAX_NAMES:
                    raise ValueError(f"{first!r} has over {MAX_NAMES:,} names: store numbers.")
                known = (cell for cell in cells if cell.lower() not in MISSING)
                text[first] = tuple(sorted(known, key=natural))
        self.options = replace(self.options, text=text)

    def _along_runs(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Add the fields that depend on a run's earlier rows, which a batch could not tell."""
        resets = self.options.resets == "next_step" and "reset_rows" not in self.fields
        numbered = self.options.episodes in ("blocks", "rows") and "runs" in self.fields
        latest: list[pa.Table] = []  # each run's last row so far
        counts = np.zeros(0, dtype=np.int64)  # and its number in the run
        for table in tables:
            if resets or numbered:
                joined, known = pa.concat_tables([*latest, table]), len(counts)
                log = RawLog(self._sheet(joined), self.options)
                order, last = log.by("runs")
                numbers, places = np.r_[counts, np.zeros(len(table), np.int64)], positions(last)
                numbers[order] = numbers[order[np.arange(len(order)) - places]] + places
                latest, counts = [joined.take(order[last])], numbers[order[last]]
            if resets:
                table = table.append_column("reset_rows", pa.array(reset_rows(log)[known:]))
            yield table.append_column("run_rows", pa.array(numbers[known:])) if numbered else table

    def _check_nested(self, inner: str, outer: str, count: int) -> None:
        """An episode in two groups would land in two batches, where neither could notice."""

        def pairs(table: pa.Table) -> pa.Table:
            small, large = (self._ids(table, self.fields[field]) for field in (inner, outer))
            return pa.table({"small": small, "large": large, BATCH: _hashed(small, count)})

        tables = map(pairs, self._pieces(self.fields[inner] + self.fields[outer]))
        for table in self._deal(tables, range(count)):
            _, first, inverse = np.unique(table["small"], return_index=True, return_inverse=True)
            if not table["large"].take(first[inverse]).equals(table["large"]):
                small, large = inner.removesuffix("_ids"), outer.removesuffix("_ids")
                both = self.fields[outer] + self.fields[inner]
                raise ValueError(
                    f"One {small} id occurs in two {large}s. If {small}s are numbered within "
                    f"{large}s, pass columns={{{inner!r}: {both}}}; if they are no {large}s, pass "
                    f"columns={{{outer!r}: None}}."
                )


def _hashed(ids: np.ndarray, count: int) -> np.ndarray:
    """A number below ``count`` for each id. The seed is none that a split into folds uses."""
    return hash_ids(torch.from_numpy(ids), seed=-1).numpy() % count


def _regrouped(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """The same rows, with small tables joined until they hold half of ``rows``."""
    held, count = [], 0
    for table in tables:
        held.append(table)
        if (count := count + len(table)) >= rows / 2:
            yield pa.concat_tables(held)
            held, count = [], 0
    if count:
        yield pa.concat_tables(held)
