"""A four-dimensional surrogate of a seizing brain slice. It reads no data."""

from itertools import product

import numpy as np

from ..features.base import FeatureMap
from ..features.smooth import RadialFeatures
from .stimulation import SOURCE_RATE, STEPS_PER_SECOND, StimulatedSlice

LOW = np.array([-1.6, -0.25, 0.0, -1.5])
HIGH = np.array([1.6, 1.25, 1.0, 1.5])
NOISE = np.array([0.07, 0.003, 0.0, 0.1])
ADAPTATION_RATE = 0.05

# Change of excitability in a step, without stimulation and for each Hz of it. These four numbers
# were fitted to the share and the length of seizures at 0, 1 and 2 Hz, and to nothing else.
RECOVERY = (0.000835, 0.00031)
DEPLETION = (0.00312, 0.00437)


class EpilepsySurrogate(StimulatedSlice):
    """A noisy relaxation oscillator whose seizures come and go like those of a rat slice.

    It is a surrogate: it matches six summary statistics of `RecordedEpilepsy` and is no model of
    tissue. The coordinates, before the clock:

    | coordinate | behaviour |
    |---|---|
    | activity | rests in one of two wells; the slice is in seizure while it is positive |
    | excitability | tilts the wells; recovers slowly at rest and is used up in a seizure |
    | adaptation | a running mean of the pulses; speeds up both recovery and depletion |
    | field potential | kicked by pulses, noisier in a seizure; feeds the activity |

    Args:
        rate: pulses a second. The prior comes from 1; the paper's targets are 2 and 0.
        gamma: the discount.
    """

    true_value_rollouts = 16

    def __init__(self, *, rate: int = 2, gamma: float = 0.8) -> None:
        super().__init__(LOW, HIGH, rate=rate, gamma=gamma)

    def initial(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return generator.uniform([-1.2, 0.1, 0, 0], [0.3, 0.9, 0, 0], (count, 4))

    def move(
        self, coordinates: np.ndarray, pulses: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        activity, excitability, adaptation, potential = coordinates.T
        seizing, felt_rate = self.seizing(coordinates), STEPS_PER_SECOND * adaptation
        recovery = RECOVERY[0] + RECOVERY[1] * felt_rate
        depletion = DEPLETION[0] + DEPLETION[1] * felt_rate
        tilt = 0.8 * (excitability - 0.5) + 0.1 * potential
        moved = generator.standard_normal(coordinates.shape) * NOISE
        moved[:, 0] += activity + 0.4 * (activity * (1 - activity * activity) + tilt)
        moved[:, 1] += excitability + np.where(seizing, -depletion, recovery)
        moved[:, 2] += adaptation + ADAPTATION_RATE * (pulses - adaptation)
        moved[:, 3] = moved[:, 3] * (1 + 2 * seizing) - 0.5 * potential + 0.3 * pulses
        return moved

    def seizing(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates[:, 0] > 0

    def features(self) -> FeatureMap:
        """108 radial features on a grid over activity, excitability and adaptation."""
        axes = np.linspace(-1.2, 1.2, 9), np.linspace(0, 1, 4), np.linspace(0, 0.4, 3)
        centres = [(*point, 0.0, 2.0) for point in product(*axes)]
        # Wide enough along the field potential and the clock to ignore them.
        return RadialFeatures(centres, [0.3, 0.35, 0.2, 100.0, 100.0])

    def source(self) -> "EpilepsySurrogate":
        """The same surrogate under the 1 Hz policy."""
        return EpilepsySurrogate(rate=SOURCE_RATE, gamma=self.gamma)
