"""From a user's ids to int64 values that mean the same in every batch, file and process."""

import re
from hashlib import blake2b
from numbers import Number
from typing import Any

import numpy as np

WHOLE = re.compile(r"(-?(?:0|[1-9]\d{0,17}))(?:[.,]0{1,2})?")


def id_numbers(values: np.ndarray, name: str) -> np.ndarray:
    """(n,) whole numbers as they are, and a 64-bit code of any other id, from that id alone."""
    kind = values.dtype.kind
    if kind in "biu":
        return values.astype(np.int64, copy=False)
    if kind == "f":
        _refuse_missing(~np.isfinite(values), name)
        if np.abs(values).max(initial=0) > 2.0 ** (np.finfo(values.dtype).nmant + 1):
            raise ValueError(
                f"{name} holds {values.dtype} ids too large to be exact, so that different ones "
                "may have become equal. Store them as integers or text."
            )
        bits = values.astype(np.float64).view(np.int64)
        return np.where(values == values.round(), values.astype(np.int64), bits)
    cells = values.tolist()
    numbers = {cell: _number(cell) for cell in set(cells)}
    if None in numbers.values():
        _refuse_missing(np.array([numbers[cell] is None for cell in cells]), name)
    return np.fromiter(map(numbers.get, cells), np.int64, len(cells))


def _number(cell: Any) -> int | None:
    """None for a missing value, which is None, NaN, or pandas' NA or NaT."""
    text = cell.decode("latin-1") if isinstance(cell, bytes) else str(cell)
    missing = ("nan", "NaN", "inf") if isinstance(cell, Number) else ("None", "<NA>", "NaT")
    if text in missing and not isinstance(cell, str | bytes):
        return None
    if whole := WHOLE.fullmatch(text):
        return int(whole[1])
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def _refuse_missing(missing: np.ndarray, name: str) -> None:
    if missing.any():
        raise ValueError(f"{name} is missing in row {missing.argmax()}. Give every row an id.")
