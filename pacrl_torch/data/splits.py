"""Splits that keep episodes whole."""

import torch
from torch import Tensor

from .checks import check_seed
from .episodes import find_episodes
from .transitions import Transitions

FEWEST_BLOCKS = 20


def row_blocks(data: Transitions) -> Tensor:
    """(n,) a block number for each row, from 0, such that blocks are close to independent.

    A block is an episode, or a group of them. Where there are fewer than 20, the long ones
    are cut into stretches of consecutive steps, so that a single long run can be split too.
    """
    episodes = find_episodes(data)
    _, units, sizes = episodes.units[episodes.owner].unique_consecutive(
        return_inverse=True, return_counts=True
    )
    steps = torch.arange(len(data), device=units.device) - (sizes.cumsum(0) - sizes)[units]
    longest = len(data) // FEWEST_BLOCKS if len(sizes) < FEWEST_BLOCKS else len(data)
    blocks = (steps % max(longest, 1) == 0).cumsum(0) - 1
    return torch.empty_like(blocks).scatter_(0, episodes.order, blocks)


def assign_folds(blocks: Tensor, folds: int, *, seed: int) -> Tensor:
    """(n,) a fold for each row. Blocks are dealt out in a random order."""
    generator = torch.Generator().manual_seed(check_seed(seed))
    order = torch.randperm(int(blocks.max()) + 1, generator=generator)
    return order.to(blocks.device)[blocks] % folds


def hold_out(
    data: Transitions, *, fraction: float = 0.5, seed: int = 0
) -> tuple[Transitions, Transitions]:
    """Split by episode into rows to train candidates on and rows to select them with.

    Args:
        data: The transitions. Fewer than 20 episodes are first cut into stretches.
        fraction: The share of the episodes that is held out for selection.
        seed: Fixes the split.
    """
    blocks = row_blocks(data)
    count = int(blocks.max()) + 1
    if not 0 < fraction < 1 or count < 2:
        raise ValueError("hold_out needs a fraction between 0 and 1, and at least 2 transitions.")
    held = assign_folds(blocks, count, seed=seed) < min(max(round(fraction * count), 1), count - 1)
    return _part(data, blocks, ~held), _part(data, blocks, held)


def _part(data: Transitions, blocks: Tensor, rows: Tensor) -> Transitions:
    """The chosen rows. Where a run was cut, each stretch becomes an episode of unknown unit."""
    part = data[rows]
    if len(find_episodes(data).units.unique()) <= blocks.max():
        part.episode_ids = part.group_ids = None
    return part
