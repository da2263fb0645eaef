"""Every visited state of a sample, held in memory with the multi-step target that follows it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..bellman.windows import powers, returns_to_go
from ..certificates.sample import InMemory, Sample
from ..data.episodes import Episodes
from ..data.hashing import hash_ids
from ..data.transitions import ANNOTATIONS
from .statistics import anchored

STREAMED_ENTRIES = 2**23  # numbers of observations that are kept from a stream
FEWEST_UNITS = 64  # and units, however long they are
WINDOW = 1.5  # the mean steps in a window, over the root of the steps that a reward counts for
CERTAIN_STOP = 50.0  # -ln of a chance that is as good as none


class Visits:
    """A sample's rows, with its units in a random order, and their λ-returns.

    A row's *window* goes on to each later row with the chance ``onward``, and otherwise stops. Its
    target is the window's rewards plus the discounted value of the state that it stops in. The mean
    of that over the windows is the λ-return. Longer windows lean less on the values, and are
    noisier, so λ grows with the number of steps that a reward counts for in these data.

    Attributes:
        episodes: all of a sample in memory; of a large stream, the units that a hash picks.
        level, spread: roughly the mean and the standard deviation of the returns.
        onward: (n,) λ, or less under a target policy; 0 at the end of an episode.
    """

    def __init__(self, sample: Sample) -> None:
        self._sample, self._gamma = sample, sample.declared.gamma
        self.episodes = episodes = anchored(_pooled(sample), sample)
        self.data = data = episodes.data
        self._discounts = self._gamma * (~data.terminations).double()
        horizon = len(data) / max(float((1 - self._discounts).sum()), 1.0)
        self._to_go = returns_to_go(episodes, self._gamma)
        self.level = float(self._clip(data.rewards.mean() * horizon))
        tails = powers(self._gamma, episodes.remaining) * ~episodes.terminated[episodes.owner]
        returns = self._to_go + tails * self.level
        self.spread = max(float(returns.std(correction=0)), 1e-6 * abs(self.level)) or 1.0
        self.onward = (1 - 1 / max(WINDOW * horizon**0.5, 1)) * (episodes.remaining > 1).double()
        self.cut_short(1.0)

    def __len__(self) -> int:
        return len(self.data)

    def cut_short(self, factors: Tensor | float) -> None:
        """Multiply each row's chance of going on to the next."""
        self.onward = self.onward * factors
        hazards = (-self.onward.log()).clamp(max=CERTAIN_STOP)
        self._after = hazards.cumsum(0)
        self._before = self._after - hazards

    def stops(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """The last row of a random window from each of these."""
        draws = torch.rand(len(rows), generator=generator, dtype=torch.float64).to(rows.device)
        return torch.searchsorted(self._after, self._before[rows] - (draws + 1e-18).log_() + 1e-6)

    def targets(self, rows: Tensor, stops: Tensor, values: Tensor) -> Tensor:
        """The targets of those windows, given the values of the states that they stop in."""
        last = self.data.rewards[stops] + self._discounts[stops] * self._clip(values)
        decay = self._gamma ** (stops - rows).double()
        return torch.addcmul(self._to_go[rows], decay, last - self._to_go[stops])

    def discounts(self, rows: Tensor, stops: Tensor) -> Tensor:
        """What each of those values is multiplied by."""
        return self._gamma ** (stops - rows).double() * self._discounts[stops]

    def mean_targets(self, first: int, values: Tensor) -> Tensor:
        """The λ-return of each row from ``first`` on, given the value of stopping after each."""
        onward, discounts = self.onward[first:], self._discounts[first:]
        total = self.data.rewards[first:] + discounts * (1 - onward) * self._clip(values)
        share, span = discounts * onward, 1  # of the λ-return that lies `span` rows ahead
        while (share > 1e-12).any():
            total, share = total + share * total.roll(-span), share * share.roll(-span)
            span *= 2
        return total

    def before(self, row: int) -> Sample:
        """The earlier rows, as a sample that this process holds alone."""
        episodes = self.episodes
        kept = episodes.starts < row
        starts = episodes.starts[kept]
        part = episodes.cut(starts, episodes.lengths[kept].minimum(row - starts), starts)
        alone: dict[str, Any] = {"source": InMemory(part.data), "lost": starts[:0], "windows": None}
        return replace(self._sample, batches=lambda: [part], whole=part, **alone)

    def _clip(self, values: Tensor) -> Tensor:
        limits = self._sample.declared.limits
        return values if limits is None else limits.clip(values)


def _pooled(sample: Sample) -> Episodes:
    """The same episodes in the same order, however the sample is batched or shared out."""
    census, example = sample.census, sample.example
    room = STREAMED_ENTRIES / example.data.observations[0].numel() / max(census.rows, 1)
    share = max(room, FEWEST_UNITS / max(census.units, 1))
    parts = []
    for part in sample.batches():
        kept = hash_ids(part.units, 2) % 2**20 < share * 2**20
        parts.append(part if isinstance(sample.source, InMemory) else part.select(kept))

    def joined(columns: list[Tensor], like: Tensor) -> Tensor:
        return sample.source.gather(torch.cat([like[:0], *columns]))

    data = example.data[:0]
    for name, like in vars(example.data).items():
        if name in ANNOTATIONS:  # which only some batches may have, and no fit reads
            vars(data)[name] = None
        elif isinstance(like, Tensor):
            vars(data)[name] = joined([vars(part.data)[name] for part in parts], like)
    lengths = joined([part.lengths for part in parts], example.lengths)
    units = joined([part.units for part in parts], example.units)
    order = torch.arange(len(data), device=sample.device)
    episodes = Episodes(data, order, lengths.cumsum(0) - lengths, lengths, units)
    return episodes.select(hash_ids(units, 3).argsort(stable=True))
