"""CSV and JSON Lines, which may be gzipped.

Arrow reads a regular file quickly. Any other is read row by row, which also finds its faults.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from ..columns import IDS, NAMES, ColumnMap, called, count_known, match_columns
from .base import Array, Sheet, sheet_of
from .tables import flatten, record_columns, table_columns

SEPARATORS = ",;\t|"
TITLE_LINES, TITLE_BYTES = 100, 2**16  # how much may stand above the header
BLOCK_BYTES, BLOCK_ROWS = 2**24, 2**14  # parsed at a time
NUMERAL = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


class Header(NamedTuple):
    """The number of lines above the header, its separator and its column names."""

    titles: int
    separator: str
    names: list[str]

    def fits(self, cells: Sequence[str]) -> bool:
        """Whether these cells look like a row."""
        return len(cells) == len(self.names) and any(map(NUMERAL.fullmatch, cells))


def read_text(path: Path, encoding: str) -> bytes:
    """A file's text as UTF-8, with one kind of line end."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as text:
            return text.read().lstrip("\ufeff").encode()
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"This is not a complete gzip file ({error}): copy it again.") from None
    except (UnicodeError, LookupError):
        raise ValueError(
            f"The text is not {encoding}: save it as UTF-8, or pass its encoding, such as "
            "encoding='cp1252' or 'utf-16'."
        ) from None


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    usual = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


@_cells_of_any_length()
def csv_sheet(text: bytes, mapping: ColumnMap) -> Sheet:
    """Delimited text, cell by cell. No type is guessed from a sample."""
    lines = io.BytesIO(text).readlines(TITLE_BYTES)[:TITLE_LINES]
    header = _header([line.decode() for line in lines], mapping)
    start = sum(map(len, lines[: header.titles + 1]))
    notes = [f"Skipped {header.titles} line(s) above the header."] if header.titles else []
    arrays = _regular_columns(text, start, header, notes)
    if arrays is None:
        rows, blocks = _rows(text[start:], header, notes), []
        while block := list(islice(rows, BLOCK_ROWS)):
            blocks.append([pa.array(cells, pa.string()) for cells in zip(*block, strict=True)])
        places = range(len(header.names))
        arrays = [pa.chunked_array([b[place] for b in blocks], pa.string()) for place in places]
    columns = dict(reversed(list(zip(header.names, arrays, strict=True))))
    return sheet_of("CSV", header.names, columns.get, notes=notes, separator=header.separator)


def _header(lines: list[str], mapping: ColumnMap) -> Header:
    """The earliest line that names the most fields."""
    candidates = []
    for (number, line), separator in product(enumerate(lines), SEPARATORS):
        if line.strip(SEPARATORS + ' "\n') and (separator in line or separator == ","):
            (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
            candidates.append(Header(number, separator, [cell.strip() for cell in cells]))
    if not candidates:
        raise ValueError("The file is empty: it needs a header and at least one row.")

    def merit(candidate: Header) -> tuple[int, int]:
        known = count_known(candidate.names, mapping)
        return (known, 0) if known > 1 else (0, len(candidate.names))

    header = max(candidates, key=merit)
    for number, separator, cells in candidates:
        above = number < header.titles and separator == header.separator and header.fits(cells)
        if above and (sum(map(bool, cells)) > max(len(cells) / 2, 2) or all(cells)):
            raise ValueError(
                f"Line {number + 1} looks like a row, but lies above the header in line "
                f"{header.titles + 1}. Move the header to the top, or remove that line."
            )
    return header


def _regular_columns(
    text: bytes, start: int, header: Header, notes: list[str]
) -> list[Array] | None:
    """The columns, if each line from ``start`` is blank or one row with the header's cells."""
    padded = text.find(b" ", start) >= 0
    if padded and f'{header.separator} "'.encode() in text:  # Arrow would keep such quotes
        return None
    if text.count(b'"', text.rfind(b"\n") + 1) % 2:  # and would close this one itself
        return None
    names = list(map(str, range(len(header.names))))
    try:
        columns = pyarrow.csv.read_csv(
            pa.py_buffer(text)[start:],
            pyarrow.csv.ReadOptions(column_names=names, block_size=BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=header.separator),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=["", " "],
                strings_can_be_null=True,
            ),
        ).columns
    except pa.ArrowInvalid:
        return None
    if padded:
        trimmed = map(pc.utf8_trim_whitespace, columns)
        columns = [pc.if_else(pc.equal(cells, ""), None, cells) for cells in trimmed]
    if text.find(b'"', start) >= 0 and any(map(_has_line_breaks, columns)):
        return None
    if all(cells.null_count for cells in columns):  # some rows may be empty
        filled = reduce(pc.or_, map(pc.is_valid, columns))
        columns = [cells.filter(filled) for cells in columns]
        notes += _skipped(len(filled) - len(columns[0]))
    return columns


def _skipped(empty: int) -> list[str]:
    return [f"Skipped {empty:,} empty row(s)."] if empty else []


def _has_line_breaks(cells: Array) -> bool:
    return bool(pc.any(pc.match_substring(cells, "\n")).as_py())


