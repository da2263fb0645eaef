"""`select_policy` with one of its parts taken out."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np

from pacrl_torch.estimators import coverage
from pacrl_torch.estimators.simulation.regression import KernelRidge
from pacrl_torch.estimators.simulation.states import Rules

# Each needs a run of its own, and says whether it concerns finite pools or the others.
PARTS: dict[str, tuple[bool, Callable[[], AbstractContextManager[Any]]]] = {
    "nearby residuals": (
        False,
        lambda: patch.object(KernelRidge, "residuals", lambda _, rows: 0 * rows.targets),
    ),
    "the rules of states": (False, lambda: patch.object(Rules, "restored", lambda _, x, u: x)),
    "the learnt metric": (
        False,
        lambda: patch.object(KernelRidge, "bends", lambda _, x, s: np.eye(x.shape[1])),
    ),
    "leniency to sparse logs": (True, lambda: patch.object(coverage, "SPARSE", 0)),
}
CAUTION = "caution, so that the highest estimate wins"  # which needs no run of its own
