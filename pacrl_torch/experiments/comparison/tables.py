"""Policies that are written down, with one row for each state."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from ...data.probabilities import SUM_TOLERANCE
from ...data.source import TransitionStream
from ...data.transitions import Transitions
from ...data.vocabulary import Vocabulary, codes_of
from ...domains.logs import LogFiles
from ...io.cells import Cells
from ...io.columns import find, key
from ...io.loading import expand, naming, open_sheet
from ...io.logs import Logs
from ...io.options import Options
from ...io.streaming import ParquetStream

ROUNDING = 1e-3  # by which two rows of one state may differ


class Table:
    """Gives the choice of an observation's row, or of the nearest row if it has none.

    Args:
        states: (n, k) observations, which may repeat.
        choices: (n,) actions, (n, actions) probabilities or (n, j) continuous actions.
        rows: (n,) their numbers in messages.
    """

    def __init__(self, states: np.ndarray, choices: np.ndarray, rows: np.ndarray) -> None:
        distinct, first, inverse = np.unique(states, True, True, axis=0)
        twins = first[inverse.ravel()]
        differs = (np.abs(choices - choices[twins]) > ROUNDING).reshape(len(rows), -1).any(1)
        if differs.any():
            raise ValueError(
                f"Rows {rows[twins[differs][0]]} and {rows[differs][0]} give one state different "
                "choices. Give a random policy as a probability for each action, and put all that "
                "the policy looks at in the observation."
            )
        self.tree, self.choices = KDTree(distinct), torch.from_numpy(choices[first])

    def __call__(self, observations: Tensor) -> Tensor:
        return self.choices[self.tree.query(_flat(observations))[1]].to(observations.device)


def policy_from_file(path: str, data: Transitions | TransitionStream) -> Table:
    """A table whose columns hold the state, first or under the log's names, and then the choice."""
    batch, paths = data if isinstance(data, Transitions) else next(iter(data)), expand(path)
    read = data if isinstance(data, Logs | ParquetStream) else None
    width = batch.observations[0].numel()
    known = read.vocabulary.names if read and read.vocabulary else (None,) * width
    with naming(paths), open_sheet(paths, Options()) as sheet:
        named = read.report.columns["observations"] if read else []
        columns = named if len(set(named) & set(sheet.names)) == width else sheet.names[:width]
        if not (others := [name for name in sheet.names if name not in columns]):
            raise ValueError(f"A table needs {width} column(s) for the state, and then the choice.")
        text = [name for name, names in zip(columns, known, strict=True) if names]
        actions = read.action_vocabulary if read else None
        cells = Cells(sheet, sheet.names, text + others * bool(actions and len(others) == 1), None)
        everywhere = np.arange(cells.count)
        states = np.hstack(
            [
                _codes(cells, name, names)[:, None] if names else _numbers(cells, name, everywhere)
                for name, names in zip(columns, known, strict=True)
            ]
        )
        listed = np.flatnonzero(np.isfinite(states).all(1))  # the logs may lack a named state
        if not len(listed):
            raise ValueError("No row names a state of the logs.")
        choices = _choices(cells, others, listed, batch, actions)
        table = Table(states[listed], choices, cells.rows[listed])
        for part in [data] if isinstance(data, Transitions) else data:
            needed = torch.cat([part.observations, part.next_observations[~part.terminations]])
            points = _flat(needed)
            if (far := table.tree.query(points)[0] > 1e-6 * np.abs(points).max(1).clip(1)).any():
                state = needed[[int(far.argmax())]]
                shown = (
                    read.vocabulary.decode(state) if read and read.vocabulary else state.tolist()
                )
                raise ValueError(f"The logs reach the state {shown[0]!r}. Give it a row.")
    return table


