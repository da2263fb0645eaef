"""The tasks and the methods of Fard, Pineau and Szepesvári (2011), with `evaluate` beside them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ...bellman.moments import td_moments
from ...bellman.solver import lstd, solve_lstd
from ...data.transitions import Transitions
from ...domains.base import Domain
from ...domains.priors import source_prior
from ...evaluation.evaluate import evaluate
from ...losses.descent import descend
from ...losses.theorem3 import Theorem3Loss
from ...models.base import Gaussian
from ...models.clipped import clipped_normal
from ...models.interpolated import LambdaPosterior
from ..problem import declarations

PAPER_STD = 0.1  # the paper's σ0 and σ̂
TEST_STATES = 10_000
TEST_SEED = 2**40  # no run has this seed
RIDGES = torch.logspace(-8, 3, 23, dtype=torch.float64).tolist()
LAMBDAS = [0, 0.01, 0.03, *(tenth / 10 for tenth in range(1, 11))]
GRID = torch.linspace(0, 1, 51, dtype=torch.float64)
HINDSIGHT = "λ and ridge in hindsight"
OURS = "evaluate"
# The paper's (c1, c2), fitted on seeds 0 to 29 to the λs of its Table 1. They prove no bound.
FITTED = (3e-6, 1.0)
CONSTANTS: dict[str, Any] = {"proved": "proved", "estimated": "estimated", "fitted": FITTED}


class PaperTask:
    """A domain on its own features, sampled in `trajectories` runs of `length` steps.

    Attributes:
        prior: the paper's: LSTD on a very large sample of the domain's source task.
        truth: the states and values on which errors are measured.
        rows: the features of those states.
    """

    def __init__(self, name: str, domain: Domain, trajectories: int, length: int) -> None:
        self.name, self.domain, self.features = name, domain, domain.features()
        self.declarations = declarations(domain)
        self.trajectories, self.length = trajectories, length
        self.prior = source_prior(
            domain, self.features, std=PAPER_STD, trajectories=50_000, seed=TEST_SEED
        )
        self.truth = domain.truth(TEST_STATES, seed=TEST_SEED)
        self.rows = self.features.encode(self.truth.states)

    def sample(self, seed: int) -> Transitions:
        """The data of one run."""
        return self.domain.sample(self.trajectories, self.length, seed=seed)

    def weight_error(self, weights: Tensor) -> float:
        """The true error of the linear function with these weights, clipped to the range."""
        return self.truth.error(self.domain.value_range.clip(self.rows @ weights))

    def family_errors(self, data: Transitions) -> Tensor:
        """(ridges, λs) the true errors of the paper's family, over `RIDGES` and `LAMBDAS`.

        With σ0 = σ̂, as in the paper, the family's mean is (λ θ0 + θ̂) / (λ + 1).
        """
        moments = td_moments(data, self.features, gamma=self.domain.gamma)
        path = [solve_lstd(moments.phi_psi, moments.phi_y, ridge=ridge) for ridge in RIDGES]
        empirical, prior = self.rows @ torch.stack(path, dim=1), self.rows @ self.prior.mean
        means = (torch.lerp(empirical, prior[:, None], lam / (lam + 1)) for lam in LAMBDAS)
        return torch.stack([self.truth.errors(self.domain.value_range.clip(m)) for m in means], 1)

    def tune_in_hindsight(self, samples: list[Transitions]) -> tuple[float, float]:
        """The ridge and λ of the paper's family with the least mean true error."""
        errors = torch.stack([self.family_errors(data) for data in samples]).mean(dim=0)
        ridge, lam = divmod(int(errors.argmin()), len(LAMBDAS))
        return RIDGES[ridge], LAMBDAS[lam]


class Outcome(NamedTuple):
    """One method in one run.

    Attributes:
        error: of the returned function.
        posterior_error: the mean error of a function drawn from the posterior.
        probe: the returned function's value at the probe state, if there is one.
    """

    error: float
    posterior_error: float
    lam: float | None
    probe: float | None = None


Outcomes = dict[str, list[Outcome]]


def paper_posteriors(task: PaperTask, data: Transitions) -> dict[str, LambdaPosterior]:
    """The paper's family at λ = 0, at λ = 1, and where each search of Theorem 3 ends."""
    features, prior, options = task.features, task.prior, task.declarations
    empirical = lstd(data, features, gamma=options["gamma"])

    def member(lam: float) -> LambdaPosterior:
        return LambdaPosterior(prior, empirical_mean=empirical, empirical_std=PAPER_STD, lam=lam)

    chosen = {"empirical": member(0), "Bayesian": member(1)}
    variance = "co_estimated" if task.domain.true_value_rollouts > 1 else None
    for name, constants in CONSTANTS.items():
        loss = Theorem3Loss(
            data, features, prior, constants=constants, variance=variance, **options
        )
        searched, descended, losses = member(0), member(0.5), []
        with torch.no_grad():
            for lam in GRID.tolist():
                searched.lam = lam
                losses.append(loss(searched))
        searched.lam = float(GRID[torch.stack(losses).argmin()])
        descend(loss, descended)
        chosen[f"λ by grid, {name} constants"] = searched
        chosen[f"λ by descent, {name} constants"] = descended
    return chosen


def compare(task: PaperTask, seeds: Sequence[int], *, probe: Tensor | None = None) -> Outcomes:
    """Every row of a table, in every run. `probe` is a (1, k) state whose value is kept."""
    outcomes: Outcomes = {}
    samples = {seed: task.sample(seed) for seed in seeds}
    ridge, lam = task.tune_in_hindsight(list(samples.values()))
    for seed, data in tqdm(samples.items(), desc=task.name, disable=None, leave=False):
        family = paper_posteriors(task, data)
        tuned = lstd(data, task.features, gamma=task.domain.gamma, ridge=ridge)
        family[HINDSIGHT] = LambdaPosterior(
            task.prior, empirical_mean=tuned, empirical_std=PAPER_STD, lam=lam
        )
        run = {"prior alone": _outcome(task, task.prior, None, probe)}
        for name, posterior in family.items():
            run[name] = _outcome(task, posterior, posterior.lam.item(), probe)
        result = evaluate(data, task.features, prior=task.prior, seed=seed, **task.declarations)
        run[OURS] = Outcome(
            error=task.truth.error(result.value(task.truth.states)),
            posterior_error=_posterior_error(task, result.as_prior()),
            lam=result.lam,
            probe=None if probe is None else result.value(probe).item(),
        )
        for name, outcome in run.items():
            outcomes.setdefault(name, []).append(outcome)
    return outcomes


@torch.no_grad()
def _outcome(
    task: PaperTask, gaussian: Gaussian, lam: float | None, probe: Tensor | None
) -> Outcome:
    value = None
    if probe is not None:
        value = task.domain.value_range.clip(task.features(probe) @ gaussian.mean).item()
    return Outcome(task.weight_error(gaussian.mean), _posterior_error(task, gaussian), lam, value)


@torch.no_grad()
def _posterior_error(task: PaperTask, gaussian: Gaussian) -> float:
    limits, rows = task.domain.value_range, task.rows
    drawn = clipped_normal(
        rows @ gaussian.mean, gaussian.row_variance(rows), limits.low, limits.high
    )
    return task.truth.error(drawn.mean) + float(task.truth.weights @ drawn.variance)
