"""Refuse a file whose other columns suggest that it is being read in the wrong way."""

import re
from collections.abc import Sequence

import numpy as np

from ..data.dependence import exceeds
from . import times
from .boundaries import Layout
from .cells import Cells, among
from .columns import NAMES, Fields, field_called, key
from .options import Options
from .ordering import FLAGS, RepeatedIdsError, flagged, gather, run_places
from .readers.base import Sheet
from .repeated_ids import extra_ends

DATES = ("date", "datetime")
MOST_CUTS = 4096  # ends of episodes that `check_cuts` looks at


def witnesses(names: Sequence[str]) -> list[str]:
    """The columns that `check_layout` may read although no field uses them."""
    return [name for name in names if key(name) in NAMES["runs"] + DATES]


def check_layout(
    sheet: Sheet,
    cells: Cells,
    fields: Fields,
    states: np.ndarray,
    layout: Layout,
    options: Options,
    clocks: list[str],
) -> None:
    """Check each reading that the user has not settled through the options."""
    mapped = set(map(field_called, options.columns))
    used = {name for columns in fields.values() for name in columns}
    unused = [name for name in sheet.names if name not in used]
    if "next_observations" not in fields and "observations" not in mapped:
        _check_pair(sheet, fields["observations"], states, layout)
    if "episode_ids" in fields and not mapped & {"episode_ids", "runs"}:
        runs = [name for name in unused + fields.get("runs", []) if key(name) in NAMES["runs"]]
        for name in runs + fields.get("cluster_ids", []):
            _check_runs(sheet, cells, fields, name, layout, options)
    unchecked = not fields.keys() & {"steps", "next_observations"}
    if "episode_ids" in fields and unchecked and options.episodes is None:
        _check_reuse(cells, fields, layout)
    if "steps" not in fields and "times" not in mapped and not layout.last.all():
        for name in clocks + [name for name in unused if key(name) in DATES]:
            _check_clock(sheet, name, layout, options)


def _check_reuse(cells: Cells, fields: Fields, layout: Layout) -> None:
    """Files that each count their episodes from 0 may have been joined.

    The rows of a low id then lie much farther apart than steps otherwise do.
    """
    inner = np.flatnonzero(~layout.last)
    here, there = layout.steps[inner], layout.steps[inner + 1]
    gaps = np.abs(cells.rows[there] - cells.rows[here])
    apart = (gaps > 1) & (np.sum(gaps == 1) > 0.6 * len(gaps))
    for name in fields.get("files", ()):
        crosses = cells.columns[name].values[here] != cells.columns[name].values[there]
        alone = layout.last.sum() == 1 and cells.rows[0] == 1
        apart |= crosses & (alone | (gaps > 2 * gaps[~crosses].max(initial=0.5)))
    ends = np.flatnonzero(layout.last)
    closed = np.zeros(len(ends), dtype=bool)  # a flag at its end shows that no other end is hidden
    for name in (name for field in FLAGS for name in fields.get(field, ())):
        closed |= cells.flags(name).values[layout.steps[ends]]
    if closed[np.searchsorted(ends, inner[apart])].all():
        return
    for name in fields["episode_ids"]:
        for cell in set(cells.columns[name].values[there[apart]].reshape(-1).tolist()):
            if re.fullmatch(r"\D*0*\d(\.0)?", str(cell)):
                where = (cells.columns[name].values.reshape(-1) == cell) & np.isin(
                    np.arange(cells.count), there[apart]
                )
                problem = (
                    "so do rows far from it, and nothing shows them to be one episode."
                    " If each id is one episode, pass episodes='ids'."
                )
                cells.refuse(name, where, problem, RepeatedIdsError)


def _check_runs(
    sheet: Sheet, cells: Cells, fields: Fields, name: str, layout: Layout, options: Options
) -> None:
    """Episode numbers often start again in each run."""
    try:
        runs = Cells(sheet, [name], [name], options.decimal).ids([name])
    except ValueError:
        return
    steps = layout.steps
    if (
        len(runs) > steps.max()
        and ((runs[steps[1:]] != runs[steps[:-1]]) & ~layout.last[:-1]).any()
    ):
        episode = fields["episode_ids"][0]
        fault = f"One {episode!r} has several values of {name!r}."
        if not extra_ends(cells, fields, cells.ids([episode])):
            fault += f" If an episode spans them, pass columns={{'episode_ids': {episode!r}}}."
        raise RepeatedIdsError(fault)


