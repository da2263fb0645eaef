"""``task=compare``: read the logs and the policies, compare them, and report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig
from torch import Tensor

from ...certificates.certificate import paragraphs
from ...domains.finite import FiniteMDP
from ...evaluation.compare import Comparison, compare
from ...evaluation.off_policy import check_estimator
from ...models.policy import TargetPolicy
from ..board import Board
from ..problem import build_domain, build_features, declarations, load_data
from ..report import describe_data, finish
from .figures import coverage_figure, estimators_figure, gains_figure
from .policies import import_function, name_specs, read_policy


def run(
    config: DictConfig,
    directory: Path,
    *,
    policy: str | list[Any] | dict[str, Any],
    baseline: str | list[str] | None,
    estimator: str,
) -> None:
    """Write TensorBoard events, figures and, last of all, ``result.json``."""
    check_estimator(estimator)
    domain, specs = build_domain(config), name_specs(policy)
    named = isinstance(baseline, str) and baseline in specs
    for spec in [*specs.values(), *([] if baseline is None or named else [baseline])]:
        import_function(spec)  # a mistyped name is answered before the logs are read
    features = build_features(config, domain)
    data = load_data(config, domain)
    policies = {name: read_policy(spec, domain, data) for name, spec in specs.items()}
    rival: Any = baseline if baseline is None or named else read_policy(baseline, domain, data)
    verdicts = compare(
        data,
        policies,
        baseline=rival,
        features=features,
        estimator=estimator,
        delta=config.delta,
        seed=config.seed,
        assumptions=domain.assumptions,
        device=config.device,
        **{name: value for name, value in declarations(domain).items() if name != "stationary"},
    )
    record, truths, known = verdicts.to_dict(), {}, []
    if isinstance(domain, FiniteMDP):
        level = _exact_value(domain, policies[rival] if named else rival)
        truths = {name: _exact_value(domain, policies[name]) - level for name in verdicts}
        for name, truth in truths.items():
            record[name]["true_gain"] = truth
            known.append(f"From the simulator: the true gain of {name} is {truth:.3g}.")
    summary = paragraphs(str(verdicts), "\n".join(known), describe_data(domain, data))
    with Board(directory) as board:
        board.figure("gains", gains_figure(verdicts, truths))
        board.figure("estimators", estimators_figure(verdicts, truths))
        board.figure("coverage", coverage_figure(verdicts))
        board.text("summary", summary)
        board.hparams(config, _final_scalars(verdicts))
    finish(directory, summary, {"delta": config.delta, "verdicts": record})


def _exact_value(domain: FiniteMDP, policy: Callable[[Tensor], Any] | None) -> float:
    """Of a policy, or of the domain's own; NaN if at γ = 1 some of its episodes never end."""
    if policy is not None:
        table = TargetPolicy(policy, domain.action_count)(domain.states).numpy(force=True)
        try:
            domain = domain.replace(policy=table, first=domain.first)
        except ValueError:
            return np.nan
    return float(domain.first @ domain.values)


def _final_scalars(verdicts: Comparison) -> dict[str, float | None]:
    scalars: dict[str, float | None] = {}
    for name, verdict in verdicts.items():
        figures = {"gain": verdict.gain, "unseen": verdict.support.unseen}
        figures["effective_episodes"] = verdict.support.effective_episodes
        for kind, ends in (("approximate", verdict.interval), ("certified", verdict.certified)):
            figures |= dict(zip((f"{kind}_low", f"{kind}_high"), ends or (), strict=False))
        scalars |= {f"{name}/{tag}": value for tag, value in figures.items() if np.isfinite(value)}
    return scalars
