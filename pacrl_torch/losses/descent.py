"""Descend any of the losses over a posterior, and over the loss's own parameters."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any

import torch
from torch import Tensor, nn

from ..data.checks import check_count
from ..models.prior import Posterior
from ..models.unit_interval import UnitInterval
from .base import BoundLoss
from .minimise import minimise

OptimizerFactory = Callable[[list[nn.Parameter]], "torch.optim.Optimizer"]
Listener = Callable[[dict[str, float]], None]

# λ acts through λ·σ̂²/σ0², so the loss can turn on any scale near 0.
_SURVEY = (0.0, 0.002, 0.02, 0.15, 0.5, 1.0)
_TOLERANCE = 1e-11  # relative


@dataclass(frozen=True)
class Descent:
    """The final loss on all the data, and how many times a loss and its gradient were computed."""

    value: float
    evaluations: int


def descend(
    loss: BoundLoss[Any],
    posterior: Posterior,
    *,
    optimizer: OptimizerFactory | None = None,
    steps: int = 500,
    batch_size: int | None = None,
    seed: int = 0,
    on_step: Listener | None = None,
) -> Descent:
    """Minimise ``loss(posterior)`` in place.

    By default this is a quasi-Newton descent that needs no learning rate and never ends above its
    start. When λ is the only parameter, it descends into every basin that a short survey finds.

    Args:
        optimizer: makes a torch optimiser from a list of parameters, such as
            ``functools.partial(torch.optim.Adam, lr=0.05)``, which is the default on minibatches.
        steps: the optimiser's steps, or about the most evaluations of the default descent.
        batch_size: units in a minibatch. The learning rate then falls to 0 over the last half of
            the steps, so that the noise dies out.
        seed: seeds the minibatches.
        on_step: receives the loss's terms at each step, and ``posterior/lambda``, which is the
            loss's λ if it has one. The terms' prefix is ``bound/`` when the value is a
            certificate, and otherwise ``objective/``.
    """
    steps, objective = check_count(steps, "steps"), _Objective(loss, posterior, on_step)
    if batch_size is not None and check_count(batch_size, "batch_size") >= loss.units:
        batch_size = None
    if not objective.parameters:
        raise ValueError("Every parameter is frozen. Call requires_grad_() on the posterior.")
    with torch.enable_grad():
        if optimizer is not None or batch_size is not None:
            value = _follow(objective, optimizer or _adam, steps, batch_size, seed)
        else:
            only_lambda = len(objective.parameters) == 1 and objective.confined[0]
            (_search_interval if only_lambda else _search_box)(objective, steps)
            value = objective.settle()
    return Descent(value, objective.evaluations)


class _Objective:
    """The loss as a function of one flat vector. It remembers the best point."""

    def __init__(self, loss: BoundLoss[Any], posterior: Posterior, on_step: Listener | None):
        self.loss, self.posterior, self.on_step = loss, posterior, on_step
        both = nn.ModuleList([posterior, loss])
        self.parameters = [part for part in both.parameters() if part.requires_grad]
        ends = {id(part.position) for part in both.modules() if isinstance(part, UnitInterval)}
        self.confined = [id(part) in ends for part in self.parameters]
        self.evaluations, self.lowest, self.best = 0, math.inf, torch.empty(0)

    def __call__(self, point: Tensor) -> tuple[float, Tensor]:
        self.move(point)
        terms = self.loss.terms(self.posterior)
        slopes = torch.autograd.grad(terms["total"], self.parameters, materialize_grads=True)
        value = terms["total"].item()
        self.evaluations += 1
        if value < self.lowest:
            self.lowest, self.best = value, point.clone()
            self.report(terms, whole=True)
        if self.lowest == math.inf:
            raise ValueError("The loss is not finite at the start. Check the posterior's scale.")
        return value, _flatten(slopes)

    def move(self, point: Tensor) -> None:
        pieces = point.split([part.numel() for part in self.parameters])
        with torch.no_grad():
            for part, piece in zip(self.parameters, pieces, strict=True):
                part.copy_(piece.view(part.shape))

    def settle(self) -> float:
        self.move(self.best)
        return self.lowest

    def report(self, terms: dict[str, Tensor], *, whole: bool) -> None:
        if self.on_step is None:
            return
        proved = whole and self.loss.proved and not self.loss.was_trainable
        prefix = "bound" if proved else "objective"
        scalars = {f"{prefix}/{name}": term.item() for name, term in terms.items()}
        lam = getattr(self.loss, "lam", getattr(self.posterior, "lam", None))
        if lam is not None:
            scalars["posterior/lambda"] = torch.as_tensor(lam).item()
        self.on_step(scalars)


def _search_interval(objective: _Objective, steps: int) -> None:
    """Survey [0, 1], then descend wherever the values and slopes show a dip between neighbours."""
    seen: dict[float, tuple[float, float]] = {}

    def probe(lam: float) -> tuple[float, float]:
        if lam not in seen:
            value, slope = objective(torch.tensor([lam], dtype=torch.float64))
            seen[lam] = value, slope.item()
        return seen[lam]

    def tangent(at: Tensor) -> Tensor:
        value, slope = probe(at.item())
        return (value + slope * (at - at.detach())).sum()

    for lam in (min(max(objective.parameters[0].item(), 0.0), 1.0), *_SURVEY):
        probe(lam)
    for left, right in pairwise(sorted(seen)):
        dip = _cubic_minimum(left, *seen[left], right, *seen[right])
        if dip is not None and objective.evaluations < steps:
            start, lower, upper = torch.tensor([[dip], [left], [right]], dtype=torch.float64)
            minimise(
                tangent,
                start,
                lower,
                upper,
                steps=steps - objective.evaluations - 1,
                tolerance=_TOLERANCE * abs(objective.lowest),
                radius=(right - left) / 8,
            )


def _cubic_minimum(
    left: float, low: float, outgoing: float, right: float, high: float, incoming: float
) -> float | None:
    """Where the cubic through two values and two slopes has a minimum between them, if it does."""
    bend = outgoing + incoming - 3 * (high - low) / (right - left)
    root = math.sqrt(max(bend**2 - outgoing * incoming, 0.0))
    if root == 0 or incoming - outgoing + 2 * root == 0:
        return None
    share = (incoming + root - bend) / (incoming - outgoing + 2 * root)
    return right - (right - left) * share if 1e-9 < share < 1 - 1e-9 else None


def _search_box(objective: _Objective, steps: int) -> None:
    """L-BFGS-B, whose memory grows only linearly with the number of parameters."""
    from scipy import optimize

    start = _flatten(objective.parameters)
    sizes = torch.tensor([part.numel() for part in objective.parameters])
    confined = torch.tensor(objective.confined).repeat_interleave(sizes)
    lower, upper = torch.where(confined, 0, -math.inf), torch.where(confined, 1, math.inf)
    # The stopping rule is absolute below 1, so measure the loss against its starting value.
    unit = 1e-6 * abs(objective(start.clamp(lower, upper))[0]) or 1.0

    def scaled(point: Any) -> tuple[float, Any]:
        value, slope = objective(torch.from_numpy(point))
        if not (math.isfinite(value) and slope.isfinite().all()):  # make the line search retreat
            return 1e12, torch.zeros_like(slope).numpy()
        return value / unit, (slope / unit).numpy()

    optimize.minimize(
        scaled,
        start.numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(lower.numpy(), upper.numpy()),
        options={"maxfun": steps, "maxiter": steps, "ftol": _TOLERANCE, "gtol": 0, "maxcor": 20},
    )


def _follow(
    objective: _Objective, factory: OptimizerFactory, steps: int, batch_size: int | None, seed: int
) -> float:
    """Take a torch optimiser's steps, and return the last loss on all the data."""
    loss, posterior, optimizer = objective.loss, objective.posterior, factory(objective.parameters)
    rates = [group["lr"] for group in optimizer.param_groups]
    batches = repeat(None) if batch_size is None else loss.batches(batch_size, seed=seed)

    def closure() -> Any:
        optimizer.zero_grad()
        terms = loss.terms(posterior, batch)
        _require_finite(terms["total"])
        if objective.evaluations == before:
            objective.report(terms, whole=batch is None)
        objective.evaluations += 1
        terms["total"].backward()
        return terms["total"].detach()

    for step in range(steps):
        batch, before = next(batches), objective.evaluations
        if batch is not None:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min(1, 2 * (1 - step / steps))
        optimizer.step(closure)
    with torch.no_grad():
        terms = loss.terms(posterior)
    objective.report(terms, whole=True)
    return _require_finite(terms["total"])


def _adam(parameters: list[nn.Parameter]) -> "torch.optim.Optimizer":
    return torch.optim.Adam(parameters, lr=0.05)


def _require_finite(total: Tensor) -> float:
    if not total.isfinite():
        raise ValueError("The descent diverged. Lower the optimiser's learning rate.")
    return total.item()


def _flatten(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.detach().reshape(-1).to("cpu", torch.float64) for part in parts])
