"""Run many policies side by side in a learnt simulator, with the same random numbers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...certificates.approximate import Scores
from ...certificates.sample import Sample
from ...models.policy import ContinuousPolicy, Target
from ..coverage import Gaps, action_name, most_wanted
from ..equations import host
from .bias import Errors, Visits
from .logged import Starts, as_observations, read, time_limit
from .simulator import MEMBERS, Simulator

SHARED_STEPS, FEWEST_STEPS, MOST_STEPS = 2_000_000, 60_000, 300_000  # for all policies; for each
SHARED_ROWS, FEWEST_ROWS = 2**16, 2**13  # the same, of the logged rows that show a bias
MOST_ENTRIES = 2**25  # of the observations and probabilities in one policy's steps
ENOUGH, LONGEST = 2048, 1000  # rollouts of a policy, unless they are brief; steps of one
FADED = 0.03  # the discount at which a rollout stops, and its recent rewards are taken to go on
NEGLIGIBLE = 1e-4


class Simulated(NamedTuple):
    """A policy's value in the simulator, its `Errors.bias`, and how far it strays from the logs.

    ``steps`` is the discounted length of its episodes.
    """

    scores: Scores
    bias: Scores
    gaps: Gaps
    steps: float
    simulator: Simulator


def simulate(
    sample: Sample, halves: Sequence[Sample], policies: Sequence[Target], seed: int
) -> list[Simulated]:
    """The policies' actions are all numbered, or all continuous."""
    random, horizon = np.random.default_rng(seed % 2**32), time_limit(sample)
    logged, starts = read(sample, halves, horizon, seed)
    actions = _choices(policies[0])
    simulator = Simulator(logged, sample.source.vocabulary, random, numbered=actions > 0)
    (steps, usual), units = lengths(sample, horizon), len(starts.begins)
    budget = max(min(SHARED_STEPS // len(policies), ENOUGH * usual, MOST_STEPS), FEWEST_STEPS)
    errors = Errors(simulator, sample, SHARED_ROWS // len(policies) + FEWEST_ROWS, random)
    budget = min(budget, MOST_ENTRIES // (logged.observations.shape[1] + actions))
    each = max(min(budget // usual, max(MEMBERS * units, 1024)) // MEMBERS, 8)
    each -= each % units * (each > units)  # so that every member meets every first state
    owners = np.arange(MEMBERS * each) % units
    first = starts.observations[starts.begins[owners] + random.integers(starts.counts[owners])]
    run = Run(simulator, sample, policies, first)
    run.finish(steps, horizon, random)
    found = []
    for k, policy in enumerate(policies):
        returns, length = run.of(k, run.returns), float(run.of(k, run.lengths).mean())
        bias = errors.bias(policy, run.visits(k), length, starts.units)
        scores = _scores(returns, owners, starts, given=sample.first_states is not None)
        if sample.census.terminated:  # then the rewards that were taken to go on may end instead
            tail = float(run.of(k, run.tails).mean())
            scores = replace(scores, below=max(tail, 0), above=max(-tail, 0))
        found.append(Simulated(scores, bias, run.gaps(k), length, simulator))
    return found


def lengths(sample: Sample, horizon: int | None) -> tuple[int, int]:
    """The most steps of a rollout, and how many to budget for."""
    declared, census = sample.declared, sample.census
    steps = horizon or max(LONGEST, min(2 * census.longest, 5 * LONGEST))
    if declared.gamma < 1 and not horizon:
        steps = min(steps, math.ceil(math.log(FADED, max(declared.gamma, 1e-9))) + 8)
    brief = census.terminated > 0.9 * census.episodes
    return steps, min(steps, 3 * census.longest - 2) if brief else steps


def _scores(returns: np.ndarray, owners: np.ndarray, starts: Starts, *, given: bool) -> Scores:
    """From the rollouts' returns: the units' first states differ, and so do the members."""
    counts, influences = np.bincount(owners), np.zeros(starts.units)
    means = np.bincount(owners, returns) / counts
    if not given:
        influences[starts.places[: len(means)]] = (means - means.mean()) / len(means)
    errors = returns - means.mean()
    if (shared := min(counts.min(), MEMBERS)) > 1:  # members that meet the same first state
        errors = (returns - means[owners]) * (1 - 1 / MEMBERS) / (1 - 1 / shared)
    members = errors.reshape(MEMBERS, -1).mean(1) / MEMBERS**0.5
    return Scores(float(means.mean()), influences, members=members)


class Run:
    """Rollouts, laid out flat as (members, policies, rollouts).

    A rollout does not end at random: its weight is its chance of having gone on, discounted.
    Two views say how much of it is in doubt. In the strict one, the simulator fails somewhere
    between a remoteness of 1 and 2. In the lenient one, it holds up to r with probability 1/r.

    Attributes:
        alike: a logged observation near each state.
        lengths: the sum of each rollout's weights so far.
        tails: the part of each return that lies beyond the rollout's last step.
        doubt: (2, n) that share, in each view.
        lost, at_stake: (2, n) the weight that fell into doubt, and the return that it then got.
        wanted: (policies, actions) the mean weight that each action took into strict doubt.
        marks: after 0, 1, 2, 4 steps and so on: the steps to the next, states, weights and returns.
        fussy: the policies that failed on simulated observations, and get ``alike`` instead.
    """

    def __init__(
        self,
        simulator: Simulator,
        sample: Sample,
        policies: Sequence[Target],
        first: np.ndarray,
        opening: np.ndarray | None = None,
    ) -> None:
        """``first`` are flat observations, and ``opening`` a lone policy's first actions there."""
        self._opening, self._numbered = opening, _choices(policies[0]) > 0
        self.simulator, self.sample, self.policies = simulator, sample, policies
        self.shape = (MEMBERS, len(policies), len(first) // MEMBERS)
        self.alike = first.reshape(MEMBERS, 1, -1).repeat(len(policies), 1)
        self.alike = self.alike.reshape(-1, first.shape[1])
        self.states, size = simulator.coding.states(self.alike), len(self.alike)
        self.weights, (self.returns, self.lengths, self.tails) = np.ones(size), np.zeros((3, size))
        self.doubt, self.lost, self.at_stake = np.zeros((3, 2, size))
        self.marks: list[tuple[int, np.ndarray, np.ndarray, np.ndarray]] = []
        self.wanted = np.zeros((len(policies), max(_choices(policies[0]), 1)))
        self.fussy: set[int] = set()

    def finish(self, steps: int, horizon: int | None, random: np.random.Generator) -> None:
        """Take so many steps. Without a horizon, the recent rewards are taken to go on."""
        before = self.weights, self.returns
        for step in range(steps):
            if step == steps * 3 // 4:
                before = self.weights.copy(), self.returns.copy()
            if not len(live := np.flatnonzero(self.weights)):
                return
            if step.bit_count() <= 1:
                now = self.states.astype(np.float32), self.weights.copy(), self.returns.copy()
                self.marks.append((min(max(step, 1), steps - step), *now))
            self._advance(live, step, random.random((3, MEMBERS, self.shape[2])), horizon)
        if horizon:
            return
        if self.sample.declared.gamma == 1:  # nothing tells what an endless episode may still get
            self.lost += self.weights * (1 - self.doubt)
            return
        fading = self.weights / before[0].clip(min=NEGLIGIBLE)
        self.tails = (self.returns - before[1]) * fading / (1 - fading)
        self.returns += self.tails
        self.at_stake += self.tails * self.doubt

    def of(self, policy: int, values: np.ndarray) -> np.ndarray:
        """One policy's part of an array with an entry for each rollout."""
        rest = values.shape[1:]
        return values.reshape(*self.shape, *rest)[:, policy].reshape(-1, *rest)

    def visits(self, policy: int) -> Visits:
        """Some of a policy's states. Each mark stands for the steps until the next."""
        parts = []
        for span, *arrays in self.marks:
            states, weights, earned, returns = (self.of(policy, x) for x in (*arrays, self.returns))
            parts.append((states, (returns - earned) / weights.clip(NEGLIGIBLE), weights * span))
        return Visits(*map(np.concatenate, zip(*parts, strict=True)))

    def gaps(self, policy: int) -> Gaps:
        """How far a policy strayed from the logs."""
        lost, at_stake = (self.of(policy, x.T).mean(0) for x in (self.lost, self.at_stake))
        (strict, lenient), assumed = lost.tolist(), (at_stake / lost.clip(min=1e-300)).tolist()
        lacking = tuple(
            (None, action_name(self.sample, code) if self._numbered else None, steps)
            for code, steps in most_wanted(self.wanted[policy])
        )
        return Gaps(strict, strict, 0.0, lacking, assumed[0], (lenient, assumed[1]))

    def _advance(
        self, live: np.ndarray, step: int, uniforms: np.ndarray, horizon: int | None
    ) -> None:
        members, owners, rollouts = np.unravel_index(live, self.shape)
        uniforms, weights = uniforms[:, members, rollouts], self.weights[live]
        actions = self._actions(live, step, owners, uniforms[0])
        self.states[live], self.alike[live], rewards, hazards, remoteness = self.simulator.step(
            self.states[live], actions, members, uniforms[1:], last=step + 1 == horizon
        )
        if len(far := np.flatnonzero(remoteness > 1)):
            old, reach = self.doubt[:, live[far]], remoteness[far]
            new = np.maximum(old, [(reach - 1).clip(max=1), 1 - 1 / reach])
            self.doubt[:, live[far]] = new
            self.lost[:, live[far]] += (lost := weights[far] * (new - old))
            codes = (actions[far, 0] * self._numbered).astype(int)
            np.add.at(self.wanted, (owners[far], codes), lost[0] / (MEMBERS * self.shape[2]))
        paid = np.zeros(len(self.returns))
        paid[live] = weights * rewards
        self.returns += paid
        self.lengths += self.weights
        self.at_stake += paid * self.doubt
        weights *= (1 - hazards) * self.sample.declared.gamma
        self.weights[live] = weights * (weights > NEGLIGIBLE)

    def _actions(
        self, live: np.ndarray, step: int, owners: np.ndarray, uniforms: np.ndarray
    ) -> np.ndarray:
        if step == 0 and self._opening is not None:
            return self._opening
        order, counts = np.argsort(owners, kind="stable"), np.bincount(owners)
        alike, uniforms = self.alike[live[order]], uniforms[order]
        flat = self.simulator.coding.observations(self.states[live[order]], alike)
        seen = as_observations(self.sample, flat, step)
        actions = np.zeros((len(live), self.simulator.logged.actions.shape[1]))
        for k, (count, end) in enumerate(zip(counts, counts.cumsum(), strict=True)):
            if not count:
                continue
            # A lone row is doubled, since NumPy would take it for a scalar.
            part: slice | list[int] = slice(end - count, end) if count > 1 else [end - 1] * 2
            if k not in self.fussy:
                try:
                    actions[order[part]] = _act(self.policies[k], seen[part], uniforms[part])
                    continue
                except (ValueError, LookupError):  # as one that looks logged states up would
                    self.fussy.add(k)
            logged = as_observations(self.sample, alike[part], step)
            actions[order[part]] = _act(self.policies[k], logged, uniforms[part])
        return actions


def _choices(policy: Target) -> int:
    """How many numbered actions there are; 0 if actions are continuous."""
    return 0 if isinstance(policy, ContinuousPolicy) else policy.actions


def _act(policy: Target, observations: Tensor, uniforms: np.ndarray) -> np.ndarray:
    if isinstance(policy, ContinuousPolicy):
        return host(policy.draws(observations)[0])
    return (host(policy(observations)).cumsum(1)[:, :-1] <= uniforms[:, None]).sum(1, keepdims=True)
