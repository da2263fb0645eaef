"""Observations and actions, from their columns of numbers and names."""

import unicodedata
from typing import NamedTuple

import numpy as np

from ..data.vocabulary import Vocabulary
from .cells import Cells
from .readers.base import Column, Sheet


class Vectors(NamedTuple):
    """A field of one or more coordinates; for observations, also their successors."""

    current: Column
    following: Column | None
    vocabulary: Vocabulary | None


def read_vectors(
    cells: Cells,
    names: list[str],
    successors: list[str] | None,
    text: dict[str, tuple[str, ...] | None],
    sheet: Sheet,
) -> Vectors:
    """Join the columns of a field. A single column keeps its shape."""
    if successors is not None and len(successors) != len(names):
        coordinates = [cells.coordinate([name], text) for name in names]
        sides = [[columns[0] for columns, _ in coordinates], list(map(cells.numbers, successors))]
    else:
        pairs = zip(*([names, successors] if successors else [names]), strict=True)
        coordinates = [cells.coordinate(pair, text) for pair in pairs]
        sides = [list(side) for side in zip(*(columns for columns, _ in coordinates), strict=True)]
    joined = [_join(side) for side in sides]
    if joined[-1].blank.all():
        joined[-1] = Column(np.zeros_like(joined[0].values), joined[-1].blank)
    if joined[0].values.shape != joined[-1].values.shape:
        raise ValueError(
            f"Observations have the shape {joined[0].values.shape} and next observations "
            f"{joined[-1].values.shape}: give both the same coordinates."
        )
    dtype = np.result_type(*(side.values for side in joined))
    if (dtype.kind in "bu" and dtype != np.uint8) or (
        sheet.separator and all(_whole(side.values) for side in joined)
    ):
        dtype = np.dtype(np.int64)
    current, *following = (
        Column(values.astype(dtype, copy=False), blank) for values, blank in joined
    )
    listed = tuple(
        known for columns, known in coordinates for _ in range(columns[0].values[0].size)
    )
    vocabulary = Vocabulary(listed) if any(listed) else None
    return Vectors(current, following[0] if following else None, vocabulary)


def _join(columns: list[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    values = np.concatenate([values.reshape(len(values), -1) for values, _ in columns], axis=1)
    return Column(values, np.logical_or.reduce([blank for _, blank in columns]))


def _whole(values: np.ndarray) -> bool:
    return bool(np.array_equal(values, values.round()) and np.abs(values).max() < 2**53)


def lookalikes(vocabulary: Vocabulary | None) -> list[str]:
    """Names that may be one name typed in two ways."""
    for names in filter(None, vocabulary.names if vocabulary else ()):
        seen: dict[str, str] = {}
        for name in names:
            plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
            if len(plain) > 1 and seen.setdefault(plain, name) != name:
                return [f"{seen[plain]!r} and {name!r} count as two names: if one, spell it so."]
    return []


def named(kind: str, vocabulary: Vocabulary | None) -> list[str]:
    """The report's notes on how names were coded."""
    if vocabulary is None:
        return []
    return [
        f"{kind} are text, coded from 0 in this order: {', '.join(map(repr, names[:6]))}"
        + (f", … ({len(names):,} names)." if len(names) > 6 else ".")
        for names in vocabulary.names
        if names
    ]
