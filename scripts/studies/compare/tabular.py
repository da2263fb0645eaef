"""Rival estimates: a tabular model, and weighted doubly robust on top of it.

Continuous states and actions are cut at their quantiles. An action that a state never logged does
what that state's logged actions did on average, which is kinder than the usual value of 0.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.sparse import csr_array

from .trial import Trial

ACTION_BINS = 5
MOST_BACKUPS = 2000


class Model:
    """The maximum-likelihood process of a trial's logs, with the target as a table.

    With ``used``, a mask, only those rows count.
    """

    def __init__(self, trial: Trial, used: np.ndarray | None = None) -> None:
        data, rows = trial.data, len(trial.data)
        both = np.concatenate([data.observations, data.next_observations]).reshape(2 * rows, -1)
        self.used = np.ones(rows) if used is None else used * 1.0
        if trial.task.states is None:
            each = rows / (trial.actions.max() + 1 if trial.discrete else ACTION_BINS)
            bins = max(2, round(each ** (1 / (both.shape[1] + 2))))  # a histogram's usual rate
            both = np.unique(_cut(both, both, bins), return_inverse=True)[1]
        self.trial, self.size = trial, trial.task.states or int(both.max()) + 1
        self.states, self.successors = both.reshape(2, rows).astype(np.int64)
        self.actions, self.choices = trial.actions, trial.choices(data.observations)
        if not trial.discrete:
            self.actions = _cut(trial.actions, trial.actions, ACTION_BINS)
            drawn = _cut(self.choices, trial.actions, ACTION_BINS)
            self.choices = np.eye(ACTION_BINS ** trial.actions.shape[1])[drawn].mean(1)
        self.shape = (self.size, self.choices.shape[1])
        self.pairs = self.states * self.shape[1] + self.actions
        self.counts = self.total(np.ones(rows))
        self.visits = self.counts.sum(1, keepdims=True)
        members = csr_array((np.ones(rows), (self.states, np.arange(rows))), (self.size, rows))
        self.policy = members @ self.choices / members.sum(1)[:, None].clip(min=1)
        self.paid = self.total(data.rewards.numpy())
        self.onward = csr_array(
            (self.used * ~data.terminations.numpy(), (self.pairs, self.successors)),
            shape=(self.counts.size, self.size),
        )

    def total(self, values: np.ndarray) -> np.ndarray:
        """(states, actions) sums of the rows' values."""
        return np.bincount(self.pairs, self.used * values, math.prod(self.shape)).reshape(
            self.shape
        )

    def backups(self) -> Iterator[np.ndarray]:
        """The target's action values with 1, 2, 3... steps to go."""
        values = np.zeros(self.size)
        while True:
            sums = self.paid + self.trial.task.gamma * (self.onward @ values).reshape(self.shape)
            pooled = sums.sum(1, keepdims=True) / self.visits.clip(min=1)
            q_values = np.where(self.counts > 0, sums / self.counts.clip(min=1), pooled)
            values = (self.policy * q_values).sum(1)
            yield q_values

    def q_values(self) -> np.ndarray:
        """(n, actions) at each row's state and step."""
        if horizon := self.trial.task.horizon:
            tables = np.array(list(islice(self.backups(), horizon)))
            return tables[horizon - 1 - self.trial.places[1], self.states]
        last = np.zeros(self.shape)
        for table in islice(self.backups(), MOST_BACKUPS):
            if np.abs(table - last).max() <= 1e-7 * np.abs(table).max():
                break
            last = table
        return table[self.states]


def tabular_estimates(model: Model) -> dict[str, float]:
    """The model's own value, and WDR with the model of all rows or of the other half."""
    trial, table = model.trial, model.q_values()
    odd = trial.places[0] % 2 == 1
    crossed = np.where(odd[:, None], Model(trial, ~odd).q_values(), Model(trial, odd).q_values())
    return {
        "tabular model": float((model.choices * table).sum(1)[trial.places[1] == 0].mean()),
        "WDR": weighted_doubly_robust(model, table),
        "WDR, cross-fitted": weighted_doubly_robust(model, crossed),
    }


def weighted_doubly_robust(model: Model, q_values: np.ndarray) -> float:
    """Thomas and Brunskill's (2016) WDR, from (n, actions) values at each row."""
    trial, taken = model.trial, q_values[np.arange(len(q_values)), model.actions]
    values = trial.padded((model.choices * q_values).sum(1))
    surprises = trial.padded(trial.data.rewards.numpy() - taken)
    shares = trial.weights / trial.weights.sum(0).clip(min=1e-300)
    before = np.column_stack([np.full(len(shares), 1 / len(shares)), shares[:, :-1]])
    return float((shares * surprises + before * values).sum(0) @ trial.discounts)


def _cut(points: np.ndarray, reference: np.ndarray, bins: int) -> np.ndarray:
    """The cell of each point (..., k) in a grid at the quantiles of ``reference``, (n, k)."""
    edges = np.quantile(reference, np.arange(1, bins) / bins, axis=0).T
    digits = [np.searchsorted(cuts, points[..., axis]) for axis, cuts in enumerate(edges)]
    return np.asarray(np.ravel_multi_index(digits, (bins,) * len(edges)))
