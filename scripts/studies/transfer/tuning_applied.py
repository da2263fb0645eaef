"""More families on which the fit was tuned: queues, stock, wear and the like.

In each, ``task`` makes the task and its neighbours from parameters. A partial neighbour keeps the
dynamics and rewards of one region, whose values still change as far as trajectories leave it.
"""

from collections.abc import Callable
from itertools import combinations_with_replacement, product

import numpy as np
import torch
from scipy.stats import poisson
from torch import Tensor

from pacrl_torch.domains.base import Domain, Step
from pacrl_torch.domains.finite import FiniteMDP
from pacrl_torch.features.base import as_features
from pacrl_torch.features.discrete import OneHot
from pacrl_torch.features.smooth import RadialFeatures
from pacrl_torch.features.tiles import TileCoding

from .family import Family, Simulator


def tandem_queue() -> Family:
    """Two queues in series: 2 coordinates, 32 coarse tiles, stationary windows of 5 steps."""
    side = 10

    def task(arrive: float = 0.3, jam: float = 1.0, idle_cost: bool = False) -> Domain:
        chain, rewards = np.zeros((side,) * 4), np.zeros((side, side))
        for a, b in product(range(side), repeat=2):
            chain[a, b, min(a + 1, side - 1), b] += arrive
            chain[a, b, a - 1, (b + 1) % side] += 0.3 if a > 0 and b < side - 1 else 0
            chain[a, b, a, max(b - 1, 0)] += 0.3 * (jam if a >= 6 else 1)
            chain[a, b, a, b] += 1 - chain[a, b].sum()
            waiting = (a + 2 * b) / 27 + (0.3 * (1 - jam) if a >= 6 else 0)
            rewards[a, b] = -(0.5 * (a < 3) + 0.5 * (b < 3) if idle_cost else waiting)
        return FiniteMDP(chain.reshape(side**2, -1), rewards.ravel(), gamma=0.95, shape=(side,) * 2)

    return Family(
        task(),
        TileCoding([0, 0], [side - 1] * 2, tilings=2, tiles=4),
        5,
        near=task(arrive=0.32),
        far=task(arrive=0.12),
        partial=task(jam=0.3),
        unrelated=task(idle_cost=True),
    )


def inventory() -> Family:
    """Stock under a reorder rule: 1 coordinate, 41 tabular features, stationary windows of 3."""
    size, demands = 41, np.arange(30)

    def task(
        demand: float = 4.0, reorder: int = 4, rent: float = 0.0, buyer: bool = True
    ) -> Domain:
        chain, rewards = np.zeros((size, size)), np.zeros((size, size))
        chances = poisson.pmf(demands, demand)
        for stock in range(size):
            order = size - 1 - stock if stock <= reorder else 0
            np.add.at(chain[stock], (stock - demands).clip(min=0) + order, chances / chances.sum())
            sold = (stock + order - np.arange(size)).clip(0, stock)
            cost = 0.03 * stock + rent * (stock > 25) + 0.4 * order + 4 * (order > 0)
            rewards[stock] = (sold - cost if buyer else 0.4 * order - 0.1 * stock) / 20
        return FiniteMDP(chain, rewards[:, None], gamma=0.9)

    return Family(
        task(),
        OneHot(size),
        3,
        near=task(demand=4.15),
        far=task(demand=6.0, reorder=12),
        partial=task(rent=2.5),
        unrelated=task(buyer=False),
    )


def machine_wear() -> Family:
    """Wear with rare breakdowns: 2 coordinates, 36 radial features, windows of 10 steps."""

    def task(
        rate: float = 0.04, service: float = 0.9, heavy: float = 1.0, energy: bool = False
    ) -> Domain:
        def move(states: np.ndarray, rng: np.random.Generator) -> Step:
            wear, load = states.T
            strain = (0.4 + load) * np.where(load > 0.6, heavy, 1.0)
            broken = rng.random(len(wear)) < 0.05 * wear**3 * strain
            serviced = wear > service
            rewards = 0.3 * load * (1 - wear) - 0.2 * serviced - 1.0 * broken
            if energy:
                rewards = 0.1 - 0.3 * load * (1 - 0.5 * wear)
            worn = np.minimum(wear + rate * strain * rng.exponential(size=len(wear)), 1)
            load = (load + rng.uniform(-0.06, 0.06, len(load))).clip(0, 1)
            after = np.stack([np.where(broken | serviced, 0, worn), load], 1)
            return Step(after, rewards, np.zeros(len(wear), dtype=bool))

        return _in_box([0, 0], [1, 1], move, gamma=0.88, reward_range=(-1.2, 0.3))

    return Family(
        task(),
        RadialFeatures.grid([0, 0], [1, 1], 6),
        10,
        near=task(rate=0.045),
        far=task(rate=0.25, service=0.6),
        partial=task(heavy=3.0),
        unrelated=task(energy=True),
    )


