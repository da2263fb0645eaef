"""From the cells of a column to numbers, flags, ids and codes. Doubtful cells are refused."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

import numpy as np
import torch

from ..data.hashing import hash_ids
from ..data.ids import id_numbers
from ..data.vocabulary import codes_of
from . import times
from .columns import natural
from .readers.base import Column, Sheet

TRUTH = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(
    ("false", "f", "no", "n"), 0.0
)
MISSING = {"na", "n/a", "#n/a", "<na>", "null", "nan", "?", "-"}
NUMBER = re.compile(
    r"[-+]?(\d[\d.,' \u00a0\u202f]*|[.,]\d+)([eE][-+]?\d+)?|[-+]?(inf|infinity|nan)"
)
VECTOR = re.compile(r"(\[|(array|tensor|np\.\w+)\().*\d.*|\(.*\d.*,.*", re.DOTALL)
# Numbers in dress, such as 12%, $3 or 1.5 kg, and a spreadsheet's #DIV/0!, are not names.
NOT_A_NAME = re.compile(r"[\W\d]*\d[\W\d]*|\W*\d+[.,]\d+\W*\w*|#.*[!?]")
PACKED = re.compile(r"[A-Za-z0-9+/]{22,}={0,2}")
FILL = "Fill it in, or remove that row and the rest of its episode."
MARKS = {".": ",", ",": "."}


class Cells:
    """Interprets the columns of one sheet.

    Args:
        sheet: the opened file.
        names: the columns that will be asked for.
        verbatim: those among them that must not be taken for numbers on the way.
        decimal: the decimal mark, or None to tell it from the numbers themselves.
    """

    def __init__(
        self, sheet: Sheet, names: Sequence[str], verbatim: Sequence[str], decimal: str | None
    ) -> None:
        self.columns = {
            name: sheet.read(name, name in verbatim or decimal == ",") for name in names
        }
        lengths = {name: len(column.values) for name, column in self.columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The arrays have unequal lengths, {lengths}: give one entry a row.")
        self.count = lengths[names[0]]
        if self.count == 0:
            raise ValueError("The file is empty but for its header: it needs at least one row.")
        self.rows = np.arange(1, self.count + 1) if sheet.rows is None else sheet.rows
        self._separator, self._decimal, self._verbatim = sheet.separator, decimal, verbatim

    def refuse(
        self, name: str, where: np.ndarray, problem: str, error: type[ValueError] = ValueError
    ) -> NoReturn:
        """Raise for the first row of column `name` at which `where` holds."""
        index = int(np.argmax(where))
        column = self.columns[name]
        cell = "nothing" if column.blank[index] else repr(column.values[[index]].tolist()[0])
        raise error(f"Row {self.rows[index]} of {name!r} holds {cell[:80]}: {problem}")

    def numbers(self, name: str, *, nan_is_blank: bool = False) -> Column:
        """Finite numbers, one or an array for each row. Blank cells hold 0."""
        values, blank = column = self.columns[name]
        values = self._parse(name) if column.is_text else values
        if nan_is_blank and (nan := np.isnan(values)).any():
            values, blank = np.where(nan, 0, values), blank | nan.reshape(self.count, -1).any(1)
        if values.dtype.kind == "f":
            bad = ~np.isfinite(values).reshape(self.count, -1).all(axis=1)
            if bad.any():
                self.refuse(name, bad, f"it must be a finite number. {FILL}")
        return Column(values, blank)

    def rewards(self, name: str) -> Column:
        """`scalars`, of which NaN and its spellings are blank."""
        return self.scalars(name, nan_is_blank=True)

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
        if (bad := (values != 0) & (values != 1)).any():
            self.refuse(name, bad, "a flag must be 0, 1, true or false.")
        return Column(values != 0, blank)

    def clocks(self, name: str, time_format: str | None) -> list[np.ndarray]:
        """The filled cells as numbers: one array for each way in which their dates can be read."""
        values, blank = self.columns[name]
        filled = values[~blank]
        dated = self.columns[name].is_text and any(map(times.DATE.fullmatch, filled[:1]))
        if not (dated or time_format):
            numbers = self.scalars(name).values[~blank]
            return [numbers.astype(np.int64) if numbers.dtype.kind in "bu" else numbers]
        return times.readings(filled, time_format)

    def order(self, name: str, time_format: str | None = None) -> np.ndarray:
        """Each row's place in time."""
        blank = self.columns[name].blank
        if blank.any():
            self.refuse(name, blank, "every row needs its place in time. Fill it in.")
        found = self.clocks(name, time_format)
        if not found:
            self.refuse(name, ~blank, f"no one date format fits the column. {times.ADVICE}")
        if len(found) > 1 and len({c.argsort(kind="stable").tobytes() for c in found}) > 1:
            problem = f"the date format may put the day or the month first. {times.ADVICE}"
            self.refuse(name, ~blank, problem)
        return found[0]

    def ids(self, names: Sequence[str]) -> np.ndarray:
        """One int64 for each row, which depends on that row's cells alone."""
        ids, *others = (torch.tensor(self._id_column(name)) for name in names)
        for other in others:
            ids = hash_ids(ids, other)
        return ids.numpy()

    def coordinate(
        self, names: Sequence[str], text: Mapping[str, Sequence[str] | None]
    ) -> tuple[list[Column], tuple[str, ...] | None]:
        """A coordinate of the observation and of its successor: numbers, or codes and names."""
        columns = [self.columns[name] for name in names]
        if names[0] not in text and not (columns[0].is_text and are_names(set(columns[0].values))):
            return [self.numbers(name) for name in names], None
        cells = [
            values[~blank]
            if values.dtype.kind == "O"
            else values[~blank].astype(str).astype(object)
            for values, blank in columns
        ]
        given = text.get(names[0])
        known = tuple(sorted(set().union(*cells), key=natural) if given is None else given)
        if names[0] not in text:
            check_names(names[0], known, self.count)
        coded = []
        for name, column, filled in zip(names, columns, cells, strict=True):
            for cell in set(filled) if given is None else ():
                if cell.lower() in MISSING:
                    problem = f"fill it in or, if it is a name, list all: text={{{name!r}: [...]}}."
                    self.refuse(name, column.values == cell, problem)
            codes = np.zeros(self.count, dtype=np.int64)
            try:
                codes[~column.blank] = codes_of(filled, known)
            except ValueError as error:
                raise ValueError(f"Column {name!r}: {error} Add it to `text`.") from None
            coded.append(Column(codes, column.blank))
        return coded, known

    def _id_column(self, name: str) -> np.ndarray:
        values, blank = self.columns[name]
        if values.dtype.kind != "O":
            values = self.scalars(name).values
        elif spelled := [cell for cell in set(values) if cell.lower() in MISSING]:
            blank = blank | np.isin(values, spelled)
        if blank.any():
            problem = "every row needs its id. Fill it in, or map the field to None in `columns`."
            self.refuse(name, blank, problem)
        return id_numbers(values, repr(name))

    def _parse(self, name: str) -> np.ndarray:
        values, blank = self.columns[name]
        mark = self._decimal_mark(name)
        parsed: dict[str, float | list[float]] = {}
        for cell in dict.fromkeys(values[~blank]):
            try:
                parsed[cell] = _vector(cell) if VECTOR.fullmatch(cell) else _number(cell, mark)
            except ValueError:
                self.refuse(
                    name,
                    values == cell,
                    f"it is not a plain number with {mark!r} as its decimal mark. Correct it or, "
                    f"if it names a state or an action, pass text=[{name!r}].",
                )
        shape = np.shape(next(iter(parsed.values()), 0.0))
        for cell, value in parsed.items() if shape or "[" in "".join(parsed) else ():
            if np.shape(value) != shape:
                self.refuse(name, values == cell, "give every row the same number of coordinates.")
        numbers = np.zeros((self.count, *shape))
        numbers[~blank] = [parsed[cell] for cell in values[~blank]]
        return numbers

    def _decimal_mark(self, name: str) -> str:
        """The mark that this column's numbers prove, else the one that the other columns do."""
        if self._decimal:
            return self._decimal
        values = self.columns[name].values
        marked = next((cell for cell in values if _marked(cell) and NUMBER.fullmatch(cell)), None)
        if marked is None:
            return "."
        for names in ([name], [other for other in self.columns if other not in self._verbatim]):
            for column in (self.columns[other] for other in names):
                if column.is_text and (mark := next(filter(None, map(_proof, column.values)), "")):
                    return mark
                if self._separator and not column.is_text and (column.values % 1 != 0).any():
                    return "."
        if "," in marked or self._separator == ";":
            problem = "its mark may be decimal or group thousands. Pass decimal=',' or decimal='.'."
            self.refuse(name, values == marked, problem)
        return "."


