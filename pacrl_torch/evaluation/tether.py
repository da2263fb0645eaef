"""On small samples, return a fit on all the data, kept near the function that is certified."""

import math
from dataclasses import replace

from ..certificates.certificate import Certificate
from ..models.value import TetheredValue, ValueFunction
from .held_out import HeldOut

TETHERED_UNITS = 5000  # from here on, the average of the two folds' fits is as accurate


def tether_slack(units: float) -> float:
    """How far the returned function may stray from the certified one, as a share of √bound.

    The two differ by the noise of a fit, which falls with the number of units.
    """
    return min(0.15, 1.5 / math.sqrt(units)) if units < TETHERED_UNITS else 0.0


class Tether:
    """Ties ``free`` to ``anchor``, whose bound on the root of the error grows by the radius."""

    def __init__(self, held_out: HeldOut, free: ValueFunction, anchor: ValueFunction) -> None:
        self.held_out, self.free, self.anchor = held_out, free, anchor
        self.slack = tether_slack(float(held_out.units))
        states = held_out.folds.sample(None, entries=2**12)
        self.gap = float((free(states) - anchor(states)).abs().max())

    @staticmethod
    def suits(held_out: HeldOut) -> bool:
        """Whether the sample is small, and no claim about visited states would suffer."""
        claims = held_out.claims.deltas.keys() - {"policy_value"}
        return claims == {"value_error"} and tether_slack(float(held_out.units)) > 0

    def radius(self, bound: float) -> float:
        """A vacuous bound is not worth any accuracy, so then the tether hangs loose."""
        usual = self.slack * math.sqrt(bound)
        return max(usual, 1.5 * self.gap) if bound > self.held_out.largest / 4 else usual

    def widen(self, bound: float) -> float:
        """The tethered function's bound, given the anchor's."""
        return min((math.sqrt(bound) + self.radius(bound)) ** 2, self.held_out.largest)

    def apply(self, stated: Certificate) -> tuple[ValueFunction, Certificate]:
        """The tethered function and its certificate, given the anchor's."""
        assert stated.value_error is not None
        error = self.widen(stated.value_error)
        terms = {**stated.terms, "refit": error - stated.value_error}
        function = TetheredValue(self.free, self.anchor, self.radius(stated.value_error))
        return function, replace(stated, value_error=error, terms=terms)
