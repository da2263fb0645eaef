"""The whole job: fit on each fold, certify on the other, and return the average."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..certificates.certificate import Certificate
from ..certificates.certifier import certificate, refusal
from ..certificates.declarations import Declarations
from ..certificates.held_out import HeldOut, Outcome
from ..certificates.result import Result, consulted_results, result_of
from ..certificates.reuse import fingerprints_of
from ..certificates.sample import Sample, check_together
from ..data.fingerprint import Fingerprint
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..losses.base import OptimizerFactory
from ..losses.descent import Listener
from ..models.policy import ContinuousPolicy
from ..models.prior import GaussianPrior
from ..models.value import ActionAverage, LinearValue, ValueFunction
from .folds import folds
from .ingredients import Function, Ingredients
from .networks import worth_trying
from .off_policy import Logs, check_estimator, continuous_result, with_target
from .refit import keep_near, wants_refit
from .stages import PosteriorFamily, Stages, pooled_posterior

RETRY_SHARE = 0.1  # of δ, for a second fit of action values


@torch.inference_mode(False)  # the descents need gradients, whatever the caller's mode
@torch.no_grad()
def evaluate(
    data: Transitions | TransitionStream,
    features: Function | None = None,
    *,
    gamma: float,
    reward_range: Sequence[float] | None = None,
    return_range: Sequence[float] | None = None,
    prior: GaussianPrior | Sequence[GaussianPrior] | None = None,
    train_features: bool | None = None,
    delta: float = 0.05,
    seed: int = 0,
    stationary: bool = False,
    horizon: int | None = None,
    finite_horizon: int | None = None,
    forgetting_time: float | None = None,
    mixing_time: float | None = None,
    policy: Function | None = None,
    estimator: str = "auto",
    concentrability: float | None = None,
    claims: Sequence[str] | None = None,
    structure: str = "auto",
    posterior: PosteriorFamily = "diagonal",
    optimizer: OptimizerFactory | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    assumptions: Sequence[str] = (),
    device: torch.device | str | None = None,
    on_step: Callable[[dict[str, float]], None] | None = None,
) -> Result:
    """Fit the value function of the policy that logged the data, and certify it.

    Args:
        data: transitions in memory, or a stream of them.
        features: a feature map, or any callable from (n, ...) observations to (n, d) features,
            chosen without these data. By default the prior's, or else chosen on each fold.
        gamma: the discount.
        reward_range: holds every possible reward.
        return_range: holds the return-to-go from every reachable state; needed for gamma = 1.
            Without either range there is a fit, but no certificate.
        prior: one or several beliefs about the weights, used as far as the data supports them.
        train_features: True trains a copy of the network ``features`` on each fold, or else
            `NeuralFeatures`. By default those are trained if they are passed untrained, or if no
            features are given and the fold favours them over fixed ones. False never trains.
        delta: the probability that any statement of the certificate is false.
        seed: fixes the split into folds. Choose it before you see the result.
        stationary: declares that first states follow a ρ with ρP ≤ ρ, which lets short windows
            bootstrap from the value function.
        horizon: the steps in a certified window; by default the other fold's lengths decide.
        finite_horizon: declares that the task itself ends after this many steps. Values then
            depend on the step, and ``reward_range`` bounds the return even at gamma = 1.
        forgetting_time: declares τ for long trajectories, and certifies under their stationary
            distribution.
        mixing_time: declares the same in steps: after this many, from any state, the total
            variation from the stationary distribution is at most 1/4.
        policy: a target policy, as for `compare`. Its value is estimated and certified. For
            discrete actions Q^π is fitted too, and its Bellman residual is certified.
        estimator: of a target policy's value, as for `compare`.
        concentrability: declares C, which turns that residual into a value error.
        claims: which of ``value_error``, ``policy_value``, ``visited_error`` and
            ``bellman_residual`` share δ. By default the first two.
        structure: how the weights may depart from the prior: ``auto``, ``smooth``, ``sparse`` or
            ``independent``.
        posterior: the covariance of both stages' posteriors, ``diagonal`` or ``full``; or a
            function from a fold's `PlugInLoss` to its first posterior.
        optimizer, steps, batch_size: as for `descend`: in both stages, or for a network that you
            ask to train.
        assumptions: your own, to be listed in the certificate.
        device: where to compute; by default where the data is.
        on_step: called with the scalars of each step of the two descents.
    """
    asked = Declarations.check(
        gamma=gamma,
        reward_range=reward_range,
        return_range=return_range,
        delta=delta,
        stationary=stationary,
        horizon=horizon,
        finite_horizon=finite_horizon,
        forgetting_time=forgetting_time,
        mixing_time=mixing_time,
        off_policy=policy is not None,
        concentrability=concentrability,
        claims=claims,
        assumptions=assumptions,
    )
    check_estimator(estimator, off_policy=policy is not None)
    sample = Sample.of(data, asked, device)
    halves = folds(sample, seed=seed)
    check_together(sample, halves)
    with consulted_results() as sources:
        ingredients = Ingredients(sample, features, prior, policy, train_features)
    used = fingerprints_of(sources, features, policy, *ingredients.priors)
    schedule = {"optimizer": optimizer, "steps": steps, "batch_size": batch_size, "seed": seed}
    plain = ingredients.may_learn and structure == "auto" and isinstance(posterior, str)
    stages = Stages(ingredients, structure, posterior, schedule, tries_network=plain)
    refused, target = refusal(sample, halves, used, ingredients.policy), ingredients.target
    seen = (*used, sample.survey.fingerprint)
    if target is None or asked.forgetting_time is not None:
        if target is not ingredients.policy:
            raise ValueError(f"{asked.memory[0]} needs discrete actions. Leave it out.")
        return _cross_fit(sample, halves, stages, refused, on_step, seen)
    judged = Logs(sample, halves, ingredients.features, seed).judge(target)
    if ingredients.policy is None:
        result = continuous_result(judged, refused, fingerprints=seen)
        if ingredients.network is not None:
            assert isinstance(target, ContinuousPolicy)
            critic = stages.critic(sample, target, on_step)
            values = LinearValue(critic.loss.features, critic.posterior.mean, asked.limits)
            result = replace(result, function=ActionAverage(values, target))
        return with_target(result, judged, estimator, certified=refused is None)
    # A network is slow, so it is tried only if fixed features contradict the policy's estimate.
    # All the data decides that, and so the two attempts share δ.
    shares = (1 - RETRY_SHARE, RETRY_SHARE) if stages.tries_network else (1.0,)
    for networks, share in enumerate(shares):
        attempt = replace(stages, tries_network=bool(networks))
        fitted = _cross_fit(sample, halves, attempt, refused, on_step, seen, share)
        result = with_target(
            fitted, judged, estimator, certified=bool(fitted.certificate.assumptions)
        )
        refuted = refused is None and not result.certificate.assumptions  # and so it stays
        off = _contradicts(fitted.estimate, result, sample)
        if not off or refuted or not worth_trying(halves[0], fitted.as_prior().features):
            break
    return result


def _contradicts(mean: float, result: Result, sample: Sample) -> bool:
    """Whether a mean value lies well outside the result's interval. All processes decide alike."""
    assert result.interval is not None
    low, high = result.interval
    off = abs(mean - (low + high) / 2) > high - low
    return bool(sample.source.total(torch.tensor(float(off), device=sample.device)))


