"""Parquet files, and folders of them."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from .base import Array, Sheet, intact
from .tables import table_columns

SUFFIXES = (".parquet", ".pq")
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
NARROW_TEXT = (pa.string(), pa.string_view())
BUFFER = 2**16  # bytes of a column that are read at a time, whatever the size of its row group


def shards_in(folder: Path) -> list[Path]:
    """The Parquet files below a folder. As in pandas, names that begin with . or _ are skipped."""
    return [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in SUFFIXES
        and file.is_file()
        and not any(part[0] in "._" for part in file.relative_to(folder).parts)
    ]


class Shards:
    """The rows of Parquet files, one after another, with columns matched by name.

    Several files also give the column `source_file`, and those in folder names such as run=3.

    Attributes:
        rows: how many there are.
        types: the type of each column, which holds its values in all the files.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths, self.rows, schemas = paths, 0, []
        for path in paths:
            with _opened(path) as file:
                self.rows += file.metadata.num_rows
                schemas.append(file.schema_arrow)
        self.types: dict[str, pa.DataType] = {}
        for schema, _ in groupby(schemas):
            for name, kind in _leaves(schema):
                self.types[name] = _common_type(name, self.types.get(name, kind), kind)
        added = _path_columns(paths) if len(paths) > 1 else {}
        stored = set(map(str.lower, self.types))
        self._added = {name: cells for name, cells in added.items() if name.lower() not in stored}
        self.types |= {name: cells.type for name, cells in self._added.items()}

    def pieces(self, names: Sequence[str], rows: int) -> Iterator[dict[str, Array]]:
        """These columns, in pieces of at most ``rows`` rows."""
        for shard, path in enumerate(self.paths):
            with _opened(path) as file:
                for batch in file.iter_batches(rows, columns=names, use_threads=False):
                    found, count = table_columns(batch), batch.num_rows
                    found |= {n: pa.repeat(cells[shard], count) for n, cells in self._added.items()}
                    yield {n: _as_type(found.get(n), self.types[n], count) for n in names}

    def sheet(self) -> Sheet:
        """All the rows at once."""

        def read(names: Sequence[str]) -> dict[str, Array]:
            pieces = list(self.pieces(names, self.rows)) if names and self.rows else []
            if len(pieces) == 1:
                return pieces[0]
            return {
                n: pa.chunked_array([piece[n] for piece in pieces], self.types[n]) for n in names
            }

        return Sheet("Parquet", list(self.types), read)


@contextmanager
def _opened(path: Path) -> Iterator[ParquetFile]:
    with intact(f"Parquet file {path.name!r}"), pa.OSFile(str(path)) as file:
        yield ParquetFile(file, buffer_size=BUFFER, pre_buffer=False)


def _leaves(fields: Iterable[pa.Field]) -> Iterator[tuple[str, pa.DataType]]:
    """The columns as `flatten` names them. Text gets one type, since not all can be reordered."""
    for field in fields:
        kind = field.type
        if isinstance(kind, pa.StructType):
            yield from _leaves(field.flatten())
        else:
            kind = kind.value_type if isinstance(kind, pa.DictionaryType) else kind
            yield field.name, pa.large_string() if kind in NARROW_TEXT else kind


def _common_type(name: str, first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """The wider of two types, or text if neither holds the other."""
    if first is second or first == second:
        return first
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"": kind}) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    if first.num_fields or second.num_fields:
        raise ValueError(
            f"{name!r} is {first} in one file and {second} in another: store it alike."
        )
    return pa.large_string()


def _as_type(array: Array | None, kind: pa.DataType, count: int) -> Array:
    """A column that a file lacks is blank."""
    if array is None:
        return pa.nulls(count, kind)
    return array if array.type == kind else array.cast(kind)


def _path_columns(paths: Sequence[Path]) -> dict[str, Array]:
    """The columns that the paths give, with one entry for each file."""
    root = os.path.commonpath([path.absolute() for path in paths])
    parents = (path.absolute().parent.relative_to(root).parts for path in paths)
    folders = [dict(unquote(p).split("=", 1) for p in parts if "=" in p) for parts in parents]
    columns: dict[str, Any] = {"source_file": pa.array(range(1, len(paths) + 1), pa.int32())}
    for name in dict.fromkeys(name for folder in folders for name in folder if name):
        cells = [folder.get(name, HIVE_NULL) for folder in folders]
        whole = all(re.fullmatch(rf"-?(0|[1-9]\d{{0,17}})|{HIVE_NULL}", cell) for cell in cells)
        text = pa.array([None if cell == HIVE_NULL else cell for cell in cells], pa.string())
        columns[name] = text.cast(pa.int64()) if whole else text
    return columns
