"""Gradient descent on a few box-constrained parameters, scaled by a curvature estimate.

A step never branches on a value, so on an accelerator nothing is copied to the host in the loop.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Minimum:
    """The best point seen, its value, and how often the function was evaluated."""

    point: Tensor
    value: Tensor
    evaluations: int


def minimise(
    function: Callable[[Tensor], Tensor],
    start: Tensor,
    lower: Tensor,
    upper: Tensor,
    *,
    steps: int = 50,
    tolerance: float = 1e-12,
    radius: float = 1.0,
    curvature: Callable[[], Tensor] | None = None,
    on_step: Callable[[Tensor, Tensor], None] | None = None,
) -> Minimum:
    """Descend a differentiable scalar function of a vector within [lower, upper].

    Args:
        steps: the most evaluations after the first.
        tolerance: on the CPU, stop once a step promises less of a fall than this.
        radius: the largest first change of any coordinate. It grows and shrinks with success.
        curvature: gives a positive definite Hessian estimate at the point last evaluated.
            Without it, BFGS builds one from the gradients.
        on_step: called with the best point and value after each evaluation.
    """

    def probe(at: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            at = at.detach().requires_grad_()
            value = function(at)
            return value.detach(), torch.autograd.grad(value, at)[0]

    point = start.detach().clamp(lower, upper)
    value, slope = probe(point)
    identity = torch.eye(len(point), dtype=point.dtype, device=point.device)
    tiny = torch.finfo(point.dtype).tiny
    hessian = curvature() if curvature else identity * (slope.abs().max() / radius + tiny)
    reach, done, evaluations = torch.full_like(value, radius), value.isnan(), 1
    for _ in range(steps + 1):
        if on_step is not None:
            on_step(point, value)
        step = _newton_step(point, slope, hessian, lower, upper, reach)
        done = done | ~(-(slope @ step) > tolerance)
        if evaluations > steps or (point.device.type == "cpu" and done):
            break
        trial = (point + step).clamp(lower, upper)
        trial_value, trial_slope = probe(trial)
        evaluations += 1
        better = (trial_value < value) & trial_slope.isfinite().all() & ~done
        if curvature:
            hessian = torch.where(better, curvature(), hessian)
        else:
            hessian = _bfgs(hessian, trial - point, trial_slope - slope)
        length = step.abs().max()
        reach = torch.where(better, torch.maximum(reach, 2 * length), length / 3)
        point, slope = torch.where(better, trial, point), torch.where(better, trial_slope, slope)
        value = torch.where(better, trial_value, value)
    return Minimum(point, value, evaluations)


def _newton_step(
    point: Tensor, slope: Tensor, hessian: Tensor, lower: Tensor, upper: Tensor, reach: Tensor
) -> Tensor:
    """Lower the quadratic model within the box, by at most ``reach`` in each coordinate."""
    least, most = (lower - point).clamp(min=-reach), (upper - point).clamp(max=reach)
    # Coordinates that would leave the box are pinned to its side, and the rest solved again.
    pinned = ((least >= 0) & (slope > 0)) | ((most <= 0) & (slope < 0))
    step = torch.zeros_like(point)
    damped = hessian + torch.diag(slope.abs() / (4 * reach)) * (len(point) > 1)
    for _ in range(2):
        free = (~pinned).to(point.dtype)
        system = damped * torch.outer(free, free) + torch.diag(1 - free)
        pull = -(slope + damped @ (step * (1 - free))) * free + step * (1 - free)
        wanted = torch.linalg.solve_ex(system, pull)[0].nan_to_num(0.0)
        step = wanted.clamp(least, most)
        pinned = pinned | (step != wanted)
    # Pinning can spoil a step. A scaled gradient step always descends; take the better one.
    plain = (-slope / damped.diagonal()).nan_to_num(0.0).clamp(least, most)
    plain = plain * (-(slope @ plain) / (plain @ hessian @ plain)).nan_to_num(0.0).clamp(0, 1)
    gain = [slope @ move + 0.5 * move @ hessian @ move for move in (step, plain)]
    return torch.where(gain[0] <= gain[1], step, plain)


def _bfgs(hessian: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """The BFGS update, with Powell's damping to stay positive definite."""
    predicted = hessian @ step
    bend, seen = step @ predicted, step @ change
    share = torch.where(seen < 0.05 * bend, 0.95 * bend / (bend - seen), 1.0)
    change = share * change + (1 - share) * predicted
    updated = hessian + torch.outer(change, change) / (step @ change)
    updated = updated - torch.outer(predicted, predicted) / bend
    return torch.where(updated.isfinite().all(), updated, hessian)
