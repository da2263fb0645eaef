"""Problems with known answers, and their baselines, computed once and kept on disk."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...bellman.moments import td_moments
from ...data.transitions import FIELDS, Transitions
from ...domains.truth import Truth
from ...features.base import FeatureMap
from ...features.rows import Rows
from ...models.prior import GaussianPrior
from . import baselines, reference
from .suite import PAPER_STD, TASKS, Cell

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Problem:
    """All that a method may see: `evaluate(data, features, prior=prior, **options)`."""

    data: Transitions
    features: FeatureMap
    prior: GaussianPrior | None
    options: dict[str, Any]


class TaskBench:
    """One task of the suite, with its true values, priors, samples and baselines.

    Args:
        name: a key of `suite.TASKS`.
        cache: a folder for everything that is slow to compute. Files are found by name alone, so
            empty it after changing a task, a baseline or the recordings.
        recordings: the folder that the recorded epilepsy model reads.
    """

    def __init__(
        self, name: str, *, cache: Path | None = None, recordings: Path | None = None
    ) -> None:
        self.task = TASKS[name]
        self.domain = self.task.domain(recordings)
        self.features = self.task.features(self.domain)
        self._folder = None if cache is None else Path(cache) / name
        self._errors: dict[str, Tensors] = {}

    @cached_property
    def truth(self) -> Truth:
        """The states and values on which errors are measured."""
        return Truth(**self._cached("truth", lambda: vars(reference.true_values(self.domain))))

    @cached_property
    def prior_means(self) -> Tensors:
        """The weights of each of the suite's priors."""
        options = {"shift": self.task.shift, "scale": self.task.scale}
        return self._cached(
            "priors", lambda: reference.prior_means(self.domain, self.features, **options)
        )

    def prior_mean(self, kind: str) -> Tensor | None:
        """The weights of one kind of prior; None if it is absent."""
        if kind == "absent":
            return None
        return self._source_mean if kind == "source" else self.prior_means[kind]

    @cached_property
    def _source_mean(self) -> Tensor:
        def fit() -> Tensors:
            return {"mean": reference.source_mean(self.domain, self.features)}

        return self._cached("source", fit)["mean"]

    def error(self, values: Tensor) -> float:
        """The true error of (n,) values at `truth.states`, clipped to the range."""
        return self.truth.error(self.domain.value_range.clip(values))

    def weight_error(self, weights: Tensor) -> float:
        """The true error of the linear function with these weights, clipped to the range."""
        return self.error(self.rows @ weights)

    @cached_property
    def rows(self) -> Rows:
        """The features of `truth.states`."""
        return self.features.encode(self.truth.states)

    def problem(self, cell: Cell, seed: int) -> Problem:
        """One run of a cell. Cells that differ only in their prior share the sample."""
        domain, mean = self.domain, self.prior_mean(cell.prior)
        prior = None if mean is None else GaussianPrior(mean, std=PAPER_STD)
        options = {
            "gamma": domain.gamma,
            "reward_range": domain.reward_range,
            "return_range": domain.return_range,
            "stationary": domain.stationary,
            "seed": seed,
        }
        return Problem(self._sample(cell, seed), self.features, prior, options)

    def baseline_errors(self, cell: Cell, seed: int) -> tuple[Tensor, float]:
        """One run's errors: of the paper's family, (ridges, λs), and of cross-validated LSTD."""
        # The suite's priors share their work; the paper's tables need only their own.
        own = cell.prior == "source"
        means = {"source": self._source_mean} if own else self.prior_means
        name = f"{'source' if own else 'baselines'}-{_run_name(cell, seed)}"
        if name not in self._errors:
            found = self._cached(name, lambda: self._baselines(self._sample(cell, seed), means))
            self._errors[name] = {kind: table.clone() for kind, table in found.items()}
        errors = self._errors[name]
        return errors[cell.prior], float(errors["cross_validated"])

    def _sample(self, cell: Cell, seed: int) -> Transitions:
        def draw() -> Tensors:
            data = self.domain.sample(cell.trajectories, cell.length, seed=seed)
            return {name: field for name in FIELDS if (field := getattr(data, name)) is not None}

        return Transitions(**self._cached(f"sample-{_run_name(cell, seed)}", draw))

    def _baselines(self, data: Transitions, means: Tensors) -> Tensors:
        gamma, limits = self.domain.gamma, self.domain.value_range
        path = self.rows @ baselines.ridge_path(td_moments(data, self.features, gamma=gamma))
        errors = {"absent": self.truth.errors(limits.clip(path))[:, None]}
        for kind, mean in means.items():
            family = baselines.paper_family(path, self.rows @ mean)
            errors[kind] = torch.stack([self.truth.errors(limits.clip(v)) for v in family], dim=1)
        chosen = baselines.cross_validate_ridge(data, self.features, gamma=gamma, limits=limits)
        return errors | {"cross_validated": errors["absent"][chosen, 0].clone()}

    def _cached(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        if self._folder is None:
            return compute()
        path = self._folder / f"{name}.safetensors"
        if not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}.partial")
            save_file({key: value.contiguous() for key, value in compute().items()}, partial)
            partial.replace(path)
        return load_file(path)


def _run_name(cell: Cell, seed: int) -> str:
    return f"{cell.trajectories}x{cell.length or 'all'}-{seed}"
