"""All the checks of what a certificate assumes. docs/checks.md describes them.

Withholding a certificate never makes one false, so they see all the data and cost no δ.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..bounds.evidence import DECISIVE, more_arrive, pooled, share_above
from ..bounds.mixing import forgetting_gap
from ..data.episodes import Episodes
from ..data.fingerprint import Fingerprint
from ..data.hashing import mix, state_keys
from ..data.survey import LAGS, Survey, as_points, one_episode_each
from ..models.policy import TargetPolicy
from .independence import chunks, copies, crossings, groups_by_state, sized_by_outcome
from .reuse import used_before
from .sample import Sample

_PAIRS = 2048
_CELL_BITS = 5
_LEAST_PROBABILITY = 0.05


def objection(
    sample: Sample,
    folds: Sequence[Sample],
    used: Sequence[Fingerprint],
    policy: TargetPolicy | None = None,
) -> str | None:
    """Why a sample can have no certificate, or None.

    ``folds`` hold all of its units. ``used`` is of the data that made the priors, the features,
    the function or the policy.
    """
    declared, survey = sample.declared, sample.survey
    reason = used_before(survey.fingerprint, used) or groups_by_state(survey)
    if declared.forgetting_time is None:
        reason = reason or copies(survey, long_runs=False) or chunks(survey)
        reason = reason or sized_by_outcome(survey)
        if declared.stationary and not declared.off_policy:
            reason = reason or not_stationary(survey)
    else:
        gap = forgetting_gap(declared.forgetting_time, 1)
        reason = reason or copies(survey, long_runs=True)
        reason = reason or still_remembers(sample.first, gap, "{}={:g}".format(*declared.memory))
    if reason is None and policy is not None and declared.concentrability is not None:
        return not_covered(
            survey,
            chain.from_iterable(fold.units() for fold in folds),
            policy,
            gamma=declared.gamma,
            concentrability=declared.concentrability,
            untimed=sample.untimed,
        )
    return reason


def not_stationary(survey: Survey) -> str | None:
    """ρP ≤ ρ means that no set of states holds more episodes later than at first."""
    sample, evidence = survey.sample, []
    for lag, alive in enumerate(sample["alive"].T, 1):
        if alive.any():
            keys, points = (
                np.concatenate([sample[k][:, 0], sample[k][:, lag]]) for k in ("keys", "path")
            )
            grids = np.vstack([keys >> 51, survey.partitions(points, finest=9)])
            evidence.append(more_arrive(*crossings(grids, alive)))
    if pooled(evidence) < DECISIVE:
        return None
    steps = LAGS[int(np.argmax(evidence))]
    return (
        f"the data refutes stationary=True: some states are commoner at step {steps} than as first "
        "states. Leave stationary out; longer episodes then give a narrower certificate"
    )


def still_remembers(runs: Episodes, gap: int, declared: str) -> str | None:
    """After j·``gap`` steps, a set's probability is within 4^-j of its stationary one.

    That holds whatever came before. The sets are half-spaces of a coordinate or of the reward.
    """
    data, starts, lengths = runs.data, runs.starts.cpu().numpy(), runs.lengths.cpu().numpy()
    evidence = {}
    for quarterings in (1, 2, 3, *(4 << power for power in range(20))):
        stride = quarterings * gap + 1  # a reward depends on the next state too
        counts = (lengths - 1) // min(stride, len(data))
        pairs = np.arange(min(counts.sum(), _PAIRS))
        if len(pairs) < 8:
            break
        run = np.searchsorted(counts.cumsum(), pairs, side="right")
        before = starts[run] + (pairs - (counts.cumsum() - counts)[run]) * stride
        rows = torch.from_numpy(np.append(before, before + stride)).to(data.rewards.device)
        values = np.vstack([as_points(data.observations[rows]).T, data.rewards[rows].cpu().numpy()])
        ranks = (np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9]) * len(rows)).astype(int)
        inside = np.ascontiguousarray(values)[:, None] > np.sort(values)[:, ranks, None]
        was, now = inside.reshape(-1, 2, len(pairs)).transpose(1, 0, 2)
        stayed, once, later = (x.sum(1, np.int16).astype(float) for x in (was & now, was, now))
        hits, trials = np.stack([stayed, later - stayed]), np.stack([once, len(pairs) - once])
        # The stationary probability is unknown: it lies in one of these intervals.
        edges, slack = np.linspace(0, 1, 33)[:, None, None], 4.0**-quarterings
        against = share_above(hits, trials, edges[1:] + slack)
        against += share_above(trials - hits, trials, 1 - edges[:-1] + slack)
        # The price is for the number of visits to the set, which is random.
        evidence[stride - 1] = pooled(against.sum(1).min(0)) - math.log(len(pairs))
    if pooled(list(evidence.values())) <= DECISIVE:
        return None
    steps = max(steps for steps in evidence if evidence[steps] > DECISIVE)
    return (
        f"the data refutes {declared}: a state still depends on the one {steps} steps before. "
        "Declare a larger mixing_time, which is in steps; forgetting_time is about its square"
    )


def not_covered(
    survey: Survey,
    batches: Iterable[Episodes],
    policy: Callable[[Tensor], Tensor],
    *,
    gamma: float,
    concentrability: float,
    untimed: Callable[[Tensor], Tensor] = lambda states: states,
) -> str | None:
    """Concentrability C means d ≤ Cμ, for the target's occupancy d and the visited distribution μ.

    Each test is of some f ≥ 0 for which the logs bound E_d f from below and E_μ f from above.
    ``untimed`` turns the states that the policy reads into those that were surveyed.
    """
    wanted = max(100 * concentrability / (1 - gamma), 1000) / survey.units
    sums, peaks = np.zeros((2, 1)), np.zeros(1)
    for episodes in batches:
        leads = np.flatnonzero(episodes.leads.cpu().numpy())
        hashes = mix(episodes.units.cpu().numpy()[leads])
        chosen = one_episode_each(leads, np.diff(leads, append=len(episodes)), hashes)
        # A process whose units were all passed over still adds sums, of the right shape.
        kept = chosen[hashes / 2**63 < wanted]
        part = episodes.select(
            torch.from_numpy(kept if len(kept) else chosen[:1]).to(episodes.starts)
        )
        states = part.data.observations
        more, higher = _coverage_sums(survey, part, untimed(states), policy(states), gamma)
        sums, peaks = sums + more * (len(kept) > 0), np.maximum(peaks, higher)
    (lower, visits), peaks = survey.gather(sums[None]).sum(0), survey.gather(peaks[None]).max(0)
    if lower[0] == 0:
        return None
    # The first entry counts units and rows. A unit adds at most 1 to ``lower``.
    most = peaks[0] * peaks
    odds = concentrability * most * lower[0] / visits[0]
    evidence = share_above(lower, lower + visits / most, odds / (1 + odds))
    of_mass = lower == lower[0]  # few tests, so they get half of the wealth
    if pooled([pooled(evidence[of_mass]), pooled(evidence[lower > 0])]) < DECISIVE:
        return None
    return (
        f"the data refutes concentrability={concentrability:g}: the target policy takes actions "
        "that the logs hold too seldom, or never. Leave concentrability out to certify the Bellman "
        "residual alone, or log under a policy nearer to the target"
    )


def _coverage_sums(
    survey: Survey, episodes: Episodes, states: Tensor, probabilities: Tensor, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """(2, tests) the sums of lower bounds on E_d f, and of f over rows; and each f's largest value.

    The first test stands for the counts: of units, of rows, and of the longest episode's steps.
    """
    data = episodes.data
    assert data.actions is not None
    odds = probabilities.cpu().numpy()
    actions = data.actions.cpu().numpy().reshape(-1, 1).astype(np.int64)
    choices = np.arange(odds.shape[1])
    taken = actions == choices
    followed = (odds * taken).sum(1)
    # d has mass 1 with what terminates, and choosing a(x) makes E_d 1{a = a(x)}/π(a|x) its mass.
    choice = np.where(odds >= _LEAST_PROBABILITY, choices, odds.argmax(1)[:, None])
    weights = 1 / np.take_along_axis(odds, choice, 1)
    ended = gamma / (1 - gamma) * (data.terminations.cpu().numpy() & (followed > 0))
    lower = [np.full(1 + len(choices), len(episodes))]
    visits = [[len(data)], (weights * (choice == actions)).sum(0) + ended.sum()]
    peaks = [[int(episodes.lengths.max())], weights.max(0) + ended.max()]
    # The logging policy's probabilities are at most 1, so π reaches a row at least this often.
    logs = np.log((gamma * followed).clip(min=1e-100))
    before = logs.cumsum() - logs
    before -= before[episodes.starts[episodes.owner].cpu().numpy()]
    near = np.flatnonzero(before > -12)
    flows = ((1 - gamma) * np.exp(before[near, None]) * odds[near]).ravel()
    keys, points = state_keys(states), as_points(states)
    grids = [keys * 0, keys >> (63 - _CELL_BITS), *survey.partitions(points, finest=_CELL_BITS)]
    size, known = len(choices) << _CELL_BITS, taken.any(1)
    for cells in grids:
        pairs = cells.astype(np.int64)[:, None] * len(choices)
        lower.append(np.bincount((pairs[near] + choices).ravel(), flows, size))
        visits.append(np.bincount(((pairs + actions)[:, 0] * known), known, size))
        peaks.append(np.ones(size))
    return np.stack([np.concatenate(lower), np.concatenate(visits)]), np.concatenate(peaks)
