"""Run every method on a *cell*: one task, target and sample size. All read the same samples."""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import pacrl_torch as pacrl

from .bounds import hcope, robust_dp
from .bridge import Peers, weighted_rewards, whole_logs
from .tabular import Model, tabular_estimates
from .tasks import Task
from .trial import Trial

DELTA = 0.05
OURS = "ours"
# The networks take the first of these, and each further task starts one later.
KINDS = (("near", 1), ("far", 0), ("far", 1), ("near", 0))


@dataclass
class Cell:
    """What each method gave, in lists with one entry a run. Run k has seed k."""

    task: Task
    target: str
    size: int
    neural: bool
    estimates: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    intervals: dict[str, list[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    shares: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.task.name}, {self.target}, {self.size:,}"

    def trial(self, seed: int) -> Trial:
        return Trial(self.task, self.task.logs(self.size, seed), self.target)

    def rmse(self, method: str, runs: int | None = None) -> float:
        """Over the first ``runs``, or all. It is infinite if the method ever gave NaN."""
        errors = np.array(self.estimates[method][:runs]) - self.task.truth(self.target)[0]
        return float(np.sqrt(np.mean(np.where(np.isnan(errors), np.inf, errors) ** 2)))

    def width(self, method: str) -> float:
        return float(np.diff(self.intervals[method]).mean())

    def covered(self, method: str) -> int:
        """How many of the method's intervals hold the truth."""
        (low, high), truth = np.transpose(self.intervals[method]), self.task.truth(self.target)[0]
        return int(((low <= truth) & (truth <= high)).sum())

    def record(self, estimates: dict[str, float]) -> None:
        for method, estimate in estimates.items():
            self.estimates[method].append(estimate)


def cells_of(task: Task, position: int, neural_cells: int) -> Iterator[Cell]:
    """The four cells of the task at this position in its set."""
    for index, (target, size) in sorted(enumerate(KINDS), key=lambda entry: entry[1]):
        yield Cell(task, target, task.sizes[size], (index - position) % len(KINDS) < neural_cells)


def run_ours(cell: Cell, trial: Trial, *, timed: bool) -> None:
    """The estimate and intervals of `evaluate`, with its defaults.

    With discrete actions it also fits action values, which takes most of its time. `certify` on
    zeros gives the same figures without that, and a ``timed`` run checks that it does.
    """
    task, data, policy = cell.task, trial.data, cell.task.targets[cell.target]
    declared: dict[str, Any] = {"delta": DELTA, **task.declarations}
    if trial.discrete:
        result = pacrl.certify(lambda states: 0 * policy(states), data, policy=policy, **declared)
    else:
        result = pacrl.evaluate(data, policy=policy, **declared)
    if timed:
        start = time.process_time()
        pacrl.compare(data, policy, **declared)
        cell.seconds["compare"].append((middle := time.process_time()) - start)
        whole = pacrl.evaluate(data, policy=policy, **declared)
        cell.seconds["evaluate"].append(time.process_time() - middle)
        figures = [
            np.r_[r.estimate, r.interval, r.certificate.policy_value] for r in (whole, result)
        ]
        full, short = np.array(figures, float)
        np.testing.assert_allclose(full, short, rtol=1e-6, err_msg=str(cell))
    cell.record({OURS: result.estimate})
    cell.intervals["approximate"].append(result.interval or task.return_range())
    cell.intervals["certified"].append(result.certificate.policy_value or task.return_range())


def run_plain_rivals(cell: Cell, trial: Trial, *, bounds: bool) -> None:
    """The rivals that this folder implements."""
    model = Model(trial)
    cell.record(tabular_estimates(model))
    cell.shares.append(trial.effective_share)
    if bounds:
        cell.intervals["HCOPE"].append(hcope(trial, DELTA))
    if bounds and cell.task.states and not cell.task.hidden:
        cell.intervals["robust DP"].append(robust_dp(model, DELTA))


def run_peers(cell: Cell, trial: Trial, peers: Peers, options: Namespace, *, neural: bool) -> None:
    """SCOPE-RL's importance sampling and, if ``neural``, all that needs a network."""
    found = peers.run("importance_sampling", weighted_rewards(trial))
    if neural:
        logs = whole_logs(trial)
        found |= peers.run("scope_rl", logs, steps=options.steps, dice_steps=options.dice_steps)
        cell.seconds["SCOPE-RL"].append(found.pop("seconds"))
        for rate in options.rates:
            fitted = peers.run("d3rlpy_fqe", logs, steps=options.steps, learning_rate=rate)
            cell.record({f"d3rlpy FQE, rate {rate:g}": fitted["FQE"]})
    cell.record({f"SCOPE-RL {name}": estimate for name, estimate in found.items()})
