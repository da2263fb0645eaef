"""Descend any of the losses over a posterior, and over the loss's own parameters."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.checks import check_count
from ..models.prior import Posterior
from ..models.unit_interval import UnitInterval
from .base import BoundLoss, OptimizerFactory, Phase, Terms, require_finite
from .training import train

Listener = Callable[[dict[str, float]], None]
Sloped = Callable[[np.ndarray], tuple[float, np.ndarray]]

STEPS = 500
# λ acts through λ·σ̂²/σ0², so the loss can turn on any scale near 0.
_SURVEY = (0.0, 0.002, 0.02, 0.15, 0.5, 1.0)


@dataclass(frozen=True)
class Descent:
    """The final loss on all the data, and how many times a loss and its gradient were computed.

    For a feature network the loss is estimated from some of the rows.
    """

    value: float
    evaluations: int


def descend(
    loss: BoundLoss,
    posterior: Posterior,
    *,
    optimizer: OptimizerFactory | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    on_step: Listener | None = None,
) -> Descent:
    """Minimise ``loss(posterior)`` in place, by gradients from autograd.

    By default SciPy's L-BFGS-B follows them; it needs no learning rate and never ends above its
    start. When λ is the only parameter, it descends into every basin that a short survey finds.

    A feature network is trained on minibatches of visited states, by default with `Soap`. Its
    weights are averaged, and an eighth of the rows is kept back to choose when to stop.

    Args:
        optimizer: makes a torch optimiser from a list of parameters, such as
            ``functools.partial(torch.optim.Adam, lr=0.05)``, which is the default on minibatches.
        steps: the optimiser's steps, or about the most evaluations of the default descent:
            500 by default. For a network, the most steps: 600 by default.
        batch_size: units in a minibatch. The learning rate then falls to 0 over the last half of
            the steps, so that the noise dies out. For a network, rows: 512 by default.
        seed: seeds the minibatches.
        on_step: receives the loss's terms at each step, and ``posterior/lambda``, which is the
            loss's λ if it has one. The terms' prefix is ``bound/`` when the value is a
            certificate, and otherwise ``objective/``.
    """
    for name, count in {"steps": steps, "batch_size": batch_size}.items():
        if count is not None:
            check_count(count, name)
    if not any(part.requires_grad for part in (*posterior.parameters(), *loss.parameters())):
        raise ValueError("Every parameter is frozen. Call requires_grad_() on the posterior.")
    trust = loss.trust or posterior.trust

    def report(terms: Terms, whole: bool) -> None:
        prefix = "bound" if whole and loss.proved and not loss.was_trainable else "objective"
        scalars = {f"{prefix}/{name}": term.item() for name, term in terms.items()}
        assert on_step is not None
        on_step(scalars | ({} if trust is None else {"posterior/lambda": trust().item()}))

    if loss.regresses:
        schedule: dict[str, Any] = {
            "optimizer": optimizer,
            "steps": steps,
            "batch_size": batch_size,
        }
        shown = on_step and partial(report, whole=False)
        return Descent(*train(loss, posterior, seed=seed, report=shown, **schedule))
    steps, evaluations, value = steps or STEPS, 0, math.nan
    if batch_size is not None and batch_size >= loss.units:
        batch_size = None
    with torch.enable_grad():
        for phase in loss.phases(posterior):
            objective = _Objective(phase, report if on_step else None)
            if on_step is not None and phase.shown is not None:  # which may move the posterior
                with torch.no_grad():
                    report(loss.terms(posterior), True)
            batched = phase.batched and batch_size is not None
            if not objective.parameters:
                with torch.no_grad():
                    value = phase.terms(None)["total"].item()
            elif optimizer is not None or batched:
                batches = loss.batches(batch_size, seed=seed) if batch_size and batched else None
                value = _follow(objective, optimizer or _adam, steps, batches or repeat(None))
            else:
                only_lambda = len(objective.parameters) == 1 and objective.upper[0] == 1
                (_search_interval if only_lambda else _search_box)(objective, steps)
                value = objective.settle()
            evaluations += objective.evaluations
    return Descent(value, evaluations)


@torch.no_grad()
def along_lambda(loss: BoundLoss, posterior: Posterior) -> Tensor | None:
    """(2, points) λ and the loss with all else as it stands, for a figure; None without a λ."""
    if (trust := loss.trust or posterior.trust) is None:
        return None
    fitted, phase, points = trust().item(), next(loss.phases(posterior)), []
    for lam in sorted({*torch.linspace(0, 1, 21).square().tolist(), fitted}):
        trust.assign(lam)
        points.append((lam, phase.terms(None)["total"].item()))
    trust.assign(fitted)
    return torch.tensor(points, dtype=torch.float64).T


class _Objective:
    """A phase's loss as a function of one flat vector. It remembers the best point."""

    def __init__(self, phase: Phase, report: Callable[[Terms, bool], None] | None) -> None:
        self.phase, self._report, modules = phase, report, nn.ModuleList(phase.modules)
        self.parameters = [p for p in modules.parameters() if p.requires_grad and p.numel()]
        ends = {id(m.position): m.length for m in modules.modules() if isinstance(m, UnitInterval)}
        lengths = [ends.get(id(part), math.inf) for part in self.parameters]
        self.upper = np.repeat(lengths, [part.numel() for part in self.parameters])
        self.evaluations, self.lowest, self.best = 0, math.inf, np.empty(0)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        self.move(point)
        for part in self.parameters:
            part.grad = None
        terms = self.phase.terms(None)
        terms["total"].backward(inputs=self.parameters)
        value, slope = terms["total"].item(), self.slope()
        self.evaluations += 1
        if value < self.lowest:
            self.lowest, self.best = value, point.copy()
            self.report(terms, whole=True)
        if self.lowest == math.inf:
            raise ValueError("The loss is not finite at the start. Check the posterior's scale.")
        return value, slope

    def slope(self) -> np.ndarray:
        return _flatten(torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters)

    def move(self, point: np.ndarray) -> None:
        pieces = torch.from_numpy(point).split([part.numel() for part in self.parameters])
        with torch.no_grad():
            for part, piece in zip(self.parameters, pieces, strict=True):
                part.copy_(piece.view(part.shape))

    def settle(self) -> float:
        self.move(self.best)
        for part in self.parameters:
            part.grad = None
        return self.lowest

    @torch.no_grad()
    def report(self, terms: Terms, *, whole: bool) -> None:
        if self._report is not None:
            self._report(terms if self.phase.shown is None else self.phase.shown(), whole)


