"""A record of which data something was fitted to, made of hashes and their counts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .hashing import mix

KEPT = 8192  # distinct keys in one table of counts
RUN = 48  # changes in a row. Each is matched by chance at most half of the time


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """Three tables of (key, count), each a sample of at most 8,192 keys.

    Attributes:
        swept: whether first states were listed in equal numbers instead of drawn.
        states: each episode's least state key, which survives cutting and shuffling the rows.
        episodes: each episode's states and rewards, which tell more where states recur.
        runs: the order of the episodes, where even whole episodes recur: see `count_runs`.
    """

    swept: bool
    states: Tensor
    episodes: Tensor
    runs: Tensor


def distinct(fingerprints: Iterable[Fingerprint]) -> tuple[Fingerprint, ...]:
    """The fingerprints without repeats, so that a chain of priors holds each data set once."""
    kept: list[Fingerprint] = []
    for new in fingerprints:
        if not any(
            torch.equal(new.episodes, old.episodes) and torch.equal(new.runs, old.runs)
            for old in kept
        ):
            kept.append(new)
    return tuple(kept)


def count(keys: np.ndarray) -> np.ndarray:
    """(k, 2) the `KEPT` smallest distinct keys, each with its count.

    That is a random sample of the distinct keys, and a key is in it with all of its repeats.
    """
    if len(keys) > 8 * KEPT:  # unless keys repeat, a small part holds all that are kept
        small = keys.compress(keys < 2**64 // len(keys) * KEPT)
        if len(small) <= 8 * KEPT and len(table := count(small)) == KEPT:
            return table
    keys = np.sort(keys)
    firsts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))[: KEPT + 1]
    return np.stack([keys[firsts], np.diff(firsts, append=len(keys))], 1)[:KEPT]


def merge(tables: np.ndarray) -> np.ndarray:
    """The `count` of several batches together, from their tables laid end to end."""
    keys, places = np.unique(tables[:, 0], return_inverse=True)
    return np.stack([keys, np.bincount(places, tables[:, 1]).astype(np.int64)], 1)[:KEPT]


def align(tables: Sequence[np.ndarray]) -> np.ndarray:
    """(tables, k) each table's counts of the keys that all of them would have kept."""
    top = min((table[-1, 0] for table in tables if len(table) == KEPT), default=2**63 - 1)
    tables = [table[table[:, 0] <= top] for table in tables]
    keys = np.sort(np.concatenate([table[:, 0] for table in tables]))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    counts = np.zeros((len(tables), len(keys)), dtype=np.int64)
    for row, table in zip(counts, tables, strict=True):
        row[np.searchsorted(keys, table[:, 0])] = table[:, 1]
    return counts


def episode_keys(
    states: np.ndarray, rewards: Tensor, ends: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's least state key, and a key of all that it holds.

    ``states`` has a key for each row, ``ends`` one for each episode's last state, and ``starts``
    the episodes' first rows.
    """
    rows = states * ((rewards.to("cpu", torch.float32).numpy() + np.float32(0)).view(np.int32) | 1)
    if len(starts) < len(rows):  # weigh each row by its step, so that their order counts
        states, lasts = np.minimum.reduceat(states, starts), np.append(starts[1:], len(rows)) - 1
        plain = np.diff(rows.cumsum()[lasts], prepend=0)
        rows *= np.arange(1, len(rows) + 1)
        rows = np.diff(rows.cumsum(out=rows)[lasts], prepend=0) - starts * plain
    return states, mix(rows + 3 * ends)


def repeats(sequence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A sequence's keys without immediate repeats, and how often each came in a row."""
    firsts = np.flatnonzero(np.diff(sequence, prepend=-1))
    return sequence[firsts], np.diff(firsts, append=len(sequence))


def count_runs(sequence: np.ndarray) -> np.ndarray:
    """The table of every `RUN` consecutive `repeats` in a sequence of episodes' keys."""
    runs = mix(np.add(*repeats(sequence)))
    for shift in (1, 2, 4, 8, 16, RUN - 32):
        runs = mix(runs[:-shift] + 3 * runs[shift:])
    return count(runs)
