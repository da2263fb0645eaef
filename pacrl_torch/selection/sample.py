"""Every candidate's values and TD residuals on one batch of transitions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.transitions import Transitions
from ..features.numbers import as_floats, whole_offset
from ..models.policy import as_probabilities
from .candidates import (
    Candidate,
    Policy,
    action_values,
    chain_ends,
    logged_actions,
    next_choices,
)
from .regression.base import CHUNK_ROWS, Covariates

LARGEST_VALUE = 1e36  # beyond this, a sum of a few values no longer fits in a float32
WIDEST_STATE = 512
PROJECTED_WIDTH = 64


class Column(NamedTuple):
    """One candidate's (n,) Q(s, a) and T̂Q - Q."""

    values: Tensor
    residuals: Tensor


@dataclass(frozen=True)
class BellmanSample:
    """All that a selector sees: the data, and one column for each usable candidate.

    Attributes:
        data: The transitions.
        values: (n, k) Q(s, a).
        residuals: (n, k) T̂Q - Q, where T̂Q = r + γV(s') and V is 0 after a termination.
    """

    data: Transitions
    values: Tensor
    residuals: Tensor

    @property
    def backups(self) -> Tensor:
        """(n, k) T̂Q."""
        return self.values + self.residuals

    @cached_property
    def states(self) -> Tensor:
        """(n, d) the observations as float64 vectors."""
        return as_vectors(self.data.observations, state_offset(self.data))

    @cached_property
    def next_states(self) -> Tensor:
        """(n, d) the next observations as float64 vectors."""
        return as_vectors(self.data.next_observations, state_offset(self.data))

    def covariates(self, *, values: bool = True) -> Covariates:
        """States and actions for a regressor, with the candidates' values unless declined."""
        return Covariates(self.states, logged_actions(self.data), self.values if values else None)

    @classmethod
    def of(cls, data: Transitions, columns: Sequence[Column]) -> "BellmanSample":
        """Lay the columns side by side, a cache's worth of rows at a time."""
        matrices = [data.rewards.new_empty(len(data), len(columns)) for _ in Column._fields]
        for matrix, vectors in zip(matrices, zip(*columns, strict=True), strict=True):
            pieces = zip(*(vector.split(CHUNK_ROWS) for vector in vectors), strict=True)
            for rows, piece in zip(matrix.split(CHUNK_ROWS), pieces, strict=True):
                torch.stack(piece, dim=1, out=rows)
        return cls(data, *matrices)


def distinct(columns: Sequence[Column], *, merge: bool = True) -> tuple[list[int], list[int]]:
    """Columns in an order that depends on their contents alone, without copies if `merge`.

    Returns:
        The positions of those columns, and for each column the place among them of its equal.
    """
    keys = [(float(d.square().sum()), float(d.sum()), float(q.sum())) for q, d in columns]
    kept: list[int] = []
    places = [0] * len(columns)
    for k in sorted(range(len(columns)), key=keys.__getitem__):
        alike = merge and kept and keys[k] == keys[kept[-1]]
        if not (alike and all(map(torch.equal, columns[k], columns[kept[-1]]))):
            kept.append(k)
        places[k] = len(kept) - 1
    return kept, places


