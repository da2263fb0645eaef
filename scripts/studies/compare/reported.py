"""The tasks of the reported figures. The method is not tuned on them.

The first three were written without reading the method, and fixed before it first ran on them.
Its authors had seen ICU-Sepsis.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from pacrl_torch.domains.finite import FiniteMDP

from .showcases import sepsis
from .tasks import Simulator, Task, epsilon_greedy, finite_task, simulated_task, toy_text

MAX_TORQUE, MAX_SPEED, TICK = 2.0, 8.0, 0.05  # of Pendulum-v1


def frozen_lake() -> Task:
    """The slippery 4x4 lake, with no time limit. The only reward is at the goal."""
    process = toy_text("FrozenLake-v1")
    best = process.optimal_q_values()
    return finite_task(
        "FrozenLake",
        process,
        logger=epsilon_greedy(best, 0.4),
        near=epsilon_greedy(best, 0.3),
        far=epsilon_greedy(best, 0.0),
        sizes=(300, 3000),
        gamma=0.99,
        return_range=(0, 1),
    )


def swing(
    states: np.ndarray, actions: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Gymnasium's Pendulum-v1, on rows of an angle and its rate."""
    angle, spin = states.T
    torque = actions[:, 0].clip(-MAX_TORQUE, MAX_TORQUE)
    cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    spin = (spin + (15 * np.sin(angle) + 3 * torque) * TICK).clip(-MAX_SPEED, MAX_SPEED)
    return np.column_stack([angle + spin * TICK, spin]), -cost, np.zeros(len(states), dtype=bool)


def pendulum() -> Task:
    """A swing-up controller. The logger and the near target are weak, noisy copies of it.

    The far target is the controller itself, and so has no density.
    """

    def control(observations: Tensor) -> Tensor:
        cosine, sine, spin = observations.double().T
        lacking = 15 * (1 - cosine) - spin**2 / 2  # the energy needed to stand upright
        torque = torch.where(cosine > 0.85, -10 * sine - 2 * spin, 0.5 * lacking * spin)
        return torque.clamp(-MAX_TORQUE, MAX_TORQUE)[:, None]

    def noisy(strength: float, observations: Tensor) -> Normal:
        return Normal(strength * control(observations), 1.0)

    def observe(states: np.ndarray) -> np.ndarray:
        return np.column_stack([np.cos(states[:, 0]), np.sin(states[:, 0]), states[:, 1]])

    def start(count: int, generator: np.random.Generator) -> np.ndarray:
        return generator.uniform((-np.pi, -1), (np.pi, 1), (count, 2))

    return simulated_task(
        "Pendulum",
        Simulator(start, swing, observe),
        logger=partial(noisy, 0.5),
        near=partial(noisy, 0.56),
        far=control,
        sizes=(50, 250),
        length=100,
        rollouts=50_000,
        gamma=0.95,
        reward_range=(-16.3, 0),
    )


def worn_machine() -> Task:
    """Four hidden levels of wear, read by a noisy gauge of three, for twelve shifts.

    Running hard earns more and wears faster than running gently. A service earns nothing and
    undoes all wear. One reading says little about wear, so the readings are not Markov.
    """
    gauge = np.array([[0.7, 0.2, 0.1], [0.5, 0.35, 0.15], [0.25, 0.45, 0.3], [0.1, 0.3, 0.6]])
    earned = np.array([[1.0, 0.6, 0], [0.8, 0.5, 0], [0.4, 0.35, 0], [0.0, 0.1, 0]])
    same, worse, new = np.eye(4), np.eye(4)[[1, 2, 3, 3]], np.eye(4)[[0, 0, 0, 0]]
    wearing = np.stack([0.6 * same + 0.4 * worse, 0.9 * same + 0.1 * worse, new], axis=1)
    wear, reading = np.divmod(np.arange(gauge.size), gauge.shape[1])
    transitions = wearing[wear][:, :, wear] * gauge.ravel()
    rewards = earned[wear][:, :, None].repeat(gauge.size, axis=2)
    first = np.array([0.6, 0.3, 0.1, 0.0])[wear] * gauge.ravel()
    habit = np.array([[0.4, 0.5, 0.1], [0.4, 0.5, 0.1], [0.35, 0.45, 0.2]])
    rule = np.eye(3)  # hard at a low reading, gently at a middle one, a service at a high one
    return finite_task(
        "worn machine",
        FiniteMDP(transitions, rewards, gamma=0.99, first=first),
        logger=habit,
        near=0.8 * habit + 0.2 * rule,
        far=0.2 * habit + 0.8 * rule,
        sizes=(300, 3000),
        shown=reading,
        gamma=1.0,
        reward_range=(0, 1),
        finite_horizon=12,
    )


TASKS = [frozen_lake, pendulum, worn_machine, sepsis]
