"""The ICU-Sepsis benchmark (Choudhary, Gupta and Thomas; MIT licence), with exact values."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from .finite import FiniteMDP

PolicyName = Literal["clinicians", "random", "optimal"]
DEATH, SURVIVAL = 713, 714  # the one state after them is the package's absorbing state


class ICUSepsis(FiniteMDP):
    """Treating sepsis in intensive care, as modelled from the MIMIC-III records.

    There are 713 states of a patient and 25 doses of fluids and vasopressors. An episode ends in
    survival, which pays 1, or in death, so at γ = 1 a value is a probability of survival. It is a
    benchmark, and no guide to treatment. The tables come from the `icu-sepsis` package.

    Args:
        policy: the one to evaluate: the clinicians' as the records show it, uniform, or optimal.
        source: the policy whose values give the prior.
        gamma: the discount.

    Attributes:
        measurements: (716, 47) the centre of each state's cluster of clinical measurements.
    """

    def __init__(
        self,
        *,
        policy: PolicyName = "clinicians",
        source: PolicyName = "random",
        gamma: float = 1.0,
    ) -> None:
        for role, name in {"policy": policy, "source": source}.items():
            if name not in get_args(PolicyName):
                raise ValueError(f"{role} must be one of {get_args(PolicyName)}, not {name!r}.")
        tables = _tables()
        states, actions = tables["expert_policy"].shape
        ended = np.arange(states) >= DEATH
        odds = np.full((states, actions), 1 / actions)
        if policy == "clinicians":
            odds[~ended] = tables["expert_policy"][~ended]
        elif policy == "optimal":
            greedy = ICUSepsis(policy="random", gamma=gamma).optimal_q_values().argmax(axis=1)
            odds = np.eye(actions)[greedy]
        super().__init__(
            tables["tx_mat"],
            np.broadcast_to((np.arange(states) == SURVIVAL) * 1.0, tables["tx_mat"].shape),
            gamma=gamma,
            policy=odds,
            stop=ended,
            first=tables["d_0"],
            return_range=(0.0, 1.0),
        )
        self.measurements, self._source = tables["state_cluster_centers"], source

    def source(self) -> "ICUSepsis":
        """The same patients under the source policy."""
        return ICUSepsis(policy=self._source, gamma=self.gamma)


@cache
def _tables() -> dict[str, np.ndarray]:
    # The package is found but not imported, which would load the legacy `gym` and pandas.
    package = find_spec("icu_sepsis")
    if package is None or package.origin is None:
        raise ValueError("This domain needs the sepsis extra: pip install icu-sepsis")
    with np.load(Path(package.origin).parent / "envs" / "assets" / "dynamics.npz") as tables:
        names = ("tx_mat", "d_0", "expert_policy", "state_cluster_centers")
        return {name: tables[name] for name in names}
