"""A differentiable upper bound on the inverse of the binary relative entropy."""

import math

from torch import Tensor

_KNEE = 1.0  # 1 - exp(-x) is continued along its tangent from here
_LARGEST_TILT = 50.0


def kl_upper(mean: Tensor, budget: Tensor) -> Tensor:
    """A bound on every q with kl(p ‖ q) ≤ ``budget`` for some p ≤ ``mean``.

    For each tilt b > 0, q ≤ (1 - exp(-b·mean - budget))/(1 - exp(-b)), and the best b gives the
    inverse exactly. An imperfect search therefore errs upward, and the gradient at the best b is
    the implicit one.

    The true inverse flattens as it nears 1, which would stall descent. So the result is exact up
    to q = 1 - 1/e at least, and then keeps rising, past 1 if need be.

    >>> import torch
    >>> round(kl_upper(torch.tensor(0.1), torch.tensor(0.05)).item(), 4)
    0.2201
    """
    tilt = _best_tilt(float(mean.detach()), float(budget.detach()))
    exponent = tilt * mean + budget
    bent = exponent.clamp_max(_KNEE)
    numerator = -(-bent).expm1() + math.exp(-_KNEE) * (exponent - bent)
    return numerator / -math.expm1(-tilt) * (1 + 1e-12)


def _best_tilt(mean: float, budget: float) -> float:
    """Bisect on the sign of the bound's derivative, which changes once."""
    low, high = 0.0, _LARGEST_TILT
    for _ in range(60):
        tilt = (low + high) / 2
        exponent = tilt * mean + budget
        bent = min(exponent, _KNEE)
        if mean * math.expm1(tilt) < math.expm1(bent) + exponent - bent:
            low = tilt
        else:
            high = tilt
    return high
