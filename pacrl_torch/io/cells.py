"""From the cells of a column to numbers, flags, ids and codes. Doubtful cells are refused."""

import math
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NoReturn

import numpy as np

from ..data.vocabulary import codes_of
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

    def refuse(self, name: str, where: np.ndarray, problem: str) -> NoReturn:
        """Raise for the first row of column `name` at which `where` holds."""
        index = int(np.argmax(where))
        column = self.columns[name]
        cell = "nothing" if column.blank[index] else repr(column.values[[index]].tolist()[0])
        raise ValueError(f"Row {self.rows[index]} of {name!r} holds {cell[:80]}: {problem}")

    def numbers(self, name: str) -> Column:
        """Finite numbers, one or an array for each row. Blank cells hold 0."""
        column = self.columns[name]
        values = self._parse(name) if column.is_text else column.values
        if values.dtype.kind == "f":
            bad = ~np.isfinite(values).reshape(self.count, -1).all(axis=1)
            if bad.any():
                self.refuse(
                    name, bad, "it must be a finite number. Fill it in or drop the episode."
                )
        return Column(values, column.blank)

    def scalars(self, name: str) -> Column:
        """One finite number for each row."""
        values, blank = self.numbers(name)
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

    def order(self, name: str) -> Column:
        """Numbers, or ISO 8601 times as seconds."""
        values, blank = self.columns[name]
        if values.dtype.kind == "O" and re.match(r"\d{4}-\d\d-\d\d", values[0]):
            try:
                times = [datetime.fromisoformat(cell) for cell in values]
            except ValueError as error:
                raise ValueError(f"{name!r}: {error}. Write every time as ISO 8601.") from None
            seconds = [time.replace(tzinfo=time.tzinfo or UTC).timestamp() for time in times]
            return Column(np.array(seconds), blank)
        return self.scalars(name)

    def ids(self, names: Sequence[str]) -> np.ndarray:
        """Whole numbers as they are; other ids, or several columns, as the row each starts in."""
        columns = [self._id_column(name) for name in names]
        if len(columns) == 1 and columns[0].dtype.kind == "i":
            return columns[0]
        keys = np.stack([np.unique(column, return_inverse=True)[1] for column in columns], axis=1)
        _, first, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return self.rows[first[inverse.reshape(-1)]]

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
            whole = values.dtype.kind != "f" or np.array_equal(values, values.round())
            values = values.astype(np.int64) if whole else values
        else:
            distinct = set(values)
            blank = blank | np.isin(values, [cell for cell in distinct if cell.lower() in MISSING])
            if all(re.fullmatch(r"-?(0|[1-9]\d{0,17})([.,]0{1,2})?", cell) for cell in distinct):
                numbers = {cell: int(re.split("[.,]", cell)[0]) for cell in distinct}
                if len(set(numbers.values())) == len(distinct):
                    values = np.fromiter(map(numbers.get, values), np.int64, self.count)
        if blank.any():
            self.refuse(name, blank, "every row needs its id. Fill it in.")
        return values.astype(str) if values.dtype.kind == "O" else values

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
