"""Fit value weights by descending the plug-in loss. This gives the accuracy, and proves nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..bellman.design import Design, Piece, Sums
from ..models.prior import GaussianPrior
from .equations import Equations
from .evidence import Evidence
from .hypotheses import Hypotheses
from .kernels import kernel_shapes
from .long_targets import long_correction, long_sums

PILOT_RIDGE = 0.02  # in pseudo-observations, as is the next
SPREAD_RIDGE = 0.3
NOISE_SHARE = 0.3  # shrinkage compounds through the Bellman equation, so a solve uses less of it
SPARSE_ROUNDS = 3
Listener = Callable[[Tensor, Tensor], None]


@dataclass(frozen=True)
class Fit:
    """A Gaussian over the weights, each prior's λ, and the loss along λ if steps were reported."""

    mean: Tensor
    variances: Tensor
    weights: Tensor
    curve: Tensor | None = None


def fit(
    design: Design,
    priors: Sequence[GaussianPrior],
    *,
    structure: str = "auto",
    width: float = 0.0,
    averaged: int = 1,
    on_step: Listener | None = None,
) -> Fit:
    """Fit the weights in two passes over the design.

    Args:
        width: of the declared range of returns, or 0.
        averaged: how many such fits will be averaged. Their noise cancels, so each shrinks less.
        on_step: called with λ and the loss at each step of the descent.
    """
    equations = Equations(design, priors)
    if len(equations.spectrum) == 0:  # all features are 0, so the data says nothing
        weights = equations.vector.new_ones(len(priors)) / max(len(priors), 1)
        return Fit(equations.means @ weights, torch.ones_like(equations.vector), weights)
    shapes = kernel_shapes(
        priors,
        structure=structure,
        sizes=equations.sizes,
        centres=equations.centres,
        roughness=design.features.roughness,
    )
    blend = torch.stack([shape / equations.amplitude(shape) for shape in shapes]).mean(0)
    pilot = equations.solve(blend, PILOT_RIDGE, vector=equations.vector, free=equations.means)
    hypotheses = [Hypotheses(equations, index, width) for index in range(len(priors))]
    precision = equations.whitener @ equations.whitener.T if priors else None
    long = design.policy is None and design.gamma > 0 and equations.count > 1.5 * equations.episodes

    def second_pass(piece: Piece) -> Sums:
        sums = {"squares": (piece.returns - piece.change(pilot)).square().sum()}
        if precision is not None:
            leverage = piece.rows.quadratic(precision).clamp(0, 1)
            for index, each in enumerate(hypotheses):
                sums |= {f"{index} {k}": part for k, part in each.sums(piece, leverage).items()}
        return sums | (long_sums(piece.to_the_end(design.gamma), pilot) if long else {})

    sums = design.sum(second_pass)
    learned = []
    if structure == "auto":
        learned = [_spread_by_dynamics(equations, blend), *equations.faint_patterns()]
    evidence = _evidence(equations, [*shapes, *learned], sums["squares"])

    def report(at: Tensor, loss: Tensor) -> None:
        if on_step is not None:
            on_step(at[: len(priors)].sum().clamp(max=1), loss)

    point = evidence.descend(on_step=report)
    curve = _curve(evidence, point) if priors and on_step is not None else None
    weights, kernel = point[: len(priors)], evidence.kernel(point, first=1)
    noise = evidence.scales(point)[-1] * evidence.images[-1, 0, 0]
    centre = equations.means @ weights
    residual = equations.vector - equations.matrix @ centre
    share = 1.0 if structure == "sparse" else NOISE_SHARE / averaged  # sparsity needs all of it
    solve = partial(equations.solve, noise=share * noise, vector=residual, free=equations.means)
    for _ in range(SPARSE_ROUNDS if structure == "sparse" else 0):
        kernel = _concentrate(equations, kernel, solve(kernel))
    mean = centre + solve(kernel)
    weights = weights / weights.sum().clamp(min=1)
    best = int(weights.argmax()) if priors else None
    if long:
        # One-step targets may also have pulled the fit away from a prior that was right.
        back = [] if best is None else (hypotheses[best].weights.T[[0, -1]] - mean).unbind()
        kernels = [kernel, shapes[0], *(torch.outer(way, way) for way in back)]
        mean = mean + long_correction(equations, sums, kernels, mean, noise)
    if best is not None:
        own = {name: sums[f"{best} {name}"] for name in ("exact", "adjusted", "powers")}
        chances = hypotheses[best].probabilities(own, shapes)
        mean = hypotheses[best].weights @ chances[:-1] + chances[-1] * mean
        weights = chances[-1] * weights
        weights[best] += chances[:-1] @ hypotheses[best].factors.clamp(0, 1)
    # Each weight's variance given the others, which is all that a diagonal Gaussian can hold.
    variances = 1 / (1 / kernel.diagonal() + equations.matrix.diagonal().abs() / noise)
    return Fit(mean, variances.nan_to_num(1.0), weights, curve)


