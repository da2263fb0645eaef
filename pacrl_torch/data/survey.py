"""One pass over the data that keeps what the checks need, in bounded memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .episodes import Episodes
from .fingerprint import KEPT, Fingerprint, count, count_runs, episode_keys, merge
from .hashing import mix, state_keys
from .source import TransitionStream
from .vocabulary import Vocabulary

LAGS = (1, 8, 64)  # steps after which a sampled episode's state is kept
AXES = 8  # wider observations are summed into this many coordinates
FEW_UNITS = 20  # fewer are cut into pieces, so that one long run has many keys too
_PIECE = 64
# The most entries in each sample; `Survey` describes them.
_SIZES = {"by_hash": 4096, "by_id": 1024, "by_row": 1024, "members": 2**14, "sequence": 2**15}
_LATEST = 7  # episodes that are kept from the end of a cluster or group, besides its first
_BITS = 15

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Survey:
    """Tables of keys and samples of units, the same in every process.

    Attributes:
        tables: counts of keys. Besides a fingerprint's, they count each unit's first state
            (``firsts``), the state where it was cut off (``lasts``), and the first states of the
            units that were cut off where they began (``loops``).
        sample: units that a hash chose. Each has its ``first`` and ``last`` point and their keys
            (``ends``), whether it is ``open`` (cut off), and its ``size`` in episodes. One of its
            episodes gives the points and ``keys`` of a ``path``, at step 0 and after each of
            `LAGS`, and whether it is ``alive`` then.
        heads: the first units in the order of their ids, and in that of their rows.
        members: episodes of the clusters or groups that a hash chose, in the order of their rows.
            Each has its ``first`` point and that state's ``key``, how many episodes of its unit
            came ``before`` and ``after`` it, and ``outcomes``: total reward, length, termination.
        sequence: the keys of the first units' episodes, in the order of their ids.
        units, grouped, width: the number of units; whether they are groups; a state's numbers.
        gather: joins an array with those of the other processes, along its first axis.
    """

    tables: Columns
    sample: Columns
    heads: tuple[Columns, Columns]
    members: Columns
    sequence: np.ndarray
    units: int
    grouped: bool
    width: int
    gather: Callable[[np.ndarray], np.ndarray]

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """What a result or a prior remembers of these data."""
        names = ("states", "episodes", "runs")
        return Fingerprint(self.swept, *(torch.from_numpy(self.tables[name]) for name in names))

    @cached_property
    def lattice(self) -> float:
        """The points of the smallest even grid that holds the sampled first states."""
        first = self.sample["first"]
        if np.isin(first, (0, 1)).all() and (first.sum(1) == 1).all():  # one-hot
            return float(self.width)
        gaps = np.diff(np.sort(first, 0), axis=0)
        sides = gaps.sum(0) / np.where(gaps > 0, gaps, np.inf).min(0, initial=np.inf) + 1
        return float(sides.clip(max=1e30).prod()) if self.width <= AXES else np.inf

    @cached_property
    def swept(self) -> bool:
        """Whether first states fill a grid in equal numbers, as if listed instead of drawn.

        Such a design is more even than chance, and safe.
        """
        keys, counts = self.tables["firsts"].T
        states = len(keys) if len(keys) < KEPT else KEPT * 2.0**63 / keys[-1]
        even = counts.max() <= counts.min() + (counts.min() > 1)
        return bool(even and states > 1 and states >= self.lattice / 4)

    def place(self, points: np.ndarray) -> np.ndarray:
        """Points moved into the unit cube, where the sampled ones are spread about evenly."""
        centre, spread = self._scales
        return np.arctan((points - centre) / spread) / np.pi + 0.5

    def partitions(self, points: np.ndarray, *, finest: int = _BITS) -> np.ndarray:
        """(grids, n) each point's cell, below 2^``finest``, in grids on each axis and on all."""
        digits = (self.place(points).T * (2**_BITS - 1)).astype(np.int32, order="C")
        fine, depth = (_BITS, _BITS + 6) if finest == _BITS else (2, finest)
        # A grid on all axes halves them in turn.
        levels, axes = np.divmod(np.arange(depth // 3 * 3, dtype=np.int32), len(digits))
        bits = digits[axes] >> np.maximum(_BITS - 1 - levels, 0)[:, None] & 1
        joint = 4 * bits[::3] + 2 * bits[1::3] + bits[2::3]
        for level in range(1, len(joint)):
            joint[level] += 8 * joint[level - 1]
        hashed = mix(joint[finest // 3 :].astype(np.int64)) >> (63 - finest)
        single = [digits >> (_BITS - 5), digits >> (_BITS - fine)]
        return np.vstack([*single, joint[: finest // 3], hashed], dtype=np.int32)

    @cached_property
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        points = np.concatenate([self.sample["first"], self.sample["last"]])
        return points.mean(0), points.std(0).clip(min=1e-100)


def take_survey(batches: Iterable[Episodes], source: TransitionStream | None = None) -> Survey:
    """Survey this process's batches of whole units. ``source`` joins those of all processes."""
    tables: Columns = {}
    samples: dict[str, Columns] = {name: {} for name in _SIZES}
    units = 0
    for episodes in batches:
        batch = _Batch(episodes, episodes.data.vocabulary if source is None else source.vocabulary)
        for name, table in batch.tables().items():
            tables[name] = merge(np.concatenate([tables[name], table])) if name in tables else table
        for name, fresh in batch.samples().items():
            samples[name] = _smallest(_SIZES[name], fresh, samples[name])
        units += len(batch.leads)

    def gather(values: np.ndarray) -> np.ndarray:
        return values if source is None else source.gather(torch.from_numpy(values)).numpy()

    if len(everyone := gather(np.array([units]))) > 1:
        units, tables = int(everyone.sum()), {k: merge(gather(v)) for k, v in tables.items()}
        for name, own in samples.items():
            samples[name] = _smallest(_SIZES[name], {k: gather(v) for k, v in own.items()})
    # Episodes that seldom recur are told apart without their order.
    keys = samples["sequence"]["keys"][: None if len(tables["episodes"]) < KEPT else 0]
    data = episodes.data
    return Survey(
        tables | {"runs": count_runs(keys)},
        samples["by_hash"],
        (samples["by_id"], samples["by_row"]),
        samples["members"],
        keys,
        units,
        grouped=data.group_ids is not None and data.cluster_ids is None,
        width=data.observations.shape[1:].numel(),
        gather=gather,
    )


def as_points(states: Tensor) -> np.ndarray:
    """(n, at most `AXES`) float64 coordinates."""
    rounded = states.reshape(len(states), states.shape[1:].numel()).to("cpu", torch.float32)
    flat = rounded.clamp(-1e30, 1e30).numpy()
    if (width := flat.shape[1]) > AXES:
        flat = np.add.reduceat(flat, np.arange(AXES) * width // AXES, 1, np.float64)
    return flat.astype(np.float64)


def one_episode_each(leads: np.ndarray, sizes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """An episode of each unit at random, which in the mean is what the unit stands for."""
    return leads + mix(hashes) % sizes


class _Batch:
    """The units of one batch. A unit runs from its first episode's start to its last one's end."""

    def __init__(self, episodes: Episodes, vocabulary: Vocabulary | None) -> None:
        self.episodes, self.data, self.vocabulary = episodes, episodes.data, vocabulary
        self.starts, self.lengths = episodes.starts.cpu().numpy(), episodes.lengths.cpu().numpy()
        leading = episodes.leads.cpu().numpy()
        self.leads = np.flatnonzero(leading)
        # Only a unit's first episode gets keys, so that independent units give independent keys.
        leads: slice | np.ndarray = slice(None) if leading.all() else self.leads
        self.ids, self.firsts = episodes.units.cpu().numpy()[leads], self.starts[leads]
        self.lasts = np.append(self.firsts[1:], len(self.data)) - 1
        self.open = ~self.data.terminations.cpu().numpy()[self.lasts]
        states = state_keys(self.data.observations, vocabulary)
        self.start_keys = states[self.starts]
        self.first_keys, self.last_keys = states[self.firsts], self._keys_after(self.lasts)
        starts, ends, self.order = self.starts, self.last_keys, self.ids
        if len(self.leads) < FEW_UNITS:
            pieces = -(-self.lengths // _PIECE)
            offsets = np.repeat(starts - _PIECE * (pieces.cumsum() - pieces), pieces)
            starts, leads = offsets + _PIECE * np.arange(len(offsets)), slice(None)
            self.order = episodes.units.cpu().numpy().repeat(pieces)
        if len(starts) > len(ends):
            ends = self._keys_after(np.append(starts[1:], len(states)) - 1)
        least, contents = episode_keys(states, self.data.rewards, ends, starts)
        self.least, self.contents = least[leads], contents[leads]

    def tables(self) -> Columns:
        firsts = count(self.first_keys)
        return {
            "states": firsts if len(self.ids) == len(self.data) else count(self.least),
            "episodes": count(self.contents),
            "firsts": firsts,
            "lasts": count(self.last_keys[self.open]),
            "loops": count(self.last_keys[self.open & (self.last_keys == self.first_keys)]),
        }

    def samples(self) -> dict[str, Columns]:
        rows, hashes, found = self.episodes.rows.cpu().numpy(), mix(self.ids), {}
        for name, order in {
            "by_hash": hashes,
            "by_id": self.ids,
            "by_row": rows[self.firsts],
        }.items():
            units = _least(order, _SIZES[name])
            found[name] = {
                "order": order[units],
                "first": as_points(_rows(self.data.observations, self.firsts[units])),
                "last": as_points(_rows(self.data.next_observations, self.lasts[units])),
                "open": self.open[units],
                **(self._paths(units, hashes[units]) if name == "by_hash" else {}),
            }
        early = slice(_SIZES["sequence"])  # a batch's units are in the order of their ids
        sequence = {"order": self.order[early], "keys": self.contents[early]}
        return found | {"members": self._members(hashes, rows), "sequence": sequence}

    def _members(self, hashes: np.ndarray, rows: np.ndarray) -> Columns:
        named = self.data.cluster_ids is not None or self.data.group_ids is not None
        starts = self.starts[: None if named else 0]
        places = np.arange(len(starts))
        units = self.leads.searchsorted(places, "right") - 1
        before = places - self.leads[units]
        after = np.bincount(units)[units] - before - 1
        kept = (before == 0) | (after < _LATEST)
        picked = np.lexsort((rows[starts], units))[kept]
        totals = np.add.reduceat(self.data.rewards.cpu().numpy(), starts)[picked]
        starts, lengths = starts[picked], self.lengths[picked]
        ended = self.data.terminations.cpu().numpy()[starts + lengths - 1]
        return {
            "order": hashes[units[kept]],
            "first": as_points(_rows(self.data.observations, starts)),
            "key": self.start_keys[picked],
            "before": before[kept],
            "after": after[kept],
            "outcomes": np.stack([totals, lengths, ended], 1),
        }

    def _paths(self, units: np.ndarray, hashes: np.ndarray) -> Columns:
        sizes = np.append(self.leads, len(self.starts))[units + 1] - self.leads[units]
        picked = one_episode_each(self.leads[units], sizes, hashes)
        starts, lengths = self.starts[picked], self.lengths[picked, None]
        steps = starts[:, None] + lengths.clip(max=LAGS) - 1
        later = _rows(self.data.next_observations, steps.T.ravel())
        path = torch.cat([_rows(self.data.observations, starts), later])
        return {
            "size": sizes,
            "ends": np.stack([self.first_keys[units], self.last_keys[units]], 1),
            "alive": (lengths >= LAGS) & ~self.data.terminations.cpu().numpy()[steps],
            "path": as_points(path).reshape(1 + len(LAGS), len(units), -1).swapaxes(0, 1),
            "keys": state_keys(path).reshape(-1, len(units)).T,
        }

    def _keys_after(self, rows: np.ndarray) -> np.ndarray:
        return state_keys(_rows(self.data.next_observations, rows), self.vocabulary)


def _rows(values: Tensor, rows: np.ndarray) -> Tensor:
    return values.index_select(0, torch.from_numpy(rows).to(values.device))


def _least(values: np.ndarray, size: int) -> np.ndarray:
    """Where the ``size`` least of some distinct values are."""
    last = min(size, len(values)) - 1
    ascending = (values[1:] > values[:-1]).all()
    return np.flatnonzero(values <= (values if ascending else np.partition(values, last))[last])


def _smallest(size: int, *parts: Columns) -> Columns:
    """The ``size`` entries of some samples that come first in their ``order``."""
    joined = {name: np.concatenate([part[name] for part in parts if part]) for name in parts[0]}
    order = joined["order"].argsort(kind="stable")[:size]
    return {name: column.take(order, 0) for name, column in joined.items()}
