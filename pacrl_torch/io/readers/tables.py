"""CSV, JSON Lines and typed tables, through DuckDB.

Paths and the names in a file reach SQL only as bound parameters or quoted identifiers.
"""

import glob
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from duckdb import DuckDBPyConnection, DuckDBPyRelation

from ..columns import ColumnMap, match_columns
from .base import Column, Sheet
from .lines import Header, holds_rows, require_whole_json, split_off_header

NUMERIC_TYPES = re.compile(r"boolean|u?(tiny|small|big)?int(eger)?|float|double")
# 1.234 may be a thousand and more: `cells` decides, with the rest of the file in view.
GROUPED = r"[-+]?[1-9]\d{0,2}\.\d{3}"


@contextmanager
def connect(**settings: str | int) -> Iterator[DuckDBPyConnection]:
    """An in-memory database that downloads nothing, and whose errors are `ValueError`s."""
    fixed: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}
    with duckdb.connect(config={**fixed, **settings}) as database:
        database.execute("SET enable_progress_bar = false")
        try:
            yield database
        except duckdb.Error as error:
            cause = re.split(r"\n\s*\n|Possible (?:fix|Solution)|Try ", str(error))[0]
            cause = " ".join(cause.split())[:400].rstrip(".")
            raise ValueError(f"{cause}. Repair or remove what is malformed.") from None
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB's answer to Ctrl-C
                raise KeyboardInterrupt from None
            raise


