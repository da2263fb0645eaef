"""From the columns of a file to transitions. Every format and stream passes through here."""

from collections.abc import Sequence

import numpy as np
import torch

from ..data.episodes import JOIN_REMEDY, Delimited, Episodes, end_at, find_episodes
from ..data.resets import check_resets
from ..data.transitions import Transitions
from .boundaries import Layout, arrange, positions
from .cells import FILL, Cells, among
from .columns import IDS, NAMES, PROBABILITIES, Fields, field_called, key, match_columns
from .endings import endings, step_flags
from .layout_checks import check_cuts, check_layout
from .logs import FINAL_ROW, NO_REWARD, NO_SUCCESSOR, Logs, Report
from .options import Options
from .ordering import RepeatedIdsError
from .probabilities import agreed_probabilities, candidates, is_mapped, recognise
from .readers.base import Sheet
from .repairs import only_rows, surplus
from .repeated_ids import remedies
from .rewards import check_last_rewards, step_rewards
from .vectors import Vectors, lookalikes, named, read_vectors

LOST = (
    "Some episodes have one row, no termination and no final observation, so they give no "
    "transition. A certificate assumes the worst of them; log final observations to avoid that."
)
IGNORE = "To do without them, pass columns={'action_probabilities': None}."
SKEWED = (
    "At the time limit only the steps that terminate are kept, as the others have no next "
    "observation. Certificates hold, but a fit will overrate termination; log final observations."
)


def find_fields(names: Sequence[str], options: Options) -> Fields:
    """The columns of each field that is present."""
    fields = match_columns(names, options.columns)
    by_run = options.resets == "next_step" or options.episodes == "blocks"
    if by_run and "runs" not in fields:  # needed even beside episode ids
        runs = [name for name in names if key(name) in NAMES["runs"]]
        fields |= (
            {"runs": runs} if runs and "runs" not in map(field_called, options.columns) else {}
        )
    return fields


def assemble(sheet: Sheet, options: Options, source: str) -> Logs:
    """Interpret a sheet as `load` describes."""
    fields = find_fields(sheet.names, options)
    try:
        return _assemble(sheet, fields, options, source)
    except RepeatedIdsError as error:
        raise ValueError(f"{error} {remedies(sheet, fields, options)}".strip()) from None


def _assemble(sheet: Sheet, fields: Fields, options: Options, source: str) -> Logs:
    clock = None if "times" in map(field_called, options.columns) else fields.pop("times", None)
    logger = {field: fields.pop(field) for field in PROBABILITIES if field in fields}
    text = options.text_columns(sheet.names)
    pairs = zip(fields["observations"], fields.get("next_observations", ()), strict=False)
    for pair in pairs:
        text |= {name: text[given] for given in pair if given in text for name in pair}
    used = [name for columns in fields.values() for name in columns]
    exact = (*IDS, "times") if options.time_format else IDS
    verbatim = [*text, *(name for field in exact for name in fields.get(field, ()))]
    cells = Cells(sheet, used, verbatim, options.decimal)
    count, left_out = cells.count, surplus(cells, fields, options)
    if left_out:
        sheet = only_rows(sheet, cells.rows, ~np.logical_or.reduce(list(left_out.values())))
        cells = Cells(sheet, used, verbatim, options.decimal)
    notes, doubts = list(sheet.notes), list[str]()

    states = read_vectors(
        cells, fields["observations"], fields.get("next_observations"), text, sheet
    )
    actions = (
        read_vectors(cells, fields["actions"], None, text, sheet) if "actions" in fields else None
    )
    _require(cells, fields["observations"], slice(None))
    after = None if states.following is None else states.following.values
    layout = arrange(cells, fields, options, states.current.values, after)
    rewards, rewarded = step_rewards(cells, fields, options, layout)
    _require(cells, fields.get("actions", []), layout.steps[rewarded])
    check_layout(sheet, cells, fields, states.current.values, layout, options, clock or [])
    if after is not None:
        check_cuts(cells, fields, options, states.current.values, after, layout)
    terminated = endings(cells, fields, options, layout, doubts)
    successors, whole = _successors(cells, fields, options, states, layout, terminated)
    kept = whole & rewarded
    if not kept.any():
        raise ValueError(
            "Every episode lacks its first reward: fill them in with missing_rewards=."
        )
    check_last_rewards(
        cells, fields, options, layout, rewards, ~whole & rewarded, kept & ~layout.last
    )
    truncated = (layout.last | np.r_[~kept[1:] & ~layout.last[:-1], False]) & ~terminated
    if "truncations" in fields:
        truncated |= step_flags(cells, fields["truncations"], options, layout)
    ids = layout.ids
    if after is None:
        notes.append("Each next observation is the observation of the episode's next row.")
    if ids is None and (after is None or options.episodes or not kept.all()):
        ids = np.cumsum(layout.last) - layout.last
        notes.append("There are no episode ids: each marked end closes an independent episode.")

    rows = layout.steps[kept]
    units = {
        name: cells.ids(fields[name]) for name in ("group_ids", "cluster_ids") if name in fields
    }
    data = Transitions(
        observations=states.current.values[rows],
        actions=None if actions is None else _squeeze_codes(actions.current.values[rows]),
        rewards=rewards[kept],
        next_observations=successors[kept],
        terminations=terminated[kept],
        truncations=truncated[kept],
        episode_ids=None if ids is None else ids[kept],
        group_ids=units["group_ids"][rows] if "group_ids" in units else None,
        cluster_ids=units["cluster_ids"][rows] if "cluster_ids" in units else None,
        resets="as_logged",
    )
    data.file_rows = torch.as_tensor(cells.rows[rows])
    action_names = actions.vocabulary if actions else None
    try:
        forms = [logger] if logger else []
        if actions and not is_mapped(options):
            forms = recognise(candidates(sheet.names, fields), action_names)
        if forms:
            data.action_probabilities = agreed_probabilities(
                sheet, forms, options, rows, data, action_names
            )
            logger = forms[0]
            used += [name for columns in logger.values() for name in columns]
    except ValueError as error:
        if is_mapped(options):
            raise
        logger, data.unusable_probabilities = {}, f"{source}: {error} {IGNORE}"
    runs = cells.ids(fields["runs"])[rows] if "runs" in fields else None
    if runs is not None and ids is None:
        data = Delimited(data, torch.as_tensor(np.r_[runs[1:] != runs[:-1], True]))
    data = end_at(data, options.time_limit)
    episodes = _episodes(data)
    if options.resets is None:
        check_resets(data, derived=after is None, named=layout.ids is not None, runs=runs)
    lost = layout.steps[~kept & (positions(layout.last) == 0)]
    _count_lost(
        data, units.get("cluster_ids", units.get("group_ids", cells.rows))[lost], bool(units)
    )

    notes += named("States", states.vocabulary) + named("Actions", action_names)
    if "cluster_ids" in fields:
        notes.append(f"Episodes that share {', '.join(fields['cluster_ids'])} count as one unit.")
    if episodes.joined:
        notes.append(
            f"{episodes.joined:,} truncated episodes are joined to the next, which starts where "
            f"they stopped. {episodes.ambiguous:,} of these may be restarts, so a certificate "
            f"counts each as a lost episode. {JOIN_REMEDY}"
        )
    notes += [f"No certificate is possible: {episodes.unknown}."] if episodes.unknown else []
    at_limit = np.isin(layout.lengths[terminated], _cut_lengths(layout, whole))
    doubts += [SKEWED] if at_limit.sum() > 0.02 * terminated.sum() else []
    doubts += lookalikes(states.vocabulary) + lookalikes(action_names)
    counts = {reason: int(rows.sum()) for reason, rows in left_out.items()} | {
        FINAL_ROW: cells.count - len(layout.steps),
        NO_SUCCESSOR: int((~whole & rewarded).sum()),
        NO_REWARD: int((~rewarded).sum()),
    }
    report = Report(
        source=source,
        format=sheet.format,
        rows=count,
        transitions=len(data),
        episodes=None if episodes.unknown else len(episodes),
        terminated=int(episodes.terminated.sum()),
        truncated=int((~episodes.terminated).sum()),
        shortest=int(episodes.lengths.min()),
        longest=int(episodes.lengths.max()),
        left_out={reason: count for reason, count in counts.items() if count},
        lost_episodes=len(lost),
        columns=fields | logger,
        unusable_probabilities=data.unusable_probabilities,
        unused=tuple(name for name in sheet.names if name and name not in used),
        notes=tuple(notes),
        doubts=(*doubts, LOST) if len(lost) else tuple(doubts),
    )
    return Logs(data, report, states.vocabulary, action_names)


