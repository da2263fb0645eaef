"""Choose the window length h from counts alone, never from the losses that will be bet on."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

NOISE = 0.005  # the loss, as a share of B, that a typical unit is presumed to have
HORIZONS = sorted({*range(1, 65), *(round(64 * 2 ** (step / 8)) for step in range(100))})
_CHOICES = np.array([*HORIZONS, math.inf])  # the last is for whole episodes


class Lengths(NamedTuple):
    """How many episodes have each number of steps and each kind of end."""

    steps: np.ndarray
    terminated: np.ndarray
    counts: np.ndarray

    @staticmethod
    def of(table: np.ndarray) -> "Lengths":
        """From rows of `length_table`, perhaps of several batches."""
        return Lengths(table[:, 0] // 2, table[:, 0] % 2 == 1, table[:, 1])

    def mean_if_short(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """For each horizon, the mean over episodes of ``values`` where ``steps`` fall short."""
        sums = np.bincount(
            _CHOICES.searchsorted(steps, "right"), values * self.counts, len(_CHOICES)
        )
        return sums.cumsum() / max(self.counts.sum(), 1)


def length_table(lengths: Tensor, terminated: Tensor) -> np.ndarray:
    """(kinds, 2) a code for each length and kind of end, and its number of episodes."""
    return np.stack(np.unique((2 * lengths + terminated).numpy(force=True), return_counts=True), 1)


def choose_horizon(lengths: Lengths, gamma: float, floor: float) -> int | None:
    """The h with the least expected bound on the error; None means whole episodes.

    ``floor`` is the confidence term, as a share of B.
    """
    reach, kept = gamma**lengths.steps / 2 * ~lengths.terminated, 1 - gamma**_CHOICES
    tails = lengths.mean_if_short(reach * (reach + 2 * math.sqrt(NOISE)), lengths.steps)
    return _least((floor + tails + NOISE / kept) / kept)


def choose_value_horizon(lengths: Lengths, gamma: float, floor: float) -> int | None:
    """The h with the narrowest expected interval for the policy's value; None as above.

    ``floor`` is the width that chance leaves, as a share of the range.
    """
    steps, decays = lengths.steps - lengths.terminated, gamma**_CHOICES
    tails = lengths.mean_if_short(gamma**lengths.steps * ~lengths.terminated, steps)
    return _least((floor + tails + decays * lengths.mean_if_short(steps**0, steps)) / (1 - decays))


def _least(costs: np.ndarray) -> int | None:
    best = costs.argmin()
    return None if costs[-1] <= costs[best] * (1 + 1e-9) else HORIZONS[best]
