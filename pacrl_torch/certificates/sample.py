"""Independent units with their declarations, read in batches: all the data, or one fold of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..bellman.windows import check_returns
from ..data.clock import Clock
from ..data.episodes import Episodes, end_at, find_episodes
from ..data.hashing import hash_ids
from ..data.probabilities import has_atoms
from ..data.source import TransitionStream
from ..data.splits import BLOCKS, blocks, lost_ids
from ..data.survey import Survey, take_survey
from ..data.transitions import Transitions
from .declarations import Declarations
from .horizon import Lengths, length_table
from .targets import Targets

SAMPLE_ENTRIES = 2**19
MOST_KEPT = 2**14  # units whose first windows a sample keeps in memory


class InMemory(TransitionStream):
    """All the data as one batch."""

    def __init__(self, data: Transitions) -> None:
        self.data, self.vocabulary, self.lost_episodes = data, data.vocabulary, data.lost_episodes
        self.last_steps_dropped = data.last_steps_dropped

    def __iter__(self) -> Iterator[Transitions]:
        yield self.data


class Census(NamedTuple):
    """Counts over all processes. Lost episodes are among the units and the episodes."""

    units: int
    episodes: int
    terminated: int
    rows: int
    longest: int
    rewards: float
    lengths: Lengths


@dataclass(eq=False)
class Sample:
    """What a loss or a certifier reads.

    Attributes:
        batches: yields this process's episodes, each time that it is called.
        whole: those episodes, if they are in memory.
        first: any episodes of the data, which show its shapes and how its units were found.
        lost: ids for the episodes that may have begun but left no trace; they count as worst.
        dropped: whether truncated episodes lost their last step.
        logged: like ``batches``, but all the data as the user gave it, even in a fold.
        windows: for long trajectories, the stretches that are bet on, numbered in time order.
        drift: how far a unit's distribution may be from the one that is claimed.
        spent: the part of δ that the split itself costs.
        first_states: where a target policy is valued, if not where the episodes began.
        shared: what the estimators have found that serves every policy.
    """

    declared: Declarations
    source: TransitionStream
    batches: Callable[[], Iterable[Episodes]]
    whole: Episodes | None
    first: Episodes
    lost: Tensor
    dropped: bool
    clock: Clock | None
    logged: Callable[[], Iterable[Episodes]]
    windows: list[Episodes] | None = None
    drift: float = 0.0
    spent: float = 0.0
    first_states: Tensor | None = None
    shared: dict[Any, Any] = field(default_factory=dict, init=False)
    _targets: dict[int | None, list[Targets]] = field(default_factory=dict, init=False)
    _kept: dict[int | None, Targets] = field(default_factory=dict, init=False)

    @staticmethod
    def of(data: Any, declared: Declarations, device: torch.device | str | None = None) -> "Sample":
        """All of a user's data."""
        if not isinstance(data, Transitions | TransitionStream):
            raise ValueError(
                f"data is a {type(data).__name__}. Pass Transitions, or load(path) of a file."
            )
        source = InMemory(data) if isinstance(data, Transitions) else data
        batch, steps = next(iter(source)).to(device), declared.finite_horizon
        if declared.off_policy and batch.actions is None:
            raise ValueError("A target policy needs the logged actions. Pass actions in the data.")
        clock = None if steps is None else Clock.of(steps, batch.observations)

        def read(batch: Transitions) -> Episodes:
            return find_episodes(end_at(batch.to(device), steps))

        def timed(episodes: Episodes) -> Episodes:
            return episodes if clock is None else clock.timed(episodes)

        first = timed(plain := read(batch))
        whole = first if isinstance(data, Transitions) else None
        here = [source.lost_episodes + first.ambiguous, source.last_steps_dropped]
        lost, dropped = source.total(batch.rewards.new_tensor(here)).tolist()
        ids = lost_ids(int(lost), batch.rewards.device)
        logged = (lambda: map(read, source)) if whole is None else lambda: [plain]
        batches = (lambda: map(timed, logged())) if whole is None else lambda: [first]
        return Sample(declared, source, batches, whole, first, ids, bool(dropped), clock, logged)

    @property
    def device(self) -> torch.device:
        """Where the episodes are."""
        return self.lost.device

    @cached_property
    def example(self) -> Episodes:
        """One short episode, which gives the shape of a sum that has no terms."""
        first = self.first
        return first.cut(first.starts[:1], first.lengths[:1].clamp(max=2), first.units[:1])

    @property
    def probe(self) -> Tensor:
        """Some observations as the user gave them, to try a callable on."""
        return self.untimed(self.first.data.observations[:256])

    def untimed(self, states: Tensor) -> Tensor:
        """States without the step that a finite horizon adds to them."""
        return states if self.clock is None else self.clock.detach(states)

    def units(self) -> Iterable[Episodes]:
        """This process's units that are bet on."""
        return self.batches() if self.windows is None else self.windows

    def blocks(self, units: Tensor) -> Tensor:
        """The order in which an interval reads the units: by time if they depend on one another."""
        return blocks(units, 0) if self.windows is None else units % BLOCKS

    @cached_property
    def census(self) -> Census:
        """Count the units; see also `check_together`."""
        sums, tables, lost = np.zeros(2), [np.zeros((0, 2), np.int64)], len(self.lost)
        limits = self.declared.limits
        for part in self.units():
            if limits is not None and not isinstance(self.source, InMemory):
                check_returns(part, limits, self.declared.gamma)
            sums += int(part.leads.sum()), float(part.data.rewards.sum())
            tables.append(length_table(part.lengths, part.terminated))
        units, rewards = self.source.total(torch.tensor(sums, device=self.device)).tolist()
        table = self.source.gather(torch.tensor(np.concatenate(tables), device=self.device))
        steps, ended, counts = lengths = Lengths.of(table.numpy(force=True))
        return Census(
            units=int(units) + lost,
            episodes=int(counts.sum()) + lost,
            terminated=int(counts @ ended),
            rows=int(counts @ steps),
            longest=int(steps.max(initial=1)),
            rewards=rewards,
            lengths=lengths,
        )

    @cached_property
    def survey(self) -> Survey:
        """What the checks read of the ``logged`` data, and its fingerprint."""
        return take_survey(self.logged(), self.source)

    @cached_property
    def lossy(self) -> bool:
        """Whether some steps are missing for want of a final observation: by their outcome."""
        found = sum((e.lost_siblings.sum() for e in self.batches()), self.lost.new_zeros(()))
        return bool(self.source.total(found)) or self.dropped or len(self.lost) > 0

    @cached_property
    def cut_evenly(self) -> bool:
        """Whether every truncation looks like one time limit, and not like a step that was lost."""
        steps, terminated, _ = self.census.lengths
        return bool((terminated | (steps == self.census.longest)).all()) and not self.lossy

    @cached_property
    def atoms(self) -> bool:
        """Whether some logged actions recur, so that they have no density."""
        return has_atoms(self.states(of=lambda data: data.actions))

    def targets(self, horizon: int | None) -> Iterable[Targets]:
        """The first window of each of this process's episodes, a batch at a time."""
        found = (Targets.of(episodes, self.declared, horizon) for episodes in self.units())
        if self.whole is not None and horizon not in self._targets:
            self._targets[horizon] = list(found)
        return self._targets.get(horizon, found)

    def kept(self, horizon: int | None) -> Targets:
        """The first windows of all processes' units, or of about `MOST_KEPT` that a hash picks."""
        if horizon not in self._kept:
            parts = [
                part if self.census.units <= MOST_KEPT else part[self.is_kept(part.units)]
                for part in self.targets(horizon)
            ]
            if self.whole is None:
                none = Targets.of(self.example, self.declared, horizon)[:0]
                parts = [Targets.join([none, *parts], self.source.gather)]
            (self._kept[horizon],) = parts
        return self._kept[horizon]

    @cached_property
    def kept_lost(self) -> int:
        """How many lost episodes go with the `kept` units."""
        return len(self.lost) and int(self.is_kept(self.lost).sum())

    def is_kept(self, units: Tensor, most: float = MOST_KEPT) -> Tensor:
        """Whether `kept` has each of these units; or is each among about ``most`` of those."""
        return hash_ids(units, 1) % max(self.census.units, 1) < most

    def reduce(
        self,
        horizon: int | None,
        measure: Callable[[Targets], Tensor],
        empty: Tensor,
        merge: Callable[[Tensor], Tensor] = lambda stacked: stacked.sum(0),
    ) -> Tensor:
        """Measure the first windows of all processes' units, a batch at a time, and merge that.

        ``empty`` is the measure of no windows. ``merge`` takes measures stacked on a first axis.
        """
        if self.census.units <= MOST_KEPT:
            return measure(kept) if len(kept := self.kept(horizon)) else empty
        found = empty
        for cut in self.targets(horizon):
            found = merge(torch.stack([found, measure(cut)]))
        return merge(self.source.gather(found[None]))

    def states(
        self,
        *,
        entries: int = SAMPLE_ENTRIES,
        of: Callable[[Transitions], Any] = lambda data: data.observations,
    ) -> Tensor:
        """Some of the visited states, or of other rows, the same however the data is batched."""
        kept, width = of(self.example.data)[:0], self.example.data.observations[0].numel()
        keys, room = self.lost[:0], max(entries // width, 256)
        for episodes in self.batches():
            fresh = hash_ids(episodes.units[episodes.owner], episodes.steps)
            keys, order = torch.cat([keys, fresh]).sort(stable=True)
            keys, kept = keys[:room], torch.cat([kept, of(episodes.data)])[order[:room]]
        return self.source.gather(kept)[self.source.gather(keys).argsort(stable=True)[:room]]


def check_together(sample: Sample, parts: Sequence[Sample]) -> None:
    """Refuse data that contradicts the declarations. ``parts`` hold all of the sample's units.

    A stream is checked while its parts are counted, and data in memory at once.
    """
    declared = sample.declared
    if sample.whole is not None and declared.limits is not None:
        check_returns(sample.whole, declared.limits, declared.gamma)
    ended = sum(part.census.terminated for part in parts)
    if declared.gamma == 1 and declared.limits is None and not ended:
        raise ValueError(
            "With gamma = 1 and no termination in the data, the value is undefined. Mark the "
            "terminations, pass finite_horizon, or pass a gamma below 1."
        )
