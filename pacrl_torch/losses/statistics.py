"""The one pass over a sample that the plug-in loss needs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bellman.moments import Moments
from ..bellman.sums import SMALL, KeptRows, Sums, for_each_action, sums_of_moments, sums_of_rows
from ..bellman.windows import windows
from ..certificates.sample import Sample
from ..data.episodes import Episodes
from ..data.source import TransitionStream
from ..features.base import BLOCK_ENTRIES, MAX_DENSE_FEATURES, FeatureMap
from ..features.discrete import StateAction, as_indices
from ..features.rows import DenseRows, Rows

ROWS_PER_WEIGHT = 8  # beyond this, moments are quicker to work with than the rows themselves
MOST_NUMBERS = 2**27  # in the rows that are kept
SEVERAL_STEPS = 1.5  # with fewer in the mean episode, its return only repeats its first step
MAX_LOCATED = 64  # coordinates of an observation that are used to locate a callable's features

Policy = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Statistics:
    """All that the fit knows of the data and of the features of a state.

    Attributes:
        sums: over the `weights`, of every step's temporal difference; then, if episodes have
            several steps, of the returns from first states to the end of the log.
        used: the features that the data shows.
        actions: how many copies of the features there are; 1 without a target policy.
        sizes: the usual magnitude of each feature where it is not 0.
        centres, roughness: as a `FeatureMap` gives them. A callable is located from the data.
        constant: weights whose value is about 1; zeros if none are known.
        tabular: whether each state has one feature.
    """

    sums: list[Sums]
    used: Tensor
    actions: int
    sizes: Tensor
    centres: Tensor | None
    roughness: Tensor | None
    constant: Tensor
    tabular: bool

    @cached_property
    def weights(self) -> Tensor:
        """The numbers of the weights in use: those of the used features, for each action."""
        return for_each_action(self.used, len(self.sizes), self.actions)


class _Block(NamedTuple):
    """Some targets of one kind. Where it is not ``counted``, only its shapes matter."""

    kind: int
    counted: bool
    states: Tensor
    actions: Tensor
    following: Tensor
    returns: Tensor
    discounts: Tensor


def gather_statistics(
    sample: Sample, features: FeatureMap, *, policy: Policy | None, horizon: int, every: bool
) -> Statistics:
    """Read all batches and processes. With ``policy``, the features are `StateAction`.

    With ``every``, features count as used even if the data never shows them.
    """
    actions, plain = 1, features
    if policy is not None:
        assert isinstance(features, StateAction)
        actions, plain = features.actions, features.features
    blocks = _targets(sample, features, policy, horizon)
    centres, roughness, places = plain.centres, plain.roughness, []

    def encode(block: _Block) -> Rows:
        rows, count = _encoded(plain, block.states), len(block.returns)
        if centres is None and roughness is None and block.kind == 0:
            places.append(_places(rows[:count], block.states[:count]) * block.counted)
            places[:] = [sum(places[1:], places[0])]
        return rows

    def held_once(block: _Block) -> KeptRows:
        states, following = block.states, block.following
        own = (following != states.roll(-1, 0)).reshape(len(states), -1).any(1)
        numbers = torch.arange(1, len(states) + 1, device=own.device) % len(states)
        ends = torch.where(own, len(states) + own.cumsum(0) - 1, numbers)
        rows = encode(block._replace(states=torch.cat([states, following[own]])))
        found = KeptRows(rows, ends, block.returns, block.discounts)
        if policy is None:
            return found
        taken = as_indices(block.actions, actions, "action")
        return found._replace(taken=taken, shares=policy(following))

    every = every or not plain.sparse
    if _keeps_rows(sample.census.rows, plain, actions):
        kinds = [held_once(block) for block in _joined(blocks, sample.source)]
        used, sums = sums_of_rows(kinds, every=every)
    else:
        moments = _moments(sample.source, blocks, encode, features, policy)
        used, sums = sums_of_moments(moments, actions, every=every)
        places = [sample.source.total(part) for part in places]
    sizes = sums[0].phi.new_ones(1).expand(plain.size)
    if places:
        sizes, centres = _locate(places[0])
    centres, roughness, constant = (
        None if part is None else part.to(sizes) for part in (centres, roughness, plain.constant)
    )
    if constant is None:
        constant = _equal_weights(sums[0], sizes, used)
    return Statistics(
        sums,
        used,
        actions,
        sizes,
        centres,
        roughness,
        constant,
        plain.sparse and plain.entries == 1,
    )


def step_moments(sample: Sample, features: FeatureMap) -> Moments:
    """The moments of the one-step temporal differences, over all batches and processes."""
    steps = (block for block in _targets(sample, features, None, 1) if block.kind == 0)
    return _moments(sample.source, steps, lambda b: features.encode(b.states), features, None)[0]


def _keeps_rows(rows: int, features: FeatureMap, actions: int) -> bool:
    """Whether the rows are cheaper than their moments. The fit is the same either way."""
    size = features.size * actions
    if not features.sparse and size > MAX_DENSE_FEATURES:
        return True
    if size <= SMALL or rows * (2 * features.entries + actions) > MOST_NUMBERS:
        return False
    table = features.entries * actions == 1  # whose moments are no larger than its rows
    return rows <= size * (1 if table else ROWS_PER_WEIGHT * actions)


def _encoded(features: FeatureMap, states: Tensor) -> Rows:
    """`FeatureMap.encode`, a block at a time."""
    if features.sparse or len(states) <= features.block:
        return features.encode(states)
    matrix = states.new_empty(len(states), features.size, dtype=torch.float64)
    for rows, part in zip(matrix.split(features.block), states.split(features.block), strict=True):
        rows.copy_(features.encode(part).dense())
    return DenseRows(matrix)


def _targets(
    sample: Sample, features: FeatureMap, policy: Policy | None, horizon: int
) -> Iterator[_Block]:
    gamma, census = sample.declared.gamma, sample.census
    several = census.rows > SEVERAL_STEPS * census.episodes or sample.windows is not None
    stride = math.ceil(1 / (1 - gamma)) if sample.declared.stationary else None
    for episodes, counted in _batches(sample):
        data = episodes.data
        kinds: list[Iterator[tuple[Any, ...]]] = [_blocks(episodes, features, gamma, horizon)]
        actions = data.rewards if policy is None or data.actions is None else data.actions
        if policy is None and gamma > 0 and several:
            kinds.append(_returns(episodes, features, gamma, stride))
        for kind, cuts in enumerate(kinds):
            for first, last, *targets in cuts:
                states, following = data.observations[first], data.next_observations[last]
                yield _Block(kind, counted, states, actions[first], following, *targets)


def _joined(blocks: Iterator[_Block], source: TransitionStream) -> Iterator[_Block]:
    """One block of each kind, with the rows of all processes."""
    every = list(blocks)
    for kind in sorted({block.kind for block in every}):
        own = [block for block in every if block.kind == kind]
        columns = (torch.cat(parts) for parts in zip(*(block[2:] for block in own), strict=True))
        yield _Block(kind, True, *(source.gather(c if own[0].counted else c[:0]) for c in columns))


def _moments(
    source: TransitionStream,
    blocks: Iterator[_Block],
    encode: Callable[[_Block], Rows],
    features: FeatureMap,
    policy: Policy | None,
) -> Sequence[Moments]:
    """Those of each kind, summed over the blocks of all processes."""
    sparse, totals = features.sparse and features.size > 2 * SMALL, dict[int, Moments]()
    for block in blocks:
        rows = encode(block)
        if isinstance(features, StateAction) and policy is not None:
            rows = features.place(rows, block.actions)
            ends = features.expected(block.following, policy(block.following))
        else:
            ends = features.encode(block.following)
        found = Moments.of(rows, ends, block.returns, block.discounts, sparse=sparse)
        if not block.counted:
            found = Moments(*(part * 0 for part in vars(found).values()))
        totals[block.kind] = totals[block.kind] + found if block.kind in totals else found
    return [_total(source, each) for each in totals.values()]


def _equal_weights(steps: Sums, sizes: Tensor, used: Tensor) -> Tensor:
    """The multiple of 1/``sizes`` that gives values near 1, as with tiles and bumps; or zeros.

    Unlike a fit, it serves unvisited states too.
    """
    weights = (1 / sizes[used]).repeat(len(steps.phi) // len(used))
    share = (steps.phi @ weights / steps.energy(weights)).nan_to_num(0, 0, 0)
    return share * (share * (steps.phi @ weights) > 0.8 * steps.count) / sizes


def _batches(sample: Sample) -> Iterator[tuple[Episodes, bool]]:
    """Each batch and whether it counts. A process with none must still add zeros to each sum."""
    empty = True
    for episodes in sample.batches():
        empty = False
        yield anchored(episodes, sample), True
    if empty:
        yield sample.example, False


def anchored(episodes: Episodes, sample: Sample) -> Episodes:
    """If no log reaches a finite horizon, nothing says what the last logged states are worth.

    Their episodes then end with the return of a process that keeps the log's mean reward and rate
    of termination for the steps that are left.
    """
    census, horizon = sample.census, sample.declared.finite_horizon
    if horizon is None or census.longest == horizon:
        return episodes
    gamma, data, ends = sample.declared.gamma, episodes.data[:], episodes.ends
    kept = gamma * (1 - census.terminated / census.rows)
    left = (horizon - episodes.lengths).double() * ~episodes.terminated
    span = left if kept == 1 else (1 - kept**left) / (1 - kept)
    data.rewards = data.rewards.index_add(0, ends, gamma * span * census.rewards / census.rows)
    data.terminations = data.terminations.index_fill(0, ends, True)
    return replace(episodes, data=data)


def _blocks(
    episodes: Episodes, features: FeatureMap, gamma: float, horizon: int
) -> Iterator[tuple[slice, slice | Tensor, Tensor, Tensor]]:
    """The first and last rows, returns and discounts of a window from every row."""
    data = episodes.data
    cut = None if horizon == 1 else windows(episodes, gamma=gamma, horizon=horizon, every_step=True)
    for start in range(0, len(data), features.block):
        rows = slice(start, start + features.block)
        if cut is None:
            yield rows, rows, data.rewards[rows], gamma * (~data.terminations[rows]).double()
        else:
            yield rows, cut.last[rows], cut.returns[rows], cut.discounts[rows]


def _returns(
    episodes: Episodes, features: FeatureMap, gamma: float, stride: int | None
) -> Iterator[tuple[Tensor, ...]]:
    """The same for windows to the end of the log: from first states, and every ``stride`` steps.

    Later states of a stationary episode are as good as first ones.
    """
    if stride is None or stride >= int(episodes.lengths.max()):
        parts = [episodes.starts, episodes.ends, *episodes.returns(gamma)]
    else:
        cut = windows(episodes, gamma=gamma, horizon=None, every_step=True)
        chosen = episodes.steps % stride == 0
        parts = [part[chosen] for part in (cut.first, cut.last, cut.returns, cut.discounts)]
    return zip(*(part.split(features.block) for part in parts), strict=True)


def _total(source: TransitionStream, moments: Moments) -> Moments:
    def total(part: Tensor) -> Tensor:
        if not part.is_sparse:
            return source.total(part)
        part = part.coalesce()
        indices, values = source.gather(part.indices().T).T, source.gather(part.values())
        joined = torch.sparse_coo_tensor(indices, values, part.shape, check_invariants=False)
        return joined.coalesce()

    count, *parts = vars(moments).values()
    return Moments(int(source.total(moments.y_y.new_tensor(count))), *map(total, parts))


def _places(rows: Rows, states: Tensor) -> Tensor:
    """(d, 2 + k) Σφ⁴, Σφ² and Σφ²x."""
    points = states.reshape(len(states), -1)[:, :MAX_LOCATED].double()
    total, block = points.new_zeros(rows.size, 2 + points.shape[1]), BLOCK_ENTRIES // rows.entries
    for start in range(0, len(rows), block):
        squares, part = rows[start : start + block].squared(), points[start : start + block]
        ones = torch.ones_like(part[:, :1])
        total[:, :1] += squares.squared().transposed_times(ones)
        total[:, 1:] += squares.transposed_times(torch.cat([ones, part], 1))
    return total


def _locate(places: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each feature's size, and its mean observation, with coordinates standardised."""
    fourth, mass, moments = places[:, 0], places[:, 1], places[:, 2:]
    seen = fourth > 1e-280
    if not seen.any():
        return torch.ones_like(mass), None
    sizes = (fourth / mass).sqrt()
    middle = moments.sum(0) / mass.sum()
    centres = torch.where(seen[:, None], moments / mass[:, None], middle) - middle
    spread = centres.std(0, correction=0).clamp(min=1e-13 * middle.abs() + 1e-150)
    return sizes.where(seen, sizes[seen].median()), centres / spread
