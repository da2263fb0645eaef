"""Cases for a target policy's value: from logged probabilities, and from recurring states."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pacrl_torch.data.transitions import Transitions
from pacrl_torch.domains.finite import FiniteMDP

from . import worlds
from .trial import Case

Log = Callable[[Case, int], Transitions]


def rare_loss(rarity: float) -> FiniteMDP:
    """One step. Action 1 pays in state 0 alone, and is seldom logged in state 1."""
    return FiniteMDP(
        np.full((2, 2, 2), 0.5),
        [[1, 1], [1, 0]],
        gamma=1,
        policy=[[0.5, 0.5], [1 - rarity, rarity]],
        stop=[1, 1],
        first=[0.6, 0.4],
        return_range=(0, 1),
    )


def coin_toss() -> FiniteMDP:
    """One step, whose reward is a coin that favours action 1. Hoeffding's bound is tight here."""
    moves = np.broadcast_to([[0.6, 0.4], [0.5, 0.5]], (2, 2, 2))
    rewards = np.broadcast_to([0, 1], (2, 2, 2))
    return FiniteMDP(moves, rewards, gamma=1, stop=[1, 1], first=[1, 0], return_range=(0, 1))


def tolls() -> FiniteMDP:
    """Undiscounted rewards of both signs: a prize of 1 is followed by a toll of 1, or kept."""
    moves = np.zeros((3, 2, 3))
    moves[0, :, 1] = moves[1:, :, 2] = 1
    rewards, logger = [[1, 1], [0, -1], [0, 0]], [[0.5, 0.5], [0.7, 0.3], [0.5, 0.5]]
    options: dict[str, Any] = {"stop": [0, 0, 1], "first": [1, 0, 0], "return_range": (-1, 1)}
    return FiniteMDP(moves, rewards, gamma=1, policy=logger, **options)


def confounded() -> FiniteMDP:
    """One step. The logger sees which of two states it is in, and mostly acts to be paid."""
    logger = [[0.9, 0.1], [0.1, 0.9]]
    options: dict[str, Any] = {"stop": [1, 1], "first": [0.5, 0.5], "return_range": (0, 1)}
    return FiniteMDP(np.full((2, 2, 2), 0.5), np.eye(2), gamma=1, policy=logger, **options)


def chosen_only(case: Case, seed: int) -> Transitions:
    """Only the logged action's probability."""
    data = case.sample(seed)
    data.action_probabilities = data.logged_probabilities()
    return data


def no_probabilities(case: Case, seed: int) -> Transitions:
    """No probabilities."""
    data = case.sample(seed)
    data.action_probabilities = None
    return data


def unobserved(case: Case, seed: int) -> Transitions:
    """Every state looks like state 0."""
    data = case.sample(seed)
    data.observations = data.next_observations = torch.zeros_like(data.observations)
    return data


def repeated(case: Case, seed: int) -> Transitions:
    """Each one-step episode 50 times over, as one cluster."""
    data = case.sample(seed)[torch.arange(case.units).repeat_interleave(50)]
    data.cluster_ids, data.episode_ids = data.episode_ids, torch.arange(len(data))
    return data


def policy_value_cases() -> dict[str, Case]:
    """The target always takes action 1."""

    def case(setting: str, world: FiniteMDP, units: int, length: int | None = None) -> Case:
        options, target = {"claims": ("policy_value",)}, (1,) * world.size
        belief = np.zeros((world.size, 2))
        kind = "logged probabilities"
        return Case(kind, setting, "certify", world, units, length, belief, options, target=target)

    cases = {
        "rare": case("rare action", rare_loss(0.002), 400),
        "coin": case("one coin", coin_toss(), 1000),
        "cut": case("truncated", worlds.risky_actions(), 2000, 2),
        "tolls": case("rewards of both signs", tolls(), 500),
    }
    found = {f"weighted_{name}": each for name, each in cases.items()}
    for name, each in cases.items():
        found[f"finite_{name}"] = replace(each, kind="finite states", log=no_probabilities)
    return found | {
        "weighted_chosen": replace(cases["coin"], setting="one probability", log=chosen_only),
        "weighted_hidden": replace(case("hidden state", confounded(), 3000), log=unobserved),
        "weighted_clusters": replace(case("clusters", coin_toss(), 40), log=repeated),
    }
