"""Check the end flags, the ids and the chain of observations against each other.

A log can put a reset in the wrong place and still look well formed. Each such fault makes the rows
around the ends of episodes unlike what independent episodes of a Markov process give, and only
strong evidence of that is refused. Each test returns the position of a faulty row, or None.
"""

from typing import TYPE_CHECKING

import numpy as np

from .chain import Chain
from .dependence import depends, exceeds, numbered
from .hashing import row_keys

if TYPE_CHECKING:
    from .transitions import Transitions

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
    if len(data) < FEWEST or len((chain := Chain(data, derived)).firsts) < FEWEST:
        return
    found = {
        "stuck": None if derived and named else _stuck_flag(chain),
        "late": _late_flag(chain) if derived and not named else None,
        "next_step": _reset_row(chain, None if runs is None else runs[chain.order[chain.firsts]]),
        "same_step": None if derived else _reset_as_next(chain),
    }
    for fault, position in found.items():
        if position is not None:
            row = int(chain.order[position])
            cause = FAULTS[fault].format(row=row if data.file_rows is None else data.file_rows[row])
            raise ValueError(f"{cause} If the rows are right, pass resets='as_logged'.")


def _stuck_flag(chain: Chain) -> int | None:
    """Independent episodes end at once equally often, however the one before ended."""
    ends, firsts = chain.ends[:-1], chain.firsts[1:]
    ended, instant = chain.terminated[ends] & ~chain.truncated[ends], chain.terminated[firsts]
    arrived = ended & (chain.firsts[:-1] < ends)
    if (suspects := arrived & instant).sum() < max(FEWEST, arrived.sum() / 2):
        return None
    chained = (chain.after[ends] == chain.before[firsts]).all(1)
    if not chain.derived and chained[ended].mean() < 0.9:
        return None
    stuck = any(exceeds(instant[arrived], instant[kind]) for kind in (~ended, ended & ~arrived))
    if not stuck and not chain.recur:  # or they begin next to where their predecessors ended
        here, there = chain.before[ends[ended & instant]], chain.before[firsts[ended & instant]]
        strangers = np.random.default_rng(0).permutation(there)
        gain = np.abs(here - strangers).sum(1) - np.abs(here - there).sum(1)
        stuck = exceeds(gain > 0, gain < 0, gap=0.8)
    return int(firsts[suspects][0]) if stuck else None


def _late_flag(chain: Chain) -> int | None:
    """A reset leaps from the flagged row, not into it."""
    ended = chain.terminated[chain.ends] & chain.whole[chain.ends] & (chain.lengths > 1)
    ends = chain.ends[:-1][ended[:-1]]
    if len(ends) < FEWEST or chain.recur or not len(chain.inner):
        return None
    into, out_of = (
        _far(chain, chain.before[rows + 1] - chain.before[rows], 0.5, 3)
        for rows in (ends - 1, ends)
    )
    return int(ends[0]) if exceeds(into, out_of, gap=0.7) else None


def _reset_row(chain: Chain, runs: np.ndarray | None) -> int | None:
    """A row that only resets has no reward, and leaps from a final state to a first one.

    The first episode of each of the ``runs`` has no such row, and so stands out from the rest.
    """
    firsts = chain.firsts
    idle = chain.unpaid[firsts] & ~chain.terminated[firsts]
    if (idle & ~chain.last[firsts]).sum() < max(FEWEST - 2, len(firsts) / 2):
        return None
    follows, share, certain = np.ones_like(idle), 1.0, False
    if not chain.derived:
        finals = chain.ends[(chain.terminated | chain.truncated)[chain.ends]]
        follows, share, certain = _resumed(chain, finals)
    if follows.sum() < FEWEST - 2 or (chain.recur and share < 0.8):
        return None
    if chain.recur:
        # An end may come from a clock that the states do not show, so last rows seldom count.
        others = chain.later if certain else chain.inner
        suspects = firsts[follows if certain else follows & ~chain.last[firsts]]
        if _leap(chain, suspects, others, firsts[follows & idle], chain.unpaid):
            return int(firsts[follows & idle][-1])
        signs = [_leaves_final_state(chain, idle)]
    elif len(chain.inner) and (chain.derived or idle[follows].all()):
        signs = [
            idle & _far(chain, chain.moves(firsts)),
            idle & (chain.unpaid[chain.inner].mean() < 0.5),
        ]
    else:
        return None
    for sign in (sign for sign in signs if sign.mean() >= 0.5):
        if chain.derived:  # the chance that those which stand out are the ones that come first
            openers = [0] if runs is None else np.unique(runs, return_index=True)[1]
            leading = max(sign.argmax(), len(openers) * (not sign[openers].any()))
            stands_out = (1 - sign.mean()) ** leading <= 0.03
        else:
            stands_out = (chain.recur or (~sign & ~follows).any()) and sign[follows].mean() >= 0.6
        if stands_out:
            return int(firsts[sign][0])
    return None


