"""``task=select``: train or read candidates, rank them on held-out episodes, and report."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from omegaconf import DictConfig
from torch import Tensor

from ...data.splits import hold_out
from ...data.transitions import Transitions
from ...domains.base import Domain
from ...io.saving import save
from ...selection.bases import feature_ladder
from ...selection.choice import Choice
from ...selection.q_functions import LinearQ
from ...selection.scoring import Penalty, Selector
from ...selection.select import check_data, select
from ..board import Board, new_figure
from ..config import build
from ..directory import write_result
from ..problem import build_domain, load_data
from .exploring import Exploring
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
) -> None:
    """Write TensorBoard events, a figure, the pick and ``result.json``; see the task's config."""
    domain = build_domain(config)
    simulated = isinstance(domain, Domain)
    behaviour = Exploring(domain, epsilon=exploration) if simulated else domain
    regressor = build(config, "regressor")
    data = check_data(load_data(config, behaviour))
    pool: dict[str, Any]
    if candidates is None:
        training, data = hold_out(data, fraction=held_out, seed=config.seed)
        pool = _train(config, domain, training)
    else:
        pool = read_candidates(Path(candidates))
    default = config.regressor._target_.endswith(".Automatic") and selector != "bermin"
    choice = select(
        pool,
        data.to(config.device),
        gamma=domain.gamma,
        selector=selector,
        regressor=None if default else regressor,
        penalty=penalty,
        reward_range=domain.reward_range,
        return_range=domain.return_range,
        delta=config.delta,
        seed=config.seed,
    )
    record, summary, truth = choice.to_dict(), str(choice), None
    if simulated and true_rows > 0 and candidates is None:
        probe = check_data(load_data(config, behaviour, seed=config.seed + 2**32))
        truth = true_bellman_errors(list(pool.values()), domain, probe[:true_rows])
        for entry in record["ranking"]:
            entry["true_error"] = float(truth[entry["index"]])
        least = float(truth.nan_to_num(torch.inf).min())
        record["regret"] = float(truth[choice.index]) - least
        summary += (
            f"\nFrom the simulator: the pick's Bellman error is {truth[choice.index]:.3g}, "
            f"and the least is {least:.3g}."
        )
    if isinstance(choice.candidate, LinearQ):
        save(choice.candidate.features, directory / "features.safetensors")
        np.save(directory / "weights.npy", choice.candidate.weights.cpu().numpy())
    with Board(directory) as board:
        for rank, entry in enumerate(record["ranking"], start=1):
            keys = ("index", "score", "standard_error", "td_error", "true_error")
            board.scalars({f"ranking/{key}": entry.get(key) for key in keys}, step=rank)
        board.text("ranking", summary)
        board.figure("bellman_error", _figure(choice, truth))
        best = float(choice.scores[choice.index])
        board.hparams(config, {"final/score": best, "final/regret": record.get("regret")})
    write_result(directory, record)
    print(f"{summary}\n\nSaved in {directory}")


def read_candidates(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an .npz file, by name. Nothing in it is unpickled."""
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{path} must hold arrays of numbers, from numpy.savez: {error}") from None


def _train(config: DictConfig, domain: Any, training: Transitions) -> dict[str, Any]:
    bases = feature_ladder(training.observations, seed=config.seed)
    if (features := build(config, "features", domain, omit=("defer_to_prior",))) is not None:
        bases[type(features).__name__] = features
    actions = domain.action_count if isinstance(domain, Domain) else None
    return linear_pool(training, bases, gamma=domain.gamma, actions=actions)


def _figure(choice: Choice, truth: Tensor | None) -> Figure:
    """Scores against true errors, or against rank where those are unknown."""
    figure = new_figure()
    axes = figure.subplots()
    ceiling = 1000 * choice.scores[choice.scores.isfinite()].median().abs()  # hides the diverged
    order = [k for k in choice.ranking if choice.scores[k] <= ceiling]
    scores, errors = choice.scores.cpu()[order], choice.standard_errors.cpu()[order].nan_to_num()
    across = torch.arange(1, len(order) + 1) if truth is None else truth[order]
    axes.errorbar(across, scores, errors, fmt="o", markersize=4, label="score ± standard error")
    axes.plot(across, choice.parts["td_error"].cpu()[order], "x", color="grey", label="TD error")
    axes.plot(across[0], scores[0], "o", fillstyle="none", markersize=12, color="C3", label="pick")
    if scores.min() > 0:
        axes.set_yscale("log")
    if truth is not None:
        axes.plot(across.sort()[0], across.sort()[0], color="black", linewidth=0.5, label="equal")
        axes.set_xscale("log" if across.min() > 0 else "linear")
    axes.set(xlabel="rank" if truth is None else "true Bellman error", ylabel="estimate")
    axes.legend()
    return figure
