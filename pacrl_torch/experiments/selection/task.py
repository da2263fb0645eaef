"""``task=select``: train or read candidates, and rank them by Bellman error and by return."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig

from ...certificates.certificate import paragraphs
from ...data.splits import hold_out
from ...data.transitions import Transitions
from ...domains.base import Domain
from ...io.saving import save
from ...selection.bases import feature_ladder
from ...selection.bermin import Penalty
from ...selection.candidates import has_continuous_actions
from ...selection.choice import SEE_ALSO
from ...selection.greedy import greedy
from ...selection.policies import select_policy
from ...selection.q_functions import LinearQ
from ...selection.select import FEWEST_ROWS, Selector, check_data, select, uses_training
from ..board import Board
from ..config import build
from ..problem import build_domain, build_features, declarations, load_data
from ..report import describe_data, finish
from .exploring import Exploring
from .figures import deployment_figure, error_figure
from .pools import linear_pool
from .truth import true_bellman_errors


def run(
    config: DictConfig,
    directory: Path,
    *,
    selector: Selector,
    penalty: Penalty,
    candidates: Path | None,
    held_out: float,
    exploration: float,
    true_rows: int,
    deploy: bool,
) -> None:
    """Write TensorBoard events, figures, the picks and ``result.json``; see the task's config."""
    domain = build_domain(config)
    simulated = isinstance(domain, Domain)
    behaviour = Exploring(domain, epsilon=exploration) if simulated else domain
    regressor = build(config, "regressor")
    if selector != "bermin" and config.regressor._target_.endswith(".Automatic"):
        regressor = None  # the config's default, which is BERMIN's
    data = loaded = check_data(load_data(config, behaviour))
    declared = declarations(domain) | {"delta": config.delta, "seed": config.seed}
    options = {k: declared[k] for k in ("gamma", "reward_range", "return_range", "delta", "seed")}
    method: dict[str, Any] = {"selector": selector, "regressor": regressor, "penalty": penalty}
    if candidates is None:
        training, data = hold_out(loaded, fraction=held_out, seed=config.seed)
        pool = _train(config, domain, training)
        if len(training) >= FEWEST_ROWS and uses_training(selector, penalty):
            method["training"] = training
    else:
        pool = _read(Path(candidates))
    data = data.to(config.device)
    choice = select(pool, data, **method, **options)
    record, truth = choice.to_dict() | {"deployment": None}, None
    answer, details = str(choice).split("\n\n", 1)
    _save(choice.candidate, directory, "")

    deployed, advice, policy_details = None, "", ""
    if deploy and data.actions is not None and not has_continuous_actions(data):
        usable = {name: q for k, (name, q) in enumerate(pool.items()) if k not in choice.failures}
        try:
            policies = {name: greedy(q, data=data) for name, q in usable.items()}
            horizon = declared["finite_horizon"]
            deployed = select_policy(policies, data, finite_horizon=horizon, **options)
        except ValueError as error:  # Logs that give no values may still rank Bellman errors.
            advice = f"No policy is recommended: {error}"
        else:
            record["deployment"] = deployed.to_dict()
            _save(pool[deployed.name], directory, "deploy_")
            answer = "By Bellman error:\n" + answer.removesuffix(f"\n{SEE_ALSO}")
            advice, policy_details = f"By return, for deployment:\n{deployed}".split("\n\n", 1)
            policy_details = f"Greedy policies by select_policy, best first.\n{policy_details}"
    if simulated and true_rows > 0 and candidates is None:
        probe = check_data(load_data(config, behaviour, seed=config.seed + 2**32))
        truth = true_bellman_errors(list(pool.values()), domain, probe[:true_rows])
        answer += "\n" + _record_truth(record, truth)

    with Board(directory) as board:
        board.text("ranking", paragraphs(answer, details))
        board.figure("bellman_error", error_figure(choice, truth))
        final = _log_ranking(board, record)
        if deployed is not None:
            board.figure("deployment", deployment_figure(deployed))
            board.text("deployment", paragraphs(advice, policy_details))
            final |= _log_deployment(board, record)
        board.hparams(config, final)
    summary = paragraphs(answer, advice, details, policy_details, describe_data(domain, loaded))
    finish(directory, summary, record)


def _save(pick: Any, directory: Path, prefix: str) -> None:
    if isinstance(pick, LinearQ):
        save(pick.features, directory / f"{prefix}features.safetensors")
        np.save(directory / f"{prefix}weights.npy", pick.weights.cpu().numpy())


def _record_truth(record: dict[str, Any], truth: torch.Tensor) -> str:
    """Add the true errors and the regret to the record, and return them as a sentence."""
    for entry in record["ranking"]:
        entry["true_error"] = float(truth[entry["index"]])
    own, least = float(truth[record["index"]]), float(truth.nan_to_num(torch.inf).min())
    record["regret"] = own - least
    return f"From the simulator: the pick's Bellman error is {own:.3g}; the least is {least:.3g}."


def _log_ranking(board: Board, record: dict[str, Any]) -> dict[str, float | None]:
    """Log each candidate against its rank by Bellman error, and return the final figures."""
    for rank, entry in enumerate(record["ranking"], start=1):
        keys = ("index", "score", "low", "high", "standard_error", "td_error", "true_error")
        board.scalars({f"ranking/{key}": entry.get(key) for key in keys}, step=rank)
    return {"final/score": record["ranking"][0]["score"], "final/regret": record.get("regret")}


def _log_deployment(board: Board, record: dict[str, Any]) -> dict[str, float | None]:
    """The same for each greedy policy, against its rank for deployment."""
    policies, entries = record["deployment"], {each["name"]: each for each in record["ranking"]}
    for rank, k in enumerate(policies["ranking"], start=1):
        low, high = policies["intervals"][k] if policies["intervals"] else (None, None)
        entry = entries[policies["names"][k]]
        figures = {"estimate": policies["estimates"][k], "low": low, "high": high}
        figures |= {"index": entry["index"], "bellman_error": entry["score"]}
        board.scalars({f"deployment/{key}": value for key, value in figures.items()}, step=rank)
    return {"final/deployed_value": policies["estimates"][policies["index"]]}


def _read(path: Path) -> dict[str, Any]:
    """The arrays of an .npz file, by name. Nothing in it is unpickled."""
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{path} must hold arrays of numbers, from numpy.savez: {error}") from None


def _train(config: DictConfig, domain: Any, training: Transitions) -> dict[str, Any]:
    bases = feature_ladder(training.observations, seed=config.seed)
    if (features := build_features(config, domain)) is not None:
        bases[type(features).__name__] = features
    actions = domain.action_count if isinstance(domain, Domain) else None
    return linear_pool(training, bases, gamma=domain.gamma, actions=actions)
