"""How far a simulator's errors on logged rows that it did not fit move a policy's value.

A value's error is the sum, along the policy's episodes, of each step's error in the reward and in
the worth of the next state. Logged rows show those errors. Each row is weighted by how much more
often the policy than the logger is in such states, and takes such actions.
"""

from typing import NamedTuple

import numpy as np
import torch

from ...certificates.approximate import Scores
from ...certificates.sample import Sample
from ...models.policy import ContinuousPolicy, Target
from ..equations import host
from ..ratios import has_ratios
from .logged import GOES_ON, LAST, as_observations
from .simulator import MEMBERS, Simulator

JUDGES = 2  # of the members that did not fit a row, which predict it
WINDOWS = 12  # the most steps whose weights are multiplied
FEWEST_EFFECTIVE = 30  # rows that a longer window must leave
RARELY = 0.01  # how often chance may make a longer window contradict a shorter one
REGIONS, ROWS_PER_REGION = 128, 32  # in which visits are counted
RIDGE = 0.01  # on all terms of the value function but its constant
NEAR = 0.2  # the share of logged continuous actions that count as near the policy's


class Visits(NamedTuple):
    """(n, ·) some of a policy's simulated states, the returns that followed, and their weights."""

    states: np.ndarray
    returns: np.ndarray
    weights: np.ndarray


class Errors:
    """Of the first ``count`` logged rows. All policies share them."""

    def __init__(
        self, simulator: Simulator, sample: Sample, count: int, random: np.random.Generator
    ) -> None:
        self._simulator, self._sample = simulator, sample
        self._rows = rows = simulator.logged.take(slice(count))
        self._observations = as_observations(sample, rows.observations, rows.steps)
        states, following = map(simulator.coding.states, (rows.observations, rows.following))
        regions = min(REGIONS, len(states) // ROWS_PER_REGION + 1)
        self._centres = simulator.standard(states[np.argsort(rows.shuffle)[:regions]])
        self._regions, self._rewards = self._region(states), rows.rewards.copy()
        self._onward = self._terms(following) * (rows.kinds == GOES_ON)[:, None]
        ranks = simulator.fitted[:, :count] + random.random((MEMBERS, len(states)))
        judges = ranks <= np.sort(ranks, 0)[JUDGES - 1]
        for last in np.unique(rows.kinds == LAST):
            members, chosen = np.nonzero(judges & ((rows.kinds == LAST) == last))
            uniforms = random.random((2, len(chosen)))
            step = simulator.step(
                states[chosen], rows.actions[chosen], members, uniforms, last=last
            )
            onward = self._terms(step.states) * (1 - step.hazards)[:, None]
            for own in (members == member for member in range(MEMBERS)):
                self._rewards[chosen[own]] -= step.rewards[own] / JUDGES
                self._onward[chosen[own]] -= onward[own] / JUDGES

    def bias(self, policy: Target, visits: Visits, steps: float, units: int) -> Scores:
        """What the simulator's value lacks, for a policy whose episodes have so many ``steps``.

        One action's ratio is the least noisy, but misses any shift of the states within a region.
        A product over a longer window takes over where it contradicts that, as in Lepski's method.
        """
        rows, ratios, regions = self._rows, self._ratios(policy), self._regions
        onward = self._sample.declared.gamma * self._onward @ self._worth(visits)
        errors = steps * (self._rewards + onward)
        visited = np.bincount(self._region(visits.states), visits.weights, len(self._centres))
        visited = visited[regions] / np.bincount(regions)[regions]
        weights, spread = ratios * visited, np.sqrt(np.average(errors**2, weights=visited + 1e-300))

        def mean(weights: np.ndarray) -> Scores:
            shares = weights / max(weights.sum(), 1e-300)
            value, odds = float(shares @ errors), shares / (1 - shares).clip(min=0.01)
            unseen = spread * (shares.max() or 1.0)  # a lone row shows no spread
            return Scores(value, np.bincount(rows.units, odds * (errors - value), units), unseen)

        found = mean(weights)
        for back in range(1, min(WINDOWS, rows.earlier.max() + 1)):
            weights = weights * np.where(rows.earlier >= back, np.roll(ratios, back), 1)
            if not weights.sum() ** 2 > FEWEST_EFFECTIVE * (weights @ weights):
                break
            gap = (longer := mean(weights)) - found
            found = longer if abs(gap.value) > gap.margin(RARELY) else found
        return found

    def _worth(self, visits: Visits) -> np.ndarray:
        """The coefficients of `_terms` in a rough value function."""
        terms, shares = self._terms(visits.states), visits.weights / visits.weights.sum()
        tests, penalty = terms.T * shares, np.diag(np.arange(terms.shape[1]) > 0) * RIDGE
        return np.linalg.solve(tests @ terms + penalty, tests @ visits.returns)

    def _region(self, states: np.ndarray) -> np.ndarray:
        """(n,) the nearest of some logged states."""
        points = self._simulator.standard(states)
        return (np.square(self._centres).sum(1) - 2 * points @ self._centres.T).argmin(1)

    def _terms(self, states: np.ndarray) -> np.ndarray:
        points = self._simulator.standard(states).clip(-10, 10)
        return np.c_[np.ones(len(points)), points, points**2]

    def _ratios(self, policy: Target) -> np.ndarray:
        """(n,) how much more the policy favours each row's action than the logger, with mean 1.

        Without the logger's probabilities they are rough. That is enough to expose an error, since
        a right simulator's errors have mean 0 under any weights.
        """
        rows, logged = self._rows, has_ratios(self._sample, policy)
        if isinstance(policy, ContinuousPolicy) and not logged:
            gaps = (host(policy.draws(self._observations)) - rows.actions) ** 2
            gaps = (gaps / rows.actions.var(0).clip(min=1e-300)).sum(2)
            ratios = np.exp(-gaps / max(np.quantile(gaps, NEAR), 1e-12)).mean(0)
        else:
            actions = torch.from_numpy(rows.actions).to(self._observations.device)
            codes = rows.actions[:, 0].astype(int)
            usual = rows.probabilities if logged else np.bincount(codes)[codes]
            ratios = host(policy.likelihood(self._observations, actions)) / usual
        return ratios / max(ratios.mean(), 1e-300)
