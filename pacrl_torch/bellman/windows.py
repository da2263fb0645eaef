"""Multi-step targets: the discounted rewards of a stretch of steps, and what follows it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.episodes import Episodes
from ..data.ranges import ReturnRange


@dataclass(frozen=True)
class Windows:
    """Stretches of consecutive steps. The target is ``returns + discounts * V(end state)``.

    Attributes:
        first: the position of the first step; the start state is ``observations[first]``.
        last: the position of the last step; the end state is ``next_observations[last]``.
        returns: Σ_t γ^t r_t over the stretch.
        discounts: γ^steps, and exactly 0 after a termination.
        complete: whether the stretch has its full horizon or ends in a termination.
    """

    first: Tensor
    last: Tensor
    returns: Tensor
    discounts: Tensor
    complete: Tensor


def powers(gamma: float, steps: Tensor) -> Tensor:
    """γ^steps for steps of at least 1. The exponential is several times quicker than a power."""
    return (steps.double() * (math.log(gamma) if gamma else -math.inf)).exp_()


def returns_to_go(episodes: Episodes, gamma: float) -> Tensor:
    """(n,) the discounted sum of the logged rewards from each position to its episode's end."""
    total, remaining = episodes.data.rewards.clone(), episodes.remaining
    for level in range((int(episodes.lengths.max()) - 1).bit_length()):
        span = 2**level  # `total` covers this many steps, and doubles them
        total[:-span].add_(total[span:] * (remaining[:-span] > span), alpha=gamma**span)
    return total


def windows(
    episodes: Episodes, *, gamma: float, horizon: int | None, every_step: bool = False
) -> Windows:
    """Cut a window of at most ``horizon`` steps (None: to the end) from the start of each episode.

    With ``every_step``, one starts at every position. Positions refer to ``episodes.data``.
    """
    first, end = episodes.starts, episodes.ends
    if every_step:
        first, end = torch.arange(len(episodes.data), device=end.device), end[episodes.owner]
    last = end if horizon is None else torch.minimum(end, first + (horizon - 1))
    steps = last - first + 1
    decay = powers(gamma, steps)
    if horizon == 1:
        returns = episodes.data.rewards[first]
    else:
        to_go = returns_to_go(episodes, gamma)
        beyond = torch.where(last < end, to_go[torch.minimum(last + 1, end)], 0)
        returns = to_go[first] - decay * beyond
    terminated = episodes.data.terminations[last]
    complete = terminated if horizon is None else terminated | (steps == horizon)
    return Windows(first, last, returns, torch.where(terminated, 0, decay), complete)


def check_returns(episodes: Episodes, limits: ReturnRange, gamma: float) -> None:
    """Refuse data that contradicts the declared ranges."""
    rewards, ended = episodes.data.rewards, episodes.data.terminations
    limits.check(rewards, episodes.rows)
    # If no single step can take a return out of the range, none needs to be summed.
    scaled = torch.where(ended, rewards, rewards / max(1 - gamma, 1e-300)).aminmax()
    low, high = limits.low - limits.slack, limits.high + limits.slack
    if low <= scaled.min and scaled.max <= high:
        return
    to_go = returns_to_go(episodes, gamma)
    tail = powers(gamma, episodes.remaining) * ~episodes.terminated[episodes.owner]
    lowest, highest = to_go + tail * limits.low, to_go + tail * limits.high
    if (outside := (lowest > high) | (highest < low)).any():
        at = int(outside.nonzero()[0])
        above = bool(lowest[at] > limits.high)
        seen = f"at least {float(lowest[at]):g}" if above else f"at most {float(highest[at]):g}"
        raise ValueError(
            f"The return from row {int(episodes.rows[at])} is {seen}, outside return_range="
            f"({limits.low:g}, {limits.high:g}). Declare a range that holds the return-to-go "
            f"from every state.{episodes.join_advice()}"
        )
