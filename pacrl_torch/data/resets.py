"""Check the end flags, the ids and the chain of observations against each other.

A log can put a reset in the wrong place and still look well formed. Each such fault makes the rows
around the ends of episodes unlike what independent episodes of a Markov process give, and only
strong evidence of that is refused. The checks read a bounded number of rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .transitions import Transitions

MAX_ROWS, MAX_NUMBERS = 2**17, 2**22
FEWEST = 5  # episodes that must show a fault
SHUFFLES, DEVIATIONS = 200, 7  # a dependence must beat every shuffle, and their mean by this much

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
    width = max(data.observations[0].numel(), 1)
    head = data[: max(min(MAX_ROWS, MAX_NUMBERS // width), 1)].to("cpu")
    chain = _Chain.of(head, derived)
    if len(chain.firsts) < FEWEST:
        return
    found = {
        "stuck": None if derived and named else chain.stuck_flag(),
        "next_step": chain.reset_row(None if runs is None else runs[chain.order[chain.firsts]]),
        "same_step": None if derived else chain.reset_as_next(),
    }
    for fault, position in found.items():
        if position is not None:
            row = int(chain.order[position])
            cause = FAULTS[fault].format(row=row if head.file_rows is None else head.file_rows[row])
            raise ValueError(f"{cause} If the rows are right, pass resets='as_logged'.")


@dataclass
class _Chain:
    """Rows in episode order. Each test returns the position of a faulty row, or None."""

    order: np.ndarray
    before: np.ndarray
    after: np.ndarray
    actions: np.ndarray
    unpaid: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    last: np.ndarray
    derived: bool

    @classmethod
    def of(cls, data: "Transitions", derived: bool) -> "_Chain":
        order, last = np.arange(len(data)), (data.terminations | data.truncations).numpy()
        if data.episode_ids is not None:
            _, first, episode = np.unique(data.episode_ids.numpy(), True, True)
            order = first[episode].argsort(kind="stable")
            last = np.r_[np.diff(episode[order]) != 0, True]
        before, after = (
            states.reshape(len(data), -1).double().numpy()[order]
            for states in (data.observations, data.next_observations)
        )
        actions = np.zeros(len(data), dtype=np.int64)
        if data.actions is not None and not data.actions.is_floating_point():
            actions = _codes(data.actions.reshape(len(data), -1).double().numpy())
        columns = (data.rewards == 0, data.terminations, data.truncations)
        unpaid, terminated, truncated = (column.numpy()[order] for column in columns)
        return cls(
            order, before, after, actions[order], unpaid, terminated, truncated, last, derived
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
        return np.flatnonzero(~self.last[:-1]) + 1

    @cached_property
    def inner(self) -> np.ndarray:
        """The rows that neither begin nor end an episode."""
        return self.later[~self.last[self.later]]

    @cached_property
    def codes(self) -> np.ndarray:
        """(2, n) a number for each row's state, and for its next one."""
        return _codes(np.concatenate([self.before, self.after])).reshape(2, -1)

    @cached_property
    def recur(self) -> bool:
        """Whether states are few enough to be compared by equality, and not by distance."""
        return 2 * len(np.unique(self.codes[0])) <= len(self.last)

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
        stuck = any(
            _exceeds(instant[arrived], instant[kind]) for kind in (~ended, ended & ~arrived)
        )
        if not stuck and not self.recur:  # or they begin next to where their predecessors ended
            here, there = self.before[ends[ended & instant]], self.before[firsts[ended & instant]]
            strangers = np.random.default_rng(0).permutation(there)
            gain = np.abs(here - strangers).sum(1) - np.abs(here - there).sum(1)
            stuck = _exceeds(gain > 0, gain < 0, gap=0.8)
        return int(firsts[suspects][0]) if stuck else None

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
            suspects = firsts[follows if certain else follows & ~self.terminated[firsts]]
            if self._leap(suspects, others, firsts[follows & idle], self.unpaid):
                return int(firsts[follows & idle][-1])
            signs = [self._leaves_final_state(idle)]
        elif len(self.inner) and (self.derived or idle[follows].all()):
            signs = [idle & self._far(firsts), idle & (self.unpaid[self.inner].mean() < 0.5)]
        else:
            return None
        for sign in (sign for sign in signs if sign.mean() >= 0.5):
            if self.derived:  # the chance that those which stand out are the ones that come first
                openers = [0] if runs is None else np.unique(runs, return_index=True)[1]
                leading = max(sign.argmax(), len(openers) * (not sign[openers].any()))
                stands_out = (1 - sign.mean()) ** leading <= 0.03
            else:
                stands_out = (~sign & ~follows).any() and sign[follows].mean() >= 0.6
            if stands_out:
                return int(firsts[sign][0])
        return None

    def reset_as_next(self) -> int | None:
        """A time limit does not change where a step leads."""
        lengths, cut = self.ends - self.firsts, ~self.terminated[self.ends]
        limit = np.bincount(lengths[cut], minlength=1).argmax()
        suspects = self.ends[cut & (lengths == limit)]
        if len(suspects) < FEWEST or (lengths > limit).any():
            return None
        follows, share, _ = self._resumed(suspects)
        if follows.sum() < FEWEST - 1:
            return None
        others = ~self.terminated
        others[suspects] = False
        if self.recur:
            leaps = share >= 0.8 and self._leap(
                suspects, np.flatnonzero(others), suspects, self.terminated
            )
        else:
            fresh = ~np.isin(self.codes[1, suspects], self.codes[0, self.firsts])
            leaps = len(self.inner) > 0 and self._far(suspects[~fresh]).mean() >= 0.75
        return int(suspects[0]) if leaps else None

    def _resumed(self, ends: np.ndarray) -> tuple[np.ndarray, float, bool]:
        """Match the states that ``ends`` led to with first states.

        Returns which episodes begin in such a state, the share of ``ends`` that get a partner, and
        whether they match far better than two halves of the first states match each other.
        """
        codes = _codes(np.concatenate([self.before[self.firsts], self.after[ends]]))
        firsts, finals = np.split(codes, [len(self.firsts)])
        even, odd, ended = (
            np.bincount(part, minlength=codes.max() + 1)
            for part in (firsts[::2], firsts[1::2], finals)
        )
        single = (ended - even - odd).clip(0).sum()
        certain = (ended > 0).sum() >= 8 and 8 * (single + 2) <= np.abs(even - odd).sum()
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

    def _far(self, rows: np.ndarray) -> np.ndarray:
        """Which of the rows move farther than 19 in 20 of the inner ones."""
        moves = self.after - self.before
        scale = np.abs(moves[self.inner]).mean(0)
        sizes = (np.abs(moves) / (scale + 1e-6 * scale.max() + 1e-300)).max(1)
        return np.asarray(sizes[rows] > 1.1 * np.quantile(sizes[self.inner], 0.95))

    def _leap(
        self, suspects: np.ndarray, others: np.ndarray, resets: np.ndarray, marks: np.ndarray
    ) -> bool:
        """Whether ``suspects`` lead elsewhere than ``others`` do, and ``resets`` lead blindly.

        ``marks`` is a truth value that counts as part of where each row leads.
        """
        here, there = self.codes
        causes = here * (self.actions.max() + 1) + self.actions
        suspects = suspects[:512]
        others = others[np.isin(causes[others], causes[suspects])][:4096]
        rows = np.r_[suspects, others]
        outcomes = 2 * np.where(self.terminated[rows], -1, there[rows]) + marks[rows]
        suspected = np.arange(len(rows)) < len(suspects)
        return (
            len(others) >= FEWEST
            and _depends(suspected, outcomes, given=causes[rows])
            and not _depends(here[resets[:512]], there[resets[:512]], given=0 * resets[:512])
        )


