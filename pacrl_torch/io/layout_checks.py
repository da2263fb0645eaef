"""Refuse a file whose other columns suggest that it is being read in the wrong way."""

from collections.abc import Sequence

import numpy as np

from .boundaries import Layout
from .cells import Cells
from .columns import NAMES, field_called, key
from .options import Options
from .readers.base import Sheet

DATES = ("date", "datetime")


def witnesses(names: Sequence[str]) -> list[str]:
    """The columns that `check_layout` may read although no field uses them."""
    return [name for name in names if key(name) in NAMES["runs"] + DATES]


def check_layout(
    sheet: Sheet,
    fields: dict[str, list[str]],
    states: np.ndarray,
    layout: Layout,
    options: Options,
    clocks: list[str],
) -> None:
    """Check each reading that the user has not settled through ``columns``."""
    mapped = set(map(field_called, options.columns))
    used = {name for columns in fields.values() for name in columns}
    unused = [name for name in sheet.names if name not in used]
    if "next_observations" not in fields and "observations" not in mapped:
        _check_pair(sheet, fields["observations"], states, layout)
    if "episode_ids" in fields and not mapped & {"episode_ids", "runs"}:
        for name in unused:
            if key(name) in NAMES["runs"]:
                _check_runs(sheet, name, fields["episode_ids"][0], layout, options)
    if "steps" not in fields and "times" not in mapped:
        for name in clocks + [name for name in unused if key(name) in DATES]:
            _check_clock(sheet, name, layout, options)


def _check_runs(sheet: Sheet, name: str, episode: str, layout: Layout, options: Options) -> None:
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
        raise ValueError(
            f"One {episode!r} has several values of {name!r}. If its numbers start again in each, "
            f"pass columns={{'episode_ids': {[name, episode]}}}; if an episode spans them, pass "
            f"columns={{'episode_ids': {episode!r}}}."
        )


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
        times, blank = Cells(sheet, [name], [], options.decimal).order(name)
    except ValueError:
        return
    steps = layout.steps
    if layout.ids is None or len(times) <= steps.max() or blank.any():
        return
    if ((times[steps[1:]] < times[steps[:-1]]) & ~layout.last[:-1]).any():
        raise ValueError(
            f"The rows of an episode are not in the order of {name!r}. Pass "
            f"columns={{'times': {name!r}}} to sort by it, or None there to keep the file's order."
        )