def _rows(text: bytes, header: Header, notes: list[str]) -> Iterator[list[str | None]]:
    """The rows that are not empty, each as wide as the header. None stands for a blank."""
    width, count, empty, line = len(header.names), 0, 0, 0
    named = max(place for place, name in enumerate(header.names, 1) if name)
    last = text.count(b"\n") + 2  # an added empty line, which only an open quote takes into a cell
    lines = io.TextIOWrapper(io.BytesIO(text + b"\n\n"), "utf-8")
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
    for cells in reader:
        if reader.line_num == last and cells:
            raise ValueError(
                f"Row {count + 1} opens a quote that is never closed. Close or remove it."
            )
        if reader.line_num > line + 1:
            _refuse_enclosed_rows(cells, header, count + 1)
        line, row = reader.line_num, [cell.strip() or None for cell in cells]
        if not any(row):
            empty += bool(cells)
            continue
        count += 1
        if len(row) < named or any(row[width:]):
            raise ValueError(
                f"Row {count} does not have the header's {named} cells. Complete or remove it, and "
                f"put quotes around any cell that contains {header.separator!r}."
            )
        yield row if len(row) == width else (row + [None] * width)[:width]
    notes += _skipped(empty)


def _refuse_enclosed_rows(cells: list[str], header: Header, row: int) -> None:
    """Between two stray quotes, a cell's first line ends a row and its last line starts one."""
    for place, cell in enumerate(cells):
        first, *others = (line.split(header.separator) for line in cell.split("\n"))
        if not others or cell.rstrip().endswith((")", "]", "}")):  # a printed vector or record
            continue
        if len(others[-1]) == place + 1 and header.fits([*others[-1][:-1], *first]):
            raise ValueError(
                f"Row {row} opens a quote that encloses the rows after it. Remove the stray "
                "quotes or, if that is one cell, its line breaks."
            )


def json_sheet(text: bytes, mapping: ColumnMap) -> Sheet:
    """JSON Lines, or a JSON array, with one object for each row or each batch of rows."""
    columns = _regular_objects(text) or record_columns(_objects(text.decode()))
    fields = match_columns(list(columns), mapping)
    if pa.types.is_list((rewards := columns[fields["rewards"][0]]).type):
        counts = _lengths(rewards)
        if columns[fields["observations"][0]].type == pa.string() or (counts != 1).any():
            if len(counts) > 1 and not fields.keys() & {"episode_ids", "next_observations"}:
                raise ValueError(
                    "Each line holds a list of rewards, which may be successive steps or parallel "
                    "environments. Add episode ids, or write one object for each step."
                )
            ids = [name for field in IDS for name in fields.get(field, ())]
            return _batches(columns, counts, ids + called(columns, NAMES["runs"]))
    return sheet_of("JSON Lines", columns, columns.get)


def _regular_objects(text: bytes) -> dict[str, Array] | None:
    """The columns, if each line is an object, each key has one type, and no id would be rounded."""
    with suppress(pa.ArrowException):
        options = pyarrow.json.ReadOptions(block_size=BLOCK_BYTES, use_threads=False)
        columns = table_columns(pyarrow.json.read_json(pa.BufferReader(text), options))
        floats = (column for column in columns.values() if column.type == pa.float64())
        if not any((pc.max(column).as_py() or 0) >= 2**63 for column in floats):
            return columns
    return None


def _objects(text: str) -> list[dict[str, object]]:
    """The objects of a text, which may stand in arrays or one after another."""
    decoder, gap, found = json.JSONDecoder(), re.compile(r"\s*"), []
    place = len(text) - len(text.lstrip())
    while place < len(text):
        try:
            value, end = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Malformed JSON ({error}). Repair it or, if the file was cut short and a bracket "
                "is never closed, copy it again."
            ) from None
        found += value if isinstance(value, list) else [value]
        place = gap.match(text, end).end()  # type: ignore[union-attr]
    if not (found and all(isinstance(value, dict) for value in found)):
        raise ValueError(
            "The file is empty, or holds values that are no objects: write one a step."
        )
    return found


def _lengths(lists: Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(1))


def _batches(columns: dict[str, Array], counts: np.ndarray, ids: list[str]) -> Sheet:
    """Each line holds lists with an entry for each of its steps, and perhaps one id for all."""
    lines = np.arange(len(counts)).repeat(counts)
    steps = flatten(
        (name, pc.list_flatten(column))
        for name, column in columns.items()
        if pa.types.is_list(column.type)
        and not column.null_count
        and (_lengths(column) == counts).all()
    )
    others = [name for name in columns if not any(f"{n}.".startswith(f"{name}.") for n in steps)]

    def fetch(name: str) -> Array:
        if name not in steps and (name not in ids or pa.types.is_list(columns[name].type)):
            raise ValueError(
                f"Each line holds a list of rewards, so it is a batch of steps, but {name!r} is "
                "not a list of the same length. Store it unpacked, with one entry for each "
                "reward; or, if a line is one step, give it one reward."
            )
        return steps[name] if name in steps else columns[name].take(lines)

    return sheet_of("JSON Lines", [*steps, *others], fetch, notes=["Each line is a batch of rows."])
