"""Find the trajectories in a batch of rows, and the independent units that they form."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .hashing import row_keys
from .transitions import Transitions
from .units import UnitMembers

_ROUNDING = 1e-5  # under declared ids, two copies of a state may differ by this share of its scale
JOIN_REMEDY = (
    "If episodes end at their truncations, give them episode_ids, or load with time_limit=N where "
    "they are cut off after N steps."
)


@dataclass(frozen=True)
class Episodes(UnitMembers):
    """The trajectories of a batch. Positions refer to ``data``, which holds them end to end.

    Attributes:
        data: the rows in episode order. Episodes of one unit are adjacent.
        order: (n,) the original row at each position.
        starts, lengths: (episodes,) first position and number of steps.
        unknown: why the units are not known to be independent, or None. If it is set, the
            episodes are merely runs of rows that chain.
        joined: how many truncated episodes went on in the next row, and were joined to it.
        ambiguous: how many of those joints are at a state where other episodes begin, and so
            may be a restart that landed there by chance.
    """

    data: Transitions
    order: Tensor
    starts: Tensor
    lengths: Tensor
    units: Tensor
    unknown: str | None = None
    joined: int = 0
    ambiguous: int = 0

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def ends(self) -> Tensor:
        """(episodes,) the last position of each episode."""
        return self.starts + self.lengths - 1

    @cached_property
    def terminated(self) -> Tensor:
        """(episodes,) whether the task itself ended."""
        return self.data.terminations[self.ends]

    @cached_property
    def owner(self) -> Tensor:
        """(n,) the episode of each position."""
        return torch.repeat_interleave(self.lengths, output_size=len(self.data))

    @cached_property
    def steps(self) -> Tensor:
        """(n,) the number of earlier steps in each position's episode."""
        return _counting(torch.zeros_like(self.starts), self.lengths)

    @cached_property
    def remaining(self) -> Tensor:
        """(n,) the number of steps from each position on, its own included."""
        return self.lengths.index_select(0, self.owner) - self.steps

    @cached_property
    def lost_siblings(self) -> Tensor:  # type: ignore[override]
        counts = self.data.lost_siblings
        return torch.zeros_like(self.starts) if counts is None else counts[self.starts]

    @property
    def rows(self) -> Tensor:
        """(n,) the number of each position in messages: its row in the file, or in the arrays."""
        return self.order if self.data.file_rows is None else self.data.file_rows

    def returns(self, gamma: float, horizon: int | None = None) -> tuple[Tensor, Tensor]:
        """(episodes,) the discounted reward of the first steps, and the discount after them.

        At most ``horizon`` steps count. The discount is 0 after a termination.
        """
        longest, rewards = int(self.lengths.max()), self.data.rewards
        counted, decay = min(horizon or longest, longest), gamma ** np.arange(longest + 1.0)
        weights = (decay * (np.arange(longest + 1) < counted)).take(self.steps.numpy(force=True))
        sums = np.add.reduceat(weights * rewards.numpy(force=True), self.starts.numpy(force=True))
        discounts = (
            torch.from_numpy(decay).to(rewards).index_select(0, self.lengths.clamp(max=counted))
        )
        ended = self.terminated & (self.lengths <= counted)
        return torch.from_numpy(sums).to(rewards), discounts.masked_fill(ended, 0)

    def join_advice(self) -> str:
        """What to add to a refusal of these episodes, if any goes on after a truncation."""
        if not (self.data.truncations & (self.remaining > 1)).any():
            return ""
        return (
            " Rows that start where a truncated episode stopped were joined to it, which may be "
            f"the cause. {JOIN_REMEDY}"
        )

    def cut(self, starts: Tensor, lengths: Tensor, units: Tensor) -> "Episodes":
        """Return the given stretches of positions, each within one episode, as episodes."""
        offsets = lengths.cumsum(0) - lengths
        rows = _counting(starts, lengths)
        data, order = self.data.take(rows), self.order.index_select(0, rows)
        return Episodes(data, order, offsets, lengths, units, self.unknown)

    def select(self, chosen: Tensor) -> "Episodes":
        """Return the episodes that a mask or an index picks."""
        return self.cut(self.starts[chosen], self.lengths[chosen], self.units[chosen])


def find_episodes(data: Transitions) -> Episodes:
    """Delimit episodes by their ids or, without ids, by the end flags."""
    if len(data) == 0:
        raise ValueError("The data has no rows. Pass at least one transition.")
    order = torch.arange(len(data), device=data.rewards.device)
    unknown, joined, ambiguous = None, 0, 0
    keys = data.cluster_ids if data.episode_ids is None else data.episode_ids
    if keys is not None and _scattered(keys):
        order = keys.argsort(stable=True)
        data = data.take(order)
    rows = order if data.file_rows is None else data.file_rows
    if data.episode_ids is None:
        begins, unknown, joined, ambiguous = _delimit_by_flags(data, rows)
    else:
        begins = _delimit_by_ids(data, rows)
    starts = begins.nonzero().squeeze(1)
    lengths = starts.diff(append=starts.new_tensor([len(data)]))
    ids = data.unit_ids
    units = torch.arange(len(starts), device=starts.device) if ids is None else ids[starts]
    episodes = Episodes(data, order, starts, lengths, units, unknown, joined, ambiguous)
    return episodes if unknown else _gather_units(episodes)


