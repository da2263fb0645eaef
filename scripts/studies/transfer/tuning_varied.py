"""More families for tuning: rare events, whole episodes and wide radial features."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from pacrl_torch.domains.base import Domain, Step
from pacrl_torch.domains.finite import FiniteMDP
from pacrl_torch.features.base import as_features
from pacrl_torch.features.discrete import OneHot
from pacrl_torch.features.smooth import RadialFeatures
from pacrl_torch.features.tiles import TileCoding

from .family import Family, Simulator

Move = Callable[[np.ndarray, Generator], Step]


def simulator(move: Move, low: list[float], high: list[float], **declared: Any) -> Simulator:
    """First states are uniform on the box. Rewards lie in [0, 1] unless declared otherwise."""

    def start(count: int, rng: Generator) -> np.ndarray:
        return rng.uniform(low, high, (count, len(low)))

    declared = {"reward_range": (0.0, 1.0), **declared}
    return Simulator(start, move, low=np.array(low, float), high=np.array(high, float), **declared)


def continuing(columns: list[np.ndarray], rewards: np.ndarray) -> Step:
    return Step(np.stack(columns, 1), rewards, np.zeros(len(rewards), dtype=bool))


def credit() -> Family:
    """Loans with rare defaults: 1 coordinate (grade), 30 tabular features, 8 steps."""
    grades = np.arange(30)
    risk = grades / 29

    def task(drift: float = 0, hazard: float = 0.06, waive: int = 30, slope: float = 1) -> Domain:
        moves = np.exp(-np.abs(grades - (grades + drift + 0.5 - risk)[:, None]) / 1.2)
        moves[:, -1] = 0  # the last grade is default, after which a new loan is made
        default = hazard * risk**3
        moves *= ((1 - default) / moves.sum(1))[:, None]
        moves[:, -1] = default
        moves[-1] = (grades < 20) / 20
        interest = np.where(grades < waive, 0.3 + 0.5 * slope * (risk - 0.5), 0.0)
        interest[-1] = -1
        return FiniteMDP(moves, interest, gamma=0.95, reward_noise=0.05)

    others = task(0.02, 0.07), task(0.4, 0.2), task(waive=21), task(-0.1, 0.01, slope=-1)
    return Family(task(), OneHot(30), 8, *others)


def football() -> Family:
    """Undiscounted points of a drive: 3 coordinates, 81 tiles, whole episodes of about 3 plays."""

    def task(gain: float = 5.5, red_zone: float = 1, defence: bool = False) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            line, to_go, downs = states.T
            yards = rng.exponential(gain + 2, len(line)) * np.where(line > 75, red_zone, 1) - 2
            line, made = (line + yards).clip(0, 100), yards >= to_go
            to_go = np.where(made, 10, (to_go - yards).clip(max=15))
            downs = np.where(made, 0, np.floor(downs) + 1)
            lost = rng.random(len(line)) < 0.025
            scored, stopped = (line >= 100) & ~lost, (downs >= 3) & ~lost
            kicked = stopped & (rng.random(len(line)) < (line - 50) / 35)
            points, ended = np.where(scored, 7.0, 3.0 * kicked), scored | stopped | lost
            if defence:
                points = np.where(ended & (points == 0), 7 - 0.07 * line, 0)
            return Step(np.stack([line, to_go, downs], 1), points, ended)

        def start(count: int, rng: Generator) -> np.ndarray:
            return rng.integers([1, 1, 0], [99, 16, 3], (count, 3)).astype(float)

        return Simulator(
            start,
            move,
            low=np.zeros(3),
            high=np.array([100.0, 15.0, 3.0]),
            gamma=1.0,
            return_range=(0.0, 7.0),
            terminates=True,
            true_value_rollouts=256,
        )

    others = task(5.8), task(2.5), task(red_zone=0.35), task(4, defence=True)
    return Family(task(), TileCoding([0, 0, 0], [100, 15, 2], 3, 3), None, *others)


def heating() -> Family:
    """A deterministic thermostat: 3 coordinates (air, wall, outside), 64 radial, 4 steps."""
    low, high = [10.0, 10.0, -10.0], [26.0, 26.0, 15.0]

    def task(leak: float = 0.06, frost: float = 1, target: float = 21, bill: float = 0) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            air, wall, outside = states.T
            power = (0.5 * (target - air)).clip(0, 1)
            heat = 1.3 * power * np.where(outside < -2, frost, 1)
            warmer = air + heat + 0.2 * (wall - air) + leak * (outside - air)
            comfort = np.exp(-(((air - 20.5) / 3) ** 2))
            rewards = (1 - bill) * comfort + bill * power
            return continuing([warmer, wall + 0.05 * (air - wall), 0.99 * outside], rewards)

        return simulator(move, low, high, gamma=0.92, true_value_rollouts=1)

    others = task(0.064), task(0.12), task(frost=0.3), task(0.03, target=18, bill=1)
    return Family(task(), RadialFeatures.grid(low, high, 4), 4, *others)


def battery() -> Family:
    """Storage trading on a noisy price: 2 coordinates (charge, price), 16 coarse tiles, 2 steps."""

    def task(efficiency: float = 0.9, sell: float = 0.5, cap: float = 1, sign: int = 1) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            charge, price = states.T
            flow = (1.5 * sign * (price - sell)).clip(-0.25, 0.25).clip(charge - 1, charge)
            rewards = 4 * flow * np.where(flow > 0, efficiency * price.clip(max=cap), price)
            later = (0.5 + 0.8 * (price - 0.5) + rng.normal(0, 0.12, len(price))).clip(0, 1)
            return continuing([charge - flow, later], rewards)

        return simulator(
            move, [0, 0], [1, 1], gamma=0.8, reward_range=(-1.0, 1.0), true_value_rollouts=96
        )

    others = task(0.85, 0.52), task(0.6, 0.8), task(cap=0.6), task(sign=-1)
    return Family(task(), TileCoding([0, 0], [1, 1], 1, 4), 2, *others)


def tutoring() -> Family:
    """A course with dropout: 10 coordinates (skills), 23 callable features, episodes of about 8."""

    def task(rate: float = 0.3, leave: float = 0.2, mentor: float = 0, sign: int = 1) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            rows, topic = np.arange(len(states)), rng.integers(10, size=len(states))
            skill, ability = states[rows, topic], states.mean(1)
            right = rng.random(len(states)) < 0.5 + 1.6 * sign * (0.7 * ability + 0.3 * skill - 0.5)
            later = states.copy()
            later[rows, topic] += rate * (1 - skill) * np.where(right, 1, 0.3)
            hazard = np.where(right, 0.08, leave) * np.where(states[:, 0] > 0.7, 1 - mentor, 1)
            return Step(later, right.astype(float), rng.random(len(states)) < hazard)

        def start(count: int, rng: Generator) -> np.ndarray:
            return 0.6 * rng.random((count, 1)) + 0.4 * rng.random((count, 10))

        return Simulator(
            start,
            move,
            low=np.zeros(10),
            high=np.ones(10),
            gamma=0.97,
            reward_range=(0.0, 1.0),
            terminates=True,
            true_value_rollouts=256,
        )

    def summary(skills: Tensor) -> Tensor:
        mean = skills.mean(1, keepdim=True)
        return torch.cat([torch.ones_like(mean), skills, skills * mean, mean**2, mean**3], 1)

    features = as_features(summary, torch.zeros(2, 10, dtype=torch.float64))
    others = task(0.35, 0.19), task(0.05, 0.7), task(mentor=0.5), task(0.1, sign=-1)
    return Family(task(), features, None, *others)


def outbreak() -> Family:
    """Deterministic SIRS with lockdowns: 2 coordinates, 100 wide radial features, 10 steps."""
    low, high = [0.1, 0.0], [0.8, 0.2]

    def task(contact: float = 0.6, lockdown: float = 0.4, surge: float = 0, on: int = 1) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            susceptible, ill = states.T
            closed = lockdown * (ill > 0.1)
            cases = contact * (1 - closed) * susceptible * ill
            waning = 0.01 * (1 - susceptible - ill)
            cost = 3 * ill + 0.3 * closed + surge * (ill > 0.14) if on else 1 - susceptible
            return continuing(
                [susceptible - cases + waning, 0.8 * ill + cases], 1 - cost.clip(0, 1)
            )

        return simulator(move, low, high, gamma=0.96, true_value_rollouts=1)

    features = RadialFeatures(RadialFeatures.grid(low, high, 10).points, [0.12, 0.035])
    others = task(0.63), task(1.1, 0.1), task(surge=0.4), task(0.25, on=0)
    return Family(task(), features, 10, *others)


def reservoir() -> Family:
    """A dam with rare floods: 1 coordinate (level), 96 overlapping tiles, 5 steps."""

    def task(rain: float = 0.04, floods: float = 0.015, dry: float = 0, head: float = 1) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            level = states[:, 0]
            inflow = rng.exponential(rain, len(level)) + 0.5 * (rng.random(len(level)) < floods)
            later = level + inflow - np.minimum(level, 0.025 + 0.05 * level)
            power = (0.5 + head * (np.sqrt(level) - 0.5)) * (level >= dry)
            return continuing([later.clip(max=1)], np.where(later > 1.1, -2.0, power))

        return simulator(
            move, [0], [1], gamma=0.88, reward_range=(-2.0, 1.0), true_value_rollouts=128
        )

    others = task(0.042, 0.018), task(0.015, 0.04), task(dry=0.2), task(0.03, head=-1)
    return Family(task(), TileCoding([0], [1], 8, 12), 5, *others)


def platoon() -> Family:
    """Three cars under cruise control: 6 coordinates, 28 callable quadratic features, 3 steps."""

    def task(gain: float = 0.3, brake: float = 0.25, goal: float = 0, fuel: bool = False) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            gaps, speeds = states[:, :3], states[:, 3:]  # both as deviations from the plan
            closing = -np.diff(speeds, axis=1, prepend=0)
            push = (gain * (gaps - goal) + 0.5 * closing).clip(-brake, 0.25)
            later = speeds + 0.5 * push + rng.uniform(-0.04, 0.04, speeds.shape)
            rewards = 0.5 - 0.5 * speeds.mean(1) if fuel else 1 - np.square(gaps).mean(1)
            moved = np.hstack([gaps + 0.3 * closing, later]).clip(-1, 1)
            return Step(moved, rewards, np.zeros(len(states), dtype=bool))

        return simulator(move, [-1] * 6, [1] * 6, gamma=0.85, true_value_rollouts=16)

    def quadratic(states: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(states, (1, 0), value=1.0)
        first, second = torch.triu_indices(7, 7)
        return padded[:, first] * padded[:, second]

    features = as_features(quadratic, torch.zeros(2, 6, dtype=torch.float64))
    others = task(0.34), task(0.4, goal=0.8), task(brake=0.1), task(fuel=True)
    return Family(task(), features, 3, *others)


FAMILIES: dict[str, Callable[[], Family]] = {
    build.__name__: build
    for build in (credit, football, heating, battery, tutoring, outbreak, reservoir, platoon)
}
