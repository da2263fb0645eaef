"""Fit value weights by descending the plug-in loss. This gives the accuracy, and proves nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..bellman.design import Design, Piece, Sums
from ..posteriors.prior import GaussianPrior
from .evidence import Evidence, Noise
from .kernels import constant_weights, kernel_shapes

T = dict(
    pseudo=5.0,
    pooled=0.2,
    multi=True,
    local=0,
    small=30,
    prec=2.0,
    reward=False,
    lev2=0.3,
    boost=1.0,
)
BUCKETS = 1024
MAX_LOCATED = 64  # coordinates of an observation up to which features are located from the data


@dataclass(frozen=True)
class Fit:
    """A Gaussian over the weights, the λ of each prior, and the loss along λ if it was asked for."""

    mean: Tensor
    variances: Tensor
    weights: Tensor
    curve: Tensor | None = None


def fit(
    design: Design,
    priors: Sequence[GaussianPrior],
    *,
    structure: str = "auto",
    on_step: Callable[[Tensor, Tensor], None] | None = None,
) -> Fit:
    features, gamma = design.features, design.gamma
    centres = features.centres
    opaque = centres is None and features.roughness is None

    def moments(piece: Piece) -> Sums:
        rows, ones = piece.rows, torch.ones_like(piece.returns)
        changes = [piece.change(prior.mean) for prior in priors]
        columns = torch.stack([*changes, 1 - piece.discounts, piece.returns], 1)
        sums = {
            "gram": rows.cross(rows),
            "ahead": rows.cross(piece.ends, piece.discounts),
            "target": rows.transposed_times(piece.returns),
            "sums": rows.transposed_times(ones),
            "simple": columns.T @ columns,
            "counts": ones.new_tensor([len(ones), len(piece.episodes)]),
        }
        if opaque:
            points = piece.episodes.data.observations.reshape(len(ones), -1).double()
            points = torch.cat([ones[:, None], points[:, :MAX_LOCATED]], 1)
            squares = rows.squared()
            sums["located"] = squares.transposed_times(points)
            sums["fourth"] = squares.squared().transposed_times(ones)
        return sums

    first = design.sum(moments)
    gram, (count, chunks) = first["gram"], first["counts"].tolist()
    size = len(gram)
    means = torch.stack([p.mean for p in priors], 1) if priors else gram.new_zeros(size, 0)
    diagonal = gram.diagonal()
    seen = (diagonal > 1e-150).nonzero().squeeze(1)
    if len(seen) == 0:
        weights = gram.new_ones(len(priors)) / max(len(priors), 1)
        return Fit(means @ weights, torch.ones_like(diagonal), weights)
    scale = diagonal[seen].rsqrt()
    values, vectors = torch.linalg.eigh(gram[seen][:, seen] * torch.outer(scale, scale))
    kept = values > 1e-10 * values[-1]
    whitener = gram.new_zeros(size, int(kept.sum()))
    whitener[seen] = scale[:, None] * vectors[:, kept] * values[kept].rsqrt()
    rank = whitener.shape[1]

    sizes = torch.ones_like(diagonal)
    if opaque:
        sizes[:] = (first["fourth"] / diagonal)[seen].sqrt().median()
        sizes[seen] = (first["fourth"] / diagonal)[seen].sqrt().clamp(min=1e-100)
        located = first["located"]
        middle = located[:, 1:].sum(0) / located[:, 0].sum()
        centres = torch.where(located[:, :1] > 1e-150, located[:, 1:] / located[:, :1], middle)
        centres = (centres - middle) / centres.std(0, correction=0).clamp(
            min=1e-9 * middle.abs() + 1e-150
        )
    elif centres is not None:
        centres = centres.to(gram)

    simple = first["simple"]
    norms = simple.diagonal()[:-1].sqrt().clamp(min=1e-150)
    coefficients = (
        torch.linalg.pinv(simple[:-1, :-1] / torch.outer(norms, norms), rtol=1e-10, hermitian=True)
        @ (simple[:-1, -1] / norms)
        / norms
    )
    energy = simple[-1, -1] + (simple[-1, -1] == 0) * (simple.diagonal()[:-2].sum() + 1e-30)
    unexplained = (simple[-1, -1] - coefficients @ simple[:-1, -1]).clamp(min=1e-10 * energy)
    if count < len(priors) + 3:
        unexplained = energy

    constant = (
        constant_weights(
            gram * torch.outer(1 / sizes, 1 / sizes),
            first["sums"] / sizes,
            first["counts"][0],
            whitener,
        )
        / sizes
    )
    shapes = kernel_shapes(features, priors, structure=structure, sizes=sizes, centres=centres)
    matrix = whitener.T @ (gram - first["ahead"])
    if T["reward"]:
        resolvent = torch.linalg.solve(
            gram
            - first["ahead"]
            + torch.diag(diagonal.mean() * rank / count * torch.ones_like(diagonal)),
            gram,
        )
        shapes.append(resolvent @ resolvent.T)
    kernels = torch.stack([torch.outer(constant, constant), *shapes])
    levels = torch.cat([energy[None], unexplained.expand(len(shapes))])
    evidence = Evidence(matrix, first["target"] @ whitener, means, kernels, levels)

    identity = torch.eye(rank, dtype=gram.dtype, device=gram.device)
    noise = Noise(identity * unexplained / count, 0.1)
    point = evidence.start(coefficients[:-1].clamp(0, 1))
    if count < T["small"] * rank:
        point = evidence.descend(point, noise)
    pilot, _, fitted = evidence.posterior(point, noise)
    guess = point[-1].exp() * unexplained / count
    precision = whitener @ whitener.T
    multi = T["multi"] and design.policy is None and count > 1.5 * chunks and gamma > 0

    def scatter(piece: Piece) -> Sums:
        rows = piece.rows
        squares = (piece.returns - piece.change(pilot)).square()
        borrowed = T["pseudo"] * rows.quadratic(precision).clamp(0, 1)
        own = (1 - T["pooled"]) / (1 + borrowed)
        sums = {
            "own": rows.cross(rows, own * squares),
            "borrowed": rows.cross(rows, 1 - own),
            "squares": squares.sum(),
        }
        if multi:
            long = piece.to_the_end(gamma)
            errors = long.returns - long.change(pilot)
            clusters = piece.episodes.units[piece.episodes.owner]
            signs = 1 - 2 * (clusters // BUCKETS % 2)
            sums["long_ahead"] = rows.cross(long.ends, long.discounts)
            sums["long_target"] = rows.transposed_times(long.returns)
            sums["long_squares"] = errors @ errors
            sums["clusters"] = rows.scaled(signs * errors).sum_by(clusters % BUCKETS, BUCKETS)
        return sums

    second = design.sum(scatter)
    spare = (count - fitted).clamp(min=0)
    pooled = ((second["squares"] + 3 * guess) / (spare + 3)).clamp(min=1e-10 * energy / count)
    borrowed = whitener.T @ second["borrowed"] @ whitener
    own = whitener.T @ second["own"] @ whitener * count / (spare + 3)
    noise = Noise(own + pooled * borrowed, (count - rank) / 2 + T["prec"])
    point[-1] = 0

    def report(at: Tensor, value: Tensor) -> None:
        if on_step is not None:
            on_step(at[: len(priors)].sum().clamp(max=1), value)

    point = evidence.descend(point, noise, report)
    mean, variances, _ = evidence.posterior(point, noise)
    for _ in range(T["local"] + 3 * (structure == "sparse")):
        departure = mean - means @ point[: len(priors)]
        shared = evidence.covariance(point) - evidence._scales(point)[0] * kernels[0]
        departure = departure - (departure @ (gram @ constant)) / (
            constant @ gram @ constant
        ) * constant * T.get("demean", 1)
        amplitude = (departure.square() + variances * T.get("lv", 0)).sqrt()
        spread = shared.diagonal().sqrt().clamp(min=1e-150)
        local = shared * torch.outer(amplitude / spread, amplitude / spread)
        kernels = torch.stack([kernels[0], shared, local])
        evidence = Evidence(matrix, evidence.vector, means, kernels, levels[[0, 1, 1]])
        point = evidence.descend(evidence.start(point[: len(priors)]), noise)
        mean, variances, _ = evidence.posterior(point, noise)
    weights = point[: len(priors)]
    weights = weights / weights.sum().clamp(min=1)
    curve = None
    if priors:
        if on_step is not None:
            lams = torch.linspace(0, 1, 21).to(point)
            direction = (weights + 1e-9) / (weights + 1e-9).sum()
            losses = [
                evidence(torch.cat([lam * direction, point[len(priors) :]]), noise) for lam in lams
            ]
            curve = torch.stack([lams, torch.stack(losses)])
        support = evidence.support(point, noise, means)
        mean = means @ support[:-1] + support[-1] * mean
        weights = support[:-1] + support[-1] * weights

    if multi:
        matrix = whitener.T @ (gram - second["long_ahead"])
        clusters = second["clusters"] @ whitener
        own = clusters.T @ clusters
        level = (own.trace() / rank).clamp(min=second["long_squares"] / count).clamp(min=pooled)
        share = rank / (rank + min(chunks, BUCKETS))
        noise = Noise(
            own * (1 - share * T["lev2"])
            + level * (borrowed * T.get("b2", 1) + share * T["lev2"] * identity),
            1e6,
        )
        kernels = torch.stack(
            [
                kernels[0],
                evidence.covariance(point) - evidence._scales(point)[0] * kernels[0],
                kernels[1],
            ]
        )
        levels = (level * rank).expand(3)
        target = second["long_target"] @ whitener - matrix @ mean
        evidence = Evidence(matrix, target, means[:, :0], kernels, levels)
        point = evidence.descend(evidence.start(weights[:0]), noise)
        support = evidence.support(point, noise, torch.zeros_like(mean)[:, None])
        mean = mean + support[-1] * evidence.posterior(point, noise)[0]
    return Fit(mean, variances, weights, curve)
