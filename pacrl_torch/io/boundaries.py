"""Where the episodes of a log start, and how each ended.

A termination means that nothing follows, and a truncation only that nothing more was logged.
Taking one for the other changes every value, so what the file leaves open must be declared.
"""

from dataclasses import dataclass

import numpy as np

from .cells import Cells
from .options import Options

FLAGS = ("terminations", "truncations", "dones")
SETTLE = (
    "Pass ends='terminated' if nothing follows an episode, ends='truncated' if the logging "
    "stopped, or time_limit=N if those of N steps were cut off and the shorter ones terminated."
)


@dataclass
class Layout:
    """The rows of a log, arranged in episodes.

    Attributes:
        steps: (n,) the rows that are steps, episode by episode.
        last: (n,) whether each is the last of its episode.
        following: (n,) the row that holds the observation after each; -1 if none does.
        ids: (n,) episode ids, if the file has them.
        marked: whether anything in the file shows where episodes end.
    """

    steps: np.ndarray
    last: np.ndarray
    following: np.ndarray
    ids: np.ndarray | None
    marked: bool

    @property
    def lengths(self) -> np.ndarray:
        """(n,) the number of steps of its episode that each step completes."""
        return positions(self.last) + 1


def positions(last: np.ndarray) -> np.ndarray:
    """The position of each row in its episode."""
    index = np.arange(len(last))
    return index - np.maximum.accumulate(np.where(np.r_[True, last[:-1]], index, 0))


def arrange(cells: Cells, fields: dict[str, list[str]], options: Options) -> Layout:
    """Sort the rows into episodes, and set apart those that hold only a final observation."""
    ids = cells.ids(fields["episode_ids"]) if "episode_ids" in fields else None
    if ids is None:
        runs = cells.ids(fields["runs"]) if "runs" in fields else np.zeros(cells.count)
        order = np.argsort(runs, kind="stable")
        last = _marked_ends(cells, fields, order) | np.r_[np.diff(runs[order]) != 0, False]
        marked = bool(last.any())
        last[-1] = True
        if options.time_limit:
            last |= (positions(last) + 1) % options.time_limit == 0
    else:
        order, marked = _sorted_rows(cells, fields, ids), True
        last = np.r_[ids[order][1:] != ids[order][:-1], True]
    following = np.where(last, -1, np.r_[order[1:], -1])
    keep = ~_final_rows(cells, fields, order, last)
    last = last | np.r_[~keep[1:], False]
    order = order[keep]
    return Layout(order, last[keep], following[keep], None if ids is None else ids[order], marked)


def endings(
    cells: Cells, fields: dict[str, list[str]], options: Options, layout: Layout, doubts: list[str]
) -> np.ndarray:
    """Whether each step is a termination, (n,). The other last steps are truncations."""
    flags = {name: step_flags(cells, fields[name][0], layout) for name in FLAGS if name in fields}
    terminated, truncated, done = (flags.get(name) for name in FLAGS)
    if terminated is None and truncated is not None and done is not None:
        # A time limit without `done` shows that `done` stands for terminations alone.
        terminated = done if (truncated & ~done).any() else done & ~truncated
    lengths = layout.lengths
    if options.time_limit and (long := lengths > options.time_limit).any():
        raise ValueError(
            f"Row {cells.rows[layout.steps[long.argmax()]]} is step {options.time_limit + 1} of "
            f"its episode, beyond time_limit={options.time_limit}: raise the limit."
        )
    if terminated is not None:
        if options.time_limit and truncated is None:
            return terminated & (lengths < options.time_limit)
        if truncated is None and _looks_timed(lengths[layout.last], lengths[terminated]):
            doubts.append(
                "Many episodes terminate at the greatest length and no column marks truncations. "
                f"If that is a time limit, pass time_limit={lengths.max()}."
            )
        if options.ends == "terminated" and truncated is not None:
            return terminated | (layout.last & ~truncated)
        return terminated

    if done is not None:
        unsettled = done
    elif not layout.marked and options.ends == "terminated":
        raise ValueError("No column shows where episodes end: add episode ids or end flags.")
    elif not layout.marked and options.time_limit:
        return np.zeros_like(layout.last)
    else:
        unsettled = layout.last if truncated is None else layout.last & ~truncated
    if options.time_limit:
        return unsettled & (lengths < options.time_limit)
    if options.ends or not unsettled.any():
        return unsettled & (options.ends == "terminated")
    if done is not None:
        raise ValueError(
            f"{fields['dones'][0]!r} alone is ambiguous: it does not tell a termination from a "
            f"time limit. {SETTLE}"
        )
    if "next_observations" not in fields and truncated is None:
        _refuse_unless_timed(cells, fields, layout)
    if layout.marked and unsettled[:-1].any():
        doubts.append(f"No column marks terminations, so episodes count as truncated. {SETTLE}")
    return np.zeros_like(unsettled)


def _refuse_unless_timed(cells: Cells, fields: dict[str, list[str]], layout: Layout) -> None:
    """Taking episodes for truncated costs their last rewards, so it needs signs of a time limit."""
    if not layout.marked:
        raise ValueError(
            "No column holds next observations, episode ids or end flags. Add one or map it with "
            "`columns`; if the rows are one unbroken run, pass ends='truncated'."
        )
    lengths = layout.lengths[layout.last]
    rewards = cells.scalars(fields["rewards"][0]).values[layout.steps]
    only_at_ends = len(np.unique(rewards[~layout.last])) <= 1 < len(np.unique(rewards))
    if only_at_ends or lengths.min() < lengths.max():
        raise ValueError(
            f"How the {len(lengths):,} episodes of {lengths.min():,} to {lengths.max():,} steps "
            f"ended is ambiguous: no column marks terminations or truncations. {SETTLE}"
        )


