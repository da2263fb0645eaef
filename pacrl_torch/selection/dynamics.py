"""What a smooth model of the task cannot predict of each transition.

Only that part of the difference between two transitions can be chance.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..estimators.simulation.regression import Logistic, Rows
from .regression.ridge import RandomFourier
from .sample import BellmanSample

# Errors of the model, in standard deviations of the step itself.
TYPICAL_SURPRISE, LARGEST_SURPRISE = 0.05, 0.5
ENDING_SURPRISE = 100.0  # a distance, far beyond that between two neighbours
TRIAL_ROWS, FEWEST_ROWS = 3000, 20
SURE, POSSIBLE = 0.8, 0.1  # predicted chances: of the typical ending, and of one at the boundary


class Surprises(NamedTuple):
    """The (n, m) unpredicted parts of the steps, and the (n,) ones of the rewards.

    The dynamics are `deterministic` if every repeat of a state had the same outcome or, where
    states do not recur, if the model predicts the typical step to within 5%. Only rare jumps, and
    endings that the state does not explain, then count as surprises.
    """

    steps: Tensor
    rewards: Tensor
    deterministic: bool

    @classmethod
    def of(cls, sample: BellmanSample, *, seed: int = 0) -> "Surprises":
        """Fit the model to some rows that do not end: a last observation may be a placeholder."""
        ended, rewards = sample.data.terminations, sample.data.rewards
        rows, steps = sample.examples(TRIAL_ROWS), sample.next_points - sample.points
        deterministic, rows = _repeats_agree(sample, rows), rows[~ended[rows]]
        last = rewards - rewards[ended].mean().nan_to_num()  # often on a scale of their own
        if deterministic or len(rows) < 5 * FEWEST_ROWS:
            return cls(steps * ~ended[:, None] * (not deterministic), last, bool(deterministic))
        spread = steps[rows].std(0) + 1e-6 * sample.points[rows].std(0) + 1e-100
        outcomes = torch.cat([steps / spread, rewards[:, None]], dim=1)
        held, kept = rows.tensor_split([len(rows) // 5])
        misses = outcomes - _predict(sample, outcomes, kept, seed)
        errors, surprises = misses[:, :-1].abs().amax(1), misses[:, :-1] * spread
        unforeseen = torch.zeros_like(ended)
        if deterministic is None and errors[held].median() <= TYPICAL_SURPRISE:
            unforeseen = ended & ~_foreseen_endings(sample, sample.next_points - surprises, seed)
            deterministic, surprises = True, surprises * (errors > LARGEST_SURPRISE)[:, None]
        surprises = surprises.where(~ended[:, None], ENDING_SURPRISE * unforeseen[:, None])
        return cls(surprises, last.where(ended, misses[:, -1]), bool(deterministic))


def _repeats_agree(sample: BellmanSample, rows: Tensor) -> bool | None:
    """Whether each state and action always had one outcome; None if few of these rows recur."""
    cells, outcomes = sample.cells
    if len(rows) - len(cells[rows].unique()) < max(FEWEST_ROWS, len(rows) // 10):
        return None
    return len((cells + outcomes).unique()) == len(cells.unique())


def _predict(sample: BellmanSample, outcomes: Tensor, rows: Tensor, seed: int) -> Tensor:
    """Every row's step and reward, from a fit to these rows."""
    states, coordinates = sample.covariates(values=False), sample.coordinates
    if not coordinates.complete and 4 * len(coordinates.centre) <= len(rows):  # enough to fit all
        columns = torch.cat([sample.points, sample.map(coordinates.standardise)], dim=1)
        states = replace(states, observations=columns)
    regressor = RandomFourier(size=24, bandwidth=2.0)
    fits = regressor.fit(states[rows], outcomes[rows], seed=seed)(states[rows])
    # Walls and other kinks spoil a least-squares fit everywhere, so refit without the worst rows.
    errors = (fits - outcomes[rows])[:, :-1].abs().amax(1)
    rows = rows[errors <= errors.quantile(0.85)]
    return regressor.fit(states[rows], outcomes[rows], seed=seed)(states)


def _foreseen_endings(sample: BellmanSample, ahead: Tensor, seed: int) -> Tensor:
    """(n,) whether the predicted next states, ``ahead``, explain an ending.

    They do outside the box in which episodes went on. Inside it, they do if a classifier is sure
    of most endings that it did not see, and thinks this one possible.
    """
    ended, rows = sample.data.terminations, sample.examples(4 * TRIAL_ROWS)
    going = ahead[~ended]
    outside = ((ahead < going.amin(0)) | (ahead > going.amax(0))).any(1)
    if (ended & ~outside)[rows].sum() < FEWEST_ROWS:
        return outside
    points, flags, some = (x.numpy(force=True) for x in (ahead.float(), ended, rows))
    held, kept = (Rows(points[part], flags[part]) for part in np.split(some, [len(some) // 4]))
    classifier = Logistic(kept, held, np.random.default_rng(seed % 2**32))
    if held.targets.any() and np.median(classifier(held.points[held.targets])) >= SURE:
        outside[ended] |= torch.as_tensor(classifier(points[flags]) > POSSIBLE).to(ended)
    return outside
