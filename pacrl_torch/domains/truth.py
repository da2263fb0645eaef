"""True values on a set of states, and the squared error of a function against them."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Truth:
    """V^π on states that stand for the distribution of first states.

    Attributes:
        states: (n, k) observations.
        values: (n,) exact values, or means of independent returns.
        weights: (n,) the probability of each state; they sum to 1.
        noise: (n,) the Monte Carlo variance of each value, 0 where the value is exact.
    """

    states: Tensor
    values: Tensor
    weights: Tensor
    noise: Tensor

    @property
    def mean(self) -> float:
        """The policy's value: the mean of V^π."""
        return float(self.weights @ self.values)

    @property
    def variance(self) -> float:
        """The variance of V^π, which is the error of the best constant."""
        return self.error((self.weights @ self.values).expand_as(self.values))

    @property
    def monte_carlo_variance(self) -> float:
        """What the noise in `values` adds, on average, to a squared error."""
        return float(self.weights @ self.noise)

    def error(self, predicted: Tensor) -> float:
        """The mean squared error of `predicted`, (n,), less the Monte Carlo variance.

        The difference is unbiased for the error against the exact V^π. It is cut off at 0.
        """
        return float(self.errors(predicted))

    def errors(self, predicted: Tensor) -> Tensor:
        """`error` of many functions at once: (n, ...) values to (...) errors."""
        gaps = predicted.detach().to(self.values).movedim(0, -1) - self.values
        return (gaps.square() @ self.weights - self.monte_carlo_variance).clamp(min=0)
