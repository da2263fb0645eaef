"""What every reader gives: named arrays, NumPy's or Arrow's, with one entry for each row."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

Array = Any  # NumPy's, perhaps masked, or Arrow's


@dataclass(frozen=True)
class Sheet:
    """An opened file.

    Attributes:
        format: its name in the report.
        names: the columns.
        read: gives the named columns, all in one pass over the file.
        notes: what the reader skipped or assumed.
        separator: between the cells of a text file; None where numbers have types.
        rows: the number that each row has in messages, if not 1, 2, 3...
    """

    format: str
    names: list[str]
    read: Callable[[Sequence[str]], dict[str, Array]]
    notes: Sequence[str] = ()
    separator: str | None = None
    rows: np.ndarray | None = None


def sheet_of(
    format: str, names: Iterable[str], fetch: Callable[[str], Array], **details: Any
) -> Sheet:
    """A sheet whose columns are fetched one by one, and only when a field needs them."""
    return Sheet(format, list(names), lambda names: {n: fetch(n) for n in names}, **details)


@contextmanager
def intact(kind: str) -> Iterator[None]:
    """Around a library's reading of a file, which fails in many ways when the file is damaged."""
    try:
        yield
    except MemoryError as error:
        raise ValueError(f"This {kind} is damaged, or too large for memory ({error}).") from None
    except Exception as error:
        if isinstance(error, ValueError | PermissionError) and type(error) is not pa.ArrowInvalid:
            raise
        cause = " ".join(str(error).split())
        raise ValueError(f"This is not a complete {kind} ({cause}): copy it again.") from error
