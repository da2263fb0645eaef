"""How long selection takes, and what each regressor costs and gains."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pacrl_torch.experiments.selection.truth import true_bellman_errors
from pacrl_torch.experiments.tables import markdown_table
from pacrl_torch.selection.candidates import call
from pacrl_torch.selection.regression.mlp import MLP
from pacrl_torch.selection.regression.neighbours import NearestNeighbours
from pacrl_torch.selection.regression.ridge import RandomFourier, Ridge, ValueRidge
from pacrl_torch.selection.regression.trees import Trees
from pacrl_torch.selection.regressors import PosteriorRegressor
from pacrl_torch.selection.select import select

from .families import FAMILIES, log


def speed(repeats: int, sizes: tuple[int, ...] = (12_500, 50_000, 200_000)) -> str:
    """Least CPU seconds of a whole `select` call on 30 distinct precomputed candidates."""
    rows = []
    for family in ("noisy_grid", "gusty_car", "cart_pole"):
        problem = FAMILIES[family](0)
        for size in sizes:
            data = log(problem.behaviour, size, seed=1)
            # The shifts keep the pool's duplicates from being scored only once.
            pairs = [
                tuple(call(q, x) + 1e-3 * k for x in (data.observations, data.next_observations))
                for k, q in enumerate(problem.candidates.values())
            ]
            job = partial(select, pairs, data, gamma=problem.domain.gamma)
            calls = (job, partial(job, selector="bvft"))
            ours, rival = np.min([[_timed(c)[0] for c in calls] for _ in range(repeats)], axis=0)
            rows.append([family, f"{size:,}", f"{ours:.3f}", f"{rival:.2f}", f"{rival / ours:.1f}"])
    return markdown_table(["", "transitions", "BERMIN", "BVFT", "ratio"], rows)


def regressors(seeds: int, rows: int = 4_000) -> str:
    """Each regressor's regret, in % of the median candidate's error, and its CPU seconds."""
    methods: list[Any] = [
        None,
        ValueRidge(),
        Ridge(),
        RandomFourier(),
        NearestNeighbours(),
        Trees(),
        MLP(),
        PosteriorRegressor(),
    ]
    families = ("noisy_grid", "random_mdp", "gusty_car")
    regrets, seconds = np.zeros((len(methods), len(families))), np.zeros(len(methods))
    for column, family in enumerate(families):
        for seed in range(seeds):
            problem = FAMILIES[family](seed)
            candidates = list(problem.candidates.values())
            data = log(problem.behaviour, rows, seed=3 * seed + 1)
            probe = log(problem.behaviour, 15_000, seed=3 * seed + 2)
            errors = true_bellman_errors(candidates, problem.domain, probe, seed=seed)
            job = partial(select, candidates, data, gamma=problem.domain.gamma, seed=seed)
            for row, method in enumerate(methods):
                spent, choice = _timed(partial(job, regressor=method))
                regret = (errors[choice.index] - errors.min()) / errors.median()
                regrets[row, column] += 100 * float(regret) / seeds
                seconds[row] += spent / (seeds * len(families))
    table = [
        [str(method or "Automatic"), *(f"{each:.1f}" for each in regret), f"{spent:.2f}"]
        for method, regret, spent in zip(methods, regrets, seconds, strict=True)
    ]
    return markdown_table(["", *families, "seconds"], table)


def _timed(job: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    result = job()
    return time.process_time() - started, result
