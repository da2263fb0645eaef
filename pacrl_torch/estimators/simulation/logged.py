"""The rows and the first states that a simulator reads, the same however the logs are batched."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...certificates.sample import Sample
from ...data.episodes import Episodes
from ...data.hashing import hash_ids
from ..equations import gathered, host, total

MOST_ROWS, MOST_ENTRIES = 2**16, 2**23  # that are kept in memory
RUN = 64  # consecutive rows of a unit that are kept or left out together
FEWEST_UNITS = 16  # with fewer, stretches of their episodes are dealt to the members
GOES_ON, ENDS, LAST = range(3)  # the kinds of row; the last is at a finite horizon


class Logged(NamedTuple):
    """Runs of consecutive rows, with the runs in random order. Observations are flat.

    Attributes:
        following: the next observation or, if the episode does not go on, the same one.
        probabilities: the logger's, of each row's action; NaN if they are unknown.
        earlier: how many steps of the row's episode come just before it here.
        units: the place of the row's unit in `Scores.influences`.
        keys, shuffle: a hash that the rows of a unit share, and a hash of each row.
    """

    observations: np.ndarray
    following: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    probabilities: np.ndarray
    kinds: np.ndarray
    steps: np.ndarray
    earlier: np.ndarray
    units: np.ndarray
    keys: np.ndarray
    shuffle: np.ndarray

    def take(self, chosen: np.ndarray | slice) -> "Logged":
        """Some of the rows."""
        return Logged(*(column[chosen] for column in self))


class Starts(NamedTuple):
    """Flat first observations, in runs of one unit's, with the units in random order.

    Attributes:
        begins, counts: where each unit's run is.
        places: each unit's place in `Scores.influences`, which has ``units`` entries.
    """

    observations: np.ndarray
    begins: np.ndarray
    counts: np.ndarray
    places: np.ndarray
    units: int


def time_limit(sample: Sample) -> int | None:
    """The declared horizon, or the greatest length if many episodes have it and all terminate."""
    if sample.declared.finite_horizon is not None:
        return sample.declared.finite_horizon
    longest, counts = sample.census.longest, np.zeros(2)
    for episodes in sample.batches():
        ended = episodes.terminated[episodes.lengths == longest]
        counts += [len(ended), int(ended.sum())]
    reached, terminated = total(sample, counts)
    return longest if reached == terminated >= max(5, sample.census.episodes / 20) else None


def read(
    sample: Sample, halves: Sequence[Sample], horizon: int | None, seed: int
) -> tuple[Logged, Starts]:
    """All rows and first states, or a random part of them if they are too many."""
    census, room = sample.census, min(MOST_ROWS, MOST_ENTRIES // sample.probe[0].numel() + 8 * RUN)
    ids, keys, firsts = [host(sample.lost[:0])], [host(sample.lost[:0])], []
    for episodes in (each for half in halves for each in half.batches()):
        hashes = hash_ids(episodes.units, 2)
        kept = hashes % census.units < room
        ids.append(host(hashes[episodes.leads]))
        keys.append(host(hashes[kept]))
        firsts.append(_flat(sample, episodes.data.observations[episodes.starts[kept]]))
    firsts.append(_flat(sample, sample.example.data.observations[:0]))
    every, own, first = (gathered(sample, np.concatenate(x)) for x in (ids, keys, firsts))
    if sample.first_states is not None:  # each is then a unit of its own
        first = _flat(sample, sample.first_states)
        own = host(hash_ids(torch.arange(len(first))))
    order, ranks = np.argsort(own, kind="stable"), np.argsort(every)
    distinct, begins, counts = np.unique(own[order], return_index=True, return_counts=True)

    parts = [_rows(sample, episodes, horizon, room, seed) for episodes in sample.batches()]
    parts.append([column[:0] for column in _rows(sample, sample.example, horizon, room, seed)])
    runs, *columns = (gathered(sample, np.concatenate(part)) for part in zip(*parts, strict=True))
    logged = Logged(*columns).take(np.argsort(runs, kind="stable"))
    places, units = (
        ranks[every[ranks].searchsorted(x) % len(every)] for x in (distinct, logged.units)
    )
    return logged._replace(units=units), Starts(first[order], begins, counts, places, len(every))


def as_observations(sample: Sample, flat: np.ndarray, steps: np.ndarray | int) -> Tensor:
    """Flat observations as a policy takes them, at these steps."""
    seen = torch.from_numpy(flat).to(sample.probe).reshape(-1, *sample.probe.shape[1:])
    return seen if sample.clock is None else sample.clock.attach(seen, torch.as_tensor(steps))


def _flat(sample: Sample, states: Tensor) -> np.ndarray:
    flat = sample.untimed(states).reshape(len(states), sample.probe[0].numel())
    return host(flat.double() if flat.is_floating_point() else flat.long())


def _rows(
    sample: Sample, episodes: Episodes, horizon: int | None, room: int, seed: int
) -> list[np.ndarray]:
    """A hash of each row's run, and then the fields of `Logged`."""
    census, units = sample.census, episodes.units[episodes.owner]
    unit_starts = episodes.starts[episodes.leads][episodes.leads.cumsum(0) - 1]
    within = torch.arange(len(units), device=units.device) - unit_starts[episodes.owner]
    runs = hash_ids(units, within // RUN)
    kept = runs % census.rows < room
    data, steps, units, within = (
        episodes.data[kept],
        episodes.steps[kept],
        units[kept],
        within[kept],
    )
    assert data.actions is not None
    kinds = torch.where(steps + 1 == (horizon or 0), LAST, data.terminations * ENDS)
    states, following = (_flat(sample, x) for x in (data.observations, data.next_observations))
    stretch = census.rows // (2 * FEWEST_UNITS) if census.units < FEWEST_UNITS else census.longest
    known = data.logged_probabilities()
    others = (
        data.actions.reshape(len(steps), data.actions.shape[1:].numel()).double(),
        data.rewards,
        data.rewards * torch.nan if known is None else known,
        kinds,
        steps,
        steps.minimum(within % RUN),
        hash_ids(units, 2),
        hash_ids(units, seed + steps // max(stretch, 1)),
        hash_ids(units, within),
    )
    following = np.where(host(kinds == GOES_ON)[:, None], following, states)
    return [host(runs[kept]), states, following, *map(host, others)]
