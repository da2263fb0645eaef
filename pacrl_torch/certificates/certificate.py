"""What a result promises, and under which assumptions."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..features.saveable import Saveable

_ADVICE = {
    "confidence": (
        "unseen rare states; log more trajectories, narrow the range, or pass mixing_time for one "
        "long run"
    ),
    "unseen_tail": "the unseen tails of truncated trajectories; log longer ones",
    "empirical": (
        "the held-out loss, which holds the function's error and any variance of the return that "
        "does not cancel; sample each first state twice (group_ids), or improve the function"
    ),
    "contraction": "the factor 1/(1 - γ^h) of short windows; log longer trajectories",
    "mixing": "the slow mixing of the trajectory; log a longer one",
    "concentrability": "the factor C/(1 - γ)²; log under a policy nearer to the target",
    "kl": "the posterior's distance from the prior; use a better prior, or evaluate",
}


@dataclass(frozen=True)
class Certificate(Saveable, name="certificate"):
    """Bounds that all hold together with probability 1 - ``delta``, given ``assumptions``.

    A bound is None if it was not asked for, or cannot be given; ``reason`` then says why.

    Attributes:
        value_error: bounds the mean squared error under the distribution of first states.
        policy_value: (low, high) for the mean of V^π under that distribution.
        gain_over_constant: the function's mean squared error at first states is at least this
            much lower than that of the best constant. If it is negative, no gain is shown.
        gain_over_baseline: (low, high) for how much lower that error is than the baseline's.
        visited_error: bounds the mean squared error over visited states.
        bellman_residual: bounds the mean squared one-step Bellman residual over visited states.
        trivial: the squared error that guessing the middle of the range never exceeds.
        terms: named parts that add up to ``value_error``.
        units, horizon: the independent units that were bet on, and their window (None: all steps).
        visited_steps: how many of each episode's first steps count as visited.
        visited_share: the share of the logged rows that those are, if they are not all.
    """

    delta: float
    trivial: float | None = None
    value_error: float | None = None
    policy_value: tuple[float, float] | None = None
    visited_error: float | None = None
    bellman_residual: float | None = None
    assumptions: tuple[str, ...] = ()
    reason: str | None = None
    terms: dict[str, float] = field(default_factory=dict)
    units: int | None = None
    horizon: int | None = None
    visited_steps: int | None = None
    visited_share: float | None = None
    gain_over_constant: float | None = None
    gain_over_baseline: tuple[float, float] | None = None

    def arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def vacuous(self) -> bool | None:
        """Whether ``value_error`` says less than guessing the middle of the range would."""
        if self.value_error is None or self.trivial is None:
            return None
        return self.value_error > self.trivial

    @property
    def advice(self) -> str | None:
        """The largest term of ``value_error``, and what would shrink it."""
        known = {name: part for name, part in self.terms.items() if name in _ADVICE}
        return _ADVICE[max(known, key=known.__getitem__)] if known else None

    @property
    def narrows_value(self) -> bool:
        """Whether ``policy_value`` says more than the declared range does."""
        low, high = self.policy_value or (-math.inf, math.inf)
        return low == high or (high - low) ** 2 < 4 * (self.trivial or 0) * (1 - 1e-9)

    def to_dict(self) -> dict[str, Any]:
        """The fields and ``vacuous``, as plain values. Some are listed only if they are stated."""
        optional = ("gain_over_constant", "gain_over_baseline", "visited_share")
        stated = {k: v for k, v in asdict(self).items() if v is not None or k not in optional}
        return stated | {"vacuous": self.vacuous}

    def widened(self, radius: float) -> "Certificate":
        """The claims at first states, for any function that stays within ``radius`` of this one."""
        assert self.value_error is not None and self.trivial is not None
        assert self.visited_error is self.bellman_residual is self.gain_over_baseline is None
        extra = radius * (2 * math.sqrt(self.value_error) + radius)
        error, gain = min(self.value_error + extra, 4 * self.trivial), self.gain_over_constant
        return replace(
            self,
            value_error=error,
            terms={**self.terms, "refit": error - self.value_error},
            gain_over_constant=None if gain is None else max(gain - extra, -error),
        )

    def summary(self, *, value: str | None = None, details: Sequence[str] = ()) -> str:
        """The answer, the details and the assumptions. ``value`` words the policy's value."""
        if value is None and self.policy_value is not None and self.narrows_value:
            value = "Policy value: certified between {:.4g} and {:.4g}.".format(*self.policy_value)
        about_function = [line for line in self._claims() if line]
        claims = [value, *about_function] if value else about_function
        if not (about_function or self.narrows_value):
            reason = self.reason or "these data prove no more than the declared range"
            return paragraphs([*claims, f"No certificate: {reason}."], details)
        rest = [*claims[3:], *details, *self._hints()]
        rest += [f"Not certified: {self.reason}."] if self.reason else []
        rest.append(f"The certified bounds hold together with probability {1 - self.delta:.6g}.")
        assumes = ["Assumes:", *(f"  - {line}" for line in self.assumptions)]
        return paragraphs(claims[:3], rest + assumes)

    def __str__(self) -> str:
        return self.summary()

    def _claims(self) -> list[str | None]:
        """A sentence on each claim about the function, the weightiest first."""

        def error(name: str, bound: float | None) -> str | None:
            if bound is None:
                return None
            return f"{name}: at most {math.sqrt(bound):.4g} (RMS; mean square {bound:.4g})."

        visited = "visited states"
        if self.visited_share is not None:
            share = f"{min(self.visited_share, 0.99):.0%} of the rows"
            visited = f"the states of each episode's first {self.visited_steps} steps ({share})"
        baseline, constant = self.gain_over_baseline, self.gain_over_constant
        return [
            error("Error of the value function at first states", self.value_error),
            None if baseline is None else self._compared("the baseline", *baseline),
            None if constant is None else self._compared("the best constant", constant, math.inf),
            error(f"Error of the value function at {visited}", self.visited_error),
            error(f"Bellman residual at {visited}", self.bellman_residual),
        ]

    def _hints(self) -> list[str]:
        """Why the bounds are no narrower."""
        hints, trivial = [], self.trivial or 0
        if self.vacuous:
            hints.append(
                "The bound on the error is vacuous: guessing the middle of the range is off by at "
                f"most {math.sqrt(trivial):.4g}."
            )
        if self.advice:
            hints.append(f"Largest part of the bound on the error: {self.advice}.")
        if self.visited_error is not None:
            hints.append("The bound at visited states includes the variance of the return.")
        low, high = self.gain_over_baseline or (1, 1)
        if low <= 0 <= high:
            hints.append(
                f"With this range, {self.units:,} units cannot show a gap in mean squared error "
                f"below about {16 * trivial / max(self.units or 1, 1):.2g}. More episodes or a "
                "narrower range would help."
            )
        return hints

    def _compared(self, rival: str, low: float, high: float) -> str:
        """A gain in words. In RMS a gain is least where the function's own error is largest."""
        error = 4 * (self.trivial or 0) if self.value_error is None else self.value_error
        it = "The function" if self.value_error is None else "It"
        if low > 0:
            rms = math.sqrt(error + low) - math.sqrt(error)
            return f"{it} beats {rival}: {_gap(rms, low, 'lower')}."
        if high < 0:
            rms = math.sqrt(error) - math.sqrt(max(error + high, 0))
            return f"{it} is worse than {rival}: {_gap(rms, -high, 'higher')}."
        return (
            f"{it} is not shown to beat {rival}: its mean squared error may be up to "
            f"{abs(low):.3g} higher{'' if math.isinf(high) else f', or up to {high:.3g} lower'}."
        )


def _gap(rms: float, square: float, way: str) -> str:
    return f"its RMS error is at least {rms:.3g} {way}, and its mean square {square:.3g} {way}"


def paragraphs(*blocks: str | Sequence[str]) -> str:
    """Texts or lists of lines, with a blank line between those that are not empty."""
    return "\n\n".join(b if isinstance(b, str) else "\n".join(b) for b in blocks if b)
