"""From the columns of a file to transitions. Every format and stream passes through here."""

import numpy as np
import torch

from ..data.episodes import JOIN_REMEDY, Episodes, end_at, find_episodes
from ..data.resets import check_resets
from ..data.transitions import Transitions
from .conversion import Column
from .endings import check_last_rewards, endings, step_flags, step_rewards
from .layout import Layout, arrange
from .layout_checks import check_layout, remedies
from .logs import FINAL_ROW, NO_REWARD, NO_SUCCESSOR, Logs, Report
from .options import Options
from .probabilities import add_probabilities
from .raw import RawLog, RepeatedIdsError
from .readers.base import Sheet
from .repairs import leave_out_surplus
from .vectors import coding_notes, lookalikes, read_vectors, require_filled

LOST = (
    "Some episodes have one row, no termination and no final observation, so they give no "
    "transition. A certificate assumes the worst of them; log final observations to avoid that."
)
SKEWED = (
    "At the time limit only the steps that terminate are kept, as the others have no next "
    "observation. Certificates hold, but a fit will overrate termination; log final observations."
)


def assemble(sheet: Sheet, options: Options, source: str) -> Logs:
    """Interpret a sheet as `load` describes."""
    log = RawLog(sheet, options)
    try:
        return _assemble(log, source)
    except RepeatedIdsError as error:
        raise ValueError(f"{error} {remedies(log)}".strip()) from None


def _assemble(log: RawLog, source: str) -> Logs:
    left_out, notes, doubts = leave_out_surplus(log), list(log.sheet.notes), list[str]()
    (states, *following), vocabulary = read_vectors(log, "observations", "next_observations")
    require_filled(log, "observations", states, np.arange(log.count))
    after = following[0].values if following else None
    layout = arrange(log, states.values, after)
    rewards, rewarded = step_rewards(log, layout)
    actions = action_vocabulary = None
    if log.has("actions"):
        (taken,), action_vocabulary = read_vectors(log, "actions")
        require_filled(log, "actions", taken, layout.steps[rewarded])
        codes = taken.values.shape[1:] == (1,) and taken.values.dtype.kind in "iu"
        actions = taken.values[:, 0] if codes else taken.values
    check_layout(log, layout, states.values, after)
    terminated = endings(log, layout, doubts)
    known = _has_successor(log, layout, terminated, *following)
    whole = known | terminated
    if not (kept := whole & rewarded).any():
        raise ValueError(
            "Every episode lacks its first reward: fill them in with missing_rewards=."
        )
    check_last_rewards(log, layout, rewards, ~whole & rewarded, kept)
    truncated = (layout.last | np.r_[~kept[1:], False]) & ~terminated
    truncated |= step_flags(log, "truncations", layout)
    ids = layout.ids
    if after is None:
        notes.append("Each next observation is the observation of the episode's next row.")
    if ids is None and (after is None or log.options.episodes or not kept.all()):
        ids = layout.owners
        notes.append("There are no episode ids: each marked end closes an independent episode.")

    rows = layout.steps[kept]
    observations = states.values.take(rows, axis=0)
    successors = states.values[layout.following[kept]] if after is None else after.take(rows, 0)
    # Nothing is ever read from beyond a termination, so there the observation may stand in.
    successors[~known[kept]] = observations[~known[kept]]
    units = {
        each: log.ids(log.names(each)) for each in ("group_ids", "cluster_ids") if log.has(each)
    }
    data = Logs(
        observations=observations,
        actions=None if actions is None else actions.take(rows, axis=0),
        rewards=rewards[kept],
        next_observations=successors,
        terminations=terminated[kept],
        truncations=truncated[kept],
        episode_ids=None if ids is None else ids[kept],
        **{field: values[rows] for field, values in units.items()},
        resets="as_logged",
    )
    data.file_rows = torch.as_tensor(log.rows[rows])
    data.vocabulary, data.action_vocabulary = vocabulary, action_vocabulary
    logger = add_probabilities(log, data, rows, source)
    episodes = _delimit(log, data, rows, named=layout.ids is not None)
    lost = layout.steps[~kept & np.r_[True, layout.last[:-1]]]
    _count_lost(data, units.get("cluster_ids", units.get("group_ids", log.rows))[lost])

    notes += coding_notes("States", vocabulary) + coding_notes("Actions", action_vocabulary)
    notes += _unit_notes(log, episodes)
    doubts += [SKEWED] if _skewed(layout, terminated, whole) else []
    doubts += lookalikes(vocabulary) + lookalikes(action_vocabulary) + [LOST] * bool(len(lost))
    left_out[FINAL_ROW] = log.count - len(layout.steps)
    left_out |= {NO_SUCCESSOR: int((~whole & rewarded).sum()), NO_REWARD: int((~rewarded).sum())}
    probabilities = {name for names in logger.values() for name in names}
    data.report = Report(
        source=source,
        format=log.sheet.format,
        rows=log.total,
        transitions=len(data),
        episodes=None if episodes.unknown else len(episodes),
        terminated=int(episodes.terminated.sum()),
        truncated=int((~episodes.terminated).sum()),
        shortest=int(episodes.lengths.min()),
        longest=int(episodes.lengths.max()),
        left_out={reason: count for reason, count in left_out.items() if count},
        lost_episodes=len(lost),
        columns=log.fields | logger,
        unusable_probabilities=data.unusable_probabilities,
        unused=tuple(name for name in log.unused if name not in probabilities),
        notes=tuple(notes),
        doubts=tuple(doubts),
    )
    data.last_steps_dropped = data.report.last_steps_dropped
    return data