def dosing() -> Family:
    """Drug dosing: 3 coordinates, 35 quartic monomials from a callable, windows of 6 steps."""

    def task(dose: float = 0.16, fast: float = 1.0, target: float = 0.5) -> Domain:
        def move(states: np.ndarray, rng: np.random.Generator) -> Step:
            gut, blood, clearance = states.T
            taken = rng.random(len(gut)) < 0.85
            cleared = (0.1 + 0.4 * clearance) * np.where(clearance > 0.6, fast, 1.0)
            level = np.minimum((1 - cleared) * blood + 0.4 * gut, 1)
            gut = np.minimum(0.6 * gut + dose * taken * np.where(blood > 0.7, 0.5, 1.0), 1)
            rewards = np.exp(-(((level - target) / 0.18) ** 2))
            return Step(np.stack([gut, level, clearance], 1), rewards, np.zeros_like(taken))

        return _in_box(
            [0, 0, 0], [0.6, 1, 1], move, gamma=0.85, reward_range=(0, 1), true_value_rollouts=16
        )

    terms = torch.tensor(list(combinations_with_replacement(range(4), 4)))

    def monomials(states: Tensor) -> Tensor:
        centred = 2 * states / states.new_tensor([0.6, 1, 1]) - 1
        return torch.nn.functional.pad(centred, (1, 0), value=1.0)[:, terms].prod(2)

    return Family(
        task(),
        as_features(monomials, torch.zeros(2, 3, dtype=torch.float64)),
        6,
        near=task(dose=0.167),
        far=task(dose=0.23),
        partial=task(fast=1.6),
        unrelated=task(dose=0.06, target=0.1),
    )


def shop_sessions() -> Family:
    """Undiscounted purchase funnel: 1 coordinate, 62 tabular features, whole episodes."""
    stages, moods = 6, 10
    bought, left = stages * moods, stages * moods + 1
    first = np.append(np.repeat(0.6 ** np.arange(stages), moods), [0, 0])

    def task(leave: float = 0.2, checkout: float = 1.0, goal: int = bought) -> Domain:
        chain = np.zeros((left + 1, left + 1))
        chain[[bought, left], left] = 1
        for stage, mood in product(range(stages), range(moods)):
            here, interest = stage * moods + mood, mood / (moods - 1)
            onward = (0.1 + 0.3 * interest) * (checkout if stage >= 4 else 1)
            chain[here, here + moods if stage < stages - 1 else bought] += onward
            chain[here, left] += leave * (1 - 0.85 * interest)
            chain[here, here - moods * (stage > 0)] += 0.05
            drift = (1 - chain[here].sum()) / 2
            chain[here, here - (mood > 0)] += drift
            chain[here, here + (mood < moods - 1)] += drift
        rewards = np.zeros((left + 1, 1, left + 1))
        rewards[:bought, 0, goal] = 1
        return FiniteMDP(
            chain,
            rewards,
            gamma=1.0,
            stop=np.arange(left + 1) >= bought,
            first=first / first.sum(),
            return_range=(0.0, 1.0),
        )

    return Family(
        task(),
        OneHot(left + 1),
        None,
        near=task(leave=0.18),
        far=task(leave=0.07),
        partial=task(checkout=0.3),
        unrelated=task(goal=left),
    )


