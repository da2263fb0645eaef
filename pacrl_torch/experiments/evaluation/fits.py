"""The options of ``conf/bound``, ``conf/posterior`` and ``conf/optimizer``."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from omegaconf import DictConfig

from pacrl_torch.bellman.moments import require_dense
from pacrl_torch.bellman.solver import solve_lstd
from pacrl_torch.certificates.declarations import Declarations
from pacrl_torch.certificates.result import Result
from pacrl_torch.data.transitions import Transitions
from pacrl_torch.domains.logs import Declared
from pacrl_torch.evaluation.evaluate import evaluate
from pacrl_torch.experiments.config import build, check_values, plain
from pacrl_torch.experiments.evaluation.progress import Progress
from pacrl_torch.experiments.problem import RunInputs, declarations
from pacrl_torch.features.network import untrained
from pacrl_torch.losses.base import BoundLoss
from pacrl_torch.losses.descent import along_lambda, descend
from pacrl_torch.losses.pac_bayes import PACBayesLoss
from pacrl_torch.losses.plug_in import PlugInLoss
from pacrl_torch.losses.statistics import step_moments
from pacrl_torch.models.gaussian import GaussianPosterior
from pacrl_torch.models.interpolated import LambdaPosterior
from pacrl_torch.models.prior import GaussianPrior, Posterior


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
    domain, priors = problem.domain, problem.priors
    if isinstance(domain, Declared) and domain.forgetting_time is not None:
        forgetting_time = domain.forgetting_time
    return evaluate(
        problem.data,
        problem.features,
        prior=priors[0] if len(priors) == 1 else priors or None,
        structure=config.prior.structure,
        posterior=build(config, "posterior"),
        horizon=horizon,
        claims=claims,
        forgetting_time=forgetting_time,
        assumptions=tuple(domain.assumptions),
        delta=config.delta,
        seed=config.seed,
        device=config.device,
        on_step=progress,
        **declarations(domain),
        **_schedule(config),
    )


def one_loss(
    config: DictConfig,
    problem: RunInputs,
    progress: Progress,
    *,
    loss: Callable[..., BoundLoss],
    horizon: int | None,
) -> Result:
    """Descend one loss on all the data, then certify its posterior with the proved bound.

    That bound holds for every posterior at once, so it does not matter which loss chose this one.
    """
    if (
        problem.features is None
        or untrained(problem.features)
        or not isinstance(problem.data, Transitions)
    ):
        raise ValueError(
            "a single loss needs data in memory and features that were fixed without it: "
            "add features=tiles, radial, fourier or one_hot, or use bound=two_stage"
        )
    if len(problem.priors) > 1 or config.prior.structure != "auto":
        raise ValueError("several priors, or a prior.structure, need bound=two_stage")
    data = problem.data.to(config.device)
    options = {**declarations(problem.domain), "delta": config.delta, "horizon": horizon}
    prior = problem.priors[0] if problem.priors else _wide_prior(problem, options)
    objective = loss(data, problem.features, prior, **options)
    proved = (
        objective
        if isinstance(objective, PACBayesLoss)
        else PACBayesLoss(data, problem.features, prior, **options)
    )
    family = build(config, "posterior")
    posterior = (
        family(proved) if callable(family) else GaussianPosterior(proved.prior, covariance=family)
    )
    descend(objective, posterior, **_schedule(config), seed=config.seed, on_step=progress)

    result = proved.certify(posterior)
    assumptions = (*result.certificate.assumptions, *problem.domain.assumptions)
    trust = (objective.trust or posterior.trust) if problem.priors else None
    return replace(
        result,
        certificate=replace(result.certificate, assumptions=assumptions),
        lam=None if trust is None else trust().item(),
        lambda_curve=None if trust is None else along_lambda(objective, posterior),
        vocabulary=problem.data.vocabulary,
    )


def lambda_family(
    *, lam: float, empirical_std: float, ridge: float, learn_empirical: bool
) -> Callable[[BoundLoss], Posterior]:
    """The paper's family, between a loss's prior and the LSTD solution on its data."""

    @torch.no_grad()
    def posterior(loss: BoundLoss) -> Posterior:
        require_dense(loss.features)
        steps = step_moments(loss.sample, loss.features)
        return LambdaPosterior(
            loss.posterior().prior
            if isinstance(loss, PlugInLoss) and not loss.priors
            else loss.prior,
            empirical_mean=solve_lstd(steps.phi_psi.to_dense(), steps.phi_y, ridge=ridge),
            empirical_std=empirical_std,
            lam=lam,
            learn_empirical=learn_empirical,
        )

    return posterior


def gaussian_family(*, covariance: Literal["diagonal", "full"]) -> str:
    """A free Gaussian, by the name that `evaluate` knows."""
    return covariance


def _schedule(config: DictConfig) -> dict[str, Any]:
    """The keywords of `descend`. Without a ``_target_`` it uses its own optimiser."""
    entries = plain(config, "optimizer")
    schedule = {name: entries.get(name) for name in ("steps", "batch_size")}
    check_values(descend, schedule, prefix="optimizer.")
    if "_target_" not in entries:
        return schedule
    return schedule | {"optimizer": partial(build, config, "optimizer", omit=tuple(schedule))}


def _wide_prior(problem: RunInputs, options: dict[str, Any]) -> GaussianPrior:
    """Stands in for an absent prior: weights around 0, on the scale of the returns."""
    features, limits = problem.features, Declarations.check(**options).limits
    assert features is not None
    scale = 1.0 if limits is None else max(abs(limits.low), abs(limits.high))
    return GaussianPrior(torch.zeros(features.size), std=scale / 4, features=features)