def _codes(rows: np.ndarray) -> np.ndarray:
    """(n,) equal numbers for equal rows of an (n, k) array."""
    if rows.shape[1] > 1:
        rows = np.ascontiguousarray(rows + 0.0).view(f"V{8 * rows.shape[1]}")
    return np.unique(rows.reshape(-1), return_inverse=True)[1]


def _exceeds(first: np.ndarray, second: np.ndarray, *, gap: float = 0.5) -> bool:
    """Whether one rate is far above another; by Hoeffding's inequality, wrongly with odds e⁻¹⁰."""
    if not len(second):
        return False
    excess = first.mean() - second.mean()
    return bool(excess >= gap and excess**2 >= 5 * (1 / len(first) + 1 / len(second)))


def _depends(first: np.ndarray, second: np.ndarray, *, given: np.ndarray) -> bool:
    """Whether two codes depend on each other among rows that agree in ``given``.

    This is a permutation test of Pearson's statistic, which stops at the first shuffle to match it.
    """
    if len(first) < FEWEST:
        return False
    order = given.argsort(kind="stable")
    first, second, given = (
        np.unique(c[order], return_inverse=True)[1] for c in (first, second, given)
    )
    rows, columns = (given * (part.max() + 1) + part for part in (first, second))
    row_sizes, column_sizes = (
        counts[codes]
        for _, codes, counts in (np.unique(p, False, True, True) for p in (rows, columns))
    )
    generator = np.random.default_rng(0)

    def statistic(shuffle: np.ndarray) -> float:
        _, cell, sizes = np.unique(rows * len(rows) + second[shuffle], False, True, True)
        return float((sizes[cell] / row_sizes / column_sizes[shuffle]).sum())

    observed, shuffled = statistic(np.arange(len(rows))), []
    for _ in range(SHUFFLES):
        shuffled.append(statistic((given + generator.random(len(given))).argsort()))
        if shuffled[-1] >= observed - 1e-9:
            return False
    return bool(observed > np.mean(shuffled) + DEVIATIONS * np.std(shuffled))
