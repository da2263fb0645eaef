"""Signs that the units are not independent. Each check returns its reason, or None."""

import numpy as np

from ..bounds.evidence import DECISIVE, one_sided, pooled, too_equal, too_regular, too_small
from ..data.fingerprint import align, repeats
from ..data.hashing import mix
from ..data.survey import FEW_UNITS, Columns, Survey

_FEW_STATES = 24
_RIVALS = 15  # later units whose first state competes with that of the next one


def chunks(survey: Survey) -> str | None:
    """Episodes that are pieces of a longer run: one begins where, or near where, another ended."""
    if survey.swept and survey.tables["firsts"][0, 1] > 1:
        return None
    by_id, by_row = survey.heads
    in_order = []
    for head in [by_id] if np.array_equal(by_id["first"], by_row["first"]) else [by_id, by_row]:
        # After a termination, loggers harmlessly store the next first state as the final one.
        moved_on = (head["last"][:-2] != head["first"][1:-1]).any(1)
        for ends in (head["open"][:-2], ~head["open"][:-2] & moved_on):
            in_order += [_follow_on(survey, head, np.flatnonzero(ends))] if ends.any() else []
    unordered = survey.sample["open"].any() and not survey.swept
    if pooled(in_order) < DECISIVE and not (unordered and _balanced(survey) > DECISIVE):
        return None
    return (
        "episodes begin where others were cut off, so they are chunks of longer runs and not "
        "independent. Pass cluster_ids that name each run. If the runs are few and long, declare "
        "mixing_time or forgetting_time, best with one episode_ids value for each whole run"
    )


def copies(survey: Survey, *, long_runs: bool) -> str | None:
    """Episodes, or first states, that recur in fixed multiples or in the same order."""
    if survey.swept or (survey.units < FEW_UNITS and not long_runs):
        return None
    counts = {name: table[:, 1] for name, table in survey.tables.items()}
    # Workers that log one after another repeat a sequence. Those that take turns stretch one.
    # A short period, or one stretch throughout, is a table that was written by hand.
    in_a_row = repeats(survey.sequence)[1][:-1]
    stretched = len(in_a_row) > 16 and np.gcd.reduce(in_a_row) > 1 and len(set(in_a_row)) > 2
    replayed = len(counts["runs"]) > 16 and counts["runs"].max() > 1
    if stretched or replayed or too_regular(counts["episodes"]) > DECISIVE:
        return (
            "episodes are copies of one another, as when workers share a seed or a file is read "
            "twice. Keep one of each, and give each worker its own seed; or give the copies one "
            "value of cluster_ids"
        )
    if not long_runs and too_regular(counts["firsts"]) > DECISIVE:
        return (
            "first states recur in fixed multiples, so the episodes are not independent. If each "
            "was drawn once and rolled out several times, pass group_ids; if workers shared a "
            "seed, give the episodes from one first state one value of cluster_ids"
        )
    return None


def groups_by_state(survey: Survey) -> str | None:
    """Groups that were formed afterwards: unequal ones, no two of which share a first state.

    Independent draws from few states would repeat one. The states are few if they fill a grid, or
    if the episodes keep ending in one another's first states.
    """
    sample = survey.sample
    sizes, first, after = sample["size"], sample["keys"][:, 0], sample["keys"][:, 1]
    if not survey.grouped or survey.tables["firsts"][:, 1].max() > 1:
        return None
    revisits = np.isin(after[after != first], first)
    states = min(survey.lattice, len(first) * (len(revisits) + 1) / max(revisits.sum(), 1e-9))
    all_apart = np.log1p(-np.arange(len(first)) / max(states, len(first))).sum()
    if sizes.max() <= max(1.25 * sizes.min(), sizes.min() + 1) or -all_apart < DECISIVE:
        return None
    return (
        "group_ids gathers all the episodes of each first state, which would count a rare state as "
        "much as a common one. Leave group_ids out: it is for a state that was drawn once and then "
        "rolled out several times"
    )


def sized_by_outcome(survey: Survey) -> str | None:
    """Clusters or groups that stop on an outcome, which their mean then counts too much.

    Two signs must agree. Last episodes differ from their units' first ones, which no lasting trait
    of a unit explains. They also differ from episodes that came as late and were followed by
    another, which no trend explains.
    """
    members = survey.members
    before, last = members["before"], members["after"] == 0
    if last.all():
        return None
    surprises, within = _surprises(survey, members)
    if before.max() == 1:  # two episodes cannot tell a stop from a trait with a trend, so be safe
        within = surprises
    latest = within[last & (before > 0)]
    changes = latest - within[~last & (before == 0)][: len(latest)]  # the sample may cut a unit
    stops = _centred(last[:, None].astype(float), before) * _centred(surprises, before)
    if pooled(np.minimum(one_sided(changes), one_sided(stops))) < DECISIVE:
        return None
    return (
        "an episode's outcome predicts whether its cluster or group has another, as when patients "
        "leave after a cure or a death, so the mean of a cluster's episodes is biased. Keep only "
        "the first episode of each; or, if each continues the one before, give them one "
        "episode_ids value"
    )


