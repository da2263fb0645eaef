"""How each episode of a log ended.

A termination means that nothing follows, and a truncation only that nothing more was logged.
Taking one for the other changes every value, so what the file leaves open must be declared.
"""

import numpy as np

from .boundaries import Layout, looks_timed
from .cells import Cells, among
from .columns import Fields
from .options import Options
from .ordering import FLAGS, RepeatedIdsError

SETTLE = (
    "Pass ends='terminated' if nothing follows an episode, ends='truncated' if the logging "
    "stopped, or time_limit=N if those of N steps were cut off and the shorter ones terminated."
)


def endings(
    cells: Cells, fields: Fields, options: Options, layout: Layout, doubts: list[str]
) -> np.ndarray:
    """Whether each step is a termination, (n,). The other last steps are truncations."""
    flags = {
        name: step_flags(cells, fields[name], options, layout) for name in FLAGS if name in fields
    }
    terminated, truncated, done = (flags.get(name) for name in FLAGS)
    if terminated is None and truncated is not None and done is not None:
        # A time limit without `done` shows that `done` stands for terminations alone.
        terminated = done if (truncated & ~done).any() else done & ~truncated
    lengths = layout.lengths
    if options.time_limit and (long := lengths > options.time_limit).any():
        raise ValueError(
            f"Row {cells.rows[layout.steps[long.argmax()]]} is step {options.time_limit + 1} of "
            f"its episode, beyond time_limit={options.time_limit}: raise the limit."
        )
    if terminated is not None:
        if options.time_limit and truncated is None:
            return terminated & (lengths < options.time_limit)
        if truncated is None and looks_timed(lengths[layout.last], lengths[terminated]):
            doubts.append(
                "Many episodes terminate at the greatest length and no column marks truncations. "
                f"If that is a time limit, pass time_limit={lengths.max()}."
            )
        if options.ends == "terminated" and truncated is not None:
            return terminated | (layout.last & ~truncated)
        return terminated

    if done is not None:
        unsettled = done
    elif options.episodes == "rows" and not (
        flags or options.ends or "next_observations" in fields
    ):
        return layout.last  # no other reading leaves a transition
    elif not layout.marked and options.ends == "terminated":
        raise ValueError(
            "No column shows where episodes end. Add episode ids or end flags; or pass "
            "episodes='rows' if each row is one, or episodes='chains' to go by the observations."
        )
    elif not layout.marked and options.time_limit:
        return np.zeros_like(layout.last)
    else:
        unsettled = layout.last if truncated is None else layout.last & ~truncated
    if options.time_limit:
        return unsettled & (lengths < options.time_limit)
    if options.ends or not unsettled.any():
        return unsettled & (options.ends == "terminated")
    if done is not None:
        raise ValueError(
            f"{fields['dones'][0]!r} alone is ambiguous: it does not tell a termination from a "
            f"time limit. {SETTLE}"
        )
    if "next_observations" not in fields and truncated is None:
        _refuse_unless_timed(cells, fields, layout)
    if layout.marked and unsettled[:-1].any():
        doubts.append(f"No column marks terminations, so episodes count as truncated. {SETTLE}")
    return np.zeros_like(unsettled)


def _refuse_unless_timed(cells: Cells, fields: Fields, layout: Layout) -> None:
    """Taking episodes for truncated costs their last rewards, so it needs signs of a time limit."""
    if not layout.marked:
        raise ValueError(
            "No column holds next observations, episode ids or end flags. Add one or map it with "
            "`columns`; if the rows are one unbroken run, pass ends='truncated', and if each is a "
            "whole episode, episodes='rows'."
        )
    lengths = layout.lengths[layout.last]
    rewards = cells.rewards(fields["rewards"][0]).values[layout.steps]
    only_at_ends = len(np.unique(rewards[~layout.last])) <= 1 < len(np.unique(rewards))
    if only_at_ends or lengths.min() < lengths.max():
        raise ValueError(
            f"How the {len(lengths):,} episodes of {lengths.min():,} to {lengths.max():,} steps "
            f"ended is ambiguous: no column marks terminations or truncations. {SETTLE}"
        )


def step_flags(cells: Cells, names: list[str], options: Options, layout: Layout) -> np.ndarray:
    """(n,) whether any of these end flags is set at each step. None may be inside an episode."""
    return np.asarray(
        np.logical_or.reduce([_step_flags(cells, name, options, layout) for name in names])
    )


def _step_flags(cells: Cells, name: str, options: Options, layout: Layout) -> np.ndarray:
    values, blank = cells.flags(name)
    if blank[layout.steps].any():
        cells.refuse(name, among(blank, layout.steps), "a flag must be 0, 1, true or false.")
    # A row that holds only the final observation may carry its episode's flag.
    flags = values[layout.steps] | (
        layout.last & (layout.following >= 0) & values[layout.following]
    )
    if (early := flags & ~layout.last).any():
        problem = "yet more rows of that episode follow."
        if options.resets in (None, "as_logged"):
            problem += (
                " To leave them out, pass resets='at_truncation', or resets='next_step' if one "
                "follows each end and only resets."
            )
        cells.refuse(name, among(values, layout.steps[early]), problem, RepeatedIdsError)
    return np.asarray(flags)
