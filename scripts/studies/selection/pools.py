"""Checkpoints of Q-networks, and broken candidates, such as a sweep leaves behind."""

from copy import deepcopy

import torch

from pacrl_torch.data.transitions import Transitions
from pacrl_torch.experiments.selection.pools import QFunction
from pacrl_torch.features.scaling import standardiser
from pacrl_torch.selection.candidates import logged_actions
from pacrl_torch.selection.regression.mlp import Perceptron


def neural_pool(
    data: Transitions, *, gamma: float, actions: int, seed: int
) -> dict[str, QFunction]:
    """Four checkpoints of each of six Q-networks, and six candidates made from the last one's."""
    pool: dict[str, QFunction] = {}
    for width in (4, 16, 48):
        for rows in (len(data) // 30, len(data)):
            checkpoints = _train_network(data[:rows], width, gamma, actions, seed)
            pool |= {f"width {width}, {rows} rows, step {t}": q for t, q in checkpoints.items()}
    *_, earlier, last = pool.values()
    return pool | spoiled(last, earlier)


def spoiled(good: QFunction, other: QFunction) -> dict[str, QFunction]:
    """Failures and copies. The diverged one extrapolates the step from `other` to `good`."""
    return {
        "zero": lambda states: torch.zeros_like(good(states)),
        "diverged": lambda states: good(states) + 1e4 * (good(states) - other(states)),
        "shifted by 1": lambda states: good(states) + 1,
        "scaled by 0.9": lambda states: 0.9 * good(states),
        "duplicate 1": good,
        "duplicate 2": other,
    }


def _train_network(
    data: Transitions, width: int, gamma: float, actions: int, seed: int
) -> dict[int, QFunction]:
    """Offline Q-learning with a target network."""
    generator = torch.Generator().manual_seed(seed)
    standardise = standardiser(data.observations)
    inputs = standardise(data.observations).float()
    following = standardise(data.next_observations).float()
    taken, discounts = logged_actions(data)[:, None], gamma * ~data.terminations
    rewards = data.rewards.float() * (1 - gamma)  # the network learns values of order 1
    network = Perceptron([inputs.shape[1], width, width, actions], generator)
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3, fused=True)

    def frozen(copy: Perceptron) -> QFunction:
        return lambda states: copy(standardise(states).float()) / (1 - gamma)

    checkpoints = {}
    for step in range(1, 1001):
        if step % 20 == 1:
            with torch.no_grad():
                targets = rewards + discounts * network(following).amax(1)
        rows = torch.randint(len(data), (128,), generator=generator)
        optimizer.zero_grad()
        (
            network(inputs[rows]).gather(1, taken[rows])[:, 0] - targets[rows]
        ).square().mean().backward()
        optimizer.step()
        if step % 250 == 0:
            checkpoints[step] = frozen(deepcopy(network).requires_grad_(False))
    return checkpoints
