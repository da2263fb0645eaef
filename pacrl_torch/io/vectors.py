"""Observations and actions, from their columns of numbers and names."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ..data.vocabulary import Vocabulary, codes_of
from .cells import FILL
from .columns import natural
from .conversion import Column
from .raw import RawLog
from .spelling import MISSING, are_names


def read_vectors(log: RawLog, *fields: str) -> tuple[list[Column], Vocabulary | None]:
    """Join the columns of each field that is present. A single column keeps its shape.

    The fields get one shape, one type and one coding of names, as states and next states need.
    """
    sides = [log.fields[field] for field in fields if log.has(field)]
    paired = len(sides[0]) == len(sides[-1])
    coded: dict[str, Column] = {}
    known = {}
    for names in zip(*(sides if paired else sides[:1]), strict=True):
        if listed := _names_in(log, names):
            coded |= {name: _codes(log, name, listed) for name in names}
            known[names[0]] = listed
    joined = [_join(log, side, coded) for side in sides]
    if joined[-1].blank.all():
        joined[-1] = Column(np.zeros_like(joined[0].values), joined[-1].blank)
    if joined[0].values.shape != joined[-1].values.shape:
        raise ValueError(
            f"Observations have the shape {joined[0].values.shape} and next observations "
            f"{joined[-1].values.shape}: give both the same coordinates."
        )
    dtype = np.result_type(*(side.values for side in joined))
    if (dtype.kind in "bu" and dtype != np.uint8) or (
        log.sheet.separator and all(_whole(side.values) for side in joined)
    ):
        dtype = np.dtype(np.int64)
    joined = [Column(values.astype(dtype, copy=False), blank) for values, blank in joined]
    if not known:
        return joined, None
    sizes = {name: 1 if name in known else log.parsed(name).values[0].size for name in sides[0]}
    return joined, Vocabulary(tuple(known.get(name) for name in sizes for _ in range(sizes[name])))


def require_filled(log: RawLog, field: str, joined: Column, rows: np.ndarray) -> None:
    """Refuse a blank coordinate of a field in any of these rows."""
    if joined.blank[rows].any():
        for name in log.names(field):
            missing = rows[log.columns[name].blank[rows]]
            log.refuse_any(name, missing, f"a value is missing (NaN). {FILL}")


def _names_in(log: RawLog, columns: Sequence[str]) -> tuple[str, ...] | None:
    """The names in the columns of one coordinate, in the order of their codes; None for numbers."""
    first = columns[0]
    if log.text.get(first) or not (first in log.text or log.columns[first].is_text):
        return log.text.get(first)
    cells = [set(_filled(log.columns[name])) for name in columns]
    if first not in log.text and not are_names(first, cells[0], log.count):
        return None
    for name, distinct in zip(columns, cells, strict=True):
        if missing := [cell for cell in distinct if cell.lower() in MISSING]:
            problem = f"fill it in or, if it is a name, list all: text={{{name!r}: [...]}}."
            log.refuse(name, np.isin(log.columns[name].values.astype(str), missing), problem)
    return tuple(sorted(set().union(*cells), key=natural))


def _filled(column: Column) -> np.ndarray:
    cells = column.values[~column.blank]
    return cells if column.is_text else cells.astype(str).astype(object)


def _codes(log: RawLog, name: str, known: tuple[str, ...]) -> Column:
    codes, blank = np.zeros(log.count, dtype=np.int64), log.columns[name].blank
    try:
        codes[~blank] = codes_of(_filled(log.columns[name]), known)
    except ValueError as error:
        raise ValueError(f"Column {name!r}: {error} Add it to `text`.") from None
    return Column(codes, blank)


def _join(log: RawLog, names: list[str], coded: dict[str, Column]) -> Column:
    parts, blanks = zip(*(coded.get(name) or log.parsed(name) for name in names), strict=True)
    flat = [part.reshape(log.count, -1) if part.ndim > 2 else part for part in parts]
    values = parts[0] if len(parts) == 1 else np.column_stack(flat)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        for name in (name for name in names if name not in coded):
            log.numbers(name)  # which names the cell
    return Column(values, np.any(blanks, axis=0))


def _whole(values: np.ndarray) -> bool:
    fractions = (part != part.round() for part in (values[:100], values))
    return not any(map(np.any, fractions)) and bool(np.abs(values).max() < 2**53)


@lru_cache(maxsize=2)  # every batch of a stream has the same names
def lookalikes(vocabulary: Vocabulary | None) -> list[str]:
    """Names that may be one name typed in two ways."""
    for names in filter(None, vocabulary.names if vocabulary else ()):
        seen: dict[str, str] = {}
        for name in names:
            plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
            if len(plain) > 1 and seen.setdefault(plain, name) != name:
                return [f"{seen[plain]!r} and {name!r} count as two names: if one, spell it so."]
    return []


def coding_notes(kind: str, vocabulary: Vocabulary | None) -> list[str]:
    """The report's notes on how names were coded."""
    return [
        f"{kind} are text, coded from 0 in this order: {', '.join(map(repr, names[:6]))}"
        + (f", … ({len(names):,} names)." if len(names) > 6 else ".")
        for names in filter(None, vocabulary.names if vocabulary else ())
    ]
