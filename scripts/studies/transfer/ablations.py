"""The fit with one mechanism taken out at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from pacrl_torch.evaluation import refit
from pacrl_torch.losses import covariance, equations, inference, plug_in, statistics

Ablation = Callable[[], AbstractContextManager[Any]]


def _setting(owner: Any, name: str, value: Any) -> Ablation:
    return partial(patch.object, owner, name, value)


OF_THE_FIT: dict[str, Ablation] = {
    "the intercept": _setting(plug_in.PlugInLoss, "adds_constant", False),
    "smooth shapes": _setting(inference, "smooth_shapes", lambda *_: []),
    "shapes along the dynamics": _setting(covariance, "SUMMED", 0),
    "less trust in thin equations": _setting(equations, "THIN", 0.0),
    "the equations of returns": _setting(statistics, "SEVERAL_STEPS", 1e9),
    "the cost of dropping a prior": _setting(plug_in, "DISTRUST", 0.0),
}
NO_REFIT = _setting(refit, "REFITTED_UNITS", 0)
