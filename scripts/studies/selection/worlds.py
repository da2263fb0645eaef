"""Simulators that only the selection studies need."""

import math

import numpy as np

from pacrl_torch.domains.base import Domain, Step
from pacrl_torch.domains.mountain_car import HIGH, LOW, MountainCar
from pacrl_torch.features.base import FeatureMap
from pacrl_torch.features.tiles import TileCoding


class GustyCar(MountainCar):
    """Mountain Car from uniform starts, with Gaussian gusts of size `wind` on the velocity."""

    def __init__(self, *, wind: float, gamma: float = 0.9) -> None:
        super().__init__(task="original", gamma=gamma)
        self.wind, self.stationary = wind, False
        self.true_value_rollouts = 16 if wind else 1

    def start(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return self.uniform_states(count, generator)

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Step:
        gusts = generator.standard_normal((len(states), 1)) * [0, self.wind]
        return super().step((states + gusts).clip(LOW, HIGH), actions, generator)


class CartPole(Domain):
    """Gymnasium's CartPole-v1, in batches from any state. The policy leans into the fall."""

    low, high = np.array([-2.4, -3.0, -0.21, -3.5]), np.array([2.4, 3.0, 0.21, 3.5])
    action_count = 2
    reward_range = (0.0, 1.0)
    true_value_rollouts = 1

    def __init__(self, *, gamma: float = 0.95) -> None:
        self.gamma = gamma

    def start(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return generator.uniform(-1, 1, (count, 4)) * [1.0, 0.5, 0.1, 0.5]

    def act(self, states: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return (states[:, 2] + 0.3 * states[:, 3] > 0).astype(np.int64)

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Step:
        _, speed, angle, spin = states.T
        mass, pole_mass, half_length = 1.1, 0.1, 0.5
        sine, cosine = np.sin(angle), np.cos(angle)
        push = (20.0 * actions - 10 + pole_mass * half_length * spin**2 * sine) / mass
        turn = (9.8 * sine - cosine * push) / (half_length * (4 / 3 - pole_mass * cosine**2 / mass))
        thrust = push - pole_mass * half_length * turn * cosine / mass
        following = states + 0.02 * np.column_stack([speed, thrust, spin, turn])
        fallen = (np.abs(following[:, 0]) > 2.4) | (np.abs(following[:, 2]) > math.radians(12))
        return Step(following, np.ones(len(states)), fallen)

    def features(self) -> FeatureMap:
        return TileCoding(self.low, self.high, tilings=4, tiles=4)
