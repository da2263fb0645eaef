"""Hashes of ids and of states, the same in every batch, process and release."""

from functools import lru_cache
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from .vocabulary import Vocabulary


def hash_ids(ids: Tensor, seed: int | Tensor = 0) -> Tensor:
    """Map int64 ids to well-mixed non-negative int64 values, from which folds are drawn.

    ``seed`` may be a tensor, which hashes pairs.
    """
    salt = (
        seed.numpy(force=True)
        if isinstance(seed, Tensor)
        else np.array([int(seed) % 2**64], np.uint64)
    )
    hashes = _splitmix(ids.numpy(force=True).view(np.uint64) ^ _splitmix(salt.view(np.uint64)))
    return torch.from_numpy((hashes >> 1).view(np.int64)).to(ids.device)


def mix(keys: np.ndarray) -> np.ndarray:
    """Scramble int64 keys into non-negative ones. Saved fingerprints depend on every constant."""
    mixed = keys >> 32
    mixed ^= keys
    mixed += 0x632BE59BD9B4E019
    mixed *= 0x2545F4914F6CDD1D
    mixed ^= mixed >> 29
    mixed *= 0x2545F4914F6CDD1D
    mixed &= 2**63 - 1
    return mixed


def row_keys(rows: np.ndarray) -> np.ndarray:
    """(n,) a key for each row of an (n, ...) array, at the full precision of float64."""
    bits = np.add(rows, 0.0, dtype=np.float64).view(np.int64)  # -0 becomes 0
    return _combine(bits ^ (bits >> 32))  # or the signs of two coordinates would cancel


def state_keys(states: Tensor, vocabulary: Vocabulary | None = None) -> np.ndarray:
    """(n,) a key for each state, the same in every dtype and for every coding of its names."""
    flat = states.reshape(len(states), states.shape[1:].numel())
    named = [
        (axis, np.array([crc32(name.encode()) % 2**24 for name in names]))
        for axis, names in enumerate(() if vocabulary is None else vocabulary.names)
        if names is not None
    ]
    keys = []
    for part in flat.split(max(2**16 // flat.shape[1], 1)):
        numbers = part.to("cpu", torch.float32).numpy() + np.float32(0)
        for axis, hashes in named:
            numbers[:, axis] = hashes.take(numbers[:, axis].astype(np.int64), mode="clip")
        keys.append(_combine(numbers.view(np.int32).astype(np.int64)))
    return np.concatenate(keys)


def _combine(bits: np.ndarray) -> np.ndarray:
    flat = bits.reshape(len(bits), bits[:1].size)
    return mix(np.einsum("ij,j", flat, _weights(flat.shape[1])))


@lru_cache(8)
def _weights(width: int) -> np.ndarray:
    return mix(np.arange(width)) | 1


def _splitmix(state: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser, of uint64 values."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> 31)
