"""The logging policy's probabilities, from a file's columns."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.probabilities import check_probabilities, of_logged_actions
from ..data.transitions import Transitions
from ..data.vocabulary import Vocabulary
from .cells import Cells
from .columns import NAMES, PROBABILITIES, Fields, field_called, key
from .options import Options
from .readers.base import Sheet

# Alone these name other things, such as the chance of a transition in Gymnasium's toy tasks.
STEMS = {"action_probabilities": ("prob", "probs", "probability"), "action_log_probabilities": ()}


def is_mapped(options: Options) -> bool:
    """Whether the user said which columns hold the probabilities, or that none do."""
    return any(field_called(field) in PROBABILITIES for field in options.columns)


def candidates(names: Sequence[str], fields: Fields) -> list[str]:
    """The unused columns whose names begin as those of probabilities do."""
    used = {name for columns in fields.values() for name in columns}
    stems = tuple(stem for field in PROBABILITIES for stem in NAMES[field] + STEMS[field])
    return [name for name in names if name not in used and key(name).startswith(stems)]


def recognise(names: Sequence[str], actions: Vocabulary | None) -> list[Fields]:
    """Each set of columns that could hold them: those for each action first, logarithms last."""
    known, found = set(map(key, _names(actions))), []
    for field in PROBABILITIES:
        families: dict[str, list[str]] = {}
        for name in names:
            stem, label = _split(name, field)
            if label in known if known else label.isdigit():
                families.setdefault(stem, []).append(name)
        found += [{field: columns} for columns in families.values() if len(columns) > 1]
        found += [{field: [name]} for name in names if key(name) in NAMES[field]]
    return found


def agreed_probabilities(
    sheet: Sheet,
    forms: list[Fields],
    options: Options,
    rows: np.ndarray,
    data: Transitions,
    actions: Vocabulary | None,
) -> Tensor:
    """The first form's probabilities. The others must agree, or one may be another policy's."""
    first, *others = (_read(sheet, form, options, rows, data, actions) for form in forms)
    assert data.actions is not None
    for form, other in zip(forms[1:], others, strict=True):
        chosen = [of_logged_actions(table, data.actions) for table in (first, other)]
        if not torch.allclose(chosen[0], chosen[1], rtol=0.01, atol=0.01):
            (_, ours), (field, theirs) = *forms[0].items(), *form.items()
            raise ValueError(
                f"{ours[0]!r} and {theirs[0]!r} give different probabilities. Say which are the "
                f"logging policy's, as in columns={{{field!r}: {theirs}}}."
            )
    return first


def _read(
    sheet: Sheet,
    found: Fields,
    options: Options,
    rows: np.ndarray,
    data: Transitions,
    actions: Vocabulary | None,
) -> Tensor:
    """The checked probabilities of ``data``, which was made from these ``rows`` of the sheet."""
    if len(found) > 1:
        raise ValueError(f"Map {' or '.join(PROBABILITIES)}, not both.")
    ((field, names),) = found.items()
    cells, columns = Cells(sheet, names, (), options.decimal), []
    if cells.count <= rows.max():
        raise ValueError(f"{names[0]!r} has only {cells.count:,} entries: give one a row.")
    for name in names:
        values, blank = cells.numbers(name, nan_is_blank=True)
        if blank[rows].any():
            missing = blank & np.isin(np.arange(cells.count), rows)
            cells.refuse(name, missing, "every step needs its action's probability. Fill it in.")
        columns.append(values[rows].reshape(len(rows), -1).astype(np.float64))
    table = torch.from_numpy(np.hstack(columns))
    table = table.exp() if field == "action_log_probabilities" else table
    if table.shape[1] > 1:
        table = _by_code(table, [_split(name, field)[1] for name in names], actions, options)
    return check_probabilities(table, data.actions, data.file_rows)


def _by_code(
    table: Tensor, labels: list[str], actions: Vocabulary | None, options: Options
) -> Tensor:
    """Put each action's column at its code: by the ends of the columns' names, else in order."""
    known, distinct = list(map(key, _names(actions))), len(set(labels)) == table.shape[1]
    if known and distinct and sorted(labels) == sorted(known):
        return table[:, [labels.index(name) for name in known]]
    if known and not (is_mapped(options) and table.shape[1] == len(known) and options.text):
        raise ValueError(
            "The columns of probabilities do not match the actions' names. End each column's name "
            "in its action's, or map the columns and list the actions in their order with "
            "text={'action': [...]}."
        )
    if not known and distinct and sorted(labels) == sorted(map(str, range(1, len(labels) + 1))):
        table, labels = torch.nn.functional.pad(table, (1, 0)), ["0", *labels]  # counted from 1
    if not known and sorted(labels) == sorted(map(str, range(table.shape[1]))):
        return table[:, [labels.index(str(code)) for code in range(len(labels))]]
    return table


def _names(actions: Vocabulary | None) -> tuple[str, ...]:
    return () if actions is None else actions.names[0] or ()


def _split(name: str, field: str) -> tuple[str, str]:
    """The most words at the start of a column's name that are a usual name, and the rest."""
    words = re.findall(r"\d+|[^\W\d_]+", name.casefold().removeprefix("_meta."))
    for length in range(len(words), 0, -1):
        if (stem := "".join(words[:length])) in NAMES[field] + STEMS[field]:
            return stem, "".join(words[length:])
    return "", ""
