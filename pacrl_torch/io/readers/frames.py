"""Tables in memory: pandas and polars frames, and dictionaries of arrays."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from .base import Column, Sheet, array_column
from .parquet import exact_sheet, read_parquet
from .tables import connect, leaves


def frame_library(source: object) -> str | None:
    """Which library's frame this is, told without importing any."""
    for kind in type(source).__mro__:
        library = kind.__module__.partition(".")[0]
        if library in ("pandas", "polars") and kind.__name__ in ("DataFrame", "LazyFrame"):
            return library
    return None


@contextmanager
def open_frame(frame: Any) -> Iterator[Sheet]:
    """Open a frame. The named levels of a pandas index are columns too."""
    with connect() as database, tempfile.TemporaryDirectory() as folder:
        if frame_library(frame) == "polars":  # by a file, since any other way needs pyarrow
            frame.lazy().sink_parquet(path := Path(folder) / "frame.parquet")
            yield replace(read_parquet(database, [path]), format="polars")
            return
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        frame = (frame.reset_index(levels) if levels else frame).rename(columns=str)
        if frame.columns.has_duplicates:
            name = frame.columns[frame.columns.duplicated()][0]
            raise ValueError(f"Two columns are called {name!r}: rename or remove one.")
        database.execute(f"SET pandas_analyze_sample = {len(frame) + 1}")  # no type is guessed
        table = database.from_df(frame)
        yield exact_sheet("pandas", table, leaves(table))


def dictionary_sheet(arrays: Mapping[str, Any]) -> Sheet:
    """A sheet over arrays, tensors or lists. Masked entries are blank."""

    def read(name: str, verbatim: bool) -> Column:
        given = arrays[name]
        given = np.ma.asanyarray(given.numpy(force=True) if isinstance(given, Tensor) else given)
        values, blank = array_column(name, given.data)
        return Column(values, blank | np.ma.getmaskarray(given).any(tuple(range(1, given.ndim))))

    return Sheet("arrays", list(arrays), read)