def _spread_by_dynamics(equations: Equations, kernel: Tensor) -> Tensor:
    """(d, d) the covariance of the weights if each feature's reward were off independently.

    States that lead to one another then have alike values, wherever their features lie.
    """
    rewards = (equations.gram / equations.sizes)[:, equations.seen]
    effects = equations.solve(kernel, SPREAD_RIDGE, vector=rewards)
    effects = effects - torch.outer(equations.constant, equations.total @ effects / equations.count)
    return effects @ effects.T


def _evidence(equations: Equations, shapes: Sequence[Tensor], squares: Tensor) -> Evidence:
    """The plug-in loss, given the pilot's sum of squared temporal differences."""
    count, simple, tested = equations.count, equations.simple, equations.tested
    energy = torch.where(simple[-1, -1] > 0, simple[-1, -1], simple.diagonal()[:-2].sum() + 1e-30)
    # What the priors' means and an offset leave unexplained sets the size of all the scales.
    norms = simple.diagonal()[:-1].sqrt().clamp(min=1e-150)
    inverse = torch.linalg.pinv(simple[:-1, :-1] / torch.outer(norms, norms), rtol=1e-10)
    explained = (simple[-1, :-1] / norms) @ inverse @ (simple[-1, :-1] / norms)
    unexplained = (simple[-1, -1] - explained * (count > len(simple) + 1)).clamp(min=1e-10 * energy)
    pseudo = PILOT_RIDGE * equations.spectrum.sum() / count
    spare = (count - (equations.spectrum / (equations.spectrum + pseudo)).sum()).clamp(min=0)
    variance = (squares + unexplained / count) / (spare + 3)
    return Evidence(
        tested.T @ equations.matrix,
        equations.vector @ tested,
        torch.diag(variance.clamp(min=1e-10 * energy / count).expand(tested.shape[1])),
        [torch.outer(equations.constant, equations.constant), *shapes],
        torch.cat([energy[None], unexplained.expand(len(shapes))]),
        means=equations.means,
        precision=(count - len(equations.spectrum)) / 2 + 0.5,
    )


def _curve(evidence: Evidence, point: Tensor) -> Tensor:
    """(2, 21) λ and the loss, with the scales and the priors' proportions held at ``point``."""
    weights, scales = point[: evidence.priors] + 1e-9, point[evidence.priors :]
    lams = torch.linspace(0, 1, 21).to(point)
    losses = [evidence(torch.cat([lam * weights / weights.sum(), scales])) for lam in lams]
    return torch.stack([lams, torch.stack(losses)])


def _concentrate(equations: Equations, kernel: Tensor, departure: Tensor) -> Tensor:
    """Move the prior's variance onto the weights that departed: a step toward a sparse fit."""
    offset = (departure / equations.constant)[equations.seen].nan_to_num(0, 0, 0).median()
    squares = (departure - offset * equations.constant).square()
    return torch.diag(squares + 0.01 * kernel.diagonal())