def _surprises(survey: Survey, members: Columns) -> tuple[np.ndarray, np.ndarray]:
    """(episodes, outcomes) ranks in [0, 1], less what first states explain; and the units too."""
    columns = [(np.sort(outcome), outcome) for outcome in members["outcomes"].T]
    ranks = np.stack([ordered.searchsorted(own) / len(own) for ordered, own in columns], 1)
    ranks = within = ranks / ranks.max(0).clip(min=1e-9)
    for cells in (*survey.partitions(members["first"]), members["key"]):
        ranks = _centred(ranks, cells, fewest=8)
        within = _centred(_centred(within, members["order"]), cells, fewest=8)
    return ranks, within


def _centred(values: np.ndarray, cells: np.ndarray, *, fewest: int = 1) -> np.ndarray:
    """(n, k) values less their cell's mean, in the cells that hold at least ``fewest``."""
    _, cells, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(cells, column) / sizes for column in values.T], 1)
    return np.asarray(values - (means * (sizes >= fewest)[:, None])[cells])


def _balanced(survey: Survey) -> float:
    """Evidence that as many units begin in each cell as are cut off there, in whatever order."""
    tables = [survey.tables[name] for name in ("firsts", "lasts", "loops")]
    (firsts, lasts, loops), sample = align(tables), survey.sample
    if len(firsts) <= _FEW_STATES:  # then their counts are better judged together
        states = np.union1d(tables[0][:, 0], tables[1][:, 0])
        origins, goals = sample["ends"].T[:, :, None] == states
        moves = (goals & sample["open"][:, None]) - origins.astype(float)
        return too_small(lasts - firsts, moves.T @ moves * survey.units / len(moves))
    grids = survey.partitions(np.concatenate([sample["first"], sample["last"]]))
    near = too_equal(*crossings(grids, sample["open"]), cells_per_unit=2)
    return pooled([too_equal(firsts - loops, lasts - loops, cells_per_unit=2), near])


def crossings(grids: np.ndarray, arrives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(grids, cells) arrivals and departures, from the cells of n origins and then of n goals."""
    origins, goals = np.split(grids.astype(np.int32), 2, axis=1)
    moves = origins != goals
    # Sorting brings the events of a cell together. Their last two bits say what happened.
    events = np.hstack([(2 * goals + (moves & arrives)) * 2, 4 * origins + (moves | ~arrives)])
    events.sort()
    cells = (np.diff(events >> 2, prepend=0) > 0).cumsum(1)
    size = cells.max() + 1
    places = (cells + size * np.arange(len(grids))[:, None]) * 4 + (events & 3)
    counts = np.bincount(places.ravel(), minlength=4 * size * len(grids)).reshape(-1, size, 4)
    return counts[..., 2], counts[..., 1]


def _follow_on(survey: Survey, head: Columns, units: np.ndarray) -> float:
    """Evidence that the next unit begins nearer to the end of each of ``units`` than later ones.

    Given the units so far, the next is any of the rest, so its rank among rivals is uniform.
    """
    first, last = (survey.place(head[name]).T.astype(np.float32) for name in ("first", "last"))
    draws = mix(np.arange(_RIVALS * len(units))).reshape(_RIVALS, -1)
    later = units + 2 + draws % (len(head["open"]) - units - 2)
    others = np.vstack([units + 1, (units - 1).clip(min=0), units, units + 2, later])
    apart = np.abs(first.take(others, 1) - last[:, None, units])
    odds = np.exp(-np.array([[0.03], [0.2], [1.0]]) * np.arange(_RIVALS + 1))
    below = np.pad(odds / odds.mean(1, keepdims=True), ((0, 0), (1, 0))).cumsum(1)
    evidence = []
    for distances in [apart.sum(0), *apart]:  # a coordinate such as the goal may jump
        wins, losses = distances[1:] > distances[0], distances[1:] < distances[0]
        # Sorted units are near their neighbours too, but the next one does not stand out.
        won, lost = wins[:3].sum(1), losses[:3].sum(1)
        if not (won - lost > 2.5 * np.sqrt(won + lost) * (lost > 0)).all():
            evidence.append(0.0)
            continue
        best, worst = losses[3:].sum(0), _RIVALS + 1 - wins[3:].sum(0)
        wealth = 0.1 + 0.9 * (below[:, worst] - below[:, best]) / (worst - best)
        evidence.append(pooled(np.log(wealth).sum(1)))
    return pooled(evidence)