def quote(name: str) -> str:
    """`name` as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def literal_path(path: Path) -> str:
    """`path` in a form that DuckDB takes for neither a pattern nor a URL."""
    return glob.escape(str(path.absolute()))


def clean_text(expression: str) -> str:
    """SQL for a value as text, without padding and with its accents composed; '' for NULL."""
    return f"trim(nfc_normalize(coalesce({expression}::VARCHAR, '')), ' \t\u00a0\u200b\ufeff')"


def leaves(relation: DuckDBPyRelation) -> dict[str, str]:
    """The SQL expression of each column; field `x` of a record `obs` is the column `obs.x`."""
    found = {}

    def visit(name: str, expression: str, kind: "duckdb.sqltypes.DuckDBPyType") -> None:
        if kind.id != "struct":
            found[name] = expression
            return
        for child, inner in kind.children:
            assert not isinstance(inner, int | list)
            visit(f"{name}.{child}", f"({expression}).{quote(child)}", inner)

    for name, kind in zip(relation.columns, relation.types, strict=True):
        visit(name, quote(name), kind)
    return found


def read_json(database: DuckDBPyConnection, path: Path, mapping: ColumnMap) -> Sheet:
    """Open JSON Lines, or a JSON array, with one object for each row or each batch of rows."""
    require_whole_json(path)
    database.execute(
        "CREATE TABLE logs AS FROM read_json(?, records = true, sample_size = -1, compression = ?,"
        " hive_partitioning = false, map_inference_threshold = -1, field_appearance_threshold = 0)",
        [literal_path(path), "gzip" if path.suffix.lower() == ".gz" else "uncompressed"],
    )
    table = database.table("logs")
    columns = leaves(table)
    kinds = dict(zip(columns, table.project(", ".join(columns.values())).types, strict=True))
    fields = match_columns(list(columns), mapping)
    if kinds[rewards := fields["rewards"][0]].id == "list":
        steps = f"coalesce(len({columns[rewards]}), 1)"
        packed = kinds[fields["observations"][0]].id == "varchar"
        if packed or table.filter(f"{steps} <> 1").limit(1).fetchall():
            if len(table) > 1 and not fields.keys() & {"episode_ids", "next_observations"}:
                raise ValueError(
                    "Each line holds a list of rewards, which may be successive steps or parallel "
                    "environments. Add episode ids, or write one object for each step."
                )
            lists = [name for name, kind in kinds.items() if kind.id == "list"]
            return _batches(table, columns, lists, steps)
    return typed_sheet("JSON Lines", table, columns)


def _batches(
    table: DuckDBPyRelation, columns: dict[str, str], lists: list[str], steps: str
) -> Sheet:
    """Each line holds lists with an entry for each of its `steps`, and perhaps one id for all."""

    def read(name: str, verbatim: bool) -> Column:
        cell = columns[name]
        if name not in lists and verbatim:
            repeated = table.project(f"{cell} AS cell, unnest(range({steps}))")
            return _typed(name, repeated.project("cell"))
        uneven = f"len({cell}) IS DISTINCT FROM {steps}" if name in lists else "true"
        if table.filter(uneven).limit(1).fetchall():
            raise ValueError(
                f"Each line holds a list of rewards, so it is a batch of steps, but {name!r} is "
                "not a list of the same length. Store it unpacked, with one entry for each "
                "reward; or, if a line is one step, give it one reward."
            )
        return _typed(name, table.project(f"unnest({cell}) AS cell"))

    return Sheet("JSON Lines", list(columns), read, notes=["Each line is a batch of rows."])


def typed_sheet(format: str, relation: DuckDBPyRelation, expressions: dict[str, str]) -> Sheet:
    """A sheet over a relation whose columns have types."""

    def read(name: str, verbatim: bool) -> Column:
        return _typed(name, relation.project(f"{expressions[name]} AS cell"))

    return Sheet(format, list(expressions), read)


def read_csv(database: DuckDBPyConnection, path: Path, mapping: ColumnMap, encoding: str) -> Sheet:
    """Open delimited text. Every cell is read as text, so no type is guessed from a sample."""
    with tempfile.TemporaryDirectory() as folder:
        body = Path(folder) / "body.csv"
        header, lines = split_off_header(path, body, mapping, encoding)
        titles, separator, names = header
        cells = [f"cell{index}" for index in range(len(names))]
        # A short line is padded with NULL, where an empty cell is ''; a long one fills `surplus`.
        database.execute(
            "CREATE TABLE lines AS FROM read_csv($path, auto_detect = false, header = false,"
            " delim = $separator, quote = '\"', escape = '\"', columns = $columns,"
            " null_padding = true, nullstr = $never, parallel = false, hive_partitioning = false)",
            {
                "path": literal_path(body),
                "separator": separator,
                "columns": dict.fromkeys([*cells, "surplus"], "VARCHAR"),
                "never": "\x01",
            },
        )
    _require_every_line(database, header, lines)
    filled = f"trim(concat({', '.join(cells)}, surplus), ' \t') <> ''"
    named = max(index for index, name in enumerate(names) if name)
    shape = database.sql(
        f"SELECT {filled} AS filled, {cells[named]} IS NULL OR coalesce(trim(surplus), '') <> ''"
        " AS ragged FROM lines"
    ).fetchnumpy()
    ragged = np.flatnonzero(shape["ragged"][shape["filled"]])
    if len(ragged):
        raise ValueError(
            f"Row {ragged[0] + 1} does not have the header's {named + 1} cells. Complete or remove "
            f"it, and put quotes around any cell that contains {separator!r}."
        )
    empty = int((~shape["filled"]).sum())
    notes = [f"Skipped {titles} line(s) above the header."] if titles else []
    notes += [f"Skipped {empty:,} empty row(s)."] if empty else []
    relation = database.table("lines").filter(filled) if empty else database.table("lines")

    def read(name: str, verbatim: bool) -> Column:
        column = relation.project(f"coalesce({cells[names.index(name)]}, '') AS cell")
        return _integers_or_text(column) if verbatim else _numbers_or_text(column, separator)

    return Sheet("CSV", names, read, notes=notes, separator=separator)


def _require_every_line(database: DuckDBPyConnection, header: Header, lines: int) -> None:
    """Each of the file's `lines` must be a row, or truly a part of a quoted cell."""
    table = database.table("lines")
    if (unread := lines - len(table)) <= 0:
        return
    for column, name in enumerate(table.columns):
        broken = database.sql(f"SELECT rowid, {name} FROM lines WHERE contains({name}, chr(10))")
        for row, cell in broken.fetchall():
            unread -= len(re.findall("\n+", cell))
            if holds_rows(cell, column, header):
                raise ValueError(
                    f"Row {row + 1} opens a quote that encloses the rows after it. Remove the "
                    "stray quotes or, if that is one cell, its line breaks."
                )
    if unread > 0:
        raise ValueError(
            f"Row {max(len(table), 1)}, or the next, opens a quote that is never closed, and "
            f"{unread:,} line(s) are lost in it. Close or remove the quote."
        )


