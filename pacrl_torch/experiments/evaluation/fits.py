"""The options of ``conf/bound``, ``conf/posterior`` and ``conf/optimizer``."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from pacrl_torch.bellman.solver import lstd
from pacrl_torch.certificates.result import Result
from pacrl_torch.data.ranges import ReturnRange
from pacrl_torch.data.transitions import Transitions
from pacrl_torch.evaluation.evaluate import evaluate
from pacrl_torch.experiments.config import build, check_values, plain
from pacrl_torch.experiments.evaluation.progress import Progress
from pacrl_torch.experiments.problem import RunInputs
from pacrl_torch.losses.base import BoundLoss
from pacrl_torch.losses.descent import descend
from pacrl_torch.losses.pac_bayes import PACBayesLoss
from pacrl_torch.models.gaussian import GaussianPosterior
from pacrl_torch.models.interpolated import LambdaPosterior
from pacrl_torch.models.prior import GaussianPrior, Posterior

CURVE_POINTS = 21  # closer together near λ = 0, where a loss turns fastest


def two_stage(
    config: DictConfig,
    problem: RunInputs,
    progress: Progress,
    *,
    horizon: int | None,
    claims: list[str] | None,
    forgetting_time: float | None,
) -> Result:
    """Run `evaluate`."""
    overrides = HydraConfig.get().overrides.task
    if unused := [each for each in overrides if each.startswith(("posterior", "optimizer"))]:
        print(
            f"note: bound=two_stage has its own posterior and optimiser, so it ignores "
            f"{' '.join(unused)}; add bound=pac_bayes, theorem3 or plug_in",
            file=sys.stderr,
        )
    options = {
        "prior": problem.priors[0] if len(problem.priors) == 1 else problem.priors or None,
        "structure": config.prior.structure,
        "horizon": horizon,
        "claims": claims,
        "forgetting_time": forgetting_time,
        "assumptions": tuple(problem.domain.assumptions),
        **problem.declarations,
        **getattr(problem.domain, "evaluate_options", {}),
    }
    return evaluate(
        problem.data,
        problem.features,
        delta=config.delta,
        seed=config.seed,
        device=config.device,
        on_step=progress,
        **options,
    )


def one_loss(
    config: DictConfig,
    problem: RunInputs,
    progress: Progress,
    *,
    loss: type[BoundLoss[Any]],
    horizon: int | None,
) -> Result:
    """Descend one loss on all the data, then certify its posterior with the proved bound.

    That bound holds for every posterior at once, so it does not matter which loss chose this one.
    """
    if problem.features is None or not isinstance(problem.data, Transitions):
        raise ValueError(
            "a single loss needs data in memory and features that were fixed without it: "
            "add features=tiles, radial, fourier or one_hot, or use bound=two_stage"
        )
    if len(problem.priors) > 1 or config.prior.structure != "auto":
        raise ValueError("several priors, or a prior.structure, need bound=two_stage")
    data = problem.data.to(config.device)
    prior = problem.priors[0] if problem.priors else _wide_prior(problem)
    options = {**problem.declarations, "delta": config.delta, "horizon": horizon}
    objective = loss(data, problem.features, prior, **options)
    proved = (
        objective
        if isinstance(objective, PACBayesLoss)
        else PACBayesLoss(data, problem.features, prior, **options)
    )
    posterior = build(config, "posterior", problem, prior).to(config.device)
    descend(objective, posterior, **_schedule(config), seed=config.seed, on_step=progress)

    result = proved.certify(posterior)
    assumptions = (*result.certificate.assumptions, *problem.domain.assumptions)
    trust = _holder_of_lambda(objective, posterior) if problem.priors else None
    return replace(
        result,
        certificate=replace(result.certificate, assumptions=assumptions),
        lam=None if trust is None else trust.lam.item(),
        lambda_curve=None if trust is None else _along_lambda(objective, posterior, trust),
        vocabulary=problem.data.vocabulary,
    )


def lambda_posterior(
    problem: RunInputs,
    prior: GaussianPrior,
    *,
    lam: float,
    empirical_std: float,
    ridge: float,
    learn_empirical: bool,
) -> Posterior:
    """The paper's family around the LSTD solution."""
    assert isinstance(problem.data, Transitions) and problem.features is not None
    return LambdaPosterior(
        prior,
        empirical_mean=lstd(
            problem.data, problem.features, gamma=problem.domain.gamma, ridge=ridge
        ),
        empirical_std=empirical_std,
        lam=lam,
        learn_empirical=learn_empirical,
    )


def gaussian_posterior(
    problem: RunInputs, prior: GaussianPrior, *, covariance: Literal["diagonal", "full"]
) -> Posterior:
    """A free Gaussian that starts at the prior."""
    return GaussianPosterior(prior, covariance=covariance)


def _schedule(config: DictConfig) -> dict[str, Any]:
    """The keywords of `descend`. Without a ``_target_`` it uses its own optimiser."""
    entries = plain(config, "optimizer")
    schedule = {name: entries.get(name) for name in ("steps", "batch_size")}
    check_values(descend, schedule, prefix="optimizer.")
    if "_target_" not in entries:
        return schedule
    return schedule | {"optimizer": partial(build, config, "optimizer", omit=tuple(schedule))}


def _wide_prior(problem: RunInputs) -> GaussianPrior:
    """Stands in for an absent prior: weights around 0, on the scale of the returns."""
    domain, features = problem.domain, problem.features
    limits = ReturnRange.declare(domain.gamma, domain.reward_range, domain.return_range)
    assert features is not None
    scale = 1.0 if limits is None else max(abs(limits.low), abs(limits.high))
    return GaussianPrior(torch.zeros(features.size), std=scale / 4, features=features)


def _holder_of_lambda(objective: BoundLoss[Any], posterior: Posterior) -> Any:
    """The plug-in loss has a λ of its own; otherwise only the paper's family has one."""
    return next((each for each in (objective, posterior) if hasattr(each, "lam")), None)


@torch.no_grad()
def _along_lambda(objective: BoundLoss[Any], posterior: Posterior, trust: Any) -> torch.Tensor:
    fitted, points = trust.lam.item(), []
    for lam in sorted({*torch.linspace(0, 1, CURVE_POINTS).square().tolist(), fitted}):
        trust.lam = lam
        points.append((lam, objective(posterior).item()))
    trust.lam = fitted
    return torch.tensor(points).T
