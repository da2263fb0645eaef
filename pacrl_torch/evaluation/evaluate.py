"""The whole job: fit on each fold, certify on the other, and return the average."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..certificates.declarations import Declarations
from ..certificates.result import Result
from ..data.source import TransitionStream
from ..data.transitions import Transitions
from ..models.prior import GaussianPrior
from ..models.value import AverageValue, ValueFunction, state_values
from .folds import split
from .held_out import HeldOut, refusal, too_few_units
from .learner import Function, Learner, mean_weights, pooled_posterior
from .tether import Tether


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
    delta: float = 0.05,
    seed: int = 0,
    stationary: bool = False,
    horizon: int | None = None,
    forgetting_time: float | None = None,
    policy: Function | None = None,
    concentrability: float | None = None,
    claims: Sequence[str] | None = None,
    structure: str = "auto",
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
        delta: the probability that any statement of the certificate is false.
        seed: fixes the split into folds. Choose it before you see the result.
        stationary: declares that first states follow a ρ with ρP ≤ ρ, which lets short windows
            bootstrap from the value function.
        horizon: the steps in a certified window; by default the other fold's lengths decide.
        forgetting_time: declares τ for long trajectories, and certifies under their stationary
            distribution.
        policy: a target policy, from observations to (n, actions) probabilities or (n,) actions.
            Q^π is fitted, and its Bellman residual is certified.
        concentrability: declares C, which turns that residual into a value error.
        claims: which of ``value_error``, ``policy_value``, ``visited_error`` and
            ``bellman_residual`` share δ. By default the first two.
        structure: how the weights may depart from the prior: ``auto``, ``smooth``, ``sparse`` or
            ``independent``.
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
        forgetting_time=forgetting_time,
        off_policy=policy is not None,
        concentrability=concentrability,
        claims=claims,
        assumptions=assumptions,
    )
    folds = split(data, asked, seed=seed, device=device, pilot=False)
    learner = Learner(folds, features, prior, policy, structure)
    certificate = refusal(folds)
    # Counting comes first, since it also checks the data against the declared range.
    crossed = not too_few_units(folds) and certificate is None

    def report(scalars: dict[str, float], lam: float) -> None:
        if on_step is not None:
            on_step(scalars | ({"posterior/lambda": lam} if learner.priors else {}))

    # The first stage descends the plug-in loss on each fold, or else on everything.
    fits = []
    for fold in (0, 1) if crossed else (None,):
        fits.append(learner.train(fold, record=on_step is not None))
        for lam, loss in fits[-1].path:
            report({"fold": fold or 0, "objective/total": loss}, lam)
    function: ValueFunction = fits[0].function
    weights, final = mean_weights(fits), fits
    lam = min(sum(weights), 1.0)

    # The second stage descends the proved bound of each fit on the fold that it did not see.
    if certificate is None:
        tested = {0: fits[-1].function, 1: fits[0].function}
        held_out = HeldOut(folds, tested, learner.policy, valid=crossed)
        tether = None
        if crossed:
            function = AverageValue(list(tested.values()), held_out.shares.tolist())
            if Tether.suits(held_out):
                final = [learner.train(None)]
                tether = Tether(held_out, final[0].function, function)

        def report_bound(bound: Tensor, kl: Tensor) -> None:
            total = float(bound) if tether is None else tether.widen(float(bound))
            report({"bound/total": total, "bound/kl": float(kl)}, lam)

        certificate = held_out.certificate(
            fixed="the features, the prior", on_step=on_step and report_bound
        )
        if tether is not None:
            function, certificate = tether.apply(certificate)
    return Result(
        function,
        certificate,
        estimate=folds.mean_at_first_states(partial(state_values, function, learner.policy)),
        lam=lam if weights else None,
        prior_weights=tuple(weights),
        posterior=pooled_posterior(final),
        policy=learner.policy,
        vocabulary=folds.source.vocabulary,
        lambda_curve=fits[0].fit.curve,
        probe=folds.probe.clone(),
    )
