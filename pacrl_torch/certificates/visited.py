"""Bounds on the error and on the Bellman residual over visited states."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..bellman.windows import windows
from ..bounds.betting import ROUNDING, place_bet, powers, stake_prior
from ..data.episodes import Episodes
from ..data.ranges import ReturnRange
from ..features.discrete import as_indices
from ..models.value import state_values
from .certificate import Certificate
from .declarations import Declarations
from .held_out import Outcome
from .sample import Sample

PER_STEP = ("visited_error", "bellman_residual")
MOST_CUT = 0.1  # the share of the episodes that may outlast the cap


def with_visited(
    stated: Certificate,
    outcomes: Sequence[Outcome],
    others: Sequence[Sample],
    shares: Sequence[float],
) -> Certificate:
    """Add the claims about visited states, and the value error that a concentrability gives."""
    held = outcomes[0].held_out
    declared, long_runs = held.declared, held.sample.drift > 0
    cap, share = visited_cap([*(outcome.held_out.sample for outcome in outcomes), *others])
    if not long_runs:
        steps = min(cap, declared.finite_horizon or cap)
        stated = replace(stated, visited_steps=steps, visited_share=share)
    if "visited_error" in declared.deltas:
        visited = visited_bound(outcomes, "visited_error", shares, cap)
        if long_runs and stated.value_error is not None:  # they visit the very same distribution
            visited = min(visited, stated.value_error)
        stated = replace(stated, visited_error=visited)
    if "bellman_residual" not in declared.deltas:
        return stated
    residual = visited_bound(outcomes, "bellman_residual", shares, cap)
    stated = replace(stated, bellman_residual=residual)
    if declared.concentrability is not None:
        error = residual * declared.concentrability / (1 - declared.gamma) ** 2
        error = min(error, held.limits.width**2)
        terms = {"residual": residual, "concentrability": error - residual}
        return replace(stated, value_error=error, terms=terms)
    if declared.off_policy:
        reason = "the value error under a target policy needs concentrability=, which you declare"
        return replace(stated, reason=reason)
    return stated


def visited_cap(folds: Sequence[Sample]) -> tuple[int, float | None]:
    """N̄, a power of two: how many of each episode's first steps count as visited.

    An episode of N̄ steps may be absent from the sample, so the bound grows with N̄. A few long
    episodes are cut if their later steps would cost the bound more than guessing at them would.
    The second number is then the share of the rows that still count.
    """
    declared, counts = folds[0].declared, [fold.census for fold in folds]
    longest = max(each.longest for each in counts)
    if folds[0].windows is not None:  # of one length, fixed beforehand
        return longest, None
    whole = 1 << (longest + folds[0].dropped - 1).bit_length()
    steps, _, episodes = map(np.concatenate, zip(*(each.lengths for each in counts), strict=True))
    caps = 2 ** np.arange(whole.bit_length())[:, None]
    counted, longer = np.minimum(steps, caps) @ episodes, (steps > caps) @ episodes
    filled = counted / caps[:, 0] * sum(each.units for each in counts) / episodes.sum()
    costs = 4 * -math.log(declared.delta) / filled + (1 - counted / counted[-1]) / 4
    best = int(np.where(longer > MOST_CUT * episodes.sum(), math.inf, costs).argmin())
    # A concentrability is declared for the visited steps, so none that were seen are left out.
    if 2**best >= longest or declared.concentrability is not None:
        return whole, None
    return 2**best, float(counted[best] / counted[-1])


def visited_bound(
    outcomes: Sequence[Outcome], claim: str, shares: Sequence[float], cap: int
) -> float:
    """The bound on one of `PER_STEP`, for the average of the folds' functions."""
    held = outcomes[0].held_out
    largest = _largest_loss(held.declared, claim)
    # The cap is read off the data, so each power of two has its own part of δ.
    price = 1 if held.sample.windows else cap.bit_length() * (cap.bit_length() + 1)
    nats, cost, staked = math.log(price / held.delta(claim)), 0.0, []
    for outcome in outcomes:
        held = outcome.held_out
        if outcome.anchor is not outcome.function or held.pilot is None or not held.units:
            return largest
        sums, guide = (_step_sums(part, claim, outcome, cap) for part in (held.sample, held.pilot))
        bet = place_bet(sums[:4], stake_prior(guide[:4], held.units, nats), nats)
        cost += float(bet.cost)
        staked.append(bet.stake * float(sums[4]))
    rates = (math.expm1(min(max(cost, 0) / each, 700)) for each in staked)
    bound = max(share * rate for share, rate in zip(shares, rates, strict=True))
    return largest * min(bound * (1 + ROUNDING) + held.sample.drift, 1.0)


def step_losses(episodes: Episodes, claim: str, outcome: Outcome) -> Tensor:
    """(n,) each step's loss, as a share of its largest."""
    declared, function, policy = outcome.held_out.declared, outcome.function, outcome.policy
    data, largest = episodes.data, _largest_loss(declared, claim) or 1.0
    values = function(data.observations)
    if claim == "visited_error":
        cut = windows(episodes, gamma=declared.gamma, horizon=None, every_step=True)
        steps = episodes.lengths[episodes.owner]
        possible = declared.possible_returns(cut.returns, cut.discounts, steps)
        return (values - possible.T).square().amax(0) / largest
    if policy is not None:
        assert data.actions is not None
        values = values.gather(1, as_indices(data.actions, policy.actions, "action")[:, None])[:, 0]
    ahead = state_values(function, policy, data.next_observations)
    errors = data.rewards + declared.gamma * torch.where(data.terminations, 0, ahead) - values
    return (errors.square() / largest).clamp(max=1)


def _largest_loss(declared: Declarations, claim: str) -> float:
    """A one-step target stays within the range if that was derived from the rewards' range."""
    gamma, limits = declared.gamma, declared.bounded
    derived = gamma < 1 and ReturnRange.declare(gamma, limits.rewards, None) == limits
    return (limits.width * (1 if derived or claim == "visited_error" else 1 + gamma)) ** 2


def _step_sums(sample: Sample, claim: str, outcome: Outcome, cap: int) -> Tensor:
    """The sums of `powers` of each unit's loss over its steps, and then of their number."""
    step = 1 / cap  # a lost episode had one step
    sums = torch.zeros(5, dtype=torch.float64, device=sample.device)
    for episodes in sample.units():
        counted = torch.where(episodes.steps < cap, step_losses(episodes, claim, outcome), 0)
        totals = counted.new_zeros(len(episodes)).index_add_(0, episodes.owner, counted)
        unseen = sample.dropped & ~episodes.terminated & (episodes.lengths < cap)
        steps = (episodes.lengths + unseen).clamp(max=cap).double()
        sums[:4] += powers(episodes.mean_by_unit(totals + unseen, lost=1) * step).sum(0)
        sums[4] += episodes.mean_by_unit(steps, lost=1).sum() * step
    lost = len(sample.lost) * sums.new_tensor([1, step, step**2, step**3, step])
    return sample.source.total(sums) + lost
