"""Tasks on which a learnt model is likely to be wrong. Their logs have no probabilities.

They have very many actions, wide observations, named values, or few rows.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import pacrl_torch as pacrl
from pacrl_torch.data.vocabulary import Vocabulary
from pacrl_torch.experiments.tables import markdown_table

from .tasks import Policy, Simulator, Task, simulated_task

GAMMA = 0.8


class Case(NamedTuple):
    """A task, whose target is "far", and how many names the first coordinate has, if any."""

    task: Task
    names: int = 0

    def logs(self, seed: int) -> pacrl.Transitions:
        data = self.task.logs(self.task.sizes[0], seed)
        data.action_probabilities = None
        if self.names:
            numeric = [None] * (data.observations.shape[1] - 1)
            data.vocabulary = Vocabulary((tuple(map(str, range(self.names))), *numeric))
        return data


def _task(name: str, simulator: Simulator, target: Policy, episodes: int, length: int) -> Task:
    """The logger acts at random. It avoids the target's actions, more so in some states."""

    def logger(states: Tensor) -> Tensor:
        odds = 1 - 0.9 * (2 * states[:, -1:]).sigmoid() * target(states)
        return odds / odds.sum(1, keepdim=True)

    return simulated_task(
        name,
        simulator,
        logger=logger,
        near=target,
        far=target,
        sizes=(episodes, episodes),
        length=length,
        rollouts=40_000 if length == 1 else 2000,
        gamma=GAMMA,
    )


def _normal(width: int, count: int, generator: np.random.Generator) -> np.ndarray:
    return generator.normal(size=(count, width))