def end_at(data: Transitions, steps: int | None) -> Transitions:
    """The same rows, in which a truncation after exactly so many steps is never joined across.

    Steps count from the flag before it, and failing that from the start of the joined episode.
    """
    if steps is None or data.unit_ids is not None or not (episodes := find_episodes(data)).joined:
        return data
    index, cut, last = episodes.order, data.truncations, episodes.remaining == 1

    def counted(ends: Tensor) -> Tensor:
        return index + 1 - (index * _after(ends[:-1])).cummax(0).values

    whole = cut & (counted(last | cut) == steps)
    closed = last | whole | whole.roll(-steps)  # so many steps also continue nothing
    data = data[:]
    data.closed = closed | (cut & (counted(closed) % steps == 0))
    return data


def _scattered(ids: Tensor) -> bool:
    """Whether some id's rows are not adjacent."""
    if not (ids[1:] < ids[:-1]).any():
        return False
    runs = ids.unique_consecutive()
    return len(runs.unique()) < len(runs)


def _after(breaks: Tensor) -> Tensor:
    """Mark the first entry, and each entry that follows a break."""
    return torch.cat([breaks.new_ones(1), breaks])


def _counting(firsts: Tensor, lengths: Tensor) -> Tensor:
    """Count up from each of ``firsts`` for so many steps, and lay the counts end to end."""
    offsets = lengths.cumsum(0) - lengths
    rises = lengths.new_ones(int(lengths.sum()) + 1)
    jumps = (firsts - offsets).diff(prepend=firsts.new_ones(1))
    return rises.index_add_(0, offsets, jumps).cumsum_(0)[:-1]


def _differ(first: Tensor, second: Tensor, *, rounding: float = 0.0) -> Tensor:
    unequal = first != second
    if rounding and first.is_floating_point() and len(first):
        unequal = (first - second).abs() > rounding * first.abs().amax(0)
    return unequal.flatten(1).any(1) if unequal.ndim > 1 else unequal


def _delimit_by_ids(data: Transitions, rows: Tensor) -> Tensor:
    assert data.episode_ids is not None
    same = data.episode_ids[1:] == data.episode_ids[:-1]
    after, before = data.next_observations[:-1], data.observations[1:]
    broken = same & _differ(after, before)
    if broken.any():
        broken &= _differ(after, before, rounding=_ROUNDING)
    for fault, cause in (
        (same & data.terminations[:-1], "follows a termination in"),
        (broken, "does not start at the next observation of"),
    ):
        if fault.any():
            at = int(fault.nonzero()[0])
            raise ValueError(
                f"Row {int(rows[at + 1])} {cause} row {int(rows[at])}, though both "
                "have the same episode_ids value. Give each trajectory its own id, also across "
                "files and batches, and keep its rows in order; or leave episode_ids out."
            )
    return _after(~same)


def _delimit_by_flags(data: Transitions, rows: Tensor) -> tuple[Tensor, str | None, int, int]:
    jumps = _differ(data.next_observations[:-1], data.observations[1:])
    terminated, truncated = data.terminations[:-1], data.truncations[:-1]
    if data.cluster_ids is not None:
        truncated = truncated | (data.cluster_ids[1:] != data.cluster_ids[:-1])
    breaks = jumps | terminated
    if data.closed is not None:
        breaks = breaks | data.closed[:-1]
    if data.unit_ids is not None:  # the units are named, so nothing needs to be joined
        breaks = breaks | truncated
    begins = _after(breaks)
    if (unexplained := jumps & ~terminated & ~truncated).any():
        above, row = rows[int(unexplained.nonzero()[0]) :][:2].tolist()
        reason = (
            f"row {row} does not continue row {above}, which has no end flag, so the "
            "independent units are unknown. Pass episode_ids; or load with episodes='chains' if an "
            "episode ends at each such break, or episodes='rows' if the rows are independent (on "
            "the command line, domain.episodes=chains)"
        )
        return begins, reason, 0, 0
    joints = data.observations[1:][truncated & ~breaks]
    if len(joints) == 0:
        return begins, None, 0, 0
    states = (part.cpu().double().numpy() for part in (joints, data.observations[begins]))
    joined, firsts = map(row_keys, states)
    return begins, None, len(joints), int(np.isin(joined, firsts).sum())


def _gather_units(episodes: Episodes) -> Episodes:
    """Bring the episodes of each group together, and then those of each cluster."""
    for kind in ("group", "cluster"):
        ids = episodes.data.group_ids if kind == "group" else episodes.data.cluster_ids
        if ids is None:
            continue
        own = ids[episodes.starts]
        if (mixed := ids != own[episodes.owner]).any():
            row = int(episodes.rows[mixed][0])
            raise ValueError(
                f"{kind}_ids changes within an episode, in row {row}. "
                f"Give all rows of an episode one {kind}, and each episode its own episode_ids "
                "value."
            )
        if (own[1:] < own[:-1]).any():
            own, order = own.sort(stable=True)
            episodes = episodes.select(order)
        if kind == "group":
            _check_groups(episodes, own[1:] == own[:-1])
    return episodes


def _check_groups(episodes: Episodes, same: Tensor) -> None:
    """``same`` marks the episodes after the first that share the group of the one before."""
    first = episodes.data.observations[episodes.starts]
    for apart, cause in (
        (_differ(first[1:], first[:-1]), "starts in another state"),
        (episodes.units[1:] != episodes.units[:-1], "is in another cluster"),
    ):
        if (same & apart).any():
            row = int(episodes.rows[episodes.starts[1:][same & apart][0]])
            raise ValueError(
                f"The episode that begins in row {row} {cause} than the rest of its group. "
                "group_ids is for rollouts from one first state; otherwise leave it out, or pass "
                "it as cluster_ids if its episodes merely depend on one another."
            )
