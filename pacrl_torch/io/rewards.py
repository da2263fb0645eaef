"""The reward of each step. None is made up or left out unless the user asks for that."""

import numpy as np

from .boundaries import Layout, positions
from .cells import Cells, among
from .columns import Fields
from .options import Options
from .repairs import since

ACCEPT = "If they may be left out, pass drop=['last_rewards']."


def step_rewards(
    cells: Cells, fields: Fields, options: Options, layout: Layout
) -> tuple[np.ndarray, np.ndarray]:
    """(n,) each step's reward, and whether it and all the earlier ones of its episode are known."""
    name, rows = fields["rewards"][0], layout.steps
    values, blank = cells.rewards(name)
    if options.late_rewards:
        if "next_observations" in fields:
            raise ValueError(
                "With late_rewards each row holds one state. Pass columns={'next_observations': "
                "None}, or leave out late_rewards."
            )
        if (paid := among(values != 0, rows[positions(layout.last) == 0])).any():
            problem = (
                "no step leads into an episode's first row. Clear it, or leave out late_rewards."
            )
            cells.refuse(name, paid, problem)
        rows = np.where(layout.following >= 0, layout.following, rows)
        blank = among(blank, layout.following[layout.following >= 0])
    elif "last_rewards" not in options.drop and len(rows) < cells.count:
        paid = values != 0
        paid[rows] = False
        if paid.any():
            problem = (
                "that row holds only a final observation, and such rewards would vanish. Pass "
                "late_rewards=True if a row's reward belongs to the step into it, or "
                f"columns={{'final_rows': None}} if the row is a step. {ACCEPT}"
            )
            cells.refuse(name, paid, problem)
    if not blank[rows].any():
        return values[rows], np.ones_like(layout.last)
    if options.missing_rewards is None:
        problem = (
            "a reward is missing. Pass missing_rewards=0 if that means no reward, or "
            "missing_rewards='truncate' to end each episode's log where its rewards stop."
        )
        cells.refuse(name, among(blank, rows), problem)
    if options.missing_rewards == "truncate":
        return values[rows], ~since(blank[rows], layout.last)
    return np.where(blank, options.missing_rewards, values.astype(float))[rows], np.ones_like(
        layout.last
    )


def check_last_rewards(
    cells: Cells,
    fields: Fields,
    options: Options,
    layout: Layout,
    rewards: np.ndarray,
    dropped: np.ndarray,
    inner: np.ndarray,
) -> None:
    """Refuse if the steps ``dropped`` for want of a successor pay what no ``inner`` step does."""
    if "last_rewards" in options.drop or not (dropped.any() and inner.any()):
        return
    others = rewards[inner].astype(float)
    margin = np.ptp(others)
    odd = (
        dropped
        & (rewards != 0)
        & ((rewards < others.min() - margin) | (rewards > others.max() + margin))
    )
    by_chance = (dropped.sum() / (dropped.sum() + inner.sum())) ** odd.sum()
    usual = odd.sum() >= dropped.sum() / 4 and by_chance < 0.003
    if usual or (odd.any() and not rewards[~dropped].any() and by_chance < 0.1):
        problem = (
            "the last rows of truncated episodes pay what no earlier row does, but they have no "
            "next observation, so those rewards would vanish. If the task ends there, map that "
            "flag as well, as in columns={'terminations': ['terminal', 'timeout']}, or pass "
            f"ends='terminated' if there is none; otherwise log final observations. {ACCEPT}"
        )
        cells.refuse(
            fields["rewards"][0], among(np.ones(cells.count, bool), layout.steps[odd]), problem
        )
