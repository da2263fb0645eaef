"""The sample's Bellman equations Aθ = b, with A = Σ φψᵀ and b = Σ φr, and how to solve them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..bellman.design import Design, Piece, Sums
from ..models.prior import GaussianPrior

TESTED = 160  # the scales of the prior are fitted to this many of the best-sampled equations
MAX_LOCATED = 64  # coordinates of an observation that are used to locate a callable's features
STEADY = 0.01  # every solve has at least this many pseudo-observations, against near-singular A
MARGIN = 1.2  # on the bound that a contraction puts on a solution
FREE = 1e4  # a direction with this prior variance, in units of the noise, is as good as free


class Equations:
    """One pass over a design with few enough features for dense matrices.

    Attributes:
        gram, matrix, vector: G = Σ φφᵀ, A and b.
        count, episodes: the numbers of rows and of episodes.
        means: (d, priors) the priors' means.
        simple: the Gram matrix of the columns (ψᵀθ for each mean, 1 - discount, reward).
        whitener: (d, rank) W with WᵀGW = I; ``tested`` holds its best-sampled columns.
        constant: (d,) weights whose value is about 1 everywhere.
        sizes: (d,) the usual magnitude of each feature where it is not 0.
        centres: (d, k) where each feature lies; located from the data for a user's callable.
    """

    def __init__(self, design: Design, priors: Sequence[GaussianPrior]) -> None:
        features, self._gamma = design.features, design.gamma
        centres = features.centres
        opaque = centres is None and features.roughness is None
        sums = design.sum(lambda piece: _moments(piece, priors, opaque))
        self.gram, self.vector, self.simple = sums["gram"], sums["vector"], sums["simple"]
        self.matrix, self.total = self.gram - sums["ahead"], sums["total"]
        self.count, self.episodes = sums["counts"].tolist()
        self.means = stack_means(priors, self.vector)
        diagonal = self.gram.diagonal()
        self.seen = (diagonal > 1e-150).nonzero().squeeze(1)
        self.sizes = torch.ones_like(diagonal)
        self.centres = None if centres is None else centres.to(diagonal)
        if opaque and len(self.seen):
            sizes = (sums["fourth"] / diagonal)[self.seen].sqrt().clamp(min=1e-75)
            self.sizes = torch.full_like(diagonal, float(sizes.median()))
            self.sizes[self.seen], self.centres = sizes, _locate(sums["located"])
        sizes = self.sizes[self.seen]
        scaled = self.gram[self.seen][:, self.seen] / torch.outer(sizes, sizes)
        spectrum, vectors = torch.linalg.eigh(scaled)
        kept = spectrum > 1e-11 * spectrum[-1:]
        self.spectrum = spectrum[kept]
        self.whitener = diagonal.new_zeros(len(diagonal), len(self.spectrum))
        self.whitener[self.seen] = vectors[:, kept] * self.spectrum.rsqrt() / sizes[:, None]
        self.tested = self.whitener[:, -TESTED:]
        self.constant = self._constant()
        self._rarity = self._find_rarity()

    def amplitude(self, kernel: Tensor) -> Tensor:
        """The variance of a value under a (d, d) covariance of weights, averaged over the rows."""
        return (kernel * self.gram).sum() / self.count

    def faint_patterns(self) -> list[Tensor]:
        """The (d, d) covariance of patterns that heavily overlapping features reach, if they do.

        Such patterns need very large weights. More rows let fainter ones in.
        """
        if self._rarity > 0.01:
            return []
        shares = self.spectrum / (self.spectrum + self.spectrum[-1] * self._rarity**2)
        return [self.whitener * shares @ self.whitener.T]

    def solve(
        self,
        kernel: Tensor,
        noise: Tensor | float,
        *,
        vector: Tensor,
        matrix: Tensor | None = None,
        free: Tensor | None = None,
    ) -> Tensor:
        """(d,) the solution of (A + noise · K⁻¹)θ = b, where K also leaves the offset free.

        This is the fixed point of Gaussian regression on the Bellman targets. The plug-in loss's
        own minimiser multiplies by Aᵀ, whose noise is correlated with that of b - Aθ, and so leans
        toward flat values where states are thinly sampled. The (d, j) directions ``free`` may be
        rescaled. A (d, j) ``vector`` gives j solutions. A single one is shrunk further if
        that makes it plausible.
        """
        system = (self.matrix if matrix is None else matrix)[self.seen]
        steady = STEADY * self.amplitude(kernel)
        solutions = []
        for strength in (self._rarity, 3, 10, 100):
            solutions.append(self._solve(kernel, noise + strength * steady, system, vector, free))
            if vector.ndim == 2 or self._plausible(solutions[-1], vector):
                return solutions[-1]
        return solutions[0]

    def _plausible(self, solution: Tensor, vector: Tensor) -> bool:
        """Whether a contraction could give values this large.

        A few rows need not make one, and A can then be all but singular.
        """
        reach = (1 - self._gamma) * (solution @ self.gram @ solution).clamp(min=0).sqrt()
        return bool(reach <= MARGIN * (vector @ self.whitener).norm())

    def _solve(
        self, kernel: Tensor, noise: Tensor, rows: Tensor, vector: Tensor, free: Tensor | None
    ) -> Tensor:
        columns = kernel[:, self.seen] / (noise + 1e-300)
        columns += FREE * torch.outer(self.constant, self.constant[self.seen])
        if free is not None:
            squares = ((self.gram @ free) * free).sum(0) / self.count
            columns += free * (0.3 / (noise + squares / FREE + 1e-300)) @ free[self.seen].T
        system = rows @ columns
        system.diagonal().add_(1)
        return (columns @ torch.linalg.solve_ex(system, vector[self.seen])[0]).nan_to_num(0, 0, 0)

    def _find_rarity(self) -> float:
        """How far `STEADY` is needed: fully, unless the features overlap heavily.

        Then G's small eigenvalues come from collinearity and not from rare states, and the values
        need those faint directions as soon as there are enough rows for them.
        """
        active = float((self.total / self.sizes).abs().sum()) / self.count
        if active <= 0.2 * len(self.seen) or self.spectrum.median() > 1e-3 * self.spectrum.mean():
            return 1.0
        return min(1.0, len(self.spectrum) / self.count) ** 2

    def _constant(self) -> Tensor:
        # Equal weights come first, since with tiles and bumps they serve unvisited states too.
        equal = 1 / self.sizes
        share = (self.total @ equal / (equal @ self.gram @ equal)).nan_to_num(0, 0, 0)
        equal = equal * share * (share * (self.total @ equal) > 0.8 * self.count)
        trust = 1 / (1 + (1e-5 * self.spectrum.mean() / self.spectrum).square())
        return equal + self.whitener @ (trust * ((self.total - self.gram @ equal) @ self.whitener))


def stack_means(priors: Sequence[GaussianPrior], like: Tensor) -> Tensor:
    """(d, priors) the priors' means, where ``like`` is (d,)."""
    return torch.cat([like.new_zeros(len(like), 0), *(prior.mean[:, None] for prior in priors)], 1)


