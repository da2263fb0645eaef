"""Refuse a file whose other columns suggest that it is being read in the wrong way."""

import re
from contextlib import suppress
from itertools import combinations

import numpy as np

from ..data.dependence import exceeds
from .columns import DATES, NAMES, called
from .layout import Layout, same_states
from .raw import RawLog, RepeatedIdsError
from .spelling import DATE_ADVICE

MOST_CUTS = 4096  # ends of episodes that `_check_cuts` looks at


def check_layout(log: RawLog, layout: Layout, states: np.ndarray, after: np.ndarray | None) -> None:
    """Check each reading that the user has not settled through the options."""
    if after is None and "observations" not in log.mapped:
        _check_pair(log, layout, states)
    if log.has("episode_ids") and not log.mapped & {"episode_ids", "runs"}:
        for name in _run_columns(log):
            _check_runs(log, layout, name)
    if log.has("episode_ids") and not (
        log.has("steps", "next_observations") or log.options.episodes
    ):
        _check_reuse(log, layout)
    if not (log.has("steps") or "times" in log.mapped or layout.last.all()):
        for name in log.clock + called(log.unused, DATES):
            _check_clock(log, layout, name)
    if after is not None and log.options.resets != "as_logged":
        _check_cuts(log, layout, states, after)


def remedies(log: RawLog) -> str:
    """Sentences that name options which tell episodes with one id apart, and were not passed."""
    if not (own := log.names("episode_ids")):
        return ""
    offer = "If ids repeat, map 'episode_ids' to all the columns that tell them apart."
    if extra := _telling_columns(log, own):
        offer = (
            f"If episode numbers start again in each {' and '.join(map(repr, extra))}, pass "
            f"columns={{'episode_ids': {extra + own}}}."
        )
    if log.options.episodes != "blocks":
        offer += " If each episode's rows are adjacent in their run, pass episodes='blocks'."
    return offer


def _run_columns(log: RawLog) -> list[str]:
    """The columns within which episodes may be numbered. One with blanks tells nothing."""
    usable = []
    for name in (log.names("runs") or called(log.unused, NAMES["runs"])) + log.names("cluster_ids"):
        with suppress(ValueError):
            log.fetch([name], verbatim=True)
            log.ids([name])
            usable.append(name)
    return usable


def _extra_ends(log: RawLog, names: list[str]) -> int:
    """How many rows have an end flag although an earlier row with their id has one."""
    ended = log.ids(names)[log.flagged()]
    return len(ended) - len(np.unique(ended))


def _telling_columns(log: RawLog, own: list[str]) -> list[str]:
    """The fewest columns that, with the ids, best leave each episode one end and one run."""

    def count(names: list[str]) -> int:
        return len(np.unique(log.ids(list(dict.fromkeys(names)))))

    def faults(extra: list[str]) -> tuple[int, int, int, bool]:
        spans = count(extra + own + runs) - count(extra + own)
        return spans, _extra_ends(log, extra + own), len(extra), not set(extra) <= set(runs)

    runs = _run_columns(log)
    files = [name for name in log.names("files") if not log.columns[name].blank.any()]
    names = [name for name in dict.fromkeys(files + runs) if count([*own, name]) > count(own)]
    choices = [list(some) for size in (1, 2, 3) for some in combinations(names, size)]
    return min(choices, key=faults, default=[])


def _check_runs(log: RawLog, layout: Layout, name: str) -> None:
    """Episode numbers often start again in each run."""
    if (np.diff(log.ids([name])[layout.steps]) != 0)[~layout.last[:-1]].any():
        episode = log.name("episode_ids")
        fault = f"One {episode!r} has several values of {name!r}."
        if not _extra_ends(log, [episode]):
            fault += f" If an episode spans them, pass columns={{'episode_ids': {episode!r}}}."
        raise RepeatedIdsError(fault)


