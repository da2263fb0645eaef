"""Regressors that are reinforcement learners run with γ = 0."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..data.transitions import Transitions
from ..evaluation.evaluate import evaluate
from .candidates import Candidate, call
from .regression.base import BoundedRegressor, Covariates, Predictor, Regressor
from .regression.ridge import RandomFourier, ValueRidge


class LearnerRegressor(Regressor):
    """Remark 6: the candidates' own learner, given T̂Q as the reward and γ = 0.

    Args:
        learn: Called as `learn(data, gamma=0.0)`; returns a Q-function. It sees observations as
            flat float64 vectors. For example, `partial(fitted_q_iteration, features=features)`.
    """

    learns_values = True

    def __init__(self, learn: Callable[..., Candidate]) -> None:
        if not callable(learn):
            raise ValueError("learn must be a function that takes data and gamma=.")
        self.learn = learn

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        states, actions = covariates.observations, covariates.actions
        functions = [
            self.learn(_one_step_episodes(states.clone(), y.clone(), actions.clone()), gamma=0.0)
            for y in targets.T
        ]

        def predict(new: Covariates) -> Tensor:
            tables = [call(q, new.observations).reshape(len(new), -1) for q in functions]
            return torch.stack([(q * new.indicators(q.shape[1])).sum(1) for q in tables], dim=1)

        return predict


class PosteriorRegressor(BoundedRegressor):
    """The PAC-Bayes posterior of `evaluate`, with the target as the reward and γ = 0.

    Its features are `ValueRidge`'s or, without candidates' values, `RandomFourier`'s. Its bound
    on the value error serves as b̄ under `penalty="paper"`. That bound treats rows as independent
    and takes its range and scaling from them, so here it is an estimate.
    """

    steady = True
    raw = False

    def fit_with_bounds(
        self, covariates: Covariates, targets: Tensor, deltas: Tensor, *, seed: int = 0
    ) -> tuple[Predictor, Tensor]:
        ridge = RandomFourier(size=32) if covariates.values is None else ValueRidge()
        design = ridge.design(covariates, seed)
        rows = design(covariates)
        results = [
            evaluate(
                _one_step_episodes(rows, target, None),
                torch.nn.Identity(),
                gamma=0.0,
                return_range=(float(target.min()), float(target.max())),
                delta=delta,
                claims=["value_error"],
                seed=seed,
            )
            for target, delta in zip(targets.T, deltas.tolist(), strict=True)
        ]

        def predict(new: Covariates) -> Tensor:
            rows = design(new)
            return torch.stack([result.value(rows) for result in results], dim=1)

        return predict, targets.new_tensor([each.certificate.value_error for each in results])


class OneForEachCandidate(Regressor):
    """The kth regressor for the kth target."""

    def __init__(self, regressors: Sequence[Regressor]) -> None:
        self.regressors, self.raw = regressors, any(each.raw for each in regressors)
        self.learns_values = any(each.learns_values for each in regressors)

    def __str__(self) -> str:
        return "one regressor for each candidate"

    def fit(self, covariates: Covariates, targets: Tensor, *, seed: int = 0) -> Predictor:
        predictors = [
            regressor.fit(covariates, target[:, None], seed=seed)
            for regressor, target in zip(self.regressors, targets.T, strict=True)
        ]
        return lambda new: torch.cat([predict(new) for predict in predictors], dim=1)


def _one_step_episodes(states: Tensor, rewards: Tensor, actions: Tensor | None) -> Transitions:
    return Transitions(
        observations=states,
        actions=actions,
        rewards=rewards,
        next_observations=states,
        terminations=torch.ones_like(rewards, dtype=torch.bool),
        episode_ids=torch.arange(len(rewards)),
    )
