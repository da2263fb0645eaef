"""From a sample to each candidate's score, by BERMIN or by a rival."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ..data.checks import check_at_least, check_count, check_delta
from ..data.ranges import ReturnRange
from ..data.splits import assign_folds
from ..data.transitions import Transitions
from . import rivals
from .bermin import Estimate, estimate, estimate_as_printed
from .complexity import PaperConstants, delta_schedule
from .regression.automatic import as_regressor
from .regression.base import Regressor, totals
from .regressors import LearnerRegressor, OneForEachCandidate
from .sample import BellmanSample, Column, distinct

Selector = Literal["bermin", "td_error", "sbv", "bvft", "lstd_tournament"]
Penalty = Literal["uniform", "ordered", "paper"]

RIVALS = {f.__name__: f for f in (rivals.td_error, rivals.bvft, rivals.lstd_tournament)}


@dataclass(frozen=True)
class Scores:
    """The scores of k usable candidates.

    Attributes:
        total: (k,) lower is better.
        parts: Named (k,) terms.
        deviations: (blocks, k). The norm of a column is a standard error, and so is the norm of
            the difference of two.
        precedence: (k,) breaks ties in the total.
        details: Further fields of a `Choice`.
    """

    total: Tensor
    parts: dict[str, Tensor]
    deviations: Tensor
    precedence: Tensor
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Scorer:
    """The options of `select` that shape a score, checked."""

    selector: Selector
    regressor: Any
    penalty: Penalty
    slack: float
    folds: int | None
    declared: ReturnRange | None
    forgetting_time: float
    delta: float
    seed: int

    def __post_init__(self) -> None:
        for name, value, kind in (
            ("selector", self.selector, Selector),
            ("penalty", self.penalty, Penalty),
        ):
            if value not in get_args(kind):
                raise ValueError(f"{name} is {value!r}. Pass one of {', '.join(get_args(kind))}.")
        paper = self.penalty == "paper"
        if not 0 <= self.slack < 1 or (paper and self.slack == 0):
            raise ValueError(f"slack is {self.slack!r}. Pass 0 ≤ a < 1, and a > 0 for 'paper'.")
        if self.folds is not None and (check_count(self.folds, "folds") < 2 or paper):
            raise ValueError("folds must be at least 2. Leave it out with penalty='paper'.")
        if self.selector != "bermin" and (self.penalty != "uniform" or self.slack):
            raise ValueError("penalty and slack belong to BERMIN. Leave them out for a rival.")
        if self.selector not in ("bermin", "sbv") and self.regressor is not None:
            raise ValueError(f"{self.selector} uses no regressor. Leave regressor out.")
        check_at_least(self.forgetting_time, 1, "forgetting_time")
        check_delta(self.delta)
        self._regressors()

    @property
    def listed(self) -> bool:
        """Whether each candidate has its own regressor."""
        return isinstance(self.regressor, list | tuple)

    def score(self, data: Transitions, blocks: Tensor, by_position: dict[int, Column]) -> Scores:
        """Score each distinct function once, in an order that the user's list cannot change."""
        usable, columns = list(by_position), list(by_position.values())
        kept, places = distinct(columns, merge=not self.listed and self.penalty != "paper")
        sample = BellmanSample.of(data, [columns[k] for k in kept])
        copies, given = blocks.new_tensor(places), self._regressors()
        regressor = (
            OneForEachCandidate([given[usable[k]] for k in kept]) if self.listed else given[0]
        )
        parts = {"td_error": rivals.td_error(sample)[copies]}
        if self.selector != "bermin":
            total = self._rival(sample, blocks, regressor)[copies]
            return Scores(total, parts, torch.full_like(total[None], torch.nan), copies)

        positions = torch.tensor(usable, device=blocks.device) + 1
        found = self._estimate(sample, blocks, regressor, positions[kept])
        distances, missed = found.distances[copies], found.regression_errors[copies]
        deviations = _block_deviations(found)[:, copies]
        constants = PaperConstants(
            self._largest_value(sample), len(found.blocks), self.slack or 0.5, self.forgetting_time
        )
        printed = constants.penalties(positions.max() if self.penalty == "uniform" else positions)
        margins = normal_quantile(delta_schedule(self.delta, positions)) * deviations.norm(dim=0)
        penalties = {"uniform": 0 * margins, "ordered": margins, "paper": printed}[self.penalty]
        bound = constants.oracle_bound(distances + missed, missed, printed, delta=self.delta)
        return Scores(
            distances / (1 - self.slack) ** 2 + missed + penalties,
            {"distance": distances, "regression_error": missed, "penalty": penalties} | parts,
            deviations,
            copies,
            {
                "regressor": str(found.regressor),
                "deterministic": found.deterministic,
                "oracle_bound": bound,
            },
        )

    def _regressors(self) -> list[Regressor]:
        return list(map(as_regressor, self.regressor if self.listed else [self.regressor]))

    def _rival(self, sample: BellmanSample, blocks: Tensor, regressor: Regressor) -> Tensor:
        if self.selector != "sbv":
            return RIVALS[self.selector](sample)
        held = assign_folds(blocks, self.folds or 5, seed=self.seed) == 0
        pool = None if self.regressor is None else [regressor]
        return rivals.sbv(sample, held, pool, seed=self.seed)

    def _estimate(
        self, sample: BellmanSample, blocks: Tensor, regressor: Regressor, positions: Tensor
    ) -> Estimate:
        options: dict[str, Any] = {"slack": self.slack, "seed": self.seed}
        if self.penalty == "paper":
            deltas = delta_schedule(self.delta, positions)
            return estimate_as_printed(sample, blocks, regressor, deltas, **options)
        backups = any(isinstance(each, LearnerRegressor) for each in self._regressors())
        return estimate(sample, blocks, regressor, folds=self.folds, backups=backups, **options)

    def _largest_value(self, sample: BellmanSample) -> float:
        """The paper's B: from the declared range, or else the largest |Q| in the data."""
        declared = self.declared
        ends = sample.values.aminmax() if declared is None else (declared.low, declared.high)
        return max(abs(float(end)) for end in ends)


def normal_quantile(tail: Tensor) -> Tensor:
    """The point that a standard normal exceeds with this probability."""
    return -torch.special.ndtri(tail)


def _block_deviations(found: Estimate) -> Tensor:
    """Each block's centred share of the scores, for cluster-robust standard errors."""
    sums, counts = totals(found.influence, found.blocks, int(found.blocks.max()) + 1)
    blocks = int((counts > 0).sum())
    centred = sums - counts[:, None] * (sums.sum(0) / counts.sum())
    return centred * (math.sqrt(blocks / max(blocks - 1, 1)) / counts.sum())