def _search_box(objective: _Objective, steps: int) -> None:
    upper, phase = objective.upper, objective.phase
    lower = np.where(upper < math.inf, 0, -math.inf)
    start = _flatten(objective.parameters).clip(lower, upper)
    value, slope = objective(start)
    if np.abs(slope).max() > phase.slope:

        def known(point: np.ndarray) -> tuple[float, np.ndarray]:
            return (value, slope) if np.array_equal(point, start) else objective(point)

        # The stopping rule is absolute below 1, so a loss without a unit gets one from its start.
        unit = 1.0 if phase.slope else 1e-6 * abs(value) or 1.0
        _quasi_newton(known, start, (lower, upper), unit, phase, steps)


def _search_interval(objective: _Objective, steps: int) -> None:
    """Survey [0, 1], then descend wherever the values and slopes show a dip between neighbours."""
    seen: dict[float, tuple[float, float]] = {}

    def probe(point: Any) -> tuple[float, np.ndarray]:
        if (lam := float(point[0])) not in seen:
            value, slope = objective(np.array([lam]))
            seen[lam] = value, slope.item()
        return seen[lam][0], np.array(seen[lam][1:])

    for lam in (min(max(objective.parameters[0].item(), 0.0), 1.0), *_SURVEY):
        probe([lam])
    for left, right in pairwise(sorted(seen)):
        dip = _cubic_minimum(left, *seen[left], right, *seen[right])
        if dip is not None and objective.evaluations < steps:
            unit, left_over = 1e-6 * abs(objective.lowest) or 1.0, steps - objective.evaluations
            _quasi_newton(probe, np.array([dip]), (left, right), unit, objective.phase, left_over)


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


def _quasi_newton(
    function: Sloped, start: np.ndarray, box: tuple[Any, Any], unit: float, phase: Phase, steps: int
) -> None:
    """L-BFGS-B, whose memory grows only linearly with the number of parameters."""
    from scipy import optimize

    highest = function(start)[0] / unit

    def scaled(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = function(point)
        if not (math.isfinite(value) and np.isfinite(slope).all()):  # make the line search retreat
            return highest + abs(highest) + 1, np.zeros_like(slope)
        return value / unit, slope / unit

    options = {"maxfun": steps, "maxiter": steps, "ftol": phase.tolerance, "gtol": phase.slope}
    bounds = optimize.Bounds(*box) if np.isfinite(box[1]).any() else None
    optimize.minimize(
        scaled, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options | {"maxcor": 20}
    )


def _follow(
    objective: _Objective, factory: OptimizerFactory, steps: int, batches: Iterable[Tensor | None]
) -> float:
    """Take a torch optimiser's steps, and return the last loss on all the data."""
    phase, optimizer = objective.phase, factory(objective.parameters)
    rates, flat, least = [group["lr"] for group in optimizer.param_groups], False, math.inf

    def closure() -> Any:
        nonlocal flat, least
        optimizer.zero_grad()
        terms = phase.terms(batch)
        least = min(least, require_finite(terms["total"]))
        terms["total"].backward(inputs=objective.parameters)
        if objective.evaluations == before:
            objective.report(terms, whole=batch is None)
            flat = phase.slope > 0 and np.abs(objective.slope()).max() <= phase.slope
        objective.evaluations += 1
        return terms["total"].detach()

    for step, batch in zip(range(steps), batches, strict=False):
        before, point = objective.evaluations, _flatten(objective.parameters)
        if batch is not None:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min(1, 2 * (1 - step / steps))
        optimizer.step(closure)
        if flat:
            objective.move(point)
            break
    with torch.no_grad():
        terms = phase.terms(None)
    objective.report(terms, whole=True)
    return require_finite(terms["total"], least)


def _adam(parameters: list[nn.Parameter]) -> "torch.optim.Optimizer":
    return torch.optim.Adam(parameters, lr=0.05)


def _flatten(parts: Iterable[Tensor]) -> np.ndarray:
    return torch.cat([part.detach().reshape(-1).to("cpu", torch.float64) for part in parts]).numpy()
