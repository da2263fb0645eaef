"""What the logs lack of a policy's states and actions, and how far that may move its value."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..certificates.sample import Sample
from .model import Model
from .table import Table

RARE = 2  # rows of a pair that chance might as well have left out
SPARSE = 10  # chance may well leave out so many times what it shows that rarely
NAMED = 10


class Gaps(NamedTuple):
    """The steps that the logs lack.

    Attributes:
        share: of the episodes, that take at least one.
        systematic: the discounted number an episode that bad luck does not explain. They get the
            worst case.
        noise: the error to expect from the others.
        lacking: as in `Support`.
        assumed: the mean value that the model gives those steps, if it can tell.
        likely: the share of the episodes in which the model is likely to fail, and the mean value
            that it gives them from there on. It is more lenient than ``systematic``.
    """

    share: float = 0.0
    systematic: float = 0.0
    noise: float = 0.0
    lacking: tuple[tuple[Any, Any, float], ...] = ()
    assumed: float | None = None
    likely: tuple[float, float] = (0.0, 0.0)


def gaps_of(model: Model, table: Table, excluded: float) -> Gaps:
    """As Good and Turing argue, pairs that chance left out are like those that it rarely showed.

    ``excluded`` is the discounted number of steps an episode that the logger could not have taken.
    """
    flow, counts = model.occupancy.clip(min=0), table.counts
    missing, rare = flow * (counts == 0), flow * (counts > 0) * (counts <= RARE)
    unseen, lucky = float(missing.sum()), float(min(missing.sum(), rare.sum()))
    errors = table.rare_errors(model.rewards + model.later[0]).flatten()
    shares, once = rare / max(rare.sum(), 1e-300), flow * (counts == 1) * errors
    added = float((missing * model.bonus).sum())
    # What the unseen pairs share, their own differences, and the noise of pairs with one row.
    shared = lucky * (shares @ errors) - added, added / 4, lucky * np.linalg.norm(shares * errors)
    own = np.sqrt(shares @ errors**2) * np.linalg.norm(missing), np.linalg.norm(once)
    noise = math.hypot(*shared, *own)
    lacking = tuple(
        (
            _name(table, pair // table.actions),
            action_name(table.sample, pair % table.actions),
            steps,
        )
        for pair, steps in most_wanted(missing[: -table.actions])
    )
    systematic = max(unseen - lucky, min(unseen, excluded))
    assumed = float(missing @ (model.rewards + model.later[0])) / unseen if unseen else None
    share = table.chance_of_leaving() if unseen else 0.0
    never = missing.reshape(table.chances.shape)[:-1] @ ~counts.reshape(table.chances.shape).any(0)
    avoided = max(unseen - SPARSE * float(rare.sum()), float(never.sum()))
    likely = (share * avoided / unseen, assumed) if assumed is not None else (0.0, 0.0)
    return Gaps(share, systematic, noise, lacking, assumed, likely)


def most_wanted(steps: np.ndarray) -> list[tuple[int, float]]:
    """The places and sizes of the few largest entries that are above 0."""
    return [(int(k), float(steps[k])) for k in np.argsort(-steps)[:NAMED] if steps[k] > 0]


def action_name(sample: Sample, code: int) -> Any:
    """An action's name in the logs, or else its number."""
    vocabulary = sample.first.data.action_vocabulary
    names = () if vocabulary is None else vocabulary.names[0] or ()
    return names[code] if code < len(names) else code


def _name(table: Table, number: int) -> Any:
    state, vocabulary = table.sample.untimed(table.listed[[number]]), table.sample.source.vocabulary
    found = state.flatten().tolist() if vocabulary is None else vocabulary.decode(state)[0]
    return found if not isinstance(found, list) else found[0] if len(found) == 1 else tuple(found)
