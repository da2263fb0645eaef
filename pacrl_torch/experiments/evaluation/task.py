"""``task=evaluate``: load a problem, fit and certify, measure the true error, report."""

from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from pacrl_torch.certificates.certificate import paragraphs
from pacrl_torch.certificates.result import Result
from pacrl_torch.data.transitions import Transitions
from pacrl_torch.domains.base import Domain
from pacrl_torch.domains.finite import FiniteMDP
from pacrl_torch.domains.truth import Truth
from pacrl_torch.experiments.board import Board
from pacrl_torch.experiments.config import build
from pacrl_torch.experiments.evaluation.figures import (
    certificate_figure,
    lambda_figure,
    training_figure,
    value_figure,
)
from pacrl_torch.experiments.evaluation.progress import Progress
from pacrl_torch.experiments.evaluation.truth import baseline_errors
from pacrl_torch.experiments.problem import RunInputs, load_problem
from pacrl_torch.experiments.report import describe_data, finish

POSTERIOR = "posterior.safetensors"
PLOTTED_STATES = 2000


def run(config: DictConfig, directory: Path, *, true_states: int) -> None:
    """Write the posterior, TensorBoard events, figures and, last of all, ``result.json``.

    Args:
        true_states: the first states at which a simulator's true values are measured; 0 for none.
    """
    if true_states < 0:
        raise ValueError(f"task.true_states must be 0 or more, not {true_states}")
    with Board(directory) as board:
        with Progress(board) as progress:
            progress.announce("loading")
            problem = load_problem(config)
            progress.announce("descending")
            result = build(config, "bound", config, problem, progress)
            result.save(directory / POSTERIOR)

            record, truth = result.to_dict(), None
            if isinstance(problem.domain, Domain) and true_states:
                progress.announce("measuring the true error")
                truth = problem.domain.truth(true_states, seed=config.seed)
                error = truth.error(result.value(truth.states))
                record["true_error"] = {"pac_bayes": error, **baseline_errors(problem, truth)}
                record["true_value"] = truth.mean
                if not isinstance(problem.domain, FiniteMDP) and true_states > 1:
                    record["true_value_error"] = float(truth.values.std()) / true_states**0.5

        summary = paragraphs(
            str(result), _truths(record), describe_data(problem.domain, problem.data)
        )
        _draw(board, problem, result, progress, truth, record)
        board.text("summary", summary)
        finals = _final_scalars(result, record)
        board.hparams(config, finals)
        levels = {tag: finals.get(tag) for tag in ("final/certified_error", "true_error/pac_bayes")}
        for _ in range(1, sum("bound/total" in step for step in progress.history)):
            board.scalars(levels)  # level lines beside the bound's descent
        board.chart("true error against the certificate", ["bound/total", *levels])
    finish(directory, summary, record | {"threads": torch.get_num_threads()})


def _truths(record: dict[str, Any]) -> str:
    if "true_error" not in record:
        return ""
    errors = record["true_error"]
    names = {"empirical": "LSTD", "bayesian": "Bayesian posterior", "prior": "prior alone"}
    others = ", ".join(
        f"{names[key]} {errors[key]:.3g}" for key in names if errors[key] is not None
    )
    noise = record.get("true_value_error")
    margin = "" if noise is None else f" (Monte Carlo standard error {noise:.2g})"
    return (
        f"From the simulator: true value {record['true_value']:.4g}{margin}, "
        f"true mean squared error {errors['pac_bayes']:.3g}" + (f" ({others})" if others else "")
    )


def _final_scalars(result: Result, record: dict[str, Any]) -> dict[str, float | None]:
    certificate, errors = result.certificate, record.get("true_error", {})
    return {
        "final/estimate": result.estimate,
        "final/lambda": result.lam,
        "final/certified_error": certificate.value_error,
        "final/trivial_error": certificate.trivial,
        **{f"true_error/{name}": error for name, error in errors.items()},
    }


def _draw(
    board: Board,
    problem: RunInputs,
    result: Result,
    progress: Progress,
    truth: Truth | None,
    record: dict[str, Any],
) -> None:
    states = _logged_states(problem) if truth is None else truth.states
    values = result.value(states).cpu()
    board.figure("value", value_figure(states, values, None if truth is None else truth.values))

    folds = sorted({int(step.get("fold", 0)) for step in progress.history})
    if any(trained := [progress.training(fold) for fold in folds]):
        board.figure("training", training_figure(trained))

    certificate = result.certificate
    if certificate.value_error is not None:
        descents = [progress.series("bound/total", fold=fold)[0] for fold in folds]
        levels = {"trivial": certificate.trivial, "certificate": certificate.value_error}
        levels |= record.get("true_error", {})
        board.figure("certificate", certificate_figure([each for each in descents if each], levels))

    if result.lambda_curve is not None:
        tags = ("objective/least", "objective/total", "bound/total")
        paths = (progress.series("posterior/lambda", tag) for tag in tags)
        lams, losses = next(path for path in paths if path[0])
        board.figure("lambda", lambda_figure(result.lambda_curve.tolist(), (lams, losses)))


def _logged_states(problem: RunInputs) -> torch.Tensor:
    data = problem.data if isinstance(problem.data, Transitions) else next(iter(problem.data))
    return data.observations[:: -(-len(data) // PLOTTED_STATES)].cpu()
