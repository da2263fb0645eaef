"""Rows that are no steps: a buffer's unused part, and what a log holds between two episodes."""

from dataclasses import replace

import numpy as np

from .boundaries import positions
from .cells import Cells, among
from .columns import Fields
from .options import Options
from .ordering import episode_ids, flagged, gather, sort_rows
from .readers.base import Column, Sheet

PADDING = "each is all zeros, the unused part of a buffer."
RESET = "each only resets the environment."
OVERRUN = "each follows its episode's termination."


def surplus(cells: Cells, fields: Fields, options: Options) -> dict[str, np.ndarray]:
    """The rows to leave out, by reason."""
    found = {PADDING: _padding(cells, fields, options)}
    if options.resets == "next_step":
        found[RESET] = _reset_rows(cells, fields) & ~found[PADDING]
    elif options.resets in ("at_truncation", "after_last_flag"):
        found[OVERRUN] = _overrun(cells, fields, options) & ~found[PADDING]
    return {reason: rows for reason, rows in found.items() if rows.any()}


def only_rows(sheet: Sheet, numbers: np.ndarray, kept: np.ndarray) -> Sheet:
    """The sheet with only the ``kept`` rows, which keep their ``numbers``."""

    def read(name: str, verbatim: bool) -> Column:
        values, blank = column = sheet.read(name, verbatim)
        return Column(values[kept], blank[kept]) if len(values) == len(kept) else column

    return replace(sheet, read=read, rows=numbers[kept])


def _zero(cells: Cells, names: list[str]) -> np.ndarray:
    """The rows in which all of these columns hold 0."""
    zero = np.ones(cells.count, dtype=bool)
    for name in names:
        rows = slice(None) if zero.all() else np.flatnonzero(zero)
        values, blank = cells.columns[name]
        zero[rows] = ~values[rows].any(tuple(range(1, values.ndim))) & ~blank[rows]
        if cells.columns[name].is_text:
            zero[:] = False
    return zero


def _padding(cells: Cells, fields: Fields, options: Options) -> np.ndarray:
    """Runs of rows of zeros that no step leads into or out of."""
    used = [name for field, names in fields.items() if field != "files" for name in names]
    zero = _zero(cells, used)
    if not zero.any() or zero.all() or options.episodes == "rows":
        return np.zeros_like(zero)
    starts, stops = np.flatnonzero(np.diff(np.r_[False, zero, False])).reshape(-1, 2).T
    apart = (stops == cells.count) & (starts > 0)
    if "next_observations" in fields:
        entered = _zero(cells, fields["next_observations"]) & ~flagged(cells, fields)
        left = np.r_[_zero(cells, fields["observations"]), False]
        apart = (starts > 0) & ~entered[starts - 1] & ~left[stops]
    lengths = stops - starts
    if "padding" not in options.drop:
        long = apart & (lengths > 4 * lengths[~apart].max(initial=1))
        if long.any() and options.resets != "as_logged":
            first, last = cells.rows[[starts[long][0], stops[long][0] - 1]]
            raise ValueError(
                f"Rows {first} to {last} are all zeros, like the unused part of a replay buffer. "
                "Pass drop=['padding'] to leave such rows out, or resets='as_logged' if they are "
                "steps."
            )
        return np.zeros_like(zero)
    zero[zero] = np.repeat(apart, lengths)
    return zero


def shard_links(fields: Fields) -> list[tuple[str, str]]:
    """The pairs of columns, observation and next one, that show if a shard continues another."""
    states, successors = fields["observations"], fields.get("next_observations", [])
    linked = "files" in fields and len(states) == len(successors)
    return list(zip(states, successors, strict=True)) if linked else []


def _reset_rows(cells: Cells, fields: Fields) -> np.ndarray:
    """The row after each end flag, in the same environment, unless a shard starts afresh there."""
    ended, reward = flagged(cells, fields), fields["rewards"][0]
    if "reset_rows" in fields:
        resets = cells.flags(fields["reset_rows"][0]).values
    else:
        order, last = gather(cells.ids(fields["runs"]) if "runs" in fields else 0 * cells.rows)
        follows = (ended[order] & ~last)[:-1]
        ends, rows = order[:-1][follows], order[1:][follows]
        resumed = np.ones(len(rows), dtype=bool)
        for name, following in shard_links(fields):
            files, before, after = (
                cells.columns[column].values for column in (fields["files"][0], name, following)
            )
            equal = (before[rows] == after[ends]).all(tuple(range(1, before.ndim)))
            resumed &= equal | (files[rows] == files[ends])
        resets = among(np.ones_like(ended), rows[resumed])
    if (odd := resets & (ended | (cells.rewards(reward).values != 0))).any():
        problem = (
            "it follows an end, but has a reward or a flag, so it is no mere reset. If several "
            "environments take turns, map their column to 'runs'; otherwise leave out `resets`."
        )
        cells.refuse(reward, odd, problem)
    return np.asarray(resets)


def _overrun(cells: Cells, fields: Fields, options: Options) -> np.ndarray:
    """The rows between a termination and the reset."""
    order, last = sort_rows(cells, fields, options, episode_ids(cells, fields, options))
    kind = "terminations" if "terminations" in fields else "dones"
    terminated = flagged(cells, fields, (kind,))[order]
    last |= flagged(cells, fields, ("truncations",))[order]
    if options.resets == "after_last_flag":
        last[:-1] |= terminated[:-1] & ~terminated[1:]
    elif not fields.keys() & {"truncations", "episode_ids"}:
        raise ValueError(
            "resets='at_truncation' needs a column of truncations or of episode ids. Map one, or "
            "pass resets='after_last_flag'."
        )
    after = np.r_[False, since(terminated, last)[:-1] & ~last[:-1]]
    if not after.any() and (terminated[1:] & terminated[:-1]).any() and "episode_ids" in fields:
        raise ValueError(
            "No episode has a row after its termination. If the ids were made from the flags, "
            "pass columns={'episode_ids': None}; otherwise leave out `resets`."
        )
    return among(np.ones_like(last), order[after])


def since(marks: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Whether each row, or an earlier one of its episode, is marked."""
    index = np.arange(len(marks))
    latest = np.maximum.accumulate(np.where(marks, index, -1))
    return np.asarray(latest >= index - positions(last))
