"""Split the data into two folds of whole units: each is held out from what the other trains."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..bellman.windows import check_returns
from ..certificates.declarations import Declarations
from ..certificates.horizon import (
    HORIZONS,
    choose_horizon,
    choose_spacing,
    forgetting_gap,
    tail_costs,
)
from ..data.checks import check_seed
from ..data.episodes import Episodes, find_episodes
from ..data.hashing import hash_ids
from ..data.source import TransitionStream
from ..data.transitions import Transitions

BLOCKS = 64  # units fall into blocks, and blocks into folds
PILOT_BLOCKS = 4  # a given function needs no training: a small fold 0 only tunes the bet
SAMPLE_ENTRIES = 2**19


class InMemory(TransitionStream):
    """All the data as one batch."""

    def __init__(self, data: Transitions) -> None:
        self.data, self.vocabulary, self.lost_episodes = data, data.vocabulary, data.lost_episodes
        self.last_steps_dropped = data.last_steps_dropped

    def __iter__(self) -> Iterator[Transitions]:
        yield self.data


@dataclass(frozen=True)
class Census:
    """Counts for each fold, as tensors whose first axis is the fold."""

    units: Tensor
    episodes: Tensor
    tail_costs: Tensor
    longest: int


class Folds:
    """Independent units, assigned to folds by a seeded hash of their ids.

    Attributes:
        tested: the folds that are bet on: both, or fold 1 alone if fold 0 is a pilot.
        drift: how far a unit's distribution may be from the one that is claimed.
        spent: the part of δ that the split itself costs.
    """

    drift, spent = 0.0, 0.0

    def __init__(
        self,
        data: Transitions | TransitionStream,
        claims: Declarations,
        *,
        seed: int,
        device: torch.device | str | None,
        pilot: bool,
    ) -> None:
        if not isinstance(data, Transitions | TransitionStream):
            raise ValueError(
                f"data is a {type(data).__name__}. Pass Transitions, or load(path) of a file."
            )
        self.source = InMemory(data) if isinstance(data, Transitions) else data
        self.claims, self.seed, self.pilot = claims, check_seed(seed), pilot
        self.tested = (1,) if pilot else (0, 1)
        self.total, self._device = self.source.total, device
        first = find_episodes(next(iter(self.source)).to(device))
        self._whole = first if isinstance(data, Transitions) else None
        self._parts: dict[int, list[Episodes]] = {}
        self.unknown, self.joined, self._ambiguous = first.unknown, first.joined, first.ambiguous
        self.example = first.cut(first.starts[:1], first.lengths[:1].clamp(max=2), first.units[:1])
        self.device, self.probe = first.starts.device, first.data.observations[:256]
        if claims.off_policy and first.data.actions is None:
            raise ValueError("A target policy needs the logged actions. Pass actions in the data.")

    def batches(self) -> Iterator[Episodes]:
        """All of this process's episodes."""
        if self._whole is not None:
            yield self._whole
        else:
            yield from (find_episodes(batch.to(self._device)) for batch in self.source)

    def training(self, fold: int | None) -> Iterator[Episodes]:
        """The episodes of one fold, or of both."""
        if fold is None:
            return self.batches()
        parts = (part for episodes in self.batches() for part in self._part(episodes, fold))
        if self._whole is None:
            return parts
        if fold not in self._parts:
            self._parts[fold] = list(parts)
        return iter(self._parts[fold])

    def units(self) -> Iterator[tuple[int, Episodes]]:
        """The units that are bet on, each batch of them with its fold."""
        if self._whole is not None:
            return ((fold, part) for fold in (0, 1) for part in self.training(fold))
        return (
            (fold, part)
            for episodes in self.batches()
            for fold in (0, 1)
            for part in self._part(episodes, fold)
        )

    def blocks(self, units: Tensor) -> Tensor:
        """The block of each unit."""
        return hash_ids(units, self.seed) % BLOCKS

    def fold_of(self, blocks: Tensor) -> Tensor:
        """The fold of each block."""
        return (blocks >= PILOT_BLOCKS).long() if self.pilot else blocks % 2

    @cached_property
    def lost(self) -> Tensor:
        """The blocks of the episodes that may have begun but left no trace; they count as worst."""
        here = self.source.lost_episodes + self._ambiguous
        count = int(self.total(torch.tensor(float(here), dtype=torch.float64, device=self.device)))
        return self.blocks(torch.arange(count, device=self.device) - 2**62)

    @cached_property
    def dropped(self) -> bool:
        """Whether a file's truncated episodes lost their last step; windows never reach it."""
        here = torch.tensor(float(self.source.last_steps_dropped), device=self.device)
        return bool(self.total(here.double())) and not self.drift

    @cached_property
    def census(self) -> Census:
        """Count the units, and refuse data that contradicts the declared ranges."""
        if self._whole is not None:
            self._check(self._whole)
        counts = torch.zeros(2, 4 + len(HORIZONS), dtype=torch.float64, device=self.device)
        longest = torch.ones(1, dtype=torch.int64, device=self.device)
        for fold, episodes in self.units():
            if self._whole is None:
                self._check(episodes)
            ended = episodes.terminated
            sizes = counts.new_tensor([int(episodes.leads.sum()), len(ended), int(ended.sum())])
            counts[fold] += torch.cat([sizes, tail_costs(episodes, self.claims.gamma)])
            longest = longest.maximum(episodes.lengths.max())
        counts = self.total(counts)
        if self.claims.gamma == 1 and self.claims.limits is None and not counts[:, 2].any():
            raise ValueError(
                "With gamma = 1 and no termination in the data, the value is undefined. Mark "
                "the terminations, or pass a gamma below 1."
            )
        counts[:, :2] += self.fold_of(self.lost).bincount(minlength=2)[:, None]
        units, episode_counts = counts[:, :2].T
        return Census(units, episode_counts, counts[:, 3:], int(self.source.gather(longest).max()))

    def horizon(self, fold: int, floor: float) -> int | None:
        """The window for the units of ``fold``, chosen from the other fold alone."""
        if self.claims.horizon is not None or not self.claims.stationary:
            return self.claims.horizon
        census, other = self.census, 1 - fold
        costs = census.tail_costs[other] / census.episodes[other].clamp(min=1)
        return choose_horizon(costs, self.claims.gamma, floor)

    def sample(self, fold: int | None, *, entries: int = SAMPLE_ENTRIES) -> Tensor:
        """Some of a fold's observations, the same however the data is batched."""
        kept = self.example.data.observations[:0]
        keys, room = self.example.units[:0], max(entries // kept.shape[1:].numel(), 256)
        for episodes in self.training(fold):
            fresh = hash_ids(episodes.units[episodes.owner], episodes.steps)
            keys, order = torch.cat([keys, fresh]).sort(stable=True)
            keys, kept = keys[:room], torch.cat([kept, episodes.data.observations])[order[:room]]
        return self.source.gather(kept)[self.source.gather(keys).argsort(stable=True)[:room]]

    def mean_at_first_states(self, function: Callable[[Tensor], Tensor]) -> float:
        """The mean over units of a function of their first state."""
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        for states in self._first_states():
            sums += torch.stack([function(states).sum(), sums.new_tensor(len(states))])
        total, count = self.total(sums).tolist()
        return total / count

    def _first_states(self) -> Iterator[Tensor]:
        for episodes in self.batches():
            yield episodes.data.observations[episodes.starts[episodes.leads]]

    def _check(self, episodes: Episodes) -> None:
        if self.claims.limits is not None:
            check_returns(episodes, self.claims.limits, self.claims.gamma)

    def _part(self, episodes: Episodes, fold: int) -> Iterator[Episodes]:
        chosen = (self.fold_of(self.blocks(episodes.units)) == fold).nonzero().squeeze(1)
        if len(chosen):
            yield episodes.select(chosen)


class LongFolds(Folds):
    """Long trajectories that forget their past: the folds are their earlier and later parts.

    The units are windows in time order, each after a gap. A longer gap parts the two folds.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        claims, whole = self.claims, self._whole
        assert claims.forgetting_time is not None
        if whole is None or whole.terminated.any() or whole.data.group_ids is not None:
            raise ValueError(
                "forgetting_time is for trajectories in memory that never terminate and have no "
                "group_ids. Leave it out to treat each episode as an independent unit."
            )
        confidence = len(self.tested) * math.log(1 / min(claims.deltas.values()))
        self.spacing = choose_spacing(
            len(whole.data), claims.gamma, claims.forgetting_time, confidence, claims.horizon
        )
        quarterings = math.ceil(math.log(100 * len(whole) / claims.delta, 4))
        self.drift, self.spent = self.spacing.drift, len(whole) * 4.0**-quarterings
        junction = forgetting_gap(claims.forgetting_time, quarterings)
        usable = (whole.lengths - junction).clamp(min=0)
        early = usable * PILOT_BLOCKS // BLOCKS if self.pilot else usable // 2
        # Columns are folds, so that flattening lists the stretches in time order.
        self._starts = torch.stack([whole.starts, whole.starts + early + junction], 1)
        self._lengths = torch.stack([early, usable - early], 1)
        stride = self.spacing.gap + self.spacing.horizon
        counts = (self._lengths // stride).flatten()
        stretch = torch.repeat_interleave(counts)
        rank = torch.arange(len(stretch), device=self.device) - (counts.cumsum(0) - counts)[stretch]
        self._windows = self._starts.flatten()[stretch] + rank * stride + self.spacing.gap
        self._window_folds = stretch % 2

    def units(self) -> Iterator[tuple[int, Episodes]]:
        assert self._whole is not None
        for fold in (0, 1):
            if len(chosen := (self._window_folds == fold).nonzero().squeeze(1)):
                lengths = torch.full_like(chosen, self.spacing.horizon)
                yield fold, self._whole.cut(self._windows[chosen], lengths, chosen)

    def blocks(self, units: Tensor) -> Tensor:
        return units * BLOCKS // max(len(self._windows), 1)

    @cached_property
    def lost(self) -> Tensor:
        return self._windows[:0]  # the claim is about the stationary distribution, not first rows

    def horizon(self, fold: int, floor: float) -> int:
        return self.spacing.horizon

    def _first_states(self) -> Iterator[Tensor]:
        return (episodes.data.observations for episodes in self.batches())

    def _part(self, episodes: Episodes, fold: int) -> Iterator[Episodes]:
        if (chosen := self._lengths[:, fold] > 0).any():
            starts, lengths = self._starts[chosen, fold], self._lengths[chosen, fold]
            yield episodes.cut(starts, lengths, episodes.units[chosen])


def split(data: Transitions | TransitionStream, claims: Declarations, **options: Any) -> Folds:
    """The folds that suit the claims; ``options`` are those of `Folds`."""
    return (Folds if claims.forgetting_time is None else LongFolds)(data, claims, **options)
