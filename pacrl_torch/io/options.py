"""What a user can say about a log that its file does not."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

from ..data.checks import check_count
from .columns import ColumnMap, find

Ends = Literal["terminated", "truncated"]
EpisodeRule = Literal["ids", "blocks", "chains", "rows"]
Resets = Literal["next_step", "same_step", "at_truncation", "after_last_flag", "as_logged"]
Droppable = Literal["padding", "last_rewards"]
MissingRewards = float | Literal["truncate"]
Text = Mapping[str, Sequence[str] | None] | Sequence[str]


@dataclass(kw_only=True)
class Options:
    """The options of `load`, which describes them. None stands for an empty collection."""

    columns: ColumnMap | None = None
    ends: Ends | None = None
    time_limit: int | None = None
    episodes: EpisodeRule | None = None
    resets: Resets | None = None
    late_rewards: bool = False
    missing_rewards: MissingRewards | None = None
    drop: Sequence[Droppable] | None = None
    time_format: str | None = None
    text: Text | None = None
    decimal: str | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if not isinstance(self.columns or {}, Mapping):
            raise ValueError("columns must map fields to columns, as in {'rewards': 'profit'}.")
        drops = [self.drop] if isinstance(self.drop, str) else self.drop or ()
        for name, given, kind in (
            ("ends", self.ends, Ends),
            ("episodes", self.episodes, EpisodeRule),
            ("resets", self.resets, Resets),
            *(("drop", each, Droppable) for each in drops),
        ):
            if given is not None and given not in get_args(kind):
                choices = " or ".join(map(repr, get_args(kind)))
                raise ValueError(f"{name} must be {choices}, not {given!r}.")
        fill = self.missing_rewards
        if fill not in (None, "truncate") and not (isinstance(fill, Real) and math.isfinite(fill)):
            raise ValueError(f"missing_rewards must be a number or 'truncate', not {fill!r}.")
        if self.time_limit is not None:
            check_count(self.time_limit, "time_limit")
        if self.ends and self.time_limit:
            raise ValueError("time_limit already says how episodes ended: leave out `ends`.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")

    def drops(self, rows: Droppable) -> bool:
        """Whether these may be left out."""
        return rows in (self.drop or ())

    def text_columns(self, names: Collection[str]) -> dict[str, tuple[str, ...] | None]:
        """The columns declared to hold names, each with its names if they were listed."""
        text = [self.text] if isinstance(self.text, str) else self.text or ()
        declared = text if isinstance(text, Mapping) else dict.fromkeys(text)
        found: dict[str, tuple[str, ...] | None] = {}
        for wanted, columns in find(declared, names).items():
            listed = declared[wanted]
            known = None if listed is None else tuple(map(str, listed))
            if known and len(set(known)) < len(known):
                raise ValueError(f"text lists a name twice for {wanted!r}: list each once.")
            found |= dict.fromkeys(columns, known)
        return found
