"""An estimate with each unit's influence on it, and the approximate interval that follows."""

import math
from dataclasses import dataclass

import numpy as np

Interval = tuple[float, float]


@dataclass(frozen=True)
class Scores:
    """An estimate, whose error is about the sum of the independent ``influences``, one a unit.

    Attributes:
        noise: the standard deviation of an error that no unit shows.
        below, above: how much lower or higher the truth may be for want of coverage.
        members: further independent errors, which the members of a learnt simulator show.
    """

    value: float
    influences: np.ndarray
    noise: float = 0.0
    below: float = 0.0
    above: float = 0.0
    members: np.ndarray | float = 0.0

    @staticmethod
    def of_mean(scores: np.ndarray) -> "Scores":
        """The mean of one score for each unit."""
        return Scores(float(scores.mean()), (scores - scores.mean()) / len(scores))

    def __sub__(self, other: "Scores") -> "Scores":
        """The difference on the same units, in which the noise that they share cancels."""
        return Scores(
            self.value - other.value,
            self.influences - other.influences,
            math.hypot(self.noise, other.noise),
            self.below + other.above,
            self.above + other.below,
            self.members - other.members,
        )

    @property
    def variance(self) -> float:
        """The estimated variance of ``value``."""
        count, others = len(self.influences), self.noise**2 + np.square(self.members).sum()
        return float(self.influences @ self.influences * count / max(count - 1, 1) + others)

    def margin(self, delta: float) -> float:
        """Student's, with fewer degrees of freedom where a few units carry the variance."""
        from scipy.special import stdtrit  # slow to import

        if len(self.influences) < 2 or not math.isfinite(self.variance):
            return math.inf
        if self.variance == 0:
            return 0.0
        shares = np.append(self.influences, self.members) ** 2 / self.variance
        freedom = min(len(self.influences) - 1, 3 / max(float(shares @ shares), 1e-300))
        return float(stdtrit(freedom, 1 - delta / 2)) * math.sqrt(self.variance)

    def interval(self, delta: float) -> Interval:
        """(low, high), which misses the truth with a probability of about δ."""
        margin = self.margin(delta)
        return float(self.value - margin - self.below), float(self.value + margin + self.above)


def within(value: float, bounds: Interval | None) -> float:
    """The nearest number within the bounds, if there are any."""
    return float(value if bounds is None else min(max(value, bounds[0]), bounds[1]))


def narrowed(value: float, interval: Interval, bounds: Interval | None) -> tuple[float, Interval]:
    """An estimate and its approximate interval, moved into bounds that are surer than they."""
    low, high = (within(end, bounds) for end in interval)
    if bounds is not None and (interval[1] < bounds[0] or bounds[1] < interval[0]):
        low, high = bounds
    return within(value, (low, high)), (low, high)
