"""From the columns of a file to transitions. Every format and stream passes through here."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..data.episodes import Episodes, find_episodes
from ..data.transitions import Transitions
from ..data.vocabulary import Vocabulary
from .boundaries import Layout, among, arrange, endings, positions, step_flags
from .cells import Cells
from .columns import IDS, field_called, match_columns
from .layout_checks import check_layout
from .logs import FINAL_ROW, NO_SUCCESSOR, Logs, Report
from .options import Options
from .readers.base import Column, Sheet

LOST = (
    "Some episodes have one row, no termination and no final observation, so they give no "
    "transition. A certificate assumes the worst of them; log final observations to avoid that."
)
SKEWED = (
    "At the time limit only the steps that terminate are kept, as the others have no next "
    "observation. Certificates hold, but a fit will overrate termination; log final observations."
)


class Vectors(NamedTuple):
    """A field of one or more coordinates; for observations, also their successors."""

    current: Column
    following: Column | None
    vocabulary: Vocabulary | None


def assemble(sheet: Sheet, options: Options, source: str) -> Logs:
    """Interpret a sheet as `load` describes."""
    fields = match_columns(sheet.names, options.columns)
    clock = None if "times" in map(field_called, options.columns) else fields.pop("times", None)
    text = options.text_columns(sheet.names)
    pairs = zip(fields["observations"], fields.get("next_observations", ()), strict=False)
    for pair in pairs:
        text |= {name: text[given] for given in pair if given in text for name in pair}
    used = [name for columns in fields.values() for name in columns]
    verbatim = [*text, *(name for field in IDS for name in fields.get(field, ()))]
    cells = Cells(sheet, used, verbatim, options.decimal)
    notes, doubts = list(sheet.notes), list[str]()

    rewards = cells.scalars(fields["rewards"][0]).values
    states = _vectors(cells, fields["observations"], fields.get("next_observations"), text, sheet)
    actions = _vectors(cells, fields["actions"], None, text, sheet) if "actions" in fields else None
    _require(cells, fields["observations"], slice(None))
    layout = arrange(cells, fields, options)
    _require(cells, fields["rewards"] + fields.get("actions", []), layout.steps)
    check_layout(sheet, fields, states.current.values, layout, options, clock or [])
    terminated = endings(cells, fields, options, layout, doubts)
    successors, kept = _successors(cells, fields, states, layout, terminated)
    truncated = (layout.last | np.r_[~kept[1:], False]) & ~terminated
    if "truncations" in fields:
        truncated |= step_flags(cells, fields["truncations"][0], layout)
    lost = int((~kept & (positions(layout.last) == 0)).sum())
    ids = layout.ids
    if states.following is None:
        notes.append("Each next observation is the observation of the episode's next row.")
        if ids is None:
            ids = np.cumsum(layout.last) - layout.last
            notes.append("There are no episode ids: each marked end closes an independent episode.")

    rows = layout.steps[kept]
    data = Transitions(
        observations=states.current.values[rows],
        actions=None if actions is None else _squeeze_codes(actions.current.values[rows]),
        rewards=rewards[rows],
        next_observations=successors[kept],
        terminations=terminated[kept],
        truncations=truncated[kept],
        episode_ids=None if ids is None else ids[kept],
        group_ids=cells.ids(fields["group_ids"])[rows] if "group_ids" in fields else None,
    )
    episodes = _episodes(data, cells.rows[rows])
    data.file_rows = torch.as_tensor(cells.rows[rows])
    notes += _named("States", states.vocabulary) + _named("Actions", actions and actions.vocabulary)
    notes += [f"No certificate is possible: {episodes.unknown}."] if episodes.unknown else []
    if (
        np.isin(layout.lengths[terminated], _cut_lengths(layout, kept)).sum()
        > 0.02 * terminated.sum()
    ):
        doubts.append(SKEWED)
    doubts += _lookalikes(states.vocabulary) + _lookalikes(actions and actions.vocabulary)
    left_out = {FINAL_ROW: cells.count - len(layout.steps), NO_SUCCESSOR: int((~kept).sum())}
    report = Report(
        source=source,
        format=sheet.format,
        rows=cells.count,
        transitions=len(data),
        episodes=None if episodes.unknown else len(episodes),
        terminated=int(episodes.terminated.sum()),
        truncated=int((~episodes.terminated).sum()),
        shortest=int(episodes.lengths.min()),
        longest=int(episodes.lengths.max()),
        left_out={reason: count for reason, count in left_out.items() if count},
        lost_episodes=lost,
        columns=fields,
        unused=tuple(name for name in sheet.names if name and name not in used),
        notes=tuple(notes),
        doubts=(*doubts, LOST) if lost else tuple(doubts),
    )
    return Logs(data, report, states.vocabulary, actions.vocabulary if actions else None)


def _successors(
    cells: Cells,
    fields: dict[str, list[str]],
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


def _episodes(data: Transitions, rows: np.ndarray) -> Episodes:
    """`find_episodes`, with the file's row numbers in what it says."""

    def renumber(message: str) -> str:
        return re.sub(r"(?<=[Rr]ow )\d+", lambda found: str(rows[int(found[0])]), message)

    try:
        episodes = find_episodes(data)
    except ValueError as error:
        remedy = "If a column gives the order of rows, map it: columns={'steps': 'its name'}."
        raise ValueError(f"{renumber(str(error))} {remedy}") from None
    return replace(episodes, unknown=episodes.unknown and renumber(episodes.unknown))


