"""Pools of candidates such as a sweep leaves behind: good, underfit, overfit and broken."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor

from ...data.transitions import Transitions
from ...features.base import FeatureMap
from ...selection.candidates import Policy, logged_actions
from ...selection.learners import fitted_q_iteration, lspi
from ...selection.regression.base import standardiser
from ...selection.regression.mlp import Perceptron

QFunction = Callable[[Tensor], Tensor]

LARGEST_LSPI = 2000


def linear_pool(
    data: Transitions,
    bases: Mapping[str, FeatureMap],
    *,
    gamma: float,
    actions: int | None = None,
    policy: Policy | None = None,
) -> dict[str, QFunction]:
    """Five candidates by fitted Q-iteration for each basis, and one by LSPI unless it is large."""
    iterate = partial(
        fitted_q_iteration, gamma=gamma, iterations=50, actions=actions, policy=policy
    )
    solve = partial(lspi, gamma=gamma, actions=actions, policy=policy, iterations=4)
    third, tenth = data[: max(len(data) // 3, 1)], data[-max(len(data) // 10, 1) :]
    pool: dict[str, QFunction] = {}
    for name, basis in bases.items():
        pool[f"{name}, 5 iterations"] = iterate(data, basis, iterations=5)
        pool[f"{name}, 20 iterations"] = iterate(data, basis, iterations=20)
        pool[f"{name}, ridge 1"] = iterate(data, basis, ridge=1.0)
        pool[f"{name}, a third of the data"] = iterate(third, basis, ridge=0.1)
        pool[f"{name}, a tenth of the data"] = iterate(tenth, basis, ridge=0.001)
        if basis.size * (actions or int(logged_actions(data).max()) + 1) <= LARGEST_LSPI:
            pool[f"{name}, LSPI"] = solve(data, basis, ridge=0.1)
    return pool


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