def check_cuts(
    cells: Cells,
    fields: Fields,
    options: Options,
    states: np.ndarray,
    after: np.ndarray,
    layout: Layout,
) -> None:
    """Refuse a rule for `episodes` that ends them where the chain of observations goes on.

    A row that the rule alone makes a last one is compared with the next row of its run and its
    logged id, and also with a stranger, which shows how often states match by chance.
    """
    if options.episodes not in ("blocks", "rows") or options.resets == "as_logged":
        return
    if options.episodes == "rows" and "cluster_ids" in fields:  # then rows may depend on others
        return
    names = [*fields.get("runs", ()), *fields.get("episode_ids", ())]
    order, last = gather(cells.ids(names) if names else 0 * cells.rows)
    cut = among(np.ones_like(last), layout.steps[layout.last]) & ~flagged(cells, fields)
    if options.episodes == "rows":
        last[:-1] |= np.diff(run_places(cells, fields, order)) != 1
    pairs = np.flatnonzero(cut[order] & ~last)[:MOST_CUTS]
    here, there = order[pairs], order[pairs + 1]
    chained, by_chance = (
        (after[here] == states[rows]).all(tuple(range(1, states.ndim)))
        for rows in (there, np.random.default_rng(0).permutation(there))
    )
    # A table that lists the states in order may well lead from most rows to the next.
    share = 0.5 if options.episodes == "blocks" else 0.95
    if chained.sum() > share * len(pairs) and exceeds(chained, by_chance, gap=0.05):
        row, following = (cells.rows[rows[chained.argmax()]] for rows in (here, there))
        fault = (
            f"episodes={options.episodes!r} ends an episode at row {row}, but row {following} "
            "starts at its next observation, as happens after most such ends. Leave the option "
            "out; or, if several environments take turns, map their column to 'runs'. If the "
            "episodes do end there, pass resets='as_logged'."
        )
        raise RepeatedIdsError(fault)


def _check_pair(sheet: Sheet, names: list[str], values: np.ndarray, layout: Layout) -> None:
    """Columns such as s1 and s2 may be two coordinates, or a state and its successor."""
    if not len(names) == 2 == values[0].size:
        return
    inner = layout.following >= 0
    second, first = values[layout.steps[inner], 1], values[layout.following[inner], 0]
    chained = np.array_equal(second, first) and len(np.unique(first)) > 2
    start, stop = sorted(sheet.names.index(name) for name in names)
    apart = any(key(name) in NAMES["rewards"] for name in sheet.names[start:stop])
    if chained or (apart and sheet.separator):
        sign = f"always equals the next row's {names[0]!r}" if chained else "follows the reward"
        raise ValueError(
            f"{names[1]!r} {sign}. If it is the next state, "
            f"pass columns={{'obs': {names[0]!r}, 'next_obs': {names[1]!r}}}; if both are "
            f"coordinates, pass columns={{'obs': {names}}}."
        )


def _check_clock(sheet: Sheet, name: str, layout: Layout, options: Options) -> None:
    """A column called `time` may be a time of day, so it is not sorted by unless that is asked."""
    try:
        cells = Cells(sheet, [name], [name] if options.time_format else [], options.decimal)
        found = cells.clocks(name, options.time_format)
    except ValueError:  # no clock at all, such as "morning"
        return
    blank = cells.columns[name].blank
    if len(blank) <= layout.steps.max():
        return
    keep = "columns={'times': None} keeps the file's order."
    if not found:
        problem = f"no one date format fits, so the order is unchecked. {times.ADVICE} Or {keep}"
        cells.refuse(name, ~blank, problem)
    filled = ~blank[layout.steps]
    rows = (np.cumsum(~blank) - 1)[layout.steps[filled]]
    same = np.diff((np.cumsum(layout.last) - layout.last)[filled]) == 0
    faults = [(same & (clock[rows[1:]] < clock[rows[:-1]])).any() for clock in found]
    if any(faults):
        doubt = (
            "" if all(faults) else f" in one of the date formats that fit it. {times.ADVICE[:-1]}"
        )
        raise ValueError(
            f"The rows of an episode are not in the order of {name!r}{doubt}. Pass "
            f"columns={{'times': {name!r}}} to sort by it; {keep}"
        )
