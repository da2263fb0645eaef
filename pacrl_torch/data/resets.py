"""Check the end flags, the ids and the chain of observations against each other.

A log can put a reset in the wrong place and still look well formed. Each such fault makes the rows
around the ends of episodes unlike what independent episodes of a Markov process give, and only
strong evidence of that is refused. The checks read a bounded number of rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from .dependence import depends, exceeds, row_codes

if TYPE_CHECKING:
    from .transitions import Transitions

MAX_SCANNED = 2**23  # rows in which episodes are looked for
MAX_ROWS, MAX_NUMBERS = 2**16, 2**21  # what is kept of them
FEWEST = 5  # episodes that must show a fault

FAULTS = {
    "next_step": (
        "Row {row} only resets the environment, as do the rows after other ends: it starts where "
        "an episode ended and has no reward. Gymnasium's vector environments log such rows. Drop "
        "them, or load with resets='next_step'."
    ),
    "same_step": (
        "The next observation of row {row}, as of other truncated rows, is the first of a new "
        "episode, not the final one. Log the final observation, or load with resets='same_step'."
    ),
    "late": (
        "The end flag of row {row}, like the others, stands on the first row of the next episode, "
        "as in CleanRL's buffers. Move the flags up, or map their column to 'episode_starts'."
    ),
    "stuck": (
        "The termination flag stays on in row {row}, and after other terminations, with no reset "
        "between. Drop those rows, or load with resets='at_truncation' if the environment ran on "
        "until its time limit, or resets='after_last_flag' if it was reset when the flag went off."
    ),
}


def check_resets(
    data: "Transitions",
    *,
    derived: bool = False,
    named: bool = True,
    runs: np.ndarray | None = None,
) -> None:
    """Refuse data whose episodes do not begin and end where its flags and ids say.

    Args:
        data: the rows, each episode's in order.
        derived: whether next observations were taken from the following rows, so that they say
            nothing about the ends.
        named: whether the episode ids were logged, and not made from the flags.
        runs: (n,) the environment of each row, if that is known.
    """
    if len(data) < FEWEST or len((chain := _Chain.of(data, derived)).firsts) < FEWEST:
        return
    found = {
        "stuck": None if derived and named else chain.stuck_flag(),
        "late": chain.late_flag() if derived and not named else None,
        "next_step": chain.reset_row(None if runs is None else runs[chain.order[chain.firsts]]),
        "same_step": None if derived else chain.reset_as_next(),
    }
    for fault, position in found.items():
        if position is not None:
            row = int(chain.order[position])
            cause = FAULTS[fault].format(row=row if data.file_rows is None else data.file_rows[row])
            raise ValueError(f"{cause} If the rows are right, pass resets='as_logged'.")


@dataclass
class _Chain:
    """Rows in episode order. Each test returns the position of a faulty row, or None.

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
    def of(cls, data: "Transitions", derived: bool) -> "_Chain":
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

    def stuck_flag(self) -> int | None:
        """Independent episodes end at once equally often, however the one before ended."""
        ends, firsts = self.ends[:-1], self.firsts[1:]
        ended, instant = self.terminated[ends] & ~self.truncated[ends], self.terminated[firsts]
        arrived = ended & (self.firsts[:-1] < ends)
        if (suspects := arrived & instant).sum() < max(FEWEST, arrived.sum() / 2):
            return None
        chained = (self.after[ends] == self.before[firsts]).all(1)
        if not self.derived and chained[ended].mean() < 0.9:
            return None
        stuck = any(exceeds(instant[arrived], instant[kind]) for kind in (~ended, ended & ~arrived))
        if not stuck and not self.recur:  # or they begin next to where their predecessors ended
            here, there = self.before[ends[ended & instant]], self.before[firsts[ended & instant]]
            strangers = np.random.default_rng(0).permutation(there)
            gain = np.abs(here - strangers).sum(1) - np.abs(here - there).sum(1)
            stuck = exceeds(gain > 0, gain < 0, gap=0.8)
        return int(firsts[suspects][0]) if stuck else None

    def late_flag(self) -> int | None:
        """A reset leaps from the flagged row, not into it."""
        ended = self.terminated[self.ends] & self.whole[self.ends] & (self.lengths > 1)
        ends = self.ends[:-1][ended[:-1]]
        if len(ends) < FEWEST or self.recur or not len(self.inner):
            return None
        into, out_of = (
            self._far(self.before[rows + 1] - self.before[rows], 0.5, 3)
            for rows in (ends - 1, ends)
        )
        return int(ends[0]) if exceeds(into, out_of, gap=0.7) else None

    def reset_row(self, runs: np.ndarray | None) -> int | None:
        """A row that only resets has no reward, and leaps from a final state to a first one.

        The first episode of each of the ``runs`` has no such row, and so stands out from the rest.
        """
        firsts = self.firsts
        idle = self.unpaid[firsts] & ~self.terminated[firsts] & ~self.truncated[firsts]
        if idle.sum() < max(FEWEST - 2, len(firsts) / 2):
            return None
        follows, share, certain = np.ones_like(idle), 1.0, False
        if not self.derived:
            finals = self.ends[(self.terminated | self.truncated)[self.ends]]
            follows, share, certain = self._resumed(finals)
        if follows.sum() < FEWEST - 2 or (self.recur and share < 0.8):
            return None
        if self.recur:
            # An end may come from a clock that the states do not show, so last rows seldom count.
            others = self.later if certain else self.inner
            suspects = firsts[follows if certain else follows & ~self.last[firsts]]
            if self._leap(suspects, others, firsts[follows & idle], self.unpaid):
                return int(firsts[follows & idle][-1])
            signs = [self._leaves_final_state(idle)]
        elif len(self.inner) and (self.derived or idle[follows].all()):
            signs = [
                idle & self._far(self.moves[firsts]),
                idle & (self.unpaid[self.inner].mean() < 0.5),
            ]
        else:
            return None
        for sign in (sign for sign in signs if sign.mean() >= 0.5):
            if self.derived:  # the chance that those which stand out are the ones that come first
                openers = [0] if runs is None else np.unique(runs, return_index=True)[1]
                leading = max(sign.argmax(), len(openers) * (not sign[openers].any()))
                stands_out = (1 - sign.mean()) ** leading <= 0.03
            else:
                stands_out = (self.recur or (~sign & ~follows).any()) and sign[
                    follows
                ].mean() >= 0.6
            if stands_out:
                return int(firsts[sign][0])
        return None

    def reset_as_next(self) -> int | None:
        """A time limit does not change where a step leads."""
        lengths, cut = self.lengths, ~self.terminated[self.ends]
        limit = np.bincount(lengths[cut], minlength=1).argmax()
        suspects = self.ends[cut & (lengths == limit)]
        if (lengths > limit).any():  # no time limit, so only an unbroken chain is suspicious
            suspects = self.ends[cut] if self._resumed(self.ends[cut])[2] else suspects[:0]
        if len(suspects) < FEWEST:
            return None
        follows, share, _ = self._resumed(suspects)
        if follows.sum() < FEWEST - 1:
            return None
        others = ~self.terminated & self.whole
        others[suspects] = False
        if self.recur:
            leaps = share >= 0.8 and self._leap(
                suspects, np.flatnonzero(others), suspects, self.terminated
            )
        else:
            fresh = ~np.isin(self.codes[1, suspects], self.codes[0, self.firsts])
            leaps = len(self.inner) > 0 and self._far(self.moves[suspects[~fresh]]).mean() >= 0.75
        return int(suspects[0]) if leaps else None

    def _resumed(self, ends: np.ndarray) -> tuple[np.ndarray, float, bool]:
        """Match the states that ``ends`` led to with first states.

        Returns which episodes begin in such a state, the share of ``ends`` that get a partner, and
        whether they match beyond chance: as a whole, or each with the episode after it.
        """
        codes = row_codes(np.concatenate([self.before[self.firsts], self.after[ends]]))
        firsts, finals = np.split(codes, [len(self.firsts)])
        even, odd, ended = (
            np.bincount(part, minlength=codes.max() + 1)
            for part in (firsts[::2], firsts[1::2], finals)
        )
        single = (ended - even - odd).clip(0).sum()
        certain = (ended > 0).sum() >= 8 and 8 * (single + 2) <= np.abs(even - odd).sum()
        successors = np.searchsorted(self.firsts, ends, side="right").clip(max=len(firsts) - 1)
        matches = (
            finals == firsts[successors],
            finals == np.roll(firsts[successors], len(ends) // 2),
        )
        certain |= matches[0].sum() >= 0.9 * len(ends) > 0 and exceeds(*matches, gap=0.2)
        return ended[firsts] > 0, 1 - single / max(len(ends), 1), bool(certain)

    def _leaves_final_state(self, idle: np.ndarray) -> np.ndarray:
        """Which episodes begin in a state that no step is taken from, and go to a first state."""
        here, there = self.codes
        barren = ~np.isin(here[self.firsts], np.r_[here[self.later], here[self.firsts[~idle]]])
        if self.derived:
            return barren & np.isin(here[0], there[self.firsts[barren]])
        finals = there[self.terminated]
        restarts = np.isin(here[self.firsts[~barren]], there[self.firsts[barren]]).any()
        return (
            barren
            & restarts
            & (np.isin(finals, here[self.firsts[barren]]).sum() >= 0.9 * len(finals))
        )

    def _far(self, moves: np.ndarray, quantile: float = 0.95, factor: float = 1.1) -> np.ndarray:
        """Which moves exceed a multiple of a quantile of the inner rows' moves."""
        usual = np.abs(self.moves[self.inner])
        scale = np.quantile(usual, 0.8, axis=0) + 0.1 * usual.mean(0)
        scale += 1e-6 * scale.max() + 1e-100
        limit = factor * np.quantile((usual / scale).max(1), quantile)
        return np.asarray((np.abs(moves) / scale).max(1) > limit)

    def _leap(
        self, suspects: np.ndarray, others: np.ndarray, resets: np.ndarray, marks: np.ndarray
    ) -> bool:
        """Whether ``suspects`` lead elsewhere than ``others`` do, and ``resets`` lead blindly.

        ``marks`` is a truth value that counts as part of where each row leads.
        """
        here, there = self.codes
        causes = here * (self.actions.max() + 1) + self.actions
        suspects, resets = _spread(suspects, 512), _spread(resets, 512)
        others = others[np.isin(causes[others], causes[suspects])][:4096]
        rows = np.r_[suspects, others]
        outcomes = 2 * np.where(self.terminated[rows], -1, there[rows]) + marks[rows]
        suspected = np.arange(len(rows)) < len(suspects)
        return (
            len(others) >= FEWEST
            and depends(suspected, outcomes, given=causes[rows])
            and not depends(here[resets], there[resets], given=0 * resets)
        )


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


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the rows, from all over the log."""
    return rows if len(rows) <= most else np.random.default_rng(0).choice(rows, most, replace=False)
