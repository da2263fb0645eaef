"""A bounded sample of a log that holds the ends of its episodes, for the checks of resets."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from .hashing import row_keys

if TYPE_CHECKING:
    from .transitions import Transitions

MAX_SCANNED = 2**23  # rows in which episodes are looked for
MAX_ROWS, MAX_NUMBERS = 2**15, 2**21  # what is kept of them


class Chain:
    """Rows in episode order. Positions refer to this order.

    Attributes:
        order: (n,) the row of the data at each position.
        whole: (n,) true in the earliest episodes. Later ones have only their first and last rows.
        firsts, ends, lengths: (episodes,) the first and last position, and the full length.
        later, inner: the whole positions that begin no episode, and those that end none either.
        derived: whether next observations were taken from the following rows.
    """

    def __init__(self, data: "Transitions", derived: bool) -> None:
        room = max(min(MAX_ROWS, MAX_NUMBERS // max(data.observations[0].numel(), 1)), 2)
        order, firsts, lengths = _episodes(data[:MAX_SCANNED], room // 2)
        counts = np.clip(room - (lengths.cumsum() - lengths), 0, lengths)  # of the whole part
        sizes = np.maximum(counts, np.minimum(lengths, 2))
        self.firsts, self.ends, self.lengths = sizes.cumsum() - sizes, sizes.cumsum() - 1, lengths
        steps = np.arange(sizes.sum()) - self.firsts.repeat(sizes)
        self.last = steps == (sizes - 1).repeat(sizes)
        steps[self.ends] = lengths - 1
        self.order, self.whole = order[firsts.repeat(sizes) + steps], steps < counts.repeat(sizes)
        self.later = np.flatnonzero(~self.last[:-1] & self.whole[1:]) + 1
        self.inner, self.derived = self.later[~self.last[self.later]], derived

        def sample(field: torch.Tensor) -> np.ndarray:
            rows = field.index_select(0, torch.as_tensor(self.order, device=field.device))
            return rows.cpu().double().numpy().reshape(len(rows), -1)

        self.before, self.after = sample(data.observations), sample(data.next_observations)
        self.terminated = sample(data.terminations)[:, 0] != 0
        self.truncated = sample(data.truncations)[:, 0] != 0
        self.unpaid = sample(data.rewards)[:, 0] == 0
        self.actions = np.zeros((len(steps), 1))  # only discrete ones count
        if data.actions is not None and not data.actions.is_floating_point():
            self.actions = sample(data.actions)

    @cached_property
    def keys(self) -> tuple[np.ndarray, np.ndarray]:
        """(n,) a hash of each position's state, and of its next one."""
        return row_keys(self.before), row_keys(self.after)

    @cached_property
    def recur(self) -> bool:
        """Whether states are few enough to be compared by equality, and not by distance."""
        keys = np.sort(self.keys[0][self.whole])
        return 2 * (int(np.count_nonzero(np.diff(keys))) + 1) <= len(keys)

    def moves(self, positions: np.ndarray) -> np.ndarray:
        """The change of state at these positions."""
        return self.after[positions] - self.before[positions]


def _episodes(data: "Transitions", most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An order of the rows, and the first positions and lengths of the earliest episodes in it."""
    if data.episode_ids is None:
        order, last = np.arange(len(data)), (data.terminations | data.truncations).numpy(force=True)
    else:
        ids = data.episode_ids.numpy(force=True)
        order = ids.argsort(kind="stable")
        last = np.r_[np.diff(ids[order]) != 0, True]
    firsts = np.flatnonzero(np.r_[True, last[:-1]])
    earliest = order[firsts].argsort(kind="stable")[:most]
    return order, firsts[earliest], np.diff(firsts, append=len(data))[earliest]
