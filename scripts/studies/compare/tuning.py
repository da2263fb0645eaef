"""The tasks on which the method may be tuned. No reported figure comes from them."""

from functools import partial

import numpy as np
import torch
from gymnasium.envs.registration import find_highest_version
from torch import Tensor

from pacrl_torch.domains.worlds import random_mdp

from .tasks import Simulator, Task, epsilon_greedy, finite_task, simulated_task, toy_text

ARMS = np.random.default_rng(0).normal(size=(5, 8))  # a context's five numbers, by eight actions


def taxi() -> Task:
    """Deterministic moves among 500 states, where a wrong action costs ten steps."""
    process = toy_text(f"Taxi-v{find_highest_version(None, 'Taxi')}")
    best = process.optimal_q_values()
    return finite_task(
        "Taxi",
        process,
        logger=epsilon_greedy(best, 0.3),
        near=epsilon_greedy(best, 0.2),
        far=epsilon_greedy(best, 0.0),
        sizes=(300, 3000),
        gamma=0.99,
        reward_range=(-10, 20),
    )


def random_episodes() -> Task:
    """Twenty states and a horizon of ten undiscounted steps."""
    process = random_mdp(20, actions=3, seed=1, first="uniform")
    best = process.optimal_q_values()
    return finite_task(
        "random, horizon 10",
        process,
        logger=epsilon_greedy(best, 0.9),
        near=epsilon_greedy(best, 0.7),
        far=epsilon_greedy(best, 0.1),
        sizes=(300, 5000),
        gamma=1.0,
        reward_range=(0, 1),
        finite_horizon=10,
    )


def random_discounted() -> Task:
    """Twelve states and no end."""
    process = random_mdp(12, actions=2, seed=2, first="uniform")
    best = process.optimal_q_values()
    return finite_task(
        "random, γ = 0.95",
        process,
        logger=epsilon_greedy(-best, 0.8),
        near=epsilon_greedy(best, 1.0),
        far=epsilon_greedy(best, 0.1),
        sizes=(50, 500),
        length=120,
        gamma=0.95,
        reward_range=(0, 1),
    )


def bandit() -> Task:
    """Clicks whose probability is not linear in the context. Policies know its linear part."""

    def pull(
        contexts: np.ndarray, actions: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        score = (contexts * ARMS.T[actions]).sum(1) / 2 + np.sin(2 * contexts[:, 0] + actions) - 1
        clicks = generator.random(len(actions)) < 1 / (1 + np.exp(-score))
        return contexts, clicks * 1.0, np.ones(len(actions), dtype=bool)

    def softmax(sharpness: float, contexts: Tensor) -> Tensor:
        return (sharpness * contexts.double() @ torch.from_numpy(ARMS)).softmax(1)

    return simulated_task(
        "bandit",
        Simulator(lambda count, generator: generator.normal(size=(count, 5)), pull),
        logger=lambda contexts: 0.8 * softmax(-0.3, contexts) + 0.2 / 8,
        near=partial(softmax, 0.0),
        far=partial(softmax, 3.0),
        sizes=(1000, 10_000),
        rollouts=1_000_000,
        gamma=1.0,
        return_range=(0, 1),
    )


def cart_pole() -> Task:
    """Gymnasium's equations, and policies that mostly push toward where the pole is going."""

    def push(
        states: np.ndarray, actions: np.ndarray, generator: np.random.Generator
    ) -> tuple[np.ndarray, ...]:
        _, speed, angle, spin = states.T
        shove = (20.0 * actions - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
        turn = (9.8 * np.sin(angle) - np.cos(angle) * shove) / (2 / 3 - np.cos(angle) ** 2 / 22)
        rates = np.column_stack([speed, shove - turn * np.cos(angle) / 22, spin, turn])
        after = states + 0.02 * rates
        fallen = (np.abs(after[:, 0]) > 2.4) | (np.abs(after[:, 2]) > np.radians(12))
        return after, np.ones(len(states)), fallen

    def balance(epsilon: float, states: Tensor) -> Tensor:
        right = (states[:, 2] + 0.5 * states[:, 3] > 0).double() * (1 - epsilon) + epsilon / 2
        return torch.stack([1 - right, right], 1)

    return simulated_task(
        "CartPole",
        Simulator(lambda count, generator: generator.uniform(-0.05, 0.05, (count, 4)), push),
        logger=partial(balance, 0.8),
        near=partial(balance, 0.7),
        far=partial(balance, 0.4),
        sizes=(200, 1500),
        rollouts=30_000,
        gamma=0.98,
        reward_range=(0, 1),
    )


TASKS = [taxi, cart_pole, bandit, random_episodes, random_discounted]
