"""Tell observations apart exactly, though floats round them."""

import torch
from torch import Tensor

from ..data.hashing import hash_ids

EXACT_WHOLE = 2**53  # float64 holds every whole number up to this


def needs_integers(values: Tensor) -> bool:
    """Whether these are whole numbers that float64 could confuse with their neighbours."""
    return values.dtype == torch.int64 and bool((values.double().abs() >= EXACT_WHOLE).any())


def whole_offset(rows: Tensor) -> Tensor | None:
    """(k,) what to take from (n, k) whole numbers so that float64 holds them, if anything."""
    if not needs_integers(rows):
        return None
    middle = rows.median(0).values
    return middle * (middle.double().abs() >= EXACT_WHOLE / 2)


def as_floats(rows: Tensor, offset: Tensor | None) -> Tensor:
    """A float64 copy of (n, k) rows, less their `whole_offset`."""
    if offset is None:
        return rows.to(torch.float64, copy=True)
    return ((rows.double() if rows.is_floating_point() else rows) - offset.to(rows.device)).double()


def coarse(values: Tensor) -> Tensor:
    """float64, with fractions at float32 precision: a state is then the same in either width."""
    values = values.double()
    return torch.where(values == values.round(), values, values.float().double())


def row_keys(rows: Tensor) -> Tensor:
    """(n,) a hash of each of (n, k) rows, equal where the numbers are, whatever their dtype."""
    floats = rows.double() + 0.0  # adding 0 turns -0 into 0
    words = floats.view(torch.int64)
    if rows.dtype == torch.int64:
        rounding = rows - floats.clamp(max=2**63 - 1024).long()
        words = torch.where(rounding == 0, words, hash_ids(words, rounding))
    return hash_ids(words, torch.arange(rows.shape[1], device=rows.device)).sum(1)