def _count_lost(data: Transitions, lost: np.ndarray, shared: bool) -> None:
    """Charge each lost episode to its unit, given in ``lost``, or else count the unit as lost."""
    units, counts = map(torch.as_tensor, np.unique(lost, return_counts=True))
    data.lost_episodes = len(units)
    if shared and len(units):
        assert data.unit_ids is not None
        nearest = torch.searchsorted(units, data.unit_ids).clamp(max=len(units) - 1)
        data.lost_siblings = counts[nearest] * (units[nearest] == data.unit_ids)
        data.lost_episodes = int((~torch.isin(units, data.unit_ids)).sum())


def _successors(
    cells: Cells,
    fields: Fields,
    options: Options,
    states: Vectors,
    layout: Layout,
    terminated: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The next observation of each step, and whether the step is a transition."""
    if states.following is None:
        successors, known = states.current.values[layout.following], layout.following >= 0
    else:
        may_lack = layout.last if layout.marked else terminated
        _require(cells, fields["next_observations"], layout.steps[~may_lack])
        successors = states.following.values[layout.steps]
        known = ~states.following.blank[layout.steps]
        if options.resets == "same_step":
            known &= ~layout.last
    if not (known | terminated).any():
        raise ValueError(
            "No row has a next observation or a termination, so there is no transition. Add a "
            "column of next observations or, if the episodes terminated, pass ends='terminated'."
        )
    # Nothing is ever read from beyond a termination, so there the observation may stand in.
    successors[~known] = states.current.values[layout.steps[~known]]
    return successors, known | terminated


def _cut_lengths(layout: Layout, kept: np.ndarray) -> np.ndarray:
    """The lengths at which ten or more episodes lost their last row."""
    return np.flatnonzero(np.bincount(layout.lengths[~kept]) >= 10)


def _episodes(data: Transitions) -> Episodes:
    """`find_episodes`, with the remedies that a file allows."""
    try:
        return find_episodes(data)
    except ValueError as error:
        raise RepeatedIdsError(
            f"{error} In `columns`, None leaves a field out, and 'steps' maps a column that gives "
            "the order of rows."
        ) from None


def _squeeze_codes(actions: np.ndarray) -> np.ndarray:
    """Discrete actions that were stored as (n, 1) become (n,)."""
    return actions[:, 0] if actions.shape[1:] == (1,) and actions.dtype.kind in "iu" else actions


def _require(cells: Cells, names: Sequence[str], rows: np.ndarray | slice) -> None:
    for name in names:
        if (blank := cells.columns[name].blank).any():
            problem = f"a value is missing (NaN). {FILL}"
            if (missing := among(blank, rows)).any():
                cells.refuse(name, missing, problem)
