"""Extremely randomised trees, grown a level at a time for all targets together."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Covariates, Predictor, Regressor, principal_axes, totals


@dataclass(frozen=True)
class _Level:
    """Each node's test, and the node of the next level that each outcome leads to."""

    columns: Tensor
    thresholds: Tensor
    children: Tensor

    def descend(self, table: Tensor, nodes: Tensor) -> Tensor:
        return self.children[_branch(table, nodes, self.columns, self.thresholds)]


class Trees(Regressor):
    """A forest whose splits are the best of a few random ones.

    It splits on observations, actions and the candidates' values. The targets share each tree's
    structure: splits are scored on the 4 widest axes of the standardised targets.

    Args:
        trees: The number of trees.
        depth: The most splits between a root and a leaf.
        leaf_size: The fewest rows in a leaf.
        tries: Random splits compared at each node.
    """

    def __init__(
        self, *, trees: int = 16, depth: int = 14, leaf_size: int = 10, tries: int = 6
    ) -> None:
        if min(trees, depth, leaf_size, tries) < 1:
            raise ValueError("trees, depth, leaf_size and tries must each be at least 1.")
        self.trees, self.depth, self.leaf_size, self.tries = trees, depth, leaf_size, tries

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        generator = torch.Generator().manual_seed(seed)
        actions = covariates.action_count()
        table = covariates.table(actions)
        scaled = principal_axes(targets, 4)(targets)
        forest = []
        for _ in range(self.trees):
            levels, leaves = self._grow(table, scaled, generator)
            sums, counts = totals(targets, leaves, int(leaves.max()) + 1)
            forest.append((levels, sums / counts[:, None]))

        def predict(new: Covariates) -> Tensor:
            table = new.table(actions)
            total = targets.new_zeros(len(new), targets.shape[1])
            for levels, means in forest:
                nodes = table.new_zeros(len(new), dtype=torch.int64)
                for level in levels:
                    nodes = level.descend(table, nodes)
                total += means[nodes]
            return total / len(forest)

        return predict

    def _grow(
        self, table: Tensor, targets: Tensor, generator: torch.Generator
    ) -> tuple[list[_Level], Tensor]:
        nodes = table.new_zeros(len(table), dtype=torch.int64)
        levels = []
        for _ in range(self.depth):
            columns, thresholds = self._best_splits(table, targets, nodes, generator)
            if thresholds.isinf().all():
                break
            used = torch.stack([torch.ones_like(columns), thresholds.isfinite().long()], dim=1)
            levels.append(_Level(columns, thresholds, used.flatten().cumsum(0) - 1))
            nodes = levels[-1].descend(table, nodes)
        return levels, nodes

    def _best_splits(
        self, table: Tensor, targets: Tensor, nodes: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """A column and a threshold for each node; an infinite threshold leaves it whole."""
        sizes, order = nodes.bincount(), nodes.argsort(stable=True)
        count, starts = len(sizes), sizes.cumsum(0) - sizes
        best_gain = table.new_full((count,), -1.0)
        best_columns, best_thresholds = torch.zeros_like(sizes), table.new_full((count,), torch.inf)
        for _ in range(self.tries):
            draws = torch.rand(2, count, generator=generator, dtype=torch.float64).to(table.device)
            columns = (draws[0] * table.shape[1]).long()
            thresholds = table[order[starts + (draws[1] * sizes).long()], columns]
            sums, counts = totals(targets, _branch(table, nodes, columns, thresholds), 2 * count)
            gain = (sums.square().sum(1) / counts.clamp_min(1)).view(count, 2).sum(1)
            better = (gain > best_gain) & (counts.view(count, 2).amin(1) >= self.leaf_size)
            best_gain = gain.where(better, best_gain)
            best_columns = columns.where(better, best_columns)
            best_thresholds = thresholds.where(better, best_thresholds)
        return best_columns, best_thresholds


def _branch(table: Tensor, nodes: Tensor, columns: Tensor, thresholds: Tensor) -> Tensor:
    return 2 * nodes + (table.gather(1, columns[nodes, None])[:, 0] > thresholds[nodes])
