"""Every candidate's values and TD residuals on one batch of transitions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..data.hashing import hash_ids
from ..data.transitions import Transitions
from ..features.numbers import as_floats, row_keys, whole_offset
from .backups import BellmanOperator, Column, number_states
from .candidates import BATCH_ENTRIES, has_continuous_actions, logged_actions
from .coordinates import Coordinates
from .regression.base import Covariates
from .regression.columns import mean_squares

EXAMPLE_ROWS, EXAMPLE_ENTRIES = 4096, 2**23


@dataclass(frozen=True)
class BellmanSample:
    """All that a selector sees: the data, and one column for each usable candidate.

    A row's input is its observation, with its action if that is continuous.

    Attributes:
        data: The transitions.
        values: (n, k) Q(s, a).
        residuals: (n, k) T̂Q - Q.
        draw_noise: (k,) as in `Column`.
        states: The data's `number_states`, if they are at hand.
        reference: The sample whose `coordinates` this one shares, if any.
    """

    data: Transitions
    values: Tensor
    residuals: Tensor
    draw_noise: Tensor | float = 0.0
    states: Tensor | None = None
    reference: "BellmanSample | None" = None

    @classmethod
    def of(cls, operator: BellmanOperator, columns: Sequence[Column]) -> "BellmanSample":
        """Lay the operator's columns side by side. Each stays in one piece of memory."""
        values, residuals, _, noise = zip(*columns, strict=True)
        matrices = torch.stack(values).T, torch.stack(residuals).T
        return cls(operator.data, *matrices, values[0].new_tensor(noise), operator.states)

    def __getitem__(self, rows: Tensor) -> "BellmanSample":
        return BellmanSample(
            self.data[rows], self.values[rows], self.residuals[rows], self.draw_noise
        )

    @property
    def backups(self) -> Tensor:
        """(n, k) T̂Q."""
        return self.values + self.residuals

    @cached_property
    def td_errors(self) -> Tensor:
        """(k,) the mean squared residual: the Bellman error plus the variance of the backup."""
        return mean_squares(self.residuals)

    @cached_property
    def continuous(self) -> bool:
        """Whether the actions are continuous."""
        return has_continuous_actions(self.data)

    @cached_property
    def codes(self) -> Tensor:
        """(n,) the numbers of the actions; zeros if they are continuous."""
        return self.data.terminations.long() * 0 if self.continuous else logged_actions(self.data)

    @cached_property
    def offset(self) -> Tensor | None:
        """The data's `state_offset`."""
        return state_offset(self.data) if self.reference is None else self.reference.offset

    def inputs(self, rows: Tensor | slice, *, following: bool = False) -> Tensor:
        """These rows' flat float64 inputs, or the same with the next observations in place."""
        data = self.data
        states = (data.next_observations if following else data.observations)[rows]
        vectors = as_vectors(states, self.offset)
        if data.actions is None or not self.continuous:
            return vectors
        return torch.cat([vectors, data.actions[rows].reshape(len(vectors), -1)], dim=1)

    @property
    def chunk_rows(self) -> int:
        """How many rows' inputs to hold at one time."""
        return max(BATCH_ENTRIES // self.data.observations[0].numel(), 64)

    def map(self, function: Callable[[Tensor], Tensor], *, following: bool = False) -> Tensor:
        """A function of all the `inputs`, which are never held at once."""
        size = self.chunk_rows
        chunks = (slice(start, start + size) for start in range(0, len(self.data), size))
        return torch.cat([function(self.inputs(rows, following=following)) for rows in chunks])

    def examples(self, most: int) -> Tensor:
        """At most this many of the `shuffled` rows; fewer if rows are wide."""
        most = min(most, max(EXAMPLE_ENTRIES // self.data.observations[0].numel(), 512))
        return self.shuffled[:most]

    @cached_property
    def shuffled(self) -> Tensor:
        """(n,) the row numbers in a random order, which is always the same."""
        order = torch.randperm(len(self.data), generator=torch.Generator().manual_seed(0))
        return order.to(self.values.device)

    @cached_property
    def coordinates(self) -> Coordinates:
        """The map from inputs to a few axes."""
        if self.reference is not None:
            return self.reference.coordinates
        rows = self.examples(EXAMPLE_ROWS)
        targets = [self.values[rows], self.residuals[rows], self.data.rewards[rows, None]]
        return Coordinates.fit(self.inputs(rows), targets)

    @cached_property
    def points(self) -> Tensor:
        """(n, m) the `coordinates` of every row."""
        return self.map(self.coordinates)

    @cached_property
    def next_points(self) -> Tensor:
        """(n, m) the same for the next observations."""
        return self.map(self.coordinates, following=True)

    @cached_property
    def cells(self) -> tuple[Tensor, Tensor]:
        """(n,) numbers that are equal where the state and action are, and where the outcome is."""
        data = self.data
        current, following = (number_states(data) if self.states is None else self.states).chunk(2)
        actions = self.codes if data.actions is None else data.actions
        keys = hash_ids(current, row_keys(actions.reshape(len(data), -1)))
        return keys, 2 * following + data.terminations

    def covariates(self, *, values: bool = True, raw: bool = False) -> Covariates:
        """The `points` or the `raw` inputs, the actions, and the candidates' values."""
        observations = self.inputs(slice(None)) if raw else self.points
        return Covariates(observations, self.codes, self.values if values else None, not raw)


def distinct(columns: dict[int, Column], *, merge: bool) -> tuple[list[int], dict[int, int]]:
    """Positions of columns, in an order that their contents decide; without copies if `merge`.

    Returns:
        Those positions, and for each of all the positions the place among them of its equal.
    """
    keys = {k: (float(d @ d), float(d.sum()), float(q.sum())) for k, (q, d, *_) in columns.items()}
    kept: list[int] = []
    places = {}
    for k in sorted(columns, key=keys.__getitem__):
        alike = merge and kept and keys[k] == keys[kept[-1]]
        if not (alike and all(map(torch.equal, columns[k][:2], columns[kept[-1]][:2]))):
            kept.append(k)
        places[k] = len(kept) - 1
    return kept, places


def as_vectors(observations: Tensor, offset: Tensor | None) -> Tensor:
    """A flat float64 copy of observations, less the data's `state_offset`."""
    return as_floats(observations.reshape(len(observations), -1), offset)


def state_offset(data: Transitions) -> Tensor | None:
    """What to take from observations that are whole numbers too large for a float."""
    return whole_offset(data.observations.reshape(len(data), -1))
