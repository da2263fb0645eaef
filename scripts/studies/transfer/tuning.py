"""The families on which the fit was tuned. No reported figure comes from them."""

from collections.abc import Callable

import numpy as np
import torch

import pacrl_torch as pacrl
from pacrl_torch.domains import worlds
from pacrl_torch.domains.base import Domain, Step
from pacrl_torch.features.base import FeatureMap

from .family import Family, Simulator


def repaid(domain: Domain, *, share: float) -> Domain:
    """The same dynamics, with a random smooth reward at this share of the first states' span."""
    sample = domain.sample(2000, 5, seed=1)
    states, rewards = sample.observations.double().numpy(), sample.rewards.numpy()
    random = np.random.default_rng(7)
    waves = random.normal(size=(states.shape[1], 4)) / (states.std(0)[:, None] + 1e-9)
    waves, phases = 2 * waves / states.shape[1] ** 0.5, random.uniform(0, 6.3, 4)
    edge = np.quantile(states[:, 0], 1 - share) if share < 1 else -np.inf

    def move(states: np.ndarray, generator: np.random.Generator) -> Step:
        step = domain.step(states, domain.act(states, generator), generator)
        other = rewards.mean() + 0.5 * rewards.std() * np.sin(states @ waves + phases).sum(1)
        return step._replace(rewards=np.where(states[:, 0] > edge, other, step.rewards))

    return Simulator(domain.start, move, gamma=domain.gamma, terminates=domain.terminates)


def _family(tasks: list[Domain], length: int | None, features: FeatureMap | None = None) -> Family:
    """From the task, its near neighbour and its far one."""
    domain, near, far = tasks
    others = (repaid(domain, share=share) for share in (0.35, 1.0))
    return Family(domain, features or domain.features(), length, near, far, *others)


def car() -> Family:
    """Deterministic, with tiles."""
    near = pacrl.MountainCar(task="original")
    far = pacrl.MountainCar(task="original", gamma=0.8)
    return _family([pacrl.MountainCar(), near, far], 5)


def slice_() -> Family:
    """Five noisy coordinates, with overlapping bumps."""
    return _family([pacrl.EpilepsySurrogate(rate=rate) for rate in (2, 1, 0)], 5)


def ring() -> Family:
    """A small table."""
    return _family([worlds.ring(20, forward=forward) for forward in (0.7, 0.62, 0.3)], 5)


def grid() -> Family:
    """A noisy square with goals."""
    odds = ([0.25] * 4, [0.3, 0.28, 0.2, 0.22], [0.55, 0.25, 0.1, 0.1])
    return _family([worlds.grid(15, goals=4, policy=np.tile(each, (225, 1))) for each in odds], 5)


def scrambled() -> Family:
    """A table whose states' numbers mean nothing."""
    policies = (np.tile([share, 1 - share], (50, 1)) for share in (0.5, 0.62, 0.95))
    return _family([worlds.random_mdp(50, policy=policy) for policy in policies], 2)


def hazard() -> Family:
    """Rare large losses."""
    tasks: list[Domain] = [worlds.hazard_ring(hazard=risk) for risk in (0.03, 0.036, 0.1)]
    return _family(tasks, 10, pacrl.TileCoding([0], [39], tilings=4, tiles=10))


def corridor() -> Family:
    """Whole noisy episodes."""
    policies = (np.tile([share, 1 - share], (16, 1)) for share in (0.5, 0.45, 0.2))
    tasks: list[Domain] = [
        worlds.chain(16, episodic=True, policy=policy, first="uniform") for policy in policies
    ]
    return _family(tasks, None, pacrl.RadialFeatures.grid([0], [15], 8))


def pendulum() -> Family:
    """Deterministic swings from first states that are not stationary, with a Fourier basis."""
    low, high = np.array([-np.pi, -5.0]), np.array([np.pi, 5.0])

    def task(gravity: float, friction: float) -> Domain:
        def move(states: np.ndarray, generator: np.random.Generator) -> Step:
            angle, speed = states.T
            speed = (speed - 0.15 * (gravity * np.sin(angle) + friction * speed)).clip(-5, 5)
            angle = (angle + 0.15 * speed + np.pi) % (2 * np.pi) - np.pi
            ended = np.zeros(len(states), dtype=bool)
            return Step(np.stack([angle, speed], 1), np.cos(angle) / 2 - 0.5, ended)

        return Simulator(
            lambda count, generator: generator.uniform(0.8 * low, 0.8 * high, (count, 2)),
            move,
            low=low,
            gamma=0.9,
            reward_range=(-1, 0),
            true_value_rollouts=1,
        )

    return _family(
        [task(4, 0.3), task(4.6, 0.4), task(8, 1.2)], 8, pacrl.FourierFeatures(low, high, 6)
    )


def regulator() -> Family:
    """Ten noisy linear coordinates, with a callable's random features."""
    random = np.random.default_rng(3)
    turn, other = (np.linalg.qr(random.normal(size=(10, 10)))[0] for _ in range(2))
    waves = torch.tensor(random.normal(size=(10, 50)) * 0.25)

    def task(change: float) -> Domain:
        matrix = 0.6 * np.eye(10) + 0.3 * ((1 - change) * turn + change * other)

        def move(states: np.ndarray, generator: np.random.Generator) -> Step:
            after = states @ matrix + 0.4 * generator.normal(size=states.shape)
            rewards = np.tanh(states[:, 0] + states[:, 1] * states[:, 2] / 2)
            return Step(after, rewards, np.zeros(len(states), dtype=bool))

        return Simulator(
            lambda count, generator: 0.7 * generator.normal(size=(count, 10)),
            move,
            low=np.full(10, -4.0),
            gamma=0.85,
            reward_range=(-1, 1),
        )

    def features(states: torch.Tensor) -> torch.Tensor:
        return torch.cat([states, (states @ waves + torch.arange(50)).cos()], 1)

    return _family([task(0), task(0.15), task(0.9)], 5, pacrl.as_features(features, waves.T))


def crossing() -> Family:
    """Whole episodes from one side of a windy field, with coarse tiles."""
    low, high = np.zeros(2), np.ones(2)

    def task(wind: float, speed: float) -> Domain:
        def move(states: np.ndarray, generator: np.random.Generator) -> Step:
            drift = np.stack([speed * (0.5 + states[:, 1]), wind * np.sin(6 * states[:, 0])], 1)
            after = (states + drift + 0.02 * generator.normal(size=states.shape)).clip(0, 1)
            puddle = np.exp(-((after - [0.6, 0.45]) ** 2).sum(1) / 0.04)
            return Step(after, -0.2 - 0.8 * puddle, after[:, 0] >= 1)

        return Simulator(
            lambda count, generator: generator.uniform(low, [0.3, 1], (count, 2)),
            move,
            low=low,
            gamma=0.97,
            reward_range=(-1, 0),
            terminates=True,
        )

    tasks = [task(0.03, 0.06), task(0.02, 0.066), task(-0.04, 0.1)]
    return _family(tasks, None, pacrl.TileCoding(low, high, tilings=2, tiles=5))


FAMILIES: dict[str, Callable[[], Family]] = {
    build.__name__.rstrip("_"): build
    for build in (
        car,
        slice_,
        ring,
        grid,
        scrambled,
        hazard,
        corridor,
        pendulum,
        regulator,
        crossing,
    )
}
