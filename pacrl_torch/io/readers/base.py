"""What every reader gives: named columns of equal length."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import numpy as np


class Column(NamedTuple):
    """`values`, (n, ...) numbers or (n,) text, and which of the n cells are `blank`."""

    values: np.ndarray
    blank: np.ndarray

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "O"


@dataclass(frozen=True)
class Sheet:
    """An opened file.

    Attributes:
        format: its name in the report.
        names: the columns.
        read: (name, verbatim) -> column. Without `verbatim`, text may come back as numbers.
        rows: the number that each row has in messages, if not 1, 2, 3...
        notes: what the reader skipped or assumed.
        separator: between the cells of a text file; None where numbers have types.
    """

    format: str
    names: list[str]
    read: Callable[[str, bool], Column]
    rows: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    separator: str | None = None


def array_column(name: str, values: np.ndarray) -> Column:
    """A column from an array of numbers or text."""
    if values.ndim == 0:
        raise ValueError(f"{name!r} is a single value: it needs one entry for each row.")
    if values.dtype.kind in "OSU" and values.ndim == 1:
        cells = [cell.decode() if isinstance(cell, bytes) else str(cell) for cell in values]
        text = np.array([cell.strip() for cell in cells], dtype=object)
        return Column(text, text == "")
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} has the type {values.dtype}: store numbers, or one name a row.")
    dtype = np.float64 if values.itemsize > 8 else values.dtype.newbyteorder("=")  # as torch has
    native = values.astype(dtype, copy=False)
    return Column(native, np.zeros(len(values), dtype=bool))


def array_sheet(format: str, arrays: Mapping[str, np.ndarray], *notes: str) -> Sheet:
    """A sheet over arrays, which are fetched only when a field needs them."""
    return Sheet(
        format, list(arrays), lambda name, _: array_column(name, arrays[name]), notes=list(notes)
    )


@contextmanager
def intact(kind: str) -> Iterator[None]:
    """Around a library's reading of a file, which fails in many ways when the file is damaged."""
    try:
        yield
    except (ValueError, PermissionError):
        raise
    except MemoryError as error:
        raise ValueError(f"This {kind} is damaged, or too large for memory ({error}).") from None
    except Exception as error:
        raise ValueError(f"This is not a complete {kind} ({error}): copy it again.") from error


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ValueError(f"This format needs the {extra} extra: pip install {package}") from error
