"""The result of `select`."""

import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .candidates import Candidate

SHOWN_ROWS = 20
SEE_ALSO = (
    "This ranks by Bellman error, not by return. To choose what to deploy, use select_policy."
)


class Scores(NamedTuple):
    """What a selector says of k distinct candidates, for a `Choice`.

    Attributes:
        deviations: (groups, k). The norm of a column is a score's sampling error, and the norm of
            the difference of two is that of their gap.
        ends: (2, k) the scores if their bias is as low, and as high, as seems possible.
        details: Further fields of the choice.
    """

    total: Tensor
    parts: dict[str, Tensor]
    deviations: Tensor
    ends: Tensor
    intervals: Tensor
    details: dict[str, Any]

    @property
    def standard_errors(self) -> Tensor:
        """(k,) sampling errors, widened so that two of them also reach either end."""
        return self.deviations.norm(dim=0).hypot((self.ends - self.total).abs().amax(0) / 2)

    def against(self, best: int, delta: float) -> tuple[Tensor, Tensor]:
        """(k,) the sampling error of each gap to the best score, and whether the gap may be 0.

        It may unless it is significant at both ends too. Those ignore the training rows, which
        may flatter the best.
        """
        errors = (self.deviations - self.deviations[:, best, None]).norm(dim=0)
        views = torch.cat([self.total[None], self.ends])
        quantile = -NormalDist().inv_cdf(delta / 2)
        return errors, (views - views[:, best, None]).amin(0) <= quantile * errors.nan_to_num()


@dataclass(frozen=True, repr=False)
class Choice:
    """A ranking of Q-functions. Every figure in it is an estimate, and none is a certificate.

    Each tensor has one entry for each candidate, in the order given. A candidate that could not
    be used has an infinite score, and NaN elsewhere.

    Attributes:
        index: The position of the pick.
        candidate: The pick itself, truncated if that was asked for.
        names: The keys of a dict of candidates; otherwise "candidate 0" and so on.
        scores: Lower is better. By default, the estimated mean squared Bellman error.
        parts: For BERMIN, "distance" e, "regression_error" b̄, "penalty" and, given training rows,
            "training_shift". The score is e/(1 - a)² plus the others. For every selector, the
            mean squared "td_error".
        intervals: (k, 2) ends that hold each Bellman error about 1 - `delta` of the time. They
            allow for chance, and for error that is too fine for these rows to show. NaN for a
            rival selector, and for `penalty="paper"`.
        standard_errors: Of each score, allowing for both. NaN for a rival selector.
        gap_errors: Of each score's difference from the pick's. Candidates share the data's noise,
            so these are often far smaller.
        tied: The candidates that cannot be told from the pick at level `delta`; the pick is first.
        failures: Why each unusable candidate could not be used.
        selector: The name of the method.
        regressor: The name of the regressor that was used, if any.
        deterministic: Whether BERMIN took the dynamics to be deterministic.
        unresolved: How unlike a row is to the rows that BERMIN compared it with, from 0 for
            equal states to 1 for unrelated ones. Near 1, error can pass for noise.
        oracle_bound: Theorem 2's right-hand side, with estimates for its unknown errors.
        delta: The level of the intervals and the ties.
    """

    index: int
    candidate: Candidate
    names: list[str]
    scores: Tensor
    parts: dict[str, Tensor]
    intervals: Tensor
    standard_errors: Tensor
    gap_errors: Tensor
    tied: list[int]
    failures: dict[int, str] = field(default_factory=dict)
    selector: str = "bermin"
    regressor: str | None = None
    deterministic: bool = False
    unresolved: float = 0.0
    oracle_bound: float | None = None
    delta: float = 0.05

    @property
    def name(self) -> str:
        """The name of the pick."""
        return self.names[self.index]

    @property
    def ranking(self) -> list[int]:
        """Every position, best first."""
        rest = self.scores.argsort(stable=True).tolist()
        return [self.index, *(position for position in rest if position != self.index)]

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with one record for each candidate in order of rank."""
        columns = self._columns()
        return {
            "index": self.index,
            "name": self.name,
            "tied": self.tied,
            "selector": self.selector,
            "regressor": self.regressor,
            "deterministic": self.deterministic,
            "unresolved": self.unresolved,
            "oracle_bound_estimate": self.oracle_bound,
            "ranking": [
                {"index": k, "name": self.names[k], "failure": self.failures.get(k)}
                | {key: v[k] if math.isfinite(v[k]) else None for key, v in columns.items()}
                for k in self.ranking
            ],
        }

    def __repr__(self) -> str:
        return f"Choice(index={self.index}, name={self.name!r}, tied={self.tied})"

    def __str__(self) -> str:
        usable = [k for k in self.ranking if k not in self.failures]
        columns = {
            key: column for key, column in self._columns().items()
            if any(column[k] and math.isfinite(column[k]) for k in usable) or key == "score"
        }  # fmt: skip
        width = max(len(self.names[k]) for k in usable[:SHOWN_ROWS])
        method = self.selector + (f" with {self.regressor}" if self.regressor else "")
        figure, (low, high) = (
            f"a score of {self.scores[self.index]:.3g}",
            self.intervals[self.index],
        )
        if high.isfinite():
            figure += f" and a Bellman error of {low:.3g} to {high:.3g}"
            figure += f" (approximate {100 * (1 - self.delta):g}% interval)"
        lines = [f"Picked {self.name}, of {len(self.names)}, with {figure}."]
        if len(self.tied) > 1:
            others = [self.names[k] for k in self.tied[1:4]]
            others += [f"{len(self.tied) - 4} more"] * (len(self.tied) > 4)
            lines.append(f"These data cannot tell the pick from: {'; '.join(others)}.")
        lines += [
            SEE_ALSO,
            "",
            f"Scores by {method}; lower is better.",
            " " * (width + 4) + "".join(f"  {key:>9}" for key in columns),
        ]
        for rank, k in enumerate(usable[:SHOWN_ROWS], start=1):
            cells = "".join(f"  {v[k]:>{max(len(key), 9)}.3g}" for key, v in columns.items())
            lines.append(f"{rank:>3} {self.names[k]:<{width}}{cells}")
        if len(usable) > SHOWN_ROWS:
            lines.append(f"    and {len(usable) - SHOWN_ROWS} more")
        lines += [f"Left out {self.names[k]}: {why}." for k, why in self.failures.items()]
        lines += [
            "Assumes:",
            "  - no candidate was trained on the rows that rank them",
            "  - episodes are independent, and each observation is a Markov state",
        ]
        if self.deterministic:
            lines.append("  - the dynamics are deterministic, as they appear to be")
        return "\n".join(lines)

    def _columns(self) -> dict[str, list[float]]:
        columns = {"score": self.scores, "low": self.intervals[:, 0], "high": self.intervals[:, 1]}
        columns |= {"standard_error": self.standard_errors, "gap_error": self.gap_errors}
        return {key: column.tolist() for key, column in (columns | self.parts).items()}