def measure(
    candidates: Iterable[Candidate],
    data: Transitions,
    *,
    gamma: float,
    policy: Policy | None = None,
    limits: tuple[float, float] | None = None,
) -> tuple[dict[int, Column], dict[int, str]]:
    """Apply the empirical Bellman operator: T̂* or, given a policy, T̂^π.

    Returns:
        By position, each usable candidate's column, and why each other could not be used.
        `limits` truncates every candidate to that range.
    """
    actions, choices = logged_actions(data), next_choices(policy, data)
    needed, unchained = int(actions.max()) + 1, chain_ends(data)
    odds: dict[int, Tensor] = {}
    columns: dict[int, Column] = {}
    widths: dict[int, int] = {}
    failures: dict[int, str] = {}
    if choices is not None:
        # Checked before any candidate runs, so that none is blamed for the policy's fault.
        _check_policy(choices, len(data), needed)
    for position, candidate in enumerate(candidates):
        try:
            current, following = action_values(candidate, data, unchained)
            width = current.shape[1]
            if width < needed or (data.actions is None and width > 1):
                logged = "no actions" if data.actions is None else f"{needed} actions"
                raise ValueError(f"it gave {width} values a state, and the data has {logged}")
            if choices is not None and width not in odds:
                odds[width] = as_probabilities(choices, len(data), width)
            if limits is not None:
                current, following = current.clamp(*limits), following.clamp(*limits)
            value = current.gather(1, actions[:, None])[:, 0].double()
            tail = state_values(following, odds.get(width)).masked_fill_(data.terminations, 0)
            residual = tail.mul_(gamma).add_(data.rewards).sub_(value)
            ends = torch.stack([*value.aminmax(), *residual.aminmax()])
            if current.amax().isnan() or (ends.isnan().any() and not ends.isinf().any()):
                raise ValueError("it gave NaN")
            if not ends.abs().max() <= LARGEST_VALUE:
                raise ValueError(f"it gave a value that is infinite or beyond {LARGEST_VALUE:g}")
            columns[position], widths[position] = Column(value, residual), width
        except Exception as error:  # One broken checkpoint must not cost the whole ranking.
            kind = "" if type(error) is ValueError else f"it raised {type(error).__name__}: "
            failures[position] = f"{kind}{error}"
    failures |= _odd_widths(widths)
    usable = {k: column for k, column in columns.items() if k not in failures}
    if not usable:
        reasons = "; ".join(f"candidate {k}: {why}" for k, why in list(failures.items())[:3])
        raise ValueError(f"No candidate can be used ({reasons or 'none was given'}).")
    return usable, dict(sorted(failures.items()))


def state_values(q_values: Tensor, odds: Tensor | None) -> Tensor:
    """(n,) float64: the best of (n, actions) values, or their mean under a policy's odds."""
    if odds is None:
        return q_values.amax(1).double()
    return (q_values * odds).masked_fill_(odds == 0, 0).sum(1)


def _check_policy(choices: Tensor, rows: int, logged: int) -> None:
    """Refuse a policy's output that would suit no number of actions."""
    if choices.shape in ((rows,), (rows, 1)):
        codes = choices.unique()
        as_probabilities(
            codes, len(codes), int(codes.double().nan_to_num().max().clamp(0, 2**24)) + 1
        )
    else:
        as_probabilities(choices, rows, max((*choices.shape[1:], logged)))


def _odd_widths(widths: dict[int, int]) -> dict[int, str]:
    """The candidates whose number of actions is not the most common one, or the least such."""
    votes = Counter(widths.values())
    usual = min(votes, key=lambda width: (-votes[width], width), default=0)
    return {
        position: f"it gave {width} values a state, where the others gave {usual}"
        for position, width in widths.items()
        if width != usual
    }


def as_vectors(observations: Tensor, offset: Tensor | None) -> Tensor:
    """A flat float64 copy of observations, less the data's `state_offset`.

    Very wide ones, such as images, get a fixed random projection.
    """
    flat = observations.reshape(len(observations), -1)
    if flat.shape[1] <= WIDEST_STATE:
        return as_floats(flat, offset)
    generator = torch.Generator().manual_seed(0)
    axes = torch.randn(flat.shape[1], PROJECTED_WIDTH, generator=generator, dtype=torch.float64)
    axes = axes.to(flat.device)
    return torch.cat([as_floats(part, offset) @ axes for part in flat.split(256)])


def state_offset(data: Transitions) -> Tensor | None:
    """What to take from observations that are whole numbers too large for a float."""
    return whole_offset(data.observations.reshape(len(data), -1))