def _integers_or_text(column: DuckDBPyRelation) -> Column:
    """Integers only if nothing is lost: 007 is not 7."""
    if column.filter("try_cast(cell AS BIGINT)::VARCHAR IS DISTINCT FROM cell").limit(1).fetchall():
        return _text(column)
    return _filled(column.project("cell::BIGINT AS cell"))


def _numbers_or_text(column: DuckDBPyRelation, separator: str) -> Column:
    truth = "CASE lower(cell) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
    numbers = _filled(column.project(f"coalesce(try_cast(cell AS DOUBLE), {truth}) AS cell"))
    if numbers.blank.any():
        return _text(column)
    if separator != ",":
        grouped = column.filter(f"regexp_full_match(trim(cell), '{GROUPED}')").limit(1).fetchall()
        plain = f"contains(cell, '.') AND NOT regexp_full_match(trim(cell), '{GROUPED}')"
        if grouped and not column.filter(plain).limit(1).fetchall():
            return _text(column)
    return numbers


def _typed(name: str, column: DuckDBPyRelation) -> Column:
    kind = column.types[0]
    if kind.id in ("list", "array"):
        return _vectors(name, column)
    if NUMERIC_TYPES.fullmatch(kind.id):
        return _filled(column)
    if kind.id == "decimal":
        return _filled(column.project("cell::DOUBLE AS cell"))
    if kind.id == "blob":
        raise ValueError(f"{name!r} holds raw bytes, such as images: store numbers instead.")
    return _text(column.project("cell ->> '$' AS cell") if str(kind) == "JSON" else column)


def _vectors(name: str, column: DuckDBPyRelation) -> Column:
    blank = column.project("cell IS NULL AS cell").fetchnumpy()["cell"]
    column = column.filter("cell IS NOT NULL")
    shape: list[int] = []
    while column.types[0].id in ("list", "array"):
        sizes = _filled(column.project("len(cell) AS cell")).values
        shape.append(int(sizes[0]) if len(sizes) else 0)
        if (sizes != shape[-1]).any():
            row = np.flatnonzero(~blank)[np.argmax(sizes != shape[-1]) // int(np.prod(shape[:-1]))]
            raise ValueError(
                f"{name!r} has lists of unequal length, first in row {row + 1}: give every row "
                "the same number of coordinates."
            )
        column = column.project("unnest(cell) AS cell")
    if not NUMERIC_TYPES.fullmatch(column.types[0].id):
        column = column.project("try_cast(cell AS DOUBLE) AS cell")
    entries = _filled(column)
    flat = (
        np.where(entries.blank, np.nan, entries.values) if entries.blank.any() else entries.values
    )
    values = np.zeros((len(blank), *shape), dtype=flat.dtype)
    values[~blank] = flat.reshape(int((~blank).sum()), *shape)
    return Column(values, blank)


def _text(column: DuckDBPyRelation) -> Column:
    clean = f"{clean_text('cell')} AS cell"
    values = np.asarray(column.project(clean).fetchnumpy()["cell"], dtype=object)
    return Column(values, values == "")


def _filled(column: DuckDBPyRelation) -> Column:
    values = column.fetchnumpy()["cell"]
    return Column(np.ma.filled(values, 0), np.ma.getmaskarray(values))
