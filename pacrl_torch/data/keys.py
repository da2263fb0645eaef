"""Hashes of states and episodes, and counts of them that take bounded memory."""

from collections.abc import Sequence
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from .vocabulary import Vocabulary

KEPT = 8192  # distinct keys in one table of counts
_ODD = np.int64(0x2545F4914F6CDD1D)


def mix(keys: np.ndarray) -> np.ndarray:
    """Scramble int64 keys into non-negative ones. Saved fingerprints depend on every constant."""
    mixed = keys >> 32
    mixed ^= keys
    mixed += 0x632BE59BD9B4E019
    mixed *= _ODD
    mixed ^= mixed >> 29
    mixed *= _ODD
    mixed &= 2**63 - 1
    return mixed


def state_keys(states: Tensor, vocabulary: Vocabulary | None = None) -> np.ndarray:
    """(n,) a key for each state, the same in every dtype and for every coding of its names."""
    flat = states.reshape(len(states), states.shape[1:].numel())
    weights = mix(np.arange(flat.shape[1])) | 1
    named = [
        (axis, np.array([crc32(name.encode()) % 2**24 for name in names]))
        for axis, names in enumerate(() if vocabulary is None else vocabulary.names)
        if names is not None
    ]
    keys = []
    for part in flat.split(max(2**16 // flat.shape[1], 1)):
        numbers = part.to("cpu", torch.float32).numpy() + np.float32(0)  # -0 becomes 0
        for axis, hashes in named:
            numbers[:, axis] = hashes.take(numbers[:, axis].astype(np.int64), mode="clip")
        keys.append(mix(numbers.view(np.int32).astype(np.int64) @ weights))
    return np.concatenate(keys)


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
