"""How each episode of a log ended, and the reward of each step.

A termination means that nothing follows, and a truncation only that nothing more was logged.
Taking one for the other changes every value, so what the file leaves open must be declared.
Likewise, no reward is made up or left out unless the user asks for that.
"""

import numpy as np

from .columns import FLAGS
from .layout import Layout, looks_timed, since
from .raw import RawLog, RepeatedIdsError

SETTLE = (
    "Pass ends='terminated' if nothing follows an episode, ends='truncated' if the logging "
    "stopped, or time_limit=N if those of N steps were cut off and the shorter ones terminated."
)
ACCEPT = "If they may be left out, pass drop=['last_rewards']."


def endings(log: RawLog, layout: Layout, doubts: list[str]) -> np.ndarray:
    """Whether each step is a termination, (n,). The other last steps are truncations."""
    terminated, truncated, done = (step_flags(log, field, layout) for field in FLAGS)
    ends, limit, last = log.options.ends, log.options.time_limit, layout.last
    if limit and (long := layout.lengths > limit).any():
        raise ValueError(
            f"Row {log.rows[layout.steps[long.argmax()]]} is step {limit + 1} of its episode, "
            f"beyond time_limit={limit}: raise the limit."
        )
    if log.has("truncations") and log.has("terminations", "dones"):
        if not log.has("terminations"):
            # A time limit without `done` shows that `done` stands for terminations alone.
            terminated = done if (truncated & ~done).any() else done & ~truncated
        return terminated | (last & ~truncated & (ends == "terminated"))
    if log.has("terminations"):
        if not limit and looks_timed(layout.lengths[last], layout.lengths[terminated]):
            doubts.append(
                "Many episodes terminate at the greatest length and no column marks truncations. "
                f"If that is a time limit, pass time_limit={layout.lengths.max()}."
            )
        return terminated & (layout.lengths < limit) if limit else terminated

    if log.options.episodes == "rows" and not (ends or log.has(*FLAGS, "next_observations")):
        return last  # no other reading leaves a transition
    unmarked = not (layout.marked or log.has("dones"))
    if unmarked and ends == "terminated":
        raise ValueError(
            "No column shows where episodes end. Add episode ids or end flags; or pass "
            "episodes='rows' if each row is one, or episodes='chains' to go by the observations."
        )
    unsettled = done if log.has("dones") else last & ~truncated
    if limit:
        return unsettled & (layout.lengths < limit) & (not unmarked)
    if ends or not unsettled.any():
        return unsettled & (ends == "terminated")
    if log.has("dones"):
        raise ValueError(
            f"{log.name('dones')!r} alone is ambiguous: it does not tell a termination from a "
            f"time limit. {SETTLE}"
        )
    if not log.has("next_observations", "truncations"):
        _refuse_unless_timed(log, layout)
    if layout.marked and unsettled[:-1].any():
        doubts.append(f"No column marks terminations, so episodes count as truncated. {SETTLE}")
    return np.zeros_like(last)


def _refuse_unless_timed(log: RawLog, layout: Layout) -> None:
    """Taking episodes for truncated costs their last rewards, so it needs signs of a time limit."""
    if not layout.marked:
        raise ValueError(
            "No column holds next observations, episode ids or end flags. Add one or map it with "
            "`columns`; if the rows are one unbroken run, pass ends='truncated', and if each is a "
            "whole episode, episodes='rows'."
        )
    lengths, rewards = layout.lengths[layout.last], log.rewards().values[layout.steps]
    only_at_ends = len(np.unique(rewards[~layout.last])) <= 1 < len(np.unique(rewards))
    if only_at_ends or lengths.min() < lengths.max():
        raise ValueError(
            f"How the {len(lengths):,} episodes of {lengths.min():,} to {lengths.max():,} steps "
            f"ended is ambiguous: no column marks terminations or truncations. {SETTLE}"
        )


