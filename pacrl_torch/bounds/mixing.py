"""How quickly a Markov chain forgets its past (Fard, Pineau and Szepesvári 2011, section 7.2).

Let d_k be the largest total variation between the laws of the state k steps after two starts, with
d_0 = 1. Γ_n is the upper-triangular n×n matrix with entries sqrt(d_(j-i)), and the forgetting time
is τ = sup_n ‖Γ_n‖². Since Γ_n is Toeplitz with non-negative entries, τ = (Σ_k sqrt(d_k))².
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..data.checks import check_at_least, check_count
from ..features.scaling import standardiser
from ..models.base import finite_copy

Simulator = Callable[[Tensor, torch.Generator], Tensor]

_ROUNDING = 1e-13  # total variations below this are floating-point noise
_APART = 1 - 1e-9


def dependence_norm(transition_matrix: Any, count: int) -> float:
    """‖Γ_n‖² for n = ``count`` steps of a finite chain, in O(n) memory.

    >>> round(dependence_norm([[0.5, 0.5], [0.5, 0.5]], 10), 6)
    1.0
    """
    from scipy.signal import fftconvolve
    from scipy.sparse.linalg import LinearOperator, eigsh

    count = check_count(count, "count")
    distances = [1.0, *islice(_distances(_stochastic(transition_matrix)), count - 1)]
    if len(distances) == 1:
        return 1.0
    band = torch.tensor(distances, dtype=torch.float64).sqrt().numpy()

    def gram(vector: Any) -> Any:
        lower = fftconvolve(vector.ravel(), band)[:count]
        return fftconvolve(lower[::-1], band)[:count][::-1]

    operator = LinearOperator((count, count), matvec=gram, dtype=band.dtype)
    # The leading eigenvector is close to half a sine wave.
    start = torch.linspace(0, math.pi, count + 2, dtype=torch.float64)[1:-1].sin().numpy()
    return float(eigsh(operator, k=1, v0=start, tol=1e-7, return_eigenvectors=False)[0])


def forgetting_time(transition_matrix: Any, *, max_steps: int = 10_000) -> float:
    """τ of a finite chain, from above; infinite if some starts stay apart for ``max_steps``.

    >>> round(forgetting_time([[0.625, 0.375], [0.375, 0.625]]), 4)
    4.0
    """
    matrix = _stochastic(transition_matrix)
    if _distance(torch.linalg.matrix_power(matrix, check_count(max_steps, "max_steps"))) > _APART:
        return math.inf
    distances = list(islice(_distances(matrix), max_steps))
    return _extrapolate([*distances, _ROUNDING] if len(distances) < max_steps else distances)


def doeblin_forgetting_time(mass: float, *, steps: int = 1, as_printed: bool = False) -> float:
    """A bound on τ when P^r(A|x) ≥ μ(A) for all x and A, where μ has total ``mass``.

    With ρ = 1 - mass and r = ``steps``, d_k ≤ ρ^⌊k/r⌋, so τ ≤ (r/(1 - √ρ))².

    ``as_printed=True`` gives Proposition 5's 2/(1 - ρ^(1/2r))². For a small mass that is twice as
    large. For r > 1 and a mass near 1 it is no bound: the last r tosses of a coin have τ = r².

    >>> doeblin_forgetting_time(0.75)
    4.0
    """
    if not 0 < mass <= 1:
        raise ValueError(f"mass must lie in (0, 1], not {mass}.")
    steps = check_count(steps, "steps")
    if as_printed:
        return 2 / (1 - (1 - mass) ** (1 / (2 * steps))) ** 2
    return (steps * (1 + math.sqrt(1 - mass)) / mass) ** 2


def forgetting_from_mixing(mixing_time: float) -> float:
    """The τ to declare for a chain that is within 1/4 of stationarity after ``mixing_time`` steps.

    After t = ⌈mixing_time⌉ steps two starts are within 1/2 in total variation, so each further t
    steps halve the distance, and after 2jt it is below 4^-j. A certificate assumes just that of
    τ = t², since ⌈2√τ⌉ = 2t. It need not bound ‖Γ_n‖², which the papers' inequalities use.

    >>> forgetting_from_mixing(10)
    100.0
    """
    return float(math.ceil(check_at_least(mixing_time, 1, "mixing_time"))) ** 2


def forgetting_gap(forgetting_time: float, quarterings: int) -> int:
    """Steps after which the total variation from stationarity is at most 4^-quarterings."""
    return quarterings * math.ceil(2 * math.sqrt(forgetting_time))


@dataclass(frozen=True)
class ForgettingEstimate:
    """An estimate of τ, not a bound: untried starts and coarse cells both make it too low."""

    estimate: float
    distances: tuple[float, ...]  # the estimated d_1, d_2, ...

    def __str__(self) -> str:
        return f"forgetting time about {self.estimate:.3g} (an estimate, not a bound)"


def estimate_forgetting_time(
    simulator: Simulator,
    starts: Any,
    *,
    copies: int = 4000,
    cells: int = 32,
    max_steps: int = 1000,
    seed: int = 0,
) -> ForgettingEstimate:
    """Estimate τ by running many copies of a chain from each of a few far-apart starts.

    At each step the states are sorted into cells. Half of the copies choose the two starts and the
    set of cells that differ most, and the other half measure that difference, so sampling noise
    does not pass for memory. Runs stop once the difference is near the noise.

    Args:
        simulator: maps a (n, ...) batch of states and a generator to the next states.
        starts: (k, ...) states, at least two; include the extremes.
        copies: runs from each start.
        cells: the most cells; each is the set of states nearest to one sampled state.
        max_steps: where to stop if the chain has not mixed; the rest is extrapolated.
        seed: seeds the generator.
    """
    starts = torch.as_tensor(starts)
    if starts.ndim == 0 or len(starts) < 2:
        raise ValueError("Give at least two starts, as far apart as the chain allows.")
    if copies < 400 or cells < 2 or max_steps < 1:
        raise ValueError("The estimate needs copies ≥ 400, cells ≥ 2 and max_steps ≥ 1.")
    generator = torch.Generator().manual_seed(seed)
    half = copies // 2
    states = starts.repeat_interleave(2 * half, 0)
    distances: list[float] = []
    while len(distances) < max_steps and (not distances or distances[-1] > 3 / math.sqrt(half)):
        states = simulator(states, generator)
        codes = _cell_codes(states, cells, generator).reshape(len(starts), 2, half)
        shares = torch.zeros(len(starts), 2, cells, dtype=torch.float64)
        shares.scatter_add_(2, codes, torch.ones_like(codes, dtype=torch.float64))
        choose, measure = (shares / half).unbind(1)
        first, second = divmod(int(torch.cdist(choose, choose, p=1).argmax()), len(starts))
        gap = (measure[first] - measure[second])[choose[first] > choose[second]].sum()
        distances.append(min(max(float(gap), 0.0), 1.0))
    return ForgettingEstimate(_extrapolate(distances), tuple(distances))


def _cell_codes(states: Tensor, cells: int, generator: torch.Generator) -> Tensor:
    points = states.detach().reshape(len(states), -1).cpu().double()
    points = standardiser(points)(points)
    drawn = points[torch.randperm(len(points), generator=generator)[: 16 * cells]].unique(dim=0)
    centres = drawn[torch.randperm(len(drawn), generator=generator)[:cells]]
    return torch.cdist(points, centres).argmin(1)


def _extrapolate(distances: list[float]) -> float:
    """Bound τ from d_1..d_K, by d_(j+K) ≤ d_j·d_K."""
    roots = [1.0, *map(math.sqrt, distances)]
    return (sum(roots[:-1]) / (1 - roots[-1])) ** 2 if distances[-1] <= _APART else math.inf


def _distance(power: Tensor) -> float:
    return min(float(torch.cdist(power, power, p=1).max()) / 2, 1.0)


def _distances(matrix: Tensor) -> Iterator[float]:
    """d_1, d_2, ... until they vanish."""
    power = matrix
    while (distance := _distance(power)) > _ROUNDING:
        yield distance
        power = power @ matrix


def _stochastic(transition_matrix: Any) -> Tensor:
    matrix = finite_copy("transition_matrix", transition_matrix)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) == 0:
        raise ValueError(f"transition_matrix must be square, not of shape {tuple(matrix.shape)}.")
    if (matrix < 0).any() or (matrix.sum(1) - 1).abs().max() > 1e-6:
        raise ValueError("Each row of transition_matrix must be non-negative and sum to 1.")
    return matrix / matrix.sum(1, keepdim=True)
