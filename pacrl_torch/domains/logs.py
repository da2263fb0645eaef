"""Domains whose values nobody knows: a user's log files, and what is declared about them."""

import warnings
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import distributed

from ..bounds.mixing import forgetting_from_mixing
from ..data.checks import check_count, check_gamma
from ..data.ranges import ReturnRange
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..io.loading import load
from ..io.options import Options
from ..io.streaming import stream


@dataclass(kw_only=True)
class Declared:
    """What a user states about a task, as `evaluate` takes it. It is checked before any reading."""

    gamma: float
    reward_range: tuple[float, float] | None = None
    return_range: tuple[float, float] | None = None
    stationary: bool = False
    finite_horizon: int | None = None
    mixing_time: float | None = None
    forgetting_time: float | None = None
    assumptions: ClassVar[tuple[str, ...]] = ()  # none besides those of the declarations

    def __post_init__(self) -> None:
        if self.mixing_time is not None:
            if self.forgetting_time is not None:
                raise ValueError("Declare mixing_time or forgetting_time, not both.")
            self.forgetting_time = forgetting_from_mixing(self.mixing_time)
        gamma = check_gamma(self.gamma)
        if self.finite_horizon is not None:
            check_count(self.finite_horizon, "finite_horizon")
            gamma = 0.0  # The rewards then bound the return under any discount.
        ReturnRange.declare(gamma, self.reward_range, self.return_range)

    def describe(self, data: Any) -> str:
        """A few lines on the data that ``load`` gave."""
        return str(data.report)


@dataclass(kw_only=True)
class LogFiles(Declared, Options):
    """Logs on disk. The options are those of `load` and `stream`; `torchrun` implies `stream`."""

    path: str | list[str]
    stream: bool = False

    def __post_init__(self) -> None:
        Declared.__post_init__(self)
        Options.__post_init__(self)

    def load(self, *, seed: int = 0) -> Transitions | TransitionStream:
        """Read the files."""
        options = {field.name: vars(self)[field.name] for field in fields(Options)}
        streamed = self.stream or distributed.is_torchelastic_launched()
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # in the report
                return stream(self.path, **options) if streamed else load(self.path, **options)
        except ValueError as error:
            if "=" not in str(error):
                raise
            hint = "Here an option is written domain.ends=terminated or 'domain.columns={obs:x}'."
            raise ValueError(f"{error} {hint}") from error
