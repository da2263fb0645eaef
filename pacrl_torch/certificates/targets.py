"""What a bet on first states needs of each episode, which is far less than its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.episodes import Episodes
from ..data.hashing import hash_ids, state_keys
from ..data.units import UnitMembers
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
        if not torch.equal(steps, lengths):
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
        partners, by_hash = np.arange(len(self)), hash_ids(self.units, 2).cpu().numpy().argsort()
        by_state = np.unique(state_keys(self.starts), return_inverse=True)[1][by_hash]
        order = by_hash[np.sort(by_state << 32 | partners) & (2**32 - 1)]  # a quick stable sort
        states = self.starts.cpu().index_select(0, torch.from_numpy(order)).unsqueeze(-1).flatten(1)
        # Equal keys do not prove that states are equal.
        places, same = partners[1:], (states[1:] == states[:-1]).all(1).numpy()
        second = places[same & ((places - np.maximum.accumulate(places * ~same)) % 2 == 1)]
        partners[order[second]], partners[order[second - 1]] = order[second - 1], order[second]
        return torch.from_numpy(partners).to(self.units.device)

    @cached_property
    def alone(self) -> Tensor:
        """(episodes,) whether an episode is its own partner."""
        return self.partners == torch.arange(len(self), device=self.units.device)

    def _columns(self) -> list[Tensor]:
        return [vars(self)[each.name] for each in fields(self)]