def docking() -> Family:
    """Deterministic robot docking: 3 coordinates, 192 tiles, whole episodes."""
    low, high = [-1, -1, -np.pi], [1, 1, np.pi]

    def task(
        speed: float = 0.08, turn: float = 0.4, carpet: float = 1.0, dock: float = 0.4
    ) -> Domain:
        def move(states: np.ndarray, rng: np.random.Generator) -> Step:
            x, y, heading = states.T
            error = _wrap(np.arctan2(dock - y, dock - x) - heading)
            heading = _wrap(heading + error.clip(-turn, turn))
            pace = speed * np.cos(error).clip(min=0) * np.where(x < -0.2, carpet, 1.0)
            x, y = x + pace * np.cos(heading), y + pace * np.sin(heading)
            docked = np.hypot(dock - x, dock - y) < 0.15
            return Step(np.stack([x.clip(-1, 1), y.clip(-1, 1), heading], 1), 1.0 * docked, docked)

        return _in_box(
            low, high, move, gamma=0.97, return_range=(0, 1), terminates=True, true_value_rollouts=1
        )

    return Family(
        task(),
        TileCoding(low, high, tilings=3, tiles=4),
        None,
        near=task(speed=0.075, turn=0.38),
        far=task(speed=0.05, turn=0.25),
        partial=task(carpet=0.35),
        unrelated=task(dock=-0.6),
    )


def server_farm() -> Family:
    """Load balancing: 10 coordinates, 21 additive features from a callable, windows of 2 steps."""
    speeds = np.linspace(0.6, 1.4, 10)

    def task(job: float = 0.3, throttle: float = 1.0, power: bool = False) -> Domain:
        def move(states: np.ndarray, rng: np.random.Generator) -> Step:
            rows = np.arange(len(states))
            one, other = rng.integers(10, size=(2, len(states)))
            chosen = np.where(states[rows, one] < states[rows, other], one, other)
            loads = states - 0.03 * speeds * np.where(states > 0.7, throttle, 1.0)
            loads[rows, chosen] += job * rng.uniform(0.5, 1.5, len(states))
            loads = loads.clip(0, 1)
            rewards = loads[:, 7:].mean(1) - 1 if power else -(loads**2).mean(1)
            return Step(loads, rewards, np.zeros(len(states), dtype=bool))

        return _in_box(
            [0] * 10, [1] * 10, move, gamma=0.8, reward_range=(-1, 0), true_value_rollouts=16
        )

    def additive(states: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(states[:, :1]), states, (states - 0.5).relu()], 1)

    return Family(
        task(),
        as_features(additive, torch.zeros(2, 10, dtype=torch.float64)),
        2,
        near=task(job=0.32),
        far=task(job=0.5),
        partial=task(throttle=0.1),
        unrelated=task(power=True),
    )


def fishery() -> Family:
    """Deterministic fish harvest: 2 coordinates, 100 wide radial features, windows of 4 steps."""

    def task(growth: float = 0.4, quota: float = 1.0, subsidy: bool = False) -> Domain:
        def move(states: np.ndarray, rng: np.random.Generator) -> Step:
            stock, fleet = states.T
            catch = 0.3 * stock * fleet * np.where(stock > 0.6, quota, 1.0)
            profit = catch - 0.1 * fleet
            # A stock below 0.15 shrinks even if nobody fishes.
            born = 2 * growth * stock * (1 - stock) * (stock - 0.15)
            after = np.stack([stock + born - catch, fleet + 0.5 * profit], 1).clip(0, 1)
            rewards = 0.5 * fleet * (1 - stock) if subsidy else 5 * profit
            return Step(after, rewards, np.zeros(len(states), dtype=bool))

        return _in_box(
            [0, 0], [1, 1], move, gamma=0.93, reward_range=(-0.5, 1), true_value_rollouts=1
        )

    return Family(
        task(),
        RadialFeatures(list(product(np.linspace(0, 1, 10).tolist(), repeat=2)), 0.22),
        4,
        near=task(growth=0.44),
        far=task(growth=0.9),
        partial=task(quota=0.4),
        unrelated=task(subsidy=True),
    )


def _in_box(
    low: list[float],
    high: list[float],
    move: Callable[[np.ndarray, np.random.Generator], Step],
    **declared: object,
) -> Simulator:
    """A simulator whose first states are uniform in a box, and so not stationary."""

    def start(count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(low, high, (count, len(low)))

    return Simulator(start, move, low=np.array(low, dtype=np.float64), **declared)


def _wrap(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % (2 * np.pi) - np.pi


FAMILIES: dict[str, Callable[[], Family]] = {
    "tandem_queue": tandem_queue,
    "inventory": inventory,
    "machine_wear": machine_wear,
    "dosing": dosing,
    "shop_sessions": shop_sessions,
    "docking": docking,
    "server_farm": server_farm,
    "fishery": fishery,
}
