"""Run a method on the suite's cells, and sum the errors up against the targets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean

import torch
from torch import Tensor

import pacrl_torch as pacrl

from .bench import Bench

# True values may be noisy, so an error below this share of their variance counts as that share.
RESOLUTION = 1e-4
Method = Callable[[Bench, pacrl.Transitions, pacrl.GaussianPrior | None, int], Tensor]


@dataclass(frozen=True)
class Cell:
    """Mean errors over the runs of one family, size and prior, as shares of the variance of V^π.

    ``paper`` and ``stronger`` have their best setting for the cell; ``stronger`` is the better of
    the paper's family and centred ridge LSTD. ``runs`` holds the method's own errors.
    """

    family: str
    size: int
    prior: str
    runs: tuple[float, ...]
    paper: float
    stronger: float

    @property
    def error(self) -> float:
        """The method's mean error."""
        return fmean(self.runs)


def whole(
    bench: Bench, data: pacrl.Transitions, prior: pacrl.GaussianPrior | None, seed: int
) -> Tensor:
    """`evaluate` with its defaults."""
    result = pacrl.evaluate(data, bench.family.features, prior=prior, seed=seed, **bench.options)
    return result.value(bench.truth.states)


def first_stage(
    bench: Bench, data: pacrl.Transitions, prior: pacrl.GaussianPrior | None, seed: int
) -> Tensor:
    """One uncertified descent on all the data."""
    loss = pacrl.PlugInLoss(data, bench.family.features, prior, **bench.options)
    pacrl.descend(loss, posterior := loss.posterior())
    return loss.features.values(bench.truth.states, posterior.mean.detach())


def measure(
    method: Method, benches: Mapping[str, Bench], runs: Mapping[int, int], priors: Sequence[str]
) -> list[Cell]:
    """``runs`` gives the number of samples of each size."""
    cells = []
    for name, bench in benches.items():
        variance = bench.truth.variance
        for size, count in runs.items():
            samples = [bench.sample(size, seed) for seed in range(count)]
            rivals = [bench.baselines(size, seed) for seed in range(count)]
            for kind in priors:
                values = [method(bench, d, bench.prior(kind), s) for s, d in enumerate(samples)]
                ours = (bench.errors(torch.stack(values, 1)) / variance).clamp(min=RESOLUTION)
                tables = (
                    torch.stack([r[f"{b} {kind}"] for r in rivals]) for b in ("paper", "ridge")
                )
                paper, ridge = (
                    float((t / variance).clamp(min=RESOLUTION).mean(0).min()) for t in tables
                )
                cells.append(Cell(name, size, kind, tuple(ours.tolist()), paper, min(paper, ridge)))
    return cells


def ratios(cells: Iterable[Cell]) -> list[float]:
    """Geometric means of the error, and of its ratio to each baseline's."""
    rows = [(cell.error, cell.error / cell.paper, cell.error / cell.stronger) for cell in cells]
    return [geometric_mean(column) for column in zip(*rows, strict=True)]


def without_prior(cells: Sequence[Cell]) -> list[tuple[Cell, float]]:
    """Each cell that has a prior, with the error of the same cell without one."""
    plain = {(cell.family, cell.size): cell.error for cell in cells if cell.prior == "none"}
    return [(cell, plain[cell.family, cell.size]) for cell in cells if cell.prior != "none"]
