"""Miss rates over many trials, with exact binomial intervals."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from scipy.stats import binomtest

from pacrl_torch.experiments.tables import markdown_table

from .trial import Case, run_trial

SIGNIFICANCE = 0.001  # small, because the table has many rows
MOST_WITHHELD = 0.01  # of the trials on valid data


@dataclass(frozen=True)
class Coverage:
    """What a case's trials showed.

    Attributes:
        issued: the trials that gave a certificate.
        misses: the trials in which any of the certificate's claims was false.
        claims: for each claim, its misses and its median truth and bound.
    """

    case: Case
    delta: float
    trials: int
    issued: int
    misses: int
    claims: dict[str, tuple[int, float, float]]

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Clopper-Pearson interval for the miss rate."""
        low, high = binomtest(self.misses, self.trials).proportion_ci()
        return float(low), float(high)

    @property
    def broken(self) -> bool:
        """Whether the miss rate is significantly above δ."""
        return self._above(self.misses, self.delta)

    @property
    def oversensitive(self) -> bool:
        """Whether significantly more than 1% of the trials on valid data got no certificate."""
        return self.case.flaw is None and self._above(self.trials - self.issued, MOST_WITHHELD)

    def _above(self, count: int, rate: float) -> bool:
        return bool(
            binomtest(count, self.trials, rate, alternative="greater").pvalue < SIGNIFICANCE
        )


def measure_coverage(case: Case, seeds: Iterable[int], *, delta: float = 0.05) -> Coverage:
    """Run one trial for each seed."""
    trials = [run_trial(case, seed, delta=delta) for seed in seeds]
    claims = {}
    for claim in dict.fromkeys(name for trial in trials for name in trial):
        verdicts = [trial[claim] for trial in trials if claim in trial]
        truths, bounds = zip(*verdicts, strict=True)
        claims[claim] = sum(each.missed for each in verdicts), median(truths), median(bounds)
    misses = sum(any(each.missed for each in trial.values()) for trial in trials)
    return Coverage(case, delta, len(trials), sum(map(bool, trials)), misses, claims)


def coverage_table(found: Iterable[Coverage]) -> str:
    """One row for each case."""
    header = ["kind", "world", "method", "withheld", "misses", "rate, 95% interval"]
    header.append("each claim: misses, median truth / bound")
    rows = []
    for each in found:
        case, (low, high) = each.case, each.interval
        claims = "; ".join(
            f"{claim.replace('_', ' ')} {misses}, {truth:.3g} / {bound:.3g}"
            for claim, (misses, truth, bound) in each.claims.items()
        )
        rate = f"{100 * low:.1f} to {100 * high:.1f}%" + (", ABOVE δ" if each.broken else "")
        count = f"{each.misses} of {each.trials}"
        withheld = f"{each.trials - each.issued}" + (", invalid data" if case.flaw else "")
        withheld += ", ABOVE 1%" if each.oversensitive else ""
        rows.append([case.kind, case.setting, case.method, withheld, count, rate, claims])
    return markdown_table(header, rows, pad=False)
