"""The lines of a text file: which is the header, and whether each of the others became a row."""

import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from ..columns import ColumnMap, count_known

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 100
BLOCK = 2**20  # characters read at a time
NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")


class Header(NamedTuple):
    """The number of lines above the header, its separator and its column names."""

    titles: int
    separator: str
    names: list[str]


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a file that may be gzipped. Reading to its end verifies gzip's checksum."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as text:
            yield text
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"This is not a complete gzip file ({error}): copy it again.") from None
    except (UnicodeError, LookupError):
        raise ValueError(
            f"The text is not {encoding}: save it as UTF-8, or pass its encoding, such as "
            "encoding='cp1252' or 'utf-16'."
        ) from None


def split_off_header(
    path: Path, body: Path, mapping: ColumnMap, encoding: str
) -> tuple[Header, int]:
    """Copy the rows to `body`, as UTF-8 with one kind of line end, which strict reading needs.

    Returns the header, and the number of lines below it that are not empty.
    """
    with open_text(path, encoding) as text, body.open("w", encoding="utf-8") as copy:
        lines = [line.lstrip("\ufeff") for line in itertools.islice(text, MAX_TITLE_LINES)]
        header, count = _header(lines, mapping), 0
        blocks = iter(lambda: text.readlines(BLOCK), [])
        for block in itertools.chain([lines[header.titles + 1 :]], blocks):
            count += len(block) - block.count("\n")
            copy.write("".join(block))
    return header, count


def holds_rows(cell: str, column: int, header: Header) -> bool:
    """Whether a quoted cell of several lines is rows that lie between two stray quotes.

    Its first line is then the end of a row, and its last the start of one.
    """
    first, *_, last = (line.split(header.separator) for line in cell.split("\n"))
    printed = cell.rstrip().endswith((")", "]", "}"))  # a vector or record
    row = [*last[:-1], *first]
    return not printed and len(last) == column + 1 and _is_row(row, header)


def require_whole_json(path: Path) -> None:
    """DuckDB checks neither gzip's checksum, nor that an array is closed."""
    ends = ""
    with open_text(path, "utf-8-sig") as text:
        while block := text.read(BLOCK):
            joined = (ends + block).strip()
            ends = joined[:1] + joined[-1:]
    if ends.startswith("[") and ends != "[]":
        raise ValueError("The JSON array is never closed, so the file is cut short: copy it again.")


def _is_row(cells: Sequence[str], header: Header) -> bool:
    return len(cells) == len(header.names) and any(map(NUMBER.fullmatch, cells))


def _header(lines: list[str], mapping: ColumnMap) -> Header:
    """Find the header among the first lines.

    DuckDB's own search goes by cell counts, so one malformed record can make it skip every row
    before it. The header is instead the earliest line that names the most fields.
    """
    candidates = [
        Header(number, separator, [cell.strip() for cell in cells])
        for number, line in enumerate(lines)
        for separator in SEPARATORS
        for cells in csv.reader([line[: csv.field_size_limit()]], delimiter=separator)
        if line.strip(SEPARATORS + ' "\n')
    ]
    if not candidates:
        raise ValueError("The file is empty: it needs a header and at least one row.")

    def merit(candidate: Header) -> tuple[int, int]:
        known = count_known(candidate.names, mapping)
        return (known, 0) if known > 1 else (0, len(candidate.names))

    header = max(candidates, key=merit)
    for number, separator, cells in candidates:
        filled = sum(map(bool, cells)) > max(len(cells) / 2, 2) or all(cells)
        if (
            number < header.titles
            and separator == header.separator
            and filled
            and _is_row(cells, header)
        ):
            raise ValueError(
                f"Line {number + 1} looks like a row, but lies above the header in line "
                f"{header.titles + 1}. Move the header to the top, or remove that line."
            )
    return header
