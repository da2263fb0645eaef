"""Regroup the rows of Parquet shards, on disk, into batches of whole units.

A unit's rows may lie anywhere in any shard. One pass sends each row to the bucket that a hash of
its unit picks, which takes linear time and bounded memory whatever their order.
"""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from duckdb import DuckDBPyConnection, DuckDBPyRelation

from .assembly import assemble, find_fields
from .cells import MISSING, are_names, check_names
from .columns import natural
from .layout_checks import witnesses
from .logs import Logs
from .options import Options
from .ordering import FLAGS
from .probabilities import candidates
from .readers.parquet import exact_sheet, parquet_relation, shard_relation
from .readers.tables import clean_text, leaves, typed_sheet
from .repairs import shard_links

MAX_BATCH_ROWS = 250_000
MAX_BATCH_NUMBERS = 2**22
MAX_NAMES = 2**20
NESTED = ("episode_ids", "group_ids", "cluster_ids")  # each lies within the next


class Shards:
    """Parquet files as one table whose units can be dealt out."""

    def __init__(
        self, database: DuckDBPyConnection, paths: Sequence[Path], options: Options, source: str
    ) -> None:
        self.database, self.source = database, source
        self.table = shard_relation(database, paths)
        self.expressions = leaves(self.table)
        self.fields = find_fields(list(self.expressions), options)
        if "episode_ids" not in self.fields and options.episodes != "rows":
            raise ValueError(
                "A stream needs a column of episode ids, to keep each episode in one piece. Add "
                "one, map it with columns={'episode_ids': 'its name'}, or use `load`."
            )
        self.rows = int(self.table.aggregate("count(*)").fetchall()[0][0])
        if self.rows == 0:
            raise ValueError("The files are empty: they need at least one row.")
        self.options = replace(options, text=self._names(options))
        self.nested = [field for field in NESTED if field in self.fields]
        for inner, outer in pairwise(self.nested):
            self._check_nested(inner, outer)
        if options.resets == "next_step" and "reset_rows" not in self.fields:
            self._add_along_runs("reset_rows", self._follows_end())
        if options.episodes in ("blocks", "rows") and "runs" in self.fields:
            self._add_along_runs("run_rows", "row_number() OVER run")

    def batches(
        self, folder: Path, batch_rows: int | None, rank: int, processes: int
    ) -> Iterator[Logs]:
        """The batches of one process. `folder` holds the buckets meanwhile."""
        rounds = math.ceil(self.rows / (batch_rows or self._batch_rows()) / processes)
        unit = self._hash(self.nested[-1]) if self.nested else "hash(row_number() OVER ())"
        used = dict.fromkeys(name for names in self.fields.values() for name in names)
        used |= dict.fromkeys(witnesses(list(self.expressions)))
        used |= dict.fromkeys(candidates(list(self.expressions), self.fields))
        aliases = {name: f"cell{index}" for index, name in enumerate(self.expressions)}
        columns = ", ".join(f"{self.expressions[name]} AS {aliases[name]}" for name in used)
        self.table.project(
            f"{columns}, row_number() OVER () AS position, {unit} % {rounds * processes} AS bucket"
        ).filter(f"bucket % {processes} = {rank}").create_view("share")
        self.database.execute("SET partitioned_write_flush_threshold = 131072")
        target = str(folder).replace("'", "''")  # COPY takes no parameters in DuckDB 1.2
        self.database.execute(
            f"COPY share TO '{target}' (FORMAT parquet, PARTITION_BY bucket,"
            " COMPRESSION uncompressed, ROW_GROUP_SIZE 16384, DICTIONARY_SIZE_LIMIT 0)"
        )
        for bucket in sorted(folder.iterdir(), key=lambda path: natural(path.name)):
            self.database.execute("DROP TABLE IF EXISTS batch")
            rows = parquet_relation(self.database, sorted(bucket.iterdir()))
            rows.order("position").to_table("batch")
            shutil.rmtree(bucket)
            batch = self.database.table("batch")
            positions = batch.project("position").fetchnumpy()["position"]
            sheet = exact_sheet("Parquet", batch, aliases)
            yield assemble(replace(sheet, rows=positions), self.options, self.source)

    def _column(self, name: str) -> DuckDBPyRelation:
        return self.table.project(f"{self.expressions[name]} AS cell")

    def _is_text(self, name: str) -> bool:
        return self._column(name).types[0].id in ("varchar", "enum")

    def _hash(self, field: str) -> str:
        parts = (
            # 7 and 7.0 are one id, as `id_numbers` reads them.
            f"regexp_replace({clean_text(self.expressions[name])}, '[.,]00?$', '')"
            if self._is_text(name)
            else self.expressions[name]
            for name in self.fields[field]
        )
        return f"hash({', '.join(parts)})"

    def _batch_rows(self) -> int:
        first = typed_sheet("Parquet", self.table.limit(1), self.expressions)
        width = sum(first.read(name, False).values.size for name in self.fields["observations"])
        return max(min(MAX_BATCH_ROWS, MAX_BATCH_NUMBERS // max(width, 1)), 1)

    def _names(self, options: Options) -> dict[str, tuple[str, ...] | None]:
        """The names of text-valued states and actions, so that all batches code them alike."""
        text = options.text_columns(list(self.expressions))
        states, successors = self.fields["observations"], self.fields.get("next_observations", [])
        pairs = [[name, *successors[index : index + 1]] for index, name in enumerate(states)]
        for names in pairs + [[name] for name in self.fields.get("actions", ())]:
            if text.get(names[0]) or not (names[0] in text or self._is_text(names[0])):
                continue
            cells = {
                cell
                for name in names
                for (cell,) in (
                    self._column(name).project(clean_text("cell")).distinct().limit(MAX_NAMES + 1)
                ).fetchall()
            } - {""}
            if names[0] in text or are_names(cells):
                if names[0] not in text:
                    check_names(names[0], cells, self.rows)
                if len(cells) > MAX_NAMES:
                    raise ValueError(f"{names[0]!r} has over {MAX_NAMES:,} names: store numbers.")
                known = (cell for cell in cells if cell.lower() not in MISSING)
                text[names[0]] = tuple(sorted(known, key=natural))
        return text

    def _check_nested(self, inner: str, outer: str) -> None:
        """An episode in two groups would land in two batches, where neither could notice."""
        if self.options.episodes == "blocks" and inner == "episode_ids":
            return
        unit = self._hash(outer)
        mixed = self.table.aggregate(f"min({unit}) <> max({unit}) AS mixed", self._hash(inner))
        if mixed.filter("mixed").limit(1).fetchall():
            small, large = inner.removesuffix("_ids"), outer.removesuffix("_ids")
            raise ValueError(
                f"One {small} id occurs in two {large}s. If {small}s are numbered within {large}s, "
                f"pass columns={{{inner!r}: {self.fields[outer] + self.fields[inner]}}}; if they "
                f"are no {large}s, pass columns={{{outer!r}: None}}."
            )

    def _follows_end(self) -> str:
        """Whether a row only resets, by the rule that `load` applies to whole runs."""
        sql = self.expressions
        flags = (f"{sql[name]}::BOOLEAN" for field in FLAGS for name in self.fields.get(field, ()))
        tests = [f"lag({' OR '.join(['false', *flags])}, 1, false) OVER run"]
        for name, following in shard_links(self.fields):
            file = sql[self.fields["files"][0]]
            tests.append(
                f"({file} IS NOT DISTINCT FROM lag({file}) OVER run"
                f" OR {sql[name]} IS NOT DISTINCT FROM lag({sql[following]}) OVER run)"
            )
        return " AND ".join(tests)

    def _add_along_runs(self, field: str, window: str) -> None:
        """Add a column that depends on a run's earlier rows, which a batch could not tell."""
        run = f"PARTITION BY {self._hash('runs')}" if "runs" in self.fields else ""
        window = window.replace(") OVER run", f') OVER ({run} ORDER BY "file row")')
        self.table = (
            self.table.project('*, row_number() OVER () AS "file row"')
            .project(f"*, {window} AS {field}")
            .order('"file row"')
            .project('* EXCLUDE ("file row")')
        )
        self.expressions[field], self.fields[field] = field, [field]
