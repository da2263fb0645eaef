"""Which rows of a log belong to one episode, and in what order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..data.hashing import row_keys
from .columns import FLAGS
from .raw import RawLog, RepeatedIdsError, gather

ALL_ENDS = ("truncations", "dones", "episode_starts", "final_rows", "steps")  # these mark every end


@dataclass
class Layout:
    """The rows of a log, arranged in episodes.

    Attributes:
        steps: (n,) the rows that are steps, episode by episode.
        last: (n,) whether each is the last of its episode.
        following: (n,) the row that holds the observation after each; -1 if none does.
        ids: (n,) episode ids, if the file or the options give them.
        marked: whether anything in the file shows where episodes end.
    """

    steps: np.ndarray
    last: np.ndarray
    following: np.ndarray
    ids: np.ndarray | None
    marked: bool

    @cached_property
    def lengths(self) -> np.ndarray:
        """(n,) the number of steps of its episode that each step completes."""
        return positions(self.last) + 1

    @cached_property
    def owners(self) -> np.ndarray:
        """(n,) the episode of each step, counted from 0."""
        return np.cumsum(self.last) - self.last


def positions(last: np.ndarray) -> np.ndarray:
    """The position of each row in its episode."""
    index = np.arange(len(last))
    return index - np.maximum.accumulate(index * np.r_[True, last[:-1]])


def since(marks: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Whether each row, or an earlier one of its episode, is marked."""
    index = np.arange(len(marks))
    return np.maximum.accumulate(np.where(marks, index, -1)) >= index - positions(last)


