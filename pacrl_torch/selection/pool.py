"""Take candidates from a list, a dict or an endless stream."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor

from ..data.checks import check_at_least, check_count
from ..features.base import evaluation_copy
from .candidates import Candidate, Policy, as_array, call, precomputed, with_policy

MAX_CANDIDATES = 1000


class Pool:
    """Yields candidates until they or the budget run out, and remembers those that it gave.

    The clock covers all that happens between two draws, such as training and calling one.
    """

    def __init__(
        self,
        candidates: Iterable[Candidate] | Mapping[Any, Candidate],
        *,
        max_candidates: int | None,
        time_budget: float | None,
        noun: str = "candidate",
    ) -> None:
        named = isinstance(candidates, Mapping | torch.nn.ModuleDict)
        single = (
            callable(candidates) and not named and not isinstance(candidates, torch.nn.ModuleList)
        )
        if single or isinstance(candidates, str) or not isinstance(candidates, Iterable):
            raise ValueError(f"Pass a list, a dict or an iterator, with one entry for each {noun}.")
        self.budgeted = max_candidates is not None or time_budget is not None
        self.most, self.listed = MAX_CANDIDATES, isinstance(candidates, Sized)
        if max_candidates is not None:
            self.most = check_count(max_candidates, "max_candidates")
        self.seconds = (
            None if time_budget is None else check_at_least(time_budget, 0, "time_budget")
        )
        too_long = isinstance(candidates, Sized) and len(candidates) > MAX_CANDIDATES
        if self.most > MAX_CANDIDATES or (too_long and not self.budgeted):
            raise _too_many()
        self.source: Iterable[tuple[Any, Candidate]]
        if isinstance(candidates, Mapping | torch.nn.ModuleDict):
            self.source = candidates.items()
        else:
            self.source = ((f"{noun} {k}", each) for k, each in enumerate(candidates))
        self.names: list[str] = []
        self.drawn: list[Candidate] = []

    def __iter__(self) -> Iterator[Candidate]:
        start = time.monotonic()
        for name, candidate in self.source:
            if len(self.drawn) == MAX_CANDIDATES:
                raise _too_many()
            self.names.append(str(name))
            # A generator may load its next checkpoint into the very module that it just gave.
            self.drawn.append(candidate if self.listed else _copy(candidate))
            yield candidate
            late = self.seconds is not None and time.monotonic() - start >= self.seconds
            if late or (self.budgeted and len(self.drawn) == self.most):
                return

    def paired(self, policy: Policy) -> tuple[Iterable[Candidate], Policy | None]:
        """The candidates and their common policy; or, given one for each, the pairs and None."""
        several = isinstance(policy, list | tuple | torch.nn.ModuleList) and any(
            map(callable, policy)
        )
        if not (several or isinstance(policy, Mapping | torch.nn.ModuleDict)):
            return self, policy
        each = Pool(policy, max_candidates=None, time_budget=None)
        by_name = {str(name): own for name, own in each.source}

        def pairs() -> Iterator[Candidate]:
            for k, candidate in enumerate(self):
                name = f"candidate {k}" if several else self.names[k]
                if not callable(by_name.get(name)):
                    raise ValueError(f"policy has no function for {self.names[k]}. Give one each.")
                yield candidate, by_name[name]

        return pairs(), None


def _copy(candidate: Candidate) -> Candidate:
    parts = map(evaluation_copy, candidate) if with_policy(candidate) else None
    return evaluation_copy(candidate) if parts is None else tuple(parts)


def truncated(candidate: Candidate, low: float, high: float) -> Candidate:
    """The candidate with its values held within [low, high] (Remark 3), in the same form."""
    if with_policy(candidate):
        return truncated(candidate[0], low, high), candidate[1]
    if callable(candidate):

        def function(*observations_and_actions: Any) -> Tensor:
            return call(candidate, *map(as_array, observations_and_actions)).clamp(low, high)

        return function
    if precomputed(candidate):
        return tuple(as_array(part).clamp(low, high) for part in candidate)
    return as_array(candidate).clamp(low, high)


def _too_many() -> ValueError:
    return ValueError(
        f"select takes at most {MAX_CANDIDATES:,} candidates. Pass fewer, or give a stream "
        f"max_candidates up to {MAX_CANDIDATES:,} or a time_budget."
    )
