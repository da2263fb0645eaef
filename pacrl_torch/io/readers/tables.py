"""Arrow's arrays, and tables in memory: pandas and polars frames, and dictionaries of arrays."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from .base import Array, Sheet, sheet_of


def flatten(columns: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    """Arrow's columns by name. The field `x` of a record `obs` becomes the column `obs.x`."""
    flat: dict[str, Array] = {}
    for name, array in columns:
        if isinstance(array.type, pa.StructType):
            names = (f"{name}.{field.name}" for field in array.type)
            flat |= flatten(zip(names, array.flatten(), strict=True))
        elif name in flat:
            raise ValueError(f"Two columns are called {name!r}: rename or remove one.")
        else:
            flat[name] = array
    return flat


def table_columns(table: pa.Table | pa.RecordBatch) -> dict[str, Array]:
    """The table's columns, flattened."""
    return flatten(zip(table.schema.names, table.columns, strict=True))


def object_columns(name: str, cells: Any) -> dict[str, Array]:
    """Python's objects as flattened columns. Cells that have no common type become text."""
    with suppress(pa.ArrowException, OverflowError, TypeError):
        return flatten([(name, pa.array(cells, from_pandas=True))])
    if any(isinstance(cell, np.ndarray | Tensor) for cell in cells):
        plain = [cell.tolist() if isinstance(cell, np.ndarray | Tensor) else cell for cell in cells]
        return object_columns(name, plain)
    if all(isinstance(cell, dict | None) for cell in cells):
        return record_columns([cell or {} for cell in cells], f"{name}.")
    return {name: pa.array([None if cell is None else str(cell) for cell in cells])}


def record_columns(records: list[dict[str, Any]], prefix: str = "") -> dict[str, Array]:
    """A column for each key that any of the records has."""
    columns: dict[str, Array] = {}
    for key in dict.fromkeys(key for record in records for key in record):
        columns |= object_columns(f"{prefix}{key}", [record.get(key) for record in records])
    return columns


def frame_library(source: object) -> str | None:
    """Which library's frame this is, told without importing any."""
    for kind in type(source).__mro__:
        library = kind.__module__.partition(".")[0]
        if library in ("pandas", "polars") and kind.__name__ in ("DataFrame", "LazyFrame"):
            return library
    return None


def frame_sheet(frame: Any) -> Sheet:
    """A sheet over a frame. The named levels of a pandas index are columns too."""
    if frame_library(frame) == "polars":
        columns = table_columns(frame.lazy().collect().to_arrow())
        return sheet_of("polars", columns, columns.__getitem__)
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    series = (frame.reset_index(levels) if levels else frame).items()
    columns = flatten(
        column for name, cells in series for column in object_columns(str(name), cells).items()
    )
    return sheet_of("pandas", columns, columns.__getitem__)


def dictionary_sheet(arrays: Mapping[str, Any]) -> Sheet:
    """A sheet over arrays, tensors or lists."""

    def fetch(name: str) -> np.ndarray:
        given = arrays[name]
        return np.ma.asanyarray(given.numpy(force=True) if isinstance(given, Tensor) else given)

    return sheet_of("arrays", arrays, fetch)
