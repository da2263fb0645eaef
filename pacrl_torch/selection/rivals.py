"""Published selectors, as functions from a `BellmanSample` to one score for each candidate.

With q = Q(s, a), the backup y = r + γV(s') and d = q - y, each prefers its lowest score.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..data.splits import assign_folds, row_blocks
from .choice import Scores
from .regression.automatic import Automatic
from .regression.base import Regressor
from .regression.neighbours import NearestNeighbours
from .regression.ridge import RandomFourier
from .sample import BellmanSample

BVFT_WIDTHS = (1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64)


def rival_scores(
    name: str,
    sample: BellmanSample,
    training: BellmanSample | None = None,
    *,
    regressor: Regressor,
    folds: int,
    seed: int,
) -> Scores:
    """The scores of the selector of this name, which have no intervals or standard errors."""
    if name == "sbv":
        held = sample
        if training is None:
            rows = assign_folds(row_blocks(sample.data), folds, seed=seed) == 0
            held, training = sample[rows], sample[~rows]
        pool = regressor.pool if isinstance(regressor, Automatic) else [regressor]
        total = sbv(replace(held, reference=training), training, pool, seed=seed)
    else:
        total = {"td_error": td_error, "bvft": bvft, "lstd_tournament": lstd_tournament}[name](
            sample
        )
    unknown = total.new_full((2, len(total)), torch.nan)
    return Scores(
        total, {"td_error": sample.td_errors}, unknown, total.expand(2, -1), unknown.T, {}
    )


def td_error(sample: BellmanSample) -> Tensor:
    """The mean of d²: the Bellman error plus the variance of the backup."""
    return sample.td_errors


def sbv(
    sample: BellmanSample,
    training: BellmanSample,
    regressors: Sequence[Regressor] | None = None,
    *,
    seed: int = 0,
) -> Tensor:
    """Supervised Bellman validation (Zitovsky et al., 2023).

    Regress y on (s, a) over the `training` rows, and take the mean of (q - fit)² over `sample`.
    Each candidate gets the regressor that predicts its y best there.
    """
    backups, errors, scores = sample.backups, [], []
    for regressor in regressors or sbv_regressors():
        known, new = (
            part.covariates(values=False, raw=regressor.raw) for part in (training, sample)
        )
        fits = regressor.fit(known, training.backups, seed=seed)(new)
        errors.append((fits - backups).square_().sum(0))
        scores.append((fits - sample.values).square_().mean(0))
    return torch.stack(scores).gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def sbv_regressors() -> list[Regressor]:
    """SBV's default pool: random Fourier features, smooth and rough, and nearest neighbours."""
    rough = RandomFourier(size=256, bandwidth=0.25)
    return [RandomFourier(size=128, bandwidth=2.0), rough, NearestNeighbours()]


def bvft(sample: BellmanSample, widths: Sequence[float] = BVFT_WIDTHS) -> Tensor:
    """Batch value-function tournament (Zhang and Jiang, 2021), at each candidate's best width.

    Args:
        sample: The candidates' values and residuals.
        widths: Bin widths, as shares of the median candidate's range of values. The median keeps
            a diverged candidate from coarsening every bin.
    """
    if not widths or not min(widths) > 0:
        raise ValueError(f"widths must be one or more positive numbers; got {widths}.")
    values, backups = sample.values.T.contiguous(), sample.backups.T.contiguous()
    ranges = values.amax(1) - values.amin(1)
    scale = float(ranges[ranges > 0].median()) if ranges.any() else 1.0
    return torch.stack([_tournament(values, backups, w * scale) for w in widths]).amin(0)


def _tournament(values: Tensor, backups: Tensor, width: float) -> Tensor:
    """max over j of RMS(q_i - the mean of y_i in the joint bins of q_i and q_j); rows are i."""
    count, rows = values.shape
    bins = [_bins(column, width) for column in values]
    # With per-bin sums, Σ(q - ȳ)² = Σq² + Σ_bins ȳ·Σ(y - 2q): no pass back over the rows.
    contrasts, squares = backups - 2 * values, values.square().sum(1)
    losses, ones = values.new_zeros(count, count), values.new_ones(rows)
    for i, (first, first_size) in enumerate(bins):
        for j, (second, second_size) in enumerate(bins[: i + 1]):
            joint = second.add(first, alpha=second_size)
            size = first_size * second_size
            if size > 4 * rows:
                joint, size = joint.unique(return_inverse=True)[1], rows
            zeros = values.new_zeros(size)
            sizes = zeros.scatter_add(0, joint, ones).clamp_min_(1)
            for own, other in {(i, j), (j, i)}:
                means = zeros.scatter_add(0, joint, backups[own]).div_(sizes)
                losses[own, other] = means @ zeros.scatter_add(0, joint, contrasts[own])
    return ((losses.amax(1) + squares) / rows).clamp_min(0).sqrt()


def _bins(column: Tensor, width: float) -> tuple[Tensor, int]:
    """The bin of each value, numbered from 0, and a bound on those numbers."""
    bins = ((column - column.min()) / width).floor()
    if bins.max() >= 256:
        bins = bins.unique(return_inverse=True)[1]
    return bins.long(), int(bins.max()) + 1


def lstd_tournament(sample: BellmanSample) -> Tensor:
    """LSTD-Tournament (Liu et al., 2025): max over j of |mean(f·d_i)| / std(f).

    The test function f is q_i - q_j, and q_i for j = i. It was published for one fixed policy.
    A constant f has no spread, so it is divided by its size instead; f = 0 tests nothing, and a
    candidate that is zero everywhere is tested against f = 1.
    """
    scores = []
    for i, residual in enumerate(sample.residuals.T):
        own = sample.values[:, i]
        tests = own[:, None] - sample.values
        tests[:, i] = own if own.any() else 1.0
        size = tests.square().mean(0).sqrt()
        spread = (tests - tests.mean(0)).square_().mean(0).sqrt()
        scale = spread.where(spread > 1e-9 * size, size)
        scores.append(((residual @ tests).abs() / len(own) / scale).nan_to_num(0.0).max())
    return torch.stack(scores)