def _reset_as_next(chain: Chain) -> int | None:
    """A time limit does not change where a step leads."""
    lengths, cut = chain.lengths, ~chain.terminated[chain.ends]
    limit = np.bincount(lengths[cut], minlength=1).argmax()
    suspects = chain.ends[cut & (lengths == limit)]
    if (lengths > limit).any():  # no time limit, so only an unbroken chain is suspicious
        suspects = chain.ends[cut] if _resumed(chain, chain.ends[cut])[2] else suspects[:0]
    if len(suspects) < FEWEST:
        return None
    follows, share, _ = _resumed(chain, suspects)
    if follows.sum() < FEWEST - 1:
        return None
    others = ~chain.terminated & chain.whole
    others[suspects] = False
    if chain.recur:
        leaps = share >= 0.8 and _leap(
            chain, suspects, np.flatnonzero(others), suspects, chain.terminated
        )
    else:
        fresh = ~np.isin(chain.keys[1][suspects], chain.keys[0][chain.firsts])
        leaps = len(chain.inner) > 0 and _far(chain, chain.moves(suspects[~fresh])).mean() >= 0.75
    return int(suspects[0]) if leaps else None


def _resumed(chain: Chain, ends: np.ndarray) -> tuple[np.ndarray, float, bool]:
    """Match the states that ``ends`` led to with first states.

    Returns which episodes begin in such a state, the share of ``ends`` that get a partner, and
    whether they match beyond chance: as a whole, or each with the episode after it.
    """
    codes = numbered(np.r_[chain.keys[0][chain.firsts], chain.keys[1][ends]])
    firsts, finals = np.split(codes, [len(chain.firsts)])
    even, odd, ended = (
        np.bincount(part, minlength=codes.max() + 1) for part in (firsts[::2], firsts[1::2], finals)
    )
    single = (ended - even - odd).clip(0).sum()
    certain = (ended > 0).sum() >= 8 and 8 * (single + 2) <= np.abs(even - odd).sum()
    successors = np.searchsorted(chain.firsts, ends, side="right").clip(max=len(firsts) - 1)
    matches = [finals == np.roll(firsts[successors], shift) for shift in (0, len(ends) // 2)]
    certain |= matches[0].sum() >= 0.9 * len(ends) > 0 and exceeds(*matches, gap=0.2)
    return ended[firsts] > 0, 1 - single / max(len(ends), 1), bool(certain)


def _leaves_final_state(chain: Chain, idle: np.ndarray) -> np.ndarray:
    """Which episodes begin in a state that no step is taken from, and go to a first state."""
    here, there = chain.keys
    barren = ~np.isin(here[chain.firsts], np.r_[here[chain.later], here[chain.firsts[~idle]]])
    if chain.derived:
        return barren & np.isin(here[0], there[chain.firsts[barren]])
    finals = there[chain.terminated]
    restarts = np.isin(here[chain.firsts[~barren]], there[chain.firsts[barren]]).any()
    return (
        barren & restarts & (np.isin(finals, here[chain.firsts[barren]]).sum() >= 0.9 * len(finals))
    )


def _far(
    chain: Chain, moves: np.ndarray, quantile: float = 0.95, factor: float = 1.1
) -> np.ndarray:
    """Which moves exceed a multiple of a quantile of the inner rows' moves."""
    usual = np.abs(chain.moves(_spread(chain.inner, 4096)))
    scale = np.quantile(usual, 0.8, axis=0) + 0.1 * usual.mean(0)
    scale += 1e-6 * scale.max() + 1e-100
    limit = factor * np.quantile((usual / scale).max(1), quantile)
    return np.asarray((np.abs(moves) / scale).max(1) > limit)


def _leap(
    chain: Chain, suspects: np.ndarray, others: np.ndarray, resets: np.ndarray, marks: np.ndarray
) -> bool:
    """Whether ``suspects`` lead elsewhere than ``others`` do, and ``resets`` lead blindly.

    ``marks`` is a truth value that counts as part of where each row leads.
    """
    here, there = chain.keys
    causes = here + 3 * row_keys(chain.actions)
    suspects, resets = _spread(suspects, 512), _spread(resets, 512)
    others = others[np.isin(causes[others], causes[suspects])][:4096]
    rows = np.r_[suspects, others]
    outcomes = 2 * np.where(chain.terminated[rows], -1, there[rows]) + marks[rows]
    suspected = np.arange(len(rows)) < len(suspects)
    return (
        len(others) >= FEWEST
        and depends(suspected, outcomes, given=causes[rows])
        and not depends(here[resets], there[resets], given=0 * resets)
    )


def _spread(rows: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the rows, from all over the log."""
    return rows if len(rows) <= most else np.random.default_rng(0).choice(rows, most, replace=False)