def same_states(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(n,) whether two arrays of states agree in each row."""
    return (first == second).all(tuple(range(1, first.ndim)))


def looks_timed(lengths: np.ndarray, chosen: np.ndarray) -> bool:
    """Whether the ``chosen`` lengths pile up at the greatest one, as they do at a time limit."""
    top, below = (int((chosen == lengths.max() - gap).sum()) for gap in (0, 1))
    return bool(lengths.max() > 1 and top >= 10 and top > 3 * below)


def arrange(log: RawLog, states: np.ndarray, after: np.ndarray | None) -> Layout:
    """Sort the rows into episodes, and set apart those that hold only a final observation.

    ``states`` and ``after`` are each row's observation and, if the file has it, the next one.
    """
    order, last, ids = sort_rows(log)
    marked, chains = True, log.options.episodes == "chains"
    if ids is None:
        ends, jumps = _marked_ends(log, order), None
        marked, last = bool(chains or ends.any() or last[:-1].any()), last | ends
        if after is not None and (chains or log.options.time_limit):
            jumps = np.r_[~same_states(after[order[:-1]], states[order[1:]]), True]
        if chains and jumps is None:
            raise ValueError("episodes='chains' needs next observations: map their column.")
        if chains:
            last |= jumps
        elif log.options.time_limit:
            last |= _unmarked_limits(log, log.options.time_limit, last, jumps, states[order])
    elif log.has("steps") and after is None:
        _refuse_gaps(log, order, last)
    following = np.where(last, -1, np.r_[order[1:], -1])
    if after is None:
        keep = ~(_final_rows(log, order, last) & last & ~np.r_[True, last[:-1]])
        order, last, following = (
            order[keep],
            (last | np.r_[~keep[1:], False])[keep],
            following[keep],
        )
    return Layout(order, last, following, None if ids is None else ids[order], marked)


def sort_rows(log: RawLog) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """`gather` each episode or, without ids, each run: by step, by time, or as in the file.

    The third array is each row's episode, if the file or the options name it.
    """
    ids = _episode_ids(log)
    keys = log.ids(log.names("runs", "cluster_ids")) if ids is None else ids
    field = "steps" if log.has("steps") and ids is not None else "times"
    if not log.has(field):
        return *gather(keys), ids
    clock = log.order(log.name(field), log.options.time_format if field == "times" else None)
    order, last = gather(keys, clock)
    tied = ~last[:-1] & (np.diff(clock[order]) == 0)
    shuffled = (~last[:-1] & (np.diff(order) < 0)).any()
    if tied.any() and (ids is not None or shuffled):
        problem = "so does another row of that episode. Remove the duplicate."
        log.refuse(log.name(field), order[1:][tied], problem, RepeatedIdsError)
    return order, last, ids


def _episode_ids(log: RawLog) -> np.ndarray | None:
    rule = log.options.episodes
    if not log.has("episode_ids"):
        if rule in ("ids", "blocks"):
            raise ValueError(f"episodes={rule!r} needs episode ids: map them in `columns`.")
        return log.rows if rule == "rows" else None
    if rule in ("rows", "chains"):
        raise ValueError(
            f"Both episodes={rule!r} and {log.name('episode_ids')!r} say what an episode is. "
            "Leave out the option, or map that column to 'cluster_ids'."
        )
    ids = log.ids(log.names("episode_ids"))
    if rule == "blocks":  # each goes by the number of its first row
        order, last = log.by("runs")
        ends = last[:-1] | ~log.adjacent(order)
        for column in (ids, *(log.columns[name].values for name in log.names("files"))):
            ends |= column[order[1:]] != column[order[:-1]]
        begins = np.r_[True, ends]
        ids[order] = log.rows[order[begins]][begins.cumsum() - 1]
    return ids


def _marked_ends(log: RawLog, order: np.ndarray) -> np.ndarray:
    """The last rows of episodes, in `order`, in a file without ids."""
    last = (log.flagged("final_rows") if log.has("final_rows") else log.flagged(*FLAGS))[order]
    derived = not log.has("next_observations")
    if derived and not log.options.late_rewards:
        # A final observation belongs to the episode whose flag stands just above it.
        final = _actless(log)[order]
        last = (last & ~np.r_[final[1:], False]) | (final & np.r_[False, last[:-1]])
    last[:-1] |= log.flagged("episode_starts")[order[1:]]
    if log.has("steps"):
        steps = log.order(log.name("steps"))[order]
        restarts = np.r_[np.diff(steps) <= 0, False]
        stray = order[1:][restarts[:-1] & (steps[1:] != steps.min())]
        if derived:
            problem = "it is out of order. Add a column of episode ids."
            log.refuse_any(log.name("steps"), stray, problem)
            _refuse_gaps(log, order, restarts | last)
        if not len(stray):
            last |= restarts
    return last


def _unmarked_limits(
    log: RawLog, limit: int, last: np.ndarray, jumps: np.ndarray | None, states: np.ndarray
) -> np.ndarray:
    """The rows at which a time limit ends an episode that nothing in the file ends.

    There are none if the file shows that its episodes run on, which `endings` then refuses.
    """
    lengths = positions(last) + 1
    cuts = ~last & (lengths % limit == 0)
    if jumps is None:
        timed = looks_timed(lengths[last], lengths[last])
        run_on = log.has(*ALL_ENDS) or (
            timed if log.has("terminations") else log.has("cluster_ids")
        )
    elif not (cuts & ~jumps).any() or log.options.resets == "same_step":
        run_on = False
    else:  # the chain may hold across a true end by chance, but only at a first state
        joints, firsts = (states[np.r_[False, rows[:-1]]] for rows in (cuts & ~jumps, last | jumps))
        novel = ~np.isin(row_keys(joints), row_keys(np.concatenate([firsts, states[:1]])))
        run_on = len(firsts) > 0 and novel.sum() > cuts.sum() / 4
        run_on |= log.has(*ALL_ENDS) and not jumps[cuts].any()
    return cuts & (not run_on)


def _refuse_gaps(log: RawLog, order: np.ndarray, last: np.ndarray) -> None:
    """Across a missing step, the next row's observation is not the next observation."""
    name = log.name("steps")
    if len(strides := np.diff(log.order(name)[order])[~last[:-1]]):
        problem = (
            "the step before it is missing. Restore that row or, if steps are merely uneven, pass "
            f"columns={{'steps': None, 'times': {name!r}}}."
        )
        log.refuse_any(name, order[1:][~last[:-1]][strides > 1.5 * strides.min()], problem)


def _actless(log: RawLog) -> np.ndarray:
    return np.all([log.columns[name].blank for name in log.names("rewards", "actions")], axis=0)


def _final_rows(log: RawLog, order: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The rows, in `order`, that would close an episode with an observation alone."""
    if log.options.late_rewards:
        return last
    if log.has("final_rows"):
        return log.flagged("final_rows")[order]
    final = _actless(log)[order]
    # One blank reward is a fault; the convention shows in every episode that needs such a row.
    shown = final[last & ~log.flagged("terminations")[order]].all()
    return final & shown & (final.sum() > 1 or log.has("actions"))