def are_names(cells: set[str]) -> bool:
    """Whether the distinct cells of a column are names. One number among them is a fault."""
    if all(cell.lower() in ("true", "false", "") for cell in cells):
        return False
    patterns = (NUMBER, VECTOR, NOT_A_NAME)
    return not any(pattern.fullmatch(cell) for cell in cells for pattern in patterns)


def check_names(column: str, names: Collection[str], rows: int) -> None:
    """Text that is new in almost every row is data in some packing, and names nothing."""
    packed = len(names) > rows / 2 and all(map(PACKED.fullmatch, names))
    if packed or len(names) > 0.9 * rows > 90:
        raise ValueError(
            f"{column!r} has {len(names):,} different texts in {rows:,} rows, so they look like "
            "packed or compressed data, not names. Store numbers (in RLlib, with "
            f"output_compress_columns=[]) or, if they are names, pass text=[{column!r}]."
        )


def among(where: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """`where`, cleared outside `rows`."""
    chosen = np.zeros_like(where)
    chosen[rows] = where[rows]
    return chosen


def _marked(cell: str) -> bool:
    return "." in cell or "," in cell


def _grouped(digits: str, mark: str) -> bool:
    return bool(re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{mark}' \u00a0\u202f]\d{{3}})+", digits))


def _proof(cell: str) -> str:
    """The decimal mark, if this cell can be read in one way only."""
    if not _marked(cell) or not NUMBER.fullmatch(cell):
        return ""
    last = max(MARKS, key=cell.rfind)
    if cell.count(last) > 1:
        return MARKS[last]
    return "" if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell) else last


def _number(cell: str, mark: str) -> float:
    cell = cell.replace("\u2212", "-")
    if cell.lower() in TRUTH:
        return TRUTH[cell.lower()]
    if cell.lower() in MISSING:
        return math.nan
    whole, _, fraction = cell.partition(mark)
    if _grouped(whole, MARKS[mark]):
        whole = re.sub(r"[^-+\d]", "", whole)
    if MARKS[mark] in whole + fraction:
        raise ValueError(cell)
    return float(f"{whole}.{fraction}" if fraction else whole)


def _vector(cell: str) -> list[float]:
    """A list, a tuple, or an array as NumPy and torch print it."""
    if cell.count("[") != cell.count("]") or cell.count("(") != cell.count(")"):
        raise ValueError(cell)
    bare = re.sub(r"dtype=[\w.]+|np\.\w+|array|tensor|[\[\](),]", " ", cell)
    return [_number(word, ".") for word in bare.split()]
