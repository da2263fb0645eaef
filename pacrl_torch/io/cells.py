"""From the cells of a column to numbers, flags, times and ids. Doubtful cells are refused."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import NoReturn

import numpy as np
import pyarrow.compute as pc
import torch

from ..data.hashing import hash_ids
from ..data.ids import id_numbers
from . import spelling
from .conversion import Column, as_column, is_text, plain_numbers, simplified, whole_numbers
from .readers.base import Array, Sheet

FILL = "Fill it in, or remove that row and the rest of its episode."
SEARCHED = 4096  # cells that are searched for a decimal mark at a time


class Cells:
    """Interprets the columns of one sheet.

    Args:
        sheet: the opened file.
        names: the columns that will be asked for.
        verbatim: those among them that must not be taken for numbers on the way.
        decimal: the decimal mark, or None to tell it from the numbers themselves.

    Attributes:
        rows: (count,) the number that each row has in messages.
    """

    def __init__(
        self, sheet: Sheet, names: Sequence[str], verbatim: Collection[str], decimal: str | None
    ) -> None:
        self.sheet, self._decimal = sheet, decimal
        arrays, exact = self._read(names), set(verbatim)
        self._texts = [a for name, a in arrays.items() if name not in exact and is_text(a)]
        self.columns = {name: self._column(name, a, name in exact) for name, a in arrays.items()}
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The arrays have unequal lengths, {lengths}: give one entry a row.")
        self.count = self.total = lengths[names[0]]
        if self.count == 0:
            raise ValueError("The file is empty but for its header: it needs at least one row.")
        self._parsed: dict[str, Column] = {}
        self._ids: dict[str, np.ndarray] = {}
        self._kept: np.ndarray | slice = slice(None)
        self.rows = np.arange(1, self.count + 1) if sheet.rows is None else sheet.rows

    def keep(self, rows: np.ndarray) -> None:
        """Go on with only these rows, which keep their numbers."""
        self.columns = {name: Column(v[rows], b[rows]) for name, (v, b) in self.columns.items()}
        self.rows, self._kept = self.rows[rows], np.arange(self.total)[self._kept][rows]
        self.count, self._parsed, self._ids = len(self.rows), {}, {}

    def fetch(self, names: Sequence[str], *, verbatim: bool = False) -> None:
        """Read further columns."""
        for name, array in self._read([name for name in names if name not in self.columns]).items():
            if len(array) != self.total:
                raise ValueError(f"{name!r} has {len(array):,} entries: give one a row.")
            values, blank = self._column(name, array, verbatim)
            self.columns[name] = Column(values[self._kept], blank[self._kept])

    def refuse(
        self, name: str, where: np.ndarray, problem: str, error: type[ValueError] = ValueError
    ) -> NoReturn:
        """Raise for the first of the rows of column `name` that a mask or indices pick."""
        index = np.arange(self.count)[where].min()
        values, blank = self.columns[name]
        cell = "nothing" if blank[index] else repr(values[[index]].tolist()[0])
        raise error(f"Row {self.rows[index]} of {name!r} holds {cell[:80]}: {problem}")

    def refuse_any(self, name: str, where: np.ndarray, problem: str) -> None:
        """`refuse`, if a mask or indices pick any row."""
        if where.any() if where.dtype == bool else len(where):
            self.refuse(name, where, problem)

    def parsed(self, name: str) -> Column:
        """Numbers, one or an array for each row. Blank cells hold 0."""
        if self.columns[name].is_text and name not in self._parsed:
            self._parsed[name] = self._parse(name)
        return self._parsed.get(name, self.columns[name])

    def numbers(self, name: str, *, nan_is_blank: bool = False) -> Column:
        """`parsed`, and finite."""
        values, blank = self.parsed(name)
        if not np.isfinite(values).all():
            if nan_is_blank:
                blank = blank | np.isnan(values).reshape(self.count, -1).any(1)
                values = np.where(np.isnan(values), 0, values)
            bad = ~np.isfinite(values).reshape(self.count, -1).all(1)
            self.refuse_any(name, bad, f"it must be a finite number. {FILL}")
        return Column(values, blank)

    def scalars(self, name: str, *, nan_is_blank: bool = False) -> Column:
        """One finite number for each row."""
        values, blank = self.numbers(name, nan_is_blank=nan_is_blank)
        if values.size != self.count:
            raise ValueError(
                f"{name!r} has the shape {values.shape}: it must hold one number for each row, "
                "and each row one step."
            )
        return Column(values.reshape(-1), blank)

    def flags(self, name: str) -> Column:
        """One truth value for each row."""
        values, blank = self.scalars(name)
        flags = values != 0
        self.refuse_any(name, flags != values, "a flag must be 0, 1, true or false.")
        return Column(flags, blank)

    def clocks(self, name: str, time_format: str | None) -> list[np.ndarray]:
        """The filled cells as numbers: one array for each way in which their dates can be read."""
        values, blank = column = self.columns[name]
        if time_format or (column.is_text and spelling.DATE.fullmatch(values[blank.argmin()])):
            return spelling.seconds(values[~blank], time_format)
        numbers = self.scalars(name).values[~blank]
        return [numbers.astype(np.int64) if numbers.dtype.kind in "bu" else numbers]

    def order(self, name: str, time_format: str | None = None) -> np.ndarray:
        """Each row's place in time."""
        blank = self.columns[name].blank
        self.refuse_any(name, blank, "every row needs its place in time. Fill it in.")
        found = self.clocks(name, time_format)
        if not found:
            self.refuse(name, ~blank, f"no one date format fits the column. {spelling.DATE_ADVICE}")
        if len(found) > 1 and len({c.argsort(kind="stable").tobytes() for c in found}) > 1:
            problem = f"the date format may put the day or the month first. {spelling.DATE_ADVICE}"
            self.refuse(name, ~blank, problem)
        return found[0]

    def ids(self, names: Sequence[str]) -> np.ndarray:
        """One int64 for each row, which depends on that row's cells alone; 0 without columns."""
        if not names:
            return np.zeros(self.count, dtype=np.int64)
        return reduce(hash_ids, (torch.tensor(self._id_column(name)) for name in names)).numpy()

    def _read(self, names: Sequence[str]) -> dict[str, Array]:
        arrays = self.sheet.read(list(dict.fromkeys(names)))
        return {name: simplified(name, array) for name, array in arrays.items()}

    def _column(self, name: str, array: Array, verbatim: bool) -> Column:
        """Text becomes numbers at once if it plainly is. `parsed` reads any other cell by cell."""
        if is_text(array) and verbatim:
            array = whole_numbers(array)
        elif is_text(array):
            usual = self.sheet.separator in (",", None)
            array = plain_numbers(array, self._decimal or ("." if usual else self._file_mark))
        return as_column(name, array)

    def _id_column(self, name: str) -> np.ndarray:
        if name not in self._ids:
            values, blank = column = self.columns[name]
            if not column.is_text:
                values = self.scalars(name).values
            elif spelled := [cell for cell in set(values) if cell.lower() in spelling.MISSING]:
                blank = blank | np.isin(values, spelled)
            problem = "every row needs its id. Fill it in, or map the field to None in `columns`."
            self.refuse_any(name, blank, problem)
            self._ids[name] = id_numbers(values, repr(name))
        return self._ids[name]

    def _parse(self, name: str) -> Column:
        values, blank = self.columns[name]
        mark, filled = self._decimal_mark(name), values[~blank].tolist()
        parsed: dict[str, float | list[float]] = dict.fromkeys(filled, 0.0)
        for cell in parsed:
            try:
                listed = cell[-1] in ")]" and spelling.VECTOR.fullmatch(cell)
                parsed[cell] = spelling.vector(cell) if listed else spelling.number(cell, mark)
            except ValueError:
                problem = (
                    f"it is not a plain number with {mark!r} as its decimal mark. Correct it or, "
                    f"if it names a state or an action, pass text=[{name!r}]."
                )
                self.refuse(name, values == cell, problem)
        shapes = [(len(value),) if isinstance(value, list) else () for value in parsed.values()]
        if len(set(shapes)) > 1:
            odd = next(c for c, shape in zip(parsed, shapes, strict=True) if shape != shapes[0])
            self.refuse(name, values == odd, "give every row the same number of coordinates.")
        numbers = np.zeros((self.count, *(shapes[0] if shapes else ())))
        numbers[~blank] = list(map(parsed.get, filled))
        return Column(numbers, blank)

    def _decimal_mark(self, name: str) -> str:
        """The mark that this column's numbers prove, else the one that the other columns do."""
        values = self.columns[name].values
        if self._decimal or not (marked := next(filter(spelling.is_marked, values), "")):
            return self._decimal or "."
        mark = _proved_mark(values) or self._file_mark
        if not mark and ("," in marked or self.sheet.separator == ";"):
            problem = "its mark may be decimal or group thousands. Pass decimal=',' or decimal='.'."
            self.refuse(name, values == marked, problem)
        return mark or "."

    @cached_property
    def _file_mark(self) -> str:
        return _proved_mark(cell for text in self._texts for cell in _with_marks(text))


def _proved_mark(cells: Iterable[str]) -> str:
    return next(filter(None, map(spelling.proved_mark, cells)), "")


def _with_marks(text: Array) -> Iterator[str]:
    for start in range(0, len(text), SEARCHED):
        part = text[start : start + SEARCHED]
        yield from (
            c.strip() for c in part.filter(pc.match_substring_regex(part, "[.,]")).to_pylist()
        )
