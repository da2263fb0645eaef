"""Certified values and gains from logged probabilities, for any states.

docs/theory.md has the proofs. Returns are shares of their range, and an upper bound is a
lower bound on the share that is missing.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..bounds.wealth import GRID, histogram, lower_mean
from ..certificates.sample import Sample
from ..data.episodes import Episodes
from ..data.splits import BLOCKS, blocks
from ..models.policy import Target, TargetPolicy
from .equations import host, total
from .model import Model
from .ratios import Ratios, previous, ratios_of, running_sum


def weighted_bounds(
    parts: Sequence[Sample],
    policies: Sequence[Target | None],
    model: Model | None,
    *,
    trusted: bool,
    delta: float,
    seed: int,
) -> tuple[float, float]:
    """Bounds on the first policy's value, or on its gain over the second, as shares of the range.

    ``parts`` are a pilot and the rest, which holds the later blocks. ``model`` is of the first
    policy and has seen only the pilot; it needs the logger's probability of every action. Its
    scores need logs that lost no step: unless ``trusted``, the bounds hold the plain ones too.
    """
    units, least = sum(part.census.units for part in parts), 1.0 - len(policies)
    budget = min(max(math.sqrt(units) / 8, 1.0), 500.0)
    counts = np.zeros((2, 1 + (model is not None), BLOCKS, len(GRID)))
    for later, part in enumerate(parts):
        for episodes in part.batches():
            numbers = host(blocks(episodes.units[episodes.leads], seed))
            sides = _scores(part, episodes, policies, model if later else None, budget)
            for side, kinds in enumerate(sides):
                for kind, scores in enumerate(kinds):
                    means = episodes.mean_by_unit(_like(scores, part), lost=least)
                    counts[side, kind] += histogram(host(means), numbers, BLOCKS)
    counts = total(parts[0], counts)
    lost = host(blocks(torch.cat([part.lost for part in parts]), seed))
    counts += histogram(np.full(len(lost), least), lost, BLOCKS)
    floors = [least, least - budget][: counts.shape[1]]
    # The data decides ``trusted``, so the plain bound in place of the other would cost δ twice.
    choices = {len(floors)} if trusted else {1, len(floors)}
    low, missing = (
        min(lower_mean(side[:count], floors[:count], delta / 2, least) for count in choices)
        for side in counts
    )
    return low, 1 + least - missing


def _like(values: np.ndarray, sample: Sample) -> torch.Tensor:
    return torch.from_numpy(values).to(sample.device)


def _scores(
    sample: Sample,
    episodes: Episodes,
    policies: Sequence[Target | None],
    model: Model | None,
    budget: float,
) -> list[list[np.ndarray]]:
    """For each side, each episode's plain score and, given a model, its controlled one."""
    ratios, starts = [ratios_of(episodes, policy) for policy in policies], host(episodes.starts)
    gains, secured, earned = assured(sample, episodes)
    limits, policy, found = sample.declared.bounded, policies[0], []
    if model is not None:
        assert isinstance(policy, TargetPolicy)
        decay = sample.declared.gamma ** host(episodes.steps)
        ahead = decay[:, None] * model.action_values(episodes, policy.actions)
        forecast = np.nan_to_num((earned[:, None] + ahead - limits.low) / limits.width).clip(0, 1)
    for side in (0, 1):
        steps = [ratios[0].weights * gains[side]]
        if model is not None and isinstance(policy, TargetPolicy):
            to_come = ((1 - forecast if side else forecast) - secured[side][:, None]).clip(min=0)
            steps.append(controlled(episodes, policy, ratios[0], steps[0], to_come, budget))
        # The baseline's score for the other side bounds it from the side that a gain needs.
        rival = sum(np.add.reduceat(r.weights * gains[1 - side], starts) - 1 for r in ratios[1:])
        found.append([np.add.reduceat(each, starts) + rival for each in steps])
    return found


def assured(sample: Sample, episodes: Episodes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What each step adds to the share of the range that its episode is sure to reach, or miss.

    Returns:
        (2, n) those gains, which are never negative; (2, n) their sums before each step; and
        (n,) the discounted rewards before each step.
    """
    declared, data, steps = sample.declared, episodes.data, host(episodes.steps)
    limits, paid = declared.bounded, declared.gamma**steps * host(data.rewards)
    earned, decay = running_sum(paid, episodes), declared.gamma ** (steps + 1)
    low, high = (
        earned + decay * host(~data.terminations * torch.as_tensor(end, dtype=torch.float64))
        for end in declared.tail(episodes.steps + 1)
    )
    sure = (np.stack([low - limits.low, limits.high - high]) / limits.width).clip(0, 1)
    for level in range(int(steps.max()).bit_length()):  # the running maximum, by doubling
        span = 2**level
        sure[:, span:] = np.maximum(sure[:, span:], sure[:, :-span] * (steps[span:] >= span))
    before = np.stack([previous(each, episodes, 0) for each in sure])
    return sure - before, before, earned - paid


def controlled(
    episodes: Episodes,
    policy: TargetPolicy,
    ratios: Ratios,
    steps: np.ndarray,
    to_come: np.ndarray,
    budget: float,
) -> np.ndarray:
    """(n,) ``steps`` plus terms of mean 0 that cancel their noise, and never cost over ``budget``.

    ``to_come`` is (n, actions), a forecast of the gains from each step on. The terms stop before
    the first step at which some action would take the episode's sum below -``budget``.
    """
    data = episodes.data
    assert data.action_probabilities is not None and data.actions is not None
    logger = host(data.action_probabilities)
    wanted = ratios.before[:, None] * host(policy(data.observations)) * to_come
    stakes = np.minimum(wanted / logger.clip(min=1e-100), budget / 2) * (logger > 0)
    mean = (logger * stakes).sum(1)
    terms = mean - stakes[np.arange(len(mean)), host(data.actions).astype(int).flatten()]
    # Counting less than a huge step keeps the running sums accurate, and only stops sooner.
    so_far = previous(running_sum(steps.clip(max=budget) + terms, episodes), episodes, 0)
    stopped = running_sum(so_far + mean - stakes.max(1) < 1e-6 - budget, episodes) > 0
    return steps + terms * ~stopped
