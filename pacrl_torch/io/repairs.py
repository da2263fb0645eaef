"""Rows that are no steps: a buffer's unused part, and what a log holds between two episodes."""

import numpy as np

from .layout import same_states, since, sort_rows
from .raw import RawLog

PADDING = "each is all zeros, the unused part of a buffer."
RESET = "each only resets the environment."
OVERRUN = "each follows its episode's termination."


def leave_out_surplus(log: RawLog) -> dict[str, int]:
    """Take these rows out of the log, and count them by reason."""
    found = {PADDING: _padding(log)}
    if log.options.resets == "next_step":
        found[RESET] = reset_rows(log) & ~found[PADDING]
    elif log.options.resets in ("at_truncation", "after_last_flag"):
        found[OVERRUN] = _overrun(log) & ~found[PADDING]
    if (surplus := np.any(list(found.values()), axis=0)).any():
        log.keep(~surplus)
    return {reason: int(rows.sum()) for reason, rows in found.items()}


def _zero(log: RawLog, *fields: str) -> np.ndarray:
    """The rows in which all of these fields hold 0."""
    zero = np.ones(log.count, dtype=bool)
    for name in log.names(*fields):
        values, blank = column = log.columns[name]
        if column.is_text or not zero.any():
            return np.zeros_like(zero)
        zero &= ~values.any(tuple(range(1, values.ndim))) & ~blank
    return zero


def _padding(log: RawLog) -> np.ndarray:
    """Runs of rows of zeros that no step leads into or out of."""
    zero = _zero(log, *(field for field in log.fields if field != "files"))
    if not zero.any() or zero.all() or log.options.episodes == "rows":
        return np.zeros_like(zero)
    starts, stops = np.flatnonzero(np.diff(np.r_[False, zero, False])).reshape(-1, 2).T
    lengths, apart = stops - starts, (starts > 0) & (stops == log.count)
    if log.has("next_observations"):
        entered = _zero(log, "next_observations") & ~log.flagged()
        left = np.r_[_zero(log, "observations"), False]
        apart = (starts > 0) & ~entered[starts - 1] & ~left[stops]
    if log.options.drops("padding"):
        zero[zero] = np.repeat(apart, lengths)
        return zero
    long = apart & (lengths > 4 * lengths[~apart].max(initial=1))
    if long.any() and log.options.resets != "as_logged":
        first, last = log.rows[[starts[long][0], stops[long][0] - 1]]
        raise ValueError(
            f"Rows {first} to {last} are all zeros, like the unused part of a replay buffer. Pass "
            "drop=['padding'] to leave such rows out, or resets='as_logged' if they are steps."
        )
    return np.zeros_like(zero)


def reset_rows(log: RawLog) -> np.ndarray:
    """The row after each end flag, in the same environment, unless a shard starts afresh there."""
    ended, resets = log.flagged(), log.flagged("reset_rows")
    if not log.has("reset_rows"):
        order, last = log.by("runs")
        follows = np.flatnonzero(ended[order] & ~last)
        ends, rows = order[follows], order[follows + 1]
        resets[rows] = True
        states, successors = log.names("observations"), log.names("next_observations")
        linked = log.has("files") and len(states) == len(successors)
        for pair in zip(states, successors, strict=True) if linked else ():
            files, before, after = (log.columns[name].values for name in (log.name("files"), *pair))
            resets[rows] &= same_states(before[rows], after[ends]) | (files[rows] == files[ends])
    problem = (
        "it follows an end, but has a reward or a flag, so it is no mere reset. If several "
        "environments take turns, map their column to 'runs'; otherwise leave out `resets`."
    )
    log.refuse_any(log.name("rewards"), resets & (ended | (log.rewards().values != 0)), problem)
    return resets


def _overrun(log: RawLog) -> np.ndarray:
    """The rows between a termination and the reset."""
    order, last, _ = sort_rows(log)
    terminated = log.flagged("terminations" if log.has("terminations") else "dones")[order]
    last |= log.flagged("truncations")[order]
    if log.options.resets == "after_last_flag":
        last[:-1] |= terminated[:-1] & ~terminated[1:]
    elif not log.has("truncations", "episode_ids"):
        raise ValueError(
            "resets='at_truncation' needs a column of truncations or of episode ids. Map one, or "
            "pass resets='after_last_flag'."
        )
    after = order[1:][(since(terminated, last) & ~last)[:-1]]
    if not len(after) and (terminated[1:] & terminated[:-1]).any() and log.has("episode_ids"):
        raise ValueError(
            "No episode has a row after its termination. If the ids were made from the flags, "
            "pass columns={'episode_ids': None}; otherwise leave out `resets`."
        )
    return log.mask(after)
