"""What a result promises, and under which assumptions."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..features.saveable import Saveable

_ADVICE = {
    "confidence": (
        "too few independent units; log more trajectories, narrow the return range, or pass "
        "forgetting_time for a long trajectory"
    ),
    "unseen_tail": "the unseen tails of truncated trajectories; log longer ones",
    "empirical": (
        "the held-out loss, which holds the variance of the return as well as the fit's error; "
        "sample each first state twice (group_ids), or use richer features"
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
        visited_error: bounds the mean squared error over visited states.
        bellman_residual: bounds the mean squared one-step Bellman residual over visited states.
        trivial: the squared error that guessing the middle of the range never exceeds.
        terms: named parts that add up to ``value_error``.
        units, horizon: the independent units that were bet on, and their window (None: all steps).
        visited_steps: how many of each episode's first steps count as visited.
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

    def to_dict(self) -> dict[str, Any]:
        """The fields and ``vacuous``, as plain values."""
        return {**asdict(self), "vacuous": self.vacuous}

    def __str__(self) -> str:
        lines = []
        if self.policy_value is not None:
            low, high = self.policy_value
            lines.append(f"Policy value: between {low:.4g} and {high:.4g}")
        if self.value_error is not None:
            verdict = "vacuous" if self.vacuous else "not vacuous"
            lines.append(
                f"Mean squared value error at first states: at most {self.value_error:.4g} "
                f"({verdict}: guessing gives at most {self.trivial:.4g})"
            )
            if self.vacuous and self.advice:
                lines.append(f"  Largest term: {self.advice}.")
        if self.visited_error is not None:
            lines.append(
                f"Mean squared value error at visited states: at most {self.visited_error:.4g}"
            )
        if self.bellman_residual is not None:
            lines.append(f"Mean squared Bellman residual: at most {self.bellman_residual:.4g}")
        if not lines:
            return f"No certificate: {self.reason}."
        lines.append(f"These bounds hold together with probability {1 - self.delta:.6g}, if")
        lines += [f"  - {assumption}" for assumption in self.assumptions]
        return "\n".join(lines + ([f"Not certified: {self.reason}."] if self.reason else []))
