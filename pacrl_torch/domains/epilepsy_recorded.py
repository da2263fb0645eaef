"""A nearest-neighbour model of a seizing slice, on recordings that the user supplies."""

from pathlib import Path

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.spatial import cKDTree

from ..features.base import FeatureMap
from ..features.smooth import RadialFeatures
from .stimulation import SOURCE_RATE, StimulatedSlice

FILES = ("test_features.dat", "test_labels.dat", "test_stimulation.dat")
WHERE_TO_GET = (
    "The recordings are not distributed with this package. Take the folder "
    "pyrl/environments/configs/neurostim from https://github.com/amarack/python-rl (GPL-3.0, "
    "commit a1c1f5bc) and pass it as recordings= (domain.recordings=FOLDER on the command line)."
)
SEIZURE_LABEL = 3
PULSE_SIZE = 0.02
RELATIVE_NOISE = 1e-5
FEATURE_COUNT = 128


class RecordedEpilepsy(StimulatedSlice):
    """Follows the recorded field potentials from whichever recorded point is nearest.

    With F the table of points in time order, i the row nearest to x and u the direction of a
    pulse, x' = x + F[i + 1] - F[i] + 0.02 · pulse · u + noise. The slice is in seizure when its
    nearest row is labelled so.

    Args:
        recordings: the folder that holds test_features.dat, test_labels.dat and
            test_stimulation.dat. Without it, the error says where to get them.
        rate: pulses a second. The prior comes from 1; the paper's targets are 2 and 0.
        gamma: the discount.
    """

    # The noise is tiny; it matters only where it changes the nearest row.
    true_value_rollouts = 2

    def __init__(
        self, recordings: str | Path | None = None, *, rate: int = 2, gamma: float = 0.8
    ) -> None:
        if recordings is None:
            raise ValueError(WHERE_TO_GET)
        self.recordings = Path(recordings).expanduser()
        self._points, self._seizure, self._pulse = _read(self.recordings)
        self._changes = np.roll(self._points, -1, axis=0) - self._points
        self._noise = RELATIVE_NOISE * np.abs(self._changes).mean(axis=0)
        self._tree = cKDTree(self._points)
        # Runs stay close to the recorded points, so this box never has to hold them back.
        margin = np.ptp(self._points, axis=0) / 4
        low, high = self._points.min(axis=0) - margin, self._points.max(axis=0) + margin
        super().__init__(low, high, rate=rate, gamma=gamma)

    def initial(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return self._points[generator.integers(len(self._points), size=(2, count))].mean(axis=0)

    def move(
        self, coordinates: np.ndarray, pulses: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        change = self._changes[self._tree.query(coordinates)[1]]
        noise = self._noise * generator.uniform(0, 2, coordinates.shape)
        return coordinates + change + PULSE_SIZE * pulses[:, None] * self._pulse + noise

    def seizing(self, coordinates: np.ndarray) -> np.ndarray:
        return self._seizure[self._tree.query(coordinates)[1]]

    def features(self) -> FeatureMap:
        """128 radial features at k-means centres of the recorded points. They ignore the clock."""
        rows = np.linspace(0, len(self._points) - 1, min(FEATURE_COUNT, len(self._points)))
        centres, _ = kmeans2(self._points, self._points[rows.astype(int)], iter=20, minit="matrix")
        spacing = np.median(cKDTree(centres).query(centres, k=[2])[0])
        width = np.append(np.full(centres.shape[1], 2 * spacing), 100.0)
        centres = np.column_stack([centres, np.full(len(centres), 2.0)])
        return RadialFeatures(centres, width)

    def source(self) -> "RecordedEpilepsy":
        """The same recordings under the 1 Hz policy."""
        return RecordedEpilepsy(self.recordings, rate=SOURCE_RATE, gamma=self.gamma)


def _read(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points, whether each is a seizure, and the direction of a pulse."""
    tables = []
    for name in FILES:
        if not (folder / name).is_file():
            raise ValueError(f"{folder} has no {name}. {WHERE_TO_GET}")
        try:
            tables.append(np.loadtxt(folder / name, ndmin=2))
        except ValueError as error:
            raise ValueError(f"{folder / name} is not a table of numbers: {error}") from error
        if tables[-1].size == 0 or not np.isfinite(tables[-1]).all():
            raise ValueError(f"{folder / name} must hold finite numbers. {WHERE_TO_GET}")
    points, labels, pulse = tables
    if len(labels) != len(points) or pulse.size != points.shape[1]:
        raise ValueError(
            f"The files in {folder} do not belong together: points {points.shape}, "
            f"labels {labels.shape}, pulse {pulse.shape}. {WHERE_TO_GET}"
        )
    return points, labels[:, -1] == SEIZURE_LABEL, pulse.ravel()
