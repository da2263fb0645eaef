"""Checks of users' numbers, with errors that name the argument and the remedy."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_numbers(values: Any, name: str) -> Tensor:
    """Turn an array, tensor or nested list into a tensor of finite numbers of its precision."""
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            if array.dtype.kind == "O" or (isinstance(values, list | tuple) and _huge(array)):
                array = _from_objects(np.asarray(values, dtype=object))
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} holds {array.dtype} values. Encode them as real numbers.")
        values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    values = values.detach()
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch computes little in these
        values = values.long()  # from 2⁶³ up they turn negative, and stay distinct
    if values.is_floating_point() and not (values.sum().isfinite() or values.isfinite().all()):
        row = int(torch.atleast_1d(~values.isfinite()).nonzero()[0, 0])
        raise ValueError(f"{name} is NaN or infinite in row {row}. Repair or remove that entry.")
    return values


def _huge(array: np.ndarray) -> bool:
    """Whether NumPy may have made floats of a list's whole numbers, since int64 is too small."""
    return array.dtype.kind == "f" and bool((array >= np.float64(2**63)).any())


def _from_objects(objects: np.ndarray) -> np.ndarray:
    """Python's numbers as an array, without rounding them if all are whole."""
    if not all(isinstance(number, Integral) for number in objects.flat):
        return objects.astype(np.float64)
    return objects.astype(np.int64 if (objects < 2**63).all() else np.uint64)


def check_gamma(gamma: float) -> float:
    """Return the discount as a float in [0, 1]."""
    if not isinstance(gamma, Real | Tensor) or not 0 <= gamma <= 1:
        raise ValueError(f"gamma is {gamma!r}. Pass a discount between 0 and 1.")
    return float(gamma)


def check_delta(delta: float) -> float:
    """Return the allowed probability of failure as a float in (0, 1)."""
    if not isinstance(delta, Real | Tensor) or not 0 < delta < 1:
        raise ValueError(f"delta is {delta!r}. Pass a probability strictly between 0 and 1.")
    return float(delta)


def check_count(count: int, name: str) -> int:
    """Return a whole number of at least 1."""
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"{name} is {count!r}. Pass a whole number of at least 1.")
    return int(count)


def check_seed(seed: int) -> int:
    """Return a whole number that any generator accepts."""
    if not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**63:
        raise ValueError(f"seed is {seed!r}. Pass a whole number, such as 0.")
    return int(seed)


def check_at_least(number: float, least: float, name: str) -> float:
    """Return a finite float of at least ``least``."""
    if not isinstance(number, Real | Tensor) or not least <= number < math.inf:
        raise ValueError(f"{name} is {number!r}. Pass a finite number of at least {least:g}.")
    return float(number)


def check_actions(actions: Tensor) -> Tensor:
    """Return (n,) int64 actions, as action values need them."""
    if (parts := actions.shape[1:].numel()) != 1 and (actions == actions.long()).all():
        raise ValueError(
            f"Each action has {parts} parts, but action values need one number for it; number the "
            "combinations with numpy.unique(actions, axis=0, return_inverse=True)[1]."
        )
    if (actions != actions.long()).any() or (actions < 0).any():
        raise ValueError("Q-functions need discrete actions: number them 0, 1, 2 and so on.")
    return actions.reshape(-1).long()
