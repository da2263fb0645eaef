"""A simulator learnt from the logs, for states that do not recur. All policies share it."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import hadamard

from ...data.vocabulary import Vocabulary
from ...features.scaling import centre_and_spread, standardiser
from .logged import ENDS, GOES_ON, LAST, Logged
from .regression import Logistic, Rows
from .replay import Replay, by_member
from .states import Coding, Rules

MEMBERS = 8  # each is fitted to half of the units, so they differ as fits to other logs would
MOST_FLAGGED = 64  # the commonest numbered actions, which the regressions tell apart
TESTED_ROWS, REMEMBERED = 4096, 0.1  # for the past; the share of a variance that it may explain


class Step(NamedTuple):
    """(n, ·) next states if the episode goes on, mean rewards, and the chances that it ends.

    ``alike`` are logged observations near those states, and ``remoteness`` is as in `Replayed`.
    """

    states: np.ndarray
    alike: np.ndarray
    rewards: np.ndarray
    hazards: np.ndarray
    remoteness: np.ndarray


class Simulator:
    """For each kind of row a `Replay`, and for each member the chance that an episode ends.

    Attributes:
        standard: brings states to mean 0 and variance 1.
        fitted: (members, rows) whether a member was fitted to a logged row.
        markov: False if the step before explains much that the state and action do not.
    """

    def __init__(
        self,
        logged: Logged,
        vocabulary: Vocabulary | None,
        random: np.random.Generator,
        *,
        numbered: bool,
    ) -> None:
        self.logged, kinds, taken = logged, logged.kinds, logged.actions
        self._flagged, self._standard_action = np.zeros(0), standardiser(taken)
        if numbered:
            codes, counts = np.unique(taken, return_counts=True)
            self._flagged = codes[np.argsort(-counts, kind="stable")[:MOST_FLAGGED]]
        self.coding = Coding(logged, self._actions(taken)[0], vocabulary, random)
        states, following = map(self.coding.states, (logged.observations, logged.following))
        visited = np.concatenate([states, following[kinds == GOES_ON]])
        self.standard, self._unit = standardiser(visited), centre_and_spread(visited)[1]
        self._rules, moves = Rules(visited), (following - states) / self._unit
        points, codes = self._points(states, taken)
        # Each unit is in half of the members, and any two members share half of their units.
        signs = hadamard(MEMBERS)[:, 1 + logged.keys % (MEMBERS - 1)]
        self.fitted = signs * (logged.keys // MEMBERS % 2 * 2 - 1) > 0
        self._order, self._replays, self._hazards = np.argsort(logged.shuffle), {}, []
        for kind in np.unique(kinds).tolist():
            rows = Rows(points, np.c_[moves, logged.rewards][:, 0 if kind == GOES_ON else -1 :])
            splits = [self._split(kinds == kind, half) for half in self.fitted]
            self._replays[kind] = Replay(rows, codes, splits, len(self._flagged))
        self.markov = GOES_ON not in self._replays or not self._remembers(points, moves)
        if GOES_ON in self._replays and ENDS in self._replays:
            for smooth, half in zip(self._replays[GOES_ON].smooth, self.fitted, strict=True):
                rows = Rows(_ahead(points, smooth(points)[:, :-1]), kinds == ENDS)
                inside, outside = self._split(kinds != LAST, half)
                self._hazards.append(Logistic(rows.take(inside), rows.take(outside), random))

    def step(
        self,
        states: np.ndarray,
        actions: np.ndarray,
        members: np.ndarray,
        uniforms: np.ndarray,
        *,
        last: bool,
    ) -> Step:
        """One step, by rising ``members``, with (2, n) ``uniforms``; ``last`` at the horizon."""
        points, codes = self._points(states, actions)
        kind = LAST if last and LAST in self._replays else min(self._replays)
        given = points, codes, members, uniforms[0]
        means, moves, rewards, donors, remoteness = self._replays[kind](*given)
        alike, hazards = self.logged.following[donors], np.zeros(len(states))
        if kind != GOES_ON:
            return Step(states, alike, rewards, hazards + 1, remoteness)
        if self._hazards:
            hazards = by_member(self._hazards, _ahead(points, means), members)
        if len(rows := np.flatnonzero(hazards > 1e-3)):
            ending = self._replays[ENDS](*(each[rows] for each in given))
            rewards[rows] += hazards[rows] * (ending.rewards - rewards[rows])
            likely = np.where(hazards[rows] > 0.5, ending.remoteness, np.inf)
            remoteness[rows] = np.minimum(remoteness[rows], likely)
        following = self.coding.named(states + moves * self._unit)
        following = self._rules.restored(following, uniforms[1])
        return Step(following, alike, rewards, hazards, remoteness)

    def _actions(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the regressions read of actions, and their numbers; 0 if they are continuous."""
        if len(self._flagged):
            return 1.0 * (actions == self._flagged), actions[:, 0].astype(int)
        return self._standard_action(actions), np.zeros(len(actions), int)

    def _points(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        numbers, codes = self._actions(actions)
        return np.hstack([self.standard(states), numbers], dtype=np.float32).clip(-100, 100), codes

    def _split(self, chosen: np.ndarray, half: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chosen rows inside and outside a half, shuffled. One with none gets them all."""
        inside, outside = (x if x.any() else chosen for x in (chosen & half, chosen & ~half))
        return self._order[inside[self._order]], self._order[outside[self._order]]

    def _remembers(self, points: np.ndarray, moves: np.ndarray) -> bool:
        """Whether a line through the step before finds much of a target in what a fit missed."""
        logged, targets = self.logged, np.c_[moves, self.logged.rewards]
        rows = self._order[logged.kinds[self._order] == GOES_ON][:TESTED_ROWS]
        known = logged.earlier[rows, None] > 0
        causes = np.c_[logged.steps[rows], known, targets[rows - 1] * known, points[rows]]
        causes = standardiser(causes)(causes)
        missed = targets[rows] - self._replays[GOES_ON].smooth[0](points[rows])
        found = (causes @ np.linalg.lstsq(causes, missed, rcond=1e-6)[0]).var(0)
        chance = missed.var(0) * (2 * causes.shape[1] + 20) / len(rows)
        return bool((found - chance > REMEMBERED * targets[rows].var(0) + 1e-12).any())


def _ahead(points: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """An ending is often a threshold on the next state, whose own logged value may be a reset."""
    found = points.copy()
    found[:, : moves.shape[1]] += moves
    return found
