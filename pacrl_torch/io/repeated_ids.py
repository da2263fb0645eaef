"""Ids that name several episodes: the remedies that fit the file."""

from contextlib import suppress
from itertools import combinations

import numpy as np

from .cells import Cells
from .columns import NAMES, Fields, key
from .options import Options
from .ordering import flagged
from .readers.base import Sheet


def remedies(sheet: Sheet, fields: Fields, options: Options) -> str:
    """Sentences that name options which tell such episodes apart, and were not passed already."""
    if "episode_ids" not in fields:
        return ""
    own, offers = fields["episode_ids"], []
    if extra := _telling_columns(sheet, fields, options):
        offers.append(
            f"If episode numbers start again in each {' and '.join(map(repr, extra))}, pass "
            f"columns={{'episode_ids': {extra + own}}}."
        )
    else:
        offers.append("If ids repeat, map 'episode_ids' to all the columns that tell them apart.")
    if options.episodes != "blocks":
        offers.append("If each episode's rows are adjacent in their run, pass episodes='blocks'.")
    return " ".join(offers)


def extra_ends(cells: Cells, fields: Fields, ids: np.ndarray) -> int:
    """How many rows have an end flag although an earlier row with their id has one."""
    ended = ids[flagged(cells, fields)]
    return len(ended) - len(np.unique(ended))


def _telling_columns(sheet: Sheet, fields: Fields, options: Options) -> list[str]:
    """The fewest columns that, with the ids, best leave each episode one end and one run."""
    own = fields["episode_ids"]
    runs = fields.get("runs") or [name for name in sheet.names if key(name) in NAMES["runs"]]
    runs, files = [*runs, *fields.get("cluster_ids", ())], fields.get("files", [])
    names = []
    for name in dict.fromkeys(files + runs):
        with suppress(ValueError):  # a column with blanks tells nothing apart
            cells = Cells(sheet, [*own, name], [*own, name], options.decimal)
            names += [name] if _count(cells, [*own, name]) > _count(cells, own) else []
    used = [name for columns in fields.values() for name in columns]
    cells = Cells(sheet, used + names, own + names, options.decimal)

    def faults(extra: list[str]) -> tuple[int, int, int, bool]:
        columns = extra + own
        spans = _count(cells, columns + [name for name in names if name in runs])
        ends = extra_ends(cells, fields, cells.ids(columns))
        return spans - _count(cells, columns), ends, len(extra), not set(extra) <= set(runs)

    choices = [list(some) for size in (1, 2, 3) for some in combinations(names, size)]
    return min(choices, key=faults, default=[])


def _count(cells: Cells, names: list[str]) -> int:
    return len(np.unique(cells.ids(list(dict.fromkeys(names)))))
