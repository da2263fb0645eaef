"""One family's true values, priors and baselines. Only scores ever see the true values."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import pacrl_torch as pacrl
from pacrl_torch.data.transitions import FIELDS
from pacrl_torch.domains.truth import Truth

from .family import NEIGHBOURS, Family

RIDGES = torch.logspace(-8, 4, 25, dtype=torch.float64).tolist()
LAMBDAS = [0, 0.01, 0.03, *(tenth / 10 for tenth in range(1, 11))]
Tensors = dict[str, Tensor]


class Bench:
    """``cache`` keeps what is slow. Files are found by name, so empty it after editing a family."""

    def __init__(self, name: str, family: Family, cache: Path) -> None:
        self.family, self._folder, domain = family, cache / name, family.domain
        self.truth = Truth(**self._cached("truth", lambda: vars(domain.truth(2000))))
        self.means = self._cached("priors", lambda: {n: self._fit(n) for n in NEIGHBOURS})
        names = ("gamma", "reward_range", "return_range", "stationary")
        self.options: dict[str, Any] = {name: getattr(domain, name) for name in names}

    def sample(self, size: int, seed: int) -> pacrl.Transitions:
        """The logs of one run, which all priors share."""

        def draw() -> Tensors:
            data = self.family.domain.sample(size, self.family.length, seed=seed)
            return {name: field for name in FIELDS if (field := getattr(data, name)) is not None}

        fields: dict[str, Any] = self._cached(f"sample-{size}-{seed}", draw)
        return pacrl.Transitions(**fields)

    def prior(self, kind: str) -> pacrl.GaussianPrior | None:
        """The prior of one kind, with the paper's spread."""
        return None if kind == "none" else pacrl.GaussianPrior(self.means[kind], std=0.1)

    def errors(self, values: Tensor) -> Tensor:
        """The true errors of (states, ...) values, clipped to the range."""
        return self.truth.errors(self.family.domain.value_range.clip(values))

    def baselines(self, size: int, seed: int) -> Tensors:
        """The errors of every setting of both baselines, under "paper KIND" and "ridge KIND"."""
        return self._cached(
            f"baselines-{size}-{seed}", lambda: self._rivals(self.sample(size, seed))
        )

    def _rivals(self, data: pacrl.Transitions) -> Tensors:
        features, gamma = self.family.features, self.family.domain.gamma

        def with_intercept(states: Tensor) -> Tensor:
            return torch.nn.functional.pad(features(states), (0, 1), value=1.0)

        moments = pacrl.td_moments(data, with_intercept, gamma=gamma)
        matrix, vector, rows = moments.phi_psi, moments.phi_y, with_intercept(self.truth.states)
        centres = torch.stack([self.means[kind] for kind in NEIGHBOURS], 1)
        centres = torch.nn.functional.pad(centres, (0, 1, 0, 1))  # "none" is centred on a constant
        plain, centred = [], []
        for ridge in RIDGES:
            penalty = torch.diag(torch.tensor([ridge] * features.size + [1e-9]).double())
            system = matrix + penalty
            plain.append(rows[:, :-1] @ torch.linalg.solve_ex(system[:-1, :-1], vector[:-1])[0])
            steps = torch.linalg.solve_ex(system, vector[:, None] - matrix @ centres)[0]
            centred.append(rows @ (centres + steps))
        empirical, ridged = (torch.stack(part, 1).nan_to_num() for part in (plain, centred))
        shrunk = self.errors(ridged)
        errors = {"paper none": self.errors(empirical), "ridge none": shrunk[:, -1]}
        for column, kind in enumerate(NEIGHBOURS):
            prior = rows @ centres[:, column, None]
            # With σ0 = σ̂, as in the paper, the family's mean is (λθ0 + θ̂)/(λ + 1).
            family = [torch.lerp(empirical, prior, lam / (lam + 1)) for lam in LAMBDAS]
            errors[f"paper {kind}"] = self.errors(torch.cat(family, 1))
            errors[f"ridge {kind}"] = shrunk[:, [column, -1]].flatten()
        return errors

    def _fit(self, kind: str) -> Tensor:
        family = self.family
        neighbour, count = getattr(family, kind), 100_000 // (family.length or 25)
        data = neighbour.sample(count, family.length, seed=10**6)
        return pacrl.lstd(data, family.features, gamma=neighbour.gamma)

    def _cached(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        path = self._folder / f"{name}.safetensors"
        if not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file({key: part.contiguous().clone() for key, part in compute().items()}, path)
        return load_file(path)