def point(
    *, actions: int, width: int, episodes: int, bowl: bool, noise: float = 0, world: int = 0
) -> Case:
    """A noisy point that each action pushes its own way. The target pushes it to the centre.

    The reward is highest at the centre of the first coordinate if ``bowl``, and else it rises
    along a direction in which all coordinates count.
    """
    random = np.random.default_rng(world)
    pushes, bonuses = 0.3 * random.normal(size=(actions, width)), random.random(actions)
    pushes[:, 0] = np.linspace(-0.8, 0.8, actions)
    slope = random.normal(size=width) / width**0.5

    def step(
        x: np.ndarray, a: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        rewards = (-(x[:, 0] ** 2) if bowl else np.tanh(x @ slope)) + bonuses[a]
        rewards += noise * generator.normal(size=len(x)) if noise else 0
        following = 0.8 * x + pushes[a] + 0.3 * generator.normal(size=x.shape)
        return following, rewards, np.zeros(len(x), bool)

    def target(x: Tensor) -> Tensor:
        if bowl:
            return (-8 * (0.8 * x[:, :1] + torch.from_numpy(pushes[:, 0])) ** 2).softmax(1)
        return (
            x[:, :1] * torch.from_numpy(pushes[:, 1]) + torch.from_numpy(4 * pushes @ slope)
        ).softmax(1)

    kind = "noisy " * bool(noise) + ("bowl" if bowl else "slope")
    name = f"{kind}: {actions:,} actions, {width} coordinates"
    return Case(_task(name, Simulator(partial(_normal, width), step), target, episodes, 10))


def arms(*, actions: int, width: int, episodes: int, world: int = 0) -> Case:
    """A bandit in which each arm has its own noisy linear reward. The target takes the best."""
    slopes = np.random.default_rng(world).normal(size=(actions, width)) / width**0.5

    def step(
        x: np.ndarray, a: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        return x, (x * slopes[a]).sum(1) + generator.normal(size=len(x)), np.ones(len(x), bool)

    def target(x: Tensor) -> Tensor:
        return torch.eye(actions, dtype=torch.float64)[(x @ torch.from_numpy(slopes.T)).argmax(1)]

    name = f"bandit: {actions:,} actions, {width} coordinates"
    return Case(_task(name, Simulator(partial(_normal, width), step), target, episodes, 1))


def risks(*, actions: int, episodes: int, world: int = 0) -> Case:
    """Each step pays 1, and each action has its own risk of an end. The target takes safe ones."""
    risk = np.random.default_rng(world).uniform(0, 0.5, actions)

    def step(
        x: np.ndarray, a: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        following = 0.8 * x + 0.6 * generator.normal(size=x.shape)
        return (
            following,
            np.ones(len(x)),
            generator.random(len(x)) < risk[a] * (1 + np.tanh(x[:, 0])),
        )

    def target(x: Tensor) -> Tensor:
        return torch.from_numpy(-20 * risk).softmax(0).expand(len(x), -1)

    name = f"risks: {actions:,} actions"
    return Case(_task(name, Simulator(partial(_normal, 2), step), target, episodes, 10))


def rooms(*, names: int, episodes: int, world: int = 0) -> Case:
    """Named rooms, each with its own pay and two exits, beside a charge that the action changes."""
    random = np.random.default_rng(world)
    pay, exits = random.normal(size=names), random.integers(names, size=(names, 2))

    def start(count: int, generator: np.random.Generator) -> np.ndarray:
        return np.c_[generator.integers(names, size=count), generator.normal(size=count)]

    def step(
        x: np.ndarray, a: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        room, charge = x[:, 0].astype(int), x[:, 1]
        moved = np.where(generator.random(len(x)) < 0.7, exits[room, a], room)
        following = np.c_[moved, 0.7 * charge + a - 0.5 + 0.3 * generator.normal(size=len(x))]
        return following, pay[room] + np.tanh(charge) / 2, np.zeros(len(x), bool)

    def target(x: Tensor) -> Tensor:
        return torch.from_numpy(4 * pay[exits])[x[:, 0].long()].softmax(1)

    name = f"rooms: {names} names"
    return Case(_task(name, Simulator(start, step), target, episodes, 10), names)


CASES: Sequence[Callable[..., Case]] = [
    partial(point, actions=1000, width=4, episodes=1000, bowl=True),
    partial(arms, actions=200, width=4, episodes=6000),
    partial(point, actions=4, width=200, episodes=500, bowl=True),
    partial(point, actions=4, width=200, episodes=500, bowl=False),
    partial(arms, actions=4, width=200, episodes=2000),
    partial(rooms, names=8, episodes=200),
    partial(rooms, names=100, episodes=400),
    partial(point, actions=3, width=2, episodes=9, bowl=True),
    partial(point, actions=3, width=2, episodes=4, bowl=False),
    partial(risks, actions=300, episodes=1500),
    partial(point, actions=4, width=200, episodes=500, bowl=True, noise=4),
]


def coverage(runs: int, world: int) -> Iterator[str]:
    """How often the approximate interval holds the value. ``world`` draws the tasks' constants."""
    rows = []
    for case in (make(world=world) for make in CASES):
        task, found = case.task, []
        (truth, error), logger = task.truth("far"), task.truth("logger")[0]
        for seed in range(runs):
            choice = pacrl.select_policy(
                [task.targets["far"]], data := case.logs(seed), gamma=GAMMA
            )
            assert choice.intervals is not None and choice.verdict is not None
            found.append((choice.estimates.item(), *choice.intervals[0], *choice.verdict.interval))
        estimates, low, high, least, most = np.transpose(found)
        figures = [len(data), logger, truth, error, np.sqrt(np.mean((estimates - truth) ** 2))]
        figures += [int(((low <= truth) & (truth <= high)).sum())]
        figures += [int(((least <= truth - logger) & (truth - logger <= most)).sum())]
        rows.append([task.name, *figures, np.median(high - low), int(np.isinf(low).sum())])
    yield "## Where a model is likely to be wrong"
    header = ["task", "rows", "logger's value", "target's", "its error", "RMSE"]
    header += [f"covers the value, of {runs}", "the gain", "median width", "unbounded"]
    yield markdown_table(header, rows)
