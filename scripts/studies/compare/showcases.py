"""Two single measurements: a small gain on ICU-Sepsis, and the time for a million rows."""

import time
from collections.abc import Iterator

import numpy as np

import pacrl_torch as pacrl
from pacrl_torch.domains.icu_sepsis import ICUSepsis
from pacrl_torch.domains.worlds import random_mdp

from .tables import verdict
from .tasks import Task, epsilon_greedy, finite_task


def sepsis(*, familiar: bool = False) -> Task:
    """The clinicians' logs. The near target is half theirs and half optimal; the far, optimal.

    Several actions are optimal in a third of the states. In 32 of those, `ICUSepsis`'s optimal
    policy picks one that the clinicians never take, so that no log of theirs can show its worth.
    The ``familiar`` policy, whose value is the same, picks the one that they take most.
    """
    process, optimal = ICUSepsis(policy="clinicians"), ICUSepsis(policy="optimal").policy
    if familiar:
        q_values = process.optimal_q_values()
        best = q_values > q_values.max(1, keepdims=True) - 1e-9
        optimal = epsilon_greedy(np.where(best, process.policy, -1), 0.0)
    return finite_task(
        "ICU-Sepsis" + ", ties broken toward the clinicians" * familiar,
        process,
        logger=process.policy,
        near=(process.policy + optimal) / 2,
        far=optimal,
        sizes=(1000, 10_000),
        gamma=1.0,
        return_range=(0, 1),
    )


def gain(task: Task, runs: int) -> Iterator[str]:
    """How often `compare` finds the near target's gain in the larger sample."""
    truth = task.truth("near")[0] - task.truth("logger")[0]
    targets = {"near": task.targets["near"]}
    verdicts = [
        pacrl.compare(task.logs(task.sizes[1], seed), targets, **task.declarations)["near"]
        for seed in range(runs)
    ]
    low, high = np.transpose([each.interval for each in verdicts])
    covers, decides = (low <= truth) & (truth <= high), (low > 0) | (high < 0)
    yield f"## A gain of {truth:.3f} in {task.sizes[1]:,} episodes of {task.name}"
    yield verdict(
        f"The mean estimate is {np.mean([each.gain for each in verdicts]):.4f}, and the "
        f"approximate interval's width {np.mean(high - low):.4f}. Of {runs} runs, it covers in "
        f"{covers.sum()}, excludes 0 in {decides.sum()} and does both in "
        f"{(covers & decides).sum()}. Both in at least 90%",
        (covers & decides).mean() >= 0.9,
    )


def million_rows(rows: int = 1_000_000) -> Iterator[str]:
    """One `compare` on 1,000 states and 4 actions, with one feature a state."""
    process = random_mdp(1000, actions=4, first="uniform")
    preferences = process.mean_rewards
    logger, near, far = (epsilon_greedy(preferences, epsilon) for epsilon in (0.8, 0.6, 0.1))
    task = finite_task(
        "random",
        process,
        logger=logger,
        near=near,
        far=far,
        sizes=(0, 0),
        length=50,
        gamma=0.9,
        reward_range=(0, 1),
    )
    data, start = task.logs(rows // 50, 0), time.process_time()
    found = pacrl.compare(data, {"near": task.targets["near"]}, **task.declarations)["near"]
    seconds = time.process_time() - start
    yield f"## {len(data):,} rows"
    yield verdict(
        f"In one run on 1,000 states, compare takes {seconds:.1f} CPU seconds, and gives "
        f"{found.gain:.3f} for a gain of {task.truth('near')[0] - task.truth('logger')[0]:.3f}. "
        "Under 10",
        seconds < 10,
    )
