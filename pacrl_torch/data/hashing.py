"""Seeded hashes of ids, so that every batch and process gives a unit the same fold."""

from torch import Tensor

_WORD = 2**64


def hash_ids(ids: Tensor, seed: int | Tensor = 0) -> Tensor:
    """Map int64 ids to well-mixed non-negative int64 values (the SplitMix64 finaliser).

    ``seed`` may be a tensor, which hashes pairs.
    """
    salt = _mix(seed if isinstance(seed, Tensor) else ids.new_tensor(_signed(int(seed))))
    return _shift(_mix(ids ^ salt), 1)


def _mix(state: Tensor) -> Tensor:
    state = state + _signed(0x9E3779B97F4A7C15)
    state = (state ^ _shift(state, 30)) * _signed(0xBF58476D1CE4E5B9)
    state = (state ^ _shift(state, 27)) * _signed(0x94D049BB133111EB)
    return state ^ _shift(state, 31)


def _shift(state: Tensor, bits: int) -> Tensor:
    """Shift right as if the values had no sign."""
    return (state >> bits) & ((1 << (64 - bits)) - 1)


def _signed(word: int) -> int:
    return (word + _WORD // 2) % _WORD - _WORD // 2
