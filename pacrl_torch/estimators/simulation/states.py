"""A simulator's states: a few numbers for each observation, and the rules that they obey."""

from operator import getitem

import numpy as np
import torch

from ...data.vocabulary import Vocabulary
from ...features.numbers import whole_offset
from ...features.scaling import centre_and_spread, standardiser
from .logged import GOES_ON, Logged

MOST_NUMBERS = 64  # of a state, beside the flags
MOST_FLAGS = 16  # that stand for one named value
MOST_RELATED = 20  # numbers among which identities are sought


class Coding:
    """Flat observations as states, and back.

    A named value becomes flags, since its code has no order. Of more than `MOST_NUMBERS` other
    coordinates, the state has the part along the directions that matter most, and a simulated
    observation takes the rest from a logged one.
    """

    def __init__(
        self,
        logged: Logged,
        actions: np.ndarray,
        vocabulary: Vocabulary | None,
        random: np.random.Generator,
    ) -> None:
        """``actions`` are the logged ones as a regression reads them."""
        seen, names = logged.observations, vocabulary.names if vocabulary else ()
        self._box = (
            np.minimum(seen.min(0), logged.following.min(0)),
            np.maximum(seen.max(0), logged.following.max(0)),
        )
        self._whole = ((seen % 1 == 0) & (logged.following % 1 == 0)).all(0)
        offset = whole_offset(torch.from_numpy(seen))
        self._offset = np.zeros_like(seen[0]) if offset is None else offset.numpy()
        self._flags = {axis: _flags(len(each), random) for axis, each in enumerate(names) if each}
        self._plain = np.setdiff1d(np.arange(seen.shape[1]), list(self._flags))
        self._axes: tuple[np.ndarray, np.ndarray] | None = None
        if len(self._plain) > MOST_NUMBERS:
            centre, spread = centre_and_spread(self._numbers(seen))
            now, ahead = ((self._numbers(x) - centre) / spread for x in (seen, logged.following))
            outcomes = np.c_[logged.rewards, logged.kinds == GOES_ON]
            axes = _directions(now, ahead * outcomes[:, 1:], outcomes, actions, random)
            self._axes = axes / spread[:, None], axes.T * spread

    def states(self, observations: np.ndarray) -> np.ndarray:
        """The states of flat observations."""
        numbers = self._numbers(observations)
        named = (flags[observations[:, axis].astype(int)] for axis, flags in self._flags.items())
        return np.hstack([numbers if self._axes is None else numbers @ self._axes[0], *named])

    def observations(self, states: np.ndarray, alike: np.ndarray) -> np.ndarray:
        """Flat observations within the logged ranges. ``alike`` are logged ones near each."""
        found, (numbers, names) = np.zeros(alike.shape), self._parts(states)
        if self._axes is not None:
            rest = self._numbers(alike)
            numbers = rest + (numbers - rest @ self._axes[0]) @ self._axes[1]
        found[:, self._plain] = numbers
        for axis, codes in zip(self._flags, names, strict=True):
            found[:, axis] = codes
        found = found.clip(*(end - self._offset for end in self._box))
        return np.where(self._whole, found.round(), found).astype(alike.dtype) + self._offset

    def named(self, states: np.ndarray) -> np.ndarray:
        """The states, with each named value's flags set to those of the nearest name."""
        numbers, names = self._parts(states)
        return np.hstack([numbers, *map(getitem, self._flags.values(), names)])

    def _numbers(self, observations: np.ndarray) -> np.ndarray:
        return (observations - self._offset)[:, self._plain].astype(float)

    def _parts(self, states: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The numbers, and for each named value the code of the nearest name."""
        tables = self._flags.values()
        widths = [min(len(self._plain), MOST_NUMBERS), *(len(flags.T) for flags in tables)]
        numbers, *named, _ = np.split(states, np.cumsum(widths), 1)
        return numbers, [(x @ flags.T).argmax(1) for x, flags in zip(named, tables, strict=True)]


class Rules:
    """What all the ``visited`` states obey: whole numbers, hard limits and identities.

    The logs say nothing of states that break those rules, so errors would grow there unchecked.
    """

    def __init__(self, visited: np.ndarray) -> None:
        low, high = visited.min(0), visited.max(0)
        self._whole = (visited % 1 == 0).all(0)
        # A limit that the logs meet again and again is the task's own, such as a top speed.
        room = [(high - low) * ~(self._whole | ((visited == x).sum(0) > 4)) for x in (low, high)]
        self._walls = low - room[0], high + room[1]
        self._centre, self._spread = centre_and_spread(related := visited[:4096, ~self._whole])
        self._forms = _identities((related - self._centre) / self._spread)

    def restored(self, states: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """The states, moved to obey the rules. Whole numbers are rounded at random."""
        states = states.clip(*self._walls)
        for form in self._forms:  # Newton's step for each equation in turn
            points = (states[:, ~self._whole] - self._centre) / self._spread
            slopes = points @ form[:-1] + form[-1]
            slopes, errors = slopes[:, :-1], slopes[:, -1]
            errors = (np.einsum("nd,nd->n", slopes, points) + errors) / 2
            steps = errors / (np.einsum("nd,nd->n", slopes, slopes) + 1e-2)
            states[:, ~self._whole] -= steps[:, None] * slopes * self._spread
        states[:, self._whole] = np.floor(states[:, self._whole] + uniforms[:, None])
        return states


def _flags(names: int, random: np.random.Generator) -> np.ndarray:
    """A row for each name: a flag of its own or, for many names, a pattern of signs."""
    if names <= MOST_FLAGS:
        return np.eye(names)
    digits = max(MOST_FLAGS, names.bit_length())
    return (random.choice(2**digits, (names, 1), replace=False) >> np.arange(digits) & 1) * 2.0 - 1


def _directions(
    now: np.ndarray,
    ahead: np.ndarray,
    outcomes: np.ndarray,
    actions: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """(d, `MOST_NUMBERS`) orthonormal directions, from standardised states and next states.

    A quarter predict the outcomes, are moved by the actions or predict them; a quarter predict
    those a step later; and the others are the ones that last longest.
    """

    def earlier(directions: np.ndarray) -> np.ndarray:
        return np.linalg.qr(now.T @ (ahead @ directions))[0]

    outcomes, actions = (standardiser(x)(x) for x in (outcomes, actions))
    links = np.c_[ahead.T @ actions, now.T @ actions]
    acted = np.linalg.svd(links, full_matrices=False)[0][:, : MOST_NUMBERS // 4 - 2]
    first = np.c_[now.T @ outcomes, acted]
    lasting = earlier(earlier(random.normal(size=(now.shape[1], MOST_NUMBERS - 2 * len(first.T)))))
    return np.linalg.qr(np.c_[first, earlier(first), lasting])[0]


def _identities(states: np.ndarray) -> np.ndarray:
    """Symmetric matrices F for which x = (state, 1) always has xᵀFx = 0, as cos² + sin² - 1 has."""
    size = states.shape[1] + 1
    left, right = np.triu_indices(size)
    if size > MOST_RELATED or len(states) < 4 * len(left):
        return np.zeros((0, size, size))
    lifted = np.c_[states, np.ones(len(states))]
    _, sizes, axes = np.linalg.svd(lifted[:, left] * lifted[:, right], full_matrices=False)
    exact = axes[sizes < 1e-5 * len(states) ** 0.5]
    forms = np.zeros((len(exact), size, size))
    forms[:, left, right] = exact
    return forms + forms.swapaxes(1, 2)
