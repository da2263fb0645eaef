"""Apply the empirical Bellman operator to each candidate, and set the broken ones aside."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..data.checks import as_numbers
from ..data.transitions import Transitions
from ..features.base import output_of
from ..features.numbers import row_keys
from ..models.policy import ContinuousPolicy, as_probabilities
from .candidates import (
    Candidate,
    Policy,
    as_array,
    batches,
    call,
    evaluation_mode,
    has_continuous_actions,
    logged_actions,
    next_choices,
    pair_of,
    precomputed,
    state_values,
    with_policy,
)

LARGEST_VALUE = 1e36  # beyond this, a sum of a few values no longer fits in a float32


class Column(NamedTuple):
    """One candidate on n rows.

    Attributes:
        values: (n,) Q(s, a).
        residuals: (n,) T̂Q - Q, where T̂Q = r + γV(s') and V is 0 after a termination.
        width: The number of actions that it gives values for; 1 for a critic.
        draw_noise: The variance that drawing a random policy's actions adds to a residual.
    """

    values: Tensor
    residuals: Tensor
    width: int
    draw_noise: float = 0.0


def number_states(data: Transitions) -> Tensor:
    """(2n,) numbers from 0 for the observations and then the next ones, equal where those are."""
    parts = (*batches(data.observations), *batches(data.next_observations))
    keys = torch.cat([row_keys(part.reshape(len(part), -1)) for part in parts])
    return keys.unique(return_inverse=True)[1]


class Batch(NamedTuple):
    """Some distinct states; the rows that start in them, and those that lead to them.

    ``starts`` and ``ends`` are those rows' places among the states.
    """

    states: Tensor
    starting: Tensor
    starts: Tensor
    ending: Tensor
    ends: Tensor


class BellmanOperator:
    """T̂* on some transitions or, given a policy, T̂^π. `limits` truncates every candidate."""

    def __init__(
        self,
        data: Transitions,
        *,
        gamma: float,
        policy: Policy | None = None,
        limits: tuple[float, float] | None = None,
    ) -> None:
        self.data, self.gamma, self.limits = data, gamma, limits
        self.continuous = has_continuous_actions(data)
        self.actions: Any = data.actions if self.continuous else logged_actions(data)
        self.needed = 1 if self.continuous else int(logged_actions(data).max()) + 1
        self.states = number_states(data)
        # Checked before any candidate runs, so that none is blamed for the policy's fault.
        self.choices = self._choices(policy)

    def __call__(self, candidate: Candidate) -> Column:
        """The candidate's column; a ValueError says why it has none."""
        choices = self.choices
        if with_policy(candidate):
            candidate, choices = candidate[0], self._choices(candidate[1])
        apply = self._critic if self.continuous else self._action_values
        values, tails, width = apply(candidate, choices)
        tails = tails.masked_fill(self.data.terminations, 0).mul_(self.gamma)
        noise = float(tails.var(0).mean()) / len(tails) if len(tails) > 1 else 0.0
        residuals = (tails.mean(0) if len(tails) > 1 else tails[0]).add_(self.data.rewards)
        ends = torch.stack([*values.aminmax(), *residuals.sub_(values).aminmax()])
        if ends.isnan().any() and not ends.isinf().any():
            raise ValueError("it gave NaN")
        if not ends.abs().max() <= LARGEST_VALUE:
            raise ValueError(f"it gave a value that is infinite or beyond {LARGEST_VALUE:g}")
        return Column(values, residuals, width, noise)

    def _action_values(self, q: Candidate, choices: Tensor | None) -> tuple[Tensor, Tensor, int]:
        """(n,) Q(s, a), (1, n) V(s') and the number of actions."""
        values, tails = (torch.empty_like(self.data.rewards) for _ in range(2))
        for batch, table in self._tables(q):
            width = table.shape[1]
            if width < self.needed or (self.data.actions is None and width > 1):
                logged = "no actions" if self.data.actions is None else f"{self.needed} actions"
                raise ValueError(f"it gave {width} values a state, and the data has {logged}")
            if (table := self._truncated(table)).amax().isnan():
                raise ValueError("it gave NaN")
            cells = self.actions.index_select(0, batch.starting).add_(batch.starts, alpha=width)
            values.scatter_(0, batch.starting, table.flatten().index_select(0, cells).double())
            if len(batch.ending) == 0:
                continue
            if choices is None:
                ahead = state_values(table, None).index_select(0, batch.ends)
            else:
                odds = as_probabilities(choices[batch.ending], len(batch.ends), width)
                ahead = state_values(table[batch.ends], odds)
            tails.scatter_(0, batch.ending, ahead)
        return values, tails[None], width

    def _tables(self, q: Candidate) -> Iterator[tuple[Batch, Tensor]]:
        """(states, actions) values, a batch at a time. A function sees each distinct state once."""
        if precomputed(q):
            current, following = pair_of(q, self.data)
            rows = torch.arange(len(current), device=current.device)
            yield Batch(current, rows, rows, rows[:0], rows[:0]), current
            yield Batch(following, rows[:0], rows[:0], rows, rows), following
            return
        for batch in self._batches:
            if (table := call(q, batch.states)).ndim > 2:
                raise ValueError(f"it gave shape {tuple(table.shape)}, not (states, actions)")
            yield batch, table.reshape(len(table), -1)

    @cached_property
    def _batches(self) -> list[Batch]:
        data, numbers, count = self.data, self.states, len(self.data)
        rows = numbers.new_zeros(max(int(numbers.max()) + 1, 2))  # never a lone state
        rows.scatter_(0, numbers, torch.arange(2 * count).to(rows))
        states, later = data.observations[rows % count], rows >= count
        states[later] = data.next_observations[rows[later] - count]
        parts = batches(states, self.needed)
        edges = rows.new_tensor([0, *map(len, parts)]).cumsum(0)
        sides = []
        for ordered, order in (side.sort() for side in numbers.split(count)):
            cuts = torch.searchsorted(ordered, edges[1:-1]).tolist()
            places = map(torch.sub, ordered.tensor_split(cuts), edges)
            sides += [order.tensor_split(cuts), places]
        return list(map(Batch, parts, *sides))

    def _critic(self, q: Candidate, draws: Tensor | None) -> tuple[Tensor, Tensor, int]:
        """(n,) Q(s, a), and (draws, n) Q(s', a') at the policy's actions."""
        data = self.data
        if precomputed(q):
            outputs = [as_array(part).to(data.rewards) for part in q]
        elif callable(q) and draws is not None:
            outputs = [call(q, data.observations, self.actions)]
            outputs += [call(q, data.next_observations, actions) for actions in draws]
        else:
            parts = self.actions[0].numel()
            kind = f"Each action has {parts} parts" if parts > 1 else "The actions are unnumbered"
            raise ValueError(
                f"{kind}, so pass (critic, policy) pairs, where a critic takes observations and "
                "actions; or number discrete actions with "
                "numpy.unique(actions, axis=0, return_inverse=True)[1]"
            )
        if odd := [tuple(each.shape) for each in outputs if each.numel() != len(data)]:
            raise ValueError(f"it gave shape {odd[0]}, not one value for each of {len(data)} rows")
        values = self._truncated(torch.stack([each.flatten() for each in outputs]))
        return values[0].clone(), values[1:], 1

    def _truncated(self, values: Tensor) -> Tensor:
        return values if self.limits is None else values.clamp(*self.limits)

    def _choices(self, policy: Policy | None) -> Tensor | None:
        """What the policy does next: numbers, probabilities, or draws of continuous actions."""
        if policy is not None and self.continuous:
            return self._draws(policy)
        choices = next_choices(policy, self.data)
        if choices is None:
            return None
        if choices.shape not in ((len(self.data),), (len(self.data), 1)):
            return as_probabilities(choices, len(self.data), max((*choices.shape[1:], self.needed)))
        codes = choices.unique()  # how many actions there are, only a candidate knows
        as_probabilities(
            codes, len(codes), int(codes.double().nan_to_num().max().clamp(0, 2**24)) + 1
        )
        return choices

    def _draws(self, policy: Policy) -> Tensor:
        """(draws, n, ...) in the logged actions' shape."""
        states, logged = self.data.next_observations, self.actions
        if callable(policy):
            with torch.no_grad(), evaluation_mode(policy):
                random = isinstance(output_of(policy, states[:2]), Distribution)
                draws = ContinuousPolicy(policy, logged[0].numel(), random).draws(states)
        elif (draws := as_numbers(policy, "policy")).numel() != logged.numel():
            raise ValueError(
                f"policy has shape {tuple(draws.shape)}. Give the {tuple(logged.shape)} actions "
                "that it takes at the next observations, or the function itself."
            )
        dtype = logged.dtype if logged.is_floating_point() else draws.dtype
        return draws.reshape(-1, *logged.shape).to(logged.device, dtype)


def measure(
    candidates: Iterable[Candidate], operators: Sequence[BellmanOperator]
) -> tuple[dict[int, list[Column]], dict[int, str]]:
    """By position: each usable candidate's column under each operator, and each other's fault."""
    columns: dict[int, list[Column]] = {}
    failures: dict[int, str] = {}
    for position, candidate in enumerate(candidates):
        try:
            q = candidate[0] if with_policy(candidate) else candidate
            if len(operators) > 1 and precomputed(q):
                raise ValueError("its values are precomputed, and training= needs the function")
            columns[position] = [operator(candidate) for operator in operators]
        except Exception as error:  # One broken checkpoint must not cost the whole ranking.
            kind = "" if type(error) is ValueError else f"it raised {type(error).__name__}: "
            failures[position] = f"{kind}{error}"
    votes = Counter(each[0].width for each in columns.values())
    usual = min(votes, key=lambda width: (-votes[width], width), default=0)
    for position in list(columns):
        if (width := columns[position][0].width) != usual:
            failures[position] = f"it gave {width} values a state, where the others gave {usual}"
            del columns[position]
    if not columns:
        reasons = "; ".join(f"candidate {k}: {why}" for k, why in list(failures.items())[:3])
        raise ValueError(f"No candidate can be used ({reasons or 'none was given'}).")
    return columns, dict(sorted(failures.items()))