def _vectors(
    cells: Cells,
    names: list[str],
    successors: list[str] | None,
    text: dict[str, tuple[str, ...] | None],
    sheet: Sheet,
) -> Vectors:
    """Join the columns of a field. A single column keeps its shape."""
    if successors is not None and len(successors) != len(names):
        coordinates = [cells.coordinate([name], text) for name in names]
        sides = [[columns[0] for columns, _ in coordinates], list(map(cells.numbers, successors))]
    else:
        pairs = zip(*([names, successors] if successors else [names]), strict=True)
        coordinates = [cells.coordinate(pair, text) for pair in pairs]
        sides = [list(side) for side in zip(*(columns for columns, _ in coordinates), strict=True)]
    joined = [_join(side) for side in sides]
    if joined[-1].blank.all():
        joined[-1] = Column(np.zeros_like(joined[0].values), joined[-1].blank)
    if joined[0].values.shape != joined[-1].values.shape:
        raise ValueError(
            f"Observations have the shape {joined[0].values.shape} and next observations "
            f"{joined[-1].values.shape}: give both the same coordinates."
        )
    dtype = np.result_type(*(side.values for side in joined))
    if (dtype.kind in "bu" and dtype != np.uint8) or (
        sheet.separator and all(_whole(side.values) for side in joined)
    ):
        dtype = np.dtype(np.int64)
    current, *following = (
        Column(values.astype(dtype, copy=False), blank) for values, blank in joined
    )
    listed = tuple(
        known for columns, known in coordinates for _ in range(columns[0].values[0].size)
    )
    vocabulary = Vocabulary(listed) if any(listed) else None
    return Vectors(current, following[0] if following else None, vocabulary)


def _join(columns: list[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    values = np.concatenate([values.reshape(len(values), -1) for values, _ in columns], axis=1)
    return Column(values, np.logical_or.reduce([blank for _, blank in columns]))


def _whole(values: np.ndarray) -> bool:
    return bool(np.array_equal(values, values.round()) and np.abs(values).max() < 2**53)


def _squeeze_codes(actions: np.ndarray) -> np.ndarray:
    """Discrete actions that were stored as (n, 1) become (n,)."""
    return actions[:, 0] if actions.shape[1:] == (1,) and actions.dtype.kind in "iu" else actions


def _require(cells: Cells, names: Sequence[str], rows: np.ndarray | slice) -> None:
    for name in names:
        if (blank := cells.columns[name].blank).any():
            problem = "a value is missing (NaN). Fill it in or drop the episode."
            if (missing := among(blank, rows)).any():
                cells.refuse(name, missing, problem)


def _lookalikes(vocabulary: Vocabulary | None) -> list[str]:
    """Names that may be one name typed in two ways."""
    for names in filter(None, vocabulary.names if vocabulary else ()):
        seen: dict[str, str] = {}
        for name in names:
            plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
            if len(plain) > 1 and seen.setdefault(plain, name) != name:
                return [f"{seen[plain]!r} and {name!r} count as two names: if one, spell it so."]
    return []


def _named(kind: str, vocabulary: Vocabulary | None) -> list[str]:
    if vocabulary is None:
        return []
    return [
        f"{kind} are text, coded from 0 in this order: {', '.join(map(repr, names[:6]))}"
        + (f", … ({len(names):,} names)." if len(names) > 6 else ".")
        for names in vocabulary.names
        if names
    ]
