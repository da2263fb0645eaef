"""Parquet files, and folders of them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from duckdb import DuckDBPyConnection, DuckDBPyRelation

from .base import Column, Sheet
from .tables import leaves, literal_path, quote, typed_sheet

SUFFIXES = (".parquet", ".pq")
FILE = "source_file"  # the column that numbers the shards
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def shards_in(folder: Path) -> list[Path]:
    """The Parquet files below a folder. As in pandas, names that begin with . or _ are skipped."""
    return [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in SUFFIXES
        and file.is_file()
        and not any(part[0] in "._" for part in file.relative_to(folder).parts)
    ]


def parquet_relation(database: DuckDBPyConnection, paths: Sequence[Path]) -> DuckDBPyRelation:
    """The rows of the files, one after another, with columns matched by name."""
    return database.read_parquet(
        [literal_path(path) for path in paths], union_by_name=True, hive_partitioning=False
    )


def shard_relation(database: DuckDBPyConnection, paths: Sequence[Path]) -> DuckDBPyRelation:
    """`parquet_relation`, with each row's shard and the columns in folder names such as run=3."""
    if len(paths) == 1:
        return parquet_relation(database, paths)
    paths = [path.absolute() for path in paths]
    table = database.sql(
        f"FROM read_parquet({_list([literal_path(path) for path in paths])}, union_by_name = true,"
        " hive_partitioning = false, filename = 'shard path')"
    )
    root = os.path.commonpath(paths)
    folders = [
        dict(
            unquote(part).split("=", 1)
            for part in path.parent.relative_to(root).parts
            if "=" in part
        )
        for path in paths
    ]
    number = f'list_position({_list([str(path) for path in paths])}, "shard path")'
    added = {FILE: number}
    for name in dict.fromkeys(name for folder in folders for name in folder if name):
        values = [folder.get(name, HIVE_NULL) for folder in folders]
        whole = all(re.fullmatch(rf"-?(0|[1-9]\d{{0,17}})|{HIVE_NULL}", value) for value in values)
        added[name] = f"nullif({_list(values)}[{number}], '{HIVE_NULL}')" + "::BIGINT" * whole
    stored = {name.lower() for name in table.columns}
    extra = [f"{sql} AS {quote(name)}" for name, sql in added.items() if name.lower() not in stored]
    return table.project(", ".join(['* EXCLUDE ("shard path")', *extra]))


def read_parquet(database: DuckDBPyConnection, paths: Sequence[Path]) -> Sheet:
    """Open Parquet shards as one table."""
    table = shard_relation(database, paths)
    return exact_sheet("Parquet", table, leaves(table))


def exact_sheet(format: str, table: DuckDBPyRelation, expressions: dict[str, str]) -> Sheet:
    """`typed_sheet`, but ids of the type DECIMAL keep all of their digits."""
    sheet = typed_sheet(format, table, expressions)
    spelled = typed_sheet(
        format, table, {name: f"{sql}::VARCHAR" for name, sql in expressions.items()}
    )

    def read(name: str, verbatim: bool) -> Column:
        if not (verbatim and table.project(expressions[name]).types[0].id == "decimal"):
            return sheet.read(name, verbatim)
        return spelled.read(name, verbatim)

    return replace(sheet, read=read)


def _list(texts: Sequence[str]) -> str:
    """An SQL list of string literals."""
    return "[" + ", ".join("'" + text.replace("'", "''") + "'" for text in texts) + "]"