def _cross_fit(
    sample: Sample,
    halves: Sequence[Sample],
    stages: Stages,
    stated: Certificate | None,
    on_step: Listener | None,
    fingerprints: Sequence[Fingerprint],
    share: float = 1.0,
) -> Result:
    """Both stages on each fold. ``stated`` is a refusal, if no certificate may be given."""

    def listener(fold: int) -> Listener | None:
        return on_step and (lambda scalars: on_step({"fold": fold, **scalars}))

    function: ValueFunction
    fits, outcomes, fixed = [], [], "any features and prior as you passed them"
    tests = [] if stated else [HeldOut(halves[1 - k], halves[k], share=share) for k in (0, 1)]
    if stated is None and _enough_units(halves):
        for fold, held in enumerate(tests):
            fits.append(stages.fit(halves[fold], listener(fold), held))
            outcomes.append(stages.test(fits[fold], held, listener(fold)))
        function, stated = certificate(outcomes, fixed=fixed)
        curve = fits[0].curve
        if wants_refit(sample, stated) and not any(fit.learned for fit in fits):
            fits.clear()
            fits.append(stages.fit(sample, None, None))
            function, stated = keep_near(fits[0].function, function, stated, sample)
    else:  # No error can be bounded, so nothing needs to be held out.
        fits = [stages.fit(sample, listener(0), None)]
        function, curve = fits[0].function, fits[0].curve
        stated = stated or certificate([Outcome(held, function) for held in tests], fixed=fixed)[1]
    final = stated.bellman_residual if stated.value_error is None else stated.value_error
    if on_step is not None and final is not None:
        kl = sum(outcome.kl for outcome in outcomes)
        on_step({"fold": max(len(outcomes) - 1, 0), "bound/total": final, "bound/kl": kl})
    return result_of(
        sample,
        function,
        stated,
        prior_weights=torch.stack([fit.prior_weights for fit in fits]).mean(0).tolist(),
        posterior=pooled_posterior(fits),
        policy=stages.ingredients.policy,
        lambda_curve=curve,
        fingerprints=fingerprints,
    )


def _enough_units(halves: Sequence[Sample]) -> bool:
    """Whether both folds have units, and the counts alone leave room for a bound on an error."""
    units = [half.census.units - len(half.lost) for half in halves]
    confidence = 2 * math.log(1 / max(halves[0].declared.deltas.values()))
    return min(units) > 0 and -math.expm1(-confidence / sum(units)) <= 0.25