def _moments(piece: Piece, priors: Sequence[GaussianPrior], opaque: bool) -> Sums:
    rows, ones = piece.rows, torch.ones_like(piece.returns)
    changes = [piece.change(prior.mean) for prior in priors]
    columns = torch.stack([*changes, 1 - piece.discounts, piece.returns])
    sums = {
        "gram": rows.cross(rows),
        "ahead": rows.cross(piece.ends, piece.discounts),
        "vector": rows.transposed_times(piece.returns),
        "total": rows.transposed_times(ones),
        "simple": columns @ columns.T,
        "counts": ones.new_tensor([len(ones), len(piece.episodes)]),
    }
    if opaque:
        points = piece.episodes.data.observations.reshape(len(ones), -1)[:, :MAX_LOCATED].double()
        squares = rows.squared()
        sums["located"] = squares.transposed_times(torch.cat([ones[:, None], points], 1))
        sums["fourth"] = squares.squared().transposed_times(ones)
    return sums


def _locate(sums: Tensor) -> Tensor:
    """Each feature's mean observation, weighted by its square, with coordinates standardised."""
    mass, moments = sums[:, :1], sums[:, 1:]
    middle = moments.sum(0) / mass.sum()
    centres = torch.where(mass > 1e-150, moments / mass, middle) - middle
    return centres / centres.std(0, correction=0).clamp(min=1e-9 * middle.abs() + 1e-150)