def policy_from_columns(wanted: Sequence[str], files: LogFiles, data: Logs) -> Table:
    """What the log's own columns say that the policy would have chosen in each row."""
    paths, options = expand(files.path), files
    with naming(paths), open_sheet(paths, options) as sheet:
        names = [name for each in find(map(str, wanted), sheet.names).values() for name in each]
        if set(names) & set(data.report.columns.get("action_probabilities", ())):
            raise ValueError(
                f"{names[0]!r} was read as the logging policy's probability. If it is not, say "
                "which column is, or that none is: 'domain.columns={action_probabilities:null}'."
            )
        verbatim = names * bool(data.action_vocabulary and len(names) == 1)
        cells = Cells(sheet, names, verbatim, files.decimal)
        numbers, order = np.asarray(data.file_rows), np.argsort(cells.rows)
        rows = order[np.searchsorted(cells.rows, numbers, sorter=order)]
        choices = _choices(cells, names, rows, data, data.action_vocabulary)
        return Table(_flat(data.observations), choices, numbers)


def _choices(
    cells: Cells, names: list[str], rows: np.ndarray, data: Transitions, actions: Vocabulary | None
) -> np.ndarray:
    """An action in one column, or a column for each action or each continuous coordinate."""
    if data.actions is None:
        raise ValueError("The logs have no actions. Name them: 'domain.columns={actions:NAME}'.")
    known = actions.names[0] if actions else None
    if known and len(names) == 1:
        try:
            return codes_of(cells.columns[names[0]].values[rows].astype(str), known)
        except ValueError as error:
            raise ValueError(
                f"{error} List every action: 'domain.text={{action:[...]}}'."
            ) from None
    table = np.hstack([_numbers(cells, name, rows) for name in names])
    if data.actions.is_floating_point() and (data.actions != data.actions.round()).any():
        return table
    if table.shape[1] == 1:
        if (table != table.round()).any():
            raise ValueError(
                f"One column must hold the policy's action, but {names[0]!r} holds fractions. "
                "Give a random policy as one column for each action."
            )
        return table[:, 0].astype(np.int64)
    total = table.sum(1, keepdims=True)
    if (wrong := (np.abs(total[:, 0] - 1) > SUM_TOLERANCE) | (table < 0).any(1)).any():
        raise ValueError(
            f"In row {cells.rows[rows[wrong][0]]}, {', '.join(names)} are not probabilities that "
            "add up to 1. Give one column for each action, and no others."
        )
    if len(names) == 1:
        return table / total
    codes = _action_codes(names, known)
    ordered = np.zeros((len(table), max(codes) + 1))
    ordered[:, codes] = table / total
    return ordered


def _action_codes(columns: list[str], known: tuple[str, ...] | None) -> list[int]:
    """The action of each column: the name or number that it ends in, else its position."""
    if known is None:
        numbers = [int(end[0]) for name in columns if (end := re.search(r"\d+$", key(name)))]
        return numbers if len(set(numbers)) == len(columns) else list(range(len(columns)))
    longest_first = sorted(known, key=len, reverse=True)
    ends = [next((n for n in longest_first if key(c).endswith(key(n))), "") for c in columns]
    if sorted(ends) != sorted(known):
        raise ValueError(
            f"Give one column for each of the actions {', '.join(known)}, with a name that ends in "
            "the action's. If there are others, list all: 'domain.text={action:[...]}'."
        )
    return [known.index(end) for end in ends]


def _numbers(cells: Cells, name: str, rows: np.ndarray) -> np.ndarray:
    values, blank = cells.numbers(name, nan_is_blank=True)
    if blank[rows].any():
        cells.refuse(name, blank & np.isin(np.arange(cells.count), rows), "fill it in.")
    return values[rows].reshape(len(rows), -1).astype(np.float64)


def _codes(cells: Cells, name: str, known: tuple[str, ...]) -> np.ndarray:
    """The log's code for each cell, or NaN."""
    codes = {text: code for code, text in enumerate(known)}
    return np.array([codes.get(str(cell), np.nan) for cell in cells.columns[name].values], float)


def _flat(observations: Tensor) -> np.ndarray:
    return observations.reshape(len(observations), -1).double().numpy(force=True)
