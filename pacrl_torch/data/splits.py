"""Splits that keep the independent units whole, by a seeded hash of their ids."""

import torch
from torch import Tensor

from .checks import check_seed
from .episodes import find_episodes
from .hashing import hash_ids
from .transitions import Transitions

BLOCKS = 64  # units fall into blocks, and blocks into folds
FEWEST_STRETCHES = 20


def blocks(units: Tensor, seed: int) -> Tensor:
    """The block of each unit, from its id alone, so that every batch and process agrees."""
    return hash_ids(units, check_seed(seed)) % BLOCKS


def lost_ids(count: int, device: torch.device | None = None) -> Tensor:
    """Ids for ``count`` units that left no rows, and so have none."""
    return torch.arange(count, device=device) - 2**62


def fold_of(blocks: Tensor) -> Tensor:
    """The fold of each block, 0 or 1."""
    return blocks % 2


def split(data: Transitions, *, seed: int = 0) -> tuple[Transitions, Transitions]:
    """The two folds that `evaluate` makes of the data with this seed, each of whole units.

    Rows come in episode order, with ids that keep their units. Lost episodes are shared out.

    Example:
        >>> data = Transitions(observations=[0] * 9, next_observations=[0] * 9, rewards=[1] * 9,
        ...                    terminations=[1] * 9)
        >>> sum(len(fold) for fold in split(data))
        9
    """
    if not isinstance(data, Transitions):
        raise ValueError(f"data is a {type(data).__name__}. Pass Transitions, as from load(path).")
    episodes = find_episodes(data)
    folds = fold_of(blocks(episodes.units, seed))[episodes.owner]
    lost = fold_of(blocks(lost_ids(data.lost_episodes + episodes.ambiguous), seed))
    if folds.min() == folds.max():
        raise ValueError(
            f"All {len(episodes.units.unique())} independent units fall into one fold. Pass more "
            "episodes or another seed; hold_out also splits a single long run."
        )
    first, second = parts = [episodes.data[folds == fold] for fold in (0, 1)]
    for fold, part in enumerate(parts):
        part.lost_episodes = int((lost == fold).sum())
        if episodes.unknown is None and part.episode_ids is None:
            part.episode_ids = episodes.owner[folds == fold]
        elif episodes.unknown and not find_episodes(part).unknown:  # it could then be certified
            raise ValueError(f"The data cannot be split, since {episodes.unknown}.")
    return first, second


def row_blocks(data: Transitions) -> Tensor:
    """(n,) a number for each row, from 0, such that rows with different ones are about independent.

    It numbers the units. Where there are fewer than 20, the long ones are cut into stretches of
    consecutive steps, so that a single long run can be split too.
    """
    episodes = find_episodes(data)
    _, units, sizes = episodes.units[episodes.owner].unique_consecutive(
        return_inverse=True, return_counts=True
    )
    steps = torch.arange(len(data), device=units.device) - (sizes.cumsum(0) - sizes)[units]
    longest = len(data) // FEWEST_STRETCHES if len(sizes) < FEWEST_STRETCHES else len(data)
    numbers = (steps % max(longest, 1) == 0).cumsum(0) - 1
    return torch.empty_like(numbers).scatter_(0, episodes.order, numbers)


def assign_folds(numbers: Tensor, folds: int, *, seed: int) -> Tensor:
    """(n,) a fold for each row. The `row_blocks` are dealt out in the order of their hash."""
    every = torch.arange(int(numbers.max()) + 1, device=numbers.device)
    return hash_ids(every, check_seed(seed)).argsort().argsort()[numbers] % folds


def hold_out(
    data: Transitions, *, fraction: float = 0.5, seed: int = 0
) -> tuple[Transitions, Transitions]:
    """Split by episode into rows to train candidates on and rows to select them with.

    Args:
        data: The transitions. Fewer than 20 episodes are first cut into stretches, unless they
            have ``cluster_ids``.
        fraction: The share of the episodes that is held out for selection.
        seed: Fixes the split.
    """
    clusters = data.cluster_ids
    numbers = row_blocks(data) if clusters is None else clusters.unique(return_inverse=True)[1]
    count = int(numbers.max()) + 1
    if not 0 < fraction < 1 or count < 2:
        raise ValueError("hold_out needs a fraction between 0 and 1, and at least 2 transitions.")
    held = assign_folds(numbers, count, seed=seed) < min(max(round(fraction * count), 1), count - 1)
    parts = data[~held], data[held]
    if len(find_episodes(data).units.unique()) < count:
        for part in parts:  # each stretch becomes an episode of unknown unit
            part.episode_ids = part.group_ids = None
    return parts
