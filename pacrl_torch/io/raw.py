"""A log before it is interpreted: its cells by field, with what the user declared about them."""

from collections.abc import Sequence

import numpy as np

from .cells import Cells
from .columns import FLAGS, IDS, NAMES, PROBABILITIES, Fields, called, field_called, match_columns
from .conversion import Column
from .options import Options
from .readers.base import Sheet


class RepeatedIdsError(ValueError):
    """A fault that an id shared by several episodes would explain. `assemble` adds remedies."""


def find_fields(names: Sequence[str], options: Options) -> Fields:
    """The columns of each field that is present."""
    mapping = options.columns or {}
    fields = match_columns(names, mapping)
    by_run = options.resets == "next_step" or options.episodes == "blocks"  # needed beside ids
    if by_run and "runs" not in {*fields, *map(field_called, mapping)}:
        fields["runs"] = called(names, NAMES["runs"])
    return {field: columns for field, columns in fields.items() if columns}


class RawLog(Cells):
    """The `Cells` of every field.

    Attributes:
        fields: the columns of each field that is present, but for those of the next two.
        clock: a column of times that is only checked, since the user did not ask to sort by it.
        logger: the columns that the user gave for the action probabilities.
        mapped: the fields that the user gave columns for, or left out.
        text: the columns declared to hold names, each with its names if they were listed.
        unused: the columns of no field.
    """

    def __init__(self, sheet: Sheet, options: Options) -> None:
        self.options, self.mapped = options, set(map(field_called, options.columns or ()))
        self.fields = fields = find_fields(sheet.names, options)
        self.clock = [] if "times" in self.mapped else fields.pop("times", [])
        self.logger = {field: fields.pop(field) for field in PROBABILITIES if field in fields}
        self.text = text = options.text_columns(sheet.names)
        for pair in zip(fields["observations"], self.names("next_observations"), strict=False):
            text |= {name: text[given] for given in pair if given in text for name in pair}
        exact = self.names(*IDS, "times") if options.time_format else self.names(*IDS)
        super().__init__(sheet, self.names(*fields), [*text, *exact], options.decimal)
        self.unused = [name for name in sheet.names if name and name not in self.columns]

    def has(self, *fields: str) -> bool:
        """Whether any of these fields is present."""
        return any(field in self.fields for field in fields)

    def name(self, field: str) -> str:
        """The first column of a field."""
        return self.fields[field][0]

    def names(self, *fields: str) -> list[str]:
        """The columns of those among these fields that are present."""
        return [name for field in fields for name in self.fields.get(field, ())]

    def flagged(self, *fields: str) -> np.ndarray:
        """The rows in which a flag of these fields is set; by default, any end flag."""
        flags = (self.flags(name).values for name in self.names(*(fields or FLAGS)))
        return sum(flags, np.zeros(self.count, dtype=bool))

    def rewards(self) -> Column:
        """Each row's reward. NaN and its spellings are blank."""
        return self.scalars(self.name("rewards"), nan_is_blank=True)

    def mask(self, rows: np.ndarray) -> np.ndarray:
        """True in the rows with these indices."""
        return np.bincount(rows, minlength=self.count) > 0

    def by(self, *fields: str) -> tuple[np.ndarray, np.ndarray]:
        """`gather` the rows by their ids in these fields."""
        return gather(self.ids(self.names(*fields)))

    def adjacent(self, order: np.ndarray) -> np.ndarray:
        """Whether each later row of ``order``, which goes run by run, is the next of its run."""
        if self.has("run_rows"):  # a stream's batch holds only some rows of each run
            return np.diff(self.scalars(self.name("run_rows")).values[order]) == 1
        return self.has("runs") | (np.diff(self.rows[order]) == 1)


def gather(keys: np.ndarray, clock: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The rows, key by key in the order of their first rows, and which is the last of its key."""
    heads = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])  # far fewer to sort, as a rule
    _, first, inverse = np.unique(keys[heads], return_index=True, return_inverse=True)
    owners = first[inverse].repeat(np.diff(heads, append=len(keys)))
    order = np.argsort(owners, kind="stable") if clock is None else np.lexsort((clock, owners))
    return order, np.r_[np.diff(owners[order]) != 0, True]
