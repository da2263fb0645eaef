"""What a model's residuals say: of the noise of its estimate, and of whether it is wrong."""

import math
from collections.abc import Sequence

import numpy as np

from ..certificates.sample import Sample
from ..data.episodes import Episodes
from ..data.hashing import mix
from ..features.base import FeatureMap
from ..models.policy import Target
from .equations import gathered, host, total, unit_shares
from .model import Model
from .ratios import has_ratios, previous, ratios_of, running_sum
from .table import Table

REFUTED = 3.7  # standard deviations by which the past must predict a residual
ALIKE, CELLS = 4.5, 2**16  # the same for a sum over so many cells, whose tail is heavier
PERIODS = 4  # of a finite horizon, which are tested for one law; the last step is one more


class Reading:
    """One pass of a model over its own data.

    Attributes:
        influences, corrected: of the marginalised estimate.
        remembers, changes: whether the past, or what the logger knew, predicts a residual;
            whether the step does.
        length, effective: the discounted steps of an episode; as in `Support`.
    """

    def __init__(self, model: Model, halves: Sequence[Sample], policy: Target | None) -> None:
        sample = model.equations.sample
        self._cells, parts = np.zeros((2, 3, CELLS)), [np.zeros((0, 13 + PERIODS))]
        parts += [self._units(model, e, policy) for half in halves for e in half.batches()]
        units = gathered(sample, np.concatenate(parts))
        first, correction, errors, rows, length, weights, squares = units.T[:7]
        first = first * (sample.first_states is None)
        self.influences = (first - first.mean()) / len(units) + errors - errors.mean()
        self.corrected, self.length = model.value + correction.sum(), float(length.mean())
        spread = weights.sum() ** 2 / max(squares.sum() * rows.sum(), 1e-300)
        self.effective = float(len(units) * spread)
        tests = units[:, 7:]
        refuted = np.abs(tests.sum(0)) > REFUTED * np.sqrt(np.square(tests).sum(0))
        # Rows that share their pair and the one before it must not share their errors too.
        sums, squares, fourths = total(sample, self._cells).swapaxes(0, 1)
        spreads = np.sqrt(2 * (squares**2 - fourths).sum(1).clip(min=1e-300))
        alike = (sums**2 - squares).sum(1) > ALIKE * spreads
        self.remembers, self.changes = (
            bool(refuted[:5].any() or alike.any()),
            bool(refuted[5:].any()),
        )

    def _units(self, model: Model, episodes: Episodes, policy: Target | None) -> np.ndarray:
        equations, steps = model.equations, host(episodes.steps)
        fitted, (units, shares) = model.read(episodes), unit_shares(episodes)
        residuals, surprises = fitted.residuals, fitted.surprises
        errors = (fitted.errors * fitted.weights).sum(1)
        # What the shrinkage leaves in a process without noise is no evidence.
        floor = 1e-3 * max(np.abs(model.values).max(), 1e-300)
        residuals, surprises = (x * (np.abs(x) > floor) for x in (residuals, surprises))
        if isinstance(equations, Table):
            pairs = equations.pair_index(episodes.data.observations, episodes.data.actions)
            cells = mix(previous(pairs, episodes, -1) * len(equations.counts) + pairs) % CELLS
            for sums_of, x in zip(self._cells, (residuals, surprises), strict=True):
                sums_of += [np.bincount(cells, power, CELLS) for power in (x, x * x, (x * x) ** 2)]
        earlier = previous(running_sum(residuals, episodes), episodes, 0)
        tests = [x * previous(x, episodes, 0) for x in (residuals, surprises)]
        tests += [residuals * earlier]
        tests += [residuals * (x.clip(max=3) - 1) for x in ratios_of(episodes, policy)[:2]]
        horizon = equations.steps or math.inf
        period = np.where(steps + 1 == horizon, PERIODS, steps * PERIODS // horizon)
        tests += [residuals * (period == k) * (horizon < math.inf) for k in range(PERIODS + 1)]
        owner, weights = host(episodes.owner), fitted.weights[:, 0]
        decay = equations.sample.declared.gamma**steps * shares[owner]
        sums = [errors, errors * fitted.inflation, steps * 0 + 1, decay, weights, weights**2]
        begins = host(episodes.starts[episodes.leads])
        columns = [np.bincount(units, shares * fitted.first)]
        columns += [np.add.reduceat(each, begins) for each in sums]
        return np.stack(columns + [np.add.reduceat(each, begins) for each in tests], 1)


def checked_model(
    sample: Sample, parts: Sequence[Sample], policy: Target | None, features: FeatureMap | None
) -> tuple[Model, Reading]:
    """A model with its reading. A table gets a law for each step if its residuals ask for it."""
    known = policy if has_ratios(sample, policy) else None
    reading = Reading(model := Model.fit(sample, policy, features), parts, known)
    if isinstance(model.equations, Table) and reading.changes:
        reading = Reading(model := Model.fit(sample, policy, features, timed=True), parts, known)
    return model, reading
