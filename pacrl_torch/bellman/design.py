"""Training rows, encoded a piece at a time, and sums over all the pieces."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.episodes import Episodes
from ..features.base import FeatureMap
from ..features.discrete import StateAction
from ..features.rows import Rows
from .windows import windows

CACHED_ENTRIES = 2**24  # encoded numbers kept between passes
Sums = dict[str, Tensor]


@dataclass(frozen=True)
class Piece:
    """Rows whose temporal differences are ``returns + discounts · endsᵀw - rowsᵀw``."""

    episodes: Episodes
    rows: Rows
    ends: Rows
    returns: Tensor
    discounts: Tensor

    def change(self, weights: Tensor) -> Tensor:
        """(n,) ψᵀw, the value of each row less the discounted value of what follows."""
        return self.rows @ weights - self.discounts * (self.ends @ weights)

    def to_the_end(self, gamma: float) -> "Piece":
        """The same rows, with targets that run to the end of their episodes."""
        cut = windows(self.episodes, gamma=gamma, horizon=None, every_step=True)
        return Piece(self.episodes, self.rows, self.ends[cut.last], cut.returns, cut.discounts)


class Design:
    """The one-step temporal differences of some episodes under some features.

    Args:
        batches: yields the episodes, each time that it is called.
        example: any episodes; they give the shape of a sum that has no terms in this process.
        policy: (n, actions) probabilities of a target policy, with `StateAction` features.
        total: sums a tensor over processes.
    """

    def __init__(
        self,
        batches: Callable[[], Iterable[Episodes]],
        example: Episodes,
        features: FeatureMap,
        *,
        gamma: float,
        policy: Callable[[Tensor], Tensor] | None = None,
        total: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        self.features, self.gamma, self.policy, self.total = features, gamma, policy, total
        self._batches, self._example = batches, example
        self._cache: list[Piece] | None = None

    def sum(self, summand: Callable[[Piece], Sums]) -> Sums:
        """Add up named tensors over all pieces, in all processes."""
        sums: Sums = {}
        for piece in self.pieces():
            for name, part in summand(piece).items():
                sums[name] = sums[name] + part if name in sums else part
        if not sums:
            shapes = summand(next(self._encode(self._example)))
            sums = {name: torch.zeros_like(part) for name, part in shapes.items()}
        return {name: self.total(part) for name, part in sums.items()}

    def pieces(self) -> Iterator[Piece]:
        """This process's pieces, from memory if they fitted there on an earlier pass."""
        if self._cache is not None:
            yield from self._cache
            return
        kept, entries = [], 0
        for episodes in self._batches():
            for piece in self._encode(episodes):
                entries += len(piece.rows) * (piece.rows.entries + piece.ends.entries + 8)
                kept.append(piece)
                if entries > CACHED_ENTRIES:
                    kept.clear()
                yield piece
        self._cache = kept if entries <= CACHED_ENTRIES else None

    def _encode(self, episodes: Episodes) -> Iterator[Piece]:
        # Rewards more than `longest` steps ahead hardly count, so longer episodes are cut.
        longest = int(min(max(8 / max(1 - self.gamma, 1e-9), 32), 1024))
        for part in episodes.pieces(longest=longest, rows=self.features.block):
            data, features = part.data, self.features
            if self.policy is None:
                rows, ends = map(features.encode, (data.observations, data.next_observations))
            else:
                assert isinstance(features, StateAction)
                rows = features.encode(data.observations, data.actions)
                shares = self.policy(data.next_observations)
                ends = features.expected(data.next_observations, shares)
            yield Piece(part, rows, ends, data.rewards, self.gamma * (~data.terminations).double())
