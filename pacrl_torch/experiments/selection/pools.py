"""A pool of linear candidates such as a sweep leaves behind: good, underfit and overfit."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from ...data.transitions import Transitions
from ...features.base import FeatureMap
from ...models.policy import count_actions
from ...selection.candidates import Policy, logged_actions
from ...selection.learners import fitted_q_iteration, lspi

QFunction = Callable[[Tensor], Tensor]

LARGEST_LSPI = 2000


def linear_pool(
    data: Transitions,
    bases: Mapping[str, FeatureMap],
    *,
    gamma: float,
    actions: int | None = None,
    policy: Policy | None = None,
) -> dict[str, QFunction]:
    """Five candidates by fitted Q-iteration for each basis, and one by LSPI unless it is large."""
    actions = actions or count_actions(logged_actions(data))
    iterate = partial(
        fitted_q_iteration, gamma=gamma, iterations=50, actions=actions, policy=policy
    )
    solve = partial(lspi, gamma=gamma, actions=actions, policy=policy, iterations=4)
    third, tenth = data[: max(len(data) // 3, 1)], data[-max(len(data) // 10, 1) :]
    pool: dict[str, QFunction] = {}
    for name, basis in bases.items():
        pool[f"{name}, 5 iterations"] = iterate(data, basis, iterations=5)
        pool[f"{name}, 20 iterations"] = iterate(data, basis, iterations=20)
        pool[f"{name}, ridge 1"] = iterate(data, basis, ridge=1.0)
        pool[f"{name}, a third of the data"] = iterate(third, basis, ridge=0.1)
        pool[f"{name}, a tenth of the data"] = iterate(tenth, basis, ridge=0.001)
        if basis.size * actions <= LARGEST_LSPI:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # cut short
                pool[f"{name}, LSPI"] = solve(data, basis, ridge=0.1)
    return pool
