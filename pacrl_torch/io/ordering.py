"""Which rows of a log belong together, and in what order."""

import numpy as np

from .cells import Cells, among
from .columns import Fields
from .options import Options

FLAGS = ("terminations", "truncations", "dones")


class RepeatedIdsError(ValueError):
    """A fault that an id shared by several episodes would explain. `assemble` adds remedies."""


def flagged(cells: Cells, fields: Fields, kinds: tuple[str, ...] = FLAGS) -> np.ndarray:
    """The rows in which an end flag of one of these kinds is set."""
    flags = [cells.flags(name).values for kind in kinds for name in fields.get(kind, ())]
    return np.asarray(np.logical_or.reduce([np.zeros(cells.count, dtype=bool), *flags]))


def episode_ids(cells: Cells, fields: Fields, options: Options) -> np.ndarray | None:
    """The episode of each row, if the file or the options name it."""
    named = "episode_ids" in fields
    if options.episodes in ("rows", "chains") and named:
        raise ValueError(
            f"Both episodes={options.episodes!r} and {fields['episode_ids'][0]!r} say what an "
            "episode is. Leave out the option, or map that column to 'cluster_ids'."
        )
    if options.episodes in ("ids", "blocks") and not named:
        raise ValueError(f"episodes={options.episodes!r} needs episode ids: map them in `columns`.")
    if not named:
        return cells.rows if options.episodes == "rows" else None
    ids = cells.ids(fields["episode_ids"])
    return _blocks(cells, fields, ids) if options.episodes == "blocks" else ids


def _blocks(cells: Cells, fields: Fields, ids: np.ndarray) -> np.ndarray:
    """The first row of each row's block: rows with one id and file, adjacent within their run."""
    order, last = gather(cells.ids(fields["runs"]) if "runs" in fields else 0 * cells.rows)
    ends = last[:-1] | (np.diff(ids[order]) != 0) | (np.diff(run_places(cells, fields, order)) != 1)
    for name in fields.get("files", ()):
        files = cells.columns[name].values[order]
        ends |= files[1:] != files[:-1]
    begins, blocks = np.r_[True, ends], np.empty_like(cells.rows)
    blocks[order] = cells.rows[order[begins]][begins.cumsum() - 1]
    return blocks


def run_places(cells: Cells, fields: Fields, order: np.ndarray) -> np.ndarray:
    """Numbers that rise by 1 from a row to the next of its run. ``order`` goes run by run."""
    if "run_rows" in fields:  # a stream's batch holds only some rows of each run
        return np.asarray(cells.scalars(fields["run_rows"][0]).values[order])
    return np.arange(cells.count) if "runs" in fields else cells.rows[order]


def gather(keys: np.ndarray, clock: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The rows, key by key in the order of their first rows, and which is the last of its key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    owners = first[inverse]
    order = np.argsort(owners, kind="stable") if clock is None else np.lexsort((clock, owners))
    return order, np.r_[np.diff(owners[order]) != 0, True]


def sort_rows(
    cells: Cells, fields: Fields, options: Options, ids: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """`gather` each episode or, without ids, each run: by step, by time, or as in the file."""
    keys, names = ids, fields.get("steps") or fields.get("times")
    if keys is None:
        runs = [*fields.get("runs", ()), *fields.get("cluster_ids", ())]
        keys, names = cells.ids(runs) if runs else np.zeros(cells.count), fields.get("times")
    if not names:
        return gather(keys)
    clock = cells.order(names[0], options.time_format if names == fields.get("times") else None)
    order, last = gather(keys, clock)
    tied = ~last[:-1] & (np.diff(clock[order]) == 0)
    shuffled = (~last[:-1] & (np.diff(order) < 0)).any()
    if tied.any() and (ids is not None or shuffled):
        problem = "so does another row of that episode. Remove the duplicate."
        cells.refuse(
            names[0], among(np.ones_like(last), order[1:][tied]), problem, RepeatedIdsError
        )
    return order, last
