"""Means over the episodes of each independent unit."""

from functools import cached_property
from typing import Literal

from torch import Tensor


class UnitMembers:
    """Episodes that are listed unit by unit.

    Attributes:
        units: (episodes,) the id of the independent unit: the cluster, else the group, else the
            episode.
        lost_siblings: (episodes,) how many episodes of the same unit left no transition.
    """

    units: Tensor
    lost_siblings: Tensor

    @cached_property
    def leads(self) -> Tensor:
        """(episodes,) whether an episode is the first of its unit."""
        return self.units.diff(prepend=self.units[:1] - 1) != 0

    @cached_property
    def grouping(self) -> tuple[Tensor, Tensor, Tensor]:
        """The id of each unit, the number of each episode's unit, and each unit's episodes."""
        return self.units.unique_consecutive(return_inverse=True, return_counts=True)

    def mean_by_unit(self, values: Tensor, *, lost: float | Literal["skip"]) -> Tensor:
        """(..., units) the mean of (..., episodes) values over each unit's episodes.

        ``lost`` stands in for each episode that the unit lost. Those that remain were chosen by
        their outcome, so a bound must pass the worst case, and only an estimate may pass "skip".
        """
        if self._all_single:
            return values
        _, owner, sizes = self.grouping
        totals = values.new_zeros(*values.shape[:-1], len(sizes)).index_add(-1, owner, values)
        if lost == "skip":
            return totals / sizes
        missing = self.lost_siblings[self.leads].to(totals.dtype)
        return (totals + lost * missing) / (sizes + missing)

    @cached_property
    def _all_single(self) -> bool:
        return bool(self.leads.all()) and not self.lost_siblings.any()
