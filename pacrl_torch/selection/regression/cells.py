"""Rows that share a state and an action."""

import torch
from torch import Tensor

from ...data.hashing import hash_ids
from .base import Covariates


def cell_keys(covariates: Covariates) -> Tensor:
    """(n,) int64 hashes that are equal where the observation and the action are."""
    words = (covariates.observations + 0.0).contiguous().view(torch.int64)  # -0.0 becomes 0.0
    columns = torch.arange(words.shape[1], device=words.device)
    return hash_ids(words, columns).sum(1) + covariates.action_codes()