def step_flags(log: RawLog, field: str, layout: Layout) -> np.ndarray:
    """(n,) whether an end flag of this field is set at each step. None may be inside an episode."""
    flags, steps = np.zeros_like(layout.last), layout.steps
    # A row that holds only the final observation may carry its episode's flag.
    closing = np.flatnonzero(layout.last & (layout.following >= 0))
    for name in log.names(field):
        values, blank = log.flags(name)
        log.refuse_any(name, steps[blank[steps]], "a flag must be 0, 1, true or false.")
        flags |= values[steps]
        flags[closing] |= values[layout.following[closing]]
        if (early := flags & ~layout.last).any():
            problem = "yet more rows of that episode follow."
            if log.options.resets in (None, "as_logged"):
                problem += (
                    " To leave them out, pass resets='at_truncation', or resets='next_step' if one "
                    "follows each end and only resets."
                )
            log.refuse(name, steps[early], problem, RepeatedIdsError)
    return flags


def step_rewards(log: RawLog, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """(n,) each step's reward, and whether it and all the earlier ones of its episode are known."""
    name, rows, options = log.name("rewards"), layout.steps, log.options
    values, blank = log.rewards()
    if options.late_rewards:
        if log.has("next_observations"):
            raise ValueError(
                "With late_rewards each row holds one state. Pass columns={'next_observations': "
                "None}, or leave out late_rewards."
            )
        problem = "no step leads into an episode's first row. Clear it, or leave out late_rewards."
        log.refuse_any(name, rows[(layout.lengths == 1) & (values[rows] != 0)], problem)
        rows = np.where(layout.following >= 0, layout.following, rows)
        blank = blank & log.mask(layout.following[layout.following >= 0])
    elif not options.drops("last_rewards") and len(rows) < log.count:
        problem = (
            "that row holds only a final observation, and such rewards would vanish. Pass "
            "late_rewards=True if a row's reward belongs to the step into it, or "
            f"columns={{'final_rows': None}} if the row is a step. {ACCEPT}"
        )
        log.refuse_any(name, (values != 0) & ~log.mask(rows), problem)
    rewards, missing = values[rows].astype(np.float64), blank[rows]
    if options.missing_rewards == "truncate":
        return rewards, ~since(missing, layout.last)
    if options.missing_rewards is None:
        problem = (
            "a reward is missing. Pass missing_rewards=0 if that means no reward, or "
            "missing_rewards='truncate' to end each episode's log where its rewards stop."
        )
        log.refuse_any(name, rows[missing], problem)
    rewards[missing] = options.missing_rewards
    return rewards, np.ones_like(missing)


def check_last_rewards(
    log: RawLog, layout: Layout, rewards: np.ndarray, dropped: np.ndarray, kept: np.ndarray
) -> None:
    """Refuse if the steps ``dropped`` for want of a successor pay far outside the ``kept`` ones.

    Far is farther from the rewards inside episodes than those lie from one another, or from 0.
    """
    if log.options.drops("last_rewards") or not dropped.any():
        return
    if not len(inner := rewards[kept & ~layout.last]):
        return
    margin = max(np.ptp(inner), np.abs(inner).max())
    low = min(inner.min() - margin, rewards[kept].min())
    high = max(inner.max() + margin, rewards[kept].max())
    odd = dropped & (rewards != 0) & ((rewards < low) | (rewards > high))
    by_chance = (dropped.sum() / (dropped.sum() + len(inner))) ** odd.sum()
    usual = odd.sum() >= dropped.sum() / 4 and by_chance < 0.003
    if usual or (not rewards[~dropped].any() and by_chance < 0.1):
        problem = (
            "the last rows of truncated episodes pay what no earlier row does, but they have no "
            "next observation, so those rewards would vanish. If the task ends there, map that "
            "flag as well, as in columns={'terminations': ['terminal', 'timeout']}, or pass "
            f"ends='terminated' if there is none; otherwise log final observations. {ACCEPT}"
        )
        log.refuse(log.name("rewards"), layout.steps[odd], problem)
