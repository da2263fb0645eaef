"""The tasks, sample sizes and kinds of prior on which transfer is measured."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...domains import worlds
from ...domains.base import Domain
from ...domains.epilepsy import EpilepsySurrogate
from ...domains.epilepsy_recorded import RecordedEpilepsy
from ...domains.mountain_car import MountainCar
from ...features.base import FeatureMap
from ...features.smooth import RadialFeatures
from ...features.tiles import TileCoding

SIZES = (30, 200, 1500, 10_000)
PRIORS = ("exact", "shifted", "rescaled", "half_right", "wrong", "absent")
# The paper's σ0 and σ̂. Every prior has this spread, so it says nothing of the prior's quality.
PAPER_STD = 0.1
# Tuning uses the seeds below this one; reported figures use those from here on.
REPORTING_SEED = 2000


@dataclass(frozen=True)
class Task:
    """A domain with its features.

    Attributes:
        domain: builds the domain, given the folder of recordings.
        length: steps in a trajectory; None for complete episodes.
        shift: the shifted prior adds this many standard deviations of V^π.
        scale: the rescaled prior multiplies V^π by this.
    """

    domain: Callable[[Path | None], Domain]
    length: int | None = 5
    shift: float = 1.0
    scale: float = 0.5
    features: Callable[[Domain], FeatureMap] = lambda domain: domain.features()
    needs_recordings: bool = False


@dataclass(frozen=True)
class Cell:
    """A task, the size of its sample, and one of `PRIORS` or the domain's own "source" prior."""

    task: str
    trajectories: int
    length: int | None
    prior: str

    def __str__(self) -> str:
        return f"{self.task} {self.trajectories}×{self.length or 'all'} {self.prior}"


def _episodic_chain(_: Path | None) -> Domain:
    return worlds.chain(16, episodic=True, policy=[[0.2, 0.8]] * 16, first="uniform")


SUITE_TASKS = {
    "surrogate_2hz": Task(lambda _: EpilepsySurrogate(rate=2), shift=-1),
    "surrogate_0hz": Task(lambda _: EpilepsySurrogate(rate=0), length=1, scale=1.5),
    "recorded_2hz": Task(
        lambda folder: RecordedEpilepsy(folder, rate=2), length=1, shift=-1, needs_recordings=True
    ),
    "recorded_0hz": Task(
        lambda folder: RecordedEpilepsy(folder, rate=0), scale=1.5, needs_recordings=True
    ),
    "ring": Task(lambda _: worlds.ring(20)),
    "chain": Task(
        _episodic_chain,
        length=None,
        scale=1.5,
        features=lambda domain: RadialFeatures.grid(domain.low, domain.high, 8),
    ),
    "grid": Task(lambda _: worlds.grid(15, goals=3), shift=-1),
    "random": Task(
        lambda _: worlds.random_mdp(50, actions=1, branching=2, gamma=0.8, reward_noise=0.2),
        length=2,
        scale=1.5,
    ),
    "hazard": Task(
        lambda _: worlds.hazard_ring(40),
        length=10,
        shift=-1,
        features=lambda domain: TileCoding(domain.low, domain.high, tilings=4, tiles=10),
    ),
}
TASKS = SUITE_TASKS | {
    "car_similar": Task(lambda _: MountainCar(task="doubled_force")),
    "car_different": Task(lambda _: MountainCar(task="altitude")),
}

SUITE = tuple(
    Cell(name, size, task.length, prior)
    for name, task in SUITE_TASKS.items()
    for size in SIZES
    for prior in PRIORS
)
TABLE_1 = tuple(Cell(task, 100, 5, "source") for task in ("car_similar", "car_different"))
TABLE_2 = tuple(
    Cell(f"{model}_{rate}hz", 10_000, 1, "source")
    for model in ("surrogate", "recorded")
    for rate in (2, 0)
)


def choose(
    cells: Sequence[Cell],
    *,
    tasks: Iterable[str] = (),
    sizes: Iterable[int] = (),
    priors: Iterable[str] = (),
) -> list[Cell]:
    """The cells that pass every filter. An empty filter passes all."""
    chosen = list(cells)
    filters: dict[str, set[object]] = {
        "task": set(tasks),
        "trajectories": set(sizes),
        "prior": set(priors),
    }
    for field, wanted in filters.items():
        known = {getattr(cell, field) for cell in cells}
        if unknown := wanted - known:
            raise ValueError(f"No cell has {field} in {unknown}. Choose from {sorted(known)}.")
        chosen = [cell for cell in chosen if not wanted or getattr(cell, field) in wanted]
    return chosen
