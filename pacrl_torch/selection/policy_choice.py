"""What `select_policy` returns."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..certificates.approximate import Interval
from ..certificates.certificate import Certificate
from ..certificates.result import finite_or_none
from ..certificates.support import Support
from ..evaluation.compare import Verdict

MOST_NAMED = 4  # of the tied policies, in the summary's first lines


@dataclass(frozen=True, kw_only=True, repr=False)
class PolicyChoice:
    """Policies ranked for deployment. Print it for a summary.

    ``ranking``, ``tied`` and ``uncovered`` hold positions. Other lists follow the policies.

    Attributes:
        names: the keys of a dict of policies; otherwise "policy 0" and so on.
        estimates: each policy's value at first states, or -inf if it has none.
        scores: the estimates, less an allowance for steps beyond the logs.
        ranking: best first, by ``scores``, except that ``uncovered`` policies come last.
        uncovered: the policies that mostly take steps beyond the logs.
        intervals: (low, high) for each value. They are approximate, but under ``method="values"``
            certified. None if there are none; ``reason`` then says why.
        tied: the pick, then each policy that no other is shown to beat. About 1 - δ of the time,
            the best policy is among them.
        verdict: the pick against the logging policy, as `compare` gives it.
        support: how far the logs cover each policy; None for one that failed.
        failures: by name, why a policy was left out.
        assumptions: of the estimates, and of whatever is certified.
        features, certificates: under ``method="values"``, the features that BERMIN chose for each
            policy, and its certificate.
    """

    names: list[str]
    estimates: Tensor
    scores: Tensor
    ranking: list[int]
    tied: list[int]
    uncovered: list[int] = field(default_factory=list)
    intervals: list[Interval] | None = None
    verdict: Verdict | None = None
    support: list[Support | None] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    features: list[str] = field(default_factory=list)
    certificates: list[Certificate] = field(default_factory=list)
    assumptions: tuple[str, ...] = ()
    reason: str | None = None

    @property
    def index(self) -> int:
        """The position of the pick."""
        return self.ranking[0]

    @property
    def name(self) -> str:
        """Its name."""
        return self.names[self.index]

    @property
    def beats_logger(self) -> bool:
        """Whether the logs show the pick to be better than the policy that wrote them."""
        return self.verdict is not None and self.verdict.outcome == "better"

    def to_dict(self) -> dict[str, Any]:
        """The figures, as values that JSON can hold. An infinite one is None."""
        return {
            "index": self.index,
            "name": self.name,
            "names": self.names,
            "ranking": self.ranking,
            "tied": self.tied,
            "uncovered": self.uncovered,
            "estimates": finite_or_none(self.estimates.tolist()),
            "scores": finite_or_none(self.scores.tolist()),
            "intervals": self.intervals and [finite_or_none(each) for each in self.intervals],
            "beats_logger": self.beats_logger,
            "verdict": self.verdict and self.verdict.to_dict(),
            "support": [each and each.to_dict() for each in self.support],
            "failures": self.failures,
            "features": self.features,
            "assumptions": list(self.assumptions),
            "reason": self.reason,
        }

    def __repr__(self) -> str:
        lines = [f"Pick {self.name}, of {len(self.names)}: {self._worth(self.index)}."]
        if self.index in self.uncovered:
            lines[0] += " The logs cover none of the policies, so this is a guess."
        if self.verdict is not None:
            lines.append(self.verdict.answer)
        if self.support and len(self.names) > 1:
            lines.append(self._rivals())
        less = ", less an allowance for steps beyond the logs" * bool(self.support)
        lines += ["", f"In order of the estimate{less}:", *(self._line(k) for k in self.ranking)]
        if self.verdict is not None:
            lines += [f"{self.name} against {self.verdict.baseline}:", *self.verdict.details]
            lines += [f"Not certified: {self.verdict.reason}."] if self.verdict.reason else []
        lines += [f"No intervals: {self.reason}."] if self.reason else []
        if self.assumptions:
            lines += ["Assumes:", *(f"  - {line}" for line in self.assumptions)]
        return "\n".join(lines)

    def _worth(self, k: int) -> str:
        kind = "guessed" if k in self.uncovered else "estimated"
        worth = f"{kind} value {self.estimates[k]:.4g}"
        if self.intervals is None:
            return worth
        kind = "certified" if self.certificates else "approximately"
        return "{} ({} {:.4g} to {:.4g})".format(worth, kind, *self.intervals[k])

    def _rivals(self) -> str:
        others = [repr(self.names[k]) for k in self.tied[1:]]
        if not others:
            return "Every other policy is probably worse."
        more = f" and {len(others) - MOST_NAMED} more" * (len(others) > MOST_NAMED)
        return f"The logs cannot rule out {', '.join(others[:MOST_NAMED])}{more} as the best."

    def _line(self, k: int) -> str:
        name, support = self.names[k], self.support[k] if self.support else None
        if self.estimates[k] == -math.inf:
            return f"  {name}: no estimate, since {self.failures[name]}"
        parts = [self._worth(k)]
        parts += [f"with {self.features[k]}"] if self.features else []
        parts += ["may be the best"] if support and k in self.tied else []
        parts += [f"{support.unseen:.0%} outside the logs"] if support and support.gaps else []
        parts += (
            ["so ranked last"] if k in self.uncovered and self.index not in self.uncovered else []
        )
        return f"  {name}: {', '.join(parts)}"
