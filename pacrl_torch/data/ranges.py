"""The declared range of returns, on which every certificate rests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .checks import check_gamma

SLACK = 1e-6  # data may pass a limit by this share of its size: float32 logs round that much


@dataclass(frozen=True)
class ReturnRange:
    """[low, high] contains the return-to-go from every reachable state.

    ``rewards`` is the declared range of single rewards, if there is one.
    """

    low: float
    high: float
    rewards: tuple[float, float] | None = None

    @staticmethod
    def declare(
        gamma: float, reward_range: Sequence[float] | None, return_range: Sequence[float] | None
    ) -> "ReturnRange | None":
        """Check the user's options and derive the range. None if neither range is given."""
        gamma = check_gamma(gamma)
        rewards = None if reward_range is None else _interval(reward_range, "reward_range")
        if return_range is not None:
            return ReturnRange(*_interval(return_range, "return_range"), rewards)
        if rewards is None:
            return None
        if gamma == 1:
            raise ValueError(
                "With gamma = 1, reward_range does not bound the return. Pass return_range, "
                "or finite_horizon if the task ends after a fixed number of steps."
            )
        low, high = rewards  # an episode may end after one step, or never
        return ReturnRange(min(low, low / (1 - gamma)), max(high, high / (1 - gamma)), rewards)

    @property
    def width(self) -> float:
        """The square of this is B, the largest squared error of a clipped value."""
        return self.high - self.low

    @property
    def slack(self) -> float:
        """How far rounding may carry a logged return outside the range."""
        return SLACK * max(abs(self.low), abs(self.high))

    def clip(self, values: Tensor) -> Tensor:
        """Move values into the range, which never increases their error."""
        return values.clamp(self.low, self.high)

    def check(self, rewards: Tensor, rows: Tensor | None = None) -> None:
        """Refuse rewards outside ``reward_range``. ``rows`` numbers them, if not from 0 on."""
        if self.rewards is None:
            return
        low, high = self.rewards
        slack = SLACK * max(abs(low), abs(high))
        if (outside := (rewards < low - slack) | (rewards > high + slack)).any():
            at = int(outside.nonzero()[0])
            row = at if rows is None else int(rows[at])
            raise ValueError(
                f"The reward {float(rewards[at]):g} in row {row} is outside reward_range="
                f"({low:g}, {high:g}). Declare a range that holds every possible reward."
            )


def _interval(pair: Sequence[float], name: str) -> tuple[float, float]:
    try:
        low, high = (float(end) for end in pair)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"{name} is {pair!r}. Pass two finite numbers, the lower one first.")
    return low, high
