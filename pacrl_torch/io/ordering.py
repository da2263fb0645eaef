"""Which rows of a log belong together, and in what order."""

import numpy as np

from .cells import Cells, among
from .columns import Fields
from .options import Options

REPEATS = (
    "If ids repeat, list the columns that tell episodes apart, as in columns={'episode_ids': "
    "['run', 'episode']}, where 'source_file' stands for a row's shard; or pass episodes='blocks' "
    "if each episode's rows are adjacent."
)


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
    if options.episodes != "blocks":
        return ids
    begins = (np.diff(ids) != 0) | (np.diff(cells.rows) != 1)
    for name in fields.get("files", ()):
        begins |= cells.columns[name].values[1:] != cells.columns[name].values[:-1]
    return np.maximum.accumulate(np.where(np.r_[True, begins], cells.rows, 0))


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
        problem = f"so does another row of that episode. Remove the duplicate. {REPEATS}"
        cells.refuse(names[0], among(np.ones_like(last), order[1:][tied]), problem)
    return order, last
