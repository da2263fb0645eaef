"""Where the episodes of a log start and end."""

from dataclasses import dataclass

import numpy as np

from ..data.dependence import row_codes
from .cells import Cells, among
from .columns import Fields
from .options import Options
from .ordering import FLAGS, episode_ids, sort_rows

ALL_ENDS = {"truncations", "dones", "episode_starts", "final_rows", "steps"}  # these mark every end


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

    @property
    def lengths(self) -> np.ndarray:
        """(n,) the number of steps of its episode that each step completes."""
        return positions(self.last) + 1


def positions(last: np.ndarray) -> np.ndarray:
    """The position of each row in its episode."""
    index = np.arange(len(last))
    return index - np.maximum.accumulate(np.where(np.r_[True, last[:-1]], index, 0))


def arrange(
    cells: Cells, fields: Fields, options: Options, states: np.ndarray, after: np.ndarray | None
) -> Layout:
    """Sort the rows into episodes, and set apart those that hold only a final observation.

    ``states`` and ``after`` are each row's observation and, if the file has it, the next one.
    """
    ids, marked = episode_ids(cells, fields, options), True
    order, last = sort_rows(cells, fields, options, ids)
    if ids is None:
        last[-1] = False
        last |= _marked_ends(cells, fields, options, order)
        marked = bool(last.any()) or options.episodes == "chains"
        last[-1], jumps = True, None
        if after is not None and (options.time_limit or options.episodes):
            unequal = after[order[:-1]] != states[order[1:]]
            jumps = np.r_[unequal.any(tuple(range(1, unequal.ndim))), True]
        if options.episodes == "chains":
            if jumps is None:
                raise ValueError("episodes='chains' needs next observations: map their column.")
            last |= jumps
        elif options.time_limit:
            last |= _unmarked_limits(fields, options, last, jumps, states[order])
    elif "steps" in fields and after is None:
        _refuse_gaps(cells, fields["steps"][0], cells.order(fields["steps"][0]), order, last)
    following = np.where(last, -1, np.r_[order[1:], -1])
    keep = ~_final_rows(cells, fields, options, order, last)
    last = last | np.r_[~keep[1:], False]
    order = order[keep]
    return Layout(order, last[keep], following[keep], None if ids is None else ids[order], marked)


def looks_timed(lengths: np.ndarray, chosen: np.ndarray) -> bool:
    """Whether the ``chosen`` lengths pile up at the greatest one, as they do at a time limit."""
    top, below = (int((chosen == lengths.max() - gap).sum()) for gap in (0, 1))
    return bool(lengths.max() > 1 and top >= 10 and top > 3 * below)


def _unmarked_limits(
    fields: Fields, options: Options, last: np.ndarray, jumps: np.ndarray | None, states: np.ndarray
) -> np.ndarray:
    """The rows at which `time_limit` ends an episode that nothing in the file ends.

    There are none if the file shows that its episodes run on, which `endings` then refuses.
    """
    assert options.time_limit is not None
    lengths = positions(last) + 1
    cuts = ~last & (lengths % options.time_limit == 0)
    if jumps is None:
        whole = "cluster_ids" in fields and "terminations" not in fields
        run_on = bool(whole or fields.keys() & ALL_ENDS) or (
            "terminations" in fields and looks_timed(lengths[last], lengths[last])
        )
    elif not (cuts & ~jumps).any() or options.resets == "same_step":
        run_on = False
    else:  # the chain may hold across a true end by chance, but only at a first state
        joints, firsts = (states[np.r_[False, rows[:-1]]] for rows in (cuts & ~jumps, last | jumps))
        both = np.concatenate([joints, firsts, states[:1]])
        codes = row_codes(both.reshape(len(both), -1).astype(np.float64))
        novel = ~np.isin(codes[: len(joints)], codes[len(joints) :])
        run_on = len(firsts) > 0 and novel.sum() > cuts.sum() / 4
        run_on |= bool(fields.keys() & ALL_ENDS) and not jumps[cuts].any()
    return np.zeros_like(cuts) if run_on else cuts


def _marked_ends(cells: Cells, fields: Fields, options: Options, order: np.ndarray) -> np.ndarray:
    """The last rows of episodes, in `order`, in a file without ids."""
    last = np.zeros(cells.count, dtype=bool)
    for field in ("final_rows",) if "final_rows" in fields else FLAGS:
        for name in fields.get(field, ()):
            last |= cells.flags(name).values[order]
    if "next_observations" not in fields and not options.late_rewards:
        # A final observation belongs to the episode whose flag stands just above it.
        final = _actless(cells, fields)[order]
        last = (last & ~np.r_[final[1:], False]) | (final & np.r_[False, last[:-1]])
    if "episode_starts" in fields:
        last[:-1] |= cells.flags(fields["episode_starts"][0]).values[order[1:]]
    if "steps" in fields:
        name = fields["steps"][0]
        steps = cells.order(name)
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


def _actless(cells: Cells, fields: Fields) -> np.ndarray:
    names = (*fields["rewards"], *fields.get("actions", ()))
    return np.asarray(np.logical_and.reduce([cells.columns[name].blank for name in names]))


def _final_rows(
    cells: Cells, fields: Fields, options: Options, order: np.ndarray, last: np.ndarray
) -> np.ndarray:
    """The rows, in `order`, that close an episode with an observation but no action or reward."""
    if "next_observations" in fields:
        return np.zeros_like(last)
    if options.late_rewards:
        final = last
    elif "final_rows" in fields:
        final = cells.flags(fields["final_rows"][0]).values[order]
    else:
        final = _actless(cells, fields)[order]
        # One blank reward is a fault; the convention shows in every episode that has an end.
        ended = last.copy()
        for name in FLAGS[:1] if FLAGS[0] in fields else ():
            ended &= ~cells.flags(fields[name][0]).values[order] | final
        if not final[ended].all() or (final.sum() == 1 and "actions" not in fields):
            return np.zeros_like(last)
    return np.asarray(final & last & ~np.r_[True, last[:-1]])
