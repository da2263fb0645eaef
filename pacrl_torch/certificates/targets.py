"""What a bet on first states needs of each episode, which is far less than its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.episodes import Episodes, UnitMembers
from ..data.hashing import hash_ids, state_keys
from .declarations import Declarations


@dataclass(frozen=True, eq=False)
class Targets(UnitMembers):
    """Each episode's first window. The episodes of one unit are adjacent.

    Attributes:
        starts, ends: the states before and after the window.
        returns, discounts: the window's discounted reward, and the discount of what follows.
        complete: whether it has all its steps, or terminates.
        possible: (episodes, 2) the lowest and highest return that the window allows.
        outcomes: (episodes, 2) the same, given the whole episode.
        lengths, terminated: of the whole episode.
    """

    starts: Tensor
    ends: Tensor
    returns: Tensor
    discounts: Tensor
    complete: Tensor
    possible: Tensor
    outcomes: Tensor
    lengths: Tensor
    terminated: Tensor
    units: Tensor
    lost_siblings: Tensor

    @staticmethod
    def of(episodes: Episodes, declared: Declarations, horizon: int | None) -> "Targets":
        """Cut a window of at most ``horizon`` steps from every episode, and drop none."""
        data, lengths = episodes.data, episodes.lengths
        steps, complete = lengths, episodes.terminated
        cut = whole = episodes.returns(declared.gamma)
        if horizon is not None:
            steps, complete = lengths.clamp(max=horizon), complete | (lengths >= horizon)
            cut = episodes.returns(declared.gamma, horizon)
        return Targets(
            data.observations.index_select(0, episodes.starts),
            data.next_observations.index_select(0, episodes.starts + steps - 1),
            *cut,
            complete,
            declared.possible_returns(*cut, steps),
            declared.possible_returns(*whole, lengths),
            episodes.lengths,
            episodes.terminated,
            episodes.units,
            episodes.lost_siblings,
        )

    @staticmethod
    def join(parts: Sequence["Targets"], then: Callable[[Tensor], Tensor]) -> "Targets":
        """The parts end to end, with ``then`` applied to each field."""
        columns = zip(*(part._columns() for part in parts), strict=True)
        return Targets(*(then(torch.cat(column)) for column in columns))

    def __len__(self) -> int:
        return len(self.units)

    def __getitem__(self, episodes: Any) -> "Targets":
        rows = torch.arange(len(self), device=self.units.device)[episodes]
        return Targets(*(column.index_select(0, rows) for column in self._columns()))

    @cached_property
    def continues(self) -> Tensor:
        """(episodes,) whether the window has all its steps, and the task goes on after them."""
        return self.complete & (self.discounts > 0)

    @cached_property
    def partners(self) -> Tensor:
        """(episodes,) another episode with the very same first state, or the episode itself.

        Partners are mutual, and depend only on the first states and on a hash of the ids.
        """
        partners, keys = np.arange(len(self)), state_keys(self.starts)
        order = keys.argsort()
        recurs = np.r_[False, np.diff(keys[order]) == 0, False]
        order = order[(recurs[1:] | recurs[:-1])[: len(order)]]
        order = order[np.lexsort([hash_ids(self.units.cpu()[order], 2).numpy(), keys[order]])]
        states = self.starts.cpu()[order].unsqueeze(-1).flatten(1)
        same = (states[1:] == states[:-1]).all(1).numpy()  # equal keys do not prove it
        places = np.arange(1, len(order))
        second = places[same & ((places - np.maximum.accumulate(places * ~same)) % 2 == 1)]
        partners[order[second]], partners[order[second - 1]] = order[second - 1], order[second]
        return torch.from_numpy(partners).to(self.units.device)

    @cached_property
    def alone(self) -> Tensor:
        """(episodes,) whether an episode is its own partner."""
        return self.partners == torch.arange(len(self), device=self.units.device)

    def _columns(self) -> list[Tensor]:
        return [vars(self)[each.name] for each in fields(self)]
