"""The families whose results are reported. They were written without running the method."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from scipy.stats import binom
from torch import Tensor

from pacrl_torch.domains.base import Domain, Step
from pacrl_torch.domains.finite import FiniteMDP
from pacrl_torch.features.base import as_features
from pacrl_torch.features.discrete import OneHot
from pacrl_torch.features.smooth import FourierFeatures, RadialFeatures
from pacrl_torch.features.tiles import TileCoding

from .family import Family, Simulator
from .tuning_varied import continuing, simulator


def gene_pool() -> Family:
    """Wright–Fisher drift in a herd: 1 coordinate, 51 tabular features, stationary windows of 6."""
    copies = np.arange(51)
    share = copies / 50

    def task(selection: float = 0.01, inbred: float = 0, diversity: bool = False) -> Domain:
        selected = share * (1 + selection) / (1 + selection * share)
        mixed = 0.96 * selected + 0.02  # animals are bought in from other herds
        moves = binom.pmf(copies, 50, mixed[:, None])
        milk = 1 - (1 - share) ** 2 - inbred * (share > 0.75)  # the allele is dominant
        rewards = 4 * share * (1 - share) if diversity else milk
        return FiniteMDP(moves, rewards, gamma=0.93, reward_noise=0.2)

    others = task(0.016), task(-0.06), task(inbred=0.3), task(0, diversity=True)
    return Family(task(), OneHot(51), 6, *others)


def glider() -> Family:
    """The chance of gliding home: 3 coordinates (distance, height, lift), 64 Fourier, episodes."""
    low, high = [0.0, 0.0, -3.0], [60.0, 2000.0, 3.0]  # km, m and m/s

    def task(sink: float = 1.0, wind: float = 0, lee: float = 0, retrieve: bool = False) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            distance, height, lift = states.T
            circling = (lift > 1.5) & (height < 1500)
            distance = distance - np.where(circling, 0, 3.6 - wind)
            climb = lift - sink - lee * (distance > 20)
            height = height + 120 * climb  # a step lasts two minutes
            lift = 0.5 * lift + rng.normal(0, 0.9, len(lift))
            landed = height <= 0
            home = (distance <= 0) & ~landed
            rewards = landed * distance.clip(min=0) / 60 if retrieve else home.astype(float)
            later = np.stack([distance, height, lift], 1).clip(low, high)
            return Step(later, rewards, landed | home)

        return simulator(
            move,
            low,
            high,
            gamma=1.0,
            reward_range=None,
            return_range=(0.0, 1.0),
            terminates=True,
            true_value_rollouts=256,
        )

    others = task(1.08), task(1.4, wind=1.2), task(lee=1.5), task(retrieve=True)
    return Family(task(), FourierFeatures(low, high, 3), None, *others)


def reactor() -> Family:
    """A deterministic exothermic stirred tank: 2 coordinates, 144 radial features, 10 steps."""
    low, high = [0.0, 0.0], [1.0, 6.0]  # conversion and dimensionless temperature

    def task(rate: float = 0.072, cooling: float = 0.3, spoil: float = 0, on: int = 1) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            conversion, heat = states.T
            sold = conversion * (1 - spoil * (heat > 4.5))
            rewards = sold if on else 1 - heat / 6
            for _ in range(2):
                speed = rate * np.exp(heat / (1 + heat / 20))
                reacted = (1 - conversion) * -np.expm1(-0.05 * speed)
                conversion = 0.95 * (conversion + reacted)
                heat = ((heat + 8 * reacted) * (1 - 0.05 * (1 + cooling))).clip(max=6)  # vented
            return continuing([conversion, heat], rewards)

        return simulator(move, low, high, gamma=0.95, true_value_rollouts=1)

    others = task(0.075), task(0.05, 0.9), task(spoil=0.3), task(0.06, on=0)
    return Family(task(), RadialFeatures.grid(low, high, 12), 10, *others)


def streaming() -> Family:
    """Adaptive video with rare outages: 2 coordinates (buffer, link), 16 coarse tiles, 3 steps."""
    low, high = [0.0, -1.0], [20.0, 2.0]  # seconds of video, and the log of Mbit/s
    ladder = np.array([0.3, 0.75, 1.2, 1.85, 2.85, 4.3])

    def task(link: float = 0.5, outages: float = 0.01, top: int = 5, bill: bool = False) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            buffer, speed = states.T
            affordable = np.exp(speed) * (0.4 + buffer / 16)
            bitrate = ladder[(np.searchsorted(ladder, affordable) - 1).clip(0, top)]
            speed = link + 0.9 * (speed - link) + rng.normal(0, 0.25, len(speed))
            speed = speed.clip(low[1], high[1])
            wait = 4 * bitrate / np.exp(speed) + 15 * (rng.random(len(speed)) < outages)
            quality = np.log(bitrate / ladder[0]) / np.log(ladder[-1] / ladder[0])
            stall = (wait - buffer).clip(0, 6)
            rewards = 1 - bitrate / ladder[-1] if bill else quality - stall / 2
            return continuing([(buffer - wait).clip(0, 16) + 4, speed], rewards)

        return simulator(
            move, low, high, gamma=0.8, reward_range=(-3.0, 1.0), true_value_rollouts=96
        )

    others = task(0.42, 0.012), task(-0.5, 0.06), task(top=3), task(bill=True)
    return Family(task(), TileCoding(low, high, 1, 4), 3, *others)


def pension() -> Family:
    """Drawdown with rare crashes: 2 coordinates (savings, age), 288 tiles, whole lives."""
    low, high = [0.0, 65.0], [30.0, 100.0]  # savings count years of basic spending

    def task(
        growth: float = 0.04, crashes: float = 0.02, tested: float = 0, state: bool = False
    ) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            savings, age = states.T
            drawn = np.minimum(savings, (savings / (3 + 0.5 * (100 - age))).clip(0.6, 3))
            market = np.exp(rng.normal(growth, 0.1, len(age)))
            market *= np.where(rng.random(len(age)) < crashes, 0.55, 1)
            died = (rng.random(len(age)) < 0.012 * np.exp(0.1 * (age - 65))) | (age >= 99)
            comfort = np.sqrt(drawn / 3) * (1 - tested * (savings > 20))
            rewards = (1 - drawn / 1.2).clip(min=0) if state else comfort
            later = np.stack([(savings - drawn) * market, age + 1], 1).clip(low, high)
            return Step(later, rewards, died)

        return simulator(move, low, high, gamma=0.98, terminates=True, true_value_rollouts=256)

    others = task(0.034, 0.025), task(-0.02, 0.1), task(tested=0.35), task(state=True)
    return Family(task(), TileCoding(low, high, 8, 6), None, *others)


def wildfire() -> Family:
    """Fire along ten stands of forest: 10 coordinates, 30 callable features, whole episodes."""

    def task(spread: float = 0.35, crew: float = 0.3, town: float = 0, fuel: int = 0) -> Domain:
        worth = 1 + town * (np.arange(10) >= 8)

        def move(states: np.ndarray, rng: Generator) -> Step:
            green, burning = states == 0, states == 1  # 2 is burnt out
            beside = np.pad(burning, ((0, 0), (1, 1)))
            spared = (1 - 1.5 * spread * beside[:, :-2]) * (1 - 0.5 * spread * beside[:, 2:])
            spared *= 1 - 0.004 * burning.sum(1, keepdims=True)  # embers seldom carry far
            luck = rng.random(states.shape)
            caught, out = green & (luck > spared), burning & (luck < crew)
            later = states + caught + out
            loss = green.mean(1) / 4 if fuel else burning @ worth / 10
            return Step(later, -loss, ~(later == 1).any(1))

        def start(count: int, rng: Generator) -> np.ndarray:
            burning, burnt = rng.uniform(0, 0.4, (2, count, 1))
            luck = rng.random((count, 10))
            states = 1.0 * (luck < burning) + 2.0 * (luck > 1 - burnt)
            states[np.arange(count), rng.integers(10, size=count)] = 1
            return states

        return Simulator(
            start,
            move,
            low=np.zeros(10),
            high=np.full(10, 2.0),
            gamma=0.97,
            reward_range=(-worth.mean(), 0.0),
            terminates=True,
            true_value_rollouts=128,
        )

    def fronts(states: Tensor) -> Tensor:
        green, burning = (states == 0).double(), (states == 1).double()
        downwind = burning[:, :-1] * green[:, 1:]
        return torch.cat([torch.ones_like(green[:, :1]), green, burning, downwind], 1)

    features = as_features(fronts, torch.zeros(2, 10, dtype=torch.float64))
    others = task(0.38, 0.29), task(0.6, 0.18), task(town=1.5), task(0.1, fuel=1)
    return Family(task(), features, None, *others)


def opinions() -> Family:
    """Deterministic bounded confidence: 5 coordinates, 100 scattered radial features, 2 steps."""

    def task(reach: float = 0.25, pull: float = 0.02, veto: float = 0, split: int = 0) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            gaps = states[:, None] - states[:, :, None]
            trust = np.exp(-0.5 * (gaps / reach) ** 2)
            later = states + 0.3 * (trust * gaps).sum(2) / trust.sum(2)
            later += pull * (1 - later)  # a campaign for the motion
            votes = (1 / (1 + np.exp(-10 * (states - 0.55)))).mean(1)
            support = votes * (1 - veto * (states[:, 0] < 0.3))
            return continuing(list(later.T), np.ptp(states, axis=1) if split else support)

        return simulator(move, [0] * 5, [1] * 5, gamma=0.85, true_value_rollouts=1)

    centres = np.random.default_rng(0).random((100, 5))
    others = task(0.28, 0.024), task(0.1, 0.1), task(veto=0.8), task(0.12, 0, split=1)
    return Family(task(), RadialFeatures(centres, 0.4), 2, *others)


def taxi() -> Family:
    """A cab with rare airport fares: 3 coordinates (east, north, hour), 750 tiles, 8 steps."""
    low, high = [0.0, 0.0, 0.0], [1.0, 1.0, 24.0]

    def task(
        demand: float = 0.7, centre: float = 0.4, toll: float = 0, parcels: bool = False
    ) -> Domain:
        def move(states: np.ndarray, rng: Generator) -> Step:
            east, north, hour = states.T
            central = np.exp(-((east - centre) ** 2 + (north - 0.5) ** 2) / 0.15)
            awake = 0.6 - 0.4 * np.cos(2 * np.pi * (hour - 4) / 24)
            busy = (1 - central) * (1.2 - awake) if parcels else (0.15 + 0.85 * central) * awake
            luck = rng.random(len(hour))
            hired, airport = luck < demand * busy, luck < 0.03 * demand * busy
            ride = hired * rng.uniform(-0.25, 0.25, (2, len(hour)))
            to_east = np.where(airport, 0.95, east + ride[0] + 0.06 * (centre - east)).clip(0, 1)
            to_north = np.where(airport, 0.1, north + ride[1] + 0.06 * (0.5 - north)).clip(0, 1)
            driven = np.abs(to_east - east) + np.abs(to_north - north)
            fare = hired * (0.3 + 1.5 * driven) * (1 - toll * ((hour > 15) & (hour < 20)))
            hour = (hour + 0.25 + driven) % 24
            return continuing([to_east, to_north, hour], fare - 0.2 * driven)

        return simulator(
            move, low, high, gamma=0.9, reward_range=(-0.1, 2.8), true_value_rollouts=128
        )

    others = task(0.75, 0.42), task(0.35, 0.7), task(toll=0.5), task(parcels=True)
    return Family(task(), TileCoding(low, high, 6, 5), 8, *others)


FAMILIES: dict[str, Callable[[], Family]] = {
    build.__name__: build
    for build in (gene_pool, glider, reactor, streaming, pension, wildfire, opinions, taxi)
}