def _check_reuse(log: RawLog, layout: Layout) -> None:
    """Files that each count their episodes from 0 may have been joined.

    The rows of a low id then lie much farther apart than steps otherwise do.
    """
    inner = np.flatnonzero(~layout.last)
    here, there = layout.steps[inner], layout.steps[inner + 1]
    gaps = np.abs(log.rows[there] - log.rows[here])
    apart = (gaps > 1) & (np.sum(gaps == 1) > 0.6 * len(gaps))
    for name in log.names("files"):
        crosses = log.columns[name].values[here] != log.columns[name].values[there]
        alone = layout.last.sum() == 1 and log.rows[0] == 1
        apart |= crosses & (alone | (gaps > 2 * gaps[~crosses].max(initial=0.5)))
    closed = log.flagged()[layout.steps[layout.last]]  # such a flag shows that no end is hidden
    if closed[layout.owners[inner[apart]]].all():
        return
    problem = (
        "so do rows far from it, and nothing shows them to be one episode. If each id is one "
        "episode, pass episodes='ids'."
    )
    for name in log.names("episode_ids"):
        ids = log.columns[name].values[there[apart]].reshape(-1)
        if low := [cell for cell in set(ids.tolist()) if re.fullmatch(r"\D*0*\d(\.0)?", str(cell))]:
            log.refuse(name, there[apart][np.isin(ids, low)], problem, RepeatedIdsError)


def _check_cuts(log: RawLog, layout: Layout, states: np.ndarray, after: np.ndarray) -> None:
    """Refuse a rule for `episodes` that ends them where the chain of observations goes on.

    A row that the rule alone makes a last one is compared with the next row of its run and its
    logged id, and also with a stranger, which shows how often states match by chance.
    """
    rule = log.options.episodes
    if rule not in ("blocks", "rows") or (rule == "rows" and log.has("cluster_ids")):
        return  # within a cluster, rows may depend on others
    order, last = log.by("runs", "episode_ids")
    if rule == "rows":
        last[:-1] |= ~log.adjacent(order)
    cut = log.mask(layout.steps[layout.last]) & ~log.flagged()
    pairs = np.flatnonzero(cut[order] & ~last)[:MOST_CUTS]
    here, there = order[pairs], order[pairs + 1]
    chained = same_states(after[here], states[there])
    by_chance = same_states(after[here], states[np.random.default_rng(0).permutation(there)])
    # A table that lists the states in order may well lead from most rows to the next.
    share = 0.5 if rule == "blocks" else 0.95
    if chained.sum() > share * len(pairs) and exceeds(chained, by_chance, gap=0.05):
        row, following = (log.rows[rows[chained.argmax()]] for rows in (here, there))
        raise RepeatedIdsError(
            f"episodes={rule!r} ends an episode at row {row}, but row {following} starts at its "
            "next observation, as happens after most such ends. Leave the option out; or, if "
            "several environments take turns, map their column to 'runs'. If the episodes do end "
            "there, pass resets='as_logged'."
        )


def _check_pair(log: RawLog, layout: Layout, states: np.ndarray) -> None:
    """Columns such as s1 and s2 may be two coordinates, or a state and its successor."""
    names, inner = log.names("observations"), layout.following >= 0
    if not len(names) == 2 == states[0].size:
        return
    second, first = states[layout.steps[inner], 1], states[layout.following[inner], 0]
    chained = np.array_equal(second, first) and len(np.unique(first)) > 2
    start, stop = sorted(map(log.sheet.names.index, names))
    if chained or (log.sheet.separator and called(log.sheet.names[start:stop], NAMES["rewards"])):
        sign = f"always equals the next row's {names[0]!r}" if chained else "follows the reward"
        raise ValueError(
            f"{names[1]!r} {sign}. If it is the next state, "
            f"pass columns={{'obs': {names[0]!r}, 'next_obs': {names[1]!r}}}; if both are "
            f"coordinates, pass columns={{'obs': {names}}}."
        )


def _check_clock(log: RawLog, layout: Layout, name: str) -> None:
    """A column called `time` may be a time of day, so it is not sorted by unless that is asked."""
    try:
        log.fetch([name], verbatim=bool(log.options.time_format))
        found = log.clocks(name, log.options.time_format)
    except ValueError:  # no clock at all, such as "morning"
        return
    filled, keep = ~log.columns[name].blank, "columns={'times': None} keeps the file's order."
    if not found:
        problem = f"no one date format fits, so the order is unchecked. {DATE_ADVICE} Or {keep}"
        log.refuse(name, filled, problem)
    timed = filled[layout.steps]
    rows, same = (np.cumsum(filled) - 1)[layout.steps[timed]], np.diff(layout.owners[timed]) == 0
    faults = [(same & (clock[rows[1:]] < clock[rows[:-1]])).any() for clock in found]
    if any(faults):
        doubt = "." if all(faults) else f" in one of the date formats that fit it. {DATE_ADVICE}"
        raise ValueError(
            f"The rows of an episode are not in the order of {name!r}{doubt} Pass "
            f"columns={{'times': {name!r}}} to sort by it; {keep}"
        )
