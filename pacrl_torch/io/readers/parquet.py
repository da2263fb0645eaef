"""Parquet files, and folders of them."""

from collections.abc import Sequence
from pathlib import Path

from duckdb import DuckDBPyConnection, DuckDBPyRelation

from .base import Sheet
from .tables import leaves, literal_path, typed_sheet


def parquet_relation(database: DuckDBPyConnection, paths: Sequence[Path]) -> DuckDBPyRelation:
    """The rows of the shards, one after another, with columns matched by name."""
    return database.read_parquet(
        [literal_path(path) for path in paths], union_by_name=True, hive_partitioning=False
    )


def read_parquet(database: DuckDBPyConnection, paths: Sequence[Path]) -> Sheet:
    """Open Parquet shards as one table."""
    table = parquet_relation(database, paths)
    return typed_sheet("Parquet", table, leaves(table))
