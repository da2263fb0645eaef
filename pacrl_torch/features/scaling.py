"""Bring columns of numbers to mean 0 and variance 1."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)


def centre_and_spread(columns: Array) -> tuple[Array, Array]:
    """The mean and standard deviation of each of (n, d) float columns, as tensors or arrays.

    A column that is constant, or varies only by rounding, gets the spread 1 + |mean|. It is thus
    safe to divide by, and standardises to 0.
    """
    centre = columns[0] + (columns - columns[0]).mean(0)  # exact where a column is constant
    spread = ((columns - centre) ** 2).mean(0) ** 0.5
    return centre, spread + (spread <= 1e-15 * abs(centre)) * (1 + abs(centre))


def standardiser(columns: Array) -> Callable[[Array], Array]:
    """The map that standardises these (n, d) columns, to apply to any rows like them."""
    centre, spread = centre_and_spread(columns)
    return lambda rows: (rows - centre) / spread
