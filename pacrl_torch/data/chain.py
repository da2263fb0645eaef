"""A bounded sample of a log that holds the ends of its episodes, for the checks of resets."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from .dependence import row_codes

if TYPE_CHECKING:
    from .transitions import Transitions

MAX_SCANNED = 2**23  # rows in which episodes are looked for
MAX_ROWS, MAX_NUMBERS = 2**16, 2**21  # what is kept of them


@dataclass
class Chain:
    """Rows in episode order.

    The earliest episodes are ``whole``, and later ones have only their first and last rows.
    ``order`` gives each position's row, and ``lengths`` is for each episode.
    """

    order: np.ndarray
    before: np.ndarray
    after: np.ndarray
    actions: np.ndarray
    unpaid: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    last: np.ndarray
    whole: np.ndarray
    lengths: np.ndarray
    derived: bool

    @classmethod
    def of(cls, data: "Transitions", derived: bool) -> "Chain":
        room = max(min(MAX_ROWS, MAX_NUMBERS // max(data.observations[0].numel(), 1)), 2)
        order, firsts, lengths = _episodes(data[:MAX_SCANNED], room // 2)
        counts = np.clip(room - (lengths.cumsum() - lengths), 0, lengths)  # of the whole part
        sizes = np.maximum(counts, np.minimum(lengths, 2))
        steps = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
        last = steps == (sizes - 1).repeat(sizes)
        steps[last] = lengths - 1
        order = order[firsts.repeat(sizes) + steps]
        data = data[torch.from_numpy(order)].to("cpu")
        before, after = (
            states.reshape(len(data), -1).double().numpy()
            for states in (data.observations, data.next_observations)
        )
        actions = np.zeros(len(data), dtype=np.int64)
        if data.actions is not None and not data.actions.is_floating_point():
            actions = row_codes(data.actions.reshape(len(data), -1).double().numpy())
        flags = (flag.numpy() for flag in (data.rewards == 0, data.terminations, data.truncations))
        unpaid, terminated, truncated = flags
        whole = steps < counts.repeat(sizes)
        return cls(
            order,
            before,
            after,
            actions,
            unpaid,
            terminated,
            truncated,
            last,
            whole,
            lengths,
            derived,
        )

    @cached_property
    def firsts(self) -> np.ndarray:
        return np.flatnonzero(np.r_[True, self.last[:-1]])

    @cached_property
    def ends(self) -> np.ndarray:
        return np.r_[self.firsts[1:], len(self.last)] - 1

    @cached_property
    def later(self) -> np.ndarray:
        """The rows that do not begin an episode."""
        return np.flatnonzero(~self.last[:-1] & self.whole[1:]) + 1

    @cached_property
    def inner(self) -> np.ndarray:
        """The rows that neither begin nor end an episode."""
        return self.later[~self.last[self.later]]

    @cached_property
    def codes(self) -> np.ndarray:
        """(2, n) a number for each row's state, and for its next one."""
        return row_codes(np.concatenate([self.before, self.after])).reshape(2, -1)

    @cached_property
    def moves(self) -> np.ndarray:
        return np.asarray(self.after - self.before)

    @cached_property
    def recur(self) -> bool:
        """Whether states are few enough to be compared by equality, and not by distance."""
        return 2 * len(np.unique(self.codes[0, self.whole])) <= self.whole.sum()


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