def _has_successor(
    log: RawLog, layout: Layout, terminated: np.ndarray, following: Column | None = None
) -> np.ndarray:
    """(n,) whether each step's next observation is known."""
    known = layout.following >= 0
    if following is not None:
        may_lack = layout.last if layout.marked else terminated
        require_filled(log, "next_observations", following, layout.steps[~may_lack])
        known = ~following.blank[layout.steps]
        if log.options.resets == "same_step":
            known &= ~layout.last
    if not (known | terminated).any():
        raise ValueError(
            "No row has a next observation or a termination, so there is no transition. Add a "
            "column of next observations or, if the episodes terminated, pass ends='terminated'."
        )
    return known


def _delimit(log: RawLog, data: Transitions, rows: np.ndarray, *, named: bool) -> Episodes:
    """Mark where nothing is joined, find the episodes, and check their resets."""
    runs = log.ids(log.names("runs"))[rows] if log.has("runs") else None
    if runs is not None and data.episode_ids is None:
        data.closed = torch.as_tensor(np.r_[runs[1:] != runs[:-1], True])
    data.closed = end_at(data, log.options.time_limit).closed
    try:
        episodes = find_episodes(data)
    except ValueError as error:
        raise RepeatedIdsError(
            f"{error} In `columns`, None leaves a field out, and 'steps' maps a column that gives "
            "the order of rows."
        ) from None
    if log.options.resets is None:
        check_resets(data, derived=not log.has("next_observations"), named=named, runs=runs)
    return episodes


def _count_lost(data: Transitions, lost: np.ndarray) -> None:
    """Charge each lost episode to its unit, given in ``lost``, or else count the unit as lost."""
    units, counts = map(torch.as_tensor, np.unique(lost, return_counts=True))
    data.lost_episodes = len(units)
    shared = data.group_ids if data.cluster_ids is None else data.cluster_ids
    if shared is not None and len(units):
        nearest = torch.searchsorted(units, shared).clamp(max=len(units) - 1)
        data.lost_siblings = counts[nearest] * (units[nearest] == shared)
        data.lost_episodes = int((~torch.isin(units, shared)).sum())


def _skewed(layout: Layout, terminated: np.ndarray, whole: np.ndarray) -> bool:
    """Whether terminations are common at lengths where ten or more episodes lost their last row."""
    if whole.all():
        return False
    cut = np.flatnonzero(np.bincount(layout.lengths[~whole]) >= 10)
    return bool(np.isin(layout.lengths[terminated], cut).sum() > 0.02 * terminated.sum())


def _unit_notes(log: RawLog, episodes: Episodes) -> list[str]:
    notes = []
    if log.has("cluster_ids"):
        notes.append(
            f"Episodes that share {', '.join(log.names('cluster_ids'))} count as one unit."
        )
    if episodes.joined:
        notes.append(
            f"{episodes.joined:,} truncated episodes are joined to the next, which starts where "
            f"they stopped. {episodes.ambiguous:,} of these may be restarts, so a certificate "
            f"counts each as a lost episode. {JOIN_REMEDY}"
        )
    if episodes.unknown:
        notes.append(f"No certificate is possible: {episodes.unknown}.")
    return notes