def _looks_timed(lengths: np.ndarray, terminated: np.ndarray) -> bool:
    """Whether terminations pile up at the greatest length, as they do at a time limit."""
    top, below = (int((terminated == lengths.max() - gap).sum()) for gap in (0, 1))
    return bool(lengths.max() > 1 and top >= 10 and top > 3 * below)


def step_flags(cells: Cells, name: str, layout: Layout) -> np.ndarray:
    """(n,) a column of end flags at each step, refused if one is set inside an episode."""
    values, blank = cells.flags(name)
    if blank[layout.steps].any():
        cells.refuse(name, among(blank, layout.steps), "a flag must be 0, 1, true or false.")
    # A row that holds only the final observation may carry its episode's flag.
    flags = values[layout.steps] | (
        layout.last & (layout.following >= 0) & values[layout.following]
    )
    if (early := flags & ~layout.last).any():
        cells.refuse(
            name,
            among(values, layout.steps[early]),
            "yet more rows of that episode follow. Remove padding after its end; if ids repeat, "
            "list the columns that tell episodes apart, as in columns={'episode_ids': ['run', "
            "'episode']}, or pass None there to go by the flags.",
        )
    return np.asarray(flags)


def among(where: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """`where`, cleared outside `rows`."""
    chosen = np.zeros_like(where)
    chosen[rows] = where[rows]
    return chosen


def _marked_ends(cells: Cells, fields: dict[str, list[str]], order: np.ndarray) -> np.ndarray:
    """The last rows of episodes, in `order`, in a file without ids."""
    last = np.zeros(cells.count, dtype=bool)
    for name in ("final_rows",) if "final_rows" in fields else FLAGS:
        if name in fields:
            last |= cells.flags(fields[name][0]).values[order]
    if "next_observations" not in fields:
        # A final observation belongs to the episode whose flag stands just above it.
        final = cells.columns[fields["rewards"][0]].blank[order]
        last = (last & ~np.r_[final[1:], False]) | (final & np.r_[False, last[:-1]])
    if "episode_starts" in fields:
        last[:-1] |= cells.flags(fields["episode_starts"][0]).values[order[1:]]
    if "steps" in fields:
        name = fields["steps"][0]
        steps = _filled_order(cells, name)
        restarts = np.r_[np.diff(steps[order]) <= 0, False]
        stray = order[np.r_[False, restarts[:-1]] & (steps[order] != steps.min())]
        if "next_observations" not in fields:
            if len(stray):
                problem = "it is out of order. Add a column of episode ids."
                cells.refuse(name, among(np.ones_like(last), stray), problem)
            _refuse_gaps(cells, name, steps, order, restarts | last)
        if not len(stray):
            last |= restarts
    return last


def _sorted_rows(cells: Cells, fields: dict[str, list[str]], ids: np.ndarray) -> np.ndarray:
    """Episodes in the order of their first rows, each by step, by time, or as in the file."""
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    episodes = first[inverse]
    names = fields.get("steps") or fields.get("times")
    if not names:
        return np.argsort(episodes, kind="stable")
    steps = _filled_order(cells, names[0])
    order = np.lexsort((steps, episodes))
    last = np.r_[np.diff(episodes[order]) != 0, True]
    repeated = ~last[:-1] & (np.diff(steps[order]) == 0)
    if repeated.any():
        cells.refuse(
            names[0],
            among(np.ones_like(last), order[1:][repeated]),
            "so does another row of that episode. Remove the duplicate; if ids repeat, list the "
            "columns that tell episodes apart, as in columns={'episode_ids': ['run', 'episode']}.",
        )
    if "steps" in fields and "next_observations" not in fields:
        _refuse_gaps(cells, names[0], steps, order, last)
    return order


def _filled_order(cells: Cells, name: str) -> np.ndarray:
    values, blank = cells.order(name)
    if blank.any():
        cells.refuse(name, blank, "every row needs its place in time. Fill it in.")
    return values.astype(np.int64) if values.dtype.kind in "bu" else values


def _refuse_gaps(
    cells: Cells, name: str, steps: np.ndarray, order: np.ndarray, last: np.ndarray
) -> None:
    """Across a missing step, the next row's observation is not the next observation."""
    strides = np.diff(steps[order])[~last[:-1]]
    if len(strides) and (gaps := strides > 1.5 * strides.min()).any():
        cells.refuse(
            name,
            among(np.ones_like(last), order[1:][~last[:-1]][gaps]),
            "the step before it is missing. Restore that row or, if steps are merely uneven, pass "
            f"columns={{'steps': None, 'times': {name!r}}}.",
        )


def _final_rows(
    cells: Cells, fields: dict[str, list[str]], order: np.ndarray, last: np.ndarray
) -> np.ndarray:
    """The rows, in `order`, that close an episode with an observation but no action or reward."""
    if "next_observations" in fields:
        return np.zeros_like(last)
    if "final_rows" in fields:
        final = cells.flags(fields["final_rows"][0]).values[order]
    else:
        names = (*fields["rewards"], *fields.get("actions", ()))
        final = np.logical_and.reduce([cells.columns[name].blank[order] for name in names])
        # One blank reward is a fault; the convention shows in every episode that has an end.
        ended = last.copy()
        for name in FLAGS[:1] if FLAGS[0] in fields else ():
            ended &= ~cells.flags(fields[name][0]).values[order] | final
        if not final[ended].all() or (final.sum() == 1 and "actions" not in fields):
            return np.zeros_like(last)
    return np.asarray(final & last & ~np.r_[True, last[:-1]])
